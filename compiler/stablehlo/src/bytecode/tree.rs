//! The tree of operations and regions.

use super::{Cursor, Tables, section, since};
use crate::Result;
use crate::error::{beyond_reader, ensure};
use crate::limits::{MOST_DEPTH, MOST_OPERATIONS};

/// The bits that say which parts an operation has.
mod has {
    pub(super) const ATTRIBUTES: u8 = 0x01;
    pub(super) const RESULTS: u8 = 0x02;
    pub(super) const OPERANDS: u8 = 0x04;
    pub(super) const SUCCESSORS: u8 = 0x08;
    pub(super) const REGIONS: u8 = 0x10;
    pub(super) const USE_LISTS: u8 = 0x20;
    pub(super) const PROPERTIES: u8 = 0x40;
}

/// An operation, as indices into the file's tables.
#[derive(Default)]
pub(crate) struct RawOperation {
    pub(crate) name: usize,
    pub(crate) location: usize,
    /// The attribute that is its dictionary of attributes.
    pub(crate) dictionary: Option<usize>,
    /// Its entry in the table of properties, or an attribute if the op is not registered.
    pub(crate) properties: Option<usize>,
    pub(crate) result_types: Vec<usize>,
    /// Values are numbered from the nearest isolated region inwards. Each region numbers all its
    /// own values first, and the regions within it continue from there. These are not yet checked.
    pub(crate) operands: Vec<usize>,
    /// Whether the numbering of values starts again in its regions.
    pub(crate) is_isolated: bool,
    pub(crate) regions: Vec<RawRegion>,
}

#[derive(Default)]
pub(crate) struct RawRegion {
    pub(crate) parameter_types: Vec<usize>,
    pub(crate) operations: Vec<RawOperation>,
}

impl RawRegion {
    /// The types of the values that it defines itself, in the order of their numbers.
    pub(crate) fn value_types(&self) -> impl Iterator<Item = usize> {
        let results = self.operations.iter().flat_map(|it| &it.result_types);
        self.parameter_types.iter().chain(results).copied()
    }
}

struct Parser<'a> {
    format: u64,
    tables: &'a Tables<'a>,
    operation_count: usize,
}

pub(super) fn parse(
    mut input: Cursor<'_>,
    format: u64,
    tables: &Tables<'_>,
) -> Result<Vec<RawOperation>> {
    let mut parser = Parser { format, tables, operation_count: 0 };
    Ok(parser.block(&mut input, 0)?.operations)
}

/// Reads an index into a table.
fn index_into<T: Copy>(input: &mut Cursor<'_>, table: &[T], what: &str) -> Result<usize> {
    let index = input.index()?;
    input.look_up(table, index, what).map(|_| index)
}

/// Skips the record of the order in which `values` values are used, which only MLIR needs.
fn skip_use_lists(input: &mut Cursor<'_>, values: usize) -> Result<()> {
    let lists = if values > 1 { input.count()? } else { 1 };
    for _ in 0..lists {
        if values > 1 {
            input.index()?;
        }
        let (uses, _) = input.flagged()?;
        for _ in 0..uses {
            input.index()?;
        }
    }
    Ok(())
}

impl Parser<'_> {
    fn count_operations(&mut self, more: usize) -> Result<()> {
        self.operation_count += more;
        if self.operation_count > MOST_OPERATIONS {
            return Err(beyond_reader(format!(
                "the module has more than {MOST_OPERATIONS} operations and regions, the limit"
            )));
        }
        Ok(())
    }

    fn region(&mut self, input: &mut Cursor<'_>, depth: usize) -> Result<RawRegion> {
        // The bodies of the module and of a function do not count towards the limit.
        ensure!(
            depth <= MOST_DEPTH + 2,
            LimitExceeded,
            "the module's regions nest more than {MOST_DEPTH} deep, which is the limit"
        );
        let blocks = input.count()?;
        if blocks == 0 {
            return Ok(RawRegion::default());
        }
        ensure!(blocks == 1, Unsupported, "a region has {blocks} blocks; StableHLO's have one");
        let values = input.index()?;
        let region = self.block(input, depth)?;
        if region.value_types().count() != values {
            return Err(input.damaged("a region does not have as many values as it says"));
        }
        Ok(region)
    }

    fn block(&mut self, input: &mut Cursor<'_>, depth: usize) -> Result<RawRegion> {
        let mut region = RawRegion::default();
        let (operations, has_parameters) = input.flagged()?;
        if has_parameters {
            region.parameter_types = input.list(|input| self.parameter(input))?;
            if self.format >= since::USE_LISTS && input.byte()? != 0 {
                skip_use_lists(input, region.parameter_types.len())?;
            }
        }
        for _ in 0..operations {
            region.operations.push(self.operation(input, depth)?);
        }
        Ok(region)
    }

    /// Reads a block's parameter, and returns its type.
    fn parameter(&self, input: &mut Cursor<'_>) -> Result<usize> {
        let (ty, has_location) = if self.format >= since::OPTIONAL_LOCATIONS {
            input.flagged()?
        } else {
            (input.index()?, true)
        };
        input.look_up(&self.tables.types, ty, "type")?;
        if has_location {
            index_into(input, &self.tables.attributes, "location")?;
        }
        Ok(ty)
    }

    fn operation(&mut self, input: &mut Cursor<'_>, depth: usize) -> Result<RawOperation> {
        self.count_operations(1)?;
        let tables = self.tables;
        let name = index_into(input, &tables.op_names, "op name")?;
        let parts = input.byte()?;
        let location = index_into(input, &tables.attributes, "location")?;
        let mut operation = RawOperation { name, location, ..RawOperation::default() };
        if parts & has::ATTRIBUTES != 0 {
            operation.dictionary = Some(index_into(input, &tables.attributes, "attribute")?);
        }
        if parts & has::PROPERTIES != 0 {
            operation.properties = Some(if tables.op_names[name].is_registered {
                index_into(input, &tables.properties, "entry of properties")?
            } else {
                index_into(input, &tables.attributes, "attribute")?
            });
        }
        if parts & has::RESULTS != 0 {
            operation.result_types =
                input.list(|input| index_into(input, &tables.types, "type"))?;
        }
        if parts & has::OPERANDS != 0 {
            operation.operands = input.list(Cursor::index)?;
        }
        ensure!(
            parts & has::SUCCESSORS == 0,
            Unsupported,
            "an operation jumps to another block; StableHLO's regions have one"
        );
        if parts & has::USE_LISTS != 0 && self.format >= since::USE_LISTS {
            skip_use_lists(input, operation.result_types.len())?;
        }
        if parts & has::REGIONS != 0 {
            self.regions(input, &mut operation, depth + 1)?;
        }
        Ok(operation)
    }

    fn regions(
        &mut self,
        input: &mut Cursor<'_>,
        operation: &mut RawOperation,
        depth: usize,
    ) -> Result<()> {
        let (count, is_isolated) = input.flagged()?;
        operation.is_isolated = is_isolated;
        if count > input.rest().len() {
            return Err(input.damaged("an operation has more regions than data"));
        }
        // An empty region takes only one byte, so regions are limited as operations are.
        self.count_operations(count)?;
        let mut nested;
        let mut input = input;
        if is_isolated && count > 0 && self.format >= since::NESTED_SECTIONS {
            let (number, contents) = input.section()?;
            if usize::from(number) != section::OPERATIONS {
                return Err(contents.damaged("a region is in the wrong kind of section"));
            }
            nested = contents;
            input = &mut nested;
        }
        for _ in 0..count {
            operation.regions.push(self.region(input, depth)?);
        }
        Ok(())
    }
}
