//! Prints types, literals and attributes. Long strings and tensors are cut short.

use std::fmt::{self, Display, Formatter};

use super::separated;
use crate::{Attribute, Attributes, Element, ElementKind, Literal, TensorType, Type};

const MOST_ELEMENTS_SHOWN: usize = 8;
const MOST_BYTES_SHOWN: usize = 80;

impl Display for Element {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Display for TensorType {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("tensor<")?;
        self.dims.iter().try_for_each(|dim| write!(f, "{dim}x"))?;
        write!(f, "{}>", self.element)
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => tensor.fmt(f),
            Self::Token => f.write_str("token"),
            Self::Tuple(elements) => write!(f, "tuple<{}>", separated(elements.iter())),
            Self::Unknown(name) => f.write_str(name),
        }
    }
}

/// Shows a float of a type that Rust has as a number, and any other as its bits.
fn float(f: &mut Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    if let Ok(bytes) = bytes.try_into() {
        write!(f, "{:?}", f32::from_le_bytes(bytes))
    } else if let Ok(bytes) = bytes.try_into() {
        write!(f, "{:?}", f64::from_le_bytes(bytes))
    } else {
        f.write_str("0x")?;
        bytes.iter().rev().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl Literal {
    fn show_element(&self, f: &mut Formatter<'_>, index: usize) -> fmt::Result {
        let bytes = self.element(index);
        match (self.ty().element.kind(), self.integer(index)) {
            (ElementKind::Bool, bit) => write!(f, "{}", bit != Some(0)),
            (_, Some(integer)) => write!(f, "{integer}"),
            (ElementKind::Complex, None) => {
                let (real, imaginary) = bytes.split_at(bytes.len() / 2);
                let parts = [real, imaginary].map(|part| fmt::from_fn(move |f| float(f, part)));
                write!(f, "({})", separated(parts.iter()))
            }
            (_, None) => float(f, bytes),
        }
    }
}

/// Shows a splat as its element, and any other tensor as a flat list of its first elements.
impl Display for Literal {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.is_splat() {
            return self.show_element(f, 0);
        }
        let count = self.bytes().len() / self.ty().element.bytes();
        let element = |index| fmt::from_fn(move |f| self.show_element(f, index));
        let shown = separated((0..count.min(MOST_ELEMENTS_SHOWN)).map(element));
        write!(f, "[{shown}{}]", if count > MOST_ELEMENTS_SHOWN { ", ..." } else { "" })
    }
}

impl Display for Attribute {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Integer(number) => write!(f, "{number}"),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Text(bytes) => match bytes.split_at_checked(MOST_BYTES_SHOWN) {
                Some((start, [_, ..])) => write!(f, "\"{}\"...", start.escape_ascii()),
                _ => write!(f, "\"{}\"", bytes.escape_ascii()),
            },
            Self::Tensor(literal) => write!(f, "{literal} : {}", literal.ty()),
            Self::Type(ty) => ty.fmt(f),
            Self::Array(elements) => write!(f, "[{}]", separated(elements.iter())),
            Self::Dictionary(attributes) => attributes.fmt(f),
            Self::Unknown => f.write_str("?"),
        }
    }
}

impl Display for Attributes {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let entries = self.0.iter().map(|(name, attribute)| {
            fmt::from_fn(move |f| write!(f, "{} = {attribute}", name.escape_debug()))
        });
        write!(f, "{{{}}}", separated(entries))
    }
}
