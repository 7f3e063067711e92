//! The hot paths, for callgrind to count. Run it with `cargo xtask bench --instructions`.
//!
//! Callgrind writes out its count, for all threads together, at each call of [`end_of_part`]. So that
//! the counts repeat, only one thread works at a time: the stream's thread is blocked in a kernel
//! while the caller issues work, and the caller then sleeps while the stream's thread completes it.
//!
//! The same file is built against earlier commits, so it uses only the released API.

use std::hint::black_box;
use std::ops::Range;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use ebbtide::{Client, Graph, Kernel, LoadOptions, Result, Source, Stream};

/// How often each piece of work is repeated. A stream has room for 1,024 commands.
const REPEATS: usize = 500;
const LEN: usize = 16;
const GRAPH_KERNELS: usize = 10;

/// Ends one of callgrind's counts, and notes what that was the count of.
#[inline(never)]
#[unsafe(no_mangle)]
fn end_of_part(parts: &mut Vec<String>, name: String) {
    black_box(parts).push(name);
}

struct Meter {
    stream: Stream,
    /// A kernel that meets the caller at `barrier` twice: once it has started, and before it ends.
    pause: Kernel,
    barrier: Arc<Barrier>,
    /// The name of each part so far. A part that is not of interest has an empty name.
    parts: Vec<String>,
}

impl Meter {
    fn new(client: &Client) -> Result<Self> {
        let barrier = Arc::new(Barrier::new(2));
        let theirs = barrier.clone();
        let pause = client.kernel(Source::closure("pause", move |_: Range<usize>| {
            theirs.wait();
            theirs.wait();
        }))?;
        Ok(Self { stream: client.stream()?, pause, barrier, parts: Vec::new() })
    }

    /// Counts `work` in the last of three rounds, when pools and queues have reached their size.
    fn count(&mut self, name: &str, work: impl Fn(&Stream) -> Result<()>) -> Result<()> {
        for counted in [false, false, true] {
            let label = |side| if counted { format!("{name}, {side}") } else { String::new() };
            self.stream.launch(&self.pause, 1, ())?;
            self.barrier.wait();
            // Other threads spin for a moment before they sleep.
            thread::sleep(Duration::from_millis(100));
            end_of_part(&mut self.parts, String::new());

            (0..REPEATS).try_for_each(|_| work(&self.stream))?;
            end_of_part(&mut self.parts, label("issuing"));

            self.stream.launch(&self.pause, 1, ())?;
            self.barrier.wait();
            self.barrier.wait();
            end_of_part(&mut self.parts, label("completing"));

            self.barrier.wait();
            self.stream.synchronize()?;
        }
        Ok(())
    }
}

fn chain(add: &Kernel) -> Result<Graph> {
    let mut graph = Graph::new("chain");
    let input = graph.parameter::<f32>([LEN])?;
    let mut last = input.clone();
    for _ in 0..GRAPH_KERNELS {
        let next = graph.temporary::<f32>([LEN])?;
        graph.launch(add, LEN, (&input, &last, &next));
        last = next;
    }
    graph.result(&last);
    Ok(graph)
}

fn main() -> Result<()> {
    let client = Client::builder().platform("cpu").threads(1).build()?;
    let add = |items: Range<usize>, a: &[f32], b: &[f32], out: &mut [f32]| {
        items.zip(out).for_each(|(index, out)| *out = a[index] + b[index]);
    };
    let add = client.kernel(Source::closure("add", add))?;
    let executable = client.compile_and_load(&chain(&add)?, LoadOptions::new())?;
    let mut meter = Meter::new(&client)?;
    let a = meter.stream.zeros::<f32>([LEN])?;
    let b = meter.stream.zeros::<f32>([LEN])?;
    let out = meter.stream.zeros::<f32>([LEN])?;

    meter.count("a launch", |stream| stream.launch(&add, LEN, (&a, &b, &out)).map(drop))?;
    meter.count("an allocation and drop", |stream| stream.empty::<f32>([LEN]).map(drop))?;
    meter.count("a put and drop", |stream| stream.put(&[1f32; LEN][..], [LEN]).map(drop))?;
    meter.count("a graph's execution", |stream| stream.execute(&executable, &[&a]).map(drop))?;

    println!("{REPEATS}");
    meter.parts.iter().for_each(|name| println!("{name}"));
    Ok(())
}
