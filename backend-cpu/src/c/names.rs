//! Sorts the words of a source that is to be merged: which are its own, and which belong to the
//! language, to its headers or to its flags. See Note [Merged sources].

use std::collections::{HashMap, HashSet};

use super::lex::{self, Token};

/// The keywords that mean the same in a merged source as in one that is compiled alone.
const KEYWORDS: &str = "auto break case char const continue default do double else enum float for \
    goto if inline int long register restrict return short signed sizeof static struct switch \
    typedef union unsigned void volatile while _Alignas _Alignof _Atomic _Bool _Complex _Float16 \
    _Generic _Noreturn _Static_assert __VA_ARGS__ __extension__ __imag__ __inline __inline__ \
    __int128 __real__ __restrict __restrict__ __typeof__";

/// The tokens that reach outside a source, or that show what its names and its position are.
const FORBIDDEN: &str = "# extern asm __asm __asm__ __attribute __attribute__ _Pragma __func__ \
    __FUNCTION__ __PRETTY_FUNCTION__ __builtin_FUNCTION __COUNTER__ __DATE__ __TIME__";

/// What merging has to do about a word.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Word {
    /// The word is the source's own, and gets a prefix.
    Own,
    /// The word is kept. No source can give it another meaning, as with a keyword or a header's
    /// type.
    Fixed,
    /// The word is kept, and may name a function or a variable. It must appear only inside
    /// functions, since a definition of it would be seen by the other sources.
    Shared,
    /// A source with this word is compiled alone.
    Forbidden,
}

/// The words that a source has not made itself.
pub(super) struct Names<'a>(HashMap<&'a str, Word>);

impl<'a> Names<'a> {
    /// Reads the preprocessor's output for some headers, which must include the definitions of all
    /// macros.
    pub(super) fn of_headers(preprocessed: &'a str) -> Option<Self> {
        let mut words = HashMap::new();
        // For each word, the macros whose expansion has it.
        let mut users: HashMap<&str, Vec<&str>> = HashMap::new();
        let mut macros = HashSet::new();
        for line in lex::lines(preprocessed)? {
            match lex::texts(&line)[..] {
                ["#", "define", name, ..] => {
                    macros.insert(name);
                    // A macro such as `INT64_C` pastes a suffix, but only ever to a number.
                    let is_constant = name.ends_with("_C") && name.contains("INT");
                    for word in expansion(&line[2..]).filter(|_| !is_constant) {
                        users.entry(word).or_default().push(name);
                    }
                }
                ["#", ..] => {}
                _ => {
                    let declared = line.iter().filter(|it| it.is_word()).map(|it| it.text);
                    let sort = |word| if is_type(word) { Word::Fixed } else { Word::Shared };
                    words.extend(declared.map(|word| (word, sort(word))));
                }
            }
        }
        words.extend(KEYWORDS.split(' ').chain(macros).map(|it| (it, Word::Fixed)));
        words.extend(FORBIDDEN.split(' ').map(|it| (it, Word::Forbidden)));
        let only_in_macros: Vec<_> = users.keys().filter(|it| !words.contains_key(*it)).collect();
        for &&word in &only_in_macros {
            words.insert(word, if is_builtin(word) { Word::Fixed } else { Word::Shared });
        }
        // A macro is as strict as the strictest word that it can expand to.
        let mut changed: Vec<_> = users.keys().copied().collect();
        while let Some(word) = changed.pop() {
            let kind = words[word];
            for &user in users.get(word).into_iter().flatten() {
                if words[user] < kind {
                    words.insert(user, kind);
                    changed.push(user);
                }
            }
        }
        // A source may have a word as its own if only macros that it cannot use have it too. One is
        // the `f` that `math.h` pastes to the names of functions.
        for word in only_in_macros {
            if users[word].iter().all(|user| words[user] == Word::Forbidden) {
                words.remove(word);
            }
        }
        Some(Self(words))
    }

    pub(super) fn sort(&self, word: &str) -> Word {
        let is_reserved = matches!(word.as_bytes(), [b'_', b'_' | b'A'..=b'Z', ..]);
        match self.0.get(word) {
            Some(&known) => known,
            None if is_builtin(word) => Word::Fixed,
            None if is_reserved => Word::Forbidden,
            None => Word::Own,
        }
    }
}

/// Whether a word of a standard header is the name of a type, such as `size_t` or `__m256`.
fn is_type(word: &str) -> bool {
    word.ends_with("_t")
        || ["__m128", "__m256", "__m512", "__mmask"].iter().any(|it| word.starts_with(it))
}

fn is_builtin(word: &str) -> bool {
    word.starts_with("__builtin_") || word.starts_with("__atomic_")
}

/// Returns the words and the `#` signs that a macro expands to, apart from its parameters.
/// `definition` starts with the macro's name.
fn expansion<'a>(definition: &[Token<'a>]) -> impl Iterator<Item = &'a str> {
    let name = definition[0];
    let rest = &definition[1..];
    let has_params = rest.first().is_some_and(|it| it.text == "(" && it.start == name.end());
    let params_len = rest.iter().position(|it| it.text == ")").filter(|_| has_params);
    let (params, body) = rest.split_at(params_len.unwrap_or(0));
    let words = body.iter().filter(|it| it.is_word() || it.text == "#").map(|it| it.text);
    words.filter(|&word| params.iter().all(|param| param.text != word))
}
