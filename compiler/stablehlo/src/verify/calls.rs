//! Checks the graph of calls: that it has no cycle, and that inlining it stays within the limits.

use std::collections::HashMap;

use super::Mode;
use crate::error::{beyond_reader, ensure, error};
use crate::limits::{MOST_DEPTH, MOST_INLINED_OPERATIONS};
use crate::{Error, FunctionId, Module, Region, Result};

/// The size of a function or a region once all its calls are inlined.
#[derive(Clone, Copy, Default)]
struct Size {
    operations: u64,
    /// How deeply regions and calls nest within it.
    depth: usize,
}

#[derive(Clone, Copy)]
enum State {
    New,
    /// Its calls are being followed, so a call of it now closes a cycle.
    Open,
    Measured(Size),
}

struct Calls<'a> {
    module: &'a Module,
    states: Vec<State>,
}

/// Every callee must exist.
pub(super) fn check(module: &Module, mode: Mode) -> Result<()> {
    let mut calls = Calls { module, states: vec![State::New; module.functions.len()] };
    for (index, function) in module.functions.iter().enumerate() {
        let size = calls.function(FunctionId(index), 0)?;
        if mode == Mode::Strict && size.operations > MOST_INLINED_OPERATIONS {
            return Err(beyond_reader(format!(
                "with its calls inlined, @{:.80} has more than {MOST_INLINED_OPERATIONS} \
                 operations, which is the limit; use a loop",
                function.name
            )));
        }
    }
    Ok(())
}

/// Gives an error in a function the source line of a call that leads there, if it has none of its
/// own. JAX shares one function among all calls of a `jit`, and often records no lines within it.
pub(super) fn locate(error: Error, module: &Module, mut function: FunctionId) -> Error {
    let mut first_calls = HashMap::new();
    for (index, caller) in module.functions.iter().enumerate() {
        // Each region is listed with the nearest location around it that has a source line.
        let mut regions = vec![(&caller.body, None)];
        while let Some((region, around)) = regions.pop() {
            for operation in &region.operations {
                let own = &operation.location;
                let location = own.source.as_ref().map(|_| own).or(around);
                regions.extend(operation.op.regions().into_iter().map(|it| (it, location)));
                for &callee in operation.op.callees() {
                    first_calls.entry(callee).or_insert((FunctionId(index), location));
                }
            }
        }
    }
    // Each call is removed as it is followed, so the walk ends even if there is recursion.
    while let Some((caller, location)) = first_calls.remove(&function) {
        if let Some(location) = location {
            return error.at(location);
        }
        function = caller;
    }
    error.at(&module.function(function).location)
}

fn check_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= MOST_DEPTH,
        LimitExceeded,
        "the module's calls and regions nest more than {MOST_DEPTH} deep, which is the limit"
    );
    Ok(())
}

impl Calls<'_> {
    /// `depth` counts the regions and calls that have led here.
    fn function(&mut self, id: FunctionId, depth: usize) -> Result<Size> {
        let function = self.module.function(id);
        match self.states[id.0] {
            State::Measured(size) => check_depth(depth + size.depth).map(|()| size),
            State::Open => Err(error!(
                Invalid,
                "the recursion in @{:.80} cannot be compiled; use a while loop", function.name
            )),
            State::New => {
                self.states[id.0] = State::Open;
                let size = self.region(&function.body, depth)?;
                self.states[id.0] = State::Measured(size);
                Ok(size)
            }
        }
    }

    fn region(&mut self, region: &Region, depth: usize) -> Result<Size> {
        check_depth(depth)?;
        let mut size = Size { operations: region.operations.len() as u64, depth: 0 };
        let mut include = |inner: Size| {
            size.operations = size.operations.saturating_add(inner.operations);
            size.depth = size.depth.max(inner.depth + 1);
        };
        for operation in &region.operations {
            let located = |error: Error| error.at(&operation.location);
            for inner in operation.op.regions() {
                include(self.region(inner, depth + 1).map_err(located)?);
            }
            for &callee in operation.op.callees() {
                include(self.function(callee, depth + 1).map_err(located)?);
            }
        }
        Ok(size)
    }
}
