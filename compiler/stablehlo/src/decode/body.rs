//! Decodes a function's body: its regions, and the numbering of its values.

use std::mem;

use super::entries::Entries;
use super::fields::Fields;
use super::layouts::Layout;
use super::ops::OpDecoder;
use super::{Symbols, full_name, layout_of};
use crate::bytecode::{RawOperation, RawRegion};
use crate::error::{ensure, error};
use crate::{
    ErrorKind, Location, NEWEST_VERSION, Op, Operation, Region, Result, Type, Value, Version,
};

/// The decoder of one function's body.
pub(super) struct Body<'e, 'a> {
    entries: &'e mut Entries<'a>,
    symbols: &'e Symbols,
    function_name: &'e str,
    /// Whether the file is so new that ops may have forms that are not known.
    is_newer: bool,
    types: Vec<Type>,
    /// What each use of each value takes from the budget, for the size of its type.
    costs: Vec<usize>,
    /// The values that the file's numbers now stand for.
    scope: Vec<Value>,
}

/// Checks that a region of a known op ends with a return.
pub(super) fn check_end(raw: &RawRegion, entries: &Entries<'_>) -> Result<()> {
    match raw.operations.last().map(|last| (last, layout_of(entries.tables, last))) {
        Some((_, Some(Layout { op: "return", .. }))) => Ok(()),
        Some((last, None)) => {
            Err(error!(Unsupported, "a region ends with {}", full_name(entries.tables, last)))
        }
        _ => Err(error!(Invalid, "a region does not end with a return")),
    }
}

impl<'e, 'a> Body<'e, 'a> {
    pub(super) fn new(
        entries: &'e mut Entries<'a>,
        symbols: &'e Symbols,
        function_name: &'e str,
        version: Option<Version>,
    ) -> Self {
        Self {
            entries,
            symbols,
            function_name,
            is_newer: version > Some(NEWEST_VERSION),
            types: Vec::new(),
            costs: Vec::new(),
            scope: Vec::new(),
        }
    }

    /// Returns the body of a function, and the types of its values.
    pub(super) fn decode(mut self, function: &RawOperation) -> Result<(Region, Vec<Type>)> {
        let name = self.function_name;
        let [raw] = &function.regions[..] else {
            return Err(error!(Invalid, "the function @{name:.80} does not have one body"));
        };
        check_end(raw, self.entries).map_err(|error| error.about(format_args!("@{name:.80}")))?;
        Ok((self.region(raw)?, self.types))
    }

    /// Adds the values that a region defines to the scope, and returns the first one's number.
    /// That an operand is defined before its use is left to the verifier.
    fn define_values(&mut self, raw: &RawRegion) -> Result<usize> {
        let first = self.types.len();
        for index in raw.value_types() {
            let (ty, extent) = self.entries.any_type(index, 0)?;
            let cost = extent.parts.saturating_add(1);
            self.entries.budget.spend(cost)?;
            self.scope.push(Value(self.types.len()));
            self.types.push(ty.of_value());
            self.costs.push(cost);
        }
        Ok(first)
    }

    fn operands(&mut self, raw: &RawOperation) -> Result<Vec<Value>> {
        let mut operands = Vec::with_capacity(raw.operands.len());
        for &number in &raw.operands {
            let Some(&value) = self.scope.get(number) else {
                return Err(error!(
                    Malformed,
                    "the bytecode is damaged: there is no value {number}"
                ));
            };
            self.entries.budget.spend(self.costs[value.0])?;
            operands.push(value);
        }
        Ok(operands)
    }

    fn region(&mut self, raw: &RawRegion) -> Result<Region> {
        let outer_values = self.scope.len();
        let mut values = (self.define_values(raw)?..).map(Value);
        let parameters = values.by_ref().take(raw.parameter_types.len()).collect();
        let mut region = Region { parameters, ..Region::default() };
        for (index, operation) in raw.operations.iter().enumerate() {
            let location = self.entries.location(operation.location)?;
            let results = values.by_ref().take(operation.result_types.len()).collect();
            let is_last = index + 1 == raw.operations.len();
            self.add(&mut region, operation, results, is_last, &location)
                .map_err(|error| error.at(&location))?;
        }
        self.scope.truncate(outer_values);
        Ok(region)
    }

    fn regions(&mut self, raw: &RawOperation) -> Result<Vec<Region>> {
        let outer_scope = raw.is_isolated.then(|| mem::take(&mut self.scope));
        let mut regions = Vec::with_capacity(raw.regions.len());
        for region in &raw.regions {
            regions.push(self.region(region)?);
        }
        if let Some(scope) = outer_scope {
            self.scope = scope;
        }
        Ok(regions)
    }

    /// Adds an operation to a region.
    fn add(
        &mut self,
        region: &mut Region,
        raw: &RawOperation,
        results: Vec<Value>,
        is_last: bool,
        location: &Location,
    ) -> Result<()> {
        let operands = self.operands(raw)?;
        let is_plain = results.is_empty() && raw.regions.is_empty();
        match layout_of(self.entries.tables, raw) {
            Some(Layout { op: "return", .. }) => {
                ensure!(is_last && is_plain, Invalid, "a return is not the end of its region");
                region.returned = operands;
            }
            Some(Layout { op: "hint", .. }) if is_plain => {}
            _ => {
                let regions = self.regions(raw)?;
                self.push_operation(region, raw, operands, results, regions, location)?;
            }
        }
        Ok(())
    }

    /// This has a large stack frame, so it is kept out of the functions that recurse.
    #[inline(never)]
    fn push_operation(
        &mut self,
        region: &mut Region,
        raw: &RawOperation,
        operands: Vec<Value>,
        results: Vec<Value>,
        mut regions: Vec<Region>,
        location: &Location,
    ) -> Result<()> {
        let tables = self.entries.tables;
        let mut callees = Vec::new();
        let decoded = layout_of(tables, raw).map(|layout| {
            raw.regions.iter().try_for_each(|region| check_end(region, self.entries))?;
            let mut decoder = OpDecoder {
                fields: Fields::new(self.entries, raw, layout)?,
                symbols: self.symbols,
                types: &self.types,
                operands: &operands,
                results: &results,
                regions: &mut regions,
                callees: &mut callees,
            };
            Ok((decoder.decode(layout.op)?, decoder.fields.others))
        });
        let unknown = |name: String, regions, callees| {
            let op =
                Op::Unknown { name: name.into(), operands: operands.clone(), regions, callees };
            (op, Default::default())
        };
        let (op, attributes) = match decoded {
            Some(Ok(decoded)) => decoded,
            None => unknown(full_name(tables, raw), regions, callees),
            Some(Err(error)) if self.may_be_valid(&error, &operands, &results) => {
                unknown(format!("{} ({error})", full_name(tables, raw)), regions, callees)
            }
            Some(Err(error)) => {
                let name = full_name(tables, raw);
                return Err(error.about(format_args!("{name} in @{:.80}", self.function_name)));
            }
        };
        region.operations.push(Operation { op, results, attributes, location: location.clone() });
        Ok(())
    }

    /// Whether an operation that could not be decoded may still be valid StableHLO.
    fn may_be_valid(&self, error: &crate::Error, operands: &[Value], results: &[Value]) -> bool {
        let is_unknown = |value: &Value| matches!(self.types[value.0], Type::Unknown(_));
        match error.kind() {
            ErrorKind::Unsupported => true,
            ErrorKind::Invalid => self.is_newer || operands.iter().chain(results).any(is_unknown),
            ErrorKind::Malformed | ErrorKind::LimitExceeded => false,
        }
    }
}
