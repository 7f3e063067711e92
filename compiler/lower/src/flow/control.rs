//! The nodes that have blocks of their own, and calls of the host.

use std::rc::Rc;

use ebbtide_kernel::DType;

use super::{Block, BlockId, Dataflow, Kind, NodeId, Tensor};

/// A block, and the tensors that it ends with.
pub(crate) struct Region {
    pub(crate) block: BlockId,
    pub(crate) results: Vec<Tensor>,
}

pub(crate) struct Loop {
    /// The node of the index, if the number of iterations is known. Otherwise the loop runs while
    /// its first carried value is true.
    pub(crate) counter: Option<NodeId>,
    /// The carried values before the first iteration.
    pub(crate) inits: Vec<Tensor>,
    /// The carried values as the body reads them.
    pub(crate) carried: Vec<Tensor>,
    pub(crate) body: Region,
}

/// A function of single elements, such as a sort's comparator, that formulas can apply.
#[derive(Clone)]
pub(crate) struct Lambda {
    pub(super) parameters: Rc<[Tensor]>,
    pub(super) results: Rc<[Tensor]>,
}

impl Lambda {
    pub(crate) fn result_dtypes(&self) -> Vec<DType> {
        self.results.iter().map(|result| result.dtype).collect()
    }

    /// The same function, with the two halves of its parameters swapped.
    pub(crate) fn flipped(&self) -> Self {
        let (first, second) = self.parameters.split_at(self.parameters.len() / 2);
        Self { parameters: [second, first].concat().into(), results: self.results.clone() }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum HostCall {
    /// Sends its operand on a channel.
    Send(u16),
    /// Receives its result on a channel.
    Recv(u16),
    /// Calls the callback that has this position.
    Indexed(usize),
}

impl Dataflow {
    /// Adds what `body` adds to a new block.
    fn region(&mut self, is_lambda: bool, body: impl FnOnce(&mut Self) -> Vec<Tensor>) -> Region {
        let block = self.blocks.len();
        self.blocks.push(Block { is_lambda: is_lambda || self.is_in_lambda(), ..Block::default() });
        let outer = std::mem::replace(&mut self.current, block);
        let results = body(self);
        self.current = outer;
        self.blocks[outer].has_effects |= self.blocks[block].has_effects;
        Region { block, results }
    }

    pub(crate) fn lambda(
        &mut self,
        dtypes: &[DType],
        body: impl FnOnce(&mut Self, &[Tensor]) -> Vec<Tensor>,
    ) -> Lambda {
        let mut parameters = Vec::new();
        let region = self.region(true, |flow| {
            parameters.extend(dtypes.iter().map(|&it| flow.add_one(Kind::Argument, it, &[])));
            body(flow, &parameters)
        });
        Lambda { parameters: parameters.into(), results: region.results.into() }
    }

    /// A loop with `count` iterations. `body` gets the index as a scalar of the index dtype, and
    /// the carried values, and returns the next ones.
    pub(crate) fn repeat(
        &mut self,
        count: usize,
        inits: &[Tensor],
        body: impl FnOnce(&mut Self, Tensor, &[Tensor]) -> Vec<Tensor>,
    ) -> Vec<Tensor> {
        self.check_extent(count as u128);
        let index_dtype = self.index_dtype();
        match count {
            0 => inits.to_vec(),
            1 => {
                let zero = self.zeros(index_dtype, &[]);
                body(self, zero, inits)
            }
            _ => self.add_loop(inits, |flow, carried| {
                let counter = flow.add_one(Kind::Counter(count), index_dtype, &[]);
                // A counter is only ever a kernel's scalar, whereas a formula can also be stored.
                let index = flow.array(index_dtype, [], move |code, []| code.scalar(counter));
                (Some(counter.slot.node), body(flow, index, carried))
            }),
        }
    }

    /// A loop that runs while its first carried value, which is a bool, is true.
    pub(crate) fn repeat_while(
        &mut self,
        inits: &[Tensor],
        body: impl FnOnce(&mut Self, &[Tensor]) -> Vec<Tensor>,
    ) -> Vec<Tensor> {
        self.add_loop(inits, |flow, carried| (None, body(flow, carried)))
    }

    fn add_loop(
        &mut self,
        inits: &[Tensor],
        build: impl FnOnce(&mut Self, &[Tensor]) -> (Option<NodeId>, Vec<Tensor>),
    ) -> Vec<Tensor> {
        let types = self.types_of(inits);
        let mut counter = None;
        let mut carried = Vec::new();
        let body = self.region(false, |flow| {
            carried = flow.add(Kind::Input, &types);
            let results;
            (counter, results) = build(flow, &carried);
            results
        });
        self.blocks[body.block].owner = Some(self.nodes.len());
        self.add(Kind::Loop(Loop { counter, inits: inits.to_vec(), carried, body }), &types)
    }

    /// The results of the case whose number is in `selector`, or else of the last. `case` adds the
    /// nodes of each of the `count` cases, whose results must have the same types.
    pub(crate) fn branch(
        &mut self,
        selector: Tensor,
        count: usize,
        mut case: impl FnMut(&mut Self, usize) -> Vec<Tensor>,
    ) -> Vec<Tensor> {
        if let Some([bits, _]) = self.splat_bits(selector) {
            // A negative number's encoding is past every case, as it should be.
            return case(self, bits.min(count as u64 - 1) as usize);
        }
        let cases: Vec<_> =
            (0..count).map(|number| self.region(false, |flow| case(flow, number))).collect();
        for case in &cases {
            self.blocks[case.block].owner = Some(self.nodes.len());
        }
        let types = self.types_of(&cases[0].results);
        self.add(Kind::Branch { selector, cases }, &types)
    }

    /// Calls the host, after all the calls that were added before.
    pub(crate) fn call_host(
        &mut self,
        call: HostCall,
        operands: Vec<Option<Tensor>>,
        results: &[(DType, Rc<[usize]>)],
    ) -> Vec<Tensor> {
        self.blocks[self.current].has_effects = true;
        self.add(Kind::Host { call, operands }, results)
    }
}
