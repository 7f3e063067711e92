//! Numbering an execution's bindings, and turning a launch, a copy or a fill into a step on them.

use std::sync::Arc;

use ebbtide_runtime_core::client::Kernel;
use ebbtide_runtime_core::contract::by_value;
use ebbtide_runtime_core::driver::{Arg, Region};
use ebbtide_runtime_core::executable::{
    Change, Field, Formula, Operator, Output, Stage, Term, Varying,
};
use ebbtide_runtime_core::replay::Step;

use super::body::{Node, Operand, Shift, Variable, View};
use super::ranges::Ranges;
use crate::launch::check_array;
use crate::{PlannedBuffer, PlannedGraph, Result};

/// The numbers of an execution's buffers and scalars, in the order that
/// [`Schedule`](ebbtide_runtime_core::executable::Schedule) lays down.
pub(super) struct Bindings<'a> {
    graph: &'a PlannedGraph,
    /// The binding of each output. The entry of an output that is not fresh is never used.
    outputs: Vec<usize>,
    scratch: usize,
    /// The binding of each variable. That of a loop's index is set when the loop is entered.
    variables: Vec<usize>,
    /// The binding of the outermost loop's index.
    first_index: usize,
    /// The variable that is the index of each counted loop around the node being scheduled.
    loops: Vec<usize>,
    ranges: Ranges<'a>,
}

impl<'a> Bindings<'a> {
    pub(super) fn new(graph: &'a PlannedGraph) -> Result<Self> {
        let description = graph.description();
        let mut next = description.parameters.len() + description.held.len();
        let mut number = |is_bound: bool| {
            next += usize::from(is_bound);
            next - usize::from(is_bound)
        };
        let outputs = graph.layout.outputs.iter();
        let outputs = outputs.map(|it| number(matches!(it, Output::Fresh(_)))).collect();
        let scratch = number(true);
        let _constants = number(true);
        let variables = graph.body.variables.iter();
        let variables = variables.map(|it| number(!matches!(it, Variable::Index))).collect();
        let ranges = Ranges::new(&graph.body.variables)?;
        Ok(Self {
            graph,
            outputs,
            scratch,
            variables,
            first_index: next,
            loops: Vec::new(),
            ranges,
        })
    }

    fn of(&self, buffer: PlannedBuffer) -> usize {
        match buffer {
            PlannedBuffer::Input(index) => index,
            PlannedBuffer::Held(index) => self.graph.description().parameters.len() + index,
            PlannedBuffer::Output(index) => self.outputs[index],
            PlannedBuffer::Scratch => self.scratch,
            PlannedBuffer::Constants => self.scratch + 1,
        }
    }

    /// Where `view` lies among the bindings, before any shift.
    pub(super) fn region(&self, view: &View) -> Region<usize> {
        let location = self.graph.layout.locations[view.storage];
        let location = location.expect("a value that a node names has memory");
        let slab = self.of(location.buffer);
        Region { slab, offset: location.offset + view.offset, len: view.bytes() }
    }

    /// Enters a counted loop, and returns its stage with an empty body.
    pub(super) fn enter_loop(&mut self, variable: usize, count: &Formula) -> Result<Stage> {
        let most = self.ranges.enter_loop(variable, count)? as u64;
        let index = self.first_index + self.loops.len();
        self.variables[variable] = index;
        self.loops.push(variable);
        Ok(Stage::Repeat { count: self.bind(count), most, index, body: Vec::new() })
    }

    pub(super) fn leave_loop(&mut self) {
        self.ranges.leave_loop(self.loops.pop().expect("the nesting is checked"));
    }

    /// `formula`, with the number of each variable replaced by that of its binding.
    fn bind(&self, formula: &Formula) -> Formula {
        let bind = |&term: &Term| match term {
            Term::Variable(number) => Term::Variable(self.variables[number]),
            other => other,
        };
        Formula(formula.0.iter().map(bind).collect())
    }

    /// The change that sets `field` to `scale` times `formula`.
    fn change(&self, field: Field, formula: &Formula, scale: u64) -> Result<Change> {
        let mut bounds = self.ranges.bounds(formula)?;
        let mut formula = self.bind(formula);
        if scale != 1 {
            let scale = Formula::constant(scale as i64);
            bounds = Operator::Multiply.bounds(bounds, self.ranges.bounds(&scale)?)?;
            formula = formula.join(Operator::Multiply, &scale);
        }
        Ok(Change { field, formula, bounds: Some(bounds) })
    }

    /// The region for `view` as the operand with this number. If the view varies, the region covers
    /// all that it can reach, and this adds the `changes` that narrow it in each replay.
    fn operand(
        &self,
        number: usize,
        view: &View,
        changes: &mut Vec<Change>,
    ) -> Result<Region<usize>> {
        let region = self.region(view);
        if view.motion.is_none() {
            return Ok(region);
        }
        for Shift { rows, row_bytes } in view.shifts() {
            changes.push(self.change(Field::Shift(number), rows, *row_bytes)?);
        }
        let row_bytes = view.row_size() * view.value_type.dtype().size() as u64;
        changes.push(match view.varying_rows() {
            Some(rows) => self.change(Field::Length(number), rows, row_bytes)?,
            None => self.change(Field::Length(number), &Formula::constant(region.len as i64), 1)?,
        });
        Ok(Region { len: self.ranges.extent(view)?.end - view.offset, ..region })
    }

    /// The step for a launch, a copy or a fill, or `None` if it never has anything to do. `kernels`
    /// has the loaded form of each of the graph's kernels.
    pub(super) fn step(
        &self,
        node: &Node,
        kernels: &[Arc<dyn Kernel>],
    ) -> Result<Option<Step<Arc<dyn Kernel>>>> {
        let mut changes = Vec::new();
        let step = match node {
            &Node::Launch { kernel, grid, ref counts, ref args } => {
                let grid = self.ranges.largest_grid(grid, counts)?;
                if grid.is_empty() {
                    return Ok(None);
                }
                for (axis, count) in counts.iter().enumerate() {
                    changes.push(self.change(Field::Count(axis), count, 1)?);
                }
                let params = &self.graph.kernels[kernel].signature.params;
                let mut bound = Vec::with_capacity(args.len());
                // The arguments have passed these checks before. They are repeated for what they
                // return.
                for (param, arg) in params.iter().zip(args) {
                    // A step has an argument for each piece of a struct, and changes count those.
                    let number = bound.len();
                    let arg = match arg {
                        Operand::Struct(bytes) => {
                            bound.extend(by_value::split(bytes).map(Arg::Scalar));
                            continue;
                        }
                        Operand::Scalar(value) => Arg::Scalar(*value),
                        Operand::Array(view) => Arg::Array(
                            self.operand(number, view, &mut changes)?,
                            check_array(param, &view.value_type, grid)?,
                        ),
                        Operand::Symbol(formula) => {
                            let (scalar, bounds) = self.ranges.argument(param, formula)?;
                            let formula = self.bind(formula);
                            changes.push(Change { field: Field::Scalar(number), formula, bounds });
                            Arg::Scalar(scalar)
                        }
                    };
                    bound.push(arg);
                }
                Step::Launch { kernel: kernels[kernel].clone(), grid, args: bound }
            }
            Node::Copy { src, dst } if dst.bytes() > 0 => Step::Copy {
                src: self.operand(0, src, &mut changes)?,
                dst: self.operand(1, dst, &mut changes)?,
            },
            Node::Fill { dst, value } if dst.bytes() > 0 => {
                Step::Fill { dst: self.operand(0, dst, &mut changes)?, value: *value }
            }
            _ => return Ok(None),
        };
        Ok(Some(match changes.is_empty() {
            true => step,
            false => Step::Varying(Box::new(Varying { step, changes })),
        }))
    }
}
