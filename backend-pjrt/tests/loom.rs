//! Loom models of the order of work. No plugin takes part: an atomic number stands for the content
//! of a buffer, and a thread for the plugin. `cargo xtask loom` runs them.
#![cfg(ebbtide_loom)]

use std::sync::Arc;

use ebbtide_backend_pjrt::order::{
    Access, IssueOptions, IssuedWork, Order, StreamOrder, Tracked, synchronize,
};
use ebbtide_runtime_core::sync::{model, spawn};
use ebbtide_runtime_core::{ErrorKind, Future, Result, Workers, error};
use loom::sync::atomic::{AtomicU64, Ordering::SeqCst};

type Cell = Arc<AtomicU64>;

fn two_streams_and_a_buffer() -> (Arc<Order>, [Arc<StreamOrder>; 2], Arc<Tracked<Cell>>) {
    let order = Arc::new(Order::new(&Workers::new()));
    let streams = [0, 0].map(|device| order.new_stream(device).unwrap());
    (order, streams, Arc::new(Tracked::new(Arc::new(AtomicU64::new(1)), None)))
}

fn issue(
    order: &Order,
    stream: &Arc<StreamOrder>,
    buffer: &Tracked<Cell>,
    access: Access,
) -> Result<(IssuedWork, Cell)> {
    let (work, mut contents) =
        order.issue(&[stream], &[(buffer, access)], IssueOptions::default())?;
    Ok((work, contents.remove(0)))
}

fn start(work: IssuedWork, body: impl FnOnce() + Send + 'static) -> Future {
    let future = work.future();
    work.run(true, |work| {
        body();
        work.finish(Ok(()));
    });
    future
}

#[test]
fn a_read_against_a_donation_is_refused_or_comes_first() {
    model(2, || {
        let (order, [a, b], buffer) = two_streams_and_a_buffer();
        let theirs = order.clone();
        let donated = buffer.clone();
        let donor = spawn("donor", move || {
            let (work, cell) = issue(&theirs, &b, &donated, Access::Donate).unwrap();
            start(work, move || cell.store(0, SeqCst)).wait().unwrap();
        });
        match issue(&order, &a, &buffer, Access::PluginRead) {
            Ok((work, cell)) => {
                start(work, move || assert_eq!(cell.load(SeqCst), 1)).wait().unwrap()
            }
            Err(error) => assert!(error.to_string().contains("deleted")),
        }
        donor.unwrap().join().unwrap();
    });
}

#[test]
fn an_export_against_a_donation_lets_exactly_one_succeed() {
    model(3, || {
        let (order, [a, _], buffer) = two_streams_and_a_buffer();
        let theirs = order.clone();
        let exported = buffer.clone();
        let pinned = Arc::new(AtomicU64::new(0));
        let noted = pinned.clone();
        let exporter = spawn("exporter", move || {
            noted.store(theirs.read(&exported, true).is_ok().into(), SeqCst);
        });
        let donation = issue(&order, &a, &buffer, Access::Donate);
        exporter.unwrap().join().unwrap();
        assert_eq!(donation.is_ok(), pinned.load(SeqCst) == 0);
    });
}

/// The plugin has been given both a write and a read of its result. It may report the read's
/// success before or after the write's failure.
#[test]
fn a_failure_against_its_readers_end_reaches_that_reader_and_is_reported_once() {
    model(3, || {
        let (order, streams, buffer) = two_streams_and_a_buffer();
        let (mut write, _) = issue(&order, &streams[0], &buffer, Access::Overwrite).unwrap();
        write.mark_sent();
        let plugin = spawn("plugin", move || write.finish(Err(error!(Driver, "on purpose"))));
        let (read, _) = issue(&order, &streams[1], &buffer, Access::PluginRead).unwrap();
        let read = start(read, || ());
        assert_eq!(synchronize(&streams[1..], None).unwrap_err().kind(), ErrorKind::Driver);
        synchronize(&streams, None).unwrap();
        assert!(read.wait().is_err());
        plugin.unwrap().join().unwrap();
    });
}

#[test]
fn work_that_ends_out_of_order_is_done_in_order_before_a_shutdown() {
    model(3, || {
        let (order, [a, _], buffer) = two_streams_and_a_buffer();
        let [(first, cell), (second, _)] = [(); 2].map(|()| {
            let (mut work, cell) = issue(&order, &a, &buffer, Access::PluginRead).unwrap();
            work.mark_sent();
            (work, cell)
        });
        let written = cell.clone();
        let later = second.future();
        let plugin = spawn("plugin", move || {
            written.store(2, SeqCst);
            first.finish(Ok(()));
        });
        second.finish(Ok(()));
        assert!(!later.is_ready() || cell.load(SeqCst) == 2);
        order.close().wait().unwrap();
        assert!(later.is_ready() && cell.load(SeqCst) == 2);
        plugin.unwrap().join().unwrap();
    });
}
