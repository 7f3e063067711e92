//! The CPU's matrix product, which takes nearly all of a step's time.
//!
//! With one row of input, the time goes on reading the weights from memory. So the product works in
//! *tiles* of a few outputs for a few rows, and reads each weight from memory once for all the rows.
//! An element's sum has the same order in every tile, so a row's result does not depend on which
//! other rows there are.

use std::ops::Range;

use crate::kernels::{dot, run};

/// The outputs in a tile. With 4 rows, the sums and their operands fill AVX2's 16 registers.
const TILE_OUTPUTS: usize = 3;
const TILE_ROWS: usize = 4;

/// The dot products of each of a tile's weight rows with each of its input rows.
type Tile = [[f32; TILE_ROWS]; TILE_OUTPUTS];

/// Multiplies `weight` by the transpose of `x`. There is one item for each element of `out`, whose
/// shape is `[output, row]`, so that the threads share out the weights.
pub(crate) fn product(
    items: Range<usize>,
    x: &[f32],
    weight: &[f32],
    out: &mut [f32],
    inputs: u32,
    rows: u32,
) {
    let inputs = inputs as usize;
    let rows = rows as usize;
    let outputs = items.start / rows..items.end.div_ceil(rows);
    for first_output in outputs.clone().step_by(TILE_OUTPUTS) {
        // A tile that passes the last output repeats it, and those sums are not stored.
        let weight_row = |it: usize| run(weight, (first_output + it).min(outputs.end - 1), inputs);
        let weights = std::array::from_fn(weight_row);
        for first_row in (0..rows).step_by(TILE_ROWS) {
            let end_row = rows.min(first_row + TILE_ROWS);
            let sums = tile(weights, &x[first_row * inputs..end_row * inputs]);
            for (output, sums) in (first_output..).zip(sums) {
                for (row, sum) in (first_row..end_row).zip(sums) {
                    let item = output * rows + row;
                    if items.contains(&item) {
                        out[item - items.start] = sum;
                    }
                }
            }
        }
    }
}

/// Computes a tile for the 1 to 4 rows in `x`.
fn tile(weights: [&[f32]; TILE_OUTPUTS], x: &[f32]) -> Tile {
    let inputs = weights[0].len();
    #[cfg(target_arch = "x86_64")]
    if inputs.is_multiple_of(8)
        && is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
    {
        // SAFETY: the processor has both of the features that these functions are compiled for.
        return unsafe {
            match x.len() / inputs {
                1 => avx2::tile::<1>(weights, x),
                2 => avx2::tile::<2>(weights, x),
                3 => avx2::tile::<3>(weights, x),
                _ => avx2::tile::<4>(weights, x),
            }
        };
    }
    let mut sums = Tile::default();
    for (sums, weight) in sums.iter_mut().zip(weights) {
        sums.iter_mut().zip(x.chunks(inputs)).for_each(|(sum, row)| *sum = dot(weight, row));
    }
    sums
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{TILE_OUTPUTS, Tile};

    #[target_feature(enable = "avx2,fma")]
    fn load(lanes: &[f32; 8]) -> __m256 {
        // SAFETY: the reference covers the 8 numbers that are read, and they need no alignment.
        unsafe { _mm256_loadu_ps(lanes.as_ptr()) }
    }

    #[target_feature(enable = "avx2,fma")]
    fn total(lanes: __m256) -> f32 {
        let four = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps::<1>(lanes));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }

    /// Computes a tile for the `ROWS` rows in `x`, whose length is a multiple of 8.
    #[target_feature(enable = "avx2,fma")]
    pub(super) fn tile<const ROWS: usize>(weights: [&[f32]; TILE_OUTPUTS], x: &[f32]) -> Tile {
        let steps = weights[0].len() / 8;
        let weights = weights.map(|it| &it.as_chunks::<8>().0[..steps]);
        let (x, _) = x.as_chunks::<8>();
        let rows: [_; ROWS] = std::array::from_fn(|row| &x[row * steps..][..steps]);
        let mut lanes = [[_mm256_setzero_ps(); ROWS]; TILE_OUTPUTS];
        for step in 0..steps {
            for (lanes, weight) in lanes.iter_mut().zip(weights) {
                // The next tile's weights come from memory while this tile is computed.
                let ahead = weight.as_ptr().wrapping_add(TILE_OUTPUTS * steps + step);
                _mm_prefetch::<_MM_HINT_T0>(ahead.cast());
                let weight = load(&weight[step]);
                for (lanes, row) in lanes.iter_mut().zip(rows) {
                    *lanes = _mm256_fmadd_ps(weight, load(&row[step]), *lanes);
                }
            }
        }
        let mut sums = Tile::default();
        for (sums, lanes) in sums.iter_mut().zip(lanes) {
            for (sum, lanes) in sums.iter_mut().zip(lanes) {
                *sum = total(lanes);
            }
        }
        sums
    }
}
