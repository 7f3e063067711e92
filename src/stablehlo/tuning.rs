//! Settles the compiler's contests, by timing each variant on the device.
//!
//! A winner is kept for the rest of the process, and in the compile cache for later ones. Whoever
//! stores one first decides, so a program's results repeat from then on.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ebbtide_lower::{Choices, Contest};
use ebbtide_program::SettledChoices;
use ebbtide_runtime_core::error;
use ebbtide_runtime_core::process::is_switched_on;

use super::native::compile_graph;
use crate::executable::CompileFor;
use crate::{Device, ErrorKind, LoadOptions, Result};

/// A variant runs until it has taken this long, though no more often than this.
const ENOUGH_TIME: Duration = Duration::from_millis(30);
const MAX_ROUNDS: usize = 8;
/// Executions are timed this many at a time, so that waiting for the device counts for less.
const ROUND: usize = 3;
/// A variant has to be this much quicker than an earlier one to win, so that noise seldom decides.
const MARGIN: f64 = 1.05;

/// The winner of each contest on each kind of device.
static WINNERS: LazyLock<SettledChoices> = LazyLock::new(SettledChoices::default);

/// The variant that tests have asked every contest to take. It counts round if there are fewer.
fn forced_variant() -> Result<Option<usize>> {
    const NAME: &str = "EBBTIDE_TEST_VARIANT";
    let parsed = std::env::var(NAME).ok().map(|text| text.parse()).transpose();
    parsed.map_err(|cause| error!(InvalidSetting, "{NAME}: {cause}"))
}

/// The winners of `contests` on `device`, apart from first variants. There are none if the user has
/// switched tuning off.
pub(super) fn settle(
    device: &Device,
    described: ebbtide_lower::Device,
    contests: &[Contest],
) -> Result<Choices> {
    let mut choices = Choices::new();
    if !is_switched_on("EBBTIDE_AUTOTUNE")? || contests.is_empty() {
        return Ok(choices);
    }
    if let Some(variant) = forced_variant()? {
        return Ok(contests.iter().map(|&it| (it, variant % it.variants())).collect());
    }
    let client = device.client();
    let cache = client.compile_cache()?;
    for &contest in contests {
        let key = format!("{contest} on {}, {}", device.device_kind(), client.platform_version());
        match WINNERS.get(&key, &cache, || hold(device, described, contest)) {
            // The program's own arrays leave no room for a trial, so a later compile tries again.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
            Ok(0) => {}
            winner => _ = choices.insert(contest, winner?),
        }
    }
    Ok(choices)
}

/// Times every variant, and returns the quickest.
fn hold(device: &Device, described: ebbtide_lower::Device, contest: Contest) -> Result<usize> {
    let client = device.client();
    let stream = device.stream()?;
    let mut best = (0, Duration::MAX);
    for variant in 0..contest.variants() {
        let trial =
            compile_graph(contest.trial(described, variant)?, CompileFor::Client(client), 0)?;
        let zeros =
            trial.parameter_shapes().iter().map(|it| stream.zeros_of(it.dtype(), it.shape()));
        let arguments = zeros.collect::<Result<Vec<_>>>()?;
        let arguments: Vec<_> = arguments.iter().collect();
        let trial = client.load(&trial, LoadOptions::new().devices([device.clone()]))?;
        let time = |count: usize| {
            let start = Instant::now();
            let ends = (0..count).map(|_| Ok(stream.execute(&trial, &arguments)?.future));
            let ends = ends.collect::<Result<Vec<_>>>()?;
            ends.iter().try_for_each(|end| end.wait()).map(|()| start.elapsed() / count as u32)
        };
        // A driver may finish compiling a kernel when it first runs.
        time(1)?;
        let start = Instant::now();
        let mut least = time(1)?;
        for _ in (0..MAX_ROUNDS).take_while(|_| start.elapsed() < ENOUGH_TIME) {
            least = least.min(time(ROUND)?);
        }
        if least.mul_f64(MARGIN) < best.1 {
            best = (variant, least);
        }
    }
    Ok(best.0)
}
