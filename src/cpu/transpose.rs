//! Transposing, in square blocks of registers.

use fearless_simd::prelude::*;
use fearless_simd::{f32x4, f32x8};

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
            8.. if S::f32s::LEN >= 8 => blocks::<S, f32x8<S>, 8, SQUARE>(simd, from, to),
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

/// Reads a register from each address, and turns them about their diagonal.
///
/// # Safety
/// `N` values must be readable at each.
#[inline(always)]
pub(super) unsafe fn load_turned<S: Simd, V: Register<S>, const N: usize>(
    simd: S,
    sources: [*const f32; N],
) -> [V; N] {
    let mut block = [V::splat(simd, 0.0); N];
    // Loads can cross a register's halves for free, which leaves a third of the shuffles.
    #[cfg(target_arch = "x86_64")]
    if N == 8 && simd.level().as_avx2().is_some() {
        use std::arch::x86_64::{
            _mm256_loadu2_m128, _mm256_shuffle_ps, _mm256_unpackhi_ps, _mm256_unpacklo_ps,
        };
        for half in [0, 4] {
            // SAFETY: the CPU has AVX2, and the caller's promise covers the loads.
            let columns = unsafe {
                let a = _mm256_loadu2_m128(sources[4].add(half), sources[0].add(half));
                let b = _mm256_loadu2_m128(sources[5].add(half), sources[1].add(half));
                let c = _mm256_loadu2_m128(sources[6].add(half), sources[2].add(half));
                let d = _mm256_loadu2_m128(sources[7].add(half), sources[3].add(half));
                let [low_ab, low_cd] = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
                let [high_ab, high_cd] = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
                [
                    _mm256_shuffle_ps::<0x44>(low_ab, low_cd),
                    _mm256_shuffle_ps::<0xEE>(low_ab, low_cd),
                    _mm256_shuffle_ps::<0x44>(high_ab, high_cd),
                    _mm256_shuffle_ps::<0xEE>(high_ab, high_cd),
                ]
            };
            for (index, column) in columns.into_iter().enumerate() {
                block[half + index] = V::from_slice(simd, &bytemuck::cast::<_, [f32; 8]>(column));
            }
        }
        return block;
    }
    for (row, source) in block.iter_mut().zip(sources) {
        // SAFETY: the caller's promise.
        *row = V::from_slice(simd, unsafe { &*source.cast::<[f32; N]>() });
    }
    turned(block)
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
                let i = i.min(rows - N);
                let j = j.min(cols - N);
                let mut sources = [source; N];
                for (k, source) in sources.iter_mut().enumerate() {
                    *source = source.wrapping_add((i + k) * source_pitch + j);
                }
                // SAFETY: the block at (i, j) lies inside `from`.
                for (k, &row) in unsafe { load_turned::<S, V, N>(simd, sources) }.iter().enumerate()
                {
                    // SAFETY: the block at (j, i) lies inside `to`.
                    let out =
                        unsafe { &mut *target.add((j + k) * target_pitch + i).cast::<[f32; N]>() };
                    if SQUARE { row * row } else { row }.store_slice(out);
                }
            }
        }
    }
}
