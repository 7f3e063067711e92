//! Converts options and attributes to and from PJRT's named values.

use ebbtide_pjrt_sys::{NamedValue, NamedValue_Type, init};
use ebbtide_runtime_core::module::OptionValue;

use crate::api::{list, text};

/// The results point into `options`, so they must not be used after those are dropped.
pub(crate) fn encode(options: &[(String, OptionValue)]) -> Vec<NamedValue> {
    let encode_one = |(name, value): &(String, OptionValue)| {
        let mut named =
            init!(NamedValue { name: name.as_ptr(), name_size: name.len(), value_size: 1 });
        match value {
            OptionValue::Text(text) => {
                named.r#type = NamedValue_Type::kString;
                named.value.string_value = text.as_ptr();
                named.value_size = text.len();
            }
            OptionValue::Int(number) => {
                named.r#type = NamedValue_Type::kInt64;
                named.value.int64_value = *number;
            }
            OptionValue::Ints(numbers) => {
                named.r#type = NamedValue_Type::kInt64List;
                named.value.int64_array_value = numbers.as_ptr();
                named.value_size = numbers.len();
            }
            OptionValue::Float(number) => {
                named.r#type = NamedValue_Type::kFloat;
                named.value.float_value = *number;
            }
            OptionValue::Bool(truth) => {
                named.r#type = NamedValue_Type::kBool;
                named.value.bool_value = *truth;
            }
            _ => return None,
        }
        Some(named)
    };
    options.iter().filter_map(encode_one).collect()
}

/// Reads the texts, integers and lists of integers, which are what plugins describe themselves
/// with. Values of other types are skipped.
///
/// # Safety
/// Each value must hold what its type says, and its pointers must be valid.
pub(crate) unsafe fn decode(values: &[NamedValue]) -> Vec<(String, OptionValue)> {
    // SAFETY: the caller promises valid pointers, and that the type names the union's member.
    let decode_one = |it: &NamedValue| unsafe {
        let value = match it.r#type {
            NamedValue_Type::kString => {
                OptionValue::Text(text(it.value.string_value, it.value_size))
            }
            NamedValue_Type::kInt64 => OptionValue::Int(it.value.int64_value),
            NamedValue_Type::kInt64List => {
                OptionValue::Ints(list(it.value.int64_array_value, it.value_size).to_vec())
            }
            _ => return None,
        };
        Some((text(it.name, it.name_size), value))
    };
    values.iter().filter_map(decode_one).collect()
}
