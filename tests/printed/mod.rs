//! Tests that run the kernels which `ebbtide-kernel` prints. The test programs of the CPU, Vulkan
//! and CUDA backends all include them, and each defines `run_printed` to supply its backend.

mod conversions;
mod floats;
mod integers;
mod maths;
mod memory;
mod modules;
mod numbers;

use ebbtide::{Arg, Array, Client, DType, Scalar, Source};
use ebbtide_kernel::{Builder, Kernel, Launch, Target, Value, storage_dtype};

/// The elements of an array, as their encodings.
#[derive(Clone)]
struct Column {
    dtype: DType,
    bits: Vec<u64>,
}

pub(crate) struct Backend {
    pub(crate) client: Client,
    pub(crate) target: Target,
}

fn source(kernel: &Kernel, name: &str) -> Source {
    let printed = kernel.source(name).unwrap();

    // SAFETY: `Backend::launch` checks the arrays' sizes, and the flags are the printer's own.
    unsafe {
        printed.flags.iter().fold(Source::from_code(printed.code), |source, it| source.flag(it))
    }
}

impl Backend {
    fn put(&self, column: &Column) -> Array {
        let size = column.dtype.size();
        let bytes = column.bits.iter().flat_map(|it| it.to_le_bytes().into_iter().take(size));
        let bytes = self.client.put(bytes.collect::<Vec<_>>(), [size * column.bits.len()]);
        bytes.and_then(|it| it.view(storage_dtype(column.dtype))).unwrap()
    }

    fn launch(&self, kernel: &Kernel, arrays: &[Array], scalars: &[Scalar]) {
        for (array, bytes) in arrays.iter().zip(kernel.array_bytes()) {
            assert!((array.size() * array.dtype().size()) as u64 >= bytes);
        }
        let loaded = self.client.kernel(source(kernel, "test")).unwrap();
        let args = arrays.iter().map(Arg::from).chain(scalars.iter().map(|&it| Arg::scalar(it)));
        let stream = self.client.stream().unwrap();
        stream
            .launch(&loaded, kernel.grid(), &args.collect::<Vec<_>>()[..])
            .unwrap()
            .wait()
            .unwrap();
    }

    /// Applies `function` to each row of `inputs`, and returns a column for each of its results.
    fn map(
        &self,
        inputs: &[&Column],
        function: impl for<'b> FnOnce(&[Value<'b>]) -> Vec<Value<'b>>,
    ) -> Vec<Column> {
        let len = inputs[0].bits.len();
        let b = Builder::new(self.target, Launch::Items(len as u64));
        let load = |it: &&Column| b.input(it.dtype, len as u64).load(b.item());
        let results = function(&inputs.iter().map(load).collect::<Vec<_>>());
        results.iter().for_each(|&it| b.output(it.dtype(), len as u64).store(b.item(), it));
        let dtypes: Vec<_> = results.iter().map(|it| it.dtype()).collect();

        let blank = |&dtype| self.put(&Column { dtype, bits: vec![0x5a5a_5a5a_5a5a_5a5a; len] });
        let arrays = inputs.iter().map(|it| self.put(it)).chain(dtypes.iter().map(blank));
        let arrays: Vec<_> = arrays.collect();
        self.launch(&b.finish().unwrap(), &arrays, &[]);
        let read = |(array, &dtype): (&Array, &DType)| {
            let number = |bytes: &[u8]| bytes.iter().rfold(0, |sum, &it| sum << 8 | u64::from(it));
            let bytes = array.to_bytes().unwrap();
            Column { dtype, bits: bytes.chunks(dtype.size()).map(number).collect() }
        };
        arrays[inputs.len()..].iter().zip(&dtypes).map(read).collect()
    }

    /// What the backend may take a float of `dtype` for: itself, and on Vulkan zero if it is
    /// subnormal.
    fn readings(&self, dtype: DType, number: f64) -> [f64; 2] {
        let least = if dtype == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
        let may_flush = self.target == Target::SpirV && number.abs() < least;
        [number, if may_flush { 0f64.copysign(number) } else { number }]
    }
}

/// Two columns that have every pair of `bits`.
fn pairs(dtype: DType, bits: &[u64]) -> [Column; 2] {
    let first = bits.iter().flat_map(|&it| vec![it; bits.len()]).collect();
    [first, bits.repeat(bits.len())].map(|bits| Column { dtype, bits })
}
