//! Decodes types: VHLO's, and the builtin ones that Shardy's ops use.

use std::sync::Arc;

use super::entries::{Entries, Extent, Kind, abridged, check_depth, open};
use crate::bytecode::{Cursor, entry};
use crate::error::ensure;
use crate::limits::{MOST_ELEMENTS, MOST_RANK};
use crate::{Element, Result, TensorType, Type};

/// MLIR's mark for a size that is known only when the program runs.
const DYNAMIC: i64 = i64::MIN;

/// Any type in a file. Most cannot be the type of a value.
#[derive(Clone)]
pub(super) enum AnyType {
    Element(Element),
    Value(Type),
    Function(Arc<Signature>),
    /// A float that only a dot's algorithm may name.
    Tf32,
    /// What VHLO puts in the place of an attribute that is absent.
    None,
}

pub(super) struct Signature {
    pub(super) parameters: Vec<Type>,
    pub(super) results: Vec<Type>,
}

fn unknown(description: impl Into<Arc<str>>) -> AnyType {
    AnyType::Value(Type::Unknown(description.into()))
}

impl AnyType {
    /// The type of a value that is declared to have this type.
    pub(super) fn of_value(self) -> Type {
        match self {
            Self::Value(ty) => ty,
            Self::Element(element) => Type::Unknown(element.name().into()),
            Self::Function(_) => Type::Unknown("function".into()),
            Self::Tf32 => Type::Unknown("tf32".into()),
            Self::None => Type::Unknown("none".into()),
        }
    }
}

fn vhlo_element(code: u64) -> Option<Element> {
    Some(match code {
        0 => Element::Bool,
        2 => Element::Bf16,
        3 => Element::F16,
        4 => Element::F32,
        5 => Element::F64,
        6 => Element::F8E4M3Fn,
        7 => Element::F8E5M2,
        // The first of these is `index`, the type of layouts and shapes.
        9 | 14 => Element::I64,
        10 => Element::I4,
        11 => Element::I8,
        12 => Element::I16,
        13 => Element::I32,
        15 => Element::U4,
        16 => Element::U8,
        17 => Element::U16,
        18 => Element::U32,
        19 => Element::U64,
        27 => Element::F8E4M3Fnuz,
        28 => Element::F8E5M2Fnuz,
        29 => Element::F8E4M3B11Fnuz,
        31 => Element::I2,
        32 => Element::U2,
        35 => Element::F8E4M3,
        36 => Element::F8E3M4,
        37 => Element::F4E2M1Fn,
        38 => Element::F6E2M3Fn,
        39 => Element::F6E3M2Fn,
        40 => Element::F8E8M0Fnu,
        _ => return None,
    })
}

fn builtin_element(code: u64) -> Option<Element> {
    Some(match code {
        1 => Element::I64,
        3 => Element::Bf16,
        4 => Element::F16,
        5 => Element::F32,
        6 => Element::F64,
        22 => Element::F8E5M2,
        23 => Element::F8E4M3,
        24 => Element::F8E4M3Fn,
        25 => Element::F8E5M2Fnuz,
        26 => Element::F8E4M3Fnuz,
        27 => Element::F8E4M3B11Fnuz,
        28 => Element::F8E3M4,
        29 => Element::F4E2M1Fn,
        30 => Element::F6E2M3Fn,
        31 => Element::F6E3M2Fn,
        32 => Element::F8E8M0Fnu,
        _ => return None,
    })
}

/// The type with this name in MLIR's text.
fn named(name: &str) -> AnyType {
    match Element::from_name(name) {
        Some(element) => AnyType::Element(element),
        None if name == "!stablehlo.token" => AnyType::Value(Type::Token),
        None => unknown(name),
    }
}

/// A builtin integer is stored as its width, above two bits for its sign.
fn builtin_integer(number: u64) -> AnyType {
    let prefix = ["i", "si", "ui", "?i"][(number & 3) as usize];
    named(&format!("{prefix}{}", number >> 2))
}

fn tensor(sizes: &[i64], element: AnyType) -> Result<AnyType> {
    let mut count = 1usize;
    for &size in sizes.iter().filter(|&&size| size != DYNAMIC) {
        ensure!(size >= 0, Invalid, "a tensor has a dimension of size {size}");
        count = count.saturating_mul(usize::try_from(size).unwrap_or(usize::MAX).max(1));
    }
    ensure!(
        count <= MOST_ELEMENTS,
        LimitExceeded,
        "the size of one of the module's tensors overflows {MOST_ELEMENTS} elements"
    );
    if sizes.len() > MOST_RANK {
        return Ok(unknown(format!("tensor<{} dimensions, over {MOST_RANK}>", sizes.len())));
    }
    match element {
        AnyType::Element(element) if !sizes.contains(&DYNAMIC) => {
            let dims = sizes.iter().map(|&size| size as usize).collect();
            Ok(AnyType::Value(Type::Tensor(TensorType { element, dims })))
        }
        element => {
            let show = |&size| if size == DYNAMIC { "?x".to_owned() } else { format!("{size}x") };
            let sizes: String = sizes.iter().map(show).collect();
            Ok(unknown(format!("tensor<{sizes}{}>", short_name(element))))
        }
    }
}

/// A name for a type that is part of an unknown one. It stays short however types nest.
fn short_name(ty: AnyType) -> String {
    match ty.of_value() {
        Type::Unknown(name) => format!("{name:.80}"),
        _ => "...".to_owned(),
    }
}

impl Entries<'_> {
    /// The type at an index of the table. `depth` counts the entries that it is nested in.
    pub(super) fn any_type(&mut self, index: usize, depth: usize) -> Result<(AnyType, Extent)> {
        if let Some(known) = self.types.get(&index) {
            return Ok(known.clone());
        }
        check_depth(depth)?;
        let mut extent = Extent::default();
        let ty = self.decode_type(index, depth + 1, &mut extent)?;
        self.types.insert(index, (ty.clone(), extent));
        Ok((ty, extent))
    }

    /// Reads the index of a type that is part of an entry, whose extent grows by it.
    pub(super) fn inner_type(
        &mut self,
        data: &mut Cursor<'_>,
        depth: usize,
        outer: &mut Extent,
    ) -> Result<AnyType> {
        let (ty, extent) = self.any_type(data.index()?, depth)?;
        outer.include(extent)?;
        Ok(ty)
    }

    fn inner_types(
        &mut self,
        data: &mut Cursor<'_>,
        depth: usize,
        outer: &mut Extent,
    ) -> Result<Vec<Type>> {
        data.list(|data| Ok(self.inner_type(data, depth, outer)?.of_value()))
    }

    fn decode_type(&mut self, index: usize, depth: usize, extent: &mut Extent) -> Result<AnyType> {
        let entry = entry(&self.tables.types, index)?;
        let (kind, mut data) = open(entry)?;
        let data = &mut data;
        let element = match kind {
            Kind::Vhlo(code) => vhlo_element(code),
            Kind::Builtin(code) => builtin_element(code),
            _ => None,
        };
        if let Some(element) = element {
            return Ok(AnyType::Element(element));
        }
        Ok(match kind {
            Kind::Builtin(0) => builtin_integer(data.number()?),
            Kind::Vhlo(1) | Kind::Builtin(9) => {
                let part = short_name(self.inner_type(data, depth, extent)?);
                named(&format!("complex<{part}>"))
            }
            Kind::Vhlo(20) | Kind::Builtin(13) => {
                let sizes = data.list(Cursor::signed)?;
                extent.parts = sizes.len();
                tensor(&sizes, self.inner_type(data, depth, extent)?)?
            }
            Kind::Vhlo(21) | Kind::Builtin(14) => {
                unknown("tensor<with dynamic bounds or sparsity>")
            }
            Kind::Vhlo(25) | Kind::Builtin(18) => unknown("tensor<of dynamic rank>"),
            Kind::Vhlo(22) | Kind::StableHlo(0) => AnyType::Value(Type::Token),
            Kind::Vhlo(23) | Kind::Builtin(15) => {
                let elements = self.inner_types(data, depth, extent)?;
                // The tuple is unknown as a whole, so that nobody has to search within tuples.
                match elements.iter().find(|it| matches!(it, Type::Unknown(_))) {
                    Some(Type::Unknown(name)) => unknown(format!("tuple<with {name:.80}>")),
                    _ => AnyType::Value(Type::Tuple(elements.into())),
                }
            }
            Kind::Vhlo(8) | Kind::Builtin(2) => {
                let parameters = self.inner_types(data, depth, extent)?;
                let results = self.inner_types(data, depth, extent)?;
                AnyType::Function(Arc::new(Signature { parameters, results }))
            }
            Kind::Vhlo(24 | 30) => unknown("quantized"),
            Kind::Vhlo(33) | Kind::Builtin(12) => AnyType::None,
            Kind::Vhlo(34) => AnyType::Tf32,
            Kind::Vhlo(41) => unknown("buffer"),
            Kind::Vhlo(42) => unknown("future"),
            Kind::Text => named(&abridged(data.until_zero()?)),
            Kind::Vhlo(code) | Kind::Builtin(code) | Kind::StableHlo(code) => {
                unknown(format!("!{}.<kind {code}>", abridged(entry.dialect)))
            }
            Kind::Other => unknown(format!("!{}.<unknown>", abridged(entry.dialect))),
        })
    }
}
