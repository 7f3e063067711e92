//! Splits C into the lines and tokens that the preprocessor sees, for the modules that merge
//! sources. Unlike `scan`, it keeps directives and says where each token is.

use super::scan::literal_len;

/// A word, a number, a literal, or one character of punctuation.
#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub(super) text: &'a str,
    /// Its offset in the code, in bytes.
    pub(super) start: usize,
}

impl Token<'_> {
    /// Whether the token is a keyword or a name.
    pub(super) fn is_word(self) -> bool {
        self.text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
    }

    pub(super) fn end(self) -> usize {
        self.start + self.text.len()
    }
}

fn is_in_word(it: char) -> bool {
    it.is_ascii_alphanumeric() || it == '_'
}

/// Returns the length of the number that `text` starts with, such as `1.e-5f`.
fn number_len(text: &str) -> usize {
    let continues = |&(at, it): &(usize, char)| {
        let is_exponent_sign =
            matches!(it, '+' | '-') && text[..at].ends_with(['e', 'E', 'p', 'P']);
        is_in_word(it) || it == '.' || is_exponent_sign
    };
    text.char_indices().take_while(continues).count()
}

/// Returns the tokens of each line that has any. A comment, or a backslash at the end of a line,
/// continues the line. Returns `None` if a comment is left open.
pub(super) fn lines(code: &str) -> Option<Vec<Vec<Token<'_>>>> {
    let mut lines = Vec::new();
    let mut line = Vec::new();
    let mut start = 0;
    while let Some(first) = code[start..].chars().next() {
        let rest = &code[start..];
        let (len, keep) = match first {
            '/' if rest.starts_with("//") => (rest.find('\n').unwrap_or(rest.len()), false),
            '/' if rest.starts_with("/*") => (rest[2..].find("*/")? + 4, false),
            '\\' if rest.starts_with("\\\n") => (2, false),
            ' ' | '\t' | '\n' => (1, false),
            '"' | '\'' => (literal_len(rest, first), true),
            '0'..='9' => (number_len(rest), true),
            _ if is_in_word(first) => (rest.find(|it| !is_in_word(it)).unwrap_or(rest.len()), true),
            _ => (first.len_utf8(), true),
        };
        if keep {
            line.push(Token { text: &rest[..len], start });
        } else if first == '\n' {
            lines.push(std::mem::take(&mut line));
        }
        start += len;
    }
    lines.push(line);
    lines.retain(|line| !line.is_empty());
    Some(lines)
}

/// Returns the text of each of `tokens`, to match against patterns.
pub(super) fn texts<'a>(tokens: &[Token<'a>]) -> Vec<&'a str> {
    tokens.iter().map(|token| token.text).collect()
}
