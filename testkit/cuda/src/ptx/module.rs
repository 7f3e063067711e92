//! Translates the structure of a PTX module into C: its variables, kernels, scopes and labels.

use std::fmt::Write as _;

use super::instruction::{bits, identifier, instruction};

/// What the translation has learnt about one kernel.
pub(super) struct Kernel {
    pub(super) name: String,
    pub(super) param_sizes: Vec<usize>,
    pub(super) shared_bytes: u32,
    pub(super) max_threads: u32,
}

/// A variable or parameter: `.shared .align 4 .b8 name[16] = {...}`.
struct Variable<'a> {
    name: &'a str,
    element: &'a str,
    /// The number of elements. It is zero for `name[]`, which is dynamic shared memory.
    count: usize,
    values: Option<&'a str>,
}

impl<'a> Variable<'a> {
    fn parse(text: &'a str) -> Result<Self, String> {
        let (declaration, values) =
            text.split_once('=').map_or((text, None), |(a, b)| (a, Some(b)));
        let mut words = declaration.split_whitespace();
        let element =
            words.clone().filter_map(|it| it.strip_prefix('.')).find(|it| bits(it).is_some());
        let (element, last) =
            element.zip(words.next_back()).ok_or(format!("cannot read `{text}`"))?;
        let (name, count) = last.split_once('[').unwrap_or((last, "1"));
        Ok(Self { name, element, count: count.trim_end_matches(']').parse().unwrap_or(0), values })
    }

    fn size(&self) -> usize {
        self.count * bits(self.element).unwrap_or(8) / 8
    }

    /// C code that defines the variable, and makes its name stand for its address, as it does in
    /// PTX.
    fn define(&self, storage: &str) -> String {
        let name = identifier(self.name);
        let Self { element, count, .. } = self;
        let values = self.values.map(|it| format!("= {{{}}}", it.trim().trim_matches(['{', '}'])));
        let values = values.unwrap_or_default();
        format!(
            "{storage} {element} {name}_data[{count}] __attribute__((aligned(16))) {values};\n#define {name} ((u64){name}_data)\n"
        )
    }
}

/// The text without comments, and without the directives that end with their line.
fn strip(text: &str) -> String {
    let code = text.lines().map(|line| line.split("//").next().unwrap_or_default().trim());
    let noise = [".version", ".target", ".address_size", ".loc\t", ".loc ", ".file"];
    code.filter(|line| !noise.iter().any(|it| line.starts_with(it))).collect::<Vec<_>>().join("\n")
}

/// The index after the brace that closes the first one of `text`.
fn end_of_block(text: &str) -> Result<usize, String> {
    let mut depth = 0;
    let closes = |(_, it): &(usize, char)| {
        depth += i32::from(*it == '{') - i32::from(*it == '}');
        depth == 0 && *it == '}'
    };
    text.char_indices().find(closes).map(|(at, _)| at + 1).ok_or("a brace is left open".to_owned())
}

/// Translates a module. Returns C code that defines a function for each kernel, named `entry0`,
/// `entry1` and so on, and the descriptions of those kernels in the same order.
pub(super) fn translate(text: &str) -> Result<(String, Vec<Kernel>), String> {
    let text = strip(text);
    let mut code = String::new();
    let mut kernels = Vec::new();
    let mut shared = Vec::new();
    let mut rest = text.trim();
    while !rest.is_empty() {
        let head = rest.split([';', '{', '(']).next().unwrap_or_default();
        let has = |word| head.split_whitespace().any(|it| it == word);
        let end = if has(".entry") {
            let end = end_of_block(rest)?;
            kernels.push(kernel(&rest[..end], kernels.len(), &shared, &mut code)?);
            end
        } else if has(".section") {
            end_of_block(rest)?
        } else if (has(".global") || has(".const") || has(".shared"))
            && let Some(end) = rest.find(';')
        {
            match has(".shared") {
                true => shared.push(&rest[..end]),
                false => code += &Variable::parse(&rest[..end])?.define("static"),
            }
            end + 1
        } else {
            return Err(format!("`{}` is not supported", head.trim()));
        };
        rest = rest[end..].trim_start();
    }
    Ok((code, kernels))
}

/// Translates the kernel `text` and appends it to `code`. `outer_shared` has the declarations of
/// the shared variables outside any kernel.
fn kernel(
    text: &str,
    index: usize,
    outer_shared: &[&str],
    code: &mut String,
) -> Result<Kernel, String> {
    let pieces = text.split_once('(').and_then(|(head, rest)| {
        let (params, rest) = rest.split_once(')')?;
        Some((head.split_whitespace().next_back()?, params, rest.split_once('{')?))
    });
    let (name, params, (attributes, body)) = pieces.ok_or("cannot read a kernel's head")?;
    let bounds =
        attributes.split_once(".maxntid").map(|(_, it)| it.lines().next().unwrap_or_default());
    let max_threads = bounds
        .map_or(1024, |it| it.split(',').filter_map(|it| it.trim().parse::<u32>().ok()).product());

    let mut prologue = String::new();
    let params = params.split(',').filter(|it| !it.trim().is_empty()).map(Variable::parse);
    let params = params.collect::<Result<Vec<_>, _>>()?;
    for (index, param) in params.iter().enumerate() {
        let _ =
            writeln!(prologue, "u64 {} = (u64)t->launch->params[{index}];", identifier(param.name));
    }
    let mut shared = outer_shared.to_vec();
    let statements = statements(body, &mut shared)?;
    // An address in shared memory is an offset. The dynamic part comes last.
    let mut shared = shared.into_iter().map(Variable::parse).collect::<Result<Vec<_>, _>>()?;
    shared.sort_by_key(|variable| variable.count == 0);
    let mut shared_bytes = 0;
    for variable in shared {
        let _ = writeln!(prologue, "u64 {} = {shared_bytes};", identifier(variable.name));
        shared_bytes += variable.size().next_multiple_of(16) as u32;
    }
    let barriers = u8::from(statements.contains("barrier(t)"));
    let _ = writeln!(
        code,
        "static int body{index}(Thread *t) {{ {prologue} {{ {statements} return ENDED; }}"
    );
    let _ = writeln!(
        code,
        "int entry{index}(Launch *l) {{ return run(l, body{index}, {shared_bytes}, {barriers}); }}"
    );
    let param_sizes = params.iter().map(Variable::size).collect();
    Ok(Kernel { name: name.to_owned(), param_sizes, shared_bytes, max_threads })
}

/// Translates a kernel's body, including its closing brace, and adds the declarations of its shared
/// variables to `shared`.
fn statements<'a>(mut rest: &'a str, shared: &mut Vec<&'a str>) -> Result<String, String> {
    let mut code = String::new();
    while let Some(first) = rest.trim_start().chars().next() {
        rest = rest.trim_start();
        let word = rest.split_whitespace().next().unwrap_or_default();
        let end = if "{}".contains(first) {
            code.push(first);
            1
        } else if let Some(label) = word.strip_suffix(':') {
            let _ = writeln!(code, "{}:;", identifier(label));
            word.len()
        } else {
            let (statement, _) = rest.split_once(';').ok_or(format!("`{word}` has no end"))?;
            match word {
                ".pragma" => {}
                ".shared" => shared.push(statement),
                ".local" => code += &Variable::parse(statement)?.define(""),
                ".reg" => code += &registers(statement),
                _ => {
                    code +=
                        &instruction(statement).ok_or(format!("`{statement}` is not supported"))?
                }
            }
            statement.len() + 1
        };
        rest = &rest[end..];
    }
    Ok(code)
}

/// Declares C variables for a statement like `.reg .b32 low, high`, or like `.reg .b32 %r<3>`,
/// which stands for `%r0` to `%r2`.
fn registers(statement: &str) -> String {
    let names =
        statement.split([' ', '\t', ',']).filter(|it| !it.is_empty() && !it.starts_with('.'));
    let declare = |name: &str| match name.trim_end_matches('>').split_once('<') {
        Some((stem, count)) => (0..count.parse().unwrap_or(0))
            .map(|it: u32| format!("u64 {}{it};", identifier(stem)))
            .collect(),
        None => format!("u64 {};", identifier(name)),
    };
    names.map(declare).collect::<String>() + "\n"
}
