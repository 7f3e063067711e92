//! Prints C and CUDA C++, which differ only in a table of spellings.
//!
//! Every integer is unsigned, so nothing can overflow in a way that C leaves undefined. The C is
//! plain enough for the CPU backend to merge it with other kernels.

use std::fmt::Write as _;

use ebbtide_runtime_core::DType;

use crate::ir::{Binary, Expr, Id, Instruction, Memory, Place, Space, Subgroup, Type, Unary};
use crate::kernel::Kernel;

/// How one language spells what the two spell differently. `THREADS` and `GROUPS` stand for the
/// kernel's numbers.
pub(crate) struct Dialect {
    pub(crate) flags: &'static [&'static str],
    /// It defines `b1` and the functions that have no standard name.
    prelude: &'static str,
    /// Whether a choice calls a function of the prelude. GCC turns `?:` into branches, and if there
    /// are many it no longer vectorises the loop.
    selects_by_mask: bool,
    before_name: &'static str,
    first_params: &'static [&'static str],
    /// Opens a block in which `group` is the workgroup's index.
    for_each_group: &'static str,
    thread_index: &'static str,
    barrier: &'static str,
    /// What comes before the name of a function of `math.h`.
    maths_prefix: &'static str,
    table: &'static str,
    /// Declares a shared array, given the type of its elements, its name and its length.
    shared: fn(&str, &str, u64) -> String,
}

/// Asks the CPU backend to define the function `ebbtide_multiply`.
pub(crate) const MULTIPLY_FLAG: &str = "-Debbtide_multiply=ebbtide_multiply";

/// Zeroing a longer array than this for each call of a kernel would take too long.
const MAX_ZEROED: u64 = 256;

/// C leaves reading an array that was never written undefined. A store through a pointer that the
/// compiler cannot follow keeps it from assuming that of a long one.
fn shared_in_c(ty: &str, name: &str, len: u64) -> String {
    if len <= MAX_ZEROED {
        return format!("{ty} {name}[{len}] = {{0}};");
    }
    let aligned = "__attribute__((aligned(64)))";
    format!("{ty} {name}[{len}] {aligned}; {{ {ty} *volatile it = {name}; *it = 0; }}")
}

const TYPES: &str = "\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;
";

pub(crate) const C: Dialect = Dialect {
    // The first keeps the results exact, and the others let a loop be vectorised.
    flags: &["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"],
    prelude: "\
typedef _Bool b1;
static inline f32 as_f32(u32 x) { union { u32 a; f32 b; } it = {x}; return it.b; }
static inline u32 as_u32(f32 x) { union { f32 a; u32 b; } it = {x}; return it.b; }
static inline f64 as_f64(u64 x) { union { u64 a; f64 b; } it = {x}; return it.b; }
static inline u64 as_u64(f64 x) { union { f64 a; u64 b; } it = {x}; return it.b; }
static inline u32 count_ones(u32 x) { return __builtin_popcount(x); }
static inline u32 leading_zeros(u32 x) { return __builtin_clz(x | 1) + (x == 0); }
static inline b1 select_b1(b1 c, b1 a, b1 b) { return (c & a) | (!c & b); }
static inline u32 select_u32(b1 c, u32 a, u32 b) { u32 m = -(u32)c; return (a & m) | (b & ~m); }
static inline u64 select_u64(b1 c, u64 a, u64 b) { u64 m = -(u64)c; return (a & m) | (b & ~m); }
static inline f32 select_f32(b1 c, f32 a, f32 b) {
  return as_f32(select_u32(c, as_u32(a), as_u32(b)));
}
static inline f64 select_f64(b1 c, f64 a, f64 b) {
  return as_f64(select_u64(c, as_u64(a), as_u64(b)));
}
",
    selects_by_mask: true,
    before_name: "void",
    first_params: &["__SIZE_TYPE__ begin", "__SIZE_TYPE__ end"],
    for_each_group: "if (end > GROUPS) end = GROUPS;\n\
                     for (u64 group = begin; group < end; group++) {",
    thread_index: "0",
    barrier: ";",
    maths_prefix: "__builtin_",
    table: "static const ",
    shared: shared_in_c,
};

pub(crate) const CUDA: Dialect = Dialect {
    flags: &["--fmad=false"],
    prelude: "\
typedef bool b1;
#define as_f32 __uint_as_float
#define as_u32 __float_as_uint
#define as_f64 __longlong_as_double
#define as_u64 (u64)__double_as_longlong
#define count_ones __popc
#define leading_zeros __clz
struct __align__(16) four { f32 lane0, lane1, lane2, lane3; };
// An argument may be a view that starts anywhere.
static __device__ four load_four(const f32 *m, u64 i) {
  if ((u64)m % 16 == 0) return ((const four *)m)[i];
  return {m[4 * i], m[4 * i + 1], m[4 * i + 2], m[4 * i + 3]};
}
static __device__ void store_four(f32 *m, u64 i, four x) {
  if ((u64)m % 16 == 0) ((four *)m)[i] = x;
  else m[4 * i] = x.lane0, m[4 * i + 1] = x.lane1, m[4 * i + 2] = x.lane2, m[4 * i + 3] = x.lane3;
}
static __device__ f32 subgroup_sum(f32 x) {
  for (int mask = 16; mask; mask /= 2) x += __shfl_xor_sync(~0u, x, mask);
  return x;
}
static __device__ i32 subgroup_max(i32 x) {
  for (int mask = 16; mask; mask /= 2) x = max(x, __shfl_xor_sync(~0u, x, mask));
  return x;
}
",
    selects_by_mask: false,
    before_name: "extern \"C\" __global__ void __launch_bounds__(THREADS)",
    first_params: &[],
    for_each_group: "u64 group = blockIdx.x;\nif (group < GROUPS) {",
    thread_index: "threadIdx.x",
    barrier: "__syncthreads();",
    maths_prefix: "",
    table: "static __device__ const ",
    shared: |ty, name, len| format!("__shared__ __align__(16) {ty} {name}[{len}];"),
};

fn type_name(ty: Type) -> &'static str {
    match ty {
        Type::Bool => "b1",
        Type::I32 => "u32",
        Type::I64 => "u64",
        Type::F32 => "f32",
        Type::F64 => "f64",
    }
}

/// NumPy's name for a memory's element starts with the letter that its type has here.
fn element_name(element: DType) -> String {
    format!("{}{}", &element.name()[..1], 8 * element.size())
}

fn literal(ty: Type, bits: u64) -> String {
    let float = ty.float(bits);
    match ty {
        Type::Bool => bits.to_string(),
        Type::I32 => format!("{bits}u"),
        Type::I64 => format!("{bits}ull"),
        // Rust prints the shortest digits that read back as the same number.
        Type::F32 if (float as f32).is_normal() => {
            format!("{:e}f", float as f32)
        }
        Type::F64 if float.is_normal() => format!("{float:e}"),
        _ => format!("as_{}({bits:#x}u)", type_name(ty)),
    }
}

impl Dialect {
    pub(crate) fn print(&self, kernel: &Kernel, entry: &str) -> String {
        let mut tables = String::new();
        let mut params: Vec<_> = self.first_params.iter().map(|it| it.to_string()).collect();
        let mut shared = String::new();
        let mut locals = String::new();
        for (index, Memory { space, element, len }) in kernel.memories.iter().enumerate() {
            let ty = element_name(*element);
            match space {
                Space::Input => params.push(format!("const {ty} *__restrict__ m{index}")),
                Space::Output | Space::Result => {
                    params.push(format!("{ty} *__restrict__ m{index}"))
                }
                Space::Shared => {
                    let _ = writeln!(shared, "{}", (self.shared)(&ty, &format!("m{index}"), *len));
                }
                Space::Local => _ = writeln!(locals, "  {ty} m{index}[{len}] = {{0}};"),
                Space::Variable => _ = writeln!(locals, "  {ty} m{index} = 0;"),
                Space::Accumulator(_) => unreachable!("the builder refuses it"),
                Space::Table(bits) => {
                    let items: Vec<_> = bits.iter().map(|it| format!("{it:#x}u")).collect();
                    let items = items.join(", ");
                    let _ = writeln!(tables, "{}{ty} m{index}[] = {{{items}}};", self.table);
                }
            }
        }
        let scalars = kernel.scalars.iter().enumerate();
        params.extend(scalars.map(|(index, it)| format!("{} s{index}", element_name(*it))));

        let before_name = self.before_name.replace("THREADS", &kernel.threads.to_string());
        let opening = self.for_each_group.replace("GROUPS", &literal(Type::I64, kernel.groups));
        let params = params.join(", ");
        let statements = Printer { dialect: self, kernel }.statements();
        let prelude = self.prelude;
        let head = format!("{before_name} {entry}({params})");
        let body = format!("{shared}{opening}\n{locals}{statements}}}");
        format!("{TYPES}{prelude}{tables}\n{head} {{\n{body}\n}}\n")
    }
}

struct Printer<'a> {
    dialect: &'a Dialect,
    kernel: &'a Kernel,
}

impl Printer<'_> {
    fn statements(&self) -> String {
        let mut text = String::new();
        let mut depth = 1;
        let mut matrices = Vec::new();
        for (id, &instruction) in self.kernel.instructions.iter().enumerate() {
            let line = match instruction {
                Instruction::Let(_, Expr::Constant(_)) => continue,
                Instruction::Let(ty, expr @ Expr::LoadFour(_)) => {
                    format!("four v{id} = {};", self.expression(ty, expr))
                }
                Instruction::Let(ty, expr) => {
                    format!("{} v{id} = {};", type_name(ty), self.expression(ty, expr))
                }
                Instruction::Store(place, value) => {
                    let guard = place.guard.map(|it| format!("if ({}) ", self.value(it)));
                    let guard = guard.unwrap_or_default();
                    format!("{guard}{} = {};", self.element(place), self.value(value))
                }
                Instruction::StoreFour(Place { memory, index, .. }, lanes) => {
                    format!(
                        "store_four(m{memory}, {}, {{{}}});",
                        self.value(index),
                        self.list(&lanes)
                    )
                }
                Instruction::Matrix(place, strides) => {
                    matrices.push((place, strides));
                    continue;
                }
                Instruction::Multiply(sizes) => {
                    self.multiply(&std::mem::take(&mut matrices), &sizes)
                }
                Instruction::Accumulate | Instruction::StoreSums => {
                    unreachable!("the builder refuses them")
                }
                Instruction::Barrier => self.dialect.barrier.to_owned(),
                Instruction::If(condition) => format!("if ({}) {{", self.value(condition)),
                Instruction::Else => "} else {".to_owned(),
                Instruction::Loop => "for (;;) {".to_owned(),
                Instruction::BreakUnless(it) => format!("if (!{}) break;", self.value(it)),
                Instruction::End => "}".to_owned(),
            };
            depth -= usize::from(matches!(instruction, Instruction::Else | Instruction::End));
            let _ = writeln!(text, "{}{line}", "  ".repeat(depth));
            depth += usize::from(instruction.opens_block());
        }
        text
    }

    fn value(&self, id: Id) -> String {
        match self.kernel.definition(id) {
            (ty, Expr::Constant(bits)) => literal(ty, bits),
            _ => format!("v{id}"),
        }
    }

    fn list(&self, ids: &[Id]) -> String {
        ids.iter().map(|&it| self.value(it)).collect::<Vec<_>>().join(", ")
    }

    fn multiply(&self, matrices: &[(Place, [u64; 2])], sizes: &[Id]) -> String {
        let element_bytes = self.kernel.memories[matrices[0].0.memory].element.size();
        let mut call = format!("ebbtide_multiply({element_bytes}, {}", self.list(sizes));
        for &(place, [row_stride, column_stride]) in matrices {
            let _ = write!(call, ", &{}, {row_stride}, {column_stride}", self.element(place));
        }
        call + ");"
    }

    /// An integer, read as signed.
    fn signed(&self, id: Id) -> String {
        format!("(i{}){}", self.kernel.definition(id).0.bits(), self.value(id))
    }

    fn element(&self, Place { memory, index, .. }: Place) -> String {
        match self.kernel.memories[memory].space {
            Space::Variable => format!("m{memory}"),
            _ => format!("m{memory}[{}]", self.value(index)),
        }
    }

    fn maths(&self, name: &str, ty: Type, args: &[Id]) -> String {
        let suffix = if ty == Type::F32 { "f" } else { "" };
        format!("{}{name}{suffix}({})", self.dialect.maths_prefix, self.list(args))
    }

    /// The expression is assigned to a variable of the type `ty`, which does some conversions.
    fn expression(&self, ty: Type, expr: Expr) -> String {
        match expr {
            Expr::Constant(bits) => literal(ty, bits),
            Expr::Scalar(index) => format!("s{index}"),
            Expr::GroupIndex => "group".to_owned(),
            Expr::ThreadIndex => self.dialect.thread_index.to_owned(),
            Expr::SubgroupIndex | Expr::SubgroupCount | Expr::LeadsSubgroup | Expr::Unknown(_) => {
                unreachable!("a finished kernel for C or CUDA has none")
            }
            Expr::OverSubgroup(Subgroup::Sum, a) => format!("subgroup_sum({})", self.value(a)),
            Expr::OverSubgroup(Subgroup::SignedMax, a) => {
                format!("subgroup_max({})", self.value(a))
            }
            Expr::LoadFour(it) => format!("load_four(m{}, {})", it.memory, self.value(it.index)),
            Expr::Lane(four, lane) => format!("v{four}.lane{lane}"),
            Expr::Unary(op, a) => self.unary(op, ty, a),
            Expr::Binary(op, a, b) => self.binary(op, a, b),
            Expr::MulAdd(a, b, c) => self.maths("fma", ty, &[a, b, c]),
            Expr::Select(condition, a, b) => self.select(ty, condition, a, b),
            Expr::Load(place) => match place.guard {
                Some(guard) => format!("{} ? {} : 0", self.value(guard), self.element(place)),
                None => self.element(place),
            },
        }
    }

    fn select(&self, ty: Type, condition: Id, a: Id, b: Id) -> String {
        // A compiler knows an integer's minimum and maximum by their usual form.
        if let Expr::Binary(op @ (Binary::Less | Binary::SignedLess), x, y) =
            self.kernel.definition(condition).1
            && !ty.is_float()
            && [(x, y), (y, x)].contains(&(a, b))
        {
            let [a, b] =
                [a, b].map(|it| if op == Binary::Less { self.value(it) } else { self.signed(it) });
            return format!("{} ? {a} : {b}", self.binary(op, x, y));
        }
        let [condition, a, b] = [condition, a, b].map(|it| self.value(it));
        if self.dialect.selects_by_mask {
            format!("select_{}({condition}, {a}, {b})", type_name(ty))
        } else {
            format!("{condition} ? {a} : {b}")
        }
    }

    fn unary(&self, op: Unary, ty: Type, a: Id) -> String {
        let value = self.value(a);
        match op {
            Unary::Not => format!("!{value}"),
            Unary::CountOnes => format!("count_ones({value})"),
            Unary::LeadingZeros => format!("leading_zeros({value})"),
            Unary::Sqrt => self.maths("sqrt", ty, &[a]),
            Unary::Floor => self.maths("floor", ty, &[a]),
            Unary::Ceil => self.maths("ceil", ty, &[a]),
            Unary::RoundEven => self.maths("rint", ty, &[a]),
            Unary::Bitcast => format!("as_{}({value})", type_name(ty)),
            Unary::SignExtend | Unary::SignedToFloat => self.signed(a),
            Unary::FloatToSigned => format!("(i{}){value}", ty.bits()),
            Unary::Resize
            | Unary::UnsignedToFloat
            | Unary::FloatToUnsigned
            | Unary::FloatToFloat => value,
        }
    }

    fn binary(&self, op: Binary, a: Id, b: Id) -> String {
        let plain = |operator| format!("{} {operator} {}", self.value(a), self.value(b));
        let signed = |operator| format!("{} {operator} {}", self.signed(a), self.signed(b));
        match op {
            Binary::Add => plain("+"),
            Binary::Sub => plain("-"),
            Binary::Mul => plain("*"),
            Binary::MulHigh => format!("(u64){} >> 32", plain("*")),
            Binary::Div => plain("/"),
            Binary::SignedDiv => signed("/"),
            Binary::Rem => plain("%"),
            Binary::And => plain("&"),
            Binary::Or => plain("|"),
            Binary::Xor => plain("^"),
            Binary::ShiftLeft => plain("<<"),
            Binary::ShiftRight => plain(">>"),
            Binary::SignedShiftRight => signed(">>"),
            Binary::Equal => plain("=="),
            Binary::NotEqual => plain("!="),
            Binary::Less => plain("<"),
            Binary::LessEqual => plain("<="),
            Binary::SignedLess => signed("<"),
            Binary::SignedLessEqual => signed("<="),
        }
    }
}
