//! The kernel for a left operand that is largely zeros: gradients behind a ReLU, or pruned weights.
//!
//! One row at a time meets one panel, which stays in the L1 cache, and only the row's non-zero
//! values cost a multiplication. A bit mask finds them, so the operand is not copied.

use fearless_simd::prelude::*;

use super::lanes::{LANES, Register, load, prefetch, store_sums};
use crate::{View, ViewMut};

/// The most depth per pass: a panel then fits the L1 cache, and a row's mask one word.
pub(super) const DEPTH: usize = 64;
/// A narrower product leaves too few sums to overlap.
pub(super) const MIN_COLS: usize = 48;
/// The rows whose masks are kept at once.
const ROWS: usize = 384;
/// The largest share of non-zero values at which this kernel beats the dense one.
const MAX_DENSITY: f32 = 0.65;

/// Estimates the share of a matrix that `counts`, from a short run of each of some rows.
#[inline(always)]
pub(super) fn sampled_density(
    [rows, depth]: [usize; 2],
    sampled_rows: usize,
    counts: impl Fn(usize, usize) -> bool,
) -> f32 {
    let mut seen = 0;
    let mut counted = 0;
    for (turn, row) in (0..rows).step_by(rows.div_ceil(sampled_rows).max(1)).enumerate() {
        let start = turn * 5 * LANES % depth.saturating_sub(LANES).max(1);
        let cols = start..depth.min(start + LANES);
        seen += cols.len();
        counted += cols.filter(|&col| counts(row, col)).count();
    }
    counted as f32 / seen.max(1) as f32
}

/// Estimates the share that is not zero from about 500 values. A wrong guess costs only time.
pub(super) fn density(matrix: View<'_>) -> f32 {
    sampled_density(matrix.shape(), 32, |row, col| matrix.row::<f32>(row)[col] != 0.0)
}

/// Whether this kernel should beat the dense one.
pub(super) fn pays(matrix: View<'_>) -> bool {
    pays_at(matrix.width(), || density(matrix))
}

pub(super) fn pays_at(depth: usize, density: impl FnOnce() -> f32) -> bool {
    depth >= 2 * LANES && density() < MAX_DENSITY
}

#[inline(never)]
pub(super) fn sweep<S: Simd, V: Register<S>, const WIDTH: usize>(
    simd: S,
    left: View<'_>,
    panels: &[f32],
    out: ViewMut<'_>,
    accumulate: bool,
) {
    let depth = left.shape()[1];
    assert!(depth <= DEPTH);
    simd.vectorize(
        #[inline(always)]
        || {
            for mut tile in out.tiles([ROWS, usize::MAX]) {
                let (left, pitch) = (left.rows(tile.rows.clone()), tile.out.layout().pitch);
                let mut masks = [0u64; ROWS];
                for (i, mask) in masks[..tile.rows.len()].iter_mut().enumerate() {
                    let row = left.row::<f32>(i);
                    for at in (0..depth).step_by(LANES) {
                        prefetch(row.as_ptr().wrapping_add(4 * left.layout().pitch + at));
                        *mask |= load(simd, row, at).simd_ne(0.0).to_bitmask() << at;
                    }
                }
                for (col, panel) in
                    tile.cols.clone().step_by(WIDTH).zip(panels.as_chunks().0.chunks(depth))
                {
                    for (i, mask) in masks[..tile.rows.len()].iter().enumerate() {
                        let (row, out) = (left.row::<f32>(i), &mut tile.out.row::<f32>(i)[col..]);
                        (0..WIDTH)
                            .step_by(LANES)
                            .for_each(|j| prefetch(out.as_ptr().wrapping_add(2 * pitch + j)));
                        if let Some(out) = out.first_chunk_mut::<WIDTH>() {
                            sum::<S, V, WIDTH, 12>(simd, row, *mask, panel, out, accumulate);
                        } else {
                            match out.len().div_ceil(V::LEN) {
                                ..=2 => {
                                    sum::<S, V, WIDTH, 2>(simd, row, *mask, panel, out, accumulate)
                                }
                                3..=5 => {
                                    sum::<S, V, WIDTH, 5>(simd, row, *mask, panel, out, accumulate)
                                }
                                6..=8 => {
                                    sum::<S, V, WIDTH, 8>(simd, row, *mask, panel, out, accumulate)
                                }
                                _ => {
                                    sum::<S, V, WIDTH, 12>(simd, row, *mask, panel, out, accumulate)
                                }
                            }
                        }
                    }
                }
            }
        },
    );
}

/// Sums the panel's rows, weighted by the row's values that `mask` marks, in up to `REGISTERS`.
#[inline(always)]
fn sum<S: Simd, V: Register<S>, const WIDTH: usize, const REGISTERS: usize>(
    simd: S,
    row: &[f32],
    mut mask: u64,
    panel: &[[f32; WIDTH]],
    out: &mut [f32],
    accumulate: bool,
) {
    assert!(row.len() <= panel.len());
    let mut sums = [V::splat(simd, 0.0); REGISTERS];
    while mask != 0 {
        let k = mask.trailing_zeros() as usize;
        mask &= mask - 1;
        // SAFETY: `sweep` sets a bit only for a value of the row, and the panel is as deep.
        let (left, right) = unsafe { (*row.get_unchecked(k), panel.get_unchecked(k)) };
        let left = V::splat(simd, left);
        for (sum, right) in sums.iter_mut().zip(right.chunks_exact(V::LEN)) {
            *sum = left.mul_add(V::from_slice(simd, right), *sum);
        }
    }
    store_sums(simd, &sums, out, accumulate);
}
