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
    let mut label_column = PIXELS;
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
            label_column = find_label(&fields).with_context(line)?.unwrap_or(label_column);
        } else if !fields.is_empty() {
            digits.push(digit(&fields, label_column).with_context(line)?);
        }
    }
    let count = digits.len();
    ensure!(
        count >= 5,
        "it has {count} rows of 64 pixel counts and a label; at least 5 are needed"
    );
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

/// The column of labels, if `heading` is a header that names the columns in words.
fn find_label(heading: &[&str]) -> Result<Option<usize>> {
    if heading.len() != PIXELS + 1 || heading.iter().all(|name| number(name).is_some()) {
        return Ok(None);
    }
    let is_label = |&column: &usize| LABEL_NAMES.contains(&&*heading[column].to_lowercase());
    match (0..=PIXELS).filter(is_label).collect::<Vec<_>>()[..] {
        [column] => Ok(Some(column)),
        _ => bail!("the header must call exactly one column `label`"),
    }
}

fn digit(fields: &[&str], label_column: usize) -> Result<Digit> {
    let count = fields.len();
    ensure!(count == PIXELS + 1, "expected 64 pixel counts and a label, found {count} fields");
    let mut pixels = [0.0; PIXELS];
    let counts = (1..).zip(fields).filter(|(column, _)| *column != label_column + 1);
    for ((column, field), pixel) in counts.zip(&mut pixels) {
        *pixel = number(field).filter(|value| (0.0..=16.0).contains(value)).with_context(|| {
            format!("field {column} is {field:?}, not a pixel count from 0 to 16")
        })?;
    }
    let field = fields[label_column];
    let label = (0..CLASSES as u32).find(|&label| number(field) == Some(label as f32));
    Ok(Digit {
        pixels,
        label: label.with_context(|| format!("the label {field:?} is not 0 to 9"))?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> String {
        str::from_utf8(BUNDLED).unwrap().lines().take(6).map(|line| format!("{line}\n")).collect()
    }

    #[test]
    fn other_spellings_give_the_same_digits() {
        let text = sample();
        let numbered = (0..=PIXELS).map(|it| it.to_string()).collect::<Vec<_>>().join(",");
        let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let label_first =
            |line: &str| format!("{},{}\n", &line[line.len() - 1..], &line[..line.len() - 2]);
        let label_first: String = text.lines().map(label_first).collect();
        let spellings = [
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
            (format!("kind{}\n{text}", ",p".repeat(PIXELS)), "line 1: the header must call"),
            (String::new(), "0 rows"),
        ];
        for (text, expected) in cases {
            let error = format!("{:#}", parse(text.as_bytes()).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
