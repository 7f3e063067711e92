//! Builds a small recording by hand, and writes it as a pprof profile, a Perfetto trace and a page.
//!
//! `cargo run -p ebbtide-profile --example write_profile [FOLDER]`
//!
//! Without a folder, the files go to a new temporary one, whose path is printed.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use ebbtide_profile::{
    BlockUse, Command, Frame, MemoryId, MemoryKind, Purpose, Report, Series, Site, Slab,
    SpaceReport, Stack, Track, Usage,
};

const MIB: u64 = 1 << 20;
const MEMORY: MemoryId = MemoryId { device: 0, kind: MemoryKind::Device };

/// A call stack whose frames are known already. A real one would look them up in `frames`.
struct KnownStack(Vec<Frame>);

impl Stack for KnownStack {
    fn key(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.0)
    }

    fn frames(&self) -> Vec<Frame> {
        self.0.clone()
    }
}

/// A line of `function` in an imaginary `model.py`, called from that program's `main`.
fn site(function: &str, line: u32) -> Site {
    let stack: Arc<dyn Stack> = Arc::new(KnownStack(vec![
        Frame::new("model.py".to_owned(), function.to_owned(), line),
        Frame::new("train.py".to_owned(), "main".to_owned(), 30),
    ]));
    Site::from(stack)
}

/// The use of a single slab of 16 MiB, of which `live` bytes are allocated.
fn usage(millis: u64, live: u64) -> Usage {
    let mut usage = Usage::default();
    usage.at = Duration::from_millis(millis);
    usage.arrays = live;
    usage.live = live;
    usage.cached = 16 * MIB - live;
    usage
}

/// A program uploads 8 MiB of weights, and then runs a kernel that needs 4 MiB of scratch memory.
fn recording() -> Report {
    let mut report = Report::new("demo", Duration::from_millis(10));

    let weights = site("load_weights", 12);
    report.peak_at = Duration::from_millis(4);
    report.at_peak.add_buffer(&weights, Purpose::Array, MEMORY, 8 * MIB);
    report.at_peak.add_buffer(&site("forward", 41), Purpose::Scratch, MEMORY, 4 * MIB);
    report.at_end.add_buffer(&weights, Purpose::Array, MEMORY, 8 * MIB);

    let mut series = Series::default();
    series.push(usage(1, 8 * MIB));
    series.push(usage(4, 12 * MIB));
    series.push(usage(9, 8 * MIB));

    let mut slab = Slab::default();
    slab.push(BlockUse::Live, 8 * MIB);
    slab.push(BlockUse::Cached, 8 * MIB);

    let mut space = SpaceReport::new(MEMORY, "demo:0:device");
    space.limit = Some(20 * MIB);
    space.usage = series.samples();
    space.final_slabs.at = report.duration;
    space.final_slabs.slabs.push(slab);
    report.spaces.push(space);

    let mut put = Command::new(0, Track::DefaultStream, "put", Duration::from_millis(1));
    put.bytes = Some(8 * MIB);
    put.ended = Some(Duration::from_millis(3));
    let mut kernel = Command::new(0, Track::DefaultStream, "forward", Duration::from_millis(4));
    kernel.ended = Some(Duration::from_millis(9));
    report.commands = vec![put, kernel];
    report
}

fn main() -> io::Result<()> {
    let folder = match env::args_os().nth(1) {
        Some(folder) => PathBuf::from(folder),
        None => tempfile::Builder::new().prefix("ebbtide-profile-").tempdir()?.keep(),
    };
    fs::create_dir_all(&folder)?;
    let report = recording();
    fs::write(folder.join("peak.pb"), report.at_peak.pprof(&report.platform))?;
    fs::write(folder.join("timeline.json"), report.timeline())?;
    fs::write(folder.join("memory.html"), report.html())?;
    println!("Wrote these files to {}:", folder.display());
    println!("  peak.pb        read it with `go tool pprof -top -lines peak.pb`");
    println!("  timeline.json  open it in Perfetto");
    println!("  memory.html    open it in a browser");
    Ok(())
}
