//! Checks a module's source and its options before the plugin sees them, and explains the plugin's
//! refusals. The checks are needed because XLA ends the process on some mistakes.

use ebbtide_runtime_core::module::ModuleOptions;
use ebbtide_runtime_core::{Bytes, Error, ErrorKind, Result, ensure, error};

use crate::text;
use crate::tokens::{Token, tokens};

/// The names of the custom calls through which JAX's modules reach host callbacks on the CPU.
pub(crate) const CALLBACK_TARGETS: [&str; 2] =
    ["xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback"];

/// The size limit of protocol buffers, in which XLA passes a module on.
const MOST_BYTES: usize = i32::MAX as usize;
/// The bytes that MLIR bytecode starts with.
const BYTECODE_MAGIC: &[u8] = b"ML\xefR";

/// How a module is laid over devices: its options, with every default filled in.
pub(crate) struct Placement {
    /// How many devices share each replica.
    pub(crate) partitions: usize,
    /// The device of each partition of the first replica, then of the second, and so on.
    pub(crate) devices: Vec<usize>,
    /// Whether the module's shardings are written for XLA's partitioner Shardy, and not for GSPMD.
    pub(crate) shardy: bool,
}

/// The bytes that follow the first `mark`, if there is one.
fn bytes_after<'a>(bytes: &'a [u8], mark: &str) -> Option<&'a [u8]> {
    let at = bytes.windows(mark.len()).position(|it| it == mark.as_bytes())?;
    Some(&bytes[at + mark.len()..])
}

/// The code without the byte order mark that an editor may have added.
pub(crate) fn without_byte_order_mark(code: &[u8]) -> &[u8] {
    code.strip_prefix("\u{feff}".as_bytes()).unwrap_or(code)
}

/// How many callbacks a module's text reaches by their indices. It is `None` for bytecode, and for
/// a text that has no such call.
pub(crate) fn count_callbacks(code: &[u8]) -> Option<usize> {
    let is_target = |token| match token {
        Token::Symbol(name) | Token::Text(name) => {
            CALLBACK_TARGETS.iter().any(|it| it.as_bytes() == name)
        }
        _ => false,
    };
    (!code.starts_with(BYTECODE_MAGIC) && tokens(code).any(is_target)).then_some(())?;
    // Other operations may have an `index` too, so this may count too many but never too few.
    text::numbers(code, "index").max()?.checked_add(1)
}

/// Checks that no device is listed twice, and that each is below `count`.
pub(crate) fn check_devices(devices: &[usize], count: usize) -> Result<()> {
    let mut seen = vec![false; count];
    for &device in devices {
        ensure!(device < count, InvalidArgument, "there is no device {device}; there are {count}");
        let repeated = std::mem::replace(&mut seen[device], true);
        ensure!(!repeated, InvalidArgument, "device {device} is assigned twice");
    }
    Ok(())
}

/// Checks a module and its options, for a compiler with `count` devices.
pub(crate) fn check(code: &[u8], options: &ModuleOptions, count: usize) -> Result<Placement> {
    let size = Bytes(code.len() as u64);
    let most = Bytes(MOST_BYTES as u64);
    ensure!(code.len() <= MOST_BYTES, LimitExceeded, "the module has {size}; the limit is {most}");
    // Bytecode is left to `check_bytecode`, and counts as an empty text below.
    let mut text = &[][..];
    if !code.starts_with(BYTECODE_MAGIC) {
        ensure!(
            str::from_utf8(code).is_ok_and(|it| !it.trim().is_empty() && !it.contains('\0')),
            Compile,
            "the module's {size} are neither StableHLO text nor MLIR bytecode; \
             of a jax.export result, give its mlir_module_serialized"
        );
        text = code;
        text::check(text)?;
    }
    let number = |given: Option<usize>, what: &str| {
        let declared = text::numbers(text, &format!("mhlo.num_{what}")).next();
        match (given, declared) {
            // A module that declares only one may be given more, since it can be replicated as it
            // is.
            (Some(given), Some(declared)) if given != declared && declared > 1 => Err(error!(
                InvalidArgument,
                "the module is for {declared} {what}, but the options ask for {given}"
            )),
            _ => Ok(given.or(declared).unwrap_or(1)),
        }
    };
    let replicas = number(options.replicas, "replicas")?;
    let partitions = number(options.partitions, "partitions")?;
    let needed = replicas.saturating_mul(partitions);
    ensure!(
        (1..=count).contains(&needed),
        InvalidArgument,
        "{replicas} replicas of {partitions} partitions need {needed} devices; \
         there must be at least one, and there are {count} to use"
    );
    let devices = options.devices.clone().unwrap_or_else(|| (0..needed).collect());
    ensure!(
        devices.len() == needed,
        InvalidArgument,
        "{replicas} replicas of {partitions} partitions need {needed} devices, but {} are assigned",
        devices.len()
    );
    check_devices(&devices, count)?;
    // Shardy's dialect is named in a text's operations, and in the string table of bytecode.
    let shardy = bytes_after(code, "sdy.").or_else(|| bytes_after(code, "sdy\0")).is_some();
    Ok(Placement { partitions, devices, shardy })
}

/// Checks a module if it is bytecode. What the verifier does not know is left to the plugin, which
/// reads StableHLO up to the version `newest`.
pub(crate) fn check_bytecode(code: &[u8], newest: Option<[u32; 3]>) -> Result<()> {
    if !code.starts_with(BYTECODE_MAGIC) {
        return Ok(());
    }
    ebbtide_stablehlo::check(code).map_err(|fault| match fault.kind() {
        ebbtide_stablehlo::ErrorKind::LimitExceeded => error!(LimitExceeded, "{fault}"),
        _ => explain(error!(Compile, "{fault}"), code, newest),
    })
}

/// The version of StableHLO that bytecode was written for, which its header names.
fn bytecode_version(code: &[u8]) -> Option<[u32; 3]> {
    let header = code.strip_prefix(BYTECODE_MAGIC)?;
    let producer =
        bytes_after(&header[..header.len().min(64)], "StableHLO_v")?.split(|&it| it == 0).next()?;
    let parts: Option<Vec<_>> =
        str::from_utf8(producer).ok()?.split('.').map(|it| it.parse().ok()).collect();
    parts?.try_into().ok()
}

/// Turns the `cause` for which a plugin refused a module into an error with the right kind and with
/// advice. `newest` is the latest version of StableHLO that the plugin reads.
pub(crate) fn explain(cause: Error, code: &[u8], newest: Option<[u32; 3]>) -> Error {
    if matches!(cause.kind(), ErrorKind::OutOfMemory | ErrorKind::Cancelled) {
        return cause;
    }
    // These messages mean that the plugin lacks something, though XLA gives them other codes.
    let lacks =
        ["is not supported by XLA", "No FFI handler registered", "No registered implementation"];
    if cause.kind() == ErrorKind::Unsupported
        || lacks.iter().any(|it| cause.to_string().contains(it))
    {
        return error!(Unsupported, "the plugin lacks something that the module needs; {cause}");
    }
    let dotted = |[major, minor, patch]: [u32; 3]| format!("{major}.{minor}.{patch}");
    let advice = match (bytecode_version(code), newest) {
        (Some(theirs), Some(ours)) if theirs > ours => format!(
            "\nThe module is StableHLO {}, but the plugin reads up to {ours}. Use a newer plugin, or \
             rewrite the module for {ours} with StableHLO's serialize_portable_artifact, which jaxlib has.",
            dotted(theirs),
            ours = dotted(ours)
        ),
        (None, Some(ours)) => format!("\nThe plugin reads StableHLO up to {}.", dotted(ours)),
        _ => String::new(),
    };
    error!(Compile, "the module does not compile; {cause}{advice}")
}
