//! Random bits from a state that the program keeps, with the results that XLA gives.
//!
//! Both generators are those of Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".
//! They encrypt a counter, so each element is a formula of its own position.

use ebbtide_kernel::{DType, Value};
use ebbtide_runtime_core::error;
use ebbtide_stablehlo::RngAlgorithm;

use super::elementwise::bitcast;
use crate::flow::{Code, Dataflow, Index, Tensor, count_of};
use crate::number::is_integer;

const PHILOX_MULTIPLIERS: [u32; 2] = [0xd251_1f53, 0xcd9e_8d57];
const PHILOX_KEY_STEPS: [u32; 2] = [0x9e37_79b9, 0xbb67_ae85];
const THREEFRY_PARITY: u32 = 0x1bd1_1bda;
const THREEFRY_ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];

/// A generator's state as 32-bit words: two of the key, and then two or four of the counter.
#[derive(Clone, Copy)]
struct State {
    words: Tensor,
    count: usize,
}

impl State {
    /// A counter of only two words goes on with those of the key.
    fn word<'b>(self, code: &Code<'b>, position: usize) -> Value<'b> {
        code.at(self.words, [code.index(position % self.count)]).re
    }

    fn key<'b>(self, code: &Code<'b>) -> [Value<'b>; 2] {
        [0, 1].map(|position| self.word(code, position))
    }

    /// The words of the counter plus `steps`, the lowest first.
    fn counter<'b>(self, code: &Code<'b>, steps: Value<'b>) -> [Value<'b>; 4] {
        let mut addends = [steps, steps >> 32].map(|it| it.convert(DType::U32)).into_iter();
        let mut carry = code.truth(false);
        [2, 3, 4, 5].map(|position| {
            let word = self.word(code, position);
            let total =
                addends.next().map_or(word, |addend| word + addend) + carry.convert(DType::U32);
            carry = carry.select(total.le(word), total.lt(word));
            total
        })
    }
}

fn philox<'b>(mut key: [Value<'b>; 2], mut block: [Value<'b>; 4]) -> [Value<'b>; 4] {
    let [first, second] = PHILOX_MULTIPLIERS;
    for _ in 0..10 {
        block = [
            block[2].mul_high(second) ^ block[1] ^ key[0],
            block[2] * second,
            block[0].mul_high(first) ^ block[3] ^ key[1],
            block[0] * first,
        ];
        key = [0, 1].map(|half| key[half] + PHILOX_KEY_STEPS[half]);
    }
    block
}

fn threefry<'b>(key: [Value<'b>; 2], counter: [Value<'b>; 4]) -> [Value<'b>; 2] {
    let keys = [key[0], key[1], key[0] ^ key[1] ^ THREEFRY_PARITY];
    let mut left = counter[0] + keys[0];
    let mut right = counter[1] + keys[1];
    for group in 1..=5 {
        for rotation in THREEFRY_ROTATIONS[(group - 1) % 2] {
            left = left + right;
            right = ((right << rotation) | (right >> (32 - rotation))) ^ left;
        }
        left = left + keys[group % 3];
        right = right + keys[(group + 1) % 3] + group;
    }
    [left, right]
}

/// Which word of which block each random word is. A block has `block_words` words.
///
/// The words are seen as three axes, and neighbours along the middle one share a block.
struct Layout {
    dims: [usize; 3],
    block_words: usize,
}

impl Layout {
    fn new(algorithm: RngAlgorithm, dims: &[usize], words_per_element: usize) -> Self {
        let in_order = [1, count_of(dims) * words_per_element, 1];
        if algorithm != RngAlgorithm::ThreeFry {
            return Self { dims: in_order, block_words: 4 };
        }
        // XLA pairs the elements along the first even axis, or else along the first of the longest.
        let even = dims.iter().position(|size| size.is_multiple_of(2));
        let axis = even.or((0..dims.len()).rev().max_by_key(|&axis| dims[axis]));
        let dims = match axis.filter(|_| words_per_element == 1) {
            Some(axis) => [count_of(&dims[..axis]), dims[axis], count_of(&dims[axis + 1..])],
            None => in_order,
        };
        Self { dims, block_words: 2 }
    }

    fn block_dims(&self) -> [usize; 3] {
        [self.dims[0], self.dims[1].div_ceil(self.block_words), self.dims[2]]
    }
}

/// Returns the next state, and random integers of `dtype` in the shape `dims`.
pub(crate) fn random_bits(
    flow: &mut Dataflow,
    algorithm: RngAlgorithm,
    state: Tensor,
    dtype: DType,
    dims: &[usize],
) -> Vec<Tensor> {
    let state_dims = flow.dims(state);
    let count = flow.count(state) * state.dtype.size() / 4;
    let counts: &[usize] = if algorithm == RngAlgorithm::ThreeFry { &[4] } else { &[4, 6] };
    if !counts.contains(&count) || state.dtype.size() < 4 || !is_integer(dtype) {
        let given = state.dtype;
        flow.fail(error!(
            Unsupported,
            "it cannot make {dtype} from a state of {given}{state_dims:?}"
        ));
        return vec![state, flow.zeros(dtype, dims)];
    }
    let state_dtype = state.dtype;
    let state = State { words: bitcast(flow, state, DType::U32, &[count]), count };
    let layout = Layout::new(algorithm, dims, dtype.size().div_ceil(4));
    let block_dims = layout.block_dims();

    let word_dtype = if dtype.size() < 4 { dtype } else { DType::U32 };
    let block_words = layout.block_words;
    let words = flow.array(word_dtype, layout.dims, move |code, [outer, position, inner]| {
        let block =
            Index::from_axes(code.builder, &[outer, position / block_words, inner], &block_dims);
        let counter = state.counter(code, block.flat);
        let words = match block_words {
            2 => threefry(state.key(code), counter).to_vec(),
            _ => philox(state.key(code), counter).to_vec(),
        };
        choose(position % block_words, &words).convert(word_dtype).into()
    });
    let next = flow.array(DType::U32, [count], move |code, [position]| {
        let counter = state.counter(code, code.index(count_of(&block_dims)));
        choose(position, &[&state.key(code)[..], &counter].concat()).into()
    });
    vec![bitcast(flow, next, state_dtype, &state_dims), bitcast(flow, words, dtype, dims)]
}

fn choose<'b>(position: Value<'b>, choices: &[Value<'b>]) -> Value<'b> {
    let others = choices.iter().enumerate().skip(1);
    others
        .fold(choices[0], |earlier, (number, &choice)| position.eq(number).select(choice, earlier))
}
