//! How much memory a pool takes at a time, and when it gives some back without being asked. These
//! are all the numbers that decide a pool's size; `cargo xtask bench pool` shows what a change to
//! them does.

const MIB: u64 = 1 << 20;

/// Blocks up to this size are kept apart, so that they leave no short holes between large ones. With
/// a higher bound, more memory sits in slabs that the large blocks cannot use.
const MAX_SMALL_BLOCK: u64 = 128 << 10;
const MIN_SLAB: u64 = 2 * MIB;
pub(super) const MAX_SMALL_SLAB: u64 = 32 * MIB;
const MAX_SHARED_SLAB: u64 = 1024 * MIB;
/// The most addresses that are reserved at a time, unless one request needs more.
const MAX_RESERVATION: u64 = 256 << 30;
/// Under a limit of fewer pages than this, rounding to pages would waste more than it saves.
const MIN_PAGES: u64 = 32;

/// The sizes that follow from a pool's options.
#[derive(Clone, Copy)]
pub(super) struct Sizing {
    limit: u64,
    max_allocation: u64,
    /// The largest slab that is made for several blocks. It is a small part of the limit, so that
    /// there is room to empty such a slab.
    max_shared_slab: u64,
}

impl Sizing {
    pub(super) fn new(limit: u64, max_allocation: u64, alignment: u64) -> Self {
        let most = (limit / 16).min(max_allocation).clamp(alignment, MAX_SHARED_SLAB);
        Self { limit, max_allocation, max_shared_slab: 1 << most.ilog2() }
    }

    #[inline]
    pub(super) fn is_small(&self, size: u64) -> bool {
        size <= MAX_SMALL_BLOCK.min(self.max_shared_slab / 2)
    }

    /// The size of the pool's pages, given the least that its source and alignment allow. It is
    /// `None` if that is too coarse for the limit. Where the limit is large, pages finer than 2 MiB
    /// would only cost more calls and break up the system's huge pages.
    pub(super) fn page(&self, least: u64) -> Option<u64> {
        let preferred = 1 << (self.limit / 256).clamp(1, 2 * MIB).ilog2();
        (least <= self.limit / MIN_PAGES).then_some(least.max(preferred))
    }

    /// The size of the next slab for small blocks, given the bytes of the earlier ones.
    pub(super) fn small_slab(&self, size: u64, earlier: u64) -> u64 {
        self.slab_for(size, (earlier / 16).min(MAX_SMALL_SLAB))
    }

    /// The size of the next plain slab for large blocks, until the pool has had to
    /// [trade](Self::trade).
    ///
    /// A slab for several blocks is about a 48th of the pool, which bounds its unused part. If it
    /// would hold only a few blocks, it would mostly be left with a long tail that fits nothing, so
    /// then the slab is made for one block.
    pub(super) fn large_slab(&self, size: u64, reserved: u64) -> u64 {
        let shared = self.slab_for(size, reserved / 48);
        if size >= MIB && shared / size < 8 { size } else { shared }
    }

    /// The size of the next plain slab for large blocks, once the pool has had to
    /// [trade](Self::trade). `traded` is the bytes that were given back for this slab. A trade
    /// shows that sizes vary, and such sizes tend to grow, so the slab has some room to spare.
    pub(super) fn roomy_slab(&self, size: u64, reserved: u64, traded: u64) -> u64 {
        let wanted = (reserved / 32).max(traded + reserved / 64);
        wanted.max(MIN_SLAB.min(self.max_shared_slab)).min(self.max_allocation).max(size)
    }

    /// Sizes recur, so a slab holds a whole number of the block that it is made for.
    fn slab_for(&self, size: u64, wanted: u64) -> u64 {
        let most = wanted.max(MIN_SLAB).min(self.max_shared_slab);
        size.max(most - most % size)
    }

    /// How many bytes of pages to commit when `needed` are missing. Taking a few more keeps a pool
    /// that grows a little in every step from calling its source in every step.
    pub(super) fn pages(&self, needed: u64, reserved: u64, page: u64) -> u64 {
        needed.max(reserved / 256).next_multiple_of(page)
    }

    /// How many addresses to reserve. With twice the limit, a request nearly always finds a place
    /// past the holes that released pages leave.
    pub(super) fn reservation(&self, size: u64, page: u64) -> Option<u64> {
        self.limit.saturating_mul(2).min(MAX_RESERVATION).max(size).checked_next_multiple_of(page)
    }

    /// To *trade* is to give idle plain slabs back, and take one slab of their total size. This is
    /// the most bytes to trade when the pool would otherwise grow to `reserved`.
    ///
    /// Blocks cannot merge across slabs, so trading is how a pool of plain slabs comes to fit sizes
    /// that vary. Trades stop by themselves, since each leaves fewer and larger slabs.
    pub(super) fn trade(&self, reserved: u64, peak_live: u64) -> u64 {
        let too_much = reserved > self.limit.min(peak_live.saturating_add(peak_live / 32));
        if too_much { self.max_allocation } else { 0 }
    }

    /// How many bytes of new slabs are worth making, to keep requests of `size` out of a plain slab
    /// of `slab` bytes. `is_free` says that the slab is wholly free.
    ///
    /// One long-lived block in that slab would keep it from going back to the source, and from
    /// holding a block of its own size again. That matters most where the limit has no room for
    /// several such slabs. Requests that pass this budget are more than a few stray ones, and the
    /// slab is split for them.
    pub(super) fn budget_to_keep_whole(&self, slab: u64, is_free: bool, size: u64) -> u64 {
        if slab > self.limit / 4 && (is_free || size <= MIB) {
            slab / 8
        } else if is_free && size <= MIB {
            (slab / 8).min(8 * MIB)
        } else {
            0
        }
    }

    /// Whether the idle memory of small blocks should go back to the source before that of large
    /// blocks grows, or the other way round.
    ///
    /// `overlap` is the smaller of two amounts: the idle memory of the one kind, and all the memory
    /// of the other. `returned` is what has gone back for this reason so far. It raises the bar
    /// each time, so a program that keeps alternating between the kinds soon keeps memory for both.
    pub(super) fn has_too_much_idle(&self, overlap: u64, peak_live: u64, returned: u64) -> bool {
        overlap.saturating_sub(returned) > (peak_live / 32).max(64 * MIB)
    }
}
