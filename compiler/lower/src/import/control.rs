//! Loops, branches, and transfers to and from the host.

use ebbtide_runtime_core::{Result, ensure, error};
use ebbtide_stablehlo::{BinaryOp, Channel, Direction, Op, Region, Type, Value};

use super::{Scope, token, types};
use crate::flow::{Dataflow, HostCall, Tensor};
use crate::number::{Number, is_integer, is_signed};

/// A loop whose condition is `index < end`, and whose body adds one to that index.
#[derive(Clone, Copy)]
struct Counted {
    /// The index's position among the carried values.
    position: usize,
    start: i64,
    count: usize,
}

/// The operation in `region` itself that defines `value`.
fn definition(region: &Region, value: Value) -> Option<&Op> {
    let operation = region.operations.iter().find(|it| it.results.contains(&value))?;
    Some(&operation.op)
}

/// The value of a scalar integer that is known, and fits an `i64`.
fn known_integer(flow: &Dataflow, tensor: Tensor) -> Option<i64> {
    let [bits, _] = flow.splat_bits(tensor).filter(|_| is_integer(tensor.dtype))?;
    // The 4-bit integers take a byte, and are too small to be worth counting with.
    let spare = 64 - 8 * Some(tensor.dtype.size()).filter(|&size| size > 1)?;
    match is_signed(tensor.dtype) {
        true => Some((bits << spare) as i64 >> spare),
        false => i64::try_from(bits).ok(),
    }
}

impl Scope<'_> {
    pub(super) fn repeat(
        &mut self,
        flow: &mut Dataflow,
        inits: &[Tensor],
        condition: &Region,
        body: &Region,
    ) -> Vec<Tensor> {
        // JAX carries a loop's constants through it. Those that the body returns as it got them are
        // read from outside, so that they are never copied.
        let mut changing = Vec::new();
        let mut next = 0;
        for (&parameter, &returned) in body.parameters.iter().zip(&body.returned) {
            let count = self.leaf_types(&[parameter]).len();
            changing.extend((next..next + count).filter(|_| parameter != returned));
            next += count;
        }
        let counted = self.as_counted(flow, inits, condition, body);
        changing.retain(|&position| counted.is_none_or(|it| it.position != position));
        let only_changing = |all: &[Tensor]| changing.iter().map(|&it| all[it]).collect::<Vec<_>>();
        let with_constants = |carried: &[Tensor]| {
            let mut all = inits.to_vec();
            changing.iter().zip(carried).for_each(|(&position, &it)| all[position] = it);
            all
        };

        let Some(Counted { position, start, count }) = counted else {
            let flagged = [self.region(flow, condition, inits), only_changing(inits)].concat();
            let results = flow.repeat_while(&flagged, |flow, carried| {
                let next = self.region(flow, body, &with_constants(&carried[1..]));
                [self.region(flow, condition, &next), only_changing(&next)].concat()
            });
            return with_constants(&results[1..]);
        };
        let dtype = inits[position].dtype;
        let results = flow.repeat(count, &only_changing(inits), |flow, step, carried| {
            let mut arguments = with_constants(carried);
            arguments[position] = flow.array(dtype, [], move |code, []| {
                Number::from(code.scalar(step).re.convert(dtype) + start)
            });
            only_changing(&self.region(flow, body, &arguments))
        });
        let mut results = with_constants(&results);
        results[position] =
            flow.array(dtype, [], move |code, []| code.number(dtype, start + count as i64));
        results
    }

    /// Recognises the loops of JAX's `scan`, and of `fori_loop` with fixed bounds.
    fn as_counted(
        &self,
        flow: &Dataflow,
        inits: &[Tensor],
        condition: &Region,
        body: &Region,
    ) -> Option<Counted> {
        let is_simple = |op: &Op| matches!(op, Op::Constant(_) | Op::Compare { .. });
        let has_tuples =
            body.parameters.iter().any(|&it| matches!(self.function.type_of(it), Type::Tuple(_)));
        if has_tuples || !condition.operations.iter().all(|operation| is_simple(&operation.op)) {
            return None;
        }
        // The integer that a value of `region` has in every iteration.
        let fixed = |region: &Region, value: Value| {
            if let Some(position) = region.parameters.iter().position(|&it| it == value) {
                let is_constant = body.parameters[position] == body.returned[position];
                return known_integer(flow, inits[position]).filter(|_| is_constant);
            }
            match definition(region, value) {
                Some(Op::Constant(literal)) => i64::try_from(literal.integer(0)?).ok(),
                Some(_) => None,
                None => known_integer(flow, self.tensor(value)),
            }
        };

        let &Op::Compare { direction: Direction::Lt, lhs: index, rhs: end, .. } =
            definition(condition, condition.returned[0])?
        else {
            return None;
        };
        let position = condition.parameters.iter().position(|&it| it == index)?;
        let &Op::Binary { op: BinaryOp::Add, lhs, rhs: step, .. } =
            definition(body, body.returned[position])?
        else {
            return None;
        };
        let start = known_integer(flow, inits[position])?;
        let count = i32::try_from(fixed(condition, end)?.checked_sub(start)?.max(0)).ok()?;
        let adds_one = lhs == body.parameters[position] && fixed(body, step)? == 1;
        adds_one.then_some(Counted { position, start, count: count as usize })
    }

    pub(super) fn branch(
        &mut self,
        flow: &mut Dataflow,
        selector: Tensor,
        cases: &[&Region],
    ) -> Vec<Tensor> {
        flow.branch(selector, cases.len(), |flow, number| self.region(flow, cases[number], &[]))
    }

    /// The tensors of `values` as a host call takes them, with `None` for each token.
    pub(super) fn host_operands(&self, values: &[Value]) -> Vec<Option<Tensor>> {
        let operands = self.tensors(values).into_iter().zip(self.leaf_types(values));
        operands.map(|(tensor, ty)| (*ty != Type::Token).then_some(tensor)).collect()
    }

    pub(super) fn send(
        &self,
        flow: &mut Dataflow,
        inputs: &[Value],
        channel: Channel,
    ) -> Result<Vec<Tensor>> {
        let operands = self.host_operands(inputs);
        let call = HostCall::Send(host_channel(channel, operands.len())?);
        flow.call_host(call, operands, &[]);
        Ok(vec![token(flow)])
    }

    pub(super) fn receive(
        &self,
        flow: &mut Dataflow,
        results: &[Value],
        channel: Channel,
    ) -> Result<Vec<Tensor>> {
        let types = self.leaf_types(results);
        let call = HostCall::Recv(host_channel(channel, types.len() - 1)?);
        let received = types::tensor_type(flow, types[0]);
        Ok(vec![flow.call_host(call, Vec::new(), &[received])[0], token(flow)])
    }
}

fn host_channel(channel: Channel, values: usize) -> Result<u16> {
    ensure!(channel.is_host_transfer, Unsupported, "only the host can be at the other end");
    ensure!(values == 1, Unsupported, "a channel carries one value, not {values}");
    let id = channel.id;
    u16::try_from(id).map_err(|_| error!(LimitExceeded, "its channel {id} is not from 0 to 65,535"))
}
