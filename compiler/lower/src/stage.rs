//! A *stage* is a step that a kernel can do, with the method that suits it.
//!
//! The method depends on how the step walks its inputs, and so does what it can share a kernel with.
//! Both are found by writing its fused formula once more, on a kernel that is thrown away.

use std::collections::BTreeSet;
use std::rc::Rc;

use ebbtide_kernel::{Builder, DType, Launch, Target, Value};
use ebbtide_runtime_core::Result;

use crate::flow::{
    Access, Binding, Bound, Code, Dataflow, Fold, Index, Kind, NodeId, Product, Template, count_of,
};
use crate::fuse::{Effort, Fusion};
use crate::ops::fold::MAX_SERIAL_TERMS;
use crate::steps::{BufferId, Program, Task, Work};
use crate::tuning::Tuning;
use crate::write::{GpuTiles, LibraryTiles, Sides};

/// The shortest loop that is worth vectorising in C, and the shortest that a GPU's threads share.
const MIN_LANES: usize = 8;
const MIN_SHARED_TERMS: usize = 32;
/// On a GPU, a thread takes four elements only if there are this many, and its code is this short.
const MIN_WIDE_COUNT: usize = 32 << 10;
const MAX_WIDE_SIZE: usize = 256;

/// All that the passes so far have found.
pub(crate) struct Context<'a> {
    pub(crate) flow: &'a Dataflow,
    pub(crate) fusion: &'a Fusion<'a>,
    pub(crate) program: &'a Program,
    pub(crate) tuning: Tuning<'a>,
}

pub(crate) enum Method<'a> {
    /// Each element is computed by itself.
    Each,
    /// In C, neighbouring results are folded side by side.
    Across(&'a Fold),
    /// The terms of each result are shared among lanes, or among a workgroup's threads.
    Along(&'a Fold),
    /// In C, a library multiplies tiles.
    Library(&'a Product, LibraryTiles),
    /// On a GPU, each workgroup multiplies a tile.
    Tiles(&'a Product, GpuTiles),
}

/// A way to cut a stage into rows, by the positions along its first axes.
pub(crate) struct Cut {
    pub(crate) rows: usize,
    pub(crate) axes: usize,
    /// The buffers of which a row may use more than its own row.
    pub(crate) strays: BTreeSet<BufferId>,
}

pub(crate) struct Stage<'a> {
    pub(crate) work: &'a Work,
    /// The formula with a template that it includes.
    pub(crate) anchor: Option<NodeId>,
    /// The shape of the anchor, or else of the results or the update's items.
    pub(crate) dims: Rc<[usize]>,
    pub(crate) method: Method<'a>,
    /// How many neighbouring elements or terms a GPU's thread takes at once.
    pub(crate) width: usize,
    pub(crate) effort: Effort,
    /// The first has one row, and each has more than the one before.
    pub(crate) cuts: Vec<Cut>,
    /// Its buffers in the order of their first use, so that equal work gives equal kernels.
    pub(crate) buffers: Vec<BufferId>,
}

impl<'a> Stage<'a> {
    pub(crate) fn new(context: &Context<'a>, work: &'a Work) -> Self {
        let Context { flow, fusion, .. } = *context;
        let anchor = fusion.anchor(work.node).filter(|_| work.task == Task::Formula);
        let dims = match (&flow.nodes[work.node].kind, anchor) {
            (Kind::Update { items, .. }, _) if work.task == Task::Update => items.clone(),
            (_, Some(anchor)) => flow.dims(flow.nodes[anchor].results[0]),
            _ => flow.dims(work.outputs[0].0),
        };
        let effort = match work.task {
            Task::Copy => Effort { size: 1, steps: 1.0, total: 1.0 },
            _ => fusion.effort(work.node),
        };
        let mut stage = Self {
            work,
            anchor,
            dims,
            method: Method::Each,
            width: 1,
            effort,
            cuts: vec![Cut { rows: 1, axes: 0, strays: BTreeSet::new() }],
            buffers: Vec::new(),
        };
        if work.task == Task::Formula {
            // A stage that cannot be examined stays plain, and writing it reports what is wrong.
            let _ = stage.examine(context);
        }
        for buffer in work.buffers() {
            if !stage.buffers.contains(&buffer) {
                stage.buffers.push(buffer);
            }
        }
        stage
    }

    /// The instructions that the stage runs, where one that is vectorised counts for each lane.
    pub(crate) fn cost(&self) -> f64 {
        let each = match self.method {
            Method::Library(..) => self.effort.size as f64 + self.effort.steps,
            _ => self.effort.total,
        };
        count_of(&self.dims) as f64 * each
    }

    pub(crate) fn cut(&self, rows: usize) -> Option<&Cut> {
        self.cuts.iter().find(|cut| cut.rows == rows)
    }

    /// Whether the stage can be cut into `rows`, none of which uses another's part of `buffer`.
    pub(crate) fn keeps_to_rows(&self, rows: usize, buffer: BufferId) -> bool {
        self.cut(rows).is_some_and(|cut| !cut.strays.contains(&buffer))
    }

    /// The index, in the shape of the results, of the element that has `axes` in the stage's.
    pub(crate) fn result_index<'b>(&self, code: &Code<'b>, axes: &[Value<'b>]) -> Index<'b> {
        let index = Index::from_axes(code.builder, axes, &self.dims);
        match self.anchor {
            Some(_) => index.reshaped(&self.dims, &code.flow.dims(self.work.outputs[0].0)),
            None => index,
        }
    }

    fn examine(&mut self, context: &Context<'a>) -> Result<()> {
        let flow = context.flow;
        let builder = Builder::new(flow.device.target, Launch::Items(1));
        let code = Code::new(&builder, flow);
        for &(tensor, _) in &self.work.inputs {
            code.bind(
                tensor.slot,
                Bound::Memory(Binding::input(&code, tensor.dtype, flow.count(tensor))),
            );
        }
        for counter in &self.work.counters {
            let index = builder.unknown_index(flow.iterations(counter.slot.node) as u64);
            code.bind(counter.slot, Bound::Scalar(index.into()));
        }
        let axes = code.unknown_axes(&self.dims);
        let method = match self.anchor.and_then(|it| flow.nodes[it].template.as_ref()) {
            Some(Template::Fold(fold)) => self.fold_method(&code, fold, &axes),
            Some(Template::Product(product)) => self.product_method(context, &code, product),
            None => Method::Each,
        };

        let cut_axes = self.cut_axes(&method);
        let rows = cut_axes.iter().map(|&end| {
            let dims = &self.dims[..end];
            (count_of(dims), Index::from_axes(&builder, &axes[..end], dims).flat)
        });
        let accesses = code.watch(&[], &rows.collect::<Vec<_>>(), || {
            code.evaluate(self.work.node, &self.result_index(&code, &axes));
        });
        builder.check()?;
        self.note_accesses(&cut_axes, &accesses);
        self.method = method;
        if self.can_be_wide(flow) {
            self.width = context.tuning.width();
        }
        Ok(())
    }

    /// The numbers of leading axes by which the stage can be cut, apart from none.
    fn cut_axes(&self, method: &Method<'_>) -> Vec<usize> {
        let can_be_fixed = |&axis: &usize| match method {
            Method::Library(product, _) => product.batch.contains(&axis) || self.dims[axis] == 1,
            Method::Tiles(..) => false,
            _ => true,
        };
        let axes = (0..self.dims.len()).take_while(can_be_fixed);
        axes.filter(|&axis| self.dims[axis] > 1).map(|axis| axis + 1).collect()
    }

    fn note_accesses(&mut self, cut_axes: &[usize], accesses: &[Access]) {
        let mut cuts: Vec<_> = (cut_axes.iter())
            .map(|&axes| Cut { rows: count_of(&self.dims[..axes]), axes, strays: BTreeSet::new() })
            .collect();
        for access in accesses {
            let input = self.work.inputs.iter().find(|it| it.0.slot == access.slot);
            let &(_, buffer) = input.expect("only the inputs are in memory");
            if !self.buffers.contains(&buffer) {
                self.buffers.push(buffer);
            }
            for (cut, _) in cuts.iter_mut().zip(&access.is_in_row).filter(|(_, is_in)| !**is_in) {
                cut.strays.insert(buffer);
            }
        }
        self.cuts.extend(cuts);
    }

    fn fold_method<'b>(&self, code: &Code<'b>, fold: &'a Fold, axes: &[Value<'b>]) -> Method<'a> {
        let is_c = code.builder.target() == Target::C;
        let length = count_of(&fold.over);
        if fold.over.is_empty() {
            return Method::Each;
        }
        let position = code.unknown_axes(&fold.over);
        let last_long = fold.over.iter().rposition(|&size| size > 1).unwrap_or(0);
        let [stride] =
            code.main_strides([position[last_long]], || drop((fold.terms)(code, axes, &position)));
        let are_terms_neighbours = matches!(stride, Some(-1 | 1));
        let has_few_results = count_of(&self.dims) < MIN_LANES;
        let is_long = length >= if is_c { 2 * MIN_LANES } else { MIN_SHARED_TERMS };
        let suits_sharing = are_terms_neighbours || has_few_results || length > MAX_SERIAL_TERMS;
        match fold.reducer.unordered {
            Some(_) if is_long && suits_sharing => Method::Along(fold),
            _ if is_c && !has_few_results && !(are_terms_neighbours && is_long) => {
                Method::Across(fold)
            }
            _ => Method::Each,
        }
    }

    fn product_method(
        &self,
        context: &Context<'_>,
        code: &Code<'_>,
        product: &'a Product,
    ) -> Method<'a> {
        let sides = Sides::of(product, &self.dims);
        let dtype = context.flow.nodes[self.anchor.unwrap_or(self.work.node)].results[0].dtype;
        if code.builder.target() == Target::C {
            return Method::Library(product, LibraryTiles::new(&sides, dtype));
        }
        Method::Tiles(product, context.tuning.tiles(&sides, sides.are_along_depth(code)[1]))
    }

    /// Whether a GPU's thread may gain from loading and storing four elements at once.
    fn can_be_wide(&self, flow: &Dataflow) -> bool {
        let (dims, count) = match self.method {
            Method::Each if self.effort.steps <= 1.0 => (&self.dims[..], count_of(&self.dims)),
            Method::Along(fold) => (&fold.over[..], count_of(&self.dims) * count_of(&fold.over)),
            _ => return false,
        };
        let mut tensors = self.work.inputs.iter().chain(&self.work.outputs);
        flow.device.target != Target::C
            && dims.last().is_some_and(|it| it.is_multiple_of(4))
            && count >= MIN_WIDE_COUNT
            && self.effort.size <= MAX_WIDE_SIZE
            && tensors.any(|(it, _)| it.dtype == DType::F32)
    }
}
