//! Fourier transforms of any length, in n log n time.
//!
//! A length whose prime factors are small takes one Stockham pass for each factor. Any other length
//! is turned into a convolution of a power-of-two length, by Bluestein's method. The roots of unity
//! are computed here, in `f64`.

use std::f64::consts::TAU;

use ebbtide_kernel::DType;
use ebbtide_runtime_core::error;
use ebbtide_stablehlo::FftKind;

use super::around_axis;
use super::elementwise::{convert, map};
use super::movement::corner;
use crate::flow::{ConstantKey, Dataflow, Tensor, count_of};
use crate::number::NumberVariable;

/// The greatest factor that gets a pass, each of whose elements is a sum of that many terms.
const MAX_RADIX: usize = 61;
/// The longest transform. Its table of roots is a constant of the program.
const MAX_LENGTH: usize = 1 << 24;

pub(crate) fn fft(
    flow: &mut Dataflow,
    operand: Tensor,
    kind: FftKind,
    lengths: &[usize],
    dtype: DType,
    dims: &[usize],
) -> Tensor {
    if let Some(length) = lengths.iter().find(|&&length| length > MAX_LENGTH) {
        flow.fail(error!(LimitExceeded, "its length is {length}; the limit is {MAX_LENGTH}"));
        return flow.zeros(dtype, dims);
    }
    if count_of(dims) == 0 || flow.count(operand) == 0 {
        return flow.zeros(dtype, dims);
    }
    let last = dims.len() - 1;
    let outer_axes = dims.len() - lengths.len()..last;
    let is_inverse = matches!(kind, FftKind::Inverse | FftKind::RealInverse);
    // An inverse transform is a forward one between two conjugations.
    let mut signal = match is_inverse {
        true => map(flow, operand.dtype, [operand], |[z]| z.conjugate()),
        false => convert(flow, operand, dtype),
    };
    if kind == FftKind::RealInverse {
        signal = outer_axes.fold(signal, |signal, axis| along(flow, signal, axis));
        signal = mirrored(flow, signal, dims);
        signal = along(flow, signal, last);
    } else {
        signal = along(flow, signal, last);
        signal = corner(flow, signal, dims);
        signal = outer_axes.fold(signal, |signal, axis| along(flow, signal, axis));
    }
    if !is_inverse {
        return signal;
    }
    let points = count_of(lengths);
    map(flow, dtype, [signal], move |[z]| z.conjugate().map(|part| part / points).convert(dtype))
}

/// The whole spectrum of a real signal of shape `dims`, from its first half along the last axis.
fn mirrored(flow: &mut Dataflow, half: Tensor, dims: &[usize]) -> Tensor {
    let last = dims.len() - 1;
    let length = dims[last];
    flow.formula(half.dtype, dims, move |code, index| {
        let frequency = index.axes[last];
        let mut source = index.axes.clone();
        source[last] = frequency.min(code.index(length) - frequency).min(length / 2);
        let z = code.at(half, source);
        z.when(frequency.le(length / 2), z.conjugate())
    })
}

/// The forward transform of a complex tensor along one axis.
fn along(flow: &mut Dataflow, signal: Tensor, axis: usize) -> Tensor {
    let dims = flow.dims(signal);
    let (signal, three) = around_axis(flow, signal, axis);
    let spectrum = transform(flow, signal, three);
    flow.reshape(spectrum, &dims)
}

/// The factors that get a pass each, unless the length has a large prime factor.
fn radices(mut length: usize) -> Option<Vec<usize>> {
    let mut radices = Vec::new();
    for radix in [8, 4].into_iter().chain(2..=MAX_RADIX) {
        while length.is_multiple_of(radix) {
            radices.push(radix);
            length /= radix;
        }
    }
    (length == 1).then_some(radices)
}

/// Fills `bytes` with the complex numbers `exp(-2πi step / period)`, for each of `steps`.
fn write_roots(bytes: &mut [u8], dtype: DType, period: usize, steps: impl Iterator<Item = usize>) {
    let parts = steps.flat_map(|step| {
        // Whole quarter turns are made exactly, so that the roots on the axes are exact.
        let quarters = 4 * step / period;
        let angle = TAU * (4 * step % period) as f64 / (4 * period) as f64;
        (0..quarters).fold([angle.cos(), -angle.sin()], |[re, im], _| [im, -re])
    });
    for (place, part) in bytes.chunks_mut(dtype.size() / 2).zip(parts) {
        match dtype {
            DType::C64 => place.copy_from_slice(&(part as f32).to_le_bytes()),
            _ => place.copy_from_slice(&part.to_le_bytes()),
        }
    }
}

/// The forward transform along the middle one of three axes.
fn transform(flow: &mut Dataflow, mut signal: Tensor, dims: [usize; 3]) -> Tensor {
    let dtype = signal.dtype;
    let length = dims[1];
    let Some(radices) = radices(length) else { return bluestein(flow, signal, dims) };
    let roots = flow.constant(ConstantKey::Roots(length), dtype, &[length], |bytes| {
        write_roots(bytes, dtype, length, 0..length)
    });
    // The axis holds transforms of `size` points, each of every `length / size`-th sample.
    let mut size = 1;
    for radix in radices {
        let merged_size = size * radix;
        let merged_count = length / merged_size;
        signal = flow.array(dtype, dims, move |code, [outer, position, inner]| {
            let first_part = position / merged_size;
            let frequency = position % merged_size;
            let total = NumberVariable::new(code.number(dtype, 0));
            code.repeat(radix, |part| {
                let source = (part * merged_count + first_part) * size + frequency % size;
                let root = code.at(roots, [part * frequency % merged_size * merged_count]);
                total.set(total.get() + root * code.at(signal, [outer, source, inner]));
            });
            total.get()
        });
        size = merged_size;
    }
    signal
}

/// Since `jk = (j² + k² - (k - j)²) / 2`, a transform is a convolution with a chirp, between two
/// products with it.
fn bluestein(flow: &mut Dataflow, signal: Tensor, dims: [usize; 3]) -> Tensor {
    let dtype = signal.dtype;
    let [outers, length, inners] = dims;
    let padded = (2 * length - 1).next_power_of_two();
    let padded_dims = [outers, padded, inners];
    let steps = (0..length).map(|step| step * step % (2 * length));
    let chirp = flow.constant(ConstantKey::Chirp(length), dtype, &[length], |bytes| {
        write_roots(bytes, dtype, 2 * length, steps)
    });

    let weighted = flow.array(dtype, padded_dims, move |code, [outer, position, inner]| {
        let (position, exists) = code.clamp(position, length - 1);
        (code.at(signal, [outer, position, inner]) * code.at(chirp, [position])).or_zero(exists)
    });
    let filter = flow.array(dtype, [1, padded, 1], move |code, [_, position, _]| {
        let (distance, exists) =
            code.clamp(position.min(code.index(padded) - position), length - 1);
        code.at(chirp, [distance]).conjugate().or_zero(exists)
    });
    let weighted = transform(flow, weighted, padded_dims);
    let filter = transform(flow, filter, [1, padded, 1]);
    let product = flow.array(dtype, padded_dims, move |code, [outer, position, inner]| {
        let response = code.at(filter, [code.index(0), position, code.index(0)]);
        (code.at(weighted, [outer, position, inner]) * response).conjugate()
    });
    let convolved = transform(flow, product, padded_dims);
    flow.array(dtype, dims, move |code, [outer, position, inner]| {
        let element = code.at(convolved, [outer, position, inner]).conjugate();
        (element * code.at(chirp, [position])).map(|part| part / padded)
    })
}
