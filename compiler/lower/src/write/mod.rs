//! Writes the kernel of a group of stages.
//!
//! Each method cuts its stage into *units* of work that are independent. A stage that is alone gives
//! each unit to an item or a workgroup of the launch. In a group, each row loops over its own.

mod cooperative;
mod each;
mod fold;
mod library;
mod sides;
mod tiles;

use std::collections::HashMap;
use std::ops::Range;

use ebbtide_kernel::{Builder, DType, Kernel, Launch, Target, Value};
use ebbtide_runtime_core::Result;

pub(crate) use self::cooperative::CooperativeTiles;
pub(crate) use self::library::LibraryTiles;
pub(crate) use self::sides::Sides;
pub(crate) use self::tiles::TileShape;
use crate::batch::Batches;
use crate::flow::{Binding, Bound, Code, Index, Kind, NodeId, Slot, count_of};
use crate::group::{Group, Repeat, Rows};
use crate::number::Number;
use crate::stage::{Context, Method, Stage};
use crate::steps::{BufferId, Task, Until};

/// The innermost loop of a C kernel takes on more axes until it is this long.
const MIN_INNER_LOOP: usize = 16;

/// How a GPU's workgroup multiplies a tile.
#[derive(Clone, Copy)]
pub(crate) enum GpuTiles {
    InRegisters(TileShape),
    Cooperative(CooperativeTiles),
}

impl GpuTiles {
    /// A tile's rows and columns.
    fn lengths(&self) -> [usize; 2] {
        match self {
            Self::InRegisters(shape) => shape.lengths(),
            Self::Cooperative(tiles) => tiles.lengths(),
        }
    }
}

pub(crate) struct Written {
    /// Its arrays are the group's [arguments](Group::arguments).
    pub(crate) kernel: Kernel,
    /// The loops whose indices are its scalars. In a batch, the first row's number comes before them.
    pub(crate) counters: Vec<NodeId>,
}

/// The rows that a launch has, unless it has all.
pub(crate) type Batch<'a> = Option<(&'a Batches, &'a Range<usize>)>;

/// The elements of `buffer` that a launch is given.
pub(crate) fn elements(context: &Context<'_>, buffer: BufferId, batch: Batch<'_>) -> Range<usize> {
    let count = context.flow.count(context.program.buffers[buffer].tensor);
    let divided = batch.filter(|(batches, _)| batches.divided.contains(&buffer));
    divided.map_or(0..count, |(batches, rows)| batches.elements(rows, count))
}

/// The bytes of shared memory that a stage's method may take.
pub(crate) fn scratch_bytes(stage: &Stage<'_>, threads: u32) -> usize {
    match &stage.method {
        Method::Along(fold) => {
            threads as usize * fold.reducer.combine.result_dtypes()[0].size().max(4)
        }
        Method::Across(_) => fold::MAX_LANES_ACROSS * DType::C128.size(),
        Method::Library(_, tiles) => tiles.scratch_bytes(),
        _ => 0,
    }
}

pub(crate) fn kernel(
    context: &Context<'_>,
    group: &Group<'_>,
    batch: Batch<'_>,
) -> Result<Written> {
    let target = context.flow.device.target;
    let first = &group.stages[0];
    let threads = match (&group.rows, &first.method) {
        (Some(rows), _) => rows.threads,
        (None, Method::Along(fold)) if target != Target::C => {
            context.tuning.threads_for(count_of(&first.dims), count_of(&fold.over))
        }
        (None, Method::Tiles(_, GpuTiles::InRegisters(shape))) => shape.threads(),
        (None, Method::Tiles(_, GpuTiles::Cooperative(tiles))) => tiles.threads,
        (None, _) => 1,
    };
    let all_rows =
        group.rows.as_ref().map(|it| it.count).or(batch.map(|it| it.0.rows)).unwrap_or(1);
    let fixed = first.cut(all_rows).expect("the group was cut by its stages").axes;
    let units_each = if group.rows.is_some() { 1 } else { units(target, first, fixed) };
    let count = batch.map_or(all_rows, |(_, rows)| rows.len()) * units_each;
    let is_by_items = target != Target::C && threads == 1;
    let launch = match is_by_items {
        true => Launch::Items(count as u64),
        false => Launch::Groups { groups: count as u64, threads },
    };
    let builder = Builder::new(target, launch);
    let number = if is_by_items { builder.item() } else { builder.group() };
    let [row, unit] = Index::from_flat(number, &[count / units_each.max(1), units_each]).fixed();
    let mut writer = Writer {
        context,
        builder: &builder,
        group,
        row,
        unit,
        fixed,
        bindings: HashMap::new(),
        indices: HashMap::new(),
    };
    writer.bind_arguments(batch);
    writer.bind_locals(is_by_items);
    let counters = writer.write();
    Ok(Written { kernel: builder.finish()?, counters })
}

/// The number of units of a stage, for one position along its first `fixed` axes.
fn units(target: Target, stage: &Stage<'_>, fixed: usize) -> usize {
    match &stage.method {
        Method::Each => each::units(target, stage, fixed),
        Method::Across(it) => fold::lanes_across(stage, it, fixed).count(),
        Method::Along(_) => count_of(&stage.dims[fixed..]),
        Method::Library(product, tiles) => tiles.units(&Sides::of(product, &stage.dims), fixed),
        Method::Tiles(product, tiles) => {
            count_of(&Sides::of(product, &stage.dims).grid(tiles.lengths()))
        }
    }
}

struct Writer<'b> {
    context: &'b Context<'b>,
    builder: &'b Builder,
    group: &'b Group<'b>,
    row: Value<'b>,
    /// For a stage that is alone: its unit within the row, and how many axes the row stands for.
    unit: Value<'b>,
    fixed: usize,
    bindings: HashMap<BufferId, Binding<'b>>,
    /// The index of each counted loop, by its counter's node.
    indices: HashMap<NodeId, Value<'b>>,
}

impl<'b> Writer<'b> {
    fn bind_arguments(&mut self, batch: Batch<'_>) {
        let Self { context: Context { flow, program, .. }, group, .. } = *self;
        let code = Code::new(self.builder, flow);
        for buffer in group.arguments() {
            let declare = match group.writes(buffer) {
                false => Binding::input,
                true if group.overwrites(buffer) && group.repeat.is_none() => Binding::result,
                true => Binding::output,
            };
            let tensor = program.buffers[buffer].tensor;
            let count = elements(self.context, buffer, batch).len();
            self.bindings.insert(buffer, declare(&code, tensor.dtype, count));
        }
        let Some((batches, rows)) = batch else { return };
        let first = self.builder.scalar(self.builder.target().index_dtype());
        let first = first.clamp(0, batches.rows - rows.len());
        self.row = first + self.row;
        for &buffer in &batches.divided {
            let length = flow.count(program.buffers[buffer].tensor) / batches.rows;
            let part = self.bindings[&buffer].clone().starting_at(first * length);
            self.bindings.insert(buffer, part);
        }
    }

    fn bind_locals(&mut self, is_by_items: bool) {
        let Self { context: Context { flow, program, .. }, group, .. } = *self;
        let code = Code::new(self.builder, flow);
        let Some(Rows { count, locals, .. }) = &group.rows else { return };
        for &buffer in locals {
            let declare = if is_by_items { Binding::local } else { Binding::shared };
            let tensor = program.buffers[buffer].tensor;
            let length = flow.count(tensor) / count;
            let row = declare(&code, tensor.dtype, length).starting_at(self.row * length);
            self.bindings.insert(buffer, row);
        }
    }

    /// Writes the kernel's code, and returns the loops whose indices are its scalars.
    fn write(mut self) -> Vec<NodeId> {
        let Self { builder, group, .. } = self;
        let mut counters = Vec::new();
        // Clamping tells the builder a scalar's range, which saves the guards of loads.
        let mut scalar = |counter, count: usize| {
            counters.push(counter);
            builder.scalar(builder.target().index_dtype()).clamp(0, count - 1)
        };
        if let Some(Repeat { until: Until::Count(counter, count), per_launch }) = group.repeat {
            let launches = count.div_ceil(per_launch);
            let launch = if launches > 1 { scalar(counter, launches) } else { builder.index(0) };
            self.indices.insert(counter, launch * per_launch);
        }
        for counter in group.stages.iter().flat_map(|stage| &stage.work.counters) {
            let node = counter.slot.node;
            self.indices
                .entry(node)
                .or_insert_with(|| scalar(node, self.context.flow.iterations(node)));
        }

        match group.repeat {
            None => self.stages(),
            Some(Repeat { until: Until::Count(counter, count), per_launch }) => {
                let first = self.indices[&counter];
                let end = first.min(count - count.min(per_launch)) + count.min(per_launch);
                builder.repeat_range(first, end, 1, |index| {
                    self.indices.insert(counter, index);
                    self.stages();
                });
            }
            Some(Repeat { until: Until::Cleared(flag), per_launch }) => {
                let left = builder.variable(builder.index(per_launch));
                let goes_on = || left.get().gt(0) & self.bindings[&flag].load(builder.index(0)).re;
                builder.repeat_while(goes_on, || {
                    left.set(left.get() - 1);
                    // All threads must have read the flag before one writes it.
                    self.barrier();
                    self.stages();
                });
            }
        }
        counters
    }

    fn barrier(&self) {
        if self.group.rows.as_ref().is_some_and(|rows| rows.threads > 1) {
            self.builder.barrier();
        }
    }

    fn stages(&self) {
        let Group { stages, rows, repeat } = self.group;
        for (position, stage) in stages.iter().enumerate() {
            let job = self.job(stage);
            match rows {
                Some(rows) => self.row(&job, rows),
                None => {
                    let outer = Index::from_flat(self.row, &stage.dims[..self.fixed]).axes;
                    job.unit(&outer, self.unit);
                }
            }
            if position + 1 < stages.len() || repeat.is_some() {
                self.barrier();
            }
        }
    }

    fn job(&self, stage: &'b Stage<'b>) -> Job<'b> {
        let code = Code::new(self.builder, self.context.flow);
        for (tensor, buffer) in &stage.work.inputs {
            code.bind(tensor.slot, Bound::Memory(self.bindings[buffer].clone()));
        }
        for counter in &stage.work.counters {
            code.bind(counter.slot, Bound::Scalar(self.indices[&counter.slot.node].into()));
        }
        let targets = stage.work.outputs.iter().map(|(_, it)| self.bindings[it].clone()).collect();
        Job { code, stage, targets }
    }

    /// Writes a stage's work on this row.
    fn row(&self, job: &Job<'b>, rows: &Rows) {
        let Job { code, stage, .. } = job;
        let builder = self.builder;
        let fixed = stage.cut(rows.count).expect("the group was cut by its stages").axes;
        let outer = Index::from_flat(self.row, &stage.dims[..fixed]).axes;
        let units = units(builder.target(), stage, fixed);
        if rows.threads == 1 || matches!(stage.method, Method::Along(_)) {
            return code.repeat(units, |unit| {
                job.unit(&outer, unit);
                if units > 1 {
                    self.barrier();
                }
            });
        }
        share(builder, units, |unit| job.unit(&outer, unit));
    }
}

/// Deals the indices below `count` out among a workgroup's threads.
fn share<'b>(builder: &'b Builder, count: usize, body: impl FnOnce(Value<'b>)) {
    let thread = builder.thread();
    if count <= builder.threads() as usize {
        builder.when(thread.lt(count), || body(thread));
    } else {
        builder.repeat_range(thread, count, builder.threads(), body);
    }
}

/// A stage that is being written.
struct Job<'b> {
    code: Code<'b>,
    stage: &'b Stage<'b>,
    /// The memory of each output.
    targets: Vec<Binding<'b>>,
}

/// The axes of an element in the shape of its stage, and the anchor's results there if a method has
/// computed those.
type Element<'a, 'b> = (&'a [Value<'b>], &'a [Number<'b>]);

impl<'b> Job<'b> {
    /// Writes one unit, at the position `outer` along the stage's first axes.
    fn unit(&self, outer: &[Value<'b>], unit: Value<'b>) {
        match &self.stage.method {
            Method::Each => each::write(self, outer, unit),
            Method::Across(fold) => fold::across(self, fold, outer, unit),
            Method::Along(fold) => fold::along(self, fold, outer, unit),
            Method::Library(product, tiles) => tiles.write(self, product, outer, unit),
            Method::Tiles(product, GpuTiles::InRegisters(it)) => it.write(self, product, unit),
            Method::Tiles(product, GpuTiles::Cooperative(it)) => it.write(self, product, unit),
        }
    }

    /// The dtype of the anchor's first result.
    fn anchor_dtype(&self) -> DType {
        self.code.flow.nodes[self.stage.anchor.unwrap_or(self.stage.work.node)].results[0].dtype
    }

    /// Does what is left to do for `elements`, and stores them.
    fn finish(&self, elements: &[Element<'_, 'b>]) {
        let work = self.stage.work;
        let (places, results): (Vec<_>, Vec<_>) =
            elements.iter().map(|&it| self.results(it)).unzip();
        let follows = |(offset, &it): (u64, &Value<'b>)| {
            (it - places[0]).simplified().known_bits() == Some(offset)
        };
        let is_run = (0..).zip(&places).all(follows);
        for (output, target) in
            self.targets.iter().enumerate().filter(|_| work.task != Task::Update)
        {
            let numbers: Vec<_> = results.iter().map(|it| it[output]).collect();
            if is_run {
                target.store_run(places[0], &numbers);
            } else {
                places.iter().zip(numbers).for_each(|(&place, it)| target.store(place, it));
            }
        }
    }

    /// The position of an element among all, and its number for each output.
    fn results(&self, (axes, totals): Element<'_, 'b>) -> (Value<'b>, Vec<Number<'b>>) {
        let Self { code, stage, targets } = self;
        let work = stage.work;
        let index = stage.result_index(code, axes);
        let of_outputs =
            |all: &[Number<'b>]| work.outputs.iter().map(|it| all[it.0.slot.result]).collect();
        let numbers = match (work.task, &code.flow.nodes[work.node].kind) {
            (Task::Copy, _) => vec![code.read(work.outputs[0].0, &index)],
            (_, Kind::Update { body, .. }) => {
                body(code, &index, targets);
                Vec::new()
            }
            _ if stage.anchor == Some(work.node) && !totals.is_empty() => of_outputs(totals),
            _ => {
                // The anchor is read only at this element's own position.
                for (result, &total) in totals.iter().enumerate() {
                    let node = stage.anchor.expect("only an anchor has totals");
                    code.bind(Slot { node, result }, Bound::Scalar(total));
                }
                of_outputs(&code.evaluate(work.node, &index))
            }
        };
        (index.flat, numbers)
    }
}
