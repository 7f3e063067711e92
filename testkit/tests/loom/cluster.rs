//! The turns of a job.

use std::sync::{Arc, Mutex};

use ebbtide::{BoxError, Client, Cluster, DType, Membership, ReduceOp};
use ebbtide_runtime_core::sync::{model, spawn};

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
        let cluster = Logging::default();
        // A client that cannot start queues one exchange and leaves, and has no threads of its own.
        let builder = Client::builder().plugin_option("for a plugin", 1).cluster(cluster.clone());
        let membership = cluster.0.lock().unwrap().1.take().unwrap();
        let leaver = spawn("model", move || membership.leave().wait().unwrap()).unwrap();
        builder.build().unwrap_err();
        leaver.join().unwrap();
        let log = &cluster.0.lock().unwrap().0;
        assert!(log == b"FL" || log == b"L", "the headers were {log:?}");
    });
}
