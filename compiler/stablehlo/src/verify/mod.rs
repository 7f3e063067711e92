//! Verifies a module. This file checks its structure, `calls` the graph of its calls, and `rules`
//! the types of each operation.
//!
//! The IR's fields are public, so nothing here trusts an index before it has checked it.

mod calls;
mod collectives;
mod control;
mod elementwise;
mod indexing;
mod linear;
mod movement;
mod reductions;
mod rules;

use std::collections::HashSet;

use rules::Rules;

use crate::error::{ensure, error};
use crate::limits::{MOST_DEPTH, MOST_ELEMENTS, MOST_RANK};
use crate::{
    Function, FunctionId, Module, NEWEST_VERSION, Op, Operation, Port, Region, Result, Type, Value,
};

/// What to do about what the IR cannot express.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    /// Refuse it.
    Strict,
    /// Pass over it, and check the rest.
    Lenient,
}

pub(crate) fn module(module: &Module, mode: Mode) -> Result<()> {
    let mut names = HashSet::new();
    for (index, function) in module.functions.iter().enumerate() {
        let name = &function.name;
        ensure!(names.insert(name), Invalid, "two functions are called @{name:.80}");
        let states = vec![State::Undefined; function.types.len()];
        let mut verifier = Verifier { module, function, mode, states };
        verifier.function().map_err(|error| calls::locate(error, module, FunctionId(index)))?;
    }
    if let (Mode::Strict, Some(main)) = (mode, module.main()) {
        let mut aliases = main.parameters.iter().filter_map(Port::aliased_result);
        if let Some(index) = aliases.find(|&index| index >= main.results.len()) {
            return Err(error!(
                Invalid,
                "a parameter is donated to result {index}, which is missing"
            ));
        }
    }
    calls::check(module, mode)
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Undefined,
    /// It is defined, in a region that is still being checked.
    Visible,
    /// Its region has ended.
    Gone,
}

struct Verifier<'a> {
    module: &'a Module,
    function: &'a Function,
    mode: Mode,
    /// The state of each value.
    states: Vec<State>,
}

/// Checks the limits of a type, and that no part of it is unknown.
fn check_type(ty: &Type, depth: usize) -> Result<()> {
    match ty {
        Type::Tensor(tensor) => {
            let count = tensor.dims.iter().fold(1usize, |all, &dim| all.saturating_mul(dim.max(1)));
            let fits = tensor.rank() <= MOST_RANK && count <= MOST_ELEMENTS;
            ensure!(fits, LimitExceeded, "a tensor has too many dimensions or elements");
            Ok(())
        }
        Type::Token => Ok(()),
        Type::Tuple(elements) => {
            ensure!(depth < MOST_DEPTH, LimitExceeded, "tuples nest more than {MOST_DEPTH} deep");
            elements.iter().try_for_each(|element| check_type(element, depth + 1))
        }
        Type::Unknown(name) if name.contains('?') || name.contains("dynamic") => {
            Err(error!(Unsupported, "the type {name} has a dynamic shape; give it a fixed one"))
        }
        Type::Unknown(name) => Err(error!(Unsupported, "the type {name} is not supported")),
    }
}

impl Verifier<'_> {
    /// Lets a fault pass if the mode is lenient and the module may still be valid.
    fn tolerate(&self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if self.mode == Mode::Lenient && error.is_inconclusive() => Ok(()),
            outcome => outcome,
        }
    }

    fn function(&mut self) -> Result<()> {
        let function = self.function;
        let about = |error: crate::Error| error.about(format_args!("@{:.80}", function.name));
        self.region(&function.body, 0, false)?;
        let signature = [
            ("parameter", &function.parameters, &function.body.parameters),
            ("result", &function.results, &function.body.returned),
        ];
        for (what, ports, values) in signature {
            let declared = ports.iter().map(|port| &port.ty);
            let outcome = rules::expect_types(function, values, declared, what);
            self.tolerate(outcome).map_err(about)?;
        }
        Ok(())
    }

    fn define(&mut self, values: &[Value]) -> Result<()> {
        for &Value(number) in values {
            match self.states.get_mut(number) {
                Some(state @ State::Undefined) => *state = State::Visible,
                _ => return Err(error!(Invalid, "%{number} has no type, or is defined twice")),
            }
            self.tolerate(check_type(&self.function.types[number], 0))?;
        }
        Ok(())
    }

    /// An unknown op may have rules of its own for the order within its regions.
    fn check_uses(&self, values: &[Value], in_unknown_op: bool) -> Result<()> {
        for &Value(number) in values {
            let is_usable = match self.states.get(number) {
                Some(state) => *state == State::Visible || in_unknown_op,
                None => false,
            };
            ensure!(is_usable, Invalid, "%{number} is used where it is not defined");
        }
        Ok(())
    }

    fn region(&mut self, region: &Region, depth: usize, in_unknown_op: bool) -> Result<()> {
        ensure!(
            depth <= MOST_DEPTH,
            LimitExceeded,
            "the module's regions nest more than {MOST_DEPTH} deep, which is the limit"
        );
        let function = self.function;
        let about = |error: crate::Error| error.about(format_args!("@{:.80}", function.name));
        self.define(&region.parameters).map_err(about)?;
        for operation in &region.operations {
            self.operation(operation, depth, in_unknown_op)
                .map_err(|error| error.at(&operation.location))?;
        }
        self.check_uses(&region.returned, in_unknown_op).map_err(about)?;
        let results = region.operations.iter().flat_map(|operation| &operation.results);
        for value in region.parameters.iter().chain(results) {
            self.states[value.0] = State::Gone;
        }
        Ok(())
    }

    fn operation(
        &mut self,
        operation: &Operation,
        depth: usize,
        in_unknown_op: bool,
    ) -> Result<()> {
        let op = &operation.op;
        let function = self.function;
        let about = |error: crate::Error| {
            error.about(format_args!("{:.200} in @{:.80}", op.name(), function.name))
        };
        let is_unknown = matches!(op, Op::Unknown { .. });
        if is_unknown && self.mode == Mode::Strict {
            return Err(about(unknown_op(op.name())));
        }
        self.check_uses(&op.operands(), in_unknown_op).map_err(about)?;
        for region in op.regions() {
            self.region(region, depth + 1, in_unknown_op || is_unknown)?;
        }
        self.define(&operation.results).map_err(about)?;
        self.check_rules(operation).map_err(about)
    }

    /// This has a large stack frame, so it is kept out of the functions that recurse.
    #[inline(never)]
    fn check_rules(&self, operation: &Operation) -> Result<()> {
        for callee in operation.op.callees() {
            let exists = callee.0 < self.module.functions.len();
            ensure!(exists, Invalid, "there is no function number {}", callee.0);
        }
        if self.mode == Mode::Lenient {
            let regions = operation.op.regions();
            let inner = regions.iter().flat_map(|it| it.parameters.iter().chain(&it.returned));
            let operands = operation.op.operands();
            let mut values = operands.iter().chain(&operation.results).chain(inner);
            let is_unknown = |it: &Value| matches!(self.function.type_of(*it), Type::Unknown(_));
            if self.module.version > Some(NEWEST_VERSION) || values.any(is_unknown) {
                return Ok(());
            }
        }
        self.tolerate(Rules { module: self.module, function: self.function, operation }.check())
    }
}

fn unknown_op(name: &str) -> crate::Error {
    if name.starts_with("stablehlo.") || name.starts_with("chlo.") {
        return error!(
            Unsupported,
            "the op is not in the versioned dialect VHLO; write the module with jax.export, or \
             with StableHLO's serialize_portable_artifact"
        );
    }
    error!(Unsupported, "the op is not supported")
}
