//! Scenarios about collectives. Two clients of the target, each on its own thread, stand in for two
//! processes.

use ebbtide::{Cluster, ReduceOp, Result};

use super::{Case, Stall, ramp, values};
use crate::Threads;

pub fn collectives_keep_stream_order_though_their_arrays_are_dropped(case: &Case) -> Result<()> {
    let member = |cluster: Threads| {
        let index = cluster.process_index() as u32;
        let rig = case.rig_with(|builder| builder.cluster(cluster))?;
        let x = rig.a.zeros::<u32>([2, 3])?;
        let y = rig.a.put(ramp(10 * index, 4), [4])?;
        let stall = case.stall(&rig.a, Stall::Callback)?;
        rig.a.fill(&x, index + 1)?;
        rig.a.all_reduce(&x.row(1)?, ReduceOp::Sum)?;
        // Collectives run in the order of the calls. So these two follow the stalled `all_reduce`,
        // although they are on another stream.
        let sent = rig.b.broadcast(&y, 1)?;
        let all = rig.b.all_gather(&x)?;
        rig.a.fill(&x, 9u32)?;
        drop(x);
        assert!(!sent.is_ready(), "a collective has overtaken an earlier one");
        drop(stall);
        assert_eq!(all.shape(), [2, 2, 3]);
        assert_eq!(values(&all)?, [1, 1, 1, 3, 3, 3, 2, 2, 2, 3, 3, 3]);
        assert_eq!(values(&y)?, ramp(10, 4));
        rig.client.synchronize()
    };
    Threads::run(2, member).into_iter().collect()
}
