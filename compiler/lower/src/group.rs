//! Decides which stages share a kernel.
//!
//! Stages can share one if they can all be cut into the same number of *rows*, and none uses more
//! than its own row of anything that the kernel writes. One workgroup then takes a row through all
//! the stages. What only they use never reaches memory, and the rest is still in the cache. That is
//! how softmax and layer norm become one pass.
//!
//! A small loop is the same with a single row, and with its iterations inside the kernel.

use std::collections::{BTreeSet, VecDeque};

use ebbtide_kernel::Target;

use crate::batch::fit_together;
use crate::flow::{Binding, count_of};
use crate::stage::{Context, Method, Stage};
use crate::steps::{Body, BufferId, BufferKind, Step, Task, Until, Work};

/// How many later stages are offered to a kernel, and the most that it may have.
const LOOK_AHEAD: usize = 24;
const MAX_STAGES: usize = 16;
const MAX_LOOP_STAGES: usize = 32;
/// The most instructions of a kernel with several stages.
const MAX_SIZE: usize = 3072;
/// The most elements or terms of a stage in one row, which keeps a row in a core's own cache.
const MAX_ROW_LENGTH: usize = 64 << 10;
/// A GPU gives a row to a single thread if it is shorter than this, and C prefers longer rows.
const MIN_ROW_LENGTH: usize = 32;
/// The most iterations of loops that a GPU's thread makes in one launch. A driver ends a launch that
/// takes too long.
const MAX_TRIPS: f64 = 16_384.0;
/// The most instructions that C runs in one launch of a loop, which is about a millisecond's work.
const MAX_LOOP_COST: f64 = 4e6;

/// A loop whose iterations run inside the kernel.
#[derive(Clone, Copy)]
pub(crate) struct Repeat {
    pub(crate) until: Until,
    /// The most iterations of one launch.
    pub(crate) per_launch: usize,
}

/// How a kernel with several stages spreads them over the device.
pub(crate) struct Rows {
    pub(crate) count: usize,
    /// The threads that share a row.
    pub(crate) threads: u32,
    /// The buffers that need no memory, since each row of theirs lives only in the kernel.
    pub(crate) locals: BTreeSet<BufferId>,
}

/// The stages of one kernel.
pub(crate) struct Group<'a> {
    pub(crate) stages: Vec<Stage<'a>>,
    /// A stage that is alone has none, and is spread as its method sees fit.
    pub(crate) rows: Option<Rows>,
    pub(crate) repeat: Option<Repeat>,
}

impl Group<'_> {
    /// The buffers that the kernel is given, in order.
    pub(crate) fn arguments(&self) -> Vec<BufferId> {
        let is_local = |buffer| self.rows.as_ref().is_some_and(|it| it.locals.contains(buffer));
        let flag = self.repeat.and_then(|repeat| match repeat.until {
            Until::Cleared(flag) => Some(flag),
            Until::Count(..) => None,
        });
        let mut seen = BTreeSet::new();
        let buffers =
            self.stages.iter().flat_map(|stage| &stage.buffers).filter(|it| !is_local(*it));
        buffers.copied().chain(flag).filter(|&buffer| seen.insert(buffer)).collect()
    }

    pub(crate) fn writes(&self, buffer: BufferId) -> bool {
        self.stages.iter().any(|stage| stage.work.writes(buffer))
    }

    /// Whether every stage [keeps to its rows](Stage::keeps_to_rows) of `buffer`.
    pub(crate) fn keeps_to_rows(&self, rows: usize, buffer: BufferId) -> bool {
        self.stages.iter().all(|stage| stage.keeps_to_rows(rows, buffer))
    }

    /// Whether the stages need none of what was in `buffer` before them.
    pub(crate) fn overwrites(&self, buffer: BufferId) -> bool {
        let first = self.stages.iter().find(|stage| stage.buffers.contains(&buffer));
        first.is_some_and(|stage| stage.work.overwrites(buffer))
    }
}

/// Whether the two must keep their order.
fn conflict(a: &Work, b: &Work) -> bool {
    a.buffers().any(|it| b.writes(it)) || b.buffers().any(|it| a.writes(it))
}

/// Divides consecutive stages among kernels. A stage may move up past others to join one.
pub(crate) fn plan<'a>(context: &Context<'_>, stages: Vec<Stage<'a>>) -> Vec<Group<'a>> {
    let can_share = |stage: &Stage<'_>| {
        stage.work.task == Task::Formula && !matches!(stage.method, Method::Tiles(..))
    };
    let mut pending = VecDeque::from(stages);
    let mut groups = Vec::new();
    while let Some(first) = pending.pop_front() {
        let offered = if can_share(&first) { pending.len().min(LOOK_AHEAD) } else { 0 };
        let mut group = Group { stages: vec![first], rows: None, repeat: None };
        let mut passed = Vec::<Stage<'_>>::new();
        for stage in pending.drain(..offered) {
            let is_free = !passed.iter().any(|it| conflict(it.work, stage.work));
            if !can_share(&stage) || !is_free || group.stages.len() == MAX_STAGES {
                passed.push(stage);
                continue;
            }
            group.stages.push(stage);
            match best_rows(context, &group) {
                Some(rows) => group.rows = Some(rows),
                None => passed.extend(group.stages.pop()),
            }
        }
        passed.into_iter().rev().for_each(|stage| pending.push_front(stage));
        groups.push(group);
    }
    groups
}

/// A kernel for all of a loop, if its body is so small that one workgroup suits it.
pub(crate) fn whole_loop<'a>(
    context: &Context<'a>,
    until: Until,
    body: &'a Body,
) -> Option<Group<'a>> {
    (1..=MAX_LOOP_STAGES).contains(&body.steps.len()).then_some(())?;
    let works =
        body.steps.iter().map(|step| if let Step::Work(work) = step { Some(work) } else { None });
    let works: Vec<_> = works.collect::<Option<_>>()?;
    let stages: Vec<_> = works.into_iter().map(|work| Stage::new(context, work)).collect();
    stages.iter().all(|it| !matches!(it.method, Method::Tiles(..))).then_some(())?;
    let repeat = Repeat { until, per_launch: 1 };
    let mut group = Group { stages, rows: None, repeat: Some(repeat) };
    let rows = arrange(context, &group, 1)?;
    let per_launch = match context.flow.device.target {
        Target::C => MAX_LOOP_COST / group.stages.iter().map(Stage::cost).sum::<f64>(),
        _ => MAX_TRIPS / trips(&group, 1, rows.threads),
    };
    group.rows = Some(rows);
    group.repeat = Some(Repeat { per_launch: (per_launch as usize).max(1), ..repeat });
    Some(group)
}

/// How to spread a group that has just gained its last stage, if that is possible and of use.
fn best_rows(context: &Context<'_>, group: &Group<'_>) -> Option<Rows> {
    let (newest, earlier) = group.stages.split_last()?;
    let is_of_use = |&count: &usize| {
        let uses_by_rows = |stage: &Stage<'_>, buffer: &BufferId| {
            stage.buffers.contains(buffer) && stage.keeps_to_rows(count, *buffer)
        };
        let is_shared = |buffer| earlier.iter().any(|stage| uses_by_rows(stage, buffer));
        newest.buffers.iter().any(|buffer| uses_by_rows(newest, buffer) && is_shared(buffer))
    };
    let counts = newest.cuts.iter().rev().map(|cut| cut.rows).filter(is_of_use);
    let mut all: Vec<_> = counts.filter_map(|count| arrange(context, group, count)).collect();
    let is_c = context.flow.device.target == Target::C;
    let long = all.iter().position(|it| is_c && row_length(group, it.count) >= MIN_ROW_LENGTH);
    (!all.is_empty()).then(|| all.swap_remove(long.unwrap_or(0)))
}

/// The most elements, or shared terms, that a stage has in one row.
fn row_length(group: &Group<'_>, rows: usize) -> usize {
    let length = |stage: &Stage<'_>| match stage.method {
        Method::Along(fold) => count_of(&[count_of(&stage.dims) / rows, count_of(&fold.over)]),
        _ => count_of(&stage.dims) / rows,
    };
    group.stages.iter().map(length).max().unwrap_or(0)
}

/// The iterations of loops that a GPU's thread makes in one pass through the stages.
fn trips(group: &Group<'_>, rows: usize, threads: u32) -> f64 {
    let of_stage = |stage: &Stage<'_>| {
        let elements = (count_of(&stage.dims) / rows) as f64;
        let threads = f64::from(threads);
        match stage.method {
            Method::Along(_) => elements * ((stage.effort.steps / threads).ceil() + threads / 8.0),
            _ => (elements / threads).ceil() * stage.effort.steps,
        }
    };
    group.stages.iter().map(|stage| of_stage(stage) + 1.0).sum()
}

/// Cuts a group into `count` rows, unless that would be wrong or slow.
fn arrange(context: &Context<'_>, group: &Group<'_>, count: usize) -> Option<Rows> {
    let device = &context.flow.device;
    let is_c = device.target == Target::C;
    for stage in &group.stages {
        stage.cut(count).filter(|cut| !cut.strays.iter().any(|&it| group.writes(it)))?;
    }
    // Few rows leave much of the device idle, which is harmless only if they are quickly done.
    let (enough_rows, quick) = if is_c { (32, 1e6) } else { (64, 1e5) };
    let cost = group.stages.iter().map(Stage::cost).sum::<f64>() / count as f64;
    let size = group.stages.iter().map(|stage| stage.effort.size * stage.width).sum::<usize>();
    let length = row_length(group, count);
    let suits =
        (count >= enough_rows || cost <= quick) && size <= MAX_SIZE && length <= MAX_ROW_LENGTH;
    suits.then_some(())?;

    let is_shared = !is_c && length >= MIN_ROW_LENGTH;
    let threads = if is_shared { context.tuning.threads_for(count, length) } else { 1 };
    (is_c || trips(group, count, threads) <= MAX_TRIPS / 4.0).then_some(())?;
    let scratch =
        group.stages.iter().map(|stage| crate::write::scratch_bytes(stage, threads)).sum();
    let room = if is_c || is_shared { device.max_shared_bytes } else { 256 };
    let locals = find_locals(context, group, count, room.checked_sub(scratch)?);

    let buffers: BTreeSet<_> = group.stages.iter().flat_map(|stage| &stage.buffers).collect();
    let strays = |&buffer: &BufferId| count == 1 || !group.keeps_to_rows(count, buffer);
    // What a launch cannot be given in batches must be on the device all at once.
    fit_together(context, buffers.iter().map(|it| **it).filter(strays)).then_some(())?;
    let bindings = buffers.into_iter().filter(|it| !locals.contains(it)).map(|&buffer| {
        let tensor = context.program.buffers[buffer].tensor;
        let ranges = Binding::ranges(device, tensor.dtype, context.flow.count(tensor));
        ranges.take(device.max_bindings).count()
    });
    // One binding is kept for a loop's flag.
    (bindings.sum::<usize>() < device.max_bindings).then_some(Rows { count, threads, locals })
}

/// The buffers that only `group` uses, as far as a row of each fits in `room` bytes together.
fn find_locals(
    context: &Context<'_>,
    group: &Group<'_>,
    rows: usize,
    mut room: usize,
) -> BTreeSet<BufferId> {
    let mut locals = BTreeSet::new();
    for &(tensor, id) in group.stages.iter().flat_map(|stage| &stage.work.outputs) {
        let buffer = &context.program.buffers[id];
        let users = group.stages.iter().filter(|stage| stage.buffers.contains(&id)).count();
        let bytes = (context.flow.count(tensor) / rows).saturating_mul(tensor.dtype.size().max(4));
        let is_own = buffer.kind == BufferKind::Temporary && buffer.users == users;
        if is_own && group.overwrites(id) && bytes <= room && locals.insert(id) {
            room -= bytes;
        }
    }
    locals
}
