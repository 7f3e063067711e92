//! Scenarios about views of one array. Order and failure follow the bytes, so work on one view
//! neither delays nor spoils a view that it does not overlap.
//!
//! The array is a *cache* whose rows are its *pages*, as in a paged cache of keys and values.

use ebbtide::ErrorKind::{CallbackFailed, Interrupted, Timeout};
use ebbtide::{Array, Future, Graph, HostCallback, LoadOptions, Result, Stream, interruptible};

use super::memory::BRIEFLY;
use super::moves::stats;
use super::{Case, Rig, Stall, ramp, values};
use crate::tools::once_waiting;
use crate::{TIMEOUT, assert_fails};

/// The length of a page. It fills whole granules of any memory space.
const PAGE: usize = 64;

/// Makes a cache whose elements count up from 0, and waits for it.
fn cache(stream: &Stream, pages: usize) -> Result<Array> {
    let cache = stream.put(ramp(0, pages * PAGE), [pages, PAGE])?;
    cache.block_until_ready().map(|()| cache)
}

/// The values that `cache` gives the page `index`.
fn initial(index: usize) -> Vec<u32> {
    ramp((index * PAGE) as u32, PAGE)
}

/// Makes a page on `stream` whose computation fails with the message `cause`.
fn failed_page(stream: &Stream, cause: &'static str) -> Result<Array> {
    let mut graph = Graph::new("failing");
    let page = graph.temporary::<u32>([PAGE])?;
    graph.call(0, &[], &[&page]);
    graph.result(&page);
    let options = LoadOptions::new().callback(HostCallback::new(move |_| Err(cause.into())));
    let executable = stream.client().compile_and_load(&graph, options)?;
    Ok(stream.execute(&executable, &[])?.outputs.remove(0))
}

pub fn work_on_other_pages_passes_a_stalled_stream(case: &Case) -> Result<()> {
    let Rig { a, b, add, increase, .. } = &case.rig()?;
    let cache = cache(a, 4)?;
    let stall = case.stall(a, Stall::Callback)?;
    a.launch(add, PAGE, (&cache.row(1)?, &cache.row(1)?, &cache.row(0)?))?;
    // The stalled launch writes page 0 and reads page 1, so only a write of page 1 must wait too.
    b.launch(increase, PAGE, (&cache.row(2)?, 5u32))?;
    b.copy(&cache.row(1)?, &cache.row(3)?)?;
    b.write(&cache.row(3)?.slice(..2)?, [7u32, 8])?.wait_timeout(TIMEOUT)?;
    cache.slice(1..)?.ready()?.wait_timeout(TIMEOUT)?;
    assert_eq!(values(&cache.row(2)?)?, ramp(2 * PAGE as u32 + 5, PAGE));
    assert_eq!(values(&cache.row(3)?)?, [&[7, 8], &initial(1)[2..]].concat());
    assert!(!cache.row(0)?.is_ready()? && !cache.is_ready()?);

    let overwrite = b.fill(&cache.row(1)?, 0u32)?;
    assert_fails(overwrite.wait_timeout(BRIEFLY), Timeout, "");
    drop(stall);
    let doubled: Vec<_> = initial(1).iter().map(|it| 2 * it).collect();
    assert_eq!(values(&cache.slice(..2)?)?, [doubled, vec![0; PAGE]].concat());
    Ok(())
}

pub fn views_that_share_one_element_keep_their_order(case: &Case) -> Result<()> {
    for how in Stall::BOTH {
        let Rig { client, a, b, increase, .. } = &case.rig()?;
        let x = cache(a, 2)?.reshape([2 * PAGE])?;
        let stall = case.stall(a, how)?;
        a.fill(&x.slice(..=PAGE)?, 1u32)?;
        let second = b.launch(increase, PAGE, (&x.slice(PAGE..)?, 2u32))?;
        let snapshot = x.slice(PAGE - 1..PAGE + 2)?.read::<u32>()?;
        let last = client.stream()?.fill(&x, 9u32)?;
        assert!(!second.is_ready() && !last.is_ready());
        drop(stall);
        assert_eq!(snapshot.wait()?, [1, 3, PAGE as u32 + 3]);
        assert_eq!(values(&x)?, [9; 2 * PAGE]);
    }
    Ok(())
}

pub fn streams_that_write_neighbouring_bytes_lose_none(case: &Case) -> Result<()> {
    const ROUNDS: u32 = 30;
    let Rig { client, a, increase, .. } = &case.rig()?;
    let streams = (0..4).map(|_| client.stream()).collect::<Result<Vec<_>>>()?;
    // Neither kind of row is aligned for a binding, and those of `bytes` share words.
    let words = a.zeros::<u32>([4, 3])?;
    let bytes = a.zeros::<u8>([4, 3])?;
    for round in 1..=ROUNDS {
        for (index, stream) in streams.iter().enumerate() {
            stream.launch(increase, 3, (&words.row(index)?, index as u32))?;
            stream.fill(&bytes.row(index)?, round as u8 + index as u8)?;
        }
    }
    assert_eq!(values(&words)?, [0, 1, 2, 3].map(|it| [it * ROUNDS; 3]).concat());
    assert_eq!(bytes.to_vec::<u8>()?, [0, 1, 2, 3].map(|it| [it + ROUNDS as u8; 3]).concat());
    Ok(())
}

pub fn a_failure_marks_only_its_bytes_until_they_are_overwritten(case: &Case) -> Result<()> {
    let Rig { a, b, increase, .. } = &case.rig()?;
    let cache = cache(a, 4)?;
    // The readers are issued before the failure happens, and again after it.
    let stall = case.stall(a, Stall::Callback)?;
    a.copy(&failed_page(a, "first")?, &cache.row(1)?)?;
    a.copy(&failed_page(a, "second")?, &cache.row(3)?)?;
    let flat = cache.reshape([4 * PAGE])?;
    let straddling = flat.slice(PAGE - 1..=PAGE)?;
    let mut stall = Some(stall);
    for _ in 0..2 {
        let healthy = b.copy_of(&cache.row(2)?)?;
        let spoilt = [b.copy_of(&straddling)?, b.copy_of(&cache.slice(..3)?)?];
        let read = straddling.read::<u32>()?;
        drop(stall.take());
        assert_eq!([values(&healthy)?, values(&cache.row(0)?)?], [initial(2), initial(0)]);
        spoilt.iter().for_each(|it| assert_fails(values(it), CallbackFailed, "first"));
        assert_fails(read.wait(), CallbackFailed, "first");
        assert_fails(cache.row(3)?.block_until_ready(), CallbackFailed, "second");
        assert_fails(cache.to_vec::<u32>(), CallbackFailed, "first");
        cache.row(2)?.block_until_ready()?;
    }

    // An update in place reads the marked byte, and so marks the byte beside it too.
    assert_fails(b.launch(increase, 2, (&straddling, 1u32))?.wait(), CallbackFailed, "first");
    assert_fails(values(&cache.row(0)?), CallbackFailed, "first");
    assert_eq!(values(&flat.slice(..PAGE - 1)?)?, ramp(0, PAGE - 1));

    b.fill(&flat.slice(PAGE - 1..2 * PAGE - 1)?, 1u32)?.wait()?;
    assert_eq!(values(&straddling)?, [1, 1]);
    assert_fails(values(&cache.row(1)?), CallbackFailed, "first");
    b.write(&flat.slice(2 * PAGE - 1..2 * PAGE)?, [1u32])?;
    a.copy(&cache.row(2)?, &cache.row(3)?)?;
    let expected = [ramp(0, PAGE - 1), vec![1; PAGE + 1], initial(2), initial(2)];
    assert_eq!(values(&b.copy_of(&cache)?)?, expected.concat());
    Ok(())
}

pub fn an_execution_follows_and_fails_with_only_the_pages_that_it_reads(case: &Case) -> Result<()> {
    let Rig { client, a, b, add, .. } = &case.rig()?;
    let mut graph = Graph::new("double");
    let page = graph.parameter::<u32>([PAGE])?;
    let doubled = graph.temporary::<u32>([PAGE])?;
    graph.launch(add, PAGE, (&page, &page, &doubled));
    graph.result(&doubled);
    let double = client.compile_and_load(&graph, LoadOptions::new())?;
    let cache = cache(a, 2)?;
    let stall = case.stall(a, Stall::Callback)?;
    a.copy(&failed_page(a, "planned")?, &cache.row(1)?)?;
    let healthy = b.execute(&double, &[&cache.row(0)?])?.outputs;
    assert_eq!(values(&healthy[0])?, initial(0).iter().map(|it| 2 * it).collect::<Vec<_>>());
    let spoilt = b.execute(&double, &[&cache.row(1)?])?.outputs;
    drop(stall);
    assert_fails(values(&spoilt[0]), CallbackFailed, "planned");
    Ok(())
}

pub fn a_dropped_cache_outlives_the_work_on_each_of_its_pages(case: &Case) -> Result<()> {
    let Rig { a, b, .. } = &case.rig()?;
    let cache = cache(a, 2)?;
    let stall = case.stall(a, Stall::Callback)?;
    let copy = a.copy_of(&cache.row(0)?)?;
    b.fill(&cache.row(1)?, 1u32)?.wait_timeout(TIMEOUT)?;
    drop(cache);
    // The stream `b` made the cache's last use, but it does not follow the stalled read.
    let overwrite = |_| b.fill(&b.empty::<u32>([2, PAGE])?, u32::MAX);
    Future::join((0..8).map(overwrite).collect::<Result<Vec<_>>>()?).wait_timeout(TIMEOUT)?;
    drop(stall);
    assert_eq!(values(&copy)?, initial(0));
    Ok(())
}

pub fn a_few_failures_among_thousands_of_pages_spoil_no_other(case: &Case) -> Result<()> {
    const PAGES: usize = 3000;
    let Rig { a, b, .. } = &case.rig_with(|it| it.run_ahead_commands(2 * PAGES as u64))?;
    let cache = cache(a, PAGES)?;
    let fails = |index: usize| index % 700 == 10;
    // All these writes are unfinished at once, which is more than are ordered one by one.
    let stall = case.stall(a, Stall::Callback)?;
    let failed = failed_page(a, "planned")?;
    for index in 0..PAGES {
        match fails(index) {
            true => a.copy(&failed, &cache.row(index)?)?,
            false => a.fill(&cache.row(index)?, index as u32)?,
        };
    }
    let early = b.copy_of(&cache.row(11)?)?;
    drop(stall);
    assert_eq!(values(&early)?, [11; PAGE]);
    for index in (0..PAGES).filter(|&index| fails(index)) {
        assert_fails(values(&cache.row(index)?), CallbackFailed, "planned");
        let healthy = index + 1..PAGES.min(index + 700);
        let expected: Vec<_> = healthy.clone().flat_map(|it| [it as u32; PAGE]).collect();
        assert!(values(&cache.slice(healthy)?)? == expected, "the pages after {index} changed");
    }
    Ok(())
}

pub fn marks_move_with_a_cache_that_is_spilled_and_restored(case: &Case) -> Result<()> {
    const LIMIT: usize = 1 << 20;
    let Rig { client, a, b, .. } =
        &case.rig_with(|it| it.memory_limit(LIMIT as u64).spill(true))?;
    let cache = cache(a, 1024)?;
    assert_fails(a.copy(&failed_page(a, "planned")?, &cache.row(1)?)?.wait(), CallbackFailed, "");
    b.zeros::<u8>([LIMIT - 4096])?.block_until_ready()?;
    assert!(stats(client).bytes_spilled >= cache.size_in_bytes() as u64);
    // The host reads the pages where they are, and a copy on the device restores them first.
    assert_eq!(values(&cache.row(2)?)?, initial(2));
    assert_fails(values(&cache.row(1)?), CallbackFailed, "planned");
    assert_eq!(values(&b.copy_of(&cache.row(2)?)?)?, initial(2));
    assert_fails(values(&b.copy_of(&cache.row(1)?)?), CallbackFailed, "planned");
    Ok(())
}

pub fn an_export_of_a_page_follows_only_the_work_on_that_page(case: &Case) -> Result<()> {
    let Rig { a, b, .. } = &case.rig()?;
    let cache = cache(a, 4)?;
    assert_fails(b.copy(&failed_page(b, "planned")?, &cache.row(3)?)?.wait(), CallbackFailed, "");
    let stall = case.stall(a, Stall::Callback)?;
    a.copy(&cache.row(0)?, &cache.row(1)?)?;
    let export = |index| cache.row(index)?.export();
    let free = export(2)?;
    assert_fails(export(3), CallbackFailed, "planned");
    assert_fails(interruptible(|| true, || export(0)), Interrupted, "");
    let written = once_waiting(|| drop(stall), || export(1))?;
    assert_eq!(free.address() - written.address(), 4 * PAGE);
    Ok(())
}
