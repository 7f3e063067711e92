//! The operations that apply a function to each element.

use std::f64::consts::{LN_2, LOG2_E};

use ebbtide_kernel::{DType, Value};
use ebbtide_runtime_core::error;
use ebbtide_stablehlo::{BinaryOp, Direction, UnaryOp};

use crate::complex;
use crate::flow::{Dataflow, Tensor};
use crate::number::{Number, is_complex, is_integer, real_dtype, working_dtype};

/// Applies `function` to the operands' elements. Each operand has the result's shape or no axes.
pub(crate) fn map<const COUNT: usize>(
    flow: &mut Dataflow,
    dtype: DType,
    operands: [Tensor; COUNT],
    function: impl for<'b> Fn([Number<'b>; COUNT]) -> Number<'b> + 'static,
) -> Tensor {
    let shapes = operands.map(|operand| flow.dims(operand));
    let dims = shapes.iter().max_by_key(|dims| dims.len()).cloned().unwrap_or_default();
    flow.formula(dtype, &dims, move |code, index| {
        function(std::array::from_fn(|position| match shapes[position].is_empty() {
            true => code.scalar(operands[position]),
            false => code.read(operands[position], index),
        }))
    })
}

pub(crate) fn convert(flow: &mut Dataflow, operand: Tensor, dtype: DType) -> Tensor {
    if operand.dtype == dtype {
        return operand;
    }
    map(flow, dtype, [operand], move |[x]| x.convert(dtype))
}

type RealFunction = for<'b> fn(Value<'b>) -> Value<'b>;
type ComplexFunction = for<'b> fn(Number<'b>) -> Number<'b>;

fn real_function(op: UnaryOp) -> Option<RealFunction> {
    Some(match op {
        UnaryOp::Abs => |x| x.abs(),
        UnaryOp::Cbrt => |x| x.cbrt(),
        UnaryOp::Ceil => |x| x.ceil(),
        UnaryOp::Cos => |x| x.cos(),
        UnaryOp::CountLeadingZeros => |x| x.leading_zeros(),
        UnaryOp::Exp => |x| x.exp(),
        UnaryOp::Exp2 => |x| x.builder().constant(x.dtype(), 2).pow(x),
        UnaryOp::Expm1 => |x| x.expm1(),
        UnaryOp::Floor => |x| x.floor(),
        UnaryOp::Imag => |x| x.builder().constant(x.dtype(), 0),
        UnaryOp::IsFinite => |x| x.is_finite(),
        UnaryOp::Log => |x| x.log(),
        UnaryOp::Log1p => |x| x.log1p(),
        UnaryOp::Log2 => log2,
        UnaryOp::Logistic => |x| x.logistic(),
        UnaryOp::Negate => |x| -x,
        UnaryOp::Not => |x| !x,
        UnaryOp::Popcount => |x| x.count_ones(),
        UnaryOp::Real => |x| x,
        UnaryOp::RoundAway => |x| x.round(),
        UnaryOp::RoundEven => |x| x.round_ties_even(),
        UnaryOp::Rsqrt => |x| x.rsqrt(),
        UnaryOp::Sign => |x| x.sign(),
        UnaryOp::Sin => |x| x.sin(),
        UnaryOp::Sqrt => |x| x.sqrt(),
        UnaryOp::Tan => |x| x.tan(),
        UnaryOp::Tanh => |x| x.tanh(),
        _ => return None,
    })
}

/// The logarithm to base 2, which is exact for a power of two.
fn log2(x: Value<'_>) -> Value<'_> {
    let wide = x.convert(working_dtype(x.dtype()));
    let rough = wide.log() * LOG2_E;
    let whole = rough.round();
    let is_power = x.builder().constant(wide.dtype(), 2).pow(whole).eq(wide);
    is_power.select(whole, rough).convert(x.dtype())
}

fn complex_function(op: UnaryOp) -> Option<ComplexFunction> {
    Some(match op {
        UnaryOp::Abs => |z| z.abs().into(),
        UnaryOp::Cbrt => |z| complex::exp(complex::log(z).map(|part| part / 3)),
        UnaryOp::Cos => complex::cos,
        UnaryOp::Exp => complex::exp,
        UnaryOp::Exp2 => |z| complex::exp(z.map(|part| part * LN_2)),
        UnaryOp::Expm1 => complex::expm1,
        UnaryOp::Imag => |z| z.imaginary().into(),
        UnaryOp::Log => complex::log,
        UnaryOp::Log1p => complex::log1p,
        UnaryOp::Log2 => |z| complex::log(z).map(|part| part * LOG2_E),
        UnaryOp::Logistic => |z| z.like(1) / (z.like(1) + complex::exp(-z)),
        UnaryOp::Negate => |z| -z,
        UnaryOp::Real => |z| z.re.into(),
        UnaryOp::Rsqrt => |z| z.like(1) / complex::sqrt(z),
        UnaryOp::Sign => complex::sign,
        UnaryOp::Sin => complex::sin,
        UnaryOp::Sqrt => complex::sqrt,
        UnaryOp::Tan => complex::tan,
        UnaryOp::Tanh => complex::tanh,
        _ => return None,
    })
}

fn refuse(flow: &mut Dataflow, operand: Tensor, dtype: DType) -> Tensor {
    flow.fail(error!(Unsupported, "the compiler does not have it for {}", operand.dtype));
    flow.zeros(dtype, &flow.dims(operand))
}

pub(crate) fn unary(flow: &mut Dataflow, op: UnaryOp, operand: Tensor, dtype: DType) -> Tensor {
    match (is_complex(operand.dtype), real_function(op), complex_function(op)) {
        (false, Some(function), _) => map(flow, dtype, [operand], move |[x]| function(x.re).into()),
        (true, _, Some(function)) => map(flow, dtype, [operand], move |[z]| function(z)),
        _ => refuse(flow, operand, dtype),
    }
}

pub(crate) fn maximum<'b>(a: Number<'b>, b: Number<'b>) -> Number<'b> {
    match a.im {
        Some(_) => b.when(complex::is_less(a, b), a),
        None => a.re.max(b.re).into(),
    }
}

pub(crate) fn minimum<'b>(a: Number<'b>, b: Number<'b>) -> Number<'b> {
    match a.im {
        Some(_) => b.when(complex::is_less(b, a), a),
        None => a.re.min(b.re).into(),
    }
}

type BinaryFunction = for<'b> fn(Number<'b>, Number<'b>) -> Number<'b>;

fn binary_function(op: BinaryOp, is_complex: bool) -> Option<BinaryFunction> {
    Some(match op {
        BinaryOp::Add => |a, b| a + b,
        BinaryOp::Subtract => |a, b| a - b,
        BinaryOp::Multiply => |a, b| a * b,
        BinaryOp::Divide => |a, b| a / b,
        BinaryOp::Maximum => maximum,
        BinaryOp::Minimum => minimum,
        BinaryOp::Atan2 if is_complex => complex::atan2,
        BinaryOp::Power if is_complex => complex::pow,
        _ if is_complex => return None,
        BinaryOp::And => |a, b| (a.re & b.re).into(),
        BinaryOp::Atan2 => |a, b| a.re.atan2(b.re).into(),
        BinaryOp::Complex => |a, b| Number::complex(a.re, b.re),
        BinaryOp::Or => |a, b| (a.re | b.re).into(),
        BinaryOp::Power => |a, b| a.re.pow(b.re).into(),
        BinaryOp::Remainder => |a, b| (a.re % b.re).into(),
        BinaryOp::ShiftLeft => |a, b| (a.re << b.re).into(),
        BinaryOp::ShiftRightArithmetic => |a, b| a.re.shift_right_arithmetic(b.re).into(),
        BinaryOp::ShiftRightLogical => |a, b| a.re.shift_right_logical(b.re).into(),
        BinaryOp::Xor => |a, b| (a.re ^ b.re).into(),
        _ => return None,
    })
}

pub(crate) fn binary(
    flow: &mut Dataflow,
    op: BinaryOp,
    operands: [Tensor; 2],
    dtype: DType,
) -> Tensor {
    match binary_function(op, is_complex(operands[0].dtype)) {
        Some(function) => map(flow, dtype, operands, move |[a, b]| function(a, b)),
        None => refuse(flow, operands[0], dtype),
    }
}

pub(crate) fn compare(
    flow: &mut Dataflow,
    direction: Direction,
    total_order: bool,
    operands: [Tensor; 2],
) -> Tensor {
    let dtype = operands[0].dtype;
    let by_keys = total_order && dtype != DType::Bool && !is_integer(dtype);
    map(flow, DType::Bool, operands, move |pair| {
        let [a, b] = if by_keys { pair.map(|it| it.map(Value::total_order_key)) } else { pair };
        let (a, b) =
            if matches!(direction, Direction::Gt | Direction::Ge) { (b, a) } else { (a, b) };
        let truth = match (direction, a.im) {
            (Direction::Eq, _) => a.equals(b),
            (Direction::Ne, _) => !a.equals(b),
            (Direction::Lt | Direction::Gt, None) => a.re.lt(b.re),
            (Direction::Le | Direction::Ge, None) => a.re.le(b.re),
            (Direction::Lt | Direction::Gt, Some(_)) => complex::is_less(a, b),
            (Direction::Le | Direction::Ge, Some(_)) => complex::is_less(a, b) | a.equals(b),
        };
        truth.into()
    })
}

fn bits_of(dtype: DType) -> usize {
    match dtype {
        DType::Bool => 1,
        DType::I4 | DType::U4 => 4,
        _ => 8 * dtype.size(),
    }
}

/// The dtype in which the bits of a real `dtype` can be shifted.
fn bits_dtype(dtype: DType) -> DType {
    match bits_of(dtype) {
        1 => DType::Bool,
        4 => DType::U4,
        8 => DType::U8,
        16 => DType::U16,
        32 => DType::U32,
        _ => DType::U64,
    }
}

/// The same bits as elements of `dtype`, in the shape `dims`. The lower bits of a wide element are
/// the earlier narrow ones.
pub(crate) fn bitcast(
    flow: &mut Dataflow,
    operand: Tensor,
    dtype: DType,
    dims: &[usize],
) -> Tensor {
    let from = operand.dtype;
    let count = flow.count(operand);
    if from == dtype {
        return flow.reshape(operand, dims);
    }
    if is_complex(from) {
        let list = flow.reshape(operand, &[count]);
        let parts = flow.array(real_dtype(from), [count, 2], move |code, [position, part]| {
            let z = code.at(list, [position]);
            part.eq(0).select(z.re, z.imaginary()).into()
        });
        return bitcast(flow, parts, dtype, dims);
    }
    if is_complex(dtype) {
        let count = count * bits_of(from) / bits_of(dtype);
        let parts = bitcast(flow, operand, real_dtype(dtype), &[count, 2]);
        let list = flow.array(dtype, [count], move |code, [position]| {
            Number::from_parts(dtype, |part| code.at(parts, [position, code.index(part)]).re)
        });
        return flow.reshape(list, dims);
    }

    let result = if bits_of(from) == bits_of(dtype) {
        map(flow, dtype, [operand], move |[x]| x.re.bitcast(dtype).into())
    } else if bits_of(from) > bits_of(dtype) {
        let list = flow.reshape(operand, &[count]);
        let pieces = bits_of(from) / bits_of(dtype);
        flow.array(dtype, [count, pieces], move |code, [position, piece]| {
            let whole = code.at(list, [position]).re.bitcast(bits_dtype(from));
            let shifted = whole >> (piece * bits_of(dtype)).convert(whole.dtype());
            let low_bits = shifted & (u64::MAX >> (64 - bits_of(dtype)));
            low_bits.convert(bits_dtype(dtype)).bitcast(dtype).into()
        })
    } else {
        let pieces = bits_of(dtype) / bits_of(from);
        let rows = flow.reshape(operand, &[count / pieces, pieces]);
        flow.array(dtype, [count / pieces], move |code, [position]| {
            let mut whole = code.builder.constant(bits_dtype(dtype), 0);
            for piece in 0..pieces {
                let bits =
                    code.at(rows, [position, code.index(piece)]).re.bitcast(bits_dtype(from));
                whole = whole | (bits.convert(whole.dtype()) << (piece * bits_of(from)));
            }
            whole.bitcast(dtype).into()
        })
    };
    flow.reshape(result, dims)
}
