//! Jobs of several processes. Threads stand in for the processes here, through testkit's `Threads`
//! cluster, so no MPI is needed.
#![cfg(not(ebbtide_loom))]

use std::ops::Range;
use std::sync::mpsc;

use ebbtide::ErrorKind::{self, Closed, InvalidArgument, InvalidSetting, KernelFailed};
use ebbtide::{
    Bf16, BoxError, Client, ClientBuilder, Cluster, Complex, DType, F16, Graph, LoadOptions,
    Membership, MemoryKind, ReduceOp, Result, Source, Stream,
};
use ebbtide_testkit::{Gate, Sim, SimOptions, TIMEOUT, Threads, assert_fails, eventually};

fn cpu() -> ClientBuilder {
    Client::builder().platform("cpu")
}

/// Runs `body` as each of the `count` processes of a job, with a stream and the process's index.
fn job(count: usize, body: impl Fn(&Stream, usize) -> Result<()> + Sync) -> Result<()> {
    let member = |cluster| {
        let client = cpu().cluster(cluster).build()?;
        body(&client.stream()?, client.process_index())
    };
    Threads::run(count, member).into_iter().collect()
}

#[test]
fn devices_are_global_and_only_the_local_ones_can_be_used() -> Result<()> {
    let member = |cluster: Threads| {
        let index = cluster.process_index();
        let client = cpu().device_count(index + 1).memory_limit(4096).cluster(cluster).build()?;
        let devices = client.devices();
        let local = client.local_devices();
        let owners: Vec<_> = devices.iter().map(|it| (it.id(), it.process_index())).collect();
        assert_eq!(owners, [(0, 0), (1, 1), (2, 1)]);
        assert_eq!((client.process_index(), client.process_count()), (index, 2));
        assert_eq!((client.device_count(), client.local_device_count()), (3, index + 1));
        assert_eq!(local, devices[index..=2 * index]);
        assert_eq!(client.device_from_local_hardware_id(index)?, devices[2 * index]);

        let x = client.put([7u32], [1])?;
        let y = x.copy_to(&local[index].default_memory())?;
        assert_eq!((x.device(), y.device(), y.to_vec()?), (&local[0], &local[index], vec![7u32]));
        assert!(local[index].memory_stats()?.bytes_in_use > 0);
        let named = format!("memory of cpu:{index}:");
        assert_fails(client.empty::<u8>([8192]), ErrorKind::OutOfMemory, &named);
        let graph = client.compile(&Graph::new("nothing"))?;
        assert_eq!(client.load(&graph, LoadOptions::new())?.local_devices(), &local[..1]);

        let remote = &devices[1 - index];
        let memory = remote.memory(MemoryKind::PinnedHost)?;
        assert_eq!((remote.local_hardware_id(), memory.process_index()), (None, 1 - index));
        assert_eq!(remote.device_kind(), local[0].device_kind());
        let uses = [
            remote.stream().map(drop),
            remote.current_stream().map(drop),
            remote.default_stream().map(drop),
            remote.side_stream().map(drop),
            remote.native_handle("CUcontext").map(drop),
            remote.live_arrays().map(drop),
            remote.memory_stats().map(drop),
            memory.collector().map(drop),
            memory.slabs().map(drop),
            x.copy_to(&memory).map(drop),
            client.load(&graph, LoadOptions::new().devices([remote.clone()])).map(drop),
        ];
        let belongs = format!("cpu:{0} belongs to process {0}", 1 - index);
        uses.into_iter().for_each(|result| assert_fails(result, InvalidArgument, &belongs));
        Ok(())
    };
    Threads::run(2, member).into_iter().collect()
}

#[test]
fn every_op_and_kind_of_number_is_combined() -> Result<()> {
    job(3, |stream, index| {
        let own = index as f32 + 2.0;
        for (&op, expected) in ReduceOp::ALL.iter().zip([9.0, 24.0, 2.0, 4.0]) {
            let single = stream.put([own], [])?;
            let half = stream.put([F16::from_f32(own)], [1])?;
            let bfloat = stream.put([Bf16::from_f32(own)], [1])?;
            let none = stream.empty::<f32>([0])?;
            for array in [&single, &half, &bfloat, &none] {
                stream.all_reduce(array, op)?.wait()?;
            }
            assert_eq!(single.to_vec::<f32>()?, [expected]);
            assert_eq!(half.to_vec::<F16>()?, [F16::from_f32(expected)]);
            assert_eq!(bfloat.to_vec::<Bf16>()?, [Bf16::from_f32(expected)]);
        }
        let complex = stream.put([Complex { re: own, im: 1.0 }], [1])?;
        stream.all_reduce(&complex, ReduceOp::Sum)?;
        assert_eq!(complex.to_vec::<Complex<f32>>()?, [Complex { re: 9.0, im: 3.0 }]);
        assert_fails(stream.all_reduce(&complex, ReduceOp::Max), InvalidArgument, "max of complex");
        let flag = stream.put([index == 1], [])?;
        assert_fails(stream.all_reduce(&flag, ReduceOp::Sum), InvalidArgument, "sum of bool");
        assert_fails(stream.broadcast(&flag, 3), InvalidArgument, "the job has 3");
        assert_eq!(stream.all_gather(&flag)?.to_vec::<bool>()?, [false, true, false]);
        assert_eq!(stream.all_gather(&stream.empty::<u8>([0])?)?.to_bytes()?, []);
        Ok(())
    })
}

#[test]
fn a_client_with_no_cluster_is_a_job_of_one() -> Result<()> {
    let stream = cpu().build()?.stream()?;
    let x = stream.put([1i64, 2], [2])?;
    stream.all_reduce(&x, ReduceOp::Product)?;
    stream.broadcast(&x, 0)?;
    let all = stream.all_gather(&x)?;
    assert_eq!((all.shape(), all.to_vec::<i64>()?), (&[1, 2][..], vec![1, 2]));
    Ok(())
}

#[test]
fn a_collective_sees_what_the_streams_earlier_work_writes_to_shared_memory() -> Result<()> {
    let stream = cpu().build()?.stream()?;
    let gate = Gate::default();
    let x = stream.put([1u32], [1])?;
    let export = x.export()?;
    let pass = gate.pass();
    stream.call(move || {
        pass();
        // SAFETY: the export keeps the element in place, and the stream orders this write.
        unsafe { std::ptr::with_exposed_provenance_mut::<u32>(export.address()).write(2) };
    })?;
    let all = stream.all_gather(&x)?;
    std::thread::sleep(std::time::Duration::from_millis(20));
    drop(gate);
    assert_eq!(all.to_vec::<u32>()?, [2]);
    Ok(())
}

#[test]
fn synchronize_reports_the_failure_of_a_collectives_array_once() -> Result<()> {
    let stream = cpu().build()?.stream()?;
    let fail = |_: Range<usize>, _: &mut [u32]| std::panic::resume_unwind(Box::new("bang"));
    let fail = stream.client().kernel(Source::closure("fail", fail))?;
    for start in [0, 1] {
        let x = stream.zeros::<u32>([2])?;
        stream.launch(&fail, 1, (&x,))?;
        stream.all_reduce(&x.slice(start..)?, ReduceOp::Sum)?;
        assert_fails(stream.synchronize(), KernelFailed, "bang");
        stream.synchronize()?;
    }
    Ok(())
}

#[test]
fn a_client_that_is_alone_goes_on_after_an_interrupted_call() -> Result<()> {
    let stream = cpu().run_ahead_commands(2).build()?.stream()?;
    let x = stream.put([1u32], [1])?;
    let gate = Gate::default();
    // The callback and the collective's copy fill the stream, so its write has to wait.
    stream.call(gate.pass())?;
    let call = || stream.all_reduce(&x, ReduceOp::Sum);
    assert_fails(ebbtide::interruptible(|| true, call), ErrorKind::Interrupted, "");
    drop(gate);
    assert_eq!(stream.all_gather(&x)?.to_vec::<u32>()?, [1]);
    Ok(())
}

#[test]
fn a_process_whose_call_is_interrupted_never_goes_on_without_the_result() -> Result<()> {
    let member = |cluster: Threads| {
        let index = cluster.process_index();
        let stream = cpu().run_ahead_commands(2).cluster(cluster).build()?.stream()?;
        let x = stream.put([1u32], [1])?;
        let gate = Gate::default();
        if index == 1 {
            // The callback and the collective's copy fill the stream, so its write has to wait.
            stream.call(gate.pass())?;
            let call = || stream.all_reduce(&x, ReduceOp::Sum);
            assert_fails(ebbtide::interruptible(|| true, call), ErrorKind::Interrupted, "");
            drop(gate);
            assert_fails(stream.all_reduce(&x, ReduceOp::Sum), Closed, "has left its job");
        } else {
            stream.all_reduce(&x, ReduceOp::Sum)?.wait()?;
            assert_fails(stream.broadcast(&x, 0)?.wait(), ErrorKind::Cluster, "has left");
        }
        Ok(())
    };
    Threads::run(2, member).into_iter().collect()
}

#[test]
fn arrays_past_one_transfer_go_in_pieces() -> Result<()> {
    const LEN: usize = (16 << 20) + 3;
    job(2, |stream, index| {
        let x = stream.zeros::<u32>([LEN])?;
        let ends = |x: &ebbtide::Array| -> Result<Vec<u32>> {
            Ok([x.slice(..1)?.to_vec()?, x.slice(LEN - 4..)?.to_vec()?].concat())
        };
        stream.fill(&x, index as u32 + 1)?;
        stream.fill(&x.slice(LEN - 2..)?, index as u32 + 5)?;
        let all = stream.all_gather(&x)?;
        assert_eq!(ends(&all.row(0)?)?, [1, 1, 1, 5, 5]);
        assert_eq!(ends(&all.row(1)?)?, [2, 2, 2, 6, 6]);
        stream.all_reduce(&x, ReduceOp::Sum)?;
        assert_eq!(ends(&x)?, [3, 3, 3, 11, 11]);
        let own = all.row(index)?;
        stream.broadcast(&own, 1)?;
        assert_eq!(ends(&own)?, [2, 2, 2, 6, 6]);
        Ok(())
    })
}

#[test]
fn a_failure_or_a_mismatch_in_one_process_fails_the_collective_in_all_and_the_job_goes_on()
-> Result<()> {
    job(2, |stream, index| {
        let sum = |x: &ebbtide::Array| stream.all_reduce(x, ReduceOp::Sum).and_then(|it| it.wait());
        let expect = |result, ours, text: &str| {
            assert_fails(result, if index == 1 { ours } else { ErrorKind::Cluster }, text)
        };
        let [failed, deleted, fine] = [(); 3].map(|()| stream.put([1u32], [1]).unwrap());
        if index == 1 {
            let fail = |_: Range<usize>, _: &mut [u32]| std::panic::resume_unwind(Box::new("bang"));
            stream.launch(
                &stream.client().kernel(Source::closure("fail", fail))?,
                1,
                (&failed,),
            )?;
            deleted.delete();
        }
        expect(sum(&failed), KernelFailed, "bang");
        expect(failed.to_bytes().map(drop), KernelFailed, "bang");
        expect(sum(&deleted), InvalidArgument, "deleted");

        let differing = [
            sum(&stream.zeros::<u32>([2 + index, 3 - index])?),
            sum(&stream.zeros_of([DType::U32, DType::F32][index], [1])?),
            stream.all_reduce(&stream.zeros::<u32>([1])?, ReduceOp::ALL[index])?.wait(),
            stream.broadcast(&stream.zeros::<u32>([1])?, index)?.wait(),
        ];
        differing.into_iter().for_each(|it| assert_fails(it, ErrorKind::Cluster, "but process"));
        sum(&fine)?;
        assert_eq!(fine.to_vec::<u32>()?, [2]);
        Ok(())
    })
}

#[test]
fn a_process_that_leaves_finishes_its_collectives_and_fails_later_ones_of_the_others() -> Result<()>
{
    for closes in [false, true] {
        job(3, |stream, index| {
            let x = stream.put([1u32], [1])?;
            stream.all_reduce(&x, ReduceOp::Sum)?;
            if index == 1 && closes {
                stream.client().close(TIMEOUT)?;
                assert_fails(stream.all_reduce(&x, ReduceOp::Sum), Closed, "");
            } else if index != 1 {
                assert_eq!(x.to_vec::<u32>()?, [3]);
                for _ in 0..2 {
                    let result = stream.broadcast(&x, 0)?.wait_timeout(TIMEOUT);
                    assert_fails(result, ErrorKind::Cluster, "process 1 has left the job");
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_client_that_cannot_start_fails_the_others() {
    type Second = fn(ClientBuilder) -> Result<Client>;
    let with = |second: Second| {
        let mut both = Threads::run(2, |cluster| match cluster.process_index() {
            0 => cpu().cluster(cluster).build(),
            _ => second(cpu().cluster(cluster)),
        });
        (both.remove(0), both.remove(0))
    };
    let (first, second) = with(|builder| builder.gc_fraction(f64::NAN).build());
    assert_fails(first, ErrorKind::Cluster, "process 1 failed: ");
    assert_fails(second, InvalidSetting, "fraction");
    let (first, _) = with(|_dropped| cpu().build());
    assert_fails(first, ErrorKind::Cluster, "process 1 has left");
    let (first, second) =
        with(|builder| builder.driver(Sim::new(SimOptions::new()).driver()).build());
    assert_fails(first, ErrorKind::Cluster, "join on cpu, but process 1 called join on sim");
    assert_fails(second, ErrorKind::Cluster, "join on sim, but process 0 called join on cpu");
}

#[test]
fn a_callback_that_waits_for_a_collective_behind_it_is_told() -> Result<()> {
    let client = cpu().build()?;
    let gate = Gate::default();
    let first = client.stream()?;
    let second = client.stream()?;
    let (send, later) = mpsc::channel();
    let pass = gate.pass();
    let waited = first.try_call(move || {
        pass();
        Ok(ebbtide::Future::wait(&later.recv()?)?)
    })?;
    first.all_reduce(&client.zeros::<f32>([1])?, ReduceOp::Sum)?;
    let last = second.all_reduce(&client.zeros::<f32>([1])?, ReduceOp::Sum)?;
    send.send(last.clone()).unwrap();
    drop(gate);
    assert_fails(waited.wait_timeout(TIMEOUT), ErrorKind::CallbackFailed, "cannot finish");
    last.wait_timeout(TIMEOUT)
}

/// A cluster that reports any index and count, panics in a broadcast, and sends its membership to
/// the test.
struct Faulty {
    index: usize,
    count: usize,
    memberships: mpsc::Sender<Membership>,
}

impl Cluster for Faulty {
    fn process_index(&self) -> usize {
        self.index
    }

    fn process_count(&self) -> usize {
        self.count
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        all.copy_from_slice(own);
        Ok(())
    }

    fn broadcast(&mut self, _: &mut [u8], _: usize) -> Result<(), BoxError> {
        std::panic::resume_unwind(Box::new("the wire is cut"))
    }

    fn all_reduce(&mut self, _: &mut [u8], _: DType, _: ReduceOp) -> Result<(), BoxError> {
        Ok(())
    }

    fn joining(&mut self, membership: Membership) {
        self.memberships.send(membership).unwrap();
    }
}

#[test]
fn a_cluster_that_fails_ends_the_job_and_is_dropped() -> Result<()> {
    let (send, memberships) = mpsc::channel();
    for [index, count] in [[1, 1], [0, 0], [0, usize::MAX]] {
        assert_fails(
            cpu().cluster(Faulty { index, count, memberships: send.clone() }).build(),
            InvalidArgument,
            "a job has",
        );
    }
    let stream =
        cpu().cluster(Faulty { index: 0, count: 1, memberships: send }).build()?.stream()?;
    let membership = memberships.recv().unwrap();
    let x = stream.zeros::<f32>([1])?;
    assert_fails(stream.broadcast(&x, 0)?.wait(), ErrorKind::Cluster, "the wire is cut");
    assert_eq!(memberships.try_recv().unwrap_err(), mpsc::TryRecvError::Disconnected);
    let y = stream.zeros::<f32>([1])?;
    assert_fails(stream.all_gather(&y)?.to_bytes(), ErrorKind::Cluster, "the wire is cut");
    assert!(!membership.has_left());
    drop((stream, x, y));
    eventually("the client has left", || membership.has_left());
    Ok(())
}
