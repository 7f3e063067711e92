//! The structure of a formula that loops. Such a formula can be computed by one thread for each
//! element, and its template lets `write` do better.

use std::rc::Rc;

use ebbtide_kernel::{DType, Value};
use ebbtide_stablehlo::BinaryOp;

use super::{Code, Cost, Dataflow, Kind, Lambda, Tensor};
use crate::number::Number;

pub(crate) enum Template {
    Fold(Fold),
    Product(Product),
}

/// What one position adds to a fold's result.
pub(crate) struct Term<'b> {
    /// One number for each result.
    pub(crate) numbers: Vec<Number<'b>>,
    /// The term is skipped if this is false.
    pub(crate) exists: Value<'b>,
}

/// Gives the term for a result's axes, and the axes of a position that is folded over.
pub(crate) type Terms = Rc<dyn for<'b> Fn(&Code<'b>, &[Value<'b>], &[Value<'b>]) -> Term<'b>>;
/// Likewise, one of the two factors of a term.
pub(crate) type Factors = Rc<dyn for<'b> Fn(&Code<'b>, &[Value<'b>], &[Value<'b>]) -> Number<'b>>;

/// Each element combines a term for every position in `over`.
#[derive(Clone)]
pub(crate) struct Fold {
    pub(crate) over: Vec<usize>,
    pub(crate) reducer: Reducer,
    pub(crate) terms: Terms,
}

/// Each element sums `lhs * rhs` for every position in `depth`.
#[derive(Clone)]
pub(crate) struct Product {
    /// The result's axes on which both factors depend.
    pub(crate) batch: Vec<usize>,
    /// Those on which only `lhs` depends.
    pub(crate) rows: Vec<usize>,
    /// Those on which only `rhs` depends.
    pub(crate) columns: Vec<usize>,
    pub(crate) depth: Vec<usize>,
    pub(crate) lhs: Factors,
    pub(crate) rhs: Factors,
    /// The dtype of both factors. It is that of the sums, or else `F16`.
    pub(crate) factor_dtype: DType,
}

/// How terms are combined. They may be grouped in any way, and each group starts from `inits`.
#[derive(Clone)]
pub(crate) struct Reducer {
    pub(crate) inits: Vec<Tensor>,
    pub(crate) combine: Lambda,
    /// The operation that `combine` consists of, if it lets the terms come in any order. Otherwise
    /// they keep their order.
    pub(crate) unordered: Option<BinaryOp>,
}

impl Reducer {
    /// `op` is the only operation of `combine`, if it has only one.
    pub(crate) fn new(inits: Vec<Tensor>, combine: Lambda, op: Option<BinaryOp>) -> Self {
        use BinaryOp::*;
        let commutes = |op: &BinaryOp| match combine.result_dtypes()[..] {
            [DType::C64 | DType::C128] => *op == Add,
            // It has no zero to start a sum from.
            [DType::F8E8M0Fnu] => false,
            _ => matches!(op, Add | Multiply | Maximum | Minimum | And | Or | Xor),
        };
        Self { inits, unordered: op.filter(commutes), combine }
    }

    pub(crate) fn start<'b>(&self, code: &Code<'b>) -> Vec<Number<'b>> {
        let inits = self.inits.iter().zip(self.combine.result_dtypes());
        inits.map(|(&init, dtype)| code.scalar(init).convert(dtype)).collect()
    }

    /// For an unordered reducer, a number that a total may take in any number of times.
    pub(crate) fn neutral<'b>(&self, code: &Code<'b>) -> Number<'b> {
        let init = self.start(code)[0];
        match self.unordered {
            Some(BinaryOp::Add | BinaryOp::Xor) => init.map(|_| init.real_like(-0.0)),
            Some(BinaryOp::Multiply) => init.like(1),
            _ => init,
        }
    }

    pub(crate) fn step<'b>(
        &self,
        code: &Code<'b>,
        totals: &[Number<'b>],
        term: &Term<'b>,
    ) -> Vec<Number<'b>> {
        let combined = code.apply(&self.combine, &[totals, &term.numbers].concat());
        combined.into_iter().zip(totals).map(|(new, &old)| new.when(term.exists, old)).collect()
    }
}

impl Dataflow {
    /// Says what the formula of `tensor` computes, unless that has turned out to need no loop.
    pub(crate) fn describe(&mut self, tensor: Tensor, template: Template) {
        let node = &mut self.nodes[tensor.slot.node];
        if matches!(&node.kind, Kind::Formula(_, trace) if trace.cost == Cost::Looping) {
            node.template = Some(template);
        }
    }
}
