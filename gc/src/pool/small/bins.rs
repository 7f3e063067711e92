//! Size classes with a two-level bitmap, so that a fitting free block is found in O(1).

/// Each power of two is cut into this many classes.
const STEPS: u32 = 8;
const STEP_BITS: u32 = STEPS.ilog2();
const BINS: usize = 32 * STEPS as usize;

/// The id that stands for no node.
pub(super) const NIL: u32 = u32::MAX;

/// The class that a block of `size` is filed under.
#[inline]
pub(super) fn class(size: u32) -> usize {
    let shift = (size | STEPS).ilog2() - STEP_BITS;
    ((shift << STEP_BITS) + (size >> shift)) as usize
}

/// The first free node of each class.
pub(super) struct Bins {
    /// Bit `i` says that `classes[i]` is not zero.
    groups: u32,
    /// One bit for each class, in groups of eight, which says that the class has a node.
    classes: [u8; 32],
    heads: [u32; BINS],
}

impl Bins {
    pub(super) fn new() -> Self {
        Self { groups: 0, classes: [0; 32], heads: [NIL; BINS] }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.groups == 0
    }

    #[inline]
    pub(super) fn head(&self, class: usize) -> u32 {
        self.heads[class % BINS]
    }

    #[inline]
    pub(super) fn set_head(&mut self, class: usize, node: u32) {
        let class = class % BINS;
        let group = class >> STEP_BITS;
        let bit = 1 << (class as u32 % STEPS);
        self.heads[class] = node;
        if node != NIL {
            self.classes[group] |= bit;
            self.groups |= 1 << group;
        } else {
            self.classes[group] &= !bit;
            if self.classes[group] == 0 {
                self.groups &= !(1 << group);
            }
        }
    }

    /// The lowest class from `class` on that has a node.
    #[inline]
    pub(super) fn first_from(&self, class: usize) -> Option<usize> {
        let mut group = (class >> STEP_BITS) % 32;
        let mut classes = self.classes[group] & (u8::MAX << (class as u32 % STEPS));
        if classes == 0 {
            group = (self.groups & (!1 << group)).trailing_zeros() as usize;
            classes = *self.classes.get(group)?;
        }
        Some((group << STEP_BITS) + classes.trailing_zeros() as usize)
    }

    /// The classes that have a node, lowest first.
    pub(super) fn occupied(&self) -> impl Iterator<Item = usize> {
        std::iter::successors(self.first_from(0), |&class| self.first_from(class + 1))
    }
}
