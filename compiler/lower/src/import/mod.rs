//! Turns a verified module into a dataflow, with its calls inlined.
//!
//! A value of the module becomes a list of tensors: a tuple has those of its elements, and a token
//! is an empty tensor. Tokens need carry no order, since host calls keep that of the module.

mod control;
mod custom;
mod operations;
mod repeats;
mod types;

use ebbtide_kernel::DType;
use ebbtide_runtime_core::{Result, ensure, error};
use ebbtide_stablehlo::{Function, Module, Operation, Region, Type, Value};

pub(crate) use self::repeats::Repeats;
use self::types::leaves;
use crate::Device;
use crate::flow::{Dataflow, Origin, Tensor};

/// A parameter or a result of the program.
pub(crate) struct Port {
    pub(crate) tensor: Tensor,
    pub(crate) is_token: bool,
    pub(crate) is_donated: bool,
}

pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) parameters: Vec<Port>,
    pub(crate) results: Vec<Port>,
}

impl Interface {
    pub(crate) fn outputs(&self) -> Vec<Tensor> {
        self.results.iter().map(|port| port.tensor).collect()
    }
}

pub(crate) fn module(module: &Module, device: Device) -> Result<(Dataflow, Interface)> {
    for (count, what) in [(module.replicas(), "replicas"), (module.partitions(), "partitions")] {
        let count = count.unwrap_or(1);
        ensure!(
            count == 1,
            Unsupported,
            "the module has {count} {what}, and this compiler makes programs for one device"
        );
    }
    let main = module.main().ok_or_else(|| error!(InvalidArgument, "it has no function `main`"))?;
    let mut flow = Dataflow::new(device);
    let mut parameters = Vec::new();
    for (position, parameter) in main.parameters.iter().enumerate() {
        let name = format!("parameter {position}").into();
        flow.origin = Origin { name, location: main.location.clone() };
        for leaf in leaves(&parameter.ty) {
            let (dtype, dims) = types::tensor_type(&mut flow, leaf);
            let is_token = *leaf == Type::Token;
            let tensor = if is_token { token(&mut flow) } else { flow.input(dtype, &dims) };
            parameters.push(Port { tensor, is_token, is_donated: parameter.is_donated() });
        }
    }

    let arguments: Vec<_> = parameters.iter().map(|port| port.tensor).collect();
    let outputs = Scope::new(module, main).region(&mut flow, &main.body, &arguments);
    flow.check()?;
    let result_types = main.results.iter().flat_map(|result| leaves(&result.ty));
    let port = |(tensor, ty): (Tensor, &Type)| Port {
        tensor,
        is_token: *ty == Type::Token,
        is_donated: false,
    };
    let results = outputs.into_iter().zip(result_types).map(port).collect();
    let name = module.name.as_ref().unwrap_or(&main.name).to_string();
    Ok((flow, Interface { name, parameters, results }))
}

fn token(flow: &mut Dataflow) -> Tensor {
    flow.zeros(DType::Bool, &[0])
}

/// One call of a function, with the tensors that its values have so far.
struct Scope<'m> {
    module: &'m Module,
    function: &'m Function,
    values: Vec<Vec<Tensor>>,
}

impl<'m> Scope<'m> {
    fn new(module: &'m Module, function: &'m Function) -> Self {
        Self { module, function, values: vec![Vec::new(); function.types.len()] }
    }

    /// The tensor of a value that is no tuple.
    fn tensor(&self, value: Value) -> Tensor {
        self.values[value.0][0]
    }

    fn tensors(&self, values: &[Value]) -> Vec<Tensor> {
        values.iter().flat_map(|value| &self.values[value.0]).copied().collect()
    }

    /// The type of each tensor that `values` have.
    fn leaf_types(&self, values: &[Value]) -> Vec<&'m Type> {
        values.iter().flat_map(|&value| leaves(self.function.type_of(value))).collect()
    }

    /// Shares `tensors` out among `values`.
    fn define(&mut self, values: &[Value], mut tensors: &[Tensor]) {
        for &value in values {
            let own;
            (own, tensors) = tensors.split_at(leaves(self.function.type_of(value)).len());
            self.values[value.0] = own.to_vec();
        }
    }

    /// Zeros that stand for `values` after an error.
    fn placeholders(&self, flow: &mut Dataflow, values: &[Value]) -> Vec<Tensor> {
        let zeros = |ty| {
            let (dtype, dims) = types::tensor_type(flow, ty);
            flow.zeros(dtype, &dims)
        };
        self.leaf_types(values).into_iter().map(zeros).collect()
    }

    /// Adds the operations of `region`, and returns the tensors of what it returns.
    fn region(
        &mut self,
        flow: &mut Dataflow,
        region: &Region,
        arguments: &[Tensor],
    ) -> Vec<Tensor> {
        self.define(&region.parameters, arguments);
        let outer = flow.origin.clone();
        let mut operations = region.operations.iter().peekable();
        while let Some(operation) = operations.next() {
            flow.origin = origin_of(operation, &outer);
            flow.spend(1 + self.leaf_types(&operation.op.operands()).len());
            self.check_result_types(flow, operation);
            if flow.check().is_err() {
                return self.placeholders(flow, &region.returned);
            }
            if let Some(next) = operations.peek()
                && let Some([product, transposed]) = self.swapped_product(flow, operation, next)
            {
                self.define(&operation.results, &[product]);
                self.define(&next.results, &[transposed]);
                operations.next();
                continue;
            }
            let results = self.operation(flow, operation).unwrap_or_else(|error| {
                flow.fail(error);
                self.placeholders(flow, &operation.results)
            });
            self.define(&operation.results, &results);
        }
        flow.origin = outer;
        self.tensors(&region.returned)
    }

    fn check_result_types(&self, flow: &mut Dataflow, operation: &Operation) {
        for ty in self.leaf_types(&operation.results) {
            types::tensor_type(flow, ty);
        }
    }

    fn call(&self, flow: &mut Dataflow, callee: &Function, arguments: &[Tensor]) -> Vec<Tensor> {
        flow.spend(callee.types.len());
        Scope::new(self.module, callee).region(flow, &callee.body, arguments)
    }
}

/// JAX often records no source line within a function, and then that of its call is used.
fn origin_of(operation: &Operation, outer: &Origin) -> Origin {
    let has_line = operation.location.source.is_some() || outer.location.source.is_none();
    let location = if has_line { &operation.location } else { &outer.location };
    Origin { name: operation.op.name().into(), location: location.clone() }
}
