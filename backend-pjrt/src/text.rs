//! Looks through a module's text for what is known to crash XLA: deep nesting, recursion, a
//! function with no body, and a tensor whose size overflows.
//!
//! This is no parser. It recognises a few patterns of tokens, and leaves the rest to the plugin.

use std::borrow::Cow;
use std::collections::HashMap;

use ebbtide_runtime_core::{Result, ensure};

use crate::tokens::Token::{self, Mark, Reference, Symbol, Text, Word};
use crate::tokens::{tokens, unescape};

/// The limit on the nesting of brackets, and on that of calls. MLIR's parser recurses for each
/// bracket and XLA for each call, so deep nesting overflows the stack.
const MOST_NESTING: usize = 200;
/// The limit on a tensor's elements. With the widest dtype, of 16 bytes, its size still fits an
/// `i64`.
const MOST_ELEMENTS: u64 = i64::MAX as u64 / 16;

/// Each token as the last of three, after the two that come before it.
fn triples(text: &[u8]) -> impl Iterator<Item = [Token<'_>; 3]> {
    tokens(text).scan([Mark(0); 3], |last, token| {
        *last = [last[1], last[2], token];
        Some(*last)
    })
}

/// Finds each place where the text says `name = 12`, and yields the numbers.
pub(crate) fn numbers(text: &[u8], name: &str) -> impl Iterator<Item = usize> {
    triples(text).filter_map(move |triple| match triple {
        [key, Mark(b'='), Word(digits)] if key.is(name) => match digits.strip_prefix(b"0x") {
            Some(hex) => usize::from_str_radix(str::from_utf8(hex).ok()?, 16).ok(),
            None => str::from_utf8(digits).ok()?.parse().ok(),
        },
        _ => None,
    })
}

pub(crate) fn check(text: &[u8]) -> Result<()> {
    check_sizes(text)?;
    check_calls(&functions(text)?)
}

/// Checks the number of elements of each type such as `tensor<2x3xf32>`.
fn check_sizes(text: &[u8]) -> Result<()> {
    let mut all = tokens(text);
    while all.any(|token| token == Word(b"tensor")) {
        let mut rest = all.clone();
        if rest.next() != Some(Mark(b'<')) {
            continue;
        }
        // There may be spaces between the dimensions.
        let words = rest.map_while(|token| match token {
            Word(word) => Some(word),
            Mark(b'?') => Some(&b"1"[..]),
            _ => None,
        });
        let mut size = 1u64;
        let mut dim = 0u64;
        for &byte in words.flatten() {
            match byte {
                b'0'..=b'9' => dim = dim.saturating_mul(10).saturating_add((byte - b'0').into()),
                b'x' => size = size.saturating_mul(std::mem::take(&mut dim).max(1)),
                _ => break,
            }
        }
        ensure!(
            size <= MOST_ELEMENTS,
            LimitExceeded,
            "the size of one of the module's tensors overflows {MOST_ELEMENTS} elements"
        );
    }
    Ok(())
}

/// What has been seen of one function of the module.
struct Function<'a> {
    name: Option<Cow<'a, [u8]>>,
    /// Whether it is in MLIR's generic form, `"func.func"() (…)`, where its name is an attribute.
    is_generic: bool,
    /// How many brackets are open where the function starts.
    depth: usize,
    /// Whether its body has a return operation.
    returns: bool,
    /// The symbols that it mentions. All of them count as calls, because any attribute may name a
    /// function to call.
    mentions: Vec<Cow<'a, [u8]>>,
}

impl<'a> Function<'a> {
    /// Takes in the last token of `triple`. `brackets` lists the brackets that are open at that
    /// token, each as the token before the bracket and then the bracket itself.
    fn note(&mut self, triple: [Token<'a>; 3], brackets: &[[Token<'a>; 2]]) {
        let inside = brackets.get(self.depth..).unwrap_or_default();
        let in_body = match inside {
            [[before, Mark(b'{')]] => !self.is_generic && *before != Word(b"attributes"),
            [[_, Mark(b'(')], [_, Mark(b'{')]] => self.is_generic,
            _ => false,
        };
        let in_own_attributes = matches!(inside, [[_, Mark(b'{')]] | [[_, Mark(b'<')], _]);
        match triple {
            [_, _, Symbol(name)] if !self.is_generic && self.name.is_none() => {
                self.name = Some(unescape(name));
            }
            [key, Mark(b'='), Text(name)] if in_own_attributes && key.is("sym_name") => {
                self.name.get_or_insert_with(|| unescape(name));
            }
            // The target of a custom call is no function of the module.
            [_, Word(operation), Symbol(_)] if operation.ends_with(b".custom_call") => {}
            [_, _, Symbol(name)] => self.mentions.push(unescape(name)),
            [_, _, token] if in_body => {
                let names = ["return", "func.return", "stablehlo.return", "mhlo.return"];
                self.returns |= names.iter().any(|name| token.is(name));
            }
            _ => {}
        }
    }
}

/// Finds the functions, and checks the nesting of brackets on the way.
fn functions(text: &[u8]) -> Result<Vec<Function<'_>>> {
    let mut functions = Vec::<Function<'_>>::new();
    let mut brackets = Vec::new();
    // A line such as `#f = @main` defines an alias, which later stands for that symbol or text.
    let mut aliases = HashMap::new();
    for [earlier, before, token] in triples(text) {
        let token = match token {
            Reference(name) => aliases.get(name).copied().unwrap_or(token),
            _ => token,
        };
        let mut begin = |is_generic| {
            let depth = brackets.len();
            let mentions = Vec::new();
            functions.push(Function { name: None, is_generic, depth, returns: false, mentions });
        };
        match [earlier, before, token] {
            [Reference(name), Mark(b'='), Symbol(_) | Text(_)] if name.starts_with(b"#") => {
                aliases.insert(name, token);
                continue;
            }
            [_, Word(b"func.func"), Word(_) | Symbol(_)] => begin(false),
            [_, Text(_), Mark(b'(')] if before.is("func.func") => begin(true),
            _ => {}
        }
        match (token, functions.last_mut()) {
            (Mark(b'(' | b'[' | b'{' | b'<'), _) => brackets.push([before, token]),
            // A `>` closes only a `<`. In a comparison such as `>=` it closes nothing.
            (Mark(b'>'), _) => _ = brackets.pop_if(|[_, open]| *open == Mark(b'<')),
            (Mark(b')' | b']' | b'}'), _) => _ = brackets.pop(),
            (_, Some(function)) => function.note([earlier, before, token], &brackets),
            _ => {}
        }
        ensure!(
            brackets.len() <= MOST_NESTING,
            LimitExceeded,
            "the module's brackets nest more than {MOST_NESTING} deep, which is the limit"
        );
    }
    Ok(functions)
}

/// For each function's name, the names of those that it may call.
type CallGraph<'a> = HashMap<&'a [u8], Vec<&'a [u8]>>;

/// Checks that every function has a body, and that calls neither recurse nor nest too deeply.
fn check_calls(functions: &[Function<'_>]) -> Result<()> {
    let mut calls = CallGraph::new();
    for Function { name, returns, mentions, .. } in functions {
        let Some(name) = name else { continue };
        ensure!(
            *returns,
            Compile,
            "the function @{:.80} has no body, or no return",
            String::from_utf8_lossy(name)
        );
        calls.insert(name, mentions.iter().map(|it| &**it).collect());
    }
    let mut heights = HashMap::new();
    let mut names = functions.iter().filter_map(|it| it.name.as_deref());
    names.try_for_each(|name| height(name, &calls, &mut heights, 0).map(drop))
}

/// Returns the length of the longest chain of calls that starts at `name`, which was itself reached
/// through `depth` calls. `heights` remembers the results. It holds `None` for a function that is
/// still being measured, so meeting such a function again means recursion.
fn height<'a>(
    name: &'a [u8],
    calls: &CallGraph<'a>,
    heights: &mut HashMap<&'a [u8], Option<usize>>,
    depth: usize,
) -> Result<usize> {
    let known = heights.get(name).copied();
    ensure!(
        known != Some(None),
        Compile,
        "XLA cannot compile the recursion in @{:.80}; use a while loop",
        String::from_utf8_lossy(name)
    );
    let mut most = known.flatten().unwrap_or(0);
    ensure!(
        depth + most <= MOST_NESTING,
        LimitExceeded,
        "the module's calls nest more than {MOST_NESTING} deep, which is the limit"
    );
    if known.is_none() {
        heights.insert(name, None);
        for callee in calls.get(name).into_iter().flatten() {
            most = most.max(1 + height(callee, calls, heights, depth + 1)?);
        }
        heights.insert(name, Some(most));
    }
    Ok(most)
}
