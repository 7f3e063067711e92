//! The dataflow: a program as immutable tensors, and the nodes that make them.
//!
//! Nearly every operation is a *formula*, which is a closure that writes the code for one element,
//! given its index. It may read any earlier tensor at any index. Fusing two operations is then only
//! a matter of calling the one's closure where the other reads its result. An *update* is a closure
//! that changes some elements of its targets. The other nodes are loops, branches and host calls.
//!
//! A closure is run once when its node is added, only to find what it reads and costs. See `trace`.
//!
//! Adding a node never fails. The first error is kept, and the tensors still have the right types.

mod binding;
mod code;
mod constants;
mod control;
mod index;
mod template;
mod tiling;
mod trace;
mod watch;

use std::rc::Rc;

use ebbtide_kernel::{DType, Target, Value};
use ebbtide_runtime_core::{Error, HostArray, Result, error};
use ebbtide_stablehlo::Location;

pub(crate) use self::binding::Binding;
pub(crate) use self::code::{Bound, Code};
pub(crate) use self::constants::ConstantKey;
use self::constants::Constants;
pub(crate) use self::control::{HostCall, Lambda, Loop, Region};
pub(crate) use self::index::Index;
pub(crate) use self::template::{Factors, Fold, Product, Reducer, Template, Term};
pub(crate) use self::tiling::{Tile, Tiling, merge_last_axes};
pub(crate) use self::trace::{Cost, Trace};
pub(crate) use self::watch::Access;
use crate::Device;
use crate::import::Repeats;
use crate::number::{Number, real_dtype};

/// The most nodes of a dataflow. A graph can have no more.
const MAX_NODES: usize = 1 << 20;
/// The most operations, operands and axes of a module with its calls inlined.
const MAX_PARTS: usize = 1 << 25;

pub(crate) type NodeId = usize;
pub(crate) type BlockId = usize;

/// The block of the function itself.
pub(crate) const TOP: BlockId = 0;

/// One result of a node.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Slot {
    pub(crate) node: NodeId,
    pub(crate) result: usize,
}

/// A slot, seen with some shape. So a reshape needs no node.
#[derive(Clone, Copy)]
pub(crate) struct Tensor {
    pub(crate) slot: Slot,
    pub(crate) dtype: DType,
    /// An index into [`Dataflow::shapes`].
    shape: usize,
}

/// Gives the element at an index, for each of a node's results.
type Formula = Box<dyn for<'b> Fn(&Code<'b>, &Index<'b>) -> Vec<Number<'b>>>;
/// Does one item's work on the targets.
type Update = Box<dyn for<'b> Fn(&Code<'b>, &Index<'b>, &[Binding<'b>])>;

pub(crate) enum Kind {
    /// A parameter of the function, or a value that a loop carries.
    Input,
    /// The index of a counted loop that has this many iterations.
    Counter(usize),
    /// A parameter of a [`Lambda`].
    Argument,
    /// A tensor with any contents, for an update that writes all of it.
    Blank,
    /// A tensor whose elements are equal, with the encodings of their real and imaginary parts.
    Splat([u64; 2]),
    Constant(HostArray),
    Formula(Formula, Trace),
    /// Its results are the `targets`, after `body` has run for each index within `items`.
    Update {
        targets: Vec<Tensor>,
        items: Rc<[usize]>,
        body: Update,
        trace: Trace,
    },
    Loop(Loop),
    Branch {
        selector: Tensor,
        cases: Vec<Region>,
    },
    /// An operand that is `None` is a token.
    Host {
        call: HostCall,
        operands: Vec<Option<Tensor>>,
    },
}

pub(crate) struct Node {
    pub(crate) kind: Kind,
    pub(crate) template: Option<Template>,
    pub(crate) results: Vec<Tensor>,
    pub(crate) block: BlockId,
    pub(crate) origin: Origin,
}

/// The operation of the module that a node comes from.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub(crate) name: Rc<str>,
    pub(crate) location: Location,
}

impl Origin {
    /// Puts the operation's source line and name before the message of `error`.
    pub(crate) fn blame(&self, error: Error) -> Error {
        let error = error.within(&self.name);
        if self.location.is_known() { error.within(&self.location) } else { error }
    }
}

/// Nodes that run together: the function's own, a loop's body, a case of a branch, or a lambda.
#[derive(Default)]
pub(crate) struct Block {
    pub(crate) nodes: Vec<NodeId>,
    /// The loop or branch that runs the block. It comes after the block's nodes.
    pub(crate) owner: Option<NodeId>,
    /// Whether it, or a block within it, calls the host.
    pub(crate) has_effects: bool,
    /// Whether it is a lambda's, or lies within one.
    pub(crate) is_lambda: bool,
}

pub(crate) struct Dataflow {
    pub(crate) device: Device,
    /// Each node comes after all those that it reads.
    pub(crate) nodes: Vec<Node>,
    pub(crate) blocks: Vec<Block>,
    /// Where the nodes that are being added come from.
    pub(crate) origin: Origin,
    pub(crate) repeats: Repeats,
    shapes: Vec<Rc<[usize]>>,
    /// The block that nodes are being added to.
    current: BlockId,
    constants: Constants,
    /// How much of [`MAX_PARTS`] has been spent.
    parts: usize,
    error: Option<Error>,
}

impl Dataflow {
    pub(crate) fn new(device: Device) -> Self {
        Self {
            device,
            nodes: Vec::new(),
            blocks: vec![Block::default()],
            origin: Origin::default(),
            repeats: Repeats::default(),
            shapes: Vec::new(),
            current: TOP,
            constants: Constants::default(),
            parts: 0,
            error: None,
        }
    }

    /// Records an error of the current operation, unless there has been one.
    pub(crate) fn fail(&mut self, error: Error) {
        self.error.get_or_insert_with(|| self.origin.blame(error));
    }

    /// Returns the first error, if there has been one.
    pub(crate) fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    /// Counts work that may add no node, so that a small module cannot take unlimited time.
    pub(crate) fn spend(&mut self, parts: usize) {
        self.parts = self.parts.saturating_add(parts);
        if self.parts > MAX_PARTS {
            self.fail(error!(
                LimitExceeded,
                "with its calls inlined, the module has over {MAX_PARTS} operations, operands and axes"
            ));
        }
    }

    /// Refuses an operation whose indices, on the way, may be as large as `extent`.
    pub(crate) fn check_extent(&mut self, extent: u128) {
        let most = if self.device.target == Target::SpirV { i32::MAX.into() } else { i64::MAX };
        if extent > most as u128 {
            self.fail(error!(LimitExceeded, "it needs {extent} indices; the limit here is {most}"));
        }
    }

    pub(crate) fn index_dtype(&self) -> DType {
        self.device.target.index_dtype()
    }

    pub(crate) fn current_block(&self) -> BlockId {
        self.current
    }

    /// The number of iterations of the loop whose index is the node `counter`.
    pub(crate) fn iterations(&self, counter: NodeId) -> usize {
        if let Kind::Counter(count) = self.nodes[counter].kind { count } else { 1 }
    }

    pub(crate) fn is_in_lambda(&self) -> bool {
        self.blocks[self.current].is_lambda
    }

    pub(crate) fn dims(&self, tensor: Tensor) -> Rc<[usize]> {
        self.shapes[tensor.shape].clone()
    }

    /// The number of elements.
    pub(crate) fn count(&self, tensor: Tensor) -> usize {
        count_of(&self.shapes[tensor.shape])
    }

    /// The bytes of all of `tensors` together. It saturates.
    pub(crate) fn bytes(&self, tensors: impl IntoIterator<Item = Tensor>) -> usize {
        let sizes = tensors.into_iter().map(|it| self.count(it).saturating_mul(it.dtype.size()));
        sizes.fold(0, usize::saturating_add)
    }

    /// The result in `slot`, with the shape that its node gives it.
    pub(crate) fn tensor(&self, slot: Slot) -> Tensor {
        self.nodes[slot.node].results[slot.result]
    }

    /// The same elements with other dimensions, which must have the same product.
    pub(crate) fn reshape(&mut self, tensor: Tensor, dims: &[usize]) -> Tensor {
        self.shapes.push(dims.into());
        Tensor { shape: self.shapes.len() - 1, ..tensor }
    }

    /// The encodings of every element's parts, if they are known to be the same.
    pub(crate) fn splat_bits(&self, tensor: Tensor) -> Option<[u64; 2]> {
        match self.nodes[tensor.slot.node].kind {
            Kind::Splat(bits) => Some(bits),
            _ => None,
        }
    }

    /// Adds a node with a result of each of `types`.
    fn add(&mut self, kind: Kind, types: &[(DType, Rc<[usize]>)]) -> Vec<Tensor> {
        let node = self.nodes.len();
        if node >= MAX_NODES {
            self.fail(error!(LimitExceeded, "the module has over {MAX_NODES} steps; use a loop"));
        }
        let is_data = matches!(kind, Kind::Splat(_) | Kind::Constant(_));
        if self.is_in_lambda() && !is_data && !matches!(kind, Kind::Argument | Kind::Formula(..)) {
            self.fail(error!(Unsupported, "it cannot be part of a function of single elements"));
        }
        let mut results = Vec::new();
        for (result, (dtype, dims)) in types.iter().enumerate() {
            self.check_type(*dtype, dims);
            self.shapes.push(dims.clone());
            let shape = self.shapes.len() - 1;
            results.push(Tensor { slot: Slot { node, result }, dtype: *dtype, shape });
        }
        let block = if is_data { TOP } else { self.current };
        self.blocks[block].nodes.push(node);
        self.nodes.push(Node {
            kind,
            template: None,
            results: results.clone(),
            block,
            origin: self.origin.clone(),
        });
        results
    }

    fn add_one(&mut self, kind: Kind, dtype: DType, dims: &[usize]) -> Tensor {
        self.add(kind, &[(dtype, dims.into())])[0]
    }

    fn check_type(&mut self, dtype: DType, dims: &[usize]) {
        let is_offered = match real_dtype(dtype) {
            DType::F64 => self.device.has_f64,
            DType::I64 | DType::U64 => self.device.has_i64,
            _ => true,
        };
        if !is_offered {
            self.fail(error!(Unsupported, "the device has no arithmetic on {dtype}"));
        }
        let parts = dtype.size() / real_dtype(dtype).size();
        self.check_extent(count_of(dims) as u128 * parts as u128);
    }

    fn types_of(&self, tensors: &[Tensor]) -> Vec<(DType, Rc<[usize]>)> {
        tensors.iter().map(|&tensor| (tensor.dtype, self.dims(tensor))).collect()
    }

    pub(crate) fn input(&mut self, dtype: DType, dims: &[usize]) -> Tensor {
        self.add_one(Kind::Input, dtype, dims)
    }

    pub(crate) fn blank(&mut self, dtype: DType, dims: &[usize]) -> Tensor {
        self.add_one(Kind::Blank, dtype, dims)
    }

    pub(crate) fn splat(&mut self, dtype: DType, dims: &[usize], bits: [u64; 2]) -> Tensor {
        self.add_one(Kind::Splat(bits), dtype, dims)
    }

    pub(crate) fn zeros(&mut self, dtype: DType, dims: &[usize]) -> Tensor {
        self.splat(dtype, dims, [0; 2])
    }

    /// Tensors of one shape, whose elements at each index are computed together.
    pub(crate) fn formulas(
        &mut self,
        dtypes: &[DType],
        dims: &[usize],
        formula: impl for<'b> Fn(&Code<'b>, &Index<'b>) -> Vec<Number<'b>> + 'static,
    ) -> Vec<Tensor> {
        let mut trace = Trace::default();
        let mut known = None;
        if count_of(dims) == 0 {
            known = Some(vec![[0; 2]; dtypes.len()]);
        } else if !self.is_in_lambda() && self.error.is_none() {
            match trace::run(self, dims, &formula) {
                Ok(traced) => (trace, known) = traced,
                Err(error) => self.fail(error),
            }
        }
        if let Some(known) = known {
            let splats = dtypes.iter().zip(known);
            return splats.map(|(&dtype, bits)| self.splat(dtype, dims, bits)).collect();
        }
        let types: Vec<_> = dtypes.iter().map(|&dtype| (dtype, dims.into())).collect();
        self.add(Kind::Formula(Box::new(formula), trace), &types)
    }

    /// A tensor with a formula for its element at each index.
    pub(crate) fn formula(
        &mut self,
        dtype: DType,
        dims: &[usize],
        formula: impl for<'b> Fn(&Code<'b>, &Index<'b>) -> Number<'b> + 'static,
    ) -> Tensor {
        self.formulas(&[dtype], dims, move |code, index| vec![formula(code, index)])[0]
    }

    /// Like [`formula`](Self::formula), for a rank that is fixed.
    pub(crate) fn array<const RANK: usize>(
        &mut self,
        dtype: DType,
        dims: [usize; RANK],
        formula: impl for<'b> Fn(&Code<'b>, [Value<'b>; RANK]) -> Number<'b> + 'static,
    ) -> Tensor {
        self.formula(dtype, &dims, move |code, index| formula(code, index.fixed()))
    }

    /// The `targets`, after `body` has run for each index within `items`. The items run side by
    /// side, so none may use an element that another writes.
    pub(crate) fn update(
        &mut self,
        targets: &[Tensor],
        items: &[usize],
        body: impl for<'b> Fn(&Code<'b>, &Index<'b>, &[Binding<'b>]) + 'static,
    ) -> Vec<Tensor> {
        let is_empty = count_of(items) == 0 || targets.iter().all(|&it| self.count(it) == 0);
        if is_empty || self.error.is_some() {
            return targets.to_vec();
        }
        let mut trace = Trace::default();
        if !self.is_in_lambda() {
            let traced = trace::run(self, items, &|code, index| {
                let stand_in = |it: &Tensor| Binding::output(code, it.dtype, 1);
                body(code, index, &targets.iter().map(stand_in).collect::<Vec<_>>());
                Vec::new()
            });
            match traced {
                Ok((traced, _)) => trace = traced,
                Err(error) => self.fail(error),
            }
        }
        let types = self.types_of(targets);
        let targets = targets.to_vec();
        self.add(Kind::Update { targets, items: items.into(), body: Box::new(body), trace }, &types)
    }
}

/// The number of elements in a shape. It saturates, so that the limits can refuse it.
pub(crate) fn count_of(dims: &[usize]) -> usize {
    dims.iter().fold(1, |count, &size| count.saturating_mul(size))
}
