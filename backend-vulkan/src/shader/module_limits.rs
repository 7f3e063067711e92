//! Refuses a module that naga accepts, but that a Vulkan driver might not survive.
//!
//! WGSL and GLSL are safe to load, so no shader in them may crash or hang the driver's own
//! compiler. SPIR-V is not checked here, since the user vouches for it.

use ebbtide_runtime_core::{Result, ensure};
use naga::valid::{FunctionInfo, ModuleInfo};
use naga::{AddressSpace, Block, Expression, Function, Module, Statement, TypeInner};

/// The most bytes of any one value, and of all private and local variables together. A Vulkan
/// driver may put them on a stack.
const MAX_PRIVATE: u64 = 64 << 10;
/// The most expressions and calls that an entry point may have once its calls are inlined.
const MAX_INLINED: u64 = 1 << 20;

/// Refuses a module with too much local data, too much code once its calls are inlined, or an index
/// that does not have 32 bits.
pub(super) fn check(module: &Module, info: &ModuleInfo) -> Result<()> {
    let size = |inner: &TypeInner| u64::from(inner.size(module.to_ctx()));
    let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let entries = module.entry_points.iter().enumerate();
    let entries = entries.map(|(index, entry)| (&entry.function, info.get_entry_point(index)));
    let globals =
        module.global_variables.iter().filter(|(_, it)| it.space == AddressSpace::Private);
    let mut private: u64 = globals.map(|(_, global)| size(&module.types[global.ty].inner)).sum();
    // The inlined size of each function so far, by index. naga lists a function after all that it
    // calls, so the sizes that `calls` needs are already here.
    let mut inlined = Vec::new();
    for (function, types) in functions.chain(entries) {
        private += function
            .local_variables
            .iter()
            .map(|(_, it)| size(&module.types[it.ty].inner))
            .sum::<u64>();
        let largest = private.max(largest_value(module, function, types)?);
        ensure!(
            largest <= MAX_PRIVATE,
            LimitExceeded,
            "a shader has {largest} bytes of local data; the limit is {MAX_PRIVATE}"
        );
        let total = function.expressions.len() as u64 + calls(&function.body, &inlined);
        ensure!(
            total <= MAX_INLINED,
            LimitExceeded,
            "a shader inlines to over {MAX_INLINED} expressions"
        );
        inlined.push(total);
    }
    Ok(())
}

/// Returns the size of the largest value that `function` computes. It also checks the width of each
/// index, since it visits every expression anyway.
fn largest_value(module: &Module, function: &Function, types: &FunctionInfo) -> Result<u64> {
    let type_of = |handle: naga::Handle<Expression>| types[handle].ty.inner_with(&module.types);
    let mut largest = 0;
    for (handle, expression) in function.expressions.iter() {
        if let Expression::Access { index, .. } = *expression {
            // naga's bounds check would compare any other index with a 32-bit length, which is not
            // valid SPIR-V.
            let narrow = type_of(index).scalar_width() == Some(4);
            ensure!(narrow, Compile, "an index must have 32 bits; convert it to `u32` or `uint`");
        }
        largest = largest.max(type_of(handle).size(module.to_ctx()).into());
    }
    Ok(largest)
}

/// Returns how much inlining the calls in `block` adds, given the `inlined` size of each function.
fn calls(block: &Block, inlined: &[u64]) -> u64 {
    let within = |statement: &Statement| match statement {
        Statement::Call { function, .. } => 1 + inlined[function.index()],
        Statement::Block(inner) => calls(inner, inlined),
        Statement::If { accept: one, reject: other, .. }
        | Statement::Loop { body: one, continuing: other, .. } => {
            calls(one, inlined) + calls(other, inlined)
        }
        Statement::Switch { cases, .. } => {
            cases.iter().map(|case| calls(&case.body, inlined)).sum()
        }
        _ => 0,
    };
    block.iter().map(within).sum()
}
