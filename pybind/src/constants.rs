//! Converting the `constants` of a shader, which map names or ids to numbers.

use std::collections::BTreeMap;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyMapping, PyString};

use crate::error::invalid;

/// The most constants that one kernel can be given.
const MAX_CONSTANTS: usize = 1 << 16;

/// A number in the widest type of its kind. The backend converts it to its constant's type.
enum Number {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
}

impl Number {
    fn of(value: &Bound<'_, PyAny>) -> Option<Self> {
        // NumPy's bool is no integer, and its complex numbers would lose a part as floats.
        if let Ok(truth) = value.extract::<bool>() {
            return Some(Self::Signed(truth.into()));
        }
        if value.getattr("imag").is_ok_and(|part| part.is_truthy().unwrap_or(true)) {
            return None;
        }
        let signed = value.extract().map(Self::Signed);
        let integer = signed.or_else(|_| value.extract().map(Self::Unsigned));
        integer.or_else(|_| value.extract().map(Self::Float)).ok()
    }
}

/// Each value, by the name of its constant or by its id in decimal.
pub(crate) struct Constants(BTreeMap<String, Number>);

impl Constants {
    pub(crate) fn set_in(self, source: ebbtide::Source) -> ebbtide::Source {
        self.0.into_iter().fold(source, |source, (key, value)| match value {
            Number::Signed(value) => source.constant(key, value),
            Number::Unsigned(value) => source.constant(key, value),
            Number::Float(value) => source.constant(key, value),
        })
    }
}

impl<'py> FromPyObject<'_, 'py> for Constants {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let py = given.py();
        let given = given.cast::<PyMapping>()?;
        if given.len()? > MAX_CONSTANTS {
            return Err(invalid(py, format!("a kernel takes at most {MAX_CONSTANTS} constants")));
        }
        let mut constants = BTreeMap::new();
        for item in given.items()? {
            let (key, value): (Bound<'py, PyAny>, Bound<'py, PyAny>) = item.extract()?;
            let name = match key.cast::<PyString>() {
                Ok(name) => name.to_str()?.to_owned(),
                Err(_) => key.extract::<u32>().map(|id| id.to_string()).map_err(|_| {
                    PyTypeError::new_err(format!("a constant has a name or an id, not {key:?}"))
                })?,
            };
            let number = Number::of(&value).ok_or_else(|| {
                let message = format!("the constant {key:?} needs a real number, not {value:?}");
                PyTypeError::new_err(message)
            })?;
            if constants.insert(name, number).is_some() {
                return Err(invalid(py, format!("the constant {key:?} is set twice")));
            }
        }
        Ok(Self(constants))
    }
}
