//! Reads a module's parameters, results and channels from its own bytecode, for a plugin that does
//! not return its optimized program. They are put in the form in which HLO would have them.

use ebbtide_pjrt_sys::xla_ffi::DataType;
use ebbtide_runtime_core::{Result, ensure, error};
use ebbtide_stablehlo::{Op, Port, Region, Type};

use crate::proto::{Alias, Computation, HOST_MEMORY_SPACE, Hlo, Instruction, Shape, Signature};
use crate::types;

fn shape_of(port: &Port) -> Shape {
    let mut shape = Shape::default();
    match &port.ty {
        Type::Token => shape.element = DataType::TOKEN.0 as i32,
        Type::Tensor(tensor) => {
            shape.element = types::from_stablehlo(tensor.element).0 as i32;
            shape.dims = tensor.dims.iter().map(|&dim| dim as i64).collect();
        }
        // The element type stays invalid, which is reported with the value's position.
        _ => {}
    }
    if port.memory_kind().is_some_and(|kind| kind.ends_with("_host")) {
        shape.layout.memory_space = HOST_MEMORY_SPACE;
    }
    shape
}

/// Adds the operations of `region` that bear on how the module is run.
fn add_instructions(region: &Region, all: &mut Vec<Instruction>) {
    for operation in &region.operations {
        let mut instruction = Instruction::default();
        if let Op::Send { channel, .. } | Op::Recv { channel, .. } = &operation.op {
            instruction.channel = channel.id;
            instruction.is_host_transfer = channel.is_host_transfer;
        }
        if matches!(operation.op, Op::Send { .. } | Op::Recv { .. } | Op::While { .. }) {
            all.push(Instruction { opcode: operation.op.name().to_owned(), ..instruction });
        }
        operation.op.regions().into_iter().for_each(|inner| add_instructions(inner, all));
    }
}

/// The outline of a module that is compiled for this many `partitions`.
pub(crate) fn read(code: &[u8], partitions: usize) -> Result<Hlo> {
    // The source has the shapes of whole values, and not those of each device's part.
    ensure!(partitions == 1, Unsupported, "the module has several partitions");
    let module = ebbtide_stablehlo::decode(code).map_err(|fault| error!(Unsupported, "{fault}"))?;
    let main = module.main().ok_or_else(|| error!(Unsupported, "the module has no `main`"))?;
    let members = main.results.iter().map(shape_of).collect();
    let result = Shape { element: types::TUPLE, members, ..Shape::default() };
    let parameters = main.parameters.iter().map(shape_of).collect();
    let mut instructions = Vec::new();
    module.functions.iter().for_each(|it| add_instructions(&it.body, &mut instructions));
    let mut hlo = Hlo {
        name: module.name.as_deref().unwrap_or(&main.name).to_owned(),
        signature: Some(Signature { parameters, result }),
        computations: vec![Computation { instructions }],
        ..Hlo::default()
    };
    let donated = (0..).zip(&main.parameters).filter(|(_, port)| port.is_donated());
    hlo.aliases.entries = donated.map(|(parameter, _)| Alias { parameter }).collect();
    Ok(hlo)
}
