//! Decodes the attributes that have a general form. `fields` reads those that only ops use.

use std::sync::Arc;

use super::entries::{Entries, Extent, Kind, check_depth};
use super::types::AnyType;
use crate::bytecode::Cursor;
use crate::limits::parts_of_text;
use crate::{Attribute, Attributes, Element, ElementKind, Literal, Result, TensorType, Type};

/// Reads the bits of a number of this type. One of up to eight bits is stored as a plain byte.
fn bits(data: &mut Cursor<'_>, element: Element) -> Result<i64> {
    if element.bits() <= 8 { data.byte().map(i64::from) } else { data.signed() }
}

fn number(data: &mut Cursor<'_>, ty: AnyType) -> Result<Attribute> {
    let AnyType::Element(element) = ty else { return Ok(Attribute::Unknown) };
    let bits = bits(data, element)?;
    Ok(match (element, element.kind()) {
        (Element::F32, _) => Attribute::Float(f32::from_bits(bits as u32).into()),
        (Element::F64, _) => Attribute::Float(f64::from_bits(bits as u64)),
        (_, ElementKind::Bool) => Attribute::Bool(bits & 1 == 1),
        (_, ElementKind::Unsigned) => Attribute::Integer(bits),
        (_, ElementKind::Signed) => {
            let unused = 64 - element.bits();
            Attribute::Integer(bits << unused >> unused)
        }
        (_, ElementKind::Float | ElementKind::Complex) => Attribute::Unknown,
    })
}

/// Gives each of `count` booleans a byte. They are stored eight to a byte, or as one byte of equal
/// bits for a splat. Some writers have stored one to a byte.
fn unpack_booleans(stored: &[u8], count: usize) -> Arc<[u8]> {
    match stored {
        [0] | [0xff] => Arc::new([stored[0] & 1]),
        _ if stored.len() == count.div_ceil(8) => {
            (0..count).map(|index| stored[index / 8] >> (index % 8) & 1).collect()
        }
        _ => stored.iter().map(|&byte| u8::from(byte != 0)).collect(),
    }
}

fn literal(ty: TensorType, data: Cursor<'_>) -> Result<Literal> {
    let stored = data.rest();
    let bytes = match ty.element.bits() {
        1 => unpack_booleans(stored, ty.count()),
        narrow @ ..8 => stored.iter().map(|byte| byte & ((1 << narrow) - 1)).collect(),
        _ => stored.into(),
    };
    Literal::new(ty, bytes).ok_or_else(|| data.damaged("a constant's data does not fit its type"))
}

impl Entries<'_> {
    /// The attribute at an index of the table. This use of it is paid for.
    pub(super) fn attribute(&mut self, index: usize) -> Result<Attribute> {
        let (attribute, extent) = self.unpaid_attribute(index, 0)?;
        self.budget.spend(extent.parts.saturating_add(1))?;
        Ok(attribute)
    }

    /// The text of the attribute at an index, if it is a string or names a symbol.
    pub(super) fn name(&mut self, index: usize) -> Result<Option<Arc<str>>> {
        let (mut kind, mut data) = self.open(index)?;
        if kind == Kind::Builtin(4) {
            (kind, data) = self.open(data.index()?)?;
        }
        match kind {
            Kind::Vhlo(14) | Kind::Builtin(2 | 3) => self.readable_string(&mut data).map(Some),
            _ => Ok(None),
        }
    }

    /// Reads the index of the name of an entry in a dictionary.
    pub(super) fn key(&mut self, data: &mut Cursor<'_>) -> Result<Arc<str>> {
        self.name(data.index()?)?.ok_or_else(|| data.damaged("a dictionary's key is not a string"))
    }

    fn unpaid_attribute(&mut self, index: usize, depth: usize) -> Result<(Attribute, Extent)> {
        if let Some(known) = self.attributes.get(&index) {
            return Ok(known.clone());
        }
        check_depth(depth)?;
        let mut extent = Extent::default();
        let attribute = self.decode_attribute(index, depth + 1, &mut extent)?;
        self.attributes.insert(index, (attribute.clone(), extent));
        Ok((attribute, extent))
    }

    fn inner_attribute(
        &mut self,
        data: &mut Cursor<'_>,
        depth: usize,
        outer: &mut Extent,
    ) -> Result<Attribute> {
        let (attribute, extent) = self.unpaid_attribute(data.index()?, depth)?;
        outer.include(extent)?;
        Ok(attribute)
    }

    fn decode_attribute(
        &mut self,
        index: usize,
        depth: usize,
        extent: &mut Extent,
    ) -> Result<Attribute> {
        let (kind, mut data) = self.open(index)?;
        let data = &mut data;
        Ok(match kind {
            Kind::Vhlo(1) | Kind::Builtin(0) => {
                let elements = data.list(|data| self.inner_attribute(data, depth, extent))?;
                Attribute::Array(elements.into())
            }
            Kind::Vhlo(6) | Kind::Builtin(1) => {
                let entries = data.list(|data| {
                    let key = self.key(data)?;
                    extent.parts = extent.parts.saturating_add(parts_of_text(key.as_bytes()));
                    Ok((key, self.inner_attribute(data, depth, extent)?))
                })?;
                Attribute::Dictionary(Attributes(entries.into()))
            }
            Kind::Vhlo(2) => Attribute::Bool(data.number()? != 0),
            // This is the attribute that has no value.
            Kind::Builtin(7) => Attribute::Bool(true),
            Kind::Vhlo(8 | 9) | Kind::Builtin(8 | 9) => {
                let ty = self.inner_type(data, depth, extent)?;
                number(data, ty)?
            }
            Kind::Vhlo(14) | Kind::Builtin(2 | 3) => Attribute::Text(self.string(data)?),
            // This is a reference to a symbol, which holds the symbol's name.
            Kind::Builtin(4) => self.inner_attribute(data, depth, extent)?,
            Kind::Vhlo(15) => match self.inner_type(data, depth, extent)? {
                AnyType::Value(Type::Tensor(ty)) => Attribute::Tensor(literal(ty, data.blob()?)?),
                AnyType::Value(Type::Unknown(_)) => Attribute::Unknown,
                _ => return Err(data.damaged("a constant's type is not a tensor")),
            },
            Kind::Vhlo(17) | Kind::Builtin(6) => {
                Attribute::Type(self.inner_type(data, depth, extent)?.of_value())
            }
            _ => Attribute::Unknown,
        })
    }
}
