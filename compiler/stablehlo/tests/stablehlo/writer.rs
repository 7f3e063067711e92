//! Writes bytecode that no tool would: files that nest deeply, or that stand for huge modules.

/// The ops that a file may have, by index.
const OPS: [&str; 5] = ["func_v1", "return_v1", "call_v1", "reverse_v1", "unknown_v1"];
const FUNC: u64 = 0;
const RETURN: u64 = 1;
const CALL: u64 = 2;
const REVERSE: u64 = 3;
const UNKNOWN: u64 = 4;

/// The numbers of the dialects.
const BUILTIN: u64 = 0;
const VHLO: u64 = 1;

/// The attributes that every file starts with.
const NO_LOCATION: u64 = 0;
pub(crate) const EMPTY_LIST: u64 = 1;
/// The types that every file starts with.
pub(crate) const I64: u64 = 0;
pub(crate) const TOKEN: u64 = 1;

fn number(value: u64) -> Vec<u8> {
    match (0..8usize).find(|more| value >> (7 * (more + 1)) == 0) {
        Some(more) => ((value << 1 | 1) << more).to_le_bytes()[..=more].to_vec(),
        None => [&[0][..], &value.to_le_bytes()].concat(),
    }
}

fn numbers(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|&value| number(value)).collect()
}

fn list(values: &[u64]) -> Vec<u8> {
    [number(values.len() as u64), numbers(values)].concat()
}

fn blob(bytes: &[u8]) -> Vec<u8> {
    [&number(bytes.len() as u64)[..], bytes].concat()
}

/// An operation, and how many results it has.
#[derive(Clone)]
pub(crate) struct Operation(Vec<u8>, u64);

/// Starts an operation. `parts` has a bit for each optional part that will follow.
fn header(op: u64, parts: u8) -> Vec<u8> {
    [number(op), vec![parts], number(NO_LOCATION)].concat()
}

/// A list of one region with these parameters and operations, and a return of nothing.
fn one_region(parameter_types: &[u64], operations: &[Operation]) -> Vec<u8> {
    let values = parameter_types.len() as u64 + operations.iter().map(|it| it.1).sum::<u64>();
    let block = (operations.len() as u64 + 1) << 1 | 1;
    let mut bytes = numbers(&[1 << 1, 1, values, block]);
    bytes.extend(list(&parameter_types.iter().map(|ty| ty << 1).collect::<Vec<_>>()));
    bytes.push(0);
    operations.iter().for_each(|it| bytes.extend(&it.0));
    bytes.extend(header(RETURN, 0));
    bytes
}

/// An op that is not known, around one region.
pub(crate) fn nest(operations: &[Operation]) -> Operation {
    Operation([header(UNKNOWN, 0x10), one_region(&[], operations)].concat(), 0)
}

/// An op that is not known, and has nothing.
pub(crate) fn nothing() -> Operation {
    Operation(header(UNKNOWN, 0), 0)
}

/// A file that is being written. Its methods return the index of the entry that they add.
pub(crate) struct File {
    strings: Vec<String>,
    attributes: Vec<(u64, Vec<u8>)>,
    types: Vec<(u64, Vec<u8>)>,
    properties: Vec<Vec<u8>>,
    functions: Vec<Vec<u8>>,
}

fn push<T>(table: &mut Vec<T>, entry: T) -> u64 {
    table.push(entry);
    table.len() as u64 - 1
}

impl File {
    pub(crate) fn new() -> Self {
        Self {
            strings: ["builtin", "vhlo"].iter().chain(&OPS).map(|it| it.to_string()).collect(),
            attributes: vec![(BUILTIN, number(15)), (VHLO, numbers(&[1, 0]))],
            types: vec![(VHLO, number(14)), (VHLO, number(22))],
            properties: Vec::new(),
            functions: Vec::new(),
        }
    }

    fn attribute(&mut self, kind: u64, data: Vec<u8>) -> u64 {
        push(&mut self.attributes, (VHLO, [number(kind), data].concat()))
    }

    fn ty(&mut self, kind: u64, data: Vec<u8>) -> u64 {
        push(&mut self.types, (VHLO, [number(kind), data].concat()))
    }

    pub(crate) fn next_attribute(&self) -> u64 {
        self.attributes.len() as u64
    }

    pub(crate) fn next_type(&self) -> u64 {
        self.types.len() as u64
    }

    fn text(&mut self, text: &str) -> u64 {
        let string = push(&mut self.strings, text.to_owned());
        self.attribute(14, number(string))
    }

    pub(crate) fn array(&mut self, elements: &[u64]) -> u64 {
        self.attribute(1, list(elements))
    }

    pub(crate) fn tuple(&mut self, elements: &[u64]) -> u64 {
        self.ty(23, list(elements))
    }

    pub(crate) fn tensor(&mut self, dims: &[u64], element: u64) -> u64 {
        let signed: Vec<_> = dims.iter().map(|dim| dim << 1).collect();
        self.ty(20, [list(&signed), number(element)].concat())
    }

    /// Makes the location of every operation a call site that is its own callee and caller.
    pub(crate) fn make_locations_circular(&mut self) {
        self.attributes[NO_LOCATION as usize].1 = numbers(&[10, NO_LOCATION, NO_LOCATION]);
    }

    pub(crate) fn call(&mut self, callee: &str) -> Operation {
        let callee = self.text(callee);
        let properties = push(&mut self.properties, number(callee));
        Operation([header(CALL, 0x40), number(properties)].concat(), 0)
    }

    /// Reverses the first value along a list of axes, which is stored as one zero for all.
    pub(crate) fn reverse(&mut self, axes: u64, result_type: u64) -> Operation {
        let ty = self.tensor(&[axes], I64);
        let axes = self.attribute(15, [number(ty), blob(&[0; 8])].concat());
        let properties = push(&mut self.properties, number(axes));
        let parts = [header(REVERSE, 0x46), number(properties), list(&[result_type]), list(&[0])];
        Operation(parts.concat(), 1)
    }

    /// Adds a function with no parameters, or with one that has a type and maybe an attribute.
    pub(crate) fn function(
        &mut self,
        name: &str,
        parameter: Option<(u64, Option<u64>)>,
        body: &[Operation],
    ) {
        let types: Vec<_> = parameter.iter().map(|(ty, _)| *ty).collect();
        let mut attributes = EMPTY_LIST;
        if let Some((_, Some(attribute))) = parameter {
            let key = self.text("note");
            let dictionary = self.attribute(6, numbers(&[1, key, attribute]));
            attributes = self.array(&[dictionary]);
        }
        let signature = self.ty(8, [list(&types), list(&[])].concat());
        let signature = self.attribute(17, number(signature));
        let name = self.text(name);
        let properties = numbers(&[attributes, signature, EMPTY_LIST, name, name]);
        let properties = push(&mut self.properties, properties);
        let parts = [header(FUNC, 0x50), number(properties), one_region(&types, body)];
        self.functions.push(parts.concat());
    }

    pub(crate) fn finish(self) -> Vec<u8> {
        let sizes: Vec<_> = self.strings.iter().rev().map(|it| it.len() as u64 + 1).collect();
        let strings = [list(&sizes), (self.strings.join("\0") + "\0").into_bytes()].concat();

        // The ops' names follow those of the two dialects, and are marked as registered.
        let op_names: Vec<_> = (2u64..).take(OPS.len()).map(|string| string << 1 | 1).collect();
        let names = [list(&[0, 1 << 1]), numbers(&[OPS.len() as u64, VHLO]), list(&op_names)];

        let mut entry_sizes = numbers(&[self.next_attribute(), self.next_type()]);
        let mut entries = Vec::new();
        for (dialect, data) in self.attributes.iter().chain(&self.types) {
            entry_sizes.extend(numbers(&[*dialect, 1, (data.len() as u64) << 1 | 1]));
            entries.extend(data);
        }
        let operations = [number((self.functions.len() as u64) << 1), self.functions.concat()];
        let mut properties = number(self.properties.len() as u64);
        properties.extend(self.properties.iter().flat_map(|it| blob(it)));

        let mut file = b"ML\xefR\x0dStableHLO_v1.24.0\0".to_vec();
        let sections = [
            (0, strings),
            (1, names.concat()),
            (2, entries),
            (3, entry_sizes),
            (4, operations.concat()),
            (8, properties),
        ];
        for (section, data) in sections {
            file.push(section);
            file.extend(blob(&data));
        }
        file
    }
}
