//! The collectors' settings, and the environment variables behind them.

use std::ffi::OsString;
use std::str::FromStr;

use ebbtide_runtime_core::process::parse_flag;
use ebbtide_runtime_core::{Error, Result, ensure, error};

use crate::CollectorKind;

const GIB: f64 = (1u64 << 30) as f64;

/// How much garbage a collector gathers before it releases any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Threshold {
    /// A batch is released once it has this many bytes, or when the program goes idle. With 0 or 1
    /// nothing is batched.
    Bytes(u64),
    /// Garbage waits for an explicit collect or for memory pressure.
    Off,
}

impl FromStr for Threshold {
    type Err = Error;

    /// Reads `off`, or a size as [`parse_size`] does.
    fn from_str(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("off") {
            return Ok(Self::Off);
        }
        parse_size(text).map(Self::Bytes)
    }
}

/// Reads a size such as `4096`, `64MiB` or `1.5 GB`, rounding down to whole bytes. `KiB` to `TiB`
/// are powers of 1024 and `kB` to `TB` powers of 1000, in any letter case.
pub fn parse_size(text: &str) -> Result<u64> {
    let nonsense = || error!(InvalidSetting, "{text:?} is not a size such as 4096, 64MiB or 1.5GB");
    let trimmed = text.trim();
    let digits = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(trimmed.len());
    let (number, unit) = trimmed.split_at(digits);
    let unit: u64 = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "kib" => 1 << 10,
        "mib" => 1 << 20,
        "gib" => 1 << 30,
        "tib" => 1 << 40,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return Err(nonsense()),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scaled: u128 = format!("{whole}{fraction}")
        .parse()
        .ok()
        .filter(|_| fraction.len() <= 18)
        .ok_or_else(nonsense)?;
    scaled
        .checked_mul(unit.into())
        .and_then(|bytes| u64::try_from(bytes / 10u128.pow(fraction.len() as u32)).ok())
        .ok_or_else(|| error!(InvalidSetting, "the size {text:?} does not fit in 64 bits"))
}

/// How garbage is collected.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// The size of a batch. The default is 0.
    pub threshold: Threshold,
    /// Whether device memory gets the stream-ordered collector, the default, or the default-stream
    /// one.
    pub fast: bool,
    /// The share of a graph's temporary bytes, from 0 to 1, that is freed after its last use and
    /// not at the graph's end. The default is 1.
    pub fraction: f64,
    /// The collector for every memory space, whatever `fast` says.
    pub collector: Option<CollectorKind>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { threshold: Threshold::Bytes(0), fast: true, fraction: 1.0, collector: None }
    }
}

impl Settings {
    /// The defaults, changed by `EBBTIDE_GC_THRESHOLD`, `EBBTIDE_GC_FAST` and `EBBTIDE_GC_FRACTION`,
    /// or where those are unset or empty by PaddlePaddle's variables for the same things.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var_os(name))
    }

    /// Like [`from_env`](Self::from_env), with the variables that `lookup` gives.
    #[doc(hidden)]
    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let mut settings = Self::default();
        let lookup = &lookup;
        let threshold: [(_, Parser<_>); 2] = [
            ("EBBTIDE_GC_THRESHOLD", str::parse),
            ("FLAGS_eager_delete_tensor_gb", parse_gigabytes),
        ];
        read(lookup, threshold, &mut settings.threshold)?;
        let fast = ["EBBTIDE_GC_FAST", "FLAGS_fast_eager_deletion_mode"];
        read(lookup, fast.map(|name| (name, parse_flag as _)), &mut settings.fast)?;
        let fraction = ["EBBTIDE_GC_FRACTION", "FLAGS_memory_fraction_of_eager_deletion"];
        read(lookup, fraction.map(|name| (name, parse_fraction as _)), &mut settings.fraction)?;
        Ok(settings)
    }

    /// Fails if a field is out of its range.
    pub fn validate(&self) -> Result<()> {
        check_fraction(self.fraction).map(drop)
    }
}

type Parser<T> = fn(&str) -> Result<T>;

/// Sets `field` from the first of `variables` that has a value.
fn read<T>(
    lookup: impl Fn(&str) -> Option<OsString>,
    variables: [(&str, Parser<T>); 2],
    field: &mut T,
) -> Result<()> {
    for (name, parse) in variables {
        if let Some(value) = lookup(name).filter(|value| !value.is_empty()) {
            let value = parse(value.to_string_lossy().trim());
            *field = value.map_err(|cause| error!(InvalidSetting, "{name}: {cause}"))?;
            break;
        }
    }
    Ok(())
}

fn parse_number(text: &str) -> Result<f64> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite());
    number.ok_or_else(|| error!(InvalidSetting, "{text:?} is not a finite number"))
}

fn parse_gigabytes(text: &str) -> Result<Threshold> {
    let bytes = parse_number(text)? * GIB;
    ensure!(bytes < u64::MAX as f64, InvalidSetting, "{text} GiB does not fit in 64 bits");
    Ok(if bytes < 0.0 { Threshold::Off } else { Threshold::Bytes(bytes as u64) })
}

fn parse_fraction(text: &str) -> Result<f64> {
    check_fraction(parse_number(text)?)
}

fn check_fraction(share: f64) -> Result<f64> {
    ensure!((0.0..=1.0).contains(&share), InvalidSetting, "fraction {share} is not from 0 to 1");
    Ok(share)
}
