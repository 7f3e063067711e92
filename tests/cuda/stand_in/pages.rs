//! Tests of growable slabs, which use the driver's calls for virtual memory.

use ebbtide::{Array, Client, ErrorKind, Graph, LoadOptions, MemoryStats, Result, Stream};
use ebbtide_testkit::conformance::{Target, ramp};
use ebbtide_testkit::{TIMEOUT, assert_fails};

use crate::target::{Cuda, on_cuda, set, setting};

const MIB: usize = 1 << 20;

fn stats(client: &Client) -> MemoryStats {
    client.device(0).and_then(|device| device.memory_stats()).unwrap()
}

/// A ready array of `bytes` bytes, whose `u32` elements count up from `first`.
fn counting(stream: &Stream, first: u32, bytes: usize) -> Result<Array> {
    let array = stream.put(ramp(first, bytes / 4), [bytes / 4])?;
    array.block_until_ready().map(|()| array)
}

#[test]
fn a_trim_releases_the_pages_between_live_arrays() -> Result<()> {
    on_cuda(|client, stream| {
        set(c"mappings", 0);
        let [before, hole, after] = [3, 10, 3].map(|it| counting(stream, it, it as usize * MIB));
        drop(hole?);
        client.collect_garbage()?;
        client.trim()?;
        assert_eq!((stats(client).bytes_reserved, set(c"mappings", 0)), (8 * MIB as u64, 8));
        let refilled = counting(stream, 7, 10 * MIB)?;
        assert_eq!(set(c"mappings", 0), 4);
        for (array, first) in [(before?, 3), (refilled, 7), (after?, 3)] {
            assert!(array.to_vec::<u32>()? == ramp(first, array.size()));
        }
        Ok(())
    })
}

#[test]
fn slabs_are_plain_by_the_switch_and_where_the_driver_has_no_pages() -> Result<()> {
    let cases = [
        (false, c"virtual_memory", 1),
        (true, c"virtual_memory", 0),
        (true, c"refuse_reservations", 1),
    ];
    for (growable, name, value) in cases {
        let _setting = setting(name, value);
        set(c"mappings", 0);
        let client = Cuda.builder().growable_slabs(growable).build()?;
        assert!(counting(&client.stream()?, 1, 3 * MIB)?.to_vec::<u32>()? == ramp(1, 3 * MIB / 4));
        assert_eq!((stats(&client).bytes_reserved, set(c"mappings", 0)), (3 * MIB as u64, 0));
        client.close(TIMEOUT)?;
        drop(client);
        Cuda.verify();
    }
    Ok(())
}

#[test]
fn pages_that_run_out_halfway_are_all_given_back() -> Result<()> {
    let _setting = setting(c"memory", 20 << 20);
    on_cuda(|client, stream| {
        assert_fails(stream.empty::<u8>([30 * MIB]), ErrorKind::OutOfMemory, "the driver refused");
        assert_eq!(stats(client).bytes_reserved, 0);
        stream.zeros::<u8>([20 * MIB])?.block_until_ready()
    })
}

#[test]
fn another_device_reads_pages_with_and_without_peer_access() -> Result<()> {
    for peer_access in [0, 1] {
        let _setting = setting(c"peer_access", peer_access);
        on_cuda(|client, stream| {
            set(c"peer_copies", 0);
            let near = counting(stream, 1, 3 * MIB)?;
            let far = near.copy_to(&client.device(1)?.default_memory())?;
            assert!(far.to_vec::<u32>()? == ramp(1, near.size()));
            assert_eq!(set(c"peer_copies", 0), peer_access);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_graph_is_told_when_other_memory_comes_to_the_same_address() -> Result<()> {
    on_cuda(|client, stream| {
        let mut graph = Graph::new("fill");
        let output = graph.temporary::<u32>([MIB])?;
        graph.fill(&output, 7u32);
        graph.result(&output);
        let loaded = client.compile_and_load(&graph, LoadOptions::new())?;
        // This array keeps the slab reserved, so that each output gets the same place in it.
        let _anchor = stream.empty::<u8>([2 * MIB])?;
        for _ in 0..3 {
            assert!(stream.execute(&loaded, &[])?.outputs[0].to_vec::<u32>()? == [7; MIB]);
            client.collect_garbage()?;
            assert!(client.trim()? >= 4 * MIB as u64);
        }
        Ok(())
    })
}

#[test]
fn arrays_smaller_than_a_page_close_up_to_make_room() -> Result<()> {
    const LIMIT: usize = 64 * MIB;
    let client = Cuda.builder().memory_limit(LIMIT as u64).build()?;
    let stream = client.stream()?;
    let all =
        (0..64).map(|it| Ok((counting(&stream, it, MIB)?, it))).collect::<Result<Vec<_>>>()?;
    let kept: Vec<_> = all.into_iter().step_by(2).collect();
    stream.zeros::<u8>([LIMIT / 2 * 9 / 10])?.block_until_ready()?;
    for (array, first) in kept {
        assert!(array.to_vec::<u32>()? == ramp(first, MIB / 4));
    }
    client.close(TIMEOUT)?;
    drop((client, stream));
    Cuda.verify();
    Ok(())
}
