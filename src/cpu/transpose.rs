//! Transposing, in square blocks of registers.

use fearless_simd::f32x4;
use fearless_simd::prelude::*;

use super::lanes::{LANES, Lanes, Register};
use crate::{View, ViewMut};

/// `to = fromᵀ`, squared if `SQUARE`.
#[inline(never)]
pub(super) fn transpose<S: Simd, const SQUARE: bool>(simd: S, from: View<'_>, mut to: ViewMut<'_>) {
    let [rows, cols] = from.shape();
    assert_eq!(to.shape(), [cols, rows]);
    simd.vectorize(
        #[inline(always)]
        || match rows.min(cols) {
            LANES.. if S::f32s::LEN == LANES => {
                blocks::<S, Lanes<S>, LANES, SQUARE>(simd, from, to)
            }
            4.. => blocks::<S, f32x4<S>, 4, SQUARE>(simd, from, to),
            _ if rows < cols => {
                let (target, pitch) = (to.as_mut_ptr::<f32>(), to.layout().pitch);
                for i in 0..rows {
                    for (j, &value) in from.row::<f32>(i).iter().enumerate() {
                        // SAFETY: (j, i) lies inside `to`.
                        unsafe {
                            *target.add(j * pitch + i) = if SQUARE { value * value } else { value }
                        };
                    }
                }
            }
            _ => {
                for j in 0..cols {
                    for (i, out) in to.row::<f32>(j).iter_mut().enumerate() {
                        let value = from.row::<f32>(i)[j];
                        *out = if SQUARE { value * value } else { value };
                    }
                }
            }
        },
    );
}

/// Turns `N` registers of `N` lanes about their diagonal.
#[inline(always)]
pub(super) fn turned<S: Simd, V: Register<S>, const N: usize>(mut block: [V; N]) -> [V; N] {
    for _ in 0..N.ilog2() {
        let before = block;
        for k in 0..N / 2 {
            (block[2 * k], block[2 * k + 1]) = before[k].interleave(before[k + N / 2]);
        }
    }
    block
}

/// The last block along each side overlaps the one before it.
#[inline(always)]
fn blocks<S: Simd, V: Register<S>, const N: usize, const SQUARE: bool>(
    simd: S,
    from: View<'_>,
    mut to: ViewMut<'_>,
) {
    let [rows, cols] = from.shape();
    assert!(rows >= N && cols >= N && to.shape() == [cols, rows]);
    let (source, source_pitch) = (from.as_ptr::<f32>(), from.layout().pitch);
    let (target, target_pitch) = (to.as_mut_ptr::<f32>(), to.layout().pitch);
    // Rows that lie a multiple of 512 bytes apart evict each other, so a target with such rows
    // gets whole cache lines at a time.
    let band = if target_pitch.is_multiple_of(128) { LANES } else { N };
    for first in (0..rows).step_by(band) {
        for j in (0..cols).step_by(N) {
            for i in (first..rows.min(first + band)).step_by(N) {
                let (i, j, mut block) =
                    (i.min(rows - N), j.min(cols - N), [V::splat(simd, 0.0); N]);
                for (k, row) in block.iter_mut().enumerate() {
                    // SAFETY: the block at (i, j) lies inside `from`.
                    let values =
                        unsafe { &*source.add((i + k) * source_pitch + j).cast::<[f32; N]>() };
                    *row = V::from_slice(simd, values);
                }
                for (k, &row) in turned(block).iter().enumerate() {
                    // SAFETY: the block at (j, i) lies inside `to`.
                    let out =
                        unsafe { &mut *target.add((j + k) * target_pitch + i).cast::<[f32; N]>() };
                    if SQUARE { row * row } else { row }.store_slice(out);
                }
            }
        }
    }
}
