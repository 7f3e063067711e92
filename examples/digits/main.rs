//! Trains a small network on handwritten digits. The README beside this file says how to run it.
//!
//! This file has the command line and the training loop. `network` has the arithmetic, which
//! `recorder` sends either to a stream or into a graph. `kernels` has the kernels, and `data` reads
//! CSV files.

mod data;
mod kernels;
mod network;
mod recorder;

use std::collections::btree_map::{BTreeMap, Entry};
use std::fs;
use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;
use ebbtide::{
    Array, Bytes, Client, ClientBuilder, CollectorKind, Graph, HostCallback, LoadOptions,
    LoadedExecutable, Stream,
};

use crate::data::{Digit, PIXELS};
use crate::kernels::Kernels;
use crate::network::{Network, Parameters};

const BATCH: usize = 64;
const EPOCHS: usize = 30;

/// Trains a 64-64-10 network on handwritten digits.
#[derive(Parser)]
struct Options {
    /// Your own digits: 64 pixel counts from 0 to 16 and a label in each row
    csv: Option<PathBuf>,
    /// The backend [default: the best available]
    #[arg(long)]
    platform: Option<String>,
    /// immediate, stream-ordered, default-stream or side-stream
    #[arg(long)]
    collector: Option<CollectorKind>,
    /// Decides the first weights and the order of the batches
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Run each step as one executable, and print its plan
    #[arg(long)]
    executable: bool,
    /// Share each batch between the processes that `mpirun` has started
    #[cfg(feature = "mpi")]
    #[arg(long, conflicts_with = "executable")]
    mpi: bool,
    /// Write the trained weights to this file, one a line
    #[arg(long)]
    save: Option<PathBuf>,
}

struct Trained {
    /// How many of the held-out rows the network classifies correctly, and how many there are.
    score: (usize, usize),
    weights: Vec<f32>,
}

/// Starts to upload a batch. Returns its pixels, scaled to lie between 0 and 1, and its labels.
fn upload(stream: &Stream, digits: &[&Digit]) -> ebbtide::Result<(Array, Array)> {
    let pixels: Vec<f32> =
        digits.iter().flat_map(|digit| digit.pixels).map(|it| it / 16.0).collect();
    let labels: Vec<u32> = digits.iter().map(|digit| digit.label).collect();
    Ok((stream.put(pixels, [digits.len(), PIXELS])?, stream.put(labels, [digits.len()])?))
}

/// Queues one epoch as separate launches, and a callback that sends the sum of its losses to
/// `losses`. If there are several processes, each takes its share of every batch.
fn learn_eagerly(
    network: &mut Network<'_, Stream>,
    parameters: &Parameters<Array>,
    uploads: &Stream,
    training: &[&Digit],
    losses: Sender<f32>,
) -> Result<()> {
    let index = uploads.client().process_index();
    let count = uploads.client().process_count();
    let all = network.recorder.zeros::<f32>([training.len()])?;
    for (start, batch) in (0..).step_by(BATCH).zip(training.chunks(BATCH)) {
        let from = batch.len() * index / count;
        let to = batch.len() * (index + 1) / count;
        let (pixels, labels) = upload(uploads, &batch[from..to])?;
        network.batch = batch.len();
        network.learn(parameters, &pixels, &labels, &all.slice(start + from..start + to)?)?;
        // The batch is dropped here, while the device may not even have started on it.
    }
    let all = network.recorder.all_gather(&all)?;
    network.recorder.try_call(move || Ok(losses.send(all.to_vec::<f32>()?.iter().sum())?))?;
    Ok(())
}

/// Compiles a graph from [`network::step`]. Each execution sends the sum of its batch's losses to
/// `losses`.
fn compile_step(
    client: &Client,
    graph: &Graph,
    losses: Sender<f32>,
) -> ebbtide::Result<LoadedExecutable> {
    let report = HostCallback::output(0, 1, move |call| {
        let rows = call.operands[0].as_ref().ok_or("the losses are missing")?;
        Ok(losses.send(rows.as_slice::<f32>()?.iter().sum())?)
    });
    client.compile_and_load(graph, LoadOptions::new().callback(report))
}

/// Trains on four fifths of `digits`, and tests on the rest.
fn train(client: &Client, digits: &[Digit], seed: u64, as_executable: bool) -> Result<Trained> {
    let rows =
        |held_out| digits.iter().enumerate().filter(move |(row, _)| (row % 5 == 0) == held_out);
    let [mut training, held_out] =
        [false, true].map(|it| rows(it).map(|row| row.1).collect::<Vec<_>>());
    let mut random = fastrand::Rng::with_seed(seed);
    let uploads = client.stream()?;
    let mut compute = client.stream()?;
    let kernels = Kernels::load(client)?;
    let mut parameters = network::initialise(&compute, &mut random)?;
    let mut network = Network { kernels: &kernels, recorder: &mut compute, batch: BATCH };
    let rows = training.len();
    let (losses, sums) = mpsc::channel();
    let sums = Arc::new(Mutex::new(sums));

    // A graph's shapes are fixed, and the last batch may be shorter than the others. So compile one
    // step for each size of batch.
    let mut steps = BTreeMap::new();
    for size in training.chunks(BATCH).map(<[_]>::len).filter(|_| as_executable) {
        if let Entry::Vacant(slot) = steps.entry(size) {
            slot.insert(compile_step(
                client,
                &network::step(&kernels, &parameters, size)?,
                losses.clone(),
            )?);
        }
    }
    steps.values().last().map(|step| step.plan().map(|plan| println!("{plan}\n"))).transpose()?;

    for epoch in 1..=EPOCHS {
        random.shuffle(&mut training);
        if as_executable {
            for batch in training.chunks(BATCH).map(|batch| upload(&uploads, batch)) {
                let (pixels, labels) = batch?;
                let [w1, b1, w2, b2] = &parameters;
                let step = network
                    .recorder
                    .execute(&steps[&labels.size()], &[w1, b1, w2, b2, &pixels, &labels])?;
                parameters = step.outputs.try_into().expect("it returns the parameters");
            }
        } else {
            learn_eagerly(&mut network, &parameters, &uploads, &training, losses.clone())?;
        }
        // This callback runs once the epoch's work has finished, while the loop queues the next
        // epoch.
        let sums = sums.clone();
        let prints = client.process_index() == 0;
        network.recorder.call(move || {
            let total: f32 = sums.lock().expect("nothing panics with it").try_iter().sum();
            if prints {
                println!("epoch {epoch:2}: loss {:.4}", total / rows as f32);
            }
        })?;
    }

    let mut right = 0;
    for batch in held_out.chunks(1024) {
        let guesses = network.classify(&parameters, &upload(&uploads, batch)?.0)?;
        right += guesses.iter().zip(batch).filter(|(guess, digit)| **guess == digit.label).count();
    }
    client.synchronize()?;
    let weights = parameters.iter().map(Array::to_vec).collect::<Result<Vec<_>, _>>()?.concat();
    Ok(Trained { score: (right, held_out.len()), weights })
}

fn main() -> Result<()> {
    let options = Options::parse();
    #[cfg(feature = "mpi")]
    if options.mpi {
        // MPI is finalised when this is dropped.
        let _universe = mpi::initialize_with_threading(mpi::Threading::Multiple);
        return run(&options, Client::builder().cluster(ebbtide::Mpi::world()?));
    }
    run(&options, Client::builder())
}

fn run(options: &Options, mut builder: ClientBuilder) -> Result<()> {
    let digits = match &options.csv {
        Some(path) => data::read(path).with_context(|| format!("cannot use {}", path.display()))?,
        None => data::parse(data::BUNDLED)?,
    };
    if let Some(platform) = &options.platform {
        builder = builder.platform(platform);
    }
    if let Some(collector) = options.collector {
        builder = builder.collector(collector);
    }
    let client = builder.build()?;
    let device = &client.local_devices()[0];
    let kind = device.device_kind();
    let collector = device.default_memory().collector()?;
    println!("{} digits on {device} ({kind}), {collector} collector", digits.len());

    let start = Instant::now();
    let Trained { score: (right, total), weights } =
        train(&client, &digits, options.seed, options.executable)?;
    let took = start.elapsed();
    if client.process_index() > 0 {
        return Ok(());
    }
    if let Some(path) = &options.save {
        let lines: String = weights.iter().map(|weight| format!("{weight}\n")).collect();
        fs::write(path, lines).with_context(|| format!("cannot write {}", path.display()))?;
    }
    client.collect_garbage()?;
    let stats = device.memory_stats()?;
    println!("held-out accuracy: {:.1}% ({right} of {total})", 100.0 * right as f64 / total as f64);
    println!("time: {took:.2?}");
    let live = Bytes(stats.peak_bytes_in_use);
    let reserved = Bytes(stats.peak_bytes_reserved);
    println!("peak memory: {live} in use, {reserved} reserved, {} allocations", stats.num_allocs);
    println!("at the end: {} bytes in use, {} pending", stats.bytes_in_use, stats.bytes_pending);
    Ok(client.close(Duration::from_secs(10))?)
}

#[test]
fn it_reaches_95_percent_and_frees_everything_under_every_collector_and_as_an_executable()
-> Result<()> {
    let platform = std::env::var("DIGITS_TEST_PLATFORM").unwrap_or("cpu".to_owned());
    let digits = data::parse(data::BUNDLED)?;
    let mut scores = Vec::new();
    for &collector in CollectorKind::ALL {
        let client = Client::builder().platform(&platform).collector(collector).build()?;
        scores.push(train(&client, &digits, 0, false)?.score);
        if collector == CollectorKind::StreamOrdered {
            scores.push(train(&client, &digits, 0, true)?.score);
        }
        assert_eq!(client.device(0)?.memory_stats()?.bytes_in_use, 0);
    }
    let (right, total) = scores[0];
    assert!(right * 100 >= total * 95 && scores == [(right, 360); 5], "{scores:?}");
    Ok(())
}

#[test]
fn the_planned_peak_of_the_step_is_near_the_largest_live_sum() -> Result<()> {
    let client = Client::builder().platform("cpu").build()?;
    let parameters = network::initialise(&client.stream()?, &mut fastrand::Rng::new())?;
    let step = client.compile(&network::step(&Kernels::load(&client)?, &parameters, BATCH)?)?;
    let plan = step.plan()?;
    let ratio = step.memory_needs().peak_bytes() as f64 / plan.live_bytes() as f64;
    println!("planned over live: {ratio:.3}");
    assert!(ratio <= 1.1, "{plan}");
    Ok(())
}
