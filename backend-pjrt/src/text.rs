//! Looking through a module's text for what crashes XLA. This parses nothing: what it cannot
//! recognise is left to the plugin.

use std::collections::HashMap;

use ebbtide_runtime_core::{Result, ensure};

/// MLIR's parser uses the stack for each bracket, and XLA for each call.
const MOST_NESTING: usize = 200;
/// So that the bytes of the widest dtype can be counted.
const MOST_ELEMENTS: u64 = i64::MAX as u64 / 16;

/// Where each `mark` in `bytes` ends.
fn ends<'a>(bytes: &'a [u8], mark: &'a str) -> impl Iterator<Item = usize> + 'a {
    let places = bytes.windows(mark.len()).enumerate();
    places.filter(|(_, it)| *it == mark.as_bytes()).map(|(at, _)| at + mark.len())
}

/// What follows the first `mark` in `bytes`.
pub(crate) fn behind<'a>(bytes: &'a [u8], mark: &str) -> Option<&'a [u8]> {
    ends(bytes, mark).next().map(|at| &bytes[at..])
}

fn leading(text: &[u8], belongs: impl Fn(&u8) -> bool) -> &str {
    let len = text.iter().take_while(|it| belongs(it)).count();
    str::from_utf8(&text[..len]).unwrap_or_default()
}

fn is_in_name(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_.$".contains(byte)
}

/// The number in the first `name = 12`.
pub(crate) fn attribute(text: &[u8], name: &str) -> Option<usize> {
    let value = behind(text, name)?.trim_ascii_start().strip_prefix(b"=")?.trim_ascii_start();
    leading(value, u8::is_ascii_digit).parse().ok()
}

/// The text without comments and arrows, and with each string spelt as a plain name.
pub(crate) fn skeleton(text: &[u8]) -> Vec<u8> {
    let (mut kept, mut bytes, mut quoted) = (Vec::new(), text.iter().copied().peekable(), false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => quoted = !quoted,
            _ if quoted && !is_in_name(&byte) => {
                let byte = if byte == b'\\' { bytes.next().unwrap_or(byte) } else { byte };
                kept.extend([b'$', b'a' + byte / 16, b'a' + byte % 16]);
            }
            b'/' if bytes.peek() == Some(&b'/') => kept.extend(bytes.find(|&it| it == b'\n')),
            b'-' if bytes.next_if_eq(&b'>').is_some() => {}
            _ => kept.push(byte),
        }
    }
    kept
}

/// Checks a [`skeleton`].
pub(crate) fn check(text: &[u8]) -> Result<()> {
    check_brackets(text)?;
    check_sizes(text)?;
    check_calls(text)
}

fn check_brackets(text: &[u8]) -> Result<()> {
    let mut depth = 0usize;
    for byte in text {
        match byte {
            b'(' | b'[' | b'{' | b'<' => depth += 1,
            b')' | b']' | b'}' | b'>' => depth = depth.saturating_sub(1),
            _ => continue,
        }
        ensure!(
            depth <= MOST_NESTING,
            LimitExceeded,
            "the module's brackets nest more than {MOST_NESTING} deep, which is the limit"
        );
    }
    Ok(())
}

fn check_sizes(text: &[u8]) -> Result<()> {
    for at in ends(text, "tensor<") {
        let dims = leading(&text[at..], |it| it.is_ascii_digit() || b"x?".contains(it));
        let known = dims.split('x').filter_map(|dim| dim.parse::<u64>().ok());
        ensure!(
            known.fold(1, |size: u64, dim| size.saturating_mul(dim.max(1))) <= MOST_ELEMENTS,
            LimitExceeded,
            "the size of the module's tensor<{dims:.80}…> overflows {MOST_ELEMENTS} elements"
        );
    }
    Ok(())
}

/// The name in a leading `@name`.
fn symbol(text: &[u8]) -> Option<&str> {
    Some(leading(text.trim_ascii_start().strip_prefix(b"@")?, is_in_name))
}

type Calls<'a> = HashMap<&'a str, Vec<&'a str>>;

fn check_calls(text: &[u8]) -> Result<()> {
    let function = |at: usize| {
        let rest = text[at..].trim_ascii_start();
        Some((at, symbol(&rest[leading(rest, u8::is_ascii_alphabetic).len()..])?))
    };
    let starts: Vec<_> = ends(text, "func.func ").filter_map(function).collect();
    let mut calls = Calls::new();
    for (index, &(start, name)) in starts.iter().enumerate() {
        let body = &text[start..starts.get(index + 1).map_or(text.len(), |next| next.0)];
        ensure!(
            behind(body, "return").is_some(),
            Compile,
            "the function @{name:.80} has no body, or no return"
        );
        let plain = ends(body, "call").filter(|&at| !body[..at].ends_with(b"_call"));
        let generic = ends(body, "callee").filter_map(|at| {
            Some(body.len() - body[at..].trim_ascii_start().strip_prefix(b"=")?.len())
        });
        let plain = plain.chain(generic);
        calls.insert(name, plain.filter_map(|at| symbol(&body[at..])).collect());
    }
    let mut heights = HashMap::new();
    starts.iter().try_for_each(|it| height(it.1, &calls, &mut heights, 0).map(drop))
}

/// The longest chain of calls from `name`, which is reached through `depth` calls. A function that
/// is being measured has no height yet.
fn height<'a>(
    name: &'a str,
    calls: &Calls<'a>,
    heights: &mut HashMap<&'a str, Option<usize>>,
    depth: usize,
) -> Result<usize> {
    let known = heights.get(name).copied();
    ensure!(
        known != Some(None),
        Compile,
        "XLA cannot compile the recursion in @{name:.80}; use a while loop"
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
