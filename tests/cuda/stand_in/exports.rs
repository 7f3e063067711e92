//! Tests of the calls that the release of an export costs.

use std::time::Duration;

use ebbtide::Result;

use crate::sharing::exercise;
use crate::target::{on_cuda, set, setting};

#[test]
fn exported_arrays_wait_out_a_capture_and_share_an_event_or_else_a_synchronisation() -> Result<()> {
    for (version, used, unused) in [
        (13_000, c"context_records", c"synchronizations"),
        (12_040, c"synchronizations", c"context_records"),
    ] {
        let _version = setting(c"version", version);
        on_cuda(|client, stream| {
            let capture = setting(c"capturing", 1);
            set(used, 0);
            set(unused, 0);
            (0..100).try_for_each(|_| stream.empty::<u8>([256])?.export().map(drop))?;
            std::thread::sleep(Duration::from_millis(30));
            assert_eq!(client.device(0)?.memory_stats()?.bytes_pending, 100 * 256);
            drop(capture);
            client.collect_garbage()?;
            assert_eq!(set(unused, 0), 0);
            assert!((1..=2).contains(&set(used, 0)));
            // The NVRTC at hand is too new for the older driver.
            if version >= 13_000 { exercise(client, 0) } else { Ok(()) }
        })?;
    }
    Ok(())
}
