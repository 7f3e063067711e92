//! Indices, control flow, workgroups and launches.

use ebbtide::{Array, DType, Scalar};
use ebbtide_kernel::{Builder, Launch, Target};

use super::numbers::{INTEGERS, integer, limits};
use super::{Backend, Column};

fn words(backend: &Backend, numbers: impl IntoIterator<Item = u64>) -> Array {
    backend.put(&Column { dtype: DType::U32, bits: numbers.into_iter().collect() })
}

#[test]
fn no_index_reaches_outside_an_array() {
    crate::run_printed(|backend| {
        for dtype in INTEGERS {
            let (min, max) = limits(dtype);
            let numbers = [min, -4, -1, 1, 4, 5, 7, max, (1 << 32) + 2, (1 << 30) + 2, 3];
            let indices = Column { dtype, bits: numbers.map(|it| it as u64).to_vec() };
            let count = numbers.len() as u64;

            // The kernel is told of only half of each array, so a stray access would show.
            let b = Builder::new(backend.target, Launch::Items(1));
            let index_array = b.input(dtype, count);
            let x = b.input(DType::U32, 4);
            let marks = b.output(DType::U32, 4);
            let loaded = b.output(DType::U32, count);
            let local = b.local(DType::U32, 4);
            let table = b.table(DType::U32, &[100, 200, 300, 400]);
            b.repeat(count, |row| {
                let index = index_array.load(row);
                marks.store(index, 1);
                local.store(index, 1000);
                loaded.store(row, x.load(index) + local.load(index) + table.load(index));
            });
            let arrays = [
                backend.put(&indices),
                words(backend, 1..=8),
                words(backend, [0; 8]),
                words(backend, 0..count),
            ];
            backend.launch(&b.finish().unwrap(), &arrays, &[]);

            let indices: Vec<_> = indices.bits.iter().map(|&it| integer(dtype, it)).collect();
            let mark = |it| u32::from(it < 4 && indices.contains(&it));
            assert_eq!(arrays[2].to_vec::<u32>().unwrap(), (0..8).map(mark).collect::<Vec<_>>());
            let sum = |&it: &i128| if (0..4).contains(&it) { 1101 + 101 * it as u32 } else { 0 };
            let sums: Vec<_> = indices.iter().map(sum).collect();
            assert_eq!(arrays[3].to_vec::<u32>().unwrap(), sums, "{dtype}");
        }
    });
}

#[test]
fn empty_arrays_and_launches_are_allowed() {
    crate::run_printed(|backend| {
        for (items, expected) in [(0, [7, 7]), (1, [1, 7])] {
            let b = Builder::new(backend.target, Launch::Items(items));
            let arrays = [b.input(DType::U32, 0), b.local(DType::U32, 0), b.table(DType::U32, &[])];
            let sum =
                arrays.iter().fold(b.constant(DType::U32, 1), |sum, it| sum + it.load(b.item()));
            b.output(DType::U32, 2).store(b.item(), sum);
            let arrays = [backend.client.zeros::<u32>([0]).unwrap(), words(backend, [7, 7])];
            backend.launch(&b.finish().unwrap(), &arrays, &[]);
            assert_eq!(arrays[1].to_vec::<u32>().unwrap(), expected);
        }
    });
}

#[test]
fn loops_and_branches_carry_variables() {
    crate::run_printed(|backend| {
        let starts = Column { dtype: DType::U32, bits: vec![1, 6, 7, 27] };
        let results = backend.map(&[&starts], |x| {
            let b = x[0].builder();
            let number = b.variable(x[0]);
            let steps = b.variable(b.constant(DType::U8, 0));
            let is_running = b.variable(x[0].ne(1));
            b.repeat_while(
                || is_running.get(),
                || {
                    let n = number.get();
                    b.branch((n & 1).eq(0), || number.set(n / 2), || number.set(n * 3 + 1));
                    b.when(number.get().eq(1), || is_running.set(false));
                    steps.set(steps.get() + 1);
                },
            );
            let sum = b.variable(b.index(0));
            b.repeat_range(-3, x[0], 4, |i| b.repeat(2, |j| sum.set(sum.get() + i + j)));
            vec![steps.get(), sum.get().convert(DType::I16)]
        });
        assert_eq!(results[0].bits, [0, 8, 16, 111]);
        assert_eq!(results[1].bits, [(-5i16) as u16 as u64, 9, 9, 184]);
    });
}

#[test]
fn scalars_follow_the_arrays_whenever_they_are_declared() {
    crate::run_printed(|backend| {
        let b = Builder::new(backend.target, Launch::Items(1));
        let dtypes = [DType::I32, DType::F64, DType::F32, DType::I64, DType::U32];
        let scalars = dtypes.map(|it| b.scalar(it));
        let out = b.output(DType::F64, 5);
        (0..5).for_each(|index| out.store(index, scalars[index].convert(DType::F64)));
        let arrays = [backend.client.zeros::<f64>([5]).unwrap()];
        let scalars = [
            Scalar::new(-1i32),
            Scalar::new(0.1f64),
            Scalar::new(2.5f32),
            Scalar::new(-5_000_000_000i64),
            Scalar::new(u32::MAX),
        ];
        backend.launch(&b.finish().unwrap(), &arrays, &scalars);
        assert_eq!(arrays[0].to_vec::<f64>().unwrap(), [-1.0, 0.1, 2.5, -5e9, u32::MAX.into()]);
    });
}

#[test]
fn a_workgroup_sums_a_row_through_shared_memory() {
    crate::run_printed(|backend| {
        let threads: u32 = if backend.target == Target::C { 1 } else { 64 };
        let b = Builder::new(backend.target, Launch::Groups { groups: 3, threads });
        let x = b.input(DType::U32, 3000);
        let sums = b.output(DType::U32, 3);
        let partial = b.shared(DType::U32, threads.into());
        let thread = b.thread();
        partial.store(thread, 0);
        b.repeat_range(thread, 1000, threads, |column| {
            partial.store(thread, partial.load(thread) + x.load(b.group() * 1000 + column));
        });
        for distance in (0..threads.ilog2()).rev().map(|it| 1 << it) {
            b.barrier();
            b.when(thread.lt(distance), || {
                partial.store(thread, partial.load(thread) + partial.load(thread + distance));
            });
        }
        b.barrier();
        b.when(thread.eq(threads - 1), || sums.store(b.group(), partial.load(0)));
        let arrays = [words(backend, 0..3000), words(backend, [0; 3])];
        backend.launch(&b.finish().unwrap(), &arrays, &[]);
        assert_eq!(arrays[1].to_vec::<u32>().unwrap(), [499_500, 1_499_500, 2_499_500]);
    });
}

#[test]
fn a_launch_past_one_axis_of_workgroups_runs_each_once() {
    crate::run_printed(|backend| {
        let groups = 70_001;
        let b = Builder::new(backend.target, Launch::Groups { groups, threads: 1 });
        let counts = b.output(DType::U32, groups + 2);
        counts.store(b.group(), counts.load(b.group()) + 1);
        let arrays = [words(backend, (0..groups + 2).map(|_| 0))];
        backend.launch(&b.finish().unwrap(), &arrays, &[]);
        let expected: Vec<_> = (0..groups + 2).map(|it| u32::from(it < groups)).collect();
        assert!(arrays[0].to_vec::<u32>().unwrap() == expected);
    });
}

#[test]
fn a_product_that_would_leave_an_array_does_nothing() {
    crate::run_printed(|backend| {
        let b = Builder::new(backend.target, Launch::Items(1));
        let x = b.input(DType::F32, 6);
        let y = b.output(DType::F32, 4);
        let start = b.scalar(DType::I32);
        let matrices = [y.matrix(0, [2, 1]), x.matrix(start, [2, 1]), x.matrix(0, [1, 2])];
        b.multiply(matrices, [b.index(2); 3], b.constant(DType::Bool, 1));
        let kernel = match b.finish() {
            Ok(kernel) => kernel,
            Err(error) => return assert_ne!(backend.target, Target::C, "{error}"),
        };
        for (start, expected) in [(2, [12.0, 26.0, 18.0, 40.0]), (3, [1.0; 4]), (-1, [1.0; 4])] {
            let x = backend.client.put([1f32, 2.0, 3.0, 4.0, 5.0, 6.0], [6]).unwrap();
            let arrays = [x, backend.client.put([1f32; 4], [4]).unwrap()];
            backend.launch(&kernel, &arrays, &[Scalar::new(start)]);
            assert_eq!(arrays[1].to_vec::<f32>().unwrap(), expected, "from {start}");
        }
    });
}

#[test]
fn a_subgroups_maximum_passes_a_nan_on() {
    crate::run_printed(|backend| {
        let threads = if backend.target == Target::C { 1 } else { 32 };
        let b = Builder::new(backend.target, Launch::Groups { groups: 2, threads });
        let y = b.output(DType::F32, 2);
        let own = -b.thread().convert(DType::F32) - 1.0;
        let own = (b.group().eq(0) | b.thread().ne(threads.min(4) - 1)).select(own, f64::NAN);
        let greatest = own.subgroup_max();
        b.when(b.thread().eq(0), || y.store(b.group(), greatest));
        let arrays = [backend.client.zeros::<f32>([2]).unwrap()];
        backend.launch(&b.finish().unwrap(), &arrays, &[]);
        let results = arrays[0].to_vec::<f32>().unwrap();
        assert!(results[0] == -1.0 && results[1].is_nan(), "{results:?}");
    });
}
