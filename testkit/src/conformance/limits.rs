//! Scenarios that compare [`Device::limits`](ebbtide::Device::limits) with what a backend really
//! accepts and refuses.

use ebbtide::ErrorKind::{LimitExceeded, OutOfMemory};
use ebbtide::{Arg, Array, Client, Graph, Grid, LoadOptions, Result, Source, Value};

use super::{Case, Rig, Target, values};

/// A launch that tries one of a device's limits.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Trial {
    /// How many workgroups there are along each axis.
    pub count: [u32; 3],
    /// How many threads a workgroup has along each axis.
    pub size: [u32; 3],
    /// The shared memory of a workgroup. It is a multiple of 4.
    pub shared_bytes: u32,
    /// How many `u32` arrays the kernel takes. There is at least one.
    pub arrays: usize,
}

/// A [`Target`] that can write kernels of any shape, to try its device's limits with.
pub trait Limited: Target {
    /// A kernel and a grid for `trial`. The kernel sets the first element of its first array to 1,
    /// and only reads its other arrays.
    ///
    /// A device with no workgroups ignores all of the trial but its `arrays`.
    fn trial(&self, trial: Trial) -> (Source, Grid);
}

const SMALLEST: Trial = Trial { count: [1; 3], size: [1; 3], shared_bytes: 0, arrays: 1 };

/// `[1, 1, 1]`, with `length` on one axis.
fn along(axis: usize, length: u32) -> [u32; 3] {
    std::array::from_fn(|index| if index == axis { length } else { 1 })
}

/// Launches a trial, and checks that it ran.
fn run(target: &impl Limited, client: &Client, trial: Trial) -> Result<()> {
    let (source, grid) = target.trial(trial);
    let kernel = client.kernel(source)?;
    let arrays = (0..trial.arrays).map(|_| client.zeros::<u32>([1]));
    let arrays = arrays.collect::<Result<Vec<_>>>()?;
    let args: Vec<Arg<'_, Array>> = arrays.iter().map(Arg::from).collect();
    client.current_stream()?.launch(&kernel, grid, &args[..])?;
    assert_eq!(values(&arrays[0])?, [1], "{trial:?}");
    Ok(())
}

/// Loads a graph that launches a trial on an array of `bytes`. That checks the launch against the
/// device's limits, and needs neither the memory nor the time to run it.
fn load(target: &impl Limited, client: &Client, trial: Trial, bytes: u64) -> Result<()> {
    let (source, grid) = target.trial(trial);
    let mut graph = Graph::new("trial");
    let array: Value = graph.parameter::<u32>([(bytes / 4) as usize])?;
    graph.donate(&array)?;
    graph.launch(&client.kernel(source)?, grid, &array);
    client.compile_and_load(&graph, LoadOptions::new()).map(drop)
}

/// Asserts that `attempt` succeeds with `most`, and is refused with `step` more, by an error that
/// gives the limit.
#[track_caller]
fn assert_limit(what: &str, most: u64, step: u64, attempt: impl Fn(u64) -> Result<()>) {
    if let Err(error) = attempt(most) {
        panic!("{what} of {most} is refused: {error}");
    }
    let Err(error) = attempt(most + step) else { panic!("{what} of over {most} is accepted") };
    let gives_limit = error.to_string().contains(&most.to_string());
    assert!(error.kind() == LimitExceeded && gives_limit, "{what} of over {most}: {error:?}");
}

pub fn the_stated_limits_on_workgroups_are_the_enforced_ones<T: Limited>(
    case: &Case<T>,
) -> Result<()> {
    let Rig { client, a, add, .. } = &case.rig()?;
    let limits = client.device(0)?.limits()?.clone();
    let run = |trial| run(&case.target, client, trial);
    run(SMALLEST)?;
    let Some(sizes) = limits.max_workgroup_size else {
        assert_eq!((limits.max_workgroup_threads, limits.max_workgroup_count), (None, None));
        assert_eq!((limits.max_shared_bytes, limits.subgroup_size), (None, None));
        let [x, y, out] = [(); 3].map(|()| a.zeros::<u32>([1]).unwrap());
        let blocks = Grid::Blocks { grid: [1; 3], block: [1; 3], shared_bytes: 0 };
        for grid in [Grid::Groups([1; 3]), blocks] {
            assert!(a.launch(add, grid, (&x, &y, &out)).is_err(), "there are workgroups");
        }
        return Ok(());
    };
    let threads = limits.max_workgroup_threads.unwrap();
    let counts = limits.max_workgroup_count.unwrap();
    for axis in 0..3 {
        assert_limit("a workgroup's side", sizes[axis].min(threads).into(), 1, |side| {
            run(Trial { size: along(axis, side as u32), ..SMALLEST })
        });
        let with_count = |count: u64| {
            load(&case.target, client, Trial { count: along(axis, count as u32), ..SMALLEST }, 4)
        };
        // Some devices allow every count that a launch can express.
        match counts[axis] {
            u32::MAX => with_count(u32::MAX.into())?,
            most => assert_limit("a count of workgroups", most.into(), 1, with_count),
        }
    }
    assert_limit("a workgroup", threads.into(), 32, |threads| {
        run(Trial { size: [32, threads as u32 / 32, 1], ..SMALLEST })
    });
    assert_limit("shared memory", limits.max_shared_bytes.unwrap().into(), 4, |bytes| {
        run(Trial { shared_bytes: bytes as u32, ..SMALLEST })
    });
    Ok(())
}

pub fn the_stated_limits_on_arrays_are_the_enforced_ones<T: Limited>(case: &Case<T>) -> Result<()> {
    let Rig { client, a, .. } = &case.rig()?;
    let limits = client.device(0)?.limits()?.clone();
    assert_limit("a number of arrays", limits.max_bindings.unwrap().into(), 1, |arrays| {
        run(&case.target, client, Trial { arrays: arrays as usize, ..SMALLEST })
    });

    let bind = |bytes| load(&case.target, client, SMALLEST, bytes);
    let most = limits.max_binding_bytes.unwrap();
    if most == limits.max_array_bytes {
        bind(most)?;
    } else {
        // The array is a whole number of elements, which the limit need not be.
        assert_limit("a binding", most, 4, bind);
    }
    let too_large = a.empty::<u8>([limits.max_array_bytes as usize + 1]).unwrap_err();
    assert!([OutOfMemory, LimitExceeded].contains(&too_large.kind()), "{too_large:?}");

    // The addresses need a backend that also has the group `exports`.
    let arrays = [1, 3, 1000, 5].map(|len| a.zeros::<u8>([len]).unwrap());
    for array in &arrays {
        let address = array.export()?.address() as u64;
        assert!(address.is_multiple_of(limits.array_alignment.unwrap()), "{address:#x}");
    }
    Ok(())
}
