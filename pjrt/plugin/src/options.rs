//! A client's settings, from the host's create options and from the environment.

use std::env;

use ebbtide::{Client, ClientBuilder, Result, parse_size};
use ebbtide_pjrt_sys::{NamedValue, NamedValue_Type};
use ebbtide_runtime_core::process::parse_flag;
use ebbtide_runtime_core::{ensure, error};

use crate::abi::text;

/// Each option that has an environment variable, and that variable.
const VARIABLES: [(&str, &str); 3] = [
    ("platform", "EBBTIDE_PLATFORM"),
    ("memory_limit", "EBBTIDE_MEMORY_LIMIT"),
    ("spill", "EBBTIDE_SPILL"),
];

/// The name of a create option, and its value as text. JAX passes every option as text if it has
/// them from its own environment variable, so text is the one form that is parsed.
///
/// # Safety
/// The option must hold what its type says, and its pointers must be valid.
pub(crate) unsafe fn read(option: &NamedValue) -> Result<(String, String)> {
    // SAFETY: the caller promises valid pointers, and that the type names the union's member.
    unsafe {
        let name = text(option.name, option.name_size)?;
        let value = match option.r#type {
            NamedValue_Type::kString => text(option.value.string_value, option.value_size)?,
            NamedValue_Type::kInt64 => option.value.int64_value.to_string(),
            NamedValue_Type::kFloat => option.value.float_value.to_string(),
            NamedValue_Type::kBool => option.value.bool_value.to_string(),
            _ => return Err(error!(InvalidSetting, "the option {name} is a list; give one value")),
        };
        Ok((name, value))
    }
}

fn parse_count(text: &str) -> Result<usize> {
    text.parse().map_err(|_| error!(InvalidSetting, "{text:?} is not a count"))
}

fn apply(builder: ClientBuilder, name: &str, value: &str) -> Result<ClientBuilder> {
    Ok(match name {
        "platform" => {
            // Another plugin would bring its own memory management, and this one would recurse.
            let native = ClientBuilder::PLATFORMS;
            ensure!(native.contains(&value), InvalidSetting, "{value:?} is not one of {native:?}");
            builder.platform(value)
        }
        "memory_limit" => builder.memory_limit(parse_size(value)?),
        "spill" => builder.spill(parse_flag(value)?),
        // The second name is that of XLA's CPU plugin.
        "device_count" | "cpu_device_count" => builder.device_count(parse_count(value)?),
        "threads" => builder.threads(parse_count(value)?),
        // JAX passes these after `jax.distributed.initialize`.
        "node_id" | "partition_index" => builder,
        "num_nodes" => {
            ensure!(value == "1", Unsupported, "the plugin serves one process, and not {value}");
            builder
        }
        _ => {
            let known = "platform, memory_limit, spill, device_count and threads";
            return Err(error!(InvalidSetting, "there is no such option; there are {known}"));
        }
    })
}

/// A builder with the host's `options`, and with the variables of those that it has not given.
pub(crate) fn builder(options: &[(String, String)]) -> Result<ClientBuilder> {
    let mut builder = Client::builder();
    for (name, variable) in VARIABLES {
        let value = env::var_os(variable).unwrap_or_default();
        let value = value.to_string_lossy();
        let is_given = options.iter().any(|(given, _)| given == name);
        if !is_given && !value.trim().is_empty() {
            builder = apply(builder, name, value.trim()).map_err(|it| it.within(variable))?;
        }
    }
    for (name, value) in options {
        let applied = apply(builder, name, value.trim());
        builder = applied.map_err(|it| it.within(format_args!("the option {name}")))?;
    }
    Ok(builder)
}
