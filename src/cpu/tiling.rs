//! How ops are cut into tiles and shared between threads. No cut changes a result.

use std::ops::Range;

use fearless_simd::dispatch;

use super::lanes::{LANES, times};
use super::{Cpu, SimdLevel};
use crate::{Result, View, ViewMut};

/// The largest tile of a product, as rows of its left operand by columns of its right. Its sums
/// and its packed panels fit the L2 cache together.
pub(super) const TILE: [usize; 2] = [384, 288];

/// The most columns of an element-wise tile, so that a row's intermediate values fit on the stack.
/// Every unit of a product's columns divides it.
pub(super) const ROW: usize = 1152;

/// What one normal value costs, in multiply-adds.
pub(super) const NOISE_WORK: usize = 32;

/// What the update of one weight costs, in multiply-adds.
pub(super) const UPDATE_WORK: usize = 100;

/// What moving one value costs, in multiply-adds.
pub(super) const COPY_WORK: usize = 12;

impl Cpu {
    /// The threads and the tile for a product that costs `work` multiply-adds per output. The
    /// tile's sides are multiples of `unit`, and pass `largest` only to be so.
    pub(super) fn product_tiling(
        &self,
        [rows, cols]: [usize; 2],
        work: usize,
        [unit, largest]: [[usize; 2]; 2],
    ) -> (usize, [usize; 2]) {
        let threads = self.pool.threads_for((rows * cols).saturating_mul(work + NOISE_WORK));
        let mut counts = [rows.div_ceil(largest[0]).max(1), cols.div_ceil(largest[1]).max(1)];
        let size = |counts: [usize; 2]| {
            [0, 1]
                .map(|axis| [rows, cols][axis].div_ceil(counts[axis]).next_multiple_of(unit[axis]))
        };
        // A tile costs its area, and the reading of its operands in proportion to its sides.
        let cost =
            |counts: &[usize; 2]| size(*counts).map(|side| side + 16).iter().product::<usize>();
        // Cut further, the cheaper way, until the threads get equal shares.
        while counts[0] * counts[1] % threads != 0 && counts[0] * counts[1] < 4 * threads {
            counts =
                std::cmp::min_by_key([counts[0] + 1, counts[1]], [counts[0], counts[1] + 1], cost);
        }
        (threads, size(counts))
    }

    /// The columns of a backward product that are packed at once: a few whole panels.
    pub(super) fn strip(&self) -> usize {
        if self.simd == SimdLevel::Avx512 { 384 } else { TILE[1] }
    }

    /// `out = a ⊙ b`
    pub(super) fn run_times<'a>(
        &self,
        a: View<'_>,
        b: View<'_>,
        mut out: ViewMut<'a>,
    ) -> Result<View<'a>> {
        let (threads, size) = self.row_tiling(out.shape(), COPY_WORK);
        self.pool.run(threads, out.reborrow().tiles(size), |mut tile| {
            let (a, b) = (tile.of(a), tile.of(b));
            dispatch!(self.level, simd => times(simd, Some(a), b, &mut tile.out));
            Ok(())
        })?;
        Ok(out.into_view())
    }

    /// The threads and the tile for a pass that costs `work` multiply-adds per element.
    pub(super) fn row_tiling(&self, [rows, cols]: [usize; 2], work: usize) -> (usize, [usize; 2]) {
        let width = cols.clamp(1, ROW);
        // A short row costs as much as a whole vector.
        let work = (rows * cols.max(LANES)).saturating_mul(work);
        (self.pool.threads_for(work), [8 * ROW / width.max(LANES), width])
    }
}

impl Cpu {
    /// Visits each row of `out` with its number, for a job on a matrix of this `shape`.
    pub(super) fn for_rows(
        &self,
        shape: [usize; 2],
        work: usize,
        out: crate::ViewMut<'_>,
        visit: impl Fn(usize, &mut [f32]) -> crate::Result<()> + Sync,
    ) -> crate::Result<()> {
        let (threads, [height, _]) = self.row_tiling(shape, work);
        self.pool.run(threads, out.tiles([height, usize::MAX]), |mut tile| {
            tile.rows.enumerate().try_for_each(|(i, row)| visit(row, tile.out.row(i)))
        })
    }
}

/// Cuts a range into pieces of `size`.
pub(super) fn pieces(
    range: Range<usize>,
    size: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}
