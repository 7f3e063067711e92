//! What the threads of a subgroup can do together. CUDA calls a subgroup a warp.

use ebbtide_runtime_core::{DType, error};

use crate::builder::Builder;
use crate::ir::{Expr, Subgroup};
use crate::kernel::Target;
use crate::value::Value;

const WARP_THREADS: u32 = 32;

impl Builder {
    /// The index of this thread's subgroup in its workgroup.
    pub fn subgroup(&self) -> Value<'_> {
        match self.target() {
            Target::SpirV => self.counter(Expr::SubgroupIndex, self.threads().into()),
            _ => self.thread() / WARP_THREADS,
        }
    }

    /// The number of subgroups in a workgroup. On Vulkan only the driver knows it.
    pub fn subgroups(&self) -> Value<'_> {
        match self.target() {
            Target::SpirV => self.counter(Expr::SubgroupCount, u64::from(self.threads()) + 1),
            _ => self.index(self.threads().div_ceil(WARP_THREADS)),
        }
    }

    /// A bool that is true for one thread of each subgroup.
    pub fn leads_subgroup(&self) -> Value<'_> {
        match self.target() {
            Target::SpirV => self.evaluate(DType::Bool, Expr::LeadsSubgroup),
            _ => (self.thread() % WARP_THREADS).eq(0),
        }
    }
}

impl Value<'_> {
    /// The sum of this `F32` over the subgroup. All the workgroup's threads must reach it.
    pub fn subgroup_sum(self) -> Self {
        self.builder.expect(self, DType::F32, "the operand of subgroup_sum");
        self.over_subgroup(Subgroup::Sum)
    }

    /// Likewise, the [greatest](Self::max).
    pub fn subgroup_max(self) -> Self {
        self.builder.expect(self, DType::F32, "the operand of subgroup_max");
        // A GPU's own maximum of floats ignores NaNs, so it is given integers in the same order.
        let key = (!self.is_nan()).select(self.total_order_key(), i32::MAX);
        let greatest = key.over_subgroup(Subgroup::SignedMax);
        greatest.bitcast(DType::F32).total_order_key().bitcast(DType::F32)
    }

    fn over_subgroup(self, op: Subgroup) -> Self {
        let builder = self.builder;
        builder.expect_groups("a subgroup");
        match builder.target() {
            Target::C => return self,
            Target::Cuda if !builder.threads().is_multiple_of(WARP_THREADS) => {
                builder.fail(error!(InvalidArgument, "CUDA's subgroups need whole warps"));
            }
            _ => {}
        }
        builder.evaluate(self.dtype, Expr::OverSubgroup(op, self.id))
    }
}
