//! Matches the constants that a user sets with those that a shader declares: WGSL's overrides, and
//! the specialization constants of GLSL and SPIR-V.

use std::collections::{BTreeMap, HashMap};

use ebbtide_runtime_core::{DType, Result, Scalar, ensure, error};
use half::{bf16, f16};

/// The user's values. A key is a constant's name, or its id in decimal.
pub(super) type Constants = BTreeMap<String, Scalar>;

/// A constant that the shader lets the host set. Several may have the same id.
pub(super) struct Declared {
    pub(super) name: Option<String>,
    pub(super) id: Option<u32>,
    pub(super) dtype: DType,
}

impl Declared {
    /// The id in decimal, or if there is none the name. Constants with one key get one value.
    pub(super) fn key(&self) -> String {
        self.id.map(|id| id.to_string()).or_else(|| self.name.clone()).unwrap_or_default()
    }

    pub(super) fn describe(&self) -> String {
        match (&self.name, self.id) {
            (Some(name), Some(id)) => format!("`{name}` (id {id})"),
            (Some(name), None) => format!("`{name}`"),
            (None, _) => format!("id {}", self.key()),
        }
    }
}

/// A value that fits its constant's type.
pub(super) struct Value {
    /// Its bits in that type. A negative integer has ones above them.
    pub(super) bits: u64,
    pub(super) number: f64,
}

/// Returns the index in `declared` of each constant that is `given`, with its value.
pub(super) fn assign(declared: &[Declared], given: &Constants) -> Result<Vec<(usize, Value)>> {
    let mut keys = HashMap::new();
    for constant in declared {
        keys.insert(constant.key(), constant.key());
        keys.extend(constant.name.clone().map(|name| (name, constant.key())));
    }
    let mut values = HashMap::new();
    for (name, value) in given {
        let key = keys.get(name).ok_or_else(|| {
            let known: Vec<_> = declared.iter().take(40).map(Declared::describe).collect();
            let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
            error!(InvalidArgument, "the shader has no constant `{name}` to set; it has {known}")
        })?;
        let is_first = values.insert(key, *value).is_none();
        ensure!(is_first, InvalidArgument, "the constant {key} is set both by name and by id");
    }
    let mut assigned = Vec::new();
    for (index, constant) in declared.iter().enumerate() {
        let Some(&given) = values.get(&constant.key()) else { continue };
        let number = Number::of(given);
        let value = number.and_then(|it| it.convert(constant.dtype)).ok_or_else(|| {
            let shown = match number {
                Some(Number::Integer(integer)) => integer.to_string(),
                Some(Number::Float(float)) => format!("{float:?}"),
                None => format!("a {}", given.dtype()),
            };
            let name = constant.describe();
            error!(
                InvalidArgument,
                "the constant {name} is {}, and cannot be {shown}", constant.dtype
            )
        })?;
        assigned.push((index, value));
    }
    Ok(assigned)
}

/// A value apart from its type. False and true are 0 and 1.
#[derive(Clone, Copy)]
enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    fn of(value: Scalar) -> Option<Self> {
        let bytes = value.bytes();
        macro_rules! read {
            ($type:ty) => {
                <$type>::from_ne_bytes(bytes.try_into().ok()?).into()
            };
        }
        Some(match value.dtype() {
            DType::Bool | DType::U8 => Self::Integer(read!(u8)),
            DType::U16 => Self::Integer(read!(u16)),
            DType::U32 => Self::Integer(read!(u32)),
            DType::U64 => Self::Integer(read!(u64)),
            DType::I8 => Self::Integer(read!(i8)),
            DType::I16 => Self::Integer(read!(i16)),
            DType::I32 => Self::Integer(read!(i32)),
            DType::I64 => Self::Integer(read!(i64)),
            DType::F16 => Self::Float(read!(f16)),
            DType::Bf16 => Self::Float(read!(bf16)),
            DType::F32 => Self::Float(read!(f32)),
            DType::F64 => Self::Float(read!(f64)),
            _ => return None,
        })
    }

    /// Returns `None` if the number is out of the range of `dtype`, or is a float and `dtype` not.
    fn convert(self, dtype: DType) -> Option<Value> {
        let number = match self {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        };
        let integer = |least: i128, most: i128| match self {
            Self::Integer(integer) if (least..=most).contains(&integer) => Some(integer as u64),
            _ => None,
        };
        // A finite number that would become infinite is out of range.
        let float = |bits: u64, is_finite: bool| (is_finite == number.is_finite()).then_some(bits);
        let bits = match dtype {
            DType::Bool => integer(0, 1),
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => {
                integer(0, (1 << (8 * dtype.size())) - 1)
            }
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
                let limit = 1 << (8 * dtype.size() - 1);
                integer(-limit, limit - 1)
            }
            DType::F16 => {
                let short = f16::from_f64(number);
                float(short.to_bits().into(), short.is_finite())
            }
            DType::Bf16 => {
                let short = bf16::from_f64(number);
                float(short.to_bits().into(), short.is_finite())
            }
            DType::F32 => float((number as f32).to_bits().into(), (number as f32).is_finite()),
            DType::F64 => Some(number.to_bits()),
            _ => None,
        };
        Some(Value { bits: bits?, number })
    }
}
