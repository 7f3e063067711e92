//! An operation's properties by name, each in the form that its op needs.

use std::sync::Arc;

use super::entries::{Entries, Kind};
use super::layouts::Layout;
use super::types::AnyType;
use crate::bytecode::{Cursor, RawOperation};
use crate::error::{ensure, error};
use crate::{Attribute, Attributes, Error, Literal, Result};

/// The kinds of attribute that only ops use, by their numbers in VHLO.
pub(super) mod code {
    pub(crate) const DIRECTION: u64 = 3;
    pub(crate) const COMPARE_TYPE: u64 = 4;
    pub(crate) const API_VERSION: u64 = 5;
    pub(crate) const FFT_KIND: u64 = 7;
    pub(crate) const ALIAS: u64 = 10;
    pub(crate) const PRECISION: u64 = 11;
    pub(crate) const RNG_ALGORITHM: u64 = 12;
    pub(crate) const DISTRIBUTION: u64 = 13;
    pub(crate) const TRANSPOSE: u64 = 16;
    pub(crate) const ACCURACY_MODE: u64 = 19;
    pub(crate) const ACCURACY: u64 = 20;
    pub(crate) const MESH_AXES: u64 = 23;
    /// The last number that is known.
    pub(crate) const LAST: u64 = 25;
}

/// A property, or an element of one that is a list.
#[derive(Clone, Copy)]
pub(super) struct Field {
    name: &'static str,
    /// Its index in the table of attributes.
    index: usize,
}

/// The properties of one operation.
pub(super) struct Fields<'e, 'a> {
    pub(super) entries: &'e mut Entries<'a>,
    fields: Vec<Field>,
    /// The operation's other attributes.
    pub(super) others: Attributes,
}

/// Names the indices in an operation's entry of the table of properties.
fn stored_fields(mut data: Cursor<'_>, layout: Layout<'_>) -> Result<Vec<Field>> {
    // No op has as many properties as this, so a longer entry need not be read to its end.
    const TOO_MANY: usize = 32;
    let mut numbers = Vec::new();
    while !data.rest().is_empty() && numbers.len() < TOO_MANY {
        numbers.push(data.index()?);
    }
    let fits = |form: &&&str| form.split_whitespace().count() == numbers.len();
    let Some(form) = layout.forms.iter().find(fits) else {
        return Err(error!(Unsupported, "its properties are in an unknown form"));
    };
    let field = |(name, number): (&'static str, usize)| match name.strip_suffix('?') {
        // The lowest bit says whether it is present.
        Some(name) => (number & 1 == 1).then_some(Field { name, index: number >> 1 }),
        None => Some(Field { name, index: number }),
    };
    Ok(form.split_whitespace().zip(numbers).filter_map(field).collect())
}

impl<'e, 'a> Fields<'e, 'a> {
    pub(super) fn new(
        entries: &'e mut Entries<'a>,
        operation: &RawOperation,
        layout: Layout<'_>,
    ) -> Result<Self> {
        let tables = entries.tables;
        let mut this = Self { entries, fields: Vec::new(), others: Attributes::default() };
        match operation.properties {
            _ if layout.forms.is_empty() => {}
            Some(index) if tables.op_names[operation.name].is_registered => {
                this.fields = stored_fields(tables.properties[index], layout)?;
            }
            Some(dictionary) => _ = this.split_dictionary(dictionary, layout)?,
            None => {}
        }
        if let Some(dictionary) = operation.dictionary {
            this.others = this.split_dictionary(dictionary, layout)?;
        }
        Ok(this)
    }

    /// Takes the properties from a dictionary, where older files have them, and returns the rest.
    fn split_dictionary(&mut self, index: usize, layout: Layout<'_>) -> Result<Attributes> {
        let (kind, mut data) = self.entries.open(index)?;
        if kind != Kind::Builtin(1) {
            return Err(data.damaged("an operation's attributes are not a dictionary"));
        }
        let names = layout.forms.iter().flat_map(|form| form.split_whitespace());
        let names = names.map(|name| name.trim_end_matches('?'));
        let mut others = Vec::new();
        for _ in 0..data.count()? {
            let key = self.entries.key(&mut data)?;
            self.entries.pay_for_name(&key)?;
            let index = data.index()?;
            match names.clone().find(|name| *name == &*key) {
                Some(name) => self.fields.push(Field { name, index }),
                None => others.push((key, self.entries.attribute(index)?)),
            }
        }
        Ok(Attributes(others.into()))
    }

    pub(super) fn optional(&self, name: &str) -> Option<Field> {
        self.fields.iter().find(|field| field.name == name).copied()
    }

    pub(super) fn get(&self, name: &str) -> Result<Field> {
        self.optional(name).ok_or_else(|| error!(Invalid, "it has no {name}"))
    }

    /// The error for a field of the wrong form. A form that is not known may be valid.
    pub(super) fn mismatch(&self, field: Field, expected: &str) -> Error {
        let name = field.name;
        match self.entries.open(field.index) {
            Ok((Kind::Vhlo(1..=code::LAST), _)) => error!(Invalid, "its {name} is not {expected}"),
            Ok(_) => error!(Unsupported, "its {name} is of an unknown kind"),
            Err(error) => error,
        }
    }

    pub(super) fn attribute(&mut self, field: Field) -> Result<Attribute> {
        self.entries.attribute(field.index)
    }

    /// The data of a field that is one of VHLO's own kinds, if it is of this one.
    pub(super) fn data(&self, field: Field, code: u64) -> Result<Option<Cursor<'a>>> {
        let (kind, data) = self.entries.open(field.index)?;
        Ok((kind == Kind::Vhlo(code)).then_some(data))
    }

    /// Reads the index of an attribute that is part of a field.
    pub(super) fn part(field: Field, data: &mut Cursor<'_>) -> Result<Field> {
        Ok(Field { index: data.index()?, ..field })
    }

    /// The number of a field that is one of VHLO's enums.
    pub(super) fn choice_number(&self, field: Field, code: u64) -> Result<u64> {
        self.data(field, code)?.ok_or_else(|| self.mismatch(field, "the right enum"))?.number()
    }

    /// The choice that a field's number stands for. `choices` are numbered from `first`.
    pub(super) fn choice<T: Copy>(
        &self,
        field: Field,
        code: u64,
        first: u64,
        choices: &[T],
    ) -> Result<T> {
        let number = self.choice_number(field, code)?;
        let found = (first..).zip(choices).find(|(own, _)| *own == number);
        let unknown = || error!(Unsupported, "its {} has the unknown value {number}", field.name);
        found.map(|(_, choice)| *choice).ok_or_else(unknown)
    }

    /// The elements of a field that is a list of attributes. An absent one has none.
    pub(super) fn elements(&mut self, name: &str) -> Result<Vec<Field>> {
        let Some(field) = self.optional(name) else { return Ok(Vec::new()) };
        let (Kind::Vhlo(1) | Kind::Builtin(0), mut data) = self.entries.open(field.index)? else {
            return Err(self.mismatch(field, "a list"));
        };
        let elements = data.list(|data| Self::part(field, data))?;
        self.entries.budget.spend(elements.len())?;
        Ok(elements)
    }

    /// The type that a field holds, if it holds one.
    pub(super) fn held_type(&mut self, field: Field) -> Result<Option<AnyType>> {
        let (Kind::Vhlo(17) | Kind::Builtin(6), mut data) = self.entries.open(field.index)? else {
            return Ok(None);
        };
        let (ty, extent) = self.entries.any_type(data.index()?, 0)?;
        self.entries.budget.spend(extent.parts)?;
        Ok(Some(ty))
    }

    /// Whether the operation has this field, and not just VHLO's mark for its absence.
    pub(super) fn is_given(&mut self, name: &str) -> Result<bool> {
        let Some(field) = self.optional(name) else { return Ok(false) };
        Ok(!matches!(self.held_type(field)?, Some(AnyType::None)))
    }

    pub(super) fn text(&mut self, field: Field) -> Result<Arc<str>> {
        let text = self.entries.name(field.index)?.ok_or_else(|| self.mismatch(field, "a name"))?;
        self.entries.pay_for_name(&text)?;
        Ok(text)
    }

    pub(super) fn dictionary(&mut self, field: Field) -> Result<Attributes> {
        match self.attribute(field)? {
            Attribute::Dictionary(attributes) => Ok(attributes),
            _ => Err(self.mismatch(field, "a dictionary")),
        }
    }

    pub(super) fn flag(&mut self, name: &str) -> Result<bool> {
        let field = self.get(name)?;
        match self.attribute(field)? {
            Attribute::Bool(flag) => Ok(flag),
            _ => Err(self.mismatch(field, "a boolean")),
        }
    }

    pub(super) fn float(&mut self, name: &str) -> Result<f64> {
        let field = self.get(name)?;
        match self.attribute(field)? {
            Attribute::Float(number) => Ok(number),
            _ => Err(self.mismatch(field, "a float")),
        }
    }

    pub(super) fn integer(&mut self, name: &str) -> Result<i64> {
        let field = self.get(name)?;
        match self.attribute(field)? {
            Attribute::Integer(number) => Ok(number),
            _ => Err(self.mismatch(field, "an integer")),
        }
    }

    /// An integer that may not be negative.
    pub(super) fn size(&mut self, name: &str) -> Result<usize> {
        to_size(self.integer(name)?, name)
    }

    pub(super) fn literal(&mut self, field: Field) -> Result<Literal> {
        match self.attribute(field)? {
            Attribute::Tensor(literal) => Ok(literal),
            _ => Err(self.mismatch(field, "a tensor")),
        }
    }

    /// The dimensions and the elements of a tensor of integers or booleans.
    pub(super) fn tensor(&mut self, field: Field, rank: usize) -> Result<(Arc<[usize]>, Vec<i64>)> {
        let literal = self.literal(field)?;
        let ty = literal.ty();
        ensure!(ty.rank() == rank, Invalid, "its {} is a {ty}, not of rank {rank}", field.name);
        self.entries.budget.spend(ty.count())?;
        let element = |index| literal.integer(index).map(|it| it as i64);
        let elements = (0..ty.count()).map(element).collect::<Option<_>>();
        Ok((ty.dims.clone(), elements.ok_or_else(|| self.mismatch(field, "made of integers"))?))
    }

    pub(super) fn integers(&mut self, name: &str) -> Result<Vec<i64>> {
        Ok(self.tensor(self.get(name)?, 1)?.1)
    }

    /// A list of integers that may not be negative.
    pub(super) fn sizes_of(&mut self, field: Field) -> Result<Vec<usize>> {
        self.tensor(field, 1)?.1.into_iter().map(|number| to_size(number, field.name)).collect()
    }

    pub(super) fn sizes(&mut self, name: &str) -> Result<Vec<usize>> {
        self.sizes_of(self.get(name)?)
    }

    /// The same, for a field that some versions of the op lack. It is then empty.
    pub(super) fn sizes_or_empty(&mut self, name: &str) -> Result<Vec<usize>> {
        self.optional(name).map_or(Ok(Vec::new()), |field| self.sizes_of(field))
    }

    /// The rows of a tensor that has two columns.
    pub(super) fn pairs(&mut self, name: &str) -> Result<Vec<[i64; 2]>> {
        let (dims, elements) = self.tensor(self.get(name)?, 2)?;
        ensure!(dims[1] == 2, Invalid, "its {name} has {} columns, not 2", dims[1]);
        Ok(elements.as_chunks().0.to_vec())
    }
}

pub(super) fn to_size(number: i64, name: &str) -> Result<usize> {
    usize::try_from(number).map_err(|_| error!(Invalid, "its {name} has the value {number}"))
}
