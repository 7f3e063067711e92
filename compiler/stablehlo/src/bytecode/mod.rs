//! MLIR's bytecode as a container, whatever the dialects in it.
//!
//! A file has tables of strings, op names, attributes, types and *properties*, and a tree of
//! operations that refer to those by index. An operation's properties are the attributes that its
//! definition names. This module splits the tables into entries and parses the tree, and checks the
//! tree's indices into the tables. `decode` gives them their meaning.

mod cursor;
mod tree;

pub(crate) use cursor::Cursor;
pub(crate) use tree::{RawOperation, RawRegion};

use crate::error::{beyond_reader, ensure, error};
use crate::limits::{MOST_BYTES, MOST_ENTRIES};
use crate::{Result, Version};

pub(crate) const MAGIC: &[u8] = b"ML\xefR";

/// The first version of the format that has each feature.
mod since {
    pub(super) const DIALECT_VERSIONS: u64 = 1;
    pub(super) const NESTED_SECTIONS: u64 = 2;
    pub(super) const USE_LISTS: u64 = 3;
    pub(super) const OPTIONAL_LOCATIONS: u64 = 4;
    pub(super) const COUNT_OF_OP_NAMES: u64 = 4;
    pub(super) const PROPERTIES: u64 = 5;
}
const NEWEST_FORMAT: u64 = 6;

/// The numbers of the sections.
mod section {
    pub(super) const STRINGS: usize = 0;
    pub(super) const DIALECTS: usize = 1;
    pub(super) const ENTRIES: usize = 2;
    pub(super) const ENTRY_SIZES: usize = 3;
    pub(super) const OPERATIONS: usize = 4;
    pub(super) const PROPERTIES: usize = 8;
    pub(super) const COUNT: usize = 9;
}

/// The name of a kind of operation.
#[derive(Clone, Copy)]
pub(crate) struct OpName<'a> {
    pub(crate) dialect: &'a [u8],
    pub(crate) name: &'a [u8],
    /// Whether the writer knew the op. If not, its properties are not in their table.
    pub(crate) is_registered: bool,
}

/// An attribute or a type, not yet decoded.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(crate) dialect: &'a [u8],
    /// Whether it is in its dialect's own encoding. If not, it is MLIR text.
    pub(crate) is_binary: bool,
    pub(crate) data: Cursor<'a>,
}

#[derive(Default)]
pub(crate) struct Tables<'a> {
    pub(crate) strings: Vec<&'a [u8]>,
    pub(crate) op_names: Vec<OpName<'a>>,
    pub(crate) attributes: Vec<Entry<'a>>,
    pub(crate) types: Vec<Entry<'a>>,
    pub(crate) properties: Vec<Cursor<'a>>,
}

pub(crate) struct File<'a> {
    pub(crate) size: usize,
    /// The version of StableHLO that the header names.
    pub(crate) version: Option<Version>,
    pub(crate) tables: Tables<'a>,
    /// The outermost operations. Usually there is one, the module.
    pub(crate) operations: Vec<RawOperation>,
}

pub(crate) fn parse(bytes: &[u8]) -> Result<File<'_>> {
    let size = bytes.len();
    ensure!(
        bytes.starts_with(MAGIC),
        Malformed,
        "these {size} bytes are not MLIR bytecode; if they are StableHLO text, convert it with \
         serialize_portable_artifact_str, which is in jaxlib.mlir.dialects.stablehlo"
    );
    if size > MOST_BYTES {
        return Err(beyond_reader(format!(
            "the module has {size} bytes; the limit is {MOST_BYTES}"
        )));
    }
    let mut input = Cursor::new(bytes);
    input.take(MAGIC.len())?;
    let format = input.number()?;
    ensure!(
        format <= NEWEST_FORMAT,
        Unsupported,
        "the bytecode's format is version {format}, and the newest known is {NEWEST_FORMAT}"
    );
    let version = producer_version(input.until_zero()?);

    let mut sections = [None; section::COUNT];
    while !input.rest().is_empty() {
        let (number, contents) = input.section()?;
        match sections.get_mut(usize::from(number)) {
            Some(slot @ None) => *slot = Some(contents),
            _ => return Err(contents.damaged("a section is unknown or repeated")),
        }
    }
    let required = |number: usize| {
        sections[number].ok_or_else(|| input.damaged(&format!("section {number} is missing")))
    };

    let mut tables = Tables { strings: strings(required(section::STRINGS)?)?, ..Tables::default() };
    let dialects = tables.read_dialects(required(section::DIALECTS)?, format)?;
    tables.read_entries(required(section::ENTRY_SIZES)?, required(section::ENTRIES)?, &dialects)?;
    if let Some(mut properties) = sections[section::PROPERTIES].filter(|it| !it.rest().is_empty()) {
        tables.properties = properties.list(Cursor::blob)?;
    }
    let operations = tree::parse(required(section::OPERATIONS)?, format, &tables)?;
    Ok(File { size, version, tables, operations })
}

/// The version in a producer's name such as `StableHLO_v1.24.0`.
fn producer_version(producer: &[u8]) -> Option<Version> {
    let numbers = str::from_utf8(producer.strip_prefix(b"StableHLO_v")?).ok()?;
    let mut numbers = numbers.split('.').map(|it| it.parse().ok());
    Some(Version(numbers.next()??, numbers.next()??, numbers.next()??))
}

/// The section has the sizes, last first, and then the strings. Each ends with a zero.
fn strings(mut input: Cursor<'_>) -> Result<Vec<&[u8]>> {
    let sizes = input.list(Cursor::index)?;
    let mut strings = Vec::with_capacity(sizes.len());
    for &size in sizes.iter().rev() {
        let Some((_, text)) = input.take(size)?.rest().split_last() else {
            return Err(input.damaged("a string has no end"));
        };
        strings.push(text);
    }
    if !input.rest().is_empty() {
        return Err(input.damaged("the strings do not fill their section"));
    }
    Ok(strings)
}

impl<'a> Tables<'a> {
    /// Reads the names of the ops, and returns those of the dialects.
    fn read_dialects(&mut self, mut input: Cursor<'a>, format: u64) -> Result<Vec<&'a [u8]>> {
        let strings = &self.strings;
        // A name has a flag from some version on.
        let name = |input: &mut Cursor<'a>, flagged_since: u64| -> Result<(&'a [u8], bool)> {
            let (index, flag) =
                if format >= flagged_since { input.flagged()? } else { (input.index()?, false) };
            Ok((input.look_up(strings, index, "string")?, flag))
        };
        let dialects = input.list(|input| {
            let (dialect, has_version) = name(input, since::DIALECT_VERSIONS)?;
            if has_version {
                input.section()?;
            }
            Ok(dialect)
        })?;
        if format >= since::COUNT_OF_OP_NAMES {
            input.count()?;
        }
        while !input.rest().is_empty() {
            let index = input.index()?;
            let dialect = input.look_up(&dialects, index, "dialect")?;
            for _ in 0..input.count()? {
                let (name, is_registered) = name(&mut input, since::PROPERTIES)?;
                self.op_names.push(OpName { dialect, name, is_registered });
            }
            if self.op_names.len() > MOST_ENTRIES {
                return Err(beyond_reader(format!("the module has over {MOST_ENTRIES} op names")));
            }
        }
        Ok(dialects)
    }

    /// Splits `data` into the attributes and the types. Their sizes are in groups, by dialect.
    fn read_entries(
        &mut self,
        mut sizes: Cursor<'a>,
        mut data: Cursor<'a>,
        dialects: &[&'a [u8]],
    ) -> Result<()> {
        let counts = [sizes.count()?, sizes.count()?];
        for (table, count) in [&mut self.attributes, &mut self.types].into_iter().zip(counts) {
            while table.len() < count {
                let index = sizes.index()?;
                let dialect = sizes.look_up(dialects, index, "dialect")?;
                let in_group = sizes.count()?;
                if in_group > count - table.len() {
                    return Err(sizes.damaged("a table has more entries than it says"));
                }
                for _ in 0..in_group {
                    let (size, is_binary) = sizes.flagged()?;
                    table.push(Entry { dialect, is_binary, data: data.take(size)? });
                }
            }
        }
        Ok(())
    }
}

/// The entry at an index that was read from another entry.
pub(crate) fn entry<'a>(table: &[Entry<'a>], index: usize) -> Result<Entry<'a>> {
    let missing = || error!(Malformed, "the bytecode is damaged: a table has no entry {index}");
    table.get(index).copied().ok_or_else(missing)
}
