//! The memory that a kernel reads and writes, and from that, which kernels may run side by side.

use std::ops::Range;

use arrayvec::ArrayVec;

/// No kernel has more operands than this.
const OPERANDS: usize = 20;
/// Every so many kernels, one waits for all before it and holds up all after it. So no kernel needs
/// to be compared with more than this many others.
const FENCE_EVERY: usize = 32;

#[derive(Clone, Default)]
pub(super) struct Footprint {
    read: ArrayVec<Range<u64>, OPERANDS>,
    written: ArrayVec<Range<u64>, OPERANDS>,
    /// Whether it may also use memory of unknown extent.
    unbounded: bool,
}

impl Footprint {
    pub(super) fn add(&mut self, bytes: Range<u64>, written: bool) {
        if !bytes.is_empty() {
            let list = if written { &mut self.written } else { &mut self.read };
            self.unbounded |= list.try_push(bytes).is_err();
        }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        self.unbounded || other.unbounded || self.changes(other) || other.changes(self)
    }

    /// Whether it writes anything that the other uses.
    fn changes(&self, other: &Self) -> bool {
        let used = || other.read.iter().chain(&other.written);
        self.written.iter().any(|own| used().any(|it| own.start < it.end && it.start < own.end))
    }
}

/// A part of a kernel's parameters.
pub(super) trait Touches {
    fn touch(&self, _: &mut Footprint) {}
}

impl Touches for f32 {}
impl Touches for i32 {}
impl Touches for u32 {}

/// Outside a matrix, such a field may be an address.
impl Touches for u64 {
    fn touch(&self, footprint: &mut Footprint) {
        footprint.unbounded |= *self != 0;
    }
}

impl<T: Touches, const N: usize> Touches for [T; N] {
    fn touch(&self, footprint: &mut Footprint) {
        self.iter().for_each(|part| part.touch(footprint));
    }
}

/// The kernels that one must wait for directly. Bit `n` stands for the one `n + 1` places before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Waits(u32);

impl Waits {
    /// Their places, for the kernel at `place`.
    pub(super) fn places(self, place: usize) -> impl Iterator<Item = usize> {
        (0..FENCE_EVERY)
            .filter(move |back| self.0 >> back & 1 == 1)
            .map(move |back| place - 1 - back)
    }
}

/// What each kernel of a sequence must wait for, to give the results of running them in order.
pub(super) fn order(footprints: &[&Footprint]) -> Vec<Waits> {
    let is_fence = |place: usize| place % FENCE_EVERY == FENCE_EVERY - 1;
    let mut all = Vec::with_capacity(footprints.len());
    // The same bits, for all that each kernel follows, directly or not.
    let mut follows: Vec<u32> = Vec::with_capacity(footprints.len());
    for (place, footprint) in footprints.iter().enumerate() {
        let mut direct = 0;
        let mut followed = 0;
        for (back, earlier) in (0..place).rev().take(FENCE_EVERY).enumerate() {
            if followed >> back & 1 == 0
                && (is_fence(place)
                    || is_fence(earlier)
                    || footprint.conflicts_with(footprints[earlier]))
            {
                direct |= 1 << back;
                followed |= (follows[earlier] << 1 | 1) << back;
            }
        }
        all.push(Waits(direct));
        follows.push(followed);
    }
    all
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn kernel(reads: u64, writes: u64) -> Footprint {
        let mut footprint = Footprint::default();
        footprint.add(reads..reads + 1, false);
        footprint.add(writes..writes + 1, true);
        footprint
    }

    fn waits(kernels: &[Footprint]) -> Vec<Vec<usize>> {
        let all = order(&Vec::from_iter(kernels)).into_iter().enumerate();
        all.map(|(place, waits)| waits.places(place).collect()).collect()
    }

    #[test]
    fn readers_run_side_by_side_and_the_next_writer_waits_for_both() {
        let kernels = [kernel(0, 1), kernel(1, 2), kernel(1, 3), kernel(4, 1)];
        assert_eq!(waits(&kernels), [vec![], vec![0], vec![0], vec![2, 1]]);
    }

    #[test]
    fn kernels_that_conflict_are_ordered_however_far_apart() {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        let mut any = || kernel(random.random_range(0..150), random.random_range(0..150));
        let mut kernels = Vec::from_iter((0..300).map(|_| any()));
        1u64.touch(&mut kernels[100]);
        let mut before: Vec<BTreeSet<usize>> = Vec::new();
        for (place, direct) in waits(&kernels).into_iter().enumerate() {
            let indirect = direct.iter().flat_map(|&earlier| &before[earlier]);
            before.push(direct.iter().chain(indirect).copied().collect());
            let conflicts = |&earlier: &usize| kernels[place].conflicts_with(&kernels[earlier]);
            assert!((0..place).filter(conflicts).all(|earlier| before[place].contains(&earlier)));
        }
        assert_eq!(before[100].len(), 100);
    }
}
