//! Reading settings that are either on or off.

use crate::contract::Result;
use crate::error;

/// Reads a setting's text, in any case, as true (`1`, `true`, `t`, `yes`, `y`, `on`) or false (`0`,
/// `false`, `f`, `no`, `n`, `off`). Anything else fails with `InvalidSetting`.
pub fn parse_flag(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" => Ok(true),
        "0" | "false" | "f" | "no" | "n" | "off" => Ok(false),
        _ => Err(error!(InvalidSetting, "{text:?} is neither true nor false")),
    }
}

/// Reads the environment variable `name` as the switch of a measure that reaches into the process.
///
/// The switch is on if the variable is unset or empty. A value that [`parse_flag`] refuses is an
/// error that names the variable.
pub fn is_switched_on(name: &str) -> Result<bool> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(true),
        text => parse_flag(text).map_err(|error| error.within(name)),
    }
}
