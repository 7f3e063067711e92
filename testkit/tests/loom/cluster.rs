//! A model of the order of exchanges between processes. See Note [Order of exchanges].

use std::sync::{Arc, Mutex};

use ebbtide::{BoxError, Client, Cluster, DType, Membership, ReduceOp};
use ebbtide_runtime_core::sync::{model, spawn};

/// A cluster of one process, which logs the exchanges that it is asked to make.
#[derive(Clone, Default)]
struct Logging(Arc<Mutex<Log>>);

#[derive(Default)]
struct Log {
    /// The first byte of each exchange's header, which says what kind of exchange it is.
    kinds: Vec<u8>,
    /// What the cluster was given when it was passed to the client's builder.
    membership: Option<Membership>,
}

impl Cluster for Logging {
    fn process_index(&self) -> usize {
        0
    }

    fn process_count(&self) -> usize {
        1
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        self.0.lock().unwrap().kinds.push(own[0]);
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
        self.0.lock().unwrap().membership = Some(membership);
    }
}

#[test]
fn an_exchange_against_leaving_runs_before_the_farewell_or_is_refused() {
    model(2, || {
        let cluster = Logging::default();
        // This client cannot start, since the option is only for PJRT plugins. It then queues one
        // exchange to report its failure (`F`), and leaves the job (`L`). It has no threads of its
        // own, which keeps the model small.
        let builder = Client::builder().plugin_option("for a plugin", 1).cluster(cluster.clone());
        let membership = cluster.0.lock().unwrap().membership.take().unwrap();
        let leaver = spawn("model", move || membership.leave().wait().unwrap()).unwrap();
        builder.build().unwrap_err();
        leaver.join().unwrap();
        let log = &cluster.0.lock().unwrap().kinds;
        assert!(log == b"FL" || log == b"L", "the headers were {log:?}");
    });
}
