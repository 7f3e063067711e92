//! Jobs under a real `mpirun`. Each test starts its own executable again, as two processes that run
//! only that test, and checks how they ended.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use ebbtide::{Client, Cluster, DType, ErrorKind, Mpi, ReduceOp, Result, Stream};
use ebbtide_testkit::assert_fails;
use mpi::traits::{AsRaw, Communicator};

/// This variable is set in the processes that `mpirun` starts, to tell them from the test that
/// started it.
const RANK: &str = "EBBTIDE_TEST_RANK";

/// Runs `program` as two processes, and returns whether the job succeeded and what it printed. The
/// job counts as hung only after five minutes: Open MPI polls, so on a busy machine a job of two
/// seconds can take over a minute.
fn mpirun(program: &Command) -> (bool, String) {
    let (mut output, writer) = std::io::pipe().unwrap();
    let mut job = Command::new("mpirun")
        .args(["-n", "2"])
        .arg(program.get_program())
        .args(program.get_args())
        .env(RANK, "1")
        .stdin(Stdio::null())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .spawn()
        .unwrap();
    let reader = thread::spawn(move || {
        let mut log = String::new();
        output.read_to_string(&mut log).map(|_| log)
    });
    for _ in 0..30_000 {
        if let Some(status) = job.try_wait().unwrap() {
            return (status.success(), reader.join().unwrap().unwrap());
        }
        thread::sleep(Duration::from_millis(10));
    }
    // Send SIGTERM, not the SIGKILL of `Child::kill`, so that `mpirun` can end its own processes.
    Command::new("kill").arg(job.id().to_string()).status().unwrap();
    job.wait().unwrap();
    panic!("the job hangs: {:?}", reader.join());
}

/// In the original test, starts a job and returns the result of [`mpirun`]. In each process of that
/// job, runs `body` and returns `None`.
fn job(body: impl FnOnce() -> Result<()>) -> Option<(bool, String)> {
    if env::var_os(RANK).is_some() {
        let universe = mpi::initialize_with_threading(mpi::Threading::Multiple);
        let result = body();
        drop(universe);
        result.unwrap();
        return None;
    }
    let mut test = Command::new(env::current_exe().unwrap());
    Some(mpirun(test.args([thread::current().name().unwrap(), "--exact", "--nocapture"])))
}

/// Checks that `body` succeeds in both processes of a job.
#[track_caller]
fn passes(body: impl FnOnce() -> Result<()>) {
    if let Some((ended_well, log)) = job(body) {
        assert!(ended_well && log.matches(" 1 passed").count() == 2, "{log}");
    }
}

fn join(cluster: Mpi) -> Result<(Stream, usize)> {
    let client = Client::builder().platform("cpu").cluster(cluster).build()?;
    Ok((client.stream()?, client.process_index()))
}

#[test]
fn collectives_work_for_each_of_mpis_numbers() {
    passes(|| {
        let (stream, index) = join(Mpi::world()?)?;
        assert_eq!(stream.client().device_count(), 2);
        assert_eq!(stream.device().id(), index);
        macro_rules! check {
            ($($type:ty)*) => {$(
                for (&op, expected) in ReduceOp::ALL.iter().zip([8, 15, 3, 5]) {
                    let x = stream.put([[3, 5][index] as $type; 3], [3])?;
                    stream.all_reduce(&x, op)?;
                    assert_eq!(x.to_vec::<$type>()?, [expected as $type; 3]);
                }
                // The minimum of 1 and -1 shows whether MPI was told the right signedness.
                let x = stream.put([[1, -1][index] as $type], [])?;
                stream.all_reduce(&x, ReduceOp::Min)?;
                assert_eq!(x.to_vec::<$type>()?, [(1 as $type).min(-1i8 as $type)]);
            )*};
        }
        check!(i8 i16 i32 i64 u8 u16 u32 u64 f32 f64);
        let x = stream.put([index as u16 + 7], [1])?;
        assert_eq!(stream.all_gather(&x)?.to_vec::<u16>()?, [7, 8]);
        stream.broadcast(&x, 1)?;
        assert_eq!(x.to_vec::<u16>()?, [8]);
        Ok(())
    });
}

#[test]
fn a_client_may_take_part_of_the_job() {
    passes(|| {
        let world = mpi::topology::SimpleCommunicator::world();
        let own = world.split_by_color(mpi::topology::Color::with_value(world.rank())).unwrap();
        // SAFETY: `own` keeps the communicator alive until the end of this closure.
        let (stream, index) =
            join(unsafe { Mpi::from_handle(mpi::ffi::RSMPI_Comm_c2f(own.as_raw())) }?)?;
        assert_eq!((index, stream.all_gather(&stream.zeros::<u8>([])?)?.size()), (0, 1));
        Ok(())
    });
}

#[test]
fn finalising_waits_for_the_collectives_of_every_client_that_is_still_alive() {
    passes(|| {
        let (first, index) = join(Mpi::world()?)?;
        let (second, _) = join(Mpi::world()?)?;
        let x = first.put([1f32], [1])?;
        first.call(|| thread::sleep(Duration::from_millis(100)))?;
        first.all_reduce(&x, ReduceOp::Sum)?;
        if index == 0 {
            assert_eq!(x.to_vec::<f32>()?, [2.0]);
            let unanswered = second.broadcast(&second.zeros_of(DType::U8, [1])?, 0)?;
            assert_fails(unanswered.wait(), ErrorKind::Cluster, "process 1 has left");
        }
        std::mem::forget((first, second));
        Ok(())
    });
}

/// Checks that the job fails, and prints `symptom`, if its second process runs `fail` while the
/// first waits in a collective.
fn fails_when_the_second(fail: fn() -> Result<()>, symptom: &str) {
    let outcome = job(|| {
        let (stream, index) = join(Mpi::world()?)?;
        if index == 1 {
            return fail();
        }
        stream.all_reduce(&stream.zeros::<f32>([4])?, ReduceOp::Sum)?.wait()
    });
    outcome.inspect(|(ended_well, log)| assert!(!ended_well && log.contains(symptom), "{log}"));
}

#[test]
fn the_job_fails_when_one_process_returns_an_error() {
    let fail = || Client::builder().platform("nonsense").build().map(drop);
    fails_when_the_second(fail, "process 1 has left the job");
}

#[test]
fn the_job_fails_when_one_process_panics() {
    fails_when_the_second(|| panic!("planned"), "planned");
}

#[test]
fn the_job_fails_when_one_process_dies() {
    let die = || {
        eprintln!("dying");
        std::process::abort()
    };
    fails_when_the_second(die, "dying");
}

#[test]
fn a_cluster_that_is_dropped_unused_fails_the_others_clients() {
    passes(|| {
        let cluster = Mpi::world()?;
        if cluster.process_index() == 0 {
            assert_fails(join(cluster), ErrorKind::Cluster, "process 1 has left");
        }
        Ok(())
    });
}

#[test]
fn mpi_must_be_running_with_threads() {
    assert_fails(Mpi::world(), ErrorKind::Unavailable, "not running");
    if env::var_os(RANK).is_some() {
        let _universe = mpi::initialize_with_threading(mpi::Threading::Single);
        return assert_fails(Mpi::world(), ErrorKind::Unavailable, "MPI_THREAD_MULTIPLE");
    }
    passes(|| unreachable!("the processes return above"));
}

#[test]
fn digits_on_two_processes_learns_the_weights_that_one_does() {
    let folder = tempfile::tempdir().unwrap();
    let digits = |name: &str| {
        let program = env::current_exe().unwrap().parent().unwrap().join("../examples/digits");
        let mut command = Command::new(program);
        command.args(["--platform", "cpu", "--save"]).arg(folder.path().join(name));
        command
    };
    let weights = |name: &str| -> Vec<f32> {
        let text = fs::read_to_string(folder.path().join(name)).unwrap();
        text.lines().map(|line| line.parse().unwrap()).collect()
    };
    assert!(digits("one").output().unwrap().status.success());
    let (ended_well, log) = mpirun(digits("two").arg("--mpi"));
    assert!(ended_well && log.contains("on cpu:1") && log.matches("loss").count() == 30, "{log}");
    let one = weights("one");
    let two = weights("two");
    let apart = one.iter().zip(&two).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    println!("the weights differ by at most {apart:e}");
    assert!(one.len() == 4810 && two.len() == 4810 && apart < 1e-4, "they differ by {apart}");
}
