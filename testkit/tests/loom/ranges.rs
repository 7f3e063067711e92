//! Models in which threads use different views of one array, whose two elements are its *pages*.

use std::ops::Range;

use ebbtide::{Array, ErrorKind, Source};
use ebbtide_runtime_core::sync::model;
use ebbtide_testkit::Fault;

use super::{Rig, rig, thread, value};

impl Rig {
    /// Makes an array with these two elements, and returns a view of each.
    fn pages(&self, values: [u32; 2]) -> [Array; 2] {
        let both = self.a.put(values, [2]).unwrap();
        [0..1, 1..2].map(|page| both.slice(page).unwrap())
    }
}

#[test]
fn two_threads_submit_crosswise_on_two_pages() {
    model(3, || {
        let rig = rig(true, |it| it);
        let [x, y] = rig.pages([1, 10]);
        rig.launch_crosswise(&x, &y);
        rig.settle();
        assert_eq!(rig.sim.take_violations(), [""; 0], "the pages were not ordered");
        let result = (value(&x), value(&y));
        assert!(result == (12, 11) || result == (11, 21), "{result:?}");
    });
}

#[test]
fn a_failure_of_one_page_against_its_readers_spares_the_other_page() {
    model(3, || {
        let rig = rig(true, |it| it);
        let [spoilt, healthy] = rig.pages([1, 2]);
        let [first, second] = rig.pages([10, 20]);
        rig.sim.inject(Fault::Execute);
        rig.b.fill(&spoilt, 5u32).unwrap();
        let sim = rig.sim.clone();
        let device = thread(move || sim.step());
        let failed = rig.b.launch(&rig.add, 1, (&spoilt, &first)).unwrap();
        rig.b.launch(&rig.add, 1, (&healthy, &second)).unwrap();
        assert!(device());
        rig.settle();
        let kind = failed.wait().map_err(|error| error.kind());
        assert_eq!(kind, Err(ErrorKind::Driver), "a mark was lost");
        assert_eq!(value(&second), 22);
        rig.finish();
    });
}

#[test]
fn a_host_read_of_a_view_against_a_write_sees_one_whole_value() {
    model(2, || {
        let rig = rig(false, |it| it);
        let set = Source::closure("set", |_: Range<usize>, both: &mut [u32]| {
            both[0] = 1;
            loom::thread::yield_now();
            both[1] = 1;
        });
        let set = rig.client.kernel(set).unwrap();
        let view = rig.a.put([0u32; 3], [3]).unwrap().slice(1..).unwrap();
        let read = view.clone();
        let reader = thread(move || read.to_vec::<u32>().unwrap());
        rig.a.launch(&set, 1, (&view,)).unwrap().wait().unwrap();
        let seen = reader();
        rig.settle();
        assert_eq!(rig.sim.take_violations(), [""; 0], "the read was not ordered");
        assert!(seen == [0, 0] || seen == [1, 1], "the read was not ordered");
    });
}

#[test]
fn a_drop_against_the_read_of_a_page_keeps_the_whole_block() {
    model(3, || {
        let rig = rig(true, |it| it.memory_limit(128));
        let [page, other_page] = rig.pages([5, 6]);
        let sum = rig.put(1);
        rig.b.launch(&rig.add, 1, (&page, &sum)).unwrap();
        let sim = rig.sim.clone();
        let device = thread(move || sim.step());
        drop((page, other_page));
        // The only room for this array is the block of the pages, which the host writes at once.
        let _next = rig.put(9);
        assert!(device());
        rig.settle();
        assert_eq!((rig.sim.take_violations().len(), value(&sum)), (0, 6), "reused early");
    });
}

#[test]
fn defragmenting_against_the_write_of_a_page_loses_no_write() {
    model(2, || {
        let rig = Rig::with_spare_room();
        let [one, sum] = rig.pages([1, 10]);
        let a = rig.a.clone();
        let add = rig.add.clone();
        let theirs = sum.clone();
        let launch = move || a.launch(&add, 1, (&one, &theirs)).unwrap();
        rig.race(launch, || rig.client.defragment().unwrap());
        assert_eq!(value(&sum), 11, "a write was lost");
        rig.finish();
    });
}
