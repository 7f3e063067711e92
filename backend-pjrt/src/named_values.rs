//! Options and attributes, as PJRT's named values.

use std::ptr;

use ebbtide_runtime_core::module::OptionValue;

use crate::api::{list, text};
use crate::sys::NamedValue;

/// The results point into `options`.
pub(crate) fn encode(options: &[(String, OptionValue)]) -> Vec<NamedValue> {
    let address = |pointer: *const u8| pointer.expose_provenance() as i64;
    let leading = |bytes: &[u8]| {
        i64::from_ne_bytes(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)))
    };
    let one = |(name, value): &(String, OptionValue)| {
        let (r#type, int64_value, value_size) = match value {
            OptionValue::Text(text) => (0, address(text.as_ptr()), text.len()),
            OptionValue::Int(number) => (1, *number, 1),
            OptionValue::Ints(numbers) => (2, address(numbers.as_ptr().cast()), numbers.len()),
            OptionValue::Float(number) => (3, leading(&number.to_ne_bytes()), 1),
            OptionValue::Bool(truth) => (4, leading(&[u8::from(*truth)]), 1),
            _ => return None,
        };
        let (name, name_size) = (name.as_ptr(), name.len());
        Some(NamedValue { name, name_size, r#type, int64_value, value_size, ..Default::default() })
    };
    options.iter().filter_map(one).collect()
}

/// Reads the texts, numbers and lists, which are what plugins describe themselves with.
///
/// # Safety
/// The values are valid.
pub(crate) unsafe fn decode(values: &[NamedValue]) -> Vec<(String, OptionValue)> {
    // SAFETY: the caller's promise; the type says what the union holds.
    let one = |it: &NamedValue| unsafe {
        let pointer = || ptr::with_exposed_provenance::<u8>(it.int64_value as usize);
        let value = match it.r#type {
            0 => OptionValue::Text(text(pointer(), it.value_size)),
            1 => OptionValue::Int(it.int64_value),
            2 => OptionValue::Ints(list(pointer().cast(), it.value_size).to_vec()),
            _ => return None,
        };
        Some((text(it.name, it.name_size), value))
    };
    values.iter().filter_map(one).collect()
}
