//! The turns of a job.

use std::sync::{Arc, Mutex};

use ebbtide::{BoxError, Cluster, DType, Membership, ReduceOp};
use ebbtide_runtime_core::sync::{model, spawn};
use ebbtide_testkit::{Sim, SimOptions};

/// A job of one, which logs the first byte of each header.
#[derive(Clone, Default)]
struct Logging(Arc<Mutex<(Vec<u8>, Option<Membership>)>>);

impl Cluster for Logging {
    fn process_index(&self) -> usize {
        0
    }

    fn process_count(&self) -> usize {
        1
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        self.0.lock().unwrap().0.push(own[0]);
        all.copy_from_slice(own);
        Ok(())
    }

    fn broadcast(&mut self, _: &mut [u8], _: usize) -> Result<(), BoxError> {
        Err("no model broadcasts".into())
    }

    fn all_reduce(&mut self, _: &mut [u8], _: DType, _: ReduceOp) -> Result<(), BoxError> {
        Err("no model reduces".into())
    }

    fn joining(&mut self, membership: Membership) {
        self.0.lock().unwrap().1 = Some(membership);
    }
}

#[test]
fn an_exchange_against_leaving_runs_before_the_farewell_or_is_refused() {
    model(2, || {
        let sim = Sim::new(SimOptions::new().device_count(1).manual(true));
        let cluster = Logging::default();
        let client = sim.builder().cluster(cluster.clone()).build().unwrap();
        let (_joining, membership) = std::mem::take(&mut *cluster.0.lock().unwrap());
        let membership = membership.unwrap();
        let leaver = spawn("model", move || membership.leave().wait().unwrap()).unwrap();
        let queued = client.current_stream().unwrap().refuse_collective("planned").is_ok();
        leaver.join().unwrap();
        assert_eq!(cluster.0.lock().unwrap().0, if queued { &b"FL"[..] } else { b"L" });
    });
}
