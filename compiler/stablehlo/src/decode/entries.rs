//! What the decoders of types, attributes and locations share.
//!
//! An entry is decoded when it is first used, and only once. So an entry of an unknown kind costs
//! nothing, and a constant that is used many times is stored once.

use std::collections::HashMap;
use std::sync::Arc;

use crate::bytecode::{Cursor, Entry, Tables, entry};
use crate::error::ensure;
use crate::limits::{Budget, MOST_DEPTH, parts_of_text};
use crate::{Attribute, Location, Result};

use super::types::AnyType;

/// How large a type or an attribute is when it is written out in full.
#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    /// What each use of it takes from the budget, beyond the one part that everything takes.
    pub(super) parts: usize,
    /// How deeply others nest within it.
    pub(super) depth: usize,
}

impl Extent {
    /// Counts something that is nested in this.
    pub(super) fn include(&mut self, inner: Extent) -> Result<()> {
        self.parts = self.parts.saturating_add(inner.parts).saturating_add(1);
        self.depth = self.depth.max(inner.depth + 1);
        check_depth(self.depth)
    }
}

/// An entry that contains itself is stopped here too.
pub(super) fn check_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= MOST_DEPTH,
        LimitExceeded,
        "the module's types or attributes nest more than {MOST_DEPTH} deep, which is the limit"
    );
    Ok(())
}

/// The kind of an entry: its dialect, and the number by which that dialect knows the kind.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Builtin(u64),
    Vhlo(u64),
    StableHlo(u64),
    /// MLIR text.
    Text,
    Other,
}

/// Returns an entry's kind, and the data that follows it.
pub(super) fn open(entry: Entry<'_>) -> Result<(Kind, Cursor<'_>)> {
    let mut data = entry.data;
    let kind = match entry.dialect {
        _ if !entry.is_binary => Kind::Text,
        b"builtin" => Kind::Builtin(data.number()?),
        b"vhlo" => Kind::Vhlo(data.number()?),
        b"stablehlo" => Kind::StableHlo(data.number()?),
        _ => Kind::Other,
    };
    Ok((kind, data))
}

/// A file's tables, with those of their entries that have been decoded.
pub(super) struct Entries<'a> {
    pub(super) tables: &'a Tables<'a>,
    pub(super) budget: Budget,
    pub(super) types: HashMap<usize, (AnyType, Extent)>,
    pub(super) attributes: HashMap<usize, (Attribute, Extent)>,
    pub(super) locations: HashMap<usize, Location>,
    pub(super) strings: HashMap<usize, Arc<[u8]>>,
    pub(super) names: HashMap<usize, Arc<str>>,
}

impl<'a> Entries<'a> {
    pub(super) fn new(tables: &'a Tables<'a>, budget: Budget) -> Self {
        Self {
            tables,
            budget,
            types: HashMap::new(),
            attributes: HashMap::new(),
            locations: HashMap::new(),
            strings: HashMap::new(),
            names: HashMap::new(),
        }
    }

    /// The kind of the attribute at an index, and the data that follows it.
    pub(super) fn open(&self, index: usize) -> Result<(Kind, Cursor<'a>)> {
        open(entry(&self.tables.attributes, index)?)
    }

    /// Reads the index of a string, and returns the string.
    pub(super) fn string(&mut self, data: &mut Cursor<'_>) -> Result<Arc<[u8]>> {
        let index = data.index()?;
        let bytes = data.look_up(&self.tables.strings, index, "string")?;
        Ok(self.strings.entry(index).or_insert_with(|| bytes.into()).clone())
    }

    /// The same, with whatever is not UTF-8 replaced.
    pub(super) fn readable_string(&mut self, data: &mut Cursor<'_>) -> Result<Arc<str>> {
        let index = data.index()?;
        let bytes = data.look_up(&self.tables.strings, index, "string")?;
        Ok(self.names.entry(index).or_insert_with(|| String::from_utf8_lossy(bytes).into()).clone())
    }

    /// Pays for a name that will be compared or hashed.
    pub(super) fn pay_for_name(&mut self, name: &str) -> Result<()> {
        self.budget.spend(parts_of_text(name.as_bytes()))
    }
}

/// The start of a name from the file, for a message.
pub(super) fn abridged(name: &[u8]) -> String {
    String::from_utf8_lossy(&name[..name.len().min(80)]).into_owned()
}
