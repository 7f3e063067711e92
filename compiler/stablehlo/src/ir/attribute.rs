//! Constant data: literals, and attributes whose form no op fixes.

use std::sync::Arc;

use crate::{Element, ElementKind, TensorType, Type};

/// A constant tensor. It is cheap to clone.
///
/// Elements are little-endian and in row-major order. Each takes whole bytes: one that is narrower
/// than a byte is in the low bits, and the other bits are zero. A *splat* stores one element for
/// all.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Literal {
    ty: TensorType,
    bytes: Arc<[u8]>,
}

impl Literal {
    /// A literal, if `bytes` holds either one element or all of them.
    pub(crate) fn new(ty: TensorType, bytes: Arc<[u8]>) -> Option<Self> {
        let one = ty.element.bytes();
        let all = ty.dims.iter().try_fold(one, |size, &dim| size.checked_mul(dim))?;
        (bytes.len() == one || bytes.len() == all).then_some(Self { ty, bytes })
    }

    /// Its type.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// Whether one stored element stands for all.
    pub fn is_splat(&self) -> bool {
        self.bytes.len() == self.ty.element.bytes()
    }

    /// The stored elements: one for a splat, and otherwise all.
    pub fn bytes(&self) -> &Arc<[u8]> {
        &self.bytes
    }

    /// The bytes of the element at a row-major index, which must be below the count of elements.
    pub fn element(&self, index: usize) -> &[u8] {
        let size = self.ty.element.bytes();
        let start = if self.is_splat() { 0 } else { index * size };
        &self.bytes[start..start + size]
    }

    /// The element at a row-major index, if the elements are integers or booleans.
    pub fn integer(&self, index: usize) -> Option<i128> {
        let element = self.ty.element;
        if !element.is_integer() && element != Element::Bool {
            return None;
        }
        let mut wide = [0; 16];
        wide[..element.bytes()].copy_from_slice(self.element(index));
        let unused = if element.kind() == ElementKind::Signed { 128 - element.bits() } else { 0 };
        Some(i128::from_le_bytes(wide) << unused >> unused)
    }
}

/// A constant that describes an operation, a function or a module. It is cheap to clone.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    /// A boolean. An attribute that has a name and no value is `true`.
    Bool(bool),
    /// An integer of any width. An unsigned one of 64 bits keeps its bits.
    Integer(i64),
    /// A number that was stored as an `f32` or an `f64`.
    Float(f64),
    /// A string. MLIR's strings may hold any bytes.
    Text(Arc<[u8]>),
    /// A tensor.
    Tensor(Literal),
    /// A type.
    Type(Type),
    /// A list.
    Array(Arc<[Attribute]>),
    /// Named attributes.
    Dictionary(Attributes),
    /// Any other kind, such as one of Shardy's.
    Unknown,
}

/// Attributes by name. It is cheap to clone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attributes(pub(crate) Arc<[(Arc<str>, Attribute)]>);

impl Attributes {
    /// Each name with its attribute.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Attribute)> {
        self.0.iter().map(|(name, attribute)| (&**name, attribute))
    }

    /// The attribute with this name.
    pub fn get(&self, name: &str) -> Option<&Attribute> {
        self.iter().find(|(key, _)| *key == name).map(|(_, attribute)| attribute)
    }

    /// The attribute with this name, if it is an integer.
    pub fn integer(&self, name: &str) -> Option<i64> {
        match self.get(name)? {
            Attribute::Integer(number) => Some(*number),
            _ => None,
        }
    }

    /// The attribute with this name, if it is a string in UTF-8.
    pub fn text(&self, name: &str) -> Option<&str> {
        match self.get(name)? {
            Attribute::Text(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    /// The attribute with this name, if it is a dictionary.
    pub fn dictionary(&self, name: &str) -> Option<&Attributes> {
        match self.get(name)? {
            Attribute::Dictionary(attributes) => Some(attributes),
            _ => None,
        }
    }

    pub(crate) fn index(&self, name: &str) -> Option<usize> {
        usize::try_from(self.integer(name)?).ok()
    }
}

impl FromIterator<(Arc<str>, Attribute)> for Attributes {
    fn from_iter<I: IntoIterator<Item = (Arc<str>, Attribute)>>(entries: I) -> Self {
        Self(entries.into_iter().collect())
    }
}
