//! Translates one PTX instruction into a C statement.
//!
//! An instruction such as `add.f32 %f3, %f1, %f2` has an opcode, modifiers after dots, and operands
//! with the result first. Each register is a C variable that holds a value's bits, so an operand is
//! read as the instruction's type, and the result is stored as bits again. In the C code, `t` is
//! the `Thread` of `runtime.h`. A function here returns none for what it does not support.

/// The width in bits of a PTX type such as `f32`, or none if `ty` is not a type.
pub(super) fn bits(ty: &str) -> Option<usize> {
    match ty.split_at_checked(1)? {
        ("b" | "u" | "s" | "f", width) => width.parse().ok(),
        _ => (ty == "pred").then_some(8),
    }
}

/// The C name of a PTX register, variable or label.
pub(super) fn identifier(name: &str) -> String {
    format!("v_{}", name.replace(['%', '$'], "_"))
}

/// A C expression for the bits of an operand: a register, a constant, or a built-in like `%tid.x`.
fn raw(operand: &str) -> String {
    if let Some((register, axis)) = operand.strip_prefix('%').and_then(|it| it.split_once('.')) {
        let owner = if register.starts_with('n') { "t->launch" } else { "t" };
        return format!("{owner}->{register}[{}]", "xyz".find(axis).unwrap_or(0));
    }
    match operand.split_at_checked(2) {
        Some(("0f" | "0F" | "0d" | "0D", hex)) => format!("0x{hex}ull"),
        _ if operand.starts_with(|it: char| it.is_ascii_digit() || it == '-') => {
            format!("({}ll)", operand.trim_end_matches('U'))
        }
        _ => operand
            .strip_prefix('!')
            .map_or_else(|| identifier(operand), |it| format!("!{}", raw(it))),
    }
}

/// A C expression for the value of `operand` as the type `ty`.
fn read(ty: &str, operand: &str) -> String {
    if ty.starts_with('f') {
        format!("as_{ty}({})", raw(operand))
    } else {
        format!("(({ty}){})", raw(operand))
    }
}

/// A C statement that stores the bits of `value`, as the type `ty`, in `register`.
fn write(ty: &str, register: &str, value: &str) -> String {
    let convert = if ty.starts_with('f') { format!("from_{ty}") } else { format!("({ty})") };
    format!("{} = {convert}({value});", identifier(register))
}

/// Splits `text` into operands. Each element of a vector like `{%r1, %r2}` counts as one.
fn operands(text: &str) -> Vec<&str> {
    text.split(',')
        .map(|it| it.trim().trim_matches(['{', '}']).trim())
        .filter(|it| !it.is_empty())
        .collect()
}

struct Instruction<'a> {
    modifiers: Vec<&'a str>,
    /// The last type among the modifiers, which is that of the inputs.
    ty: &'a str,
    operands: Vec<&'a str>,
}

impl Instruction<'_> {
    fn has(&self, modifier: &str) -> bool {
        self.modifiers.contains(&modifier)
    }

    /// The C lvalue of element `index` at a memory operand like `[%rd1+8]`.
    fn memory(&self, operand: &str, index: usize) -> Option<String> {
        let inner = operand.strip_prefix('[')?.strip_suffix(']')?;
        let (base, offset) = inner.split_once('+').unwrap_or((inner, "0"));
        let address = format!("({} + {offset})", raw(base));
        let address =
            if self.has("shared") { format!("(t->shared + (u32){address})") } else { address };
        let volatile = if self.has("volatile") { "volatile" } else { "" };
        Some(format!("(({volatile} {} *){address})[{index}]", self.ty))
    }

    /// Translates a load, a store, an atomic addition, or a conversion between address spaces.
    fn transfer(&self, opcode: &str) -> Option<String> {
        let ty = self.ty;
        let operands = &self.operands[..];
        match (opcode, operands) {
            ("ld", [registers @ .., at]) => {
                // Load into temporaries first, since a target register may also hold the address.
                let load = |(i, _)| Some(format!("{ty} x{i} = {};", self.memory(at, i)?));
                let loads: Option<String> = registers.iter().enumerate().map(load).collect();
                let moves =
                    registers.iter().enumerate().map(|(i, it)| write(ty, it, &format!("x{i}")));
                Some(loads? + &moves.collect::<String>())
            }
            ("st", [at, values @ ..]) => values
                .iter()
                .enumerate()
                .map(|(i, it)| Some(format!("{} = {};", self.memory(at, i)?, read(ty, it))))
                .collect(),
            // The addition need not be atomic here. A kernel's threads run one at a time, and so do
            // the kernels that share an array.
            ("atom", [old, at, value]) if self.has("add") => {
                let at = self.memory(at, 0)?;
                let value = read(ty, value);
                Some(format!("{ty} x = {at}; {at} = x + {value}; {}", write(ty, old, "x")))
            }
            ("cvta", [to, from]) => {
                let sign = if self.has("to") { '-' } else { '+' };
                let base = if self.has("shared") { "(u64)t->shared" } else { "0" };
                Some(write("u64", to, &format!("{} {sign} {base}", raw(from))))
            }
            _ => None,
        }
    }

    /// Translates a butterfly shuffle of a whole warp. All the block's threads must make it.
    fn shuffle(&self) -> Option<String> {
        let &[results, value, mask, ..] = &self.operands[..] else { return None };
        let (result, _) = results.split_once('|').unwrap_or((results, ""));
        let offer = format!("t->offered = {}; barrier(t);", read("b32", value));
        let take = write("b32", result, &format!("partner(t, {})->offered", read("b32", mask)));
        Some(format!("{offer} {take} barrier(t);"))
    }

    /// Translates `cvt`, a conversion between types.
    fn convert(&self) -> Option<String> {
        let &[to, from] = &self.operands[..] else { return None };
        let &[.., target, _] = &self.modifiers[..] else { return None };
        let roundings = [("rni", "rint"), ("rzi", "trunc"), ("rmi", "floor"), ("rpi", "ceil")];
        let round = roundings.iter().find(|it| self.has(it.0)).map_or("", |it| it.1);
        let value = format!("{round}({})", read(self.ty, from));
        bits(target)?;
        Some(write(
            target,
            to,
            &if self.has("sat") { format!("fmin(fmax({value}, 0), 1)") } else { value },
        ))
    }

    /// The C condition of a `setp`. A test whose name ends in `u` is also true if an operand is
    /// NaN.
    fn compare(&self, a: &str, b: &str) -> Option<String> {
        let test = self.modifiers[0];
        let (ordered, or_nan) = test.strip_suffix('u').map_or((test, false), |it| (it, true));
        let nan = format!("({a} != {a} || {b} != {b})");
        let operator = match ordered {
            "eq" => "==",
            "ne" => "!=",
            "lt" | "lo" => "<",
            "le" | "ls" => "<=",
            "gt" | "hi" => ">",
            "ge" | "hs" => ">=",
            "nan" => return Some(nan),
            "num" => return Some(format!("!({nan})")),
            _ => return None,
        };
        Some(format!("{nan} ? {} : {a} {operator} {b}", u8::from(or_nan)))
    }

    /// Translates arithmetic, logic and moves.
    fn compute(&self, opcode: &str) -> Option<String> {
        let ty = self.ty;
        let (result, inputs) = self.operands.split_first()?;
        let width = bits(ty)?;
        let float = ty.starts_with('f');
        let wide = format!("{}{}", &ty[..1], 2 * width);
        let values: Vec<_> = inputs.iter().map(|it| read(ty, it)).collect();
        let math =
            |name| format!("{name}{}({})", if width == 32 { "f" } else { "" }, values.join(", "));
        let operators = [
            ("add", '+'),
            ("sub", '-'),
            ("and", '&'),
            ("or", '|'),
            ("xor", '^'),
            ("mul", '*'),
            ("div", '/'),
            ("rem", '%'),
        ];
        let value = match (opcode, &values[..]) {
            ("mov", [a]) => a.clone(),
            ("mul" | "mad", [a, b, ..]) if self.has("wide") => {
                let sum = inputs.get(2).map_or("0".to_owned(), |it| read(&wide, it));
                return Some(write(&wide, result, &format!("({wide}){a} * {b} + {sum}")));
            }
            ("mul", [a, b]) if self.has("hi") => format!("({wide}){a} * {b} >> {width}"),
            ("mad", [a, b, c]) if self.has("lo") => format!("{a} * {b} + {c}"),
            ("div" | "rem", [a, b]) if !float => {
                format!("{b} ? {a} {} {b} : -1", if opcode == "div" { '/' } else { '%' })
            }
            ("min", [a, b]) if !float => format!("{a} < {b} ? {a} : {b}"),
            ("max", [a, b]) if !float => format!("{a} > {b} ? {a} : {b}"),
            ("abs", [a]) if !float => format!("{a} < 0 ? -{a} : {a}"),
            ("min" | "max" | "abs", _) => math(format!("f{opcode}")),
            ("neg", [a]) => format!("-{a}"),
            ("not", [a]) => format!("{}{a}", if ty == "pred" { '!' } else { '~' }),
            ("shl" | "shr", [a, _]) => {
                let by = read("u32", inputs[1]);
                let operator = if opcode == "shl" { "<<" } else { ">>" };
                format!(
                    "({}128){a} {operator} ({by} < 64 ? {by} : 64)",
                    if ty.starts_with('s') { 's' } else { 'u' }
                )
            }
            ("popc", [a]) => format!("__builtin_popcountll({a})"),
            ("clz", [a]) => format!("{a} ? __builtin_clzll({a}) - {} : {width}", 64 - width),
            ("bfi", [field, base, start, len]) => {
                let mask = format!("((((u128)1 << {len}) - 1) << {start})");
                format!("({base} & ~{mask}) | ((u128){field} << {start} & {mask})")
            }
            ("shf", [low, high, by]) if self.has("wrap") && self.has("l") => {
                format!("((u64){high} << 32 | {low}) << ({by} & 31) >> 32")
            }
            ("selp", [a, b, _]) => format!("{} ? {a} : {b}", read("pred", inputs[2])),
            ("setp", [a, b]) => return Some(write("pred", result, &self.compare(a, b)?)),
            ("copysign", [a, b]) => format!("copysign({b}, {a})"),
            ("rcp", [a]) => format!("1 / {a}"),
            ("rsqrt", [_]) => format!("1 / {}", math("sqrt".to_owned())),
            ("ex2", _) => math("exp2".to_owned()),
            ("lg2", _) => math("log2".to_owned()),
            ("fma" | "sqrt" | "sin" | "cos" | "tanh", _) => math(opcode.to_owned()),
            (_, [a, b]) if !self.has("cc") => {
                format!("{a} {} {b}", operators.iter().find(|it| it.0 == opcode)?.1)
            }
            _ => return None,
        };
        Some(write(ty, result, &value))
    }
}

/// Translates the instruction `text`, which has no final semicolon, or returns none if it is not
/// supported.
pub(super) fn instruction(text: &str) -> Option<String> {
    let (head, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    if let Some(predicate) = head.strip_prefix('@') {
        return Some(format!("if ({}) {}", raw(predicate), instruction(rest.trim_start())?));
    }
    let mut modifiers: Vec<_> = head.split('.').collect();
    let opcode = modifiers.remove(0);
    let ty = modifiers.iter().copied().rfind(|it| bits(it).is_some()).unwrap_or_default();
    let it = Instruction { modifiers, ty, operands: operands(rest) };
    let code = match opcode {
        "ret" | "exit" => "return ENDED;".to_owned(),
        "trap" => "return TRAPPED;".to_owned(),
        "bra" => format!("goto {};", identifier(it.operands.first()?)),
        "bar" | "barrier" if it.has("sync") => "barrier(t);".to_owned(),
        "shfl" if it.has("bfly") => it.shuffle()?,
        "membar" | "fence" => "__sync_synchronize();".to_owned(),
        "nanosleep" => format!(
            "usleep({} / 1000); if (*t->launch->stop) return ENDED;",
            raw(it.operands.first()?)
        ),
        "ld" | "st" | "atom" | "cvta" => it.transfer(opcode)?,
        "cvt" => it.convert()?,
        _ => it.compute(opcode)?,
    };
    Some(format!("{{ {code} }}\n"))
}
