//! The custom calls that JAX emits for a platform that it does not know.
//!
//! The verifier does not know them, so their operands and results are checked here.

use ebbtide_runtime_core::{Error, Result, error};
use ebbtide_stablehlo::{Attribute, Attributes, CustomCall, Element, Operation, TensorType, Type};

use super::{Scope, token, types};
use crate::flow::{Dataflow, HostCall, Tensor};
use crate::ops::{eigh, movement, qr};

/// These only tell XLA where or how to keep their operands.
const ANNOTATIONS: [&str; 3] = ["annotate_device_placement", "LayoutConstraint", "Sharding"];
/// How a module that was exported for the CPU calls back to Python.
const CALLBACKS: [&str; 2] =
    ["xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback"];

fn misfit() -> Error {
    error!(InvalidArgument, "its operands, results or settings are not those that it should have")
}

/// A call's dictionary of settings, which JAX puts in either of two places.
fn settings<'a>(operation: &'a Operation, call: &'a CustomCall) -> Result<&'a Attributes> {
    match &call.config {
        Attribute::Dictionary(settings) => Ok(settings),
        _ => operation.attributes.dictionary("mhlo.backend_config").ok_or_else(misfit),
    }
}

fn number(settings: &Attributes, name: &str) -> Result<usize> {
    settings.integer(name).and_then(|it| usize::try_from(it).ok()).ok_or_else(misfit)
}

/// The batch axes, the rows and the columns of a list of matrices of floats or complex numbers.
fn matrices(ty: &TensorType) -> Result<(&[usize], usize, usize)> {
    match ty.dims[..] {
        [ref batch @ .., rows, columns]
            if !ty.element.is_integer() && ty.element != Element::Bool =>
        {
            Ok((batch, rows, columns))
        }
        _ => Err(misfit()),
    }
}

fn vectors(element: Element, batch: &[usize], length: usize) -> TensorType {
    TensorType::new(element, &[batch, &[length]].concat())
}

impl Scope<'_> {
    pub(super) fn custom_call(
        &self,
        flow: &mut Dataflow,
        operation: &Operation,
        call: &CustomCall,
    ) -> Result<Vec<Tensor>> {
        let target = &*call.target;
        flow.origin.name = format!("custom call {target:.80}").into();
        let operands = self.tensors(&call.operands);
        if ANNOTATIONS.contains(&target) {
            return self.keeps_types(operation).then_some(operands).ok_or_else(misfit);
        }
        if CALLBACKS.contains(&target) {
            return self.callback(flow, operation, call);
        }

        let tensor_types = |values| -> Result<Vec<&TensorType>> {
            self.leaf_types(values)
                .into_iter()
                .map(|it| it.as_tensor().ok_or_else(misfit))
                .collect()
        };
        let signature =
            || Ok::<_, Error>((tensor_types(&call.operands)?, tensor_types(&operation.results)?));
        match target {
            // Its contents may be anything.
            "AllocateBuffer" => Ok(self.placeholders(flow, &operation.results)),
            // It only keeps XLA from dropping work, which nothing else can observe.
            "dce_sink" if operation.results.is_empty() => Ok(Vec::new()),
            "Qr" => {
                let (given, wanted) = signature()?;
                let ([operand], [packed, taus]) = (&given[..], &wanted[..]) else {
                    return Err(misfit());
                };
                let (batch, rows, columns) = matrices(operand)?;
                let fits = packed == operand
                    && **taus == vectors(operand.element, batch, rows.min(columns));
                fits.then(|| qr::factor(flow, operands[0], &taus.dims)).ok_or_else(misfit)
            }
            "ProductOfElementaryHouseholderReflectors" => {
                let (given, wanted) = signature()?;
                let ([packed, taus], [product]) = (&given[..], &wanted[..]) else {
                    return Err(misfit());
                };
                let (batch, rows, columns) = matrices(packed)?;
                let steps = taus.dims.last().copied().ok_or_else(misfit)?;
                let fits = product == packed
                    && **taus == vectors(packed.element, batch, steps)
                    && steps <= rows.min(columns);
                fits.then(|| vec![qr::product(flow, operands[0], operands[1], steps)])
                    .ok_or_else(misfit)
            }
            "Eigh" => {
                let (given, wanted) = signature()?;
                let ([operand], [eigenvectors, values]) = (&given[..], &wanted[..]) else {
                    return Err(misfit());
                };
                let (batch, rows, columns) = matrices(operand)?;
                // The settings are numbers between commas, and the first says which triangle to read.
                let Attribute::Text(settings) = &call.config else { return Err(misfit()) };
                let fits = rows == columns
                    && eigenvectors == operand
                    && **values == vectors(operand.element.real(), batch, rows);
                let is_lower = settings.starts_with(b"1");
                fits.then(|| eigh::eigh(flow, operands[0], is_lower).to_vec()).ok_or_else(misfit)
            }
            "ApproxTopK" => {
                let (given, wanted) = signature()?;
                let axis = number(settings(operation, call)?, "reduction_dim")?;
                self.top_k(flow, call, axis, &given, &wanted)
            }
            _ => Err(error!(Unsupported, "the compiler does not have this custom call")),
        }
    }

    /// Finds the best elements exactly, by sorting. The inputs are followed by an initial value for
    /// each, which sorting does not need.
    fn top_k(
        &self,
        flow: &mut Dataflow,
        call: &CustomCall,
        axis: usize,
        given: &[&TensorType],
        wanted: &[&TensorType],
    ) -> Result<Vec<Tensor>> {
        let ([comparator], [first, ..], [best, ..]) = (&call.callees[..], given, wanted) else {
            return Err(misfit());
        };
        let comparator = self.module.function(*comparator);
        let inputs = &given[..given.len() / 2];
        let scalar = |element| Type::Tensor(TensorType::new(element, &[]));
        let pairs = inputs.iter().flat_map(|input| [input.element; 2]).map(scalar);
        let is_prefix = |position| match position == axis {
            true => best.dims[position] <= first.dims[position],
            false => best.dims[position] == first.dims[position],
        };
        let fits = inputs.len() == wanted.len()
            && axis < first.rank()
            && best.rank() == first.rank()
            && (0..first.rank()).all(is_prefix)
            && inputs.iter().zip(wanted).all(|(input, result)| {
                input.dims == first.dims && **result == TensorType::new(input.element, &best.dims)
            })
            && pairs.eq(comparator.parameters.iter().map(|port| port.ty.clone()))
            && comparator.results.iter().map(|port| &port.ty).eq([&scalar(Element::Bool)]);
        if !fits {
            return Err(misfit());
        }
        let inputs = &self.tensors(&call.operands)[..inputs.len()];
        let sorted = Scope::new(self.module, comparator).sort(flow, inputs, axis, &comparator.body);
        Ok(sorted.into_iter().map(|it| movement::corner(flow, it, &best.dims)).collect())
    }

    /// Calls the host callback whose position the call names. It returns nothing for a token.
    fn callback(
        &self,
        flow: &mut Dataflow,
        operation: &Operation,
        call: &CustomCall,
    ) -> Result<Vec<Tensor>> {
        let position = number(settings(operation, call)?, "index")?;
        let results = self.leaf_types(&operation.results);
        let arrays = results.iter().filter(|ty| ***ty != Type::Token);
        let arrays: Vec<_> = arrays.map(|ty| types::tensor_type(flow, ty)).collect();
        let operands = self.host_operands(&call.operands);
        let mut arrays = flow.call_host(HostCall::Indexed(position), operands, &arrays).into_iter();
        let next =
            |ty: &Type| ty.as_tensor().and_then(|_| arrays.next()).unwrap_or_else(|| token(flow));
        Ok(results.into_iter().map(next).collect())
    }
}
