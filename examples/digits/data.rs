//! Reads digits from a CSV file. It accepts the encodings, separators and headings that people and
//! spreadsheets commonly save.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

pub(crate) const PIXELS: usize = 64;
pub(crate) const CLASSES: usize = 10;
pub(crate) const BUNDLED: &[u8] = include_bytes!("digits.csv");

const MAX_BYTES: u64 = 256 << 20;
/// What a header may call the column of labels, in any letter case.
const LABEL_NAMES: [&str; 6] = ["label", "labels", "target", "class", "digit", "y"];
const ADVICE: &str = "if it is not in the last column, add a header that calls its column `label`";

/// What a header says of the columns.
#[derive(Clone, Copy, Default)]
struct Layout {
    /// Whether a column of row numbers comes first, as pandas saves it.
    has_index: bool,
    /// The label's place among the other columns, if the header names it.
    label: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Digit {
    pub(crate) pixels: [f32; PIXELS],
    pub(crate) label: u32,
}

pub(crate) fn read(path: &Path) -> Result<Vec<Digit>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than the limit of 256 MiB");
    parse(&bytes)
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Vec<Digit>> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    // The separator is the first candidate that occurs often enough in some line. The comma is
    // tried late, since in a file with another separator it may be the decimal mark.
    let separates =
        |&it: &u8| text.lines().any(|line| line.matches(char::from(it)).count() >= PIXELS / 2);
    let separator = b";\t|, ".iter().copied().find(separates).unwrap_or(b',');
    let mut reader = csv::ReaderBuilder::new();
    reader.delimiter(separator).has_headers(false).flexible(true);

    let mut digits = Vec::new();
    let mut layout = Layout::default();
    for record in reader.from_reader(text.as_bytes()).into_records() {
        let record = record?;
        let mut fields: Vec<_> =
            record.iter().map(|field| field.trim().trim_matches('"')).collect();
        if separator == b' ' {
            fields.retain(|field| !field.is_empty());
        }
        while fields.pop_if(|field| field.is_empty()).is_some() {}
        let line = || format!("line {}", record.position().map_or(0, csv::Position::line));
        if digits.is_empty() && is_heading(&fields) {
            // A row of units may follow the header.
            if layout.label.is_none() {
                layout = layout_of(&fields).with_context(line)?.unwrap_or(layout);
            }
        } else if !fields.is_empty() {
            digits.push(digit(&fields, layout).with_context(line)?);
        }
    }
    let count = digits.len();
    ensure!(
        count >= 5,
        "it has {count} rows of 64 pixel counts and a label; at least 5 are needed"
    );
    let zeros = digits.iter().filter(|it| it.label == 0).count();
    // The first pixel of a digit is always blank, and the last nearly always.
    let seems_label_first = digits.iter().any(|it| it.pixels[0] > 0.0) && 5 * zeros > 4 * count;
    ensure!(
        layout.label.is_some() || !seems_label_first,
        "the label is nearly always 0, like a corner's pixel; {ADVICE}"
    );
    if digits.iter().flat_map(|it| it.pixels).all(|pixel| pixel <= 1.0) {
        digits.iter_mut().flat_map(|it| &mut it.pixels).for_each(|pixel| *pixel *= 16.0);
    }
    Ok(digits)
}

fn number(field: &str) -> Option<f32> {
    field.replace(',', ".").parse().ok()
}

/// Whether a row is a heading: at least half of it is not numbers, or it numbers the columns. A
/// data row with a typo is neither, so it is reported and not skipped.
fn is_heading(fields: &[&str]) -> bool {
    let numbers: Vec<_> = fields.iter().filter_map(|field| number(field)).collect();
    let counts_up = numbers.len() >= PIXELS && numbers.windows(2).all(|it| it[1] == it[0] + 1.0);
    2 * numbers.len() <= fields.len() || counts_up
}

/// The layout that `heading` gives, or `None` if it is a title and no header.
fn layout_of(heading: &[&str]) -> Result<Option<Layout>> {
    let has_index = heading.first() == Some(&"");
    // NumPy saves its header as a comment.
    let names = heading.iter().map(|it| it.trim_start_matches(['#', ' ']).to_lowercase());
    let names: Vec<_> = names.filter(|name| !name.is_empty()).collect();
    if names.len() != PIXELS + 1 {
        return Ok(None);
    }
    let is_label = |&column: &usize| LABEL_NAMES.contains(&&*names[column]);
    match (0..=PIXELS).filter(is_label).collect::<Vec<_>>()[..] {
        [column] => Ok(Some(Layout { has_index, label: Some(column) })),
        [] => Ok(Some(Layout { has_index, label: None })),
        _ => bail!("the header must call only one column `label`"),
    }
}

fn digit(fields: &[&str], layout: Layout) -> Result<Digit> {
    let mut columns: Vec<_> = (1..).zip(fields).skip(layout.has_index.into()).collect();
    let count = columns.len();
    ensure!(count == PIXELS + 1, "expected 64 pixel counts and a label, found {count} fields");
    let (_, label_field) = columns.remove(layout.label.unwrap_or(PIXELS));
    let mut pixels = [0.0; PIXELS];
    for ((column, field), pixel) in columns.into_iter().zip(&mut pixels) {
        *pixel = number(field).filter(|value| (0.0..=16.0).contains(value)).with_context(|| {
            format!("field {column} is {field:?}, not a pixel count from 0 to 16")
        })?;
    }
    let label = (0..CLASSES as u32).find(|&label| number(label_field) == Some(label as f32));
    let label = label.with_context(|| match layout.label {
        Some(_) => format!("the label {label_field:?} is not 0 to 9"),
        None => format!("the label {label_field:?} is not 0 to 9; {ADVICE}"),
    })?;
    Ok(Digit { pixels, label })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> String {
        str::from_utf8(BUNDLED).unwrap().lines().take(6).map(|line| format!("{line}\n")).collect()
    }

    fn label_first() -> String {
        let turn =
            |line: &str| format!("{},{}\n", &line[line.len() - 1..], &line[..line.len() - 2]);
        sample().lines().map(turn).collect()
    }

    #[test]
    fn other_spellings_give_the_same_digits() {
        let text = sample();
        let numbered = (0..=PIXELS).map(|it| it.to_string()).collect::<Vec<_>>().join(",");
        let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let label_first = label_first();
        let indexed: String =
            text.lines().enumerate().map(|(index, line)| format!("{index},{line}\n")).collect();
        let scale = |digit: Digit| {
            format!(
                "{},{}\n",
                digit.pixels.map(|it| (it / 16.0).to_string()).join(","),
                digit.label
            )
        };
        let spellings = [
            parse(text.as_bytes()).unwrap().into_iter().map(scale).collect(),
            format!("# label{}\n{label_first}", ",p".repeat(PIXELS)),
            format!("# label{}\n{label_first}", ",p".repeat(PIXELS)).replace(',', " "),
            format!("{}label\n{text}", "\"px 0, 0\",".repeat(PIXELS)),
            format!(",{}target\n{indexed}", "p,".repeat(PIXELS)),
            format!("{}number\n{text}", "p,".repeat(PIXELS)),
            format!("y{}\nclass of{}\n{label_first}", ",p".repeat(PIXELS), ",dots".repeat(PIXELS)),
            format!(",{numbered}\n{indexed}"),
            format!("Label{}\n\n{label_first}", ",pixel 1".repeat(PIXELS)),
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
            format!("Digits, 1998\n\n{}label\n{text},,,\n", "pixel,".repeat(PIXELS)),
            format!("{numbered}\n{}", text.replace('\n', ",\r")),
            text.replace(',', ",0;"),
            text.replace(',', "\t"),
            text.replace(',', "  "),
            text.replace(',', ".0, "),
        ];
        for bytes in spellings.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(parse(&bytes).unwrap(), parse(text.as_bytes()).unwrap());
        }
    }

    #[test]
    fn every_label_may_be_zero() {
        let text = sample().lines().next().unwrap().to_owned() + "\n";
        let digits = parse(text.repeat(5).as_bytes()).unwrap();
        assert_eq!(Vec::from_iter(digits.iter().map(|it| it.label)), [0; 5]);
    }

    #[test]
    fn a_bad_row_is_named_and_never_skipped() {
        let text = sample();
        let cases = [
            (text.replacen("13", "l3", 1), "line 1: field 4 is \"l3\""),
            (text.replacen("0", "#N/A", 1), "field 1 is \"#N/A\""),
            (text.replacen("13", "255", 1), "not a pixel count"),
            (text.replacen("13", "NaN", 1), "not a pixel count"),
            (text.replacen("13,", "", 1), "found 64 fields"),
            (text.replacen(",1\n", ",1.5\n", 1), "line 2: the label \"1.5\""),
            (format!("{text}total\n"), "line 7"),
            (format!("y,class{}\n{text}", ",p".repeat(63)), "line 1: the header must call"),
            (format!("kind{}\n{}", ",p".repeat(PIXELS), label_first()), "nearly always 0"),
            (label_first(), "nearly always 0"),
            (String::new(), "0 rows"),
        ];
        for (text, expected) in cases {
            let error = format!("{:#}", parse(text.as_bytes()).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
