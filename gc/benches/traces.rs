//! Replays allocation traces through the pool and a model of PyTorch's allocator, and prints a table.
//! The traces are those of the folder that it is given, or else the seeded ones of the tests.
//! `--write FOLDER` saves one seeded trace of each kind there instead, for a GPU bundle to replay.

#[path = "../tests/traces/generate.rs"]
mod generate;
#[path = "../tests/traces/pytorch.rs"]
mod pytorch;
#[path = "../tests/traces/replay.rs"]
mod replay;
#[path = "../tests/traces/trace.rs"]
mod trace;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::pytorch::PyTorch;
use crate::replay::{
    Figures, MAX_CALLS_A_STEP, MAX_GROWABLE_RATIO, MAX_MEDIAN_PLAIN_RATIO, MAX_PLAIN_RATIO,
    measure, median, replay,
};
use crate::trace::{Event, Trace};

/// The folder's `.txt` and `.txt.xz` files, in the order of their names.
fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.to_string_lossy().to_lowercase();
        if name.ends_with(".txt") || name.ends_with(".txt.xz") {
            files.push(path);
        }
    }
    ensure!(!files.is_empty(), "it has no file that ends in .txt or .txt.xz");
    files.sort();
    Ok(files)
}

fn read(path: &Path) -> Result<Trace> {
    let stored = fs::read(path)?;
    if !path.extension().is_some_and(|it| it.eq_ignore_ascii_case("xz")) {
        return Trace::parse(&stored);
    }
    let mut text = Vec::new();
    lzma_rs::xz_decompress(&mut &stored[..], &mut text)?;
    Trace::parse(&text)
}

fn verdict(met: bool) -> &'static str {
    if met { "" } else { ", missed" }
}

/// `max_ratio` is the target, if the allocator has any.
fn cell(figures: &Figures, max_ratio: Option<f64>) -> String {
    let calls = figures.calls_a_step.map(|it| format!(" ({it:.2})")).unwrap_or_default();
    let few_calls = figures.calls_a_step.is_none_or(|it| it <= MAX_CALLS_A_STEP);
    let met = max_ratio.is_none_or(|most| figures.ratio <= most && few_calls);
    format!("{:.3}{calls}{}", figures.ratio, verdict(met))
}

/// Prints a trace's row, and returns its ratio on plain slabs.
fn row(name: &str, trace: &Trace) -> Result<f64> {
    let growable = measure(trace, true).context("on growable slabs")?;
    let plain = measure(trace, false).context("on plain slabs")?;
    println!(
        "| {name} | {} | {} | {} |",
        cell(&growable, Some(MAX_GROWABLE_RATIO)),
        cell(&plain, Some(MAX_PLAIN_RATIO)),
        cell(&replay(trace, PyTorch::default())?, None),
    );
    Ok(plain.ratio)
}

fn write_seeded(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    for (name, trace) in generate::all().filter(|(name, _)| name.ends_with("-1")) {
        // A freed id is used again, so that the text repeats and compresses well.
        let mut ids = Vec::new();
        let mut unused: Vec<_> = (0..trace.events.len()).rev().collect();
        let mut text = String::new();
        for event in &trace.events {
            text += &match *event {
                Event::Allocate(bytes) => {
                    let id = unused.pop().expect("there is an id for each event");
                    ids.push(id);
                    format!("a {id} {bytes}\n")
                }
                Event::Free(block) => {
                    unused.push(ids[block]);
                    format!("f {}\n", ids[block])
                }
                Event::EndStep => "s\n".to_owned(),
                Event::EndWarmUp => "w\n".to_owned(),
            };
        }
        ensure!(Trace::parse(text.as_bytes())?.events == trace.events, "{name} reads back wrongly");
        fs::write(folder.join(name + ".txt"), text)?;
    }
    Ok(())
}

fn main() -> Result<()> {
    if let Some(folder) = env::args_os().skip_while(|it| it != "--write").nth(1) {
        return write_seeded(Path::new(&folder));
    }
    // Cargo adds `--bench`.
    let folder = env::args_os().skip(1).find(|it| it != "--bench").map(PathBuf::from);
    let list = |it: PathBuf| files_in(&it).with_context(|| format!("cannot use {}", it.display()));
    let files = folder.map(list).transpose()?;
    println!(
        "\nPeak reserved over peak live bytes, and in brackets driver calls for each step after the \
         warm-up.\nThe pool's calls are the most of four runs: with and without a limit of 1.25 \
         times the live bytes,\nand with the device keeping up and 200 commands behind.\n\n\
         | Trace | Growable slabs | Plain slabs | A model of PyTorch's |\n|---|---|---|---|"
    );
    let from_file = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let name = name.trim_end_matches(".xz").trim_end_matches(".txt");
        read(path).and_then(|trace| row(name, &trace)).with_context(|| path.display().to_string())
    };
    let plain: Result<Vec<f64>> = match files {
        Some(files) => files.iter().map(from_file).collect(),
        None => generate::all().map(|(name, trace)| row(&name, &trace)).collect(),
    };
    let median = median(plain?);
    println!(
        "| Target | ≤ {MAX_GROWABLE_RATIO} ({MAX_CALLS_A_STEP}) \
         | ≤ {MAX_PLAIN_RATIO} ({MAX_CALLS_A_STEP}) | |\n\n\
         The median on plain slabs is {median:.3} (target ≤ {MAX_MEDIAN_PLAIN_RATIO}{}).",
        verdict(median <= MAX_MEDIAN_PLAIN_RATIO)
    );
    Ok(())
}
