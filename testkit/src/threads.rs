//! A [`Cluster`] whose processes are threads, so that collectives can be tested without MPI.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use ebbtide::{BoxError, Cluster, DType, ReduceOp};

/// One member of a cluster within this process. Its reductions support only `u32` and `f32`.
pub struct Threads {
    index: usize,
    /// A channel to each member, this one included, by the member's index.
    to: Vec<Sender<Vec<u8>>>,
    /// A channel from each member, this one included, by the member's index.
    from: Vec<Receiver<Vec<u8>>>,
}

impl Threads {
    /// Makes a cluster of `count` members, and calls `body` with each on a thread of its own.
    /// Returns the results in the order of the members.
    pub fn run<R: Send>(count: usize, body: impl Fn(Self) -> R + Sync) -> Vec<R> {
        let mut members: Vec<_> =
            (0..count).map(|index| Self { index, to: Vec::new(), from: Vec::new() }).collect();
        for (from, to) in (0..count).flat_map(|from| (0..count).map(move |to| (from, to))) {
            let (sender, receiver) = mpsc::channel();
            members[from].to.push(sender);
            members[to].from.push(receiver);
        }
        thread::scope(|scope| {
            let running: Vec<_> = members.into_iter().map(|it| scope.spawn(|| body(it))).collect();
            running.into_iter().map(|it| it.join().unwrap_or_else(|it| resume_unwind(it))).collect()
        })
    }

    /// Sends `own` to every member, and returns what each member has sent, in their order.
    fn share(&self, own: &[u8]) -> Result<Vec<Vec<u8>>, BoxError> {
        self.to.iter().try_for_each(|to| to.send(own.to_vec()))?;
        Ok(self.from.iter().map(Receiver::recv).collect::<Result<_, _>>()?)
    }
}

/// Applies `op` to two elements, which are given and returned as bytes.
fn combine(dtype: DType, op: ReduceOp, a: [u8; 4], b: [u8; 4]) -> [u8; 4] {
    let widen = |it| match dtype {
        DType::U32 => f64::from(u32::from_ne_bytes(it)),
        DType::F32 => f64::from(f32::from_ne_bytes(it)),
        _ => panic!("this cluster cannot combine {dtype}"),
    };
    let result = match (op, widen(a), widen(b)) {
        (ReduceOp::Sum, a, b) => a + b,
        (ReduceOp::Product, a, b) => a * b,
        (ReduceOp::Min, a, b) => a.min(b),
        (ReduceOp::Max, a, b) => a.max(b),
        _ => panic!("this cluster cannot take the {op}"),
    };
    if dtype == DType::U32 { (result as u32).to_ne_bytes() } else { (result as f32).to_ne_bytes() }
}

impl Cluster for Threads {
    fn process_index(&self) -> usize {
        self.index
    }

    fn process_count(&self) -> usize {
        self.to.len()
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        all.copy_from_slice(&self.share(own)?.concat());
        Ok(())
    }

    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<(), BoxError> {
        data.copy_from_slice(&self.share(data)?[root]);
        Ok(())
    }

    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, op: ReduceOp) -> Result<(), BoxError> {
        let all = self.share(data)?;
        data.copy_from_slice(&all[0]);
        for theirs in &all[1..] {
            for (ours, theirs) in data.as_chunks_mut().0.iter_mut().zip(theirs.as_chunks().0) {
                *ours = combine(dtype, op, *ours, *theirs);
            }
        }
        Ok(())
    }
}
