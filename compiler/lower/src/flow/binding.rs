//! A tensor's memory, as a kernel sees it.

use ebbtide_kernel::{Array, DType, Value};

use super::Code;
use crate::Device;
use crate::number::{Number, is_complex, real_dtype};

/// The arrays through which a kernel reaches one tensor. There are several if the tensor is larger
/// than the device can bind. A complex number is two elements of them.
#[derive(Clone)]
pub(crate) struct Binding<'b> {
    dtype: DType,
    /// Each array, with the number of real elements that come before it.
    pieces: Vec<(usize, Array<'b>)>,
    /// The position in the tensor of the first element that the arrays have.
    origin: Value<'b>,
}

impl<'b> Binding<'b> {
    /// The real elements that each array covers, for a tensor with `count` elements of `dtype`.
    pub(crate) fn ranges(
        device: &Device,
        dtype: DType,
        count: usize,
    ) -> impl Iterator<Item = std::ops::Range<usize>> + use<> {
        let part_bytes = real_dtype(dtype).size();
        let total = count.saturating_mul(dtype.size() / part_bytes);
        let most = usize::try_from(device.max_binding_bytes).unwrap_or(usize::MAX) / part_bytes;
        (0..total).step_by(most).map(move |start| start..total.min(start.saturating_add(most)))
    }

    /// Declares the kernel's next parameters, for a tensor that it only reads.
    pub(crate) fn input(code: &Code<'b>, dtype: DType, count: usize) -> Self {
        Self::declare(code, dtype, count, |part, len| code.builder.input(part, len))
    }

    /// Declares the kernel's next parameters, for a tensor that it writes.
    pub(crate) fn output(code: &Code<'b>, dtype: DType, count: usize) -> Self {
        Self::declare(code, dtype, count, |part, len| code.builder.output(part, len))
    }

    /// Likewise, for a tensor of which it writes all before it reads any.
    pub(crate) fn result(code: &Code<'b>, dtype: DType, count: usize) -> Self {
        Self::declare(code, dtype, count, |part, len| code.builder.result(part, len))
    }

    /// Declares an array of the workgroup's own.
    pub(crate) fn shared(code: &Code<'b>, dtype: DType, count: usize) -> Self {
        Self::declare(code, dtype, count, |part, len| code.builder.shared(part, len))
    }

    /// The same arrays, as the part of a larger tensor that starts at `origin`.
    pub(crate) fn starting_at(self, origin: Value<'b>) -> Self {
        Self { origin, ..self }
    }

    /// Declares a small array of the thread's own.
    pub(crate) fn local(code: &Code<'b>, dtype: DType, count: usize) -> Self {
        Self::declare(code, dtype, count, |part, len| code.builder.local(part, len))
    }

    fn declare(
        code: &Code<'b>,
        dtype: DType,
        count: usize,
        array: impl Fn(DType, u64) -> Array<'b>,
    ) -> Self {
        let ranges = Self::ranges(&code.flow.device, dtype, count);
        let pieces = ranges.map(|it| (it.start, array(real_dtype(dtype), it.len() as u64)));
        Self { dtype, pieces: pieces.collect(), origin: code.index(0) }
    }

    fn position(&self, flat: Value<'b>, part: usize) -> Value<'b> {
        let flat = flat - self.origin;
        if is_complex(self.dtype) { flat * 2 + part } else { flat }
    }

    pub(crate) fn load(&self, flat: Value<'b>) -> Number<'b> {
        Number::from_parts(self.dtype, |part| {
            let position = self.position(flat, part);
            let first = self.pieces[0].1.load(position);
            self.pieces[1..].iter().fold(first, |earlier, &(start, array)| {
                position.lt(start).select(earlier, array.load(position - start))
            })
        })
    }

    /// Stores neighbouring elements, from the position `first` on.
    pub(crate) fn store_run(&self, first: Value<'b>, numbers: &[Number<'b>]) {
        match self.pieces[..] {
            [(_, array)] if !is_complex(self.dtype) => {
                let values: Vec<_> = numbers.iter().map(|it| it.re).collect();
                array.store_run(self.position(first, 0), &values);
            }
            _ => (0usize..).zip(numbers).for_each(|(offset, &it)| self.store(first + offset, it)),
        }
    }

    pub(crate) fn store(&self, flat: Value<'b>, number: Number<'b>) {
        for (part, value) in number.parts().enumerate() {
            // A store outside an array does nothing, so only one of these takes effect.
            for &(start, array) in &self.pieces {
                array.store(self.position(flat, part) - start, value);
            }
        }
    }
}
