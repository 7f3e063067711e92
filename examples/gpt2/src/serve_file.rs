//! The command line's `--prompts`: serving the prompts of a file, and timing that.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write, stdout};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpt2::{Checkpoint, Model, pages_for};

use crate::Options;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The prompts of a file.
pub(crate) struct Prompts {
    /// The number and the tokens of each line that the model can take.
    lines: Vec<(usize, Vec<u32>)>,
    /// How many other lines there are, apart from empty ones.
    refused: usize,
}

fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is over the limit of 16 MiB; split it");
    // This follows a byte order mark, if there is one.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not text; save it as UTF-8");
    Ok(text.into_owned())
}

fn report_failure(line: usize, error: &anyhow::Error) {
    eprintln!("error: line {line}: {error:#}");
}

impl Prompts {
    /// Reads a prompt from each line that is not empty, and reports those that the model refuses.
    pub(crate) fn read(path: &Path, checkpoint: &Checkpoint, count: usize) -> Result<Self> {
        let text = read_text(path).with_context(|| format!("cannot load {}", path.display()))?;
        let mut prompts = Self { lines: Vec::new(), refused: 0 };
        for (line, prompt) in (1..).zip(text.lines()).filter(|(_, prompt)| !prompt.is_empty()) {
            match checkpoint.encode(prompt, count) {
                Ok(tokens) => prompts.lines.push((line, tokens)),
                Err(error) => {
                    report_failure(line, &error);
                    prompts.refused += 1;
                }
            }
        }
        ensure!(!prompts.lines.is_empty(), "{} has no prompt to continue", path.display());
        Ok(prompts)
    }

    /// The pages with which no prompt of a batch has to wait for any.
    fn pages(&self, batch: usize, count: usize) -> usize {
        let mut needs: Vec<_> =
            self.lines.iter().map(|(_, it)| pages_for(it.len(), count)).collect();
        needs.sort_unstable();
        needs.iter().rev().take(batch).sum()
    }
}

/// The figures of one pass over the prompts.
#[derive(Default)]
struct Pass {
    new_tokens: usize,
    steps: usize,
    /// The time of all the steps, including those that read the prompts.
    time: Duration,
}

impl Pass {
    /// Prints the figures, and returns the tokens per second.
    fn report(&self, batch: usize) -> f64 {
        let Self { new_tokens, steps, time } = self;
        let rate = *new_tokens as f64 / time.as_secs_f64();
        eprintln!(
            "batch of {batch}: {new_tokens} new tokens in {steps} steps and {time:.2?}, \
             {rate:.1} tokens per second"
        );
        rate
    }
}

/// Serves the prompts, `batch` at a time. As each ends, `ended` is given its line's number and all
/// its tokens.
fn serve(
    model: &Model,
    prompts: &Prompts,
    options: &Options,
    batch: usize,
    mut ended: impl FnMut(usize, Result<Vec<u32>>) -> Result<()>,
) -> Result<Pass> {
    let pages = options.pages.unwrap_or_else(|| prompts.pages(batch, options.tokens));
    let mut server = model.serve(batch, pages)?;
    let mut unfinished = HashMap::new();
    for (line, prompt) in &prompts.lines {
        match server.submit(prompt, options.tokens) {
            Ok(id) => drop(unfinished.insert(id, (*line, prompt.clone()))),
            Err(error) => ended(*line, Err(error))?,
        }
    }
    let mut pass = Pass::default();
    while !server.is_idle() {
        let start = Instant::now();
        let events = server.step()?;
        pass.time += start.elapsed();
        pass.steps += 1;
        for event in events {
            let (line, mut tokens) =
                unfinished.remove(&event.request).expect("no event follows a request's last");
            if let Ok(choice) = &event.choice {
                tokens.push(choice.token);
                pass.new_tokens += 1;
            }
            if event.is_last {
                ended(line, event.choice.map(|_| tokens))?;
            } else {
                unfinished.insert(event.request, (line, tokens));
            }
        }
    }
    Ok(pass)
}

/// Prints each prompt's text as it ends, and then the speed. Fails at the end if any prompt has.
pub(crate) fn run(
    checkpoint: &Checkpoint,
    model: &Model,
    prompts: &Prompts,
    options: &Options,
) -> Result<()> {
    let mut finished = HashMap::new();
    let together = serve(model, prompts, options, options.batch, |line, outcome| {
        match outcome {
            Ok(tokens) => {
                let text = checkpoint.decode(&tokens)?;
                writeln!(stdout(), "{}", serde_json::json!({"line": line, "text": text}))?;
                finished.insert(line, tokens);
            }
            Err(error) => report_failure(line, &error),
        }
        Ok(())
    })?;
    let total = prompts.lines.len() + prompts.refused;
    ensure!(finished.len() == total, "{} of {total} prompts failed", total - finished.len());
    let rate = together.report(options.batch);

    if options.compare {
        let alone = serve(model, prompts, options, 1, |line, outcome| {
            ensure!(outcome? == finished[&line], "line {line} gets other tokens when it is alone");
            Ok(())
        })?;
        let ratio = rate / alone.report(1);
        eprintln!("batching: the same tokens, {ratio:.2}× as fast");
    }
    Ok(())
}
