//! The command line. See the README beside this package's manifest.

mod serve_file;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use ebbtide::{Bytes, Client, ErrorKind, MemoryStats, parse_size};
use gpt2::{Checkpoint, Files, Generation, Model};

use crate::serve_file::Prompts;

/// Continues a text with GPT-2's likeliest tokens.
///
/// The text goes to standard output, and the figures to standard error.
#[derive(Parser)]
#[command(name = "gpt2")]
struct Options {
    /// The text to continue
    #[arg(
        long,
        default_value = "The best thing about the sea is that",
        allow_hyphen_values = true
    )]
    prompt: String,
    /// Continue each line of this file, several at once, and print a line of JSON for each
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// The most prompts of the file that run at once
    #[arg(long, default_value_t = 8, requires = "prompts", conflicts_with = "prompt")]
    batch: usize,
    /// The size of their KV cache, in pages of 16 tokens [default: enough for a whole batch]
    #[arg(long, requires = "prompts", conflicts_with = "prompt")]
    pages: Option<usize>,
    /// Then run the file's prompts one at a time, and compare the tokens and the speed
    #[arg(long, requires = "prompts", conflicts_with = "prompt")]
    compare: bool,
    /// The most tokens to add
    #[arg(long, default_value_t = 32)]
    tokens: usize,
    /// One with config.json, tokenizer.json and model.safetensors [default: distilbert/distilgpt2,
    /// from the Hugging Face hub]
    #[arg(long)]
    folder: Option<PathBuf>,
    /// cpu, vulkan, cuda or gpu [default: the best available]
    #[arg(long)]
    platform: Option<String>,
    /// The most device memory to take, such as 156MiB
    #[arg(long, value_parser = parse_size, value_name = "SIZE")]
    memory_limit: Option<u64>,
    /// Move cold arrays to host memory when the device's runs short
    #[arg(long)]
    spill: bool,
}

impl Options {
    fn client(&self) -> ebbtide::Result<Client> {
        let mut builder = Client::builder().spill(self.spill);
        if let Some(platform) = &self.platform {
            builder = builder.platform(platform);
        }
        if let Some(bytes) = self.memory_limit {
            builder = builder.memory_limit(bytes);
        }
        builder.build()
    }
}

/// Prints the text as it grows. Returns the time that each token took.
fn print_generation(
    checkpoint: &Checkpoint,
    mut tokens: Vec<u32>,
    generation: Generation,
) -> Result<Vec<Duration>> {
    let mut out = stdout().lock();
    let mut printed = 0;
    let mut times = Vec::new();
    let mut start = Instant::now();
    for choice in generation {
        times.push(start.elapsed());
        tokens.push(choice?.token);
        let text = checkpoint.decode(&tokens)?;
        // A token may end in the middle of a UTF-8 character, which then decodes as a replacement
        // character. Hold that back until a later token completes it.
        let whole = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let fresh = whole.get(printed..).unwrap_or_default();
        write!(out, "{fresh}")?;
        out.flush()?;
        printed += fresh.len();
        start = Instant::now();
    }
    writeln!(out, "{}", checkpoint.decode(&tokens)?.get(printed..).unwrap_or_default())?;
    Ok(times)
}

fn report_speed(prompt_tokens: usize, times: &[Duration]) {
    if let [first, rest @ ..] = times {
        eprintln!("prompt: {prompt_tokens} tokens, and the first new one, in {first:.2?}");
        if !rest.is_empty() {
            let rate = rest.len() as f64 / rest.iter().sum::<Duration>().as_secs_f64();
            eprintln!("generation: {} more tokens, {rate:.1} tokens per second", rest.len());
        }
    }
}

fn report_memory(stats: &MemoryStats) {
    let reserved = stats.peak_bytes_reserved;
    let live = stats.peak_bytes_in_use;
    let ratio = reserved as f64 / live as f64;
    eprintln!("peak memory: {} reserved over {} live, {ratio:.3}×", Bytes(reserved), Bytes(live));
    let out = Bytes(stats.bytes_moved_out);
    let back = Bytes(stats.bytes_moved_in);
    eprintln!("spilling: {out} moved out, {back} moved back");
}

fn run(options: &Options) -> Result<()> {
    let client = options.client()?;
    let files = options.folder.as_deref().map_or_else(Files::from_hub, Files::in_folder)?;
    let checkpoint = Checkpoint::open(&files)?;
    let stream = client.stream()?;
    let device = stream.device();
    let load = || -> Result<Model> {
        let model = checkpoint.load(&stream)?;
        let weights = Bytes(model.size_in_bytes() as u64);
        eprintln!("{weights} of weights on {device} ({})", device.device_kind());
        Ok(model)
    };

    // The prompts are checked first, since loading the weights takes much longer.
    if let Some(path) = &options.prompts {
        let prompts = Prompts::read(path, &checkpoint, options.tokens)?;
        serve_file::run(&checkpoint, &load()?, &prompts, options)?;
    } else {
        let prompt = checkpoint.encode(&options.prompt, options.tokens)?;
        let model = load()?;
        let generation = model.generate(&prompt, options.tokens)?;
        report_speed(prompt.len(), &print_generation(&checkpoint, prompt.clone(), generation)?);
    }
    report_memory(&device.memory_stats()?);
    Ok(client.close(Duration::from_secs(10))?)
}

fn main() -> ExitCode {
    let options = Options::parse();
    let Err(error) = run(&options) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    if error.downcast_ref().map(ebbtide::Error::kind) == Some(ErrorKind::OutOfMemory)
        && !options.spill
    {
        eprintln!("To run in less memory than the weights take, pass --spill.");
    }
    ExitCode::FAILURE
}
