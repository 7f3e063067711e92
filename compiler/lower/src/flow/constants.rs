//! The constants that are not splats. Each is made once, however often it is asked for.

use std::collections::HashMap;

use ebbtide_kernel::DType;
use ebbtide_runtime_core::{Bytes, HostArray, ValueType, error};

use super::{Dataflow, Kind, Tensor, count_of};

/// The most bytes of all constants. It is twice what a module's file can hold.
const MAX_BYTES: u64 = 4 << 30;

/// What a constant holds. Those with the same key and dtype are equal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ConstantKey {
    /// The bytes at this address in the module.
    Literal(usize),
    /// The roots of unity, or Bluestein's chirp, for a transform of this length.
    Roots(usize),
    Chirp(usize),
}

#[derive(Default)]
pub(super) struct Constants {
    known: HashMap<(ConstantKey, DType), Tensor>,
    bytes: u64,
}

impl Dataflow {
    /// The constant with this key. If it is new, `fill` writes its elements as they lie in memory.
    pub(crate) fn constant(
        &mut self,
        key: ConstantKey,
        dtype: DType,
        dims: &[usize],
        fill: impl FnOnce(&mut [u8]),
    ) -> Tensor {
        if let Some(&known) = self.constants.known.get(&(key, dtype)) {
            return self.reshape(known, dims);
        }
        let count = count_of(dims);
        self.constants.bytes += (count * dtype.size()) as u64;
        if self.constants.bytes > MAX_BYTES {
            self.fail(error!(LimitExceeded, "the constants have over {}", Bytes(MAX_BYTES)));
        }
        let array = self.check().and_then(|()| {
            HostArray::filled(ValueType::new(dtype, [count])?, |bytes| {
                fill(bytes);
                Ok(())
            })
        });
        let tensor = match array {
            Ok(array) => self.add_one(Kind::Constant(array), dtype, dims),
            Err(error) => {
                self.fail(error);
                self.zeros(dtype, dims)
            }
        };
        self.constants.known.insert((key, dtype), tensor);
        tensor
    }
}
