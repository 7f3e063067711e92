//! Splits MLIR text into tokens as MLIR's own lexer does, so that the checks in `text` are not
//! misled by comments, strings or unusual spacing.

use std::borrow::Cow;
use std::iter;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token<'a> {
    /// A keyword, an operation's name, a number, or dimensions such as `4x4xf32`.
    Word(&'a [u8]),
    /// What lies between two quotes. Its escapes have not been resolved.
    Text(&'a [u8]),
    /// `@name` or `@"name"`, without the `@` and the quotes.
    Symbol(&'a [u8]),
    /// The name of a value, block, attribute or type, with its leading `%`, `^`, `#` or `!`.
    Reference(&'a [u8]),
    /// Any other byte. Spaces, comments and the arrow `->` make no token.
    Mark(u8),
}

impl Token<'_> {
    /// Whether the token is this name, bare or quoted.
    pub(crate) fn is(self, name: &str) -> bool {
        match self {
            Self::Word(word) => word == name.as_bytes(),
            // An escape has at most three bytes, so a longer text cannot match. That spares
            // unescaping the text of a constant, which may have millions.
            Self::Text(text) => text.len() <= 3 * name.len() && unescape(text) == name.as_bytes(),
            _ => false,
        }
    }
}

/// The bytes that a quoted text stands for.
pub(crate) fn unescape(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'\\') {
        return text.into();
    }
    let mut bytes = text.iter().copied();
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|it| it as u8);
    let next = || match bytes.next()? {
        b'\\' => match bytes.next()? {
            b'n' => Some(b'\n'),
            b't' => Some(b'\t'),
            first @ (b'\\' | b'"') => Some(first),
            first => Some(digit(first)? * 16 + digit(bytes.next()?)?),
        },
        plain => Some(plain),
    };
    iter::from_fn(next).collect()
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_.$".contains(&byte)
}

/// Splits a token off `rest`: its first `skipped` bytes, and then as many as `belongs` accepts.
fn take<'a>(rest: &mut &'a [u8], skipped: usize, belongs: impl Fn(u8) -> bool) -> &'a [u8] {
    let len = skipped + rest[skipped..].iter().take_while(|&&it| belongs(it)).count();
    let (taken, left) = rest.split_at(len);
    *rest = left;
    taken
}

/// Splits a quoted text off `rest`, and returns what lies between the quotes. `opening` is the
/// number of bytes up to and including the first quote.
fn take_quoted<'a>(rest: &mut &'a [u8], opening: usize) -> &'a [u8] {
    let mut end = opening;
    while let Some(&byte) = rest.get(end).filter(|&&it| it != b'"') {
        end += if byte == b'\\' { 2 } else { 1 };
    }
    let text = &rest[opening..end.min(rest.len())];
    *rest = rest.get(end + 1..).unwrap_or_default();
    text
}

/// The tokens of a text. Any bytes are accepted, valid MLIR or not.
pub(crate) fn tokens(mut rest: &[u8]) -> impl Iterator<Item = Token<'_>> + Clone {
    iter::from_fn(move || {
        loop {
            let text = &mut rest;
            match **text {
                [] => return None,
                [b'/', b'/', ..] => _ = take(text, 2, |it| it != b'\n' && it != b'\r'),
                [b'-', b'>', ..] => *text = &text[2..],
                [space, ..] if space.is_ascii_whitespace() => *text = &text[1..],
                [b'"', ..] => return Some(Token::Text(take_quoted(text, 1))),
                [b'@', b'"', ..] => return Some(Token::Symbol(take_quoted(text, 2))),
                [b'@', ..] => return Some(Token::Symbol(&take(text, 1, is_in_word)[1..])),
                [b'%' | b'^' | b'#' | b'!', ..] => {
                    return Some(Token::Reference(take(text, 1, |it| {
                        is_in_word(it) || it == b'-'
                    })));
                }
                [first, ..] if is_in_word(first) => {
                    return Some(Token::Word(take(text, 1, is_in_word)));
                }
                [mark, ..] => {
                    *text = &text[1..];
                    return Some(Token::Mark(mark));
                }
            }
        }
    })
}
