//! Refuses WGSL or GLSL text that would take naga too much stack or time.
//!
//! naga recurses on brackets, and on chains of operators and of branches, and GLSL's macros can
//! multiply all of those. A stack overflow would abort the process, so the text is measured before
//! naga sees it. The measurement does not parse the language, and errs on the side of too much.

use std::collections::HashMap;

use ebbtide_runtime_core::{Result, ensure};

/// The most bytes of text, and also the most words that it may have once its macros are expanded.
const MAX_BYTES: usize = 1 << 20;
/// The most brackets and macro expansions that may be open at once.
const MAX_NESTING: usize = 128;
/// The most operators in one expression, and also the most branches and loops in a shader.
const MAX_CHAIN: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Language {
    Wgsl,
    Glsl,
}

/// Checks `text` against the limits, and returns it without its byte-order mark, if it has one.
pub(super) fn check(text: &str, language: Language) -> Result<&str> {
    let size = text.len();
    ensure!(size <= MAX_BYTES, LimitExceeded, "a shader of {size} bytes; the limit is {MAX_BYTES}");
    let code = without_comments(text, language);
    let mut complexity = Complexity { operators: vec![0], ..Complexity::default() };
    // Conditions are not evaluated here, so every definition of a macro counts, whether or not it
    // is in force.
    for (name, body) in
        code.lines().filter_map(|line| split_word(directive(line)?.strip_prefix("define")?))
    {
        ensure!(
            !body.starts_with('('),
            Unsupported,
            "the macro `{name}` has parameters; make it a function"
        );
        complexity.macros.entry(name).or_default().push(body);
    }
    for line in code.lines() {
        match directive(line) {
            Some(it) if it.starts_with("define") => {}
            Some(it) if it.starts_with("if") => {
                complexity.floors.push(complexity.operators.len());
                complexity.read(it)?;
            }
            Some(it) if it.starts_with("endif") => _ = complexity.floors.pop(),
            _ => complexity.read(line)?,
        }
    }
    Ok(text.trim_start_matches('\u{feff}'))
}

/// Returns what follows the `#`, if `line` is a preprocessor directive.
fn directive(line: &str) -> Option<&str> {
    line.trim_start().strip_prefix('#').map(str::trim_start)
}

/// Splits `code` into its first word or punctuation mark, and the rest.
fn split_word(code: &str) -> Option<(&str, &str)> {
    let code = code.trim_start();
    let word = code.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(code.len());
    Some(code.split_at(word.max(code.chars().next()?.len_utf8())))
}

/// The running measurements of a text, as it is read word by word.
#[derive(Default)]
struct Complexity<'a> {
    /// Every body that each macro is defined with.
    macros: HashMap<&'a str, Vec<&'a str>>,
    /// The macros that are being expanded, outermost first.
    expanding: Vec<&'a str>,
    /// The number of operators so far in the current expression, at the top level and then within
    /// each open bracket. The length of this list is therefore the depth.
    operators: Vec<usize>,
    /// The depth at the start of each open `#if` or macro body. The preprocessor may leave such
    /// code out, so its closing brackets are not allowed to take the depth below this.
    floors: Vec<usize>,
    /// The number of branches and loops so far.
    branches: usize,
    /// The number of words so far, counting those that macros expand to.
    words: usize,
}

impl<'a> Complexity<'a> {
    /// Measures `code`, which is a line or a macro's body, and fails as soon as it passes a limit.
    fn read(&mut self, mut code: &'a str) -> Result<()> {
        while let Some((word, rest)) = split_word(code) {
            code = rest;
            self.count(1)?;
            let depth = self.operators.len();
            let floor = self.floors.last().copied().unwrap_or(1);
            match word {
                "(" | "{" => self.operators.push(0),
                "[" => {
                    self.operators[depth - 1] += 1;
                    self.operators.push(0);
                }
                ")" | "]" | "}" => self.operators.truncate(floor.max(depth - 1)),
                "," | ";" if self.floors.is_empty() || depth > floor => {
                    self.operators[depth - 1] = 0
                }
                "if" | "for" | "while" | "do" => self.branches += 1,
                _ if "+-*/%&|^<>!~?=.".contains(word) => self.operators[depth - 1] += 1,
                _ if !self.expanding.contains(&word) => self.expand(word)?,
                _ => {}
            }
            let nesting = self.operators.len() + self.expanding.len();
            let chain: usize = self.operators.iter().sum();
            ensure!(
                nesting <= MAX_NESTING,
                LimitExceeded,
                "a shader nests over {MAX_NESTING} deep"
            );
            ensure!(
                chain <= MAX_CHAIN,
                LimitExceeded,
                "an expression has over {MAX_CHAIN} operators"
            );
            ensure!(
                self.branches <= MAX_CHAIN,
                LimitExceeded,
                "a shader has over {MAX_CHAIN} branches"
            );
        }
        Ok(())
    }

    fn count(&mut self, words: usize) -> Result<()> {
        self.words += words;
        ensure!(
            self.words <= MAX_BYTES,
            LimitExceeded,
            "a shader's macros expand to over {MAX_BYTES} words"
        );
        Ok(())
    }

    /// Reads every body of the macro `name`. A word that is not a macro has none.
    fn expand(&mut self, name: &'a str) -> Result<()> {
        let bodies = self.macros.get(name).cloned().unwrap_or_default();
        self.count(bodies.iter().map(|body| 1 + body.len() / 8).sum())?;
        self.expanding.push(name);
        ensure!(
            self.expanding.len() <= MAX_NESTING,
            LimitExceeded,
            "a shader nests over {MAX_NESTING} deep"
        );
        for body in bodies {
            self.floors.push(self.operators.len());
            self.read(body)?;
            self.floors.pop();
        }
        self.expanding.pop();
        Ok(())
    }
}

/// Removes comments, and for GLSL first joins lines that end in a backslash. Block comments nest in
/// WGSL, but not in GLSL.
fn without_comments(text: &str, language: Language) -> String {
    let text = if language == Language::Glsl {
        &text.replace("\\\r\n", "").replace("\\\n", "")
    } else {
        text
    };
    let mut code = String::new();
    let mut rest = text;
    // The number of block comments that are open.
    let mut open = 0;
    while let Some(first) = rest.chars().next() {
        let len = if rest.starts_with("/*") && (open == 0 || language == Language::Wgsl) {
            open += 1;
            2
        } else if rest.starts_with("*/") && open > 0 {
            open -= 1;
            code.push(' ');
            2
        } else if rest.starts_with("//") && open == 0 {
            rest.find(['\n', '\r']).unwrap_or(rest.len())
        } else {
            code.extend((open == 0).then_some(if first == '\r' { '\n' } else { first }));
            first.len_utf8()
        };
        rest = &rest[len..];
    }
    code
}
