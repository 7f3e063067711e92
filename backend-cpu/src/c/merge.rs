//! Rewrites sources so that many can be compiled as one file, and still mean what they mean alone.
//!
//! Note [Merged sources]: a small kernel takes less time to compile than the compiler takes to
//! start, read headers and link. So sources with the same flags and the same standard headers are
//! joined into one file. To keep them apart, every word of a source gets a prefix of that source's
//! own, unless the language, the headers or the flags give the word a meaning. That covers
//! functions, variables, types, tags and macros alike, and needs no understanding of declarations.
//!
//! Renaming is faithful only if the source cannot observe its own names, and isolates it only if it
//! cannot change the meaning of a word that is kept. This module accepts just the plain C for which
//! both are evident, and any other source is compiled alone. Where a prefix is put on a word that
//! needed none, the word is undeclared, so the build fails and `batch` splits it.

use std::collections::HashSet;

use super::lex::{self, Token};
use super::names::{Names, Word};
use super::scan;

/// The most bytes of a source that is merged. A larger one gains little, and is better compiled on
/// a core of its own.
const MAX_BYTES: usize = 32 << 10;

/// The headers that a merged source may include. They define no variable that sources would share.
const HEADERS: &str = "arm_neon complex float immintrin limits math stdalign stdbool stddef stdint \
    stdio stdlib string";

/// The attributes that change no result of another source. `const` and `pure` are not among them: on
/// a declaration of a library's function, even a local one, they would apply to every source's calls.
const ATTRIBUTES: &str = "aligned always_inline cold fallthrough flatten hot may_alias noinline \
    packed unused vector_size";

fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|it| it == word)
}

/// A source, cut after the `#include` lines that it begins with.
pub(super) struct Parts {
    /// Those lines, in a normal form.
    pub(super) includes: String,
    /// The rest. Empty lines take the place of the includes, so that `__LINE__` is unchanged.
    body: String,
}

impl Parts {
    /// Returns `None` for a source that is too large, or is spelt in a way that `lex` would
    /// misread.
    pub(super) fn of(code: &str) -> Option<Self> {
        let code = (code.len() <= MAX_BYTES).then(|| code.replace("\r\n", "\n"))?;
        // These are digraphs, trigraphs, and characters that compilers may take for a line's end or
        // for white space.
        let rare = ["<%", "%>", "<:", ":>", "%:", "??", "\r", "\0", "\x0b", "\x0c"];
        // A backslash that ends a line may join two words, or continue a comment.
        let joins_safely = |line: &str| {
            !line.trim_end().ends_with('\\') || (line.ends_with(" \\") && !line.contains("//"))
        };
        if rare.iter().any(|it| code.contains(it)) || !code.lines().all(joins_safely) {
            return None;
        }
        let mut includes = String::new();
        let mut end = 0;
        for line in lex::lines(&code)? {
            let ["#", "include", "<", name, ".", "h", ">"] = lex::texts(&line)[..] else { break };
            let header = &code[line[2].start..line[6].end()];
            (is_among(HEADERS, name) && header == format!("<{name}.h>")).then_some(())?;
            includes += &format!("#include {header}\n");
            end = line[6].end();
        }
        let body = "\n".repeat(code[..end].matches('\n').count()) + &code[end..];
        Some(Self { includes, body })
    }
}

/// A source that can be merged with others that have the same includes and flags.
pub(super) struct Mergeable {
    body: String,
    /// The offset in `body` of each word that gets a prefix, in rising order.
    own_words: Vec<usize>,
    /// The name of the entry function, without a prefix.
    pub(super) entry: String,
}

impl Mergeable {
    /// Returns `None` if the source has to be compiled alone. `names` are those of its includes and
    /// flags, and `entry` is the function that the user has named, if any.
    pub(super) fn new(parts: &Parts, entry: Option<&str>, names: &Names<'_>) -> Option<Self> {
        let body = &parts.body;
        let entry = scan::find_entry(body, entry).ok()?.name;
        let mut words = Words { names, uses: Vec::new() };
        let mut macros = HashSet::new();
        let mut code = Vec::new();
        for line in lex::lines(body)? {
            match lex::texts(&line)[..] {
                ["#", "pragma", "GCC", "ivdep"] => {}
                ["#", "pragma", "GCC", "unroll", _] if !line[4].is_word() => {}
                ["#", "define" | "undef", name, ..] => {
                    (names.sort(name) == Word::Own && !is_attribute(name)).then_some(())?;
                    macros.insert(name);
                    words.read(&line[2..], Place::Macro)?;
                }
                ["#", ..] => return None,
                _ => code.extend(line),
            }
        }
        words.read(&code, Place::TopLevel)?;

        let uses = words.uses;
        let has_shared = |place| uses.iter().any(|it| it.word == Word::Shared && it.place == place);
        let expands_at_top_level =
            uses.iter().any(|it| it.place == Place::TopLevel && macros.contains(it.token.text));
        if has_shared(Place::TopLevel) || (has_shared(Place::Macro) && expands_at_top_level) {
            return None;
        }
        let own = uses.iter().filter(|it| it.word == Word::Own);
        // A function that the source only declares is a library's, and must keep its name.
        let functions = scan::function_names(body);
        let is_defined = |name| macros.contains(name) || functions.contains(&name);
        if own.clone().any(|it| it.is_called && !is_defined(it.token.text)) {
            return None;
        }
        let mut own_words: Vec<_> = own.map(|it| it.token.start).collect();
        own_words.sort_unstable();
        Some(Self { body: body.clone(), own_words, entry })
    }

    /// Returns the source without its includes, and with `prefix` before each of its own words.
    pub(super) fn renamed(&self, prefix: &str) -> String {
        let mut text = String::new();
        let mut copied = 0;
        for &start in &self.own_words {
            text += &self.body[copied..start];
            text += prefix;
            copied = start;
        }
        text + &self.body[copied..]
    }
}

fn is_attribute(word: &str) -> bool {
    is_among(ATTRIBUTES, word.trim_matches('_'))
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// Outside every function's body and macro's definition.
    TopLevel,
    Function,
    Macro,
}

/// One occurrence of a word.
struct Use<'a> {
    token: Token<'a>,
    word: Word,
    place: Place,
    /// Whether a parenthesis follows it.
    is_called: bool,
}

/// Collects the words of a source.
struct Words<'a, 'n> {
    names: &'n Names<'n>,
    uses: Vec<Use<'a>>,
}

impl<'a> Words<'a, '_> {
    /// Notes each word of `tokens`, which lie in the place `outer`. Returns `None` if a token rules
    /// out merging, or if the brackets do not balance.
    fn read(&mut self, tokens: &[Token<'a>], outer: Place) -> Option<()> {
        let text_at = |index: usize| tokens.get(index).map_or("", |it| it.text);
        let mut place = outer;
        // The brackets that have to be closed, outermost first.
        let mut open = Vec::new();
        // While in an attribute, how many brackets were open before it.
        let mut attribute_depth = None;
        // The index of the parenthesis that last ended anything but an attribute.
        let mut last_parenthesis = None;
        for (index, &token) in tokens.iter().enumerate() {
            let next = text_at(index + 1);
            match token.text {
                // This begins an attribute in C23's syntax.
                "[" if next == "[" => return None,
                "(" => open.push(")"),
                "[" => open.push("]"),
                "{" => {
                    let follows_params = last_parenthesis.is_some_and(|it| it + 1 == index);
                    if place == Place::TopLevel && open.is_empty() && follows_params {
                        place = Place::Function;
                    }
                    open.push("}");
                }
                ")" | "]" | "}" => {
                    (open.pop()? == token.text).then_some(())?;
                    let ends_attribute = attribute_depth.take_if(|it| *it == open.len()).is_some();
                    if token.text == ")" && !ends_attribute {
                        last_parenthesis = Some(index);
                    }
                    if open.is_empty() {
                        place = outer;
                    }
                }
                "__attribute__" => {
                    let is_plain = [next, text_at(index + 2)] == ["("; 2];
                    (is_plain && attribute_depth.replace(open.len()).is_none()).then_some(())?;
                }
                // A word before a quote may make it a raw string, and a number may continue past
                // one.
                text if next.starts_with(['"', '\''])
                    && token.end() == tokens[index + 1].start
                    && text.ends_with(|last: char| last.is_alphanumeric()) =>
                {
                    return None;
                }
                text if token.is_word()
                    && attribute_depth.is_some_and(|it| it + 2 == open.len()) =>
                {
                    is_attribute(text).then_some(())?;
                }
                text if token.is_word() => {
                    let word = Some(self.names.sort(text)).filter(|&it| it != Word::Forbidden)?;
                    self.uses.push(Use { token, word, place, is_called: next == "(" });
                }
                "#" | "$" | "\\" => return None,
                text => text.starts_with(|first: char| first.is_ascii_graphic()).then_some(())?,
            }
        }
        open.is_empty().then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a preprocessor might make of some headers and flags.
    const PREPROCESSED: &str = "typedef long size_t; float sqrtf(float);
        #define REAL float\n#define ROOT sqrtf\n#define QUOTE(x) #x\n#define TEXT(x) QUOTE(x)\n";

    /// Renames `before`, an entry that has `inside` as its body, and nothing else.
    fn renamed(before: &str, inside: &str) -> Option<String> {
        let code = format!("{before}\nvoid f(size_t b, size_t e) {{ {inside} }}");
        let names = Names::of_headers(PREPROCESSED).unwrap();
        Some(Mergeable::new(&Parts::of(&code)?, Some("f"), &names)?.renamed("p_"))
    }

    #[test]
    fn a_sources_own_words_get_the_prefix_and_its_lines_keep_their_numbers() {
        let before = "// x\n#include <math.h>\n#define N(x) x\n\
                      typedef REAL v __attribute__((aligned(N(8))));";
        assert_eq!(
            renamed(before, "REAL x = ROOT(1.e-5f) + sizeof \"x\"; /* x */").unwrap(),
            "\n\n#define p_N(p_x) p_x\ntypedef REAL p_v __attribute__((aligned(p_N(8))));\n\
             void p_f(size_t p_b, size_t p_e) { REAL p_x = ROOT(1.e-5f) + sizeof \"x\"; /* x */ }"
        );
    }

    #[test]
    fn a_source_that_could_reach_another_or_see_its_prefix_stays_alone() {
        let at_top_level = [
            "#include \"own.h\"",
            "#include <assert.h>",
            "int x;\n#include <math.h>",
            "#if 1\n#endif",
            "#pragma pack(1)",
            "#define sqrtf(x) 0",
            "#undef REAL",
            "#define NAME(x) #x",
            "#define JOIN(x, y) x ## y",
            "#define OPEN {",
            "#define hot cold",
            "%:define sqrtf 0",
            "float sqrtf(float x) { return 0; }",
            "float ROOT(float x) { return 0; }",
            "#define MINE sqrtf\nfloat MINE(float x) { return 0; }",
            "enum __attribute__((packed)) { sqrtf };",
            "float cosf(float);",
            "extern int x;",
            "__attribute__((constructor)) static void early(void) {}",
            "[[gnu::constructor]] static void early(void) {}",
            "int lo\\\nng;",
            "// a comment \\\nint x;",
            "int é;",
        ];
        for code in at_top_level {
            assert_eq!(renamed(code, ""), None, "{code}");
        }
        for code in ["__func__;", "TEXT(b);", "__COUNTER__;", "asm(\"\");", "R\"(\")\";", "} /*"] {
            assert_eq!(renamed("", code), None, "{code}");
        }
        assert!(renamed("", "float sqrtf(float) __attribute__((unused));").is_some());
        assert_eq!(renamed("", "float sqrtf(float) __attribute__((const));"), None);
    }
}
