//! A SPIR-V module as a list of instructions, and the writing of a changed copy.
//!
//! `rspirv` supplies the names and the grammar. Its parser is not used, since that refuses some
//! valid modules (those with `OpExecutionModeId`, or a shuffle of specialization constants) and
//! panics on some that are cut short.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use ebbtide_runtime_core::{Error, Result, error};
use rspirv::grammar::{self, INSTRUCTION_TABLE, OperandKind, OperandQuantifier};
use rspirv::spirv::{Decoration, ExecutionModel, MAGIC_NUMBER, Op, StorageClass};

/// The number by which instructions refer to a result. No result has the id 0.
pub(super) type Id = u32;

const HEADER_WORDS: usize = 5;
/// The position in the header of the number that all ids are below.
const BOUND: usize = 3;
/// The largest bound that every Vulkan driver must accept.
const MAX_BOUND: u32 = 4_194_303;

/// The error for a module that is not valid SPIR-V.
pub(super) fn invalid(what: impl Display) -> Error {
    error!(Compile, "the SPIR-V cannot be read: {what}")
}

#[derive(Clone, Copy)]
pub(super) struct Instruction<'a> {
    pub(super) op: Op,
    /// The type of its result, or 0.
    pub(super) ty: Id,
    /// Its result, or 0.
    pub(super) id: Id,
    /// The words after those two. There is one at least for each operand that the grammar requires.
    pub(super) operands: &'a [u32],
    grammar: &'static grammar::Instruction<'static>,
}

impl<'a> Instruction<'a> {
    /// Reads the `words` that follow an instruction's first.
    fn read(grammar: &'static grammar::Instruction<'static>, mut words: &'a [u32]) -> Result<Self> {
        let required = grammar.operands.iter().filter(|it| it.quantifier == OperandQuantifier::One);
        if words.len() < required.count() {
            return Err(invalid(format_args!("an Op{} has too few operands", grammar.opname)));
        }
        let mut take = |kind| match grammar.operands.iter().any(|it| it.kind == kind) {
            true => (words.split_off_first().copied().filter(|&id| id != 0))
                .ok_or_else(|| invalid(format_args!("an Op{} has the id 0", grammar.opname))),
            false => Ok(0),
        };
        let ty = take(OperandKind::IdResultType)?;
        let id = take(OperandKind::IdResult)?;
        Ok(Self { op: grammar.opcode, ty, id, operands: words, grammar })
    }

    /// The operands that are ids, up to the first of another kind. Every use of a variable or of a
    /// function is among those.
    fn leading_ids(&self) -> &'a [Id] {
        let mut count = 0;
        for operand in self.grammar.operands {
            match operand.kind {
                OperandKind::IdResultType | OperandKind::IdResult => {}
                OperandKind::IdRef | OperandKind::PairIdRefIdRef
                    if operand.quantifier == OperandQuantifier::ZeroOrMore =>
                {
                    return self.operands;
                }
                OperandKind::IdRef | OperandKind::IdScope | OperandKind::IdMemorySemantics => {
                    count += 1;
                }
                // The arguments follow the number of the instruction, which is no id.
                OperandKind::LiteralExtInstInteger => return &self.operands[2..],
                _ => break,
            }
        }
        &self.operands[..count.min(self.operands.len())]
    }

    /// The storage class of a variable or of a pointer type.
    pub(super) fn storage_class(&self) -> Option<StorageClass> {
        let has_one = matches!(self.op, Op::Variable | Op::TypePointer);
        has_one.then(|| StorageClass::from_u32(self.operands[0]))?
    }
}

/// Splits `words` into the string at their start, and the words after it.
pub(super) fn split_string(words: &[u32]) -> (String, &[u32]) {
    let bytes = words.iter().flat_map(|word| word.to_le_bytes());
    let bytes: Vec<_> = bytes.take_while(|&byte| byte != 0).collect();
    let rest = words.get(bytes.len() / 4 + 1..).unwrap_or_default();
    (String::from_utf8_lossy(&bytes).into_owned(), rest)
}

/// An entry point of the compute stage.
pub(super) struct EntryPoint<'a> {
    pub(super) name: String,
    /// The words that spell the name.
    pub(super) name_words: &'a [u32],
    pub(super) function: Id,
    /// The variables that the entry point lists.
    pub(super) interface: &'a [Id],
}

/// A result, or one member of a struct.
type Target = (Id, Option<u32>);

pub(super) struct Module<'a> {
    header: &'a [u32],
    pub(super) instructions: Vec<Instruction<'a>>,
    /// The position in `instructions` of each result's.
    definitions: HashMap<Id, usize>,
    /// The decorations of each target, each with its first operand or 0.
    decorations: HashMap<Target, HashMap<Decoration, u32>>,
    names: HashMap<Id, &'a [u32]>,
}

impl<'a> Module<'a> {
    /// Checks that `words` are whole instructions and whole functions, and that no id is defined
    /// twice. That is far from all that makes a module valid.
    pub(super) fn parse(words: &'a [u32]) -> Result<Self> {
        let (header, mut rest) = (words.split_at_checked(HEADER_WORDS))
            .filter(|(header, _)| header[0] == MAGIC_NUMBER && header[BOUND] <= MAX_BOUND)
            .ok_or_else(|| invalid("it does not begin with a module's header"))?;
        let mut module = Self {
            header,
            instructions: Vec::new(),
            definitions: HashMap::new(),
            decorations: HashMap::new(),
            names: HashMap::new(),
        };
        // Looking an opcode up searches the whole table, so each is looked up once.
        let mut grammars = HashMap::new();
        while let Some(&first) = rest.first() {
            let opcode = first & 0xffff;
            let words = (rest.split_off(..first as usize >> 16))
                .and_then(|words| words.get(1..))
                .ok_or_else(|| invalid("an instruction is cut short"))?;
            let grammar =
                grammars.entry(opcode).or_insert_with(|| INSTRUCTION_TABLE.lookup_opcode(opcode));
            let grammar =
                grammar.ok_or_else(|| invalid(format_args!("the opcode {opcode} is unknown")))?;
            module.add(Instruction::read(grammar, words)?)?;
        }
        let count = |op| module.all(op).count();
        if count(Op::Function) == 0 || count(Op::Function) != count(Op::FunctionEnd) {
            return Err(invalid("it ends before its functions do"));
        }
        for call in module.all(Op::FunctionCall) {
            module.definition(call.operands[0])?;
        }
        Ok(module)
    }

    fn add(&mut self, instruction: Instruction<'a>) -> Result<()> {
        let Instruction { op, id, operands, .. } = instruction;
        let position = self.instructions.len();
        if id != 0 && (id >= self.header[BOUND] || self.definitions.insert(id, position).is_some())
        {
            return Err(invalid(format_args!("the id {id} is out of range, or defined twice")));
        }
        self.instructions.push(instruction);
        match op {
            Op::Name => _ = self.names.insert(operands[0], &operands[1..]),
            Op::Decorate => self.decorate((operands[0], None), &operands[1..]),
            Op::MemberDecorate => self.decorate((operands[0], Some(operands[1])), &operands[2..]),
            Op::GroupDecorate | Op::GroupMemberDecorate => {
                let group = self.decorations.get(&(operands[0], None)).cloned().unwrap_or_default();
                for target in operands[1..].chunks(if op == Op::GroupDecorate { 1 } else { 2 }) {
                    let target = (target[0], target.get(1).copied());
                    self.decorations.entry(target).or_default().extend(&group);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn decorate(&mut self, target: Target, words: &[u32]) {
        if let Some(decoration) = Decoration::from_u32(words[0]) {
            let value = words.get(1).copied().unwrap_or(0);
            self.decorations.entry(target).or_default().insert(decoration, value);
        }
    }

    /// The major and the minor version of SPIR-V.
    pub(super) fn version(&self) -> (u8, u8) {
        let [_, minor, major, _] = self.header[1].to_le_bytes();
        (major, minor)
    }

    /// The instructions with the opcode `op`, in order.
    pub(super) fn all(&self, op: Op) -> impl Iterator<Item = &Instruction<'a>> {
        self.instructions.iter().filter(move |it| it.op == op)
    }

    /// The instruction whose result is `id`.
    pub(super) fn definition(&self, id: Id) -> Result<&Instruction<'a>> {
        let found = self.definitions.get(&id).map(|&position| &self.instructions[position]);
        found.ok_or_else(|| invalid(format_args!("the id {id} is used but not defined")))
    }

    /// The storage class and the type that the pointer type `ty` points to.
    pub(super) fn pointee(&self, ty: Id) -> Result<(StorageClass, &Instruction<'a>)> {
        let pointer = self.definition(ty)?;
        match pointer.storage_class() {
            Some(class) if pointer.op == Op::TypePointer => {
                Ok((class, self.definition(pointer.operands[1])?))
            }
            _ => Err(invalid(format_args!("the id {ty} is no pointer type"))),
        }
    }

    /// Like [`pointee`](Self::pointee), for the type of the value `pointer`.
    pub(super) fn target_of(&self, pointer: Id) -> Result<(StorageClass, &Instruction<'a>)> {
        self.pointee(self.definition(pointer)?.ty)
    }

    /// The first operand of a decoration of `id`, or 0 if it takes none. `None` if `id` lacks it.
    pub(super) fn decoration(&self, id: Id, decoration: Decoration) -> Option<u32> {
        self.decorations.get(&(id, None))?.get(&decoration).copied()
    }

    /// Like [`decoration`](Self::decoration), for a member of the struct `id`.
    pub(super) fn member_decoration(
        &self,
        id: Id,
        member: usize,
        decoration: Decoration,
    ) -> Option<u32> {
        self.decorations.get(&(id, Some(member as u32)))?.get(&decoration).copied()
    }

    /// The name that the source gave to `id`, if the compiler has kept it.
    pub(super) fn name(&self, id: Id) -> Option<String> {
        Some(split_string(self.names.get(&id)?).0).filter(|name| !name.is_empty())
    }

    pub(super) fn entry_points(&self) -> impl Iterator<Item = EntryPoint<'a>> {
        let compute = ExecutionModel::GLCompute as u32;
        self.all(Op::EntryPoint).filter(move |it| it.operands[0] == compute).map(|it| {
            let rest = &it.operands[2..];
            let (name, interface) = split_string(rest);
            let name_words = &rest[..rest.len() - interface.len()];
            EntryPoint { name, name_words, function: it.operands[1], interface }
        })
    }

    /// The ids that `function` refers to, itself or through the functions that it calls.
    pub(super) fn used_by(&self, function: Id) -> Result<HashSet<Id>> {
        self.definition(function)?;
        let is_function = |id: Id| self.definition(id).is_ok_and(|it| it.op == Op::Function);
        let mut used = HashSet::new();
        let mut unread = vec![function];
        while let Some(function) = unread.pop() {
            let body = self.instructions[self.definitions[&function] + 1..].iter();
            let body = body.take_while(|it| !matches!(it.op, Op::FunctionEnd | Op::Function));
            for &id in body.flat_map(Instruction::leading_ids) {
                if used.insert(id) && is_function(id) {
                    unread.push(id);
                }
            }
        }
        Ok(used)
    }

    /// Starts a new module with this one's header.
    pub(super) fn writer(&self) -> Writer {
        Writer { words: self.header.to_vec() }
    }
}

/// Appends an instruction to `words`. Its `operands` include its type and its result.
pub(super) fn encode(words: &mut Vec<u32>, op: Op, operands: &[u32]) {
    words.push((operands.len() as u32 + 1) << 16 | op as u32);
    words.extend(operands);
}

/// A module that is being written.
pub(super) struct Writer {
    pub(super) words: Vec<u32>,
}

impl Writer {
    /// Returns an id that is not in use yet.
    pub(super) fn new_id(&mut self) -> Id {
        self.words[BOUND] += 1;
        self.words[BOUND] - 1
    }

    /// Appends an instruction. Its `operands` include its type and its result.
    pub(super) fn push(&mut self, op: Op, operands: &[u32]) {
        encode(&mut self.words, op, operands);
    }

    /// Appends `instruction` as it is.
    pub(super) fn copy(&mut self, instruction: &Instruction<'_>) {
        self.copy_with(instruction, instruction.operands);
    }

    /// Appends `instruction` with other operands.
    pub(super) fn copy_with(&mut self, instruction: &Instruction<'_>, operands: &[u32]) {
        let result = [instruction.ty, instruction.id].into_iter().filter(|&id| id != 0);
        self.push(instruction.op, &result.chain(operands.iter().copied()).collect::<Vec<_>>());
    }
}
