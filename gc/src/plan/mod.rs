//! Planning a graph's memory: when each temporary is freed, and where it lies until then.

mod occupancy;
mod placement;
mod release;

use self::placement::{Lifetime, Placement};
pub use self::release::{ReleasePlan, Temporary};

impl ReleasePlan {
    /// [`Placement::new`], from the bytes, first step and last step of each lifetime.
    #[doc(hidden)]
    pub fn place(
        values: [Vec<(u64, usize, usize)>; 2],
        alignment: u64,
    ) -> crate::Result<Placement> {
        let life = |(bytes, first, last)| Lifetime { bytes, first, last };
        let [temporaries, hosts] = values.map(|it| it.into_iter().map(life).collect::<Vec<_>>());
        Placement::new(&temporaries, &hosts, alignment)
    }
}
