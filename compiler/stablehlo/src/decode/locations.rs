//! Finds the name and the user's source line in MLIR's trees of locations.

use super::entries::{Entries, Kind};
use crate::bytecode::Cursor;
use crate::limits::MOST_DEPTH;
use crate::{Location, Result, SourceLine};

impl Entries<'_> {
    /// The location at an index of the table of attributes.
    pub(super) fn location(&mut self, index: usize) -> Result<Location> {
        self.nested_location(index, 0)
    }

    fn nested_location(&mut self, index: usize, depth: usize) -> Result<Location> {
        if let Some(known) = self.locations.get(&index) {
            return Ok(known.clone());
        }
        // A long traceback is no fault of the module, so the search just stops.
        if depth > MOST_DEPTH {
            return Ok(Location::default());
        }
        // If the location contains itself, the search finds this and ends.
        self.locations.insert(index, Location::default());
        let location = self.decode_location(index, depth + 1)?;
        self.locations.insert(index, location.clone());
        Ok(location)
    }

    /// Reads the indices of `count` locations, and returns the first name and the first source
    /// line.
    fn first_of(&mut self, data: &mut Cursor<'_>, count: usize, depth: usize) -> Result<Location> {
        let mut first = Location::default();
        for _ in 0..count {
            let next = self.nested_location(data.index()?, depth)?;
            first.name = first.name.or(next.name);
            first.source = next.source;
            if first.source.is_some() {
                break;
            }
        }
        Ok(first)
    }

    fn decode_location(&mut self, index: usize, depth: usize) -> Result<Location> {
        const CALL_SITE: Kind = Kind::Builtin(10);
        const FILE_LINE_COLUMN: Kind = Kind::Builtin(11);
        const FUSED: Kind = Kind::Builtin(12);
        const FUSED_WITH_METADATA: Kind = Kind::Builtin(13);
        const NAMED: Kind = Kind::Builtin(14);
        const FILE_RANGE: Kind = Kind::Builtin(22);

        let (kind, mut data) = self.open(index)?;
        let data = &mut data;
        match kind {
            // The callee comes first, and then its caller.
            CALL_SITE => self.first_of(data, 2, depth),
            FUSED | FUSED_WITH_METADATA => {
                let count = data.count()?;
                self.first_of(data, count, depth)
            }
            NAMED => {
                let name = self.name(data.index()?)?;
                let inner = self.first_of(data, 1, depth)?;
                // JAX wraps an operation's name in one for its primitive, such as `sin:`.
                let is_wrapper = name.as_ref().is_none_or(|it| it.ends_with(':'));
                let name = if is_wrapper { inner.name.or(name) } else { name };
                Ok(Location { name, source: inner.source })
            }
            FILE_LINE_COLUMN | FILE_RANGE => {
                let file = self.name(data.index()?)?;
                let numbers = if kind == FILE_RANGE { data.count()? } else { 2 };
                let line = if numbers > 0 { data.number()? } else { 0 };
                let column = if numbers > 1 { data.number()? } else { 0 };
                let source = file.map(|file| SourceLine { file, line, column });
                Ok(Location { name: None, source })
            }
            _ => Ok(Location::default()),
        }
    }
}
