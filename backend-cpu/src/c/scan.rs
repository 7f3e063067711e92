//! Finds a kernel's entry function in C source, and splits its parameters apart.
//!
//! It understands no more of C than comments, literals and brackets. What the parameters' types
//! mean is left to the C compiler; see the `glue` module.

use ebbtide_runtime_core::kernel::MAX_PARAMS;
use ebbtide_runtime_core::{Result, ensure, error};

/// The end of the error message for an entry whose first parameters are not the range of items.
pub(super) const MUST_BEGIN: &str =
    "must begin with the parameters `size_t begin, size_t end`, from <stddef.h>";

/// A kernel's entry function.
pub(super) struct Function<'a> {
    pub(super) name: String,
    /// There are at least two, which stand for `begin` and `end`.
    pub(super) params: Vec<Declaration<'a>>,
}

/// The declaration of one parameter, as the tokens before and after its name.
pub(super) struct Declaration<'a> {
    before: Vec<&'a str>,
    /// Whether it is written as an array, and so is really a pointer. If so, its first pair of
    /// square brackets is left out of `after`.
    decays: bool,
    after: Vec<&'a str>,
}

impl<'a> Declaration<'a> {
    /// Takes the last word before any `[` or attribute as the name. Returns `None` if there is no
    /// name with a type before it.
    fn parse(tokens: &[&'a str]) -> Option<Self> {
        let end = tokens.iter().position(|it| ["[", "__attribute__"].contains(it));
        let end = end.filter(|&end| end > 0).unwrap_or(tokens.len());
        let name = tokens[..end].iter().rposition(|token| is_word(token)).filter(|&at| at > 0)?;
        let decays = tokens.get(name + 1) == Some(&"[");
        let rest = if decays { closing(tokens, name + 1)? } else { name } + 1;
        let before = tokens[..name].iter().copied().filter(|&it| it != "register").collect();
        Some(Self { before, decays, after: tokens[rest..].to_vec() })
    }

    /// Returns the same declaration with `name` as its name, and with the type that the parameter
    /// really has.
    pub(super) fn declare(&self, name: &str) -> String {
        let star = if self.decays { "*" } else { "" };
        format!("{} ({star}{name}) {}", self.before.join(" "), self.after.join(" "))
    }
}

fn is_word(token: &str) -> bool {
    token.starts_with(|first: char| first.is_alphanumeric() || first == '_')
}

/// Splits `code` into words and punctuation. Comments, string and character literals, and
/// preprocessor lines are left out.
fn tokens(code: &str) -> Vec<&str> {
    let mut rest = code;
    let mut found = Vec::new();
    let mut in_directive = false;
    while let Some(first) = rest.chars().next() {
        let end_of = |closer: &str| rest[2..].find(closer).map_or(rest.len(), |at| at + 2);
        let (len, keep) = match first {
            '/' if rest.starts_with("//") => (end_of("\n"), false),
            '/' if rest.starts_with("/*") => (rest.len().min(end_of("*/") + 2), false),
            '\\' if rest.starts_with("\\\n") => (2, false),
            '\\' if rest.starts_with("\\\r\n") => (3, false),
            '"' | '\'' => (literal_len(rest, first), false),
            '#' | '\n' => {
                in_directive = first == '#';
                (1, false)
            }
            _ if is_word(rest) => (
                rest.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(rest.len()),
                true,
            ),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        if keep && !in_directive {
            found.push(&rest[..len]);
        }
        rest = &rest[len..];
    }
    found
}

/// Whether `code` has an `#if` of any kind, so that only the preprocessor can tell which lines
/// count.
pub(super) fn has_conditionals(code: &str) -> bool {
    let mut directives = code.lines().filter_map(|line| line.trim_start().strip_prefix('#'));
    directives.any(|directive| directive.trim_start().starts_with("if"))
}

/// Returns the length of the literal that `text` starts with. A literal that is never closed ends
/// with its line.
pub(super) fn literal_len(text: &str, quote: char) -> usize {
    let mut chars = text.char_indices().skip(1);
    while let Some((at, it)) = chars.next() {
        match it {
            '\\' => _ = chars.next(),
            '\n' => return at,
            _ if it == quote => return at + 1,
            _ => {}
        }
    }
    text.len()
}

/// Returns the index of the bracket that closes the one at index `open`.
fn closing(tokens: &[&str], open: usize) -> Option<usize> {
    let mut depth = 0usize;
    (open..tokens.len()).find(|&at| {
        match tokens[at] {
            "(" | "[" | "{" => depth += 1,
            ")" | "]" | "}" => depth -= 1,
            _ => {}
        }
        depth == 0
    })
}

/// A function that the source defines.
struct Definition<'t, 'a> {
    name: &'a str,
    is_static: bool,
    /// The tokens between its parentheses.
    params: &'t [&'a str],
}

/// Finds the function definitions: each place at the top level where a word is followed by
/// parentheses and then by a brace.
fn definitions<'t, 'a>(tokens: &'t [&'a str]) -> Vec<Definition<'t, 'a>> {
    let mut found = Vec::new();
    let mut at = 0;
    let mut is_static = false;
    while let Some(&token) = tokens.get(at) {
        let end = match token {
            "(" | "[" | "{" => closing(tokens, at).unwrap_or(tokens.len()),
            _ => at,
        };
        if token == "(" && at > 0 && is_word(tokens[at - 1]) && tokens.get(end + 1) == Some(&"{") {
            found.push(Definition {
                name: tokens[at - 1],
                is_static,
                params: &tokens[at + 1..end],
            });
        }
        is_static = token == "static" || (is_static && token != ";" && token != "{");
        at = end + 1;
    }
    found
}

/// Returns the names of the functions that `code` defines.
pub(super) fn function_names(code: &str) -> Vec<&str> {
    definitions(&tokens(code)).iter().map(|definition| definition.name).collect()
}

/// Finds the function called `entry`, or with no name given, the only one that is not `static`.
pub(super) fn find_entry<'a>(code: &'a str, entry: Option<&str>) -> Result<Function<'a>> {
    let tokens = tokens(code);
    let mut all = definitions(&tokens);
    all.retain(|it| it.name != "__attribute__");
    let names = all.iter().take(20).map(|it| it.name).collect::<Vec<_>>().join(", ");
    all.retain(|it| entry.map_or(!it.is_static, |entry| entry == it.name));
    let &[Definition { name, params: mut rest, .. }] = &all[..] else {
        let wanted = entry.map_or("non-static function".into(), |it| format!("function {it:?}"));
        let count = all.len();
        return Err(error!(
            Compile,
            "the C source must define one {wanted}, not {count}; name the entry among: [{names}]"
        ));
    };

    let mut params = Vec::new();
    while !rest.is_empty() && rest != ["void"] {
        let number = params.len() + 1;
        ensure!(
            number <= MAX_PARAMS + 2,
            LimitExceeded,
            "`{name}` has over {MAX_PARAMS} parameters"
        );
        let mut end = 0;
        while rest.get(end).is_some_and(|&token| token != ",") {
            let opens = ["(", "[", "{"].contains(&rest[end]);
            end = if opens { closing(rest, end).unwrap_or(rest.len() - 1) } else { end } + 1;
        }
        params.push(Declaration::parse(&rest[..end]).ok_or_else(|| {
            error!(Compile, "parameter {number} of `{name}` needs a type and a name")
        })?);
        rest = rest.get(end + 1..).unwrap_or_default();
    }
    ensure!(params.len() >= 2, Compile, "`{name}` {MUST_BEGIN}");
    Ok(Function { name: name.to_owned(), params })
}
