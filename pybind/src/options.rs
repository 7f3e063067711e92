//! Reading settings and other small arguments, with errors that name the argument.

use std::path::PathBuf;

use ebbtide::{CollectorKind, Error, ErrorKind, Threshold};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::error::{OrRaise, none_if_unfit};

/// Reads the setting `name` from a string or an integer. Either is turned into text for `read`, so
/// that Python accepts just what the environment variables do.
fn parse<T>(
    name: &str,
    value: &Bound<'_, PyAny>,
    read: impl Fn(&str) -> ebbtide::Result<T>,
) -> PyResult<T> {
    let text = match value.cast::<PyString>() {
        Ok(text) => text.to_string(),
        Err(_) => none_if_unfit(value.py(), value.extract::<i128>())?
            .map_or_else(|| format!("{value:?}"), |it| it.to_string()),
    };
    read(&text)
        .map_err(|cause| Error::new(ErrorKind::InvalidSetting, format!("{name}: {cause}")))
        .or_raise(value.py())
}

/// A number of bytes, or a text such as "2GiB".
pub(crate) fn size(name: &str, value: &Bound<'_, PyAny>) -> PyResult<u64> {
    parse(name, value, ebbtide::parse_size)
}

/// A whole number that is not negative.
pub(crate) fn count(name: &str, value: &Bound<'_, PyAny>) -> PyResult<usize> {
    parse(name, value, |text| {
        text.parse()
            .map_err(|_| Error::new(ErrorKind::InvalidSetting, format!("{text} is not a count")))
    })
}

/// The value of `gc_threshold`: a size, or "off".
pub(crate) fn threshold(value: &Bound<'_, PyAny>) -> PyResult<Threshold> {
    parse("gc_threshold", value, str::parse)
}

/// The name of a collector. "auto" gives `None`, which leaves the choice to each memory space.
pub(crate) fn collector(value: &Bound<'_, PyAny>) -> PyResult<Option<CollectorKind>> {
    parse("collector", value, |text| (text != "auto").then(|| text.parse()).transpose())
}

/// The number of a channel between a graph and a `HostCallback.send_recv`.
pub(crate) fn channel(value: &Bound<'_, PyAny>) -> PyResult<u16> {
    parse("a channel", value, |text| {
        let refusal =
            || Error::new(ErrorKind::InvalidSetting, format!("{text} is not from 0 to 65535"));
        text.parse().map_err(|_| refusal())
    })
}

/// The folders of `sys.path`. Wheels put native libraries such as NVRTC under those too.
pub(crate) fn library_folders(py: Python<'_>) -> PyResult<Vec<PathBuf>> {
    let path = py.import("sys")?.getattr("path")?;
    Ok(path.try_iter()?.filter_map(|it| it.ok()?.extract().ok()).collect())
}
