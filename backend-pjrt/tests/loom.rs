//! Models of the order of work, with cells for buffers. `cargo xtask loom` runs them.
#![cfg(ebbtide_loom)]

use std::sync::Arc;

use ebbtide_backend_pjrt::order::{Lane, Need, Order, Terms, Ticket, Tracked, synchronize};
use ebbtide_runtime_core::sync::{model, spawn};
use ebbtide_runtime_core::{ErrorKind, Future, Result, Workers, error};
use loom::sync::atomic::{AtomicU64, Ordering::SeqCst};

type Cell = Arc<AtomicU64>;

fn world() -> (Arc<Order>, [Arc<Lane>; 2], Arc<Tracked<Cell>>) {
    let order = Arc::new(Order::new(&Workers::new()));
    let lanes = [0, 0].map(|device| order.lane(device).unwrap());
    (order, lanes, Arc::new(Tracked::new(Arc::new(AtomicU64::new(1)), None)))
}

fn issue(
    order: &Order,
    lane: &Arc<Lane>,
    buffer: &Tracked<Cell>,
    need: Need,
) -> Result<(Ticket, Cell)> {
    let (ticket, mut contents) = order.issue(&[lane], &[(buffer, need)], Terms::default())?;
    Ok((ticket, contents.remove(0)))
}

fn start(ticket: Ticket, work: impl FnOnce() + Send + 'static) -> Future {
    let future = ticket.future();
    ticket.run(true, |ticket| {
        work();
        ticket.finish(Ok(()));
    });
    future
}

#[test]
fn a_read_against_a_donation_is_refused_or_comes_first() {
    model(2, || {
        let (order, [a, b], buffer) = world();
        let (theirs, donated) = (order.clone(), buffer.clone());
        let donor = spawn("donor", move || {
            let (ticket, cell) = issue(&theirs, &b, &donated, Need::Donate).unwrap();
            start(ticket, move || cell.store(0, SeqCst)).wait().unwrap();
        });
        match issue(&order, &a, &buffer, Need::Handle) {
            Ok((ticket, cell)) => {
                start(ticket, move || assert_eq!(cell.load(SeqCst), 1)).wait().unwrap()
            }
            Err(error) => assert!(error.to_string().contains("deleted")),
        }
        donor.unwrap().join().unwrap();
    });
}

#[test]
fn an_export_against_a_donation_lets_exactly_one_succeed() {
    model(3, || {
        let (order, [a, _], buffer) = world();
        let (theirs, exported, pinned) =
            (order.clone(), buffer.clone(), Arc::new(AtomicU64::new(0)));
        let noted = pinned.clone();
        let exporter = spawn("exporter", move || {
            noted.store(theirs.read(&exported, true).is_ok().into(), SeqCst);
        });
        let donation = issue(&order, &a, &buffer, Need::Donate);
        exporter.unwrap().join().unwrap();
        assert_eq!(donation.is_ok(), pinned.load(SeqCst) == 0);
    });
}

/// The plugin has both, and reports the reader's success before or after the writer's failure.
#[test]
fn a_failure_against_its_readers_end_reaches_that_reader_and_is_reported_once() {
    model(3, || {
        let (order, lanes, buffer) = world();
        let (mut write, _) = issue(&order, &lanes[0], &buffer, Need::Overwrite).unwrap();
        write.mark_sent();
        let plugin = spawn("plugin", move || write.finish(Err(error!(Driver, "on purpose"))));
        let (read, _) = issue(&order, &lanes[1], &buffer, Need::Handle).unwrap();
        let read = start(read, || ());
        assert_eq!(synchronize(&lanes[1..], None).unwrap_err().kind(), ErrorKind::Driver);
        synchronize(&lanes, None).unwrap();
        assert!(read.wait().is_err());
        plugin.unwrap().join().unwrap();
    });
}

#[test]
fn work_that_ends_out_of_order_is_done_in_order_before_a_shutdown() {
    model(3, || {
        let (order, [a, _], buffer) = world();
        let [(first, cell), (second, _)] = [(); 2].map(|()| {
            let (mut ticket, cell) = issue(&order, &a, &buffer, Need::Handle).unwrap();
            ticket.mark_sent();
            (ticket, cell)
        });
        let (written, later) = (cell.clone(), second.future());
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
