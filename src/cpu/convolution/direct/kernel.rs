//! The direct kernel: six rows of windows times one panel, summed in registers.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::pieces;
use super::register_tile::{RegisterTile, STRIP};
use crate::ViewMut;
use crate::cpu::lanes::{LANES, Register, prefetch};

/// Panels of no more values than this leave room in the L1 cache for their windows.
const SMALL_PANELS: usize = 2048;

/// The columns of a panel: two of 16 registers, or four of 32.
#[inline(always)]
pub(super) fn panel_width<S: Simd>(_: S) -> usize {
    let has_32_registers = S::f32s::LEN == LANES || cfg!(target_arch = "aarch64");
    S::f32s::LEN * if has_32_registers { 4 } else { 2 }
}

/// A left operand that is never stored. Its element (i, k) is `values[rows[i] + terms[k]]`.
#[derive(Clone, Copy)]
pub(super) struct Windows<'a> {
    pub values: &'a [f32],
    pub rows: &'a [u32],
    pub terms: &'a [u32],
    /// Whether column j of the product reads the element j places on, as in a depthwise convolution.
    pub is_by_column: bool,
}

/// What a sum starts from.
#[derive(Clone, Copy)]
pub(super) enum Start<'a> {
    Zero,
    /// One value for each column.
    Bias(&'a [f32]),
    /// What the output holds.
    Output,
}

/// `out = start + left · panels`. The panels follow one another, each as deep as `left`. The width of
/// `out` is a multiple of [`LANES`]. No sum's order depends on the rows or columns beside it.
#[inline(never)]
pub(super) fn multiply<S: Simd>(
    simd: S,
    left: Windows<'_>,
    panels: &[f32],
    start: Start<'_>,
    out: ViewMut<'_>,
) {
    simd.vectorize(
        #[inline(always)]
        || match (panel_width(simd) / S::f32s::LEN, left.is_by_column) {
            (4, false) => sweep::<S, S::f32s, 4, false>(simd, left, panels, start, out),
            (4, true) => sweep::<S, S::f32s, 4, true>(simd, left, panels, start, out),
            (_, false) => sweep::<S, S::f32s, 2, false>(simd, left, panels, start, out),
            (_, true) => sweep::<S, S::f32s, 2, true>(simd, left, panels, start, out),
        },
    );
}

#[inline(always)]
fn sweep<S: Simd, V: Register<S>, const REGISTERS: usize, const BY_COLUMN: bool>(
    simd: S,
    left: Windows<'_>,
    panels: &[f32],
    start: Start<'_>,
    mut out: ViewMut<'_>,
) {
    let width = REGISTERS * V::LEN;
    let [rows, cols] = out.shape();
    let depth = left.terms.len();
    let furthest = |offsets: &[u32]| offsets.iter().copied().fold(0, u32::max) as usize;
    let reach = furthest(left.rows) + furthest(left.terms) + if BY_COLUMN { cols } else { 1 };
    assert!(rows == left.rows.len() && cols % LANES == 0 && reach <= left.values.len());
    assert!(panels.len() >= depth * cols.next_multiple_of(width));
    assert!(!matches!(start, Start::Bias(bias) if bias.len() < cols));
    let out_pitch = out.layout().pitch;
    let out = out.as_mut_ptr::<f32>();

    let tile_at = |pass: &Range<usize>, col: usize, first_row: usize| {
        let out = out.wrapping_add(first_row * out_pitch + col);
        RegisterTile {
            values: left.values.as_ptr().wrapping_add(if BY_COLUMN { col } else { 0 }),
            strip: &left.rows[first_row..rows.min(first_row + STRIP)],
            terms: &left.terms[pass.clone()],
            panel: panels[col * depth + pass.start * width..].as_ptr(),
            panel_width: width,
            first: match start {
                Start::Zero if pass.start == 0 => None,
                Start::Bias(bias) if pass.start == 0 => Some((bias[col..].as_ptr(), 0)),
                _ => Some((out.cast_const(), out_pitch)),
            },
            out,
            out_pitch,
            registers: (cols - col) / V::LEN,
        }
    };

    // Small panels all stay in the L1 cache, so the output can be written in order.
    if BY_COLUMN && depth * cols <= SMALL_PANELS {
        let tap_step = step_within_triples(left.terms);
        for first_row in (0..rows).step_by(STRIP) {
            let strip = left.rows[first_row..].first_chunk::<STRIP>();
            let slide = tap_step.filter(|&step| strip.is_some_and(|strip| rises_by(step, strip)));
            for col in (0..cols).step_by(width) {
                let tile = tile_at(&(0..depth), col, first_row);
                for row in 2 * STRIP..3 * STRIP {
                    prefetch(tile.out.wrapping_add(row * out_pitch));
                }
                // SAFETY: the assertions above cover every row, term and whole register of columns.
                unsafe {
                    match slide {
                        Some(step) if tile.registers >= REGISTERS => {
                            tile.slide::<S, V, REGISTERS>(simd, step as usize)
                        }
                        _ => tile.run_up_to::<S, V, REGISTERS, BY_COLUMN>(simd),
                    }
                }
            }
        }
        return;
    }

    // A pass's part of a panel stays in the L1 cache while every strip meets it.
    let most_depth = if width > LANES { 128 } else { 288 };
    for pass in pieces(0..depth, depth.div_ceil(depth.div_ceil(most_depth))) {
        // The strips share the work of fetching the next panel.
        let share = (pass.len() * width).div_ceil(rows.div_ceil(STRIP)).next_multiple_of(LANES);
        for col in (0..cols).step_by(width) {
            let next = if col + width < cols {
                (col + width) * depth + pass.start * width
            } else {
                pass.end * width
            };
            for (index, first_row) in (0..rows).step_by(STRIP).enumerate() {
                let tile = tile_at(&pass, col, first_row);
                if !BY_COLUMN {
                    for at in (index * share..(index + 1) * share).step_by(LANES) {
                        prefetch(panels.as_ptr().wrapping_add(next + at));
                    }
                    for row in STRIP..2 * STRIP {
                        prefetch(tile.out.wrapping_add(row * out_pitch));
                    }
                }
                // SAFETY: as above.
                unsafe { tile.run_up_to::<S, V, REGISTERS, BY_COLUMN>(simd) };
            }
        }
    }
}

fn rises_by(step: u32, offsets: &[u32]) -> bool {
    offsets.array_windows().all(|&[before, after]| before.checked_add(step) == Some(after))
}

/// The distance between the taps of a window that is three wide.
fn step_within_triples(terms: &[u32]) -> Option<u32> {
    let (triples, []) = terms.as_chunks::<3>() else { return None };
    let [first, second, _] = *triples.first()?;
    second.checked_sub(first).filter(|&step| triples.iter().all(|triple| rises_by(step, triple)))
}

#[cfg(test)]
mod tests {
    use fearless_simd::{Level, dispatch, f32x4, f32x8, f32x16};

    use super::*;

    fn check<S: Simd, V: Register<S>, const REGISTERS: usize, const BY_COLUMN: bool>(simd: S) {
        let width = REGISTERS * V::LEN;
        let values = Vec::from_iter((0..2000).map(|at| (at % 7) as f32 - 3.0));
        let weight = |term: usize, col: usize| ((term * 3 + col) % 5) as f32 - 2.0;
        for (height, cols, depth) in
            [(1, 16, 3), (11, 32, 300), (8, 48, 5), (16, 80, 140), (13, 80, 9)]
        {
            // With nine terms, the windows slide.
            let step = if depth == 9 { 5 } else { 13 };
            let rows = Vec::from_iter((0..height as u32).map(|row| step * row));
            let terms = Vec::from_iter((0..depth as u32).map(|term| 5 * term % 311));
            let panels = (0..depth * usize::next_multiple_of(cols, width))
                .map(|at| weight(at / width % depth, at / (width * depth) * width + at % width));
            let bias = &values[1..];
            let mut got = vec![f32::NAN; height * cols];
            let left =
                Windows { values: &values, rows: &rows, terms: &terms, is_by_column: BY_COLUMN };
            let out = ViewMut::with_pitch(&mut got, [height, cols], cols);
            sweep::<S, V, REGISTERS, BY_COLUMN>(
                simd,
                left,
                &Vec::from_iter(panels),
                Start::Bias(bias),
                out,
            );
            for (at, got) in got.into_iter().enumerate() {
                let col = at % cols;
                let window = &values[rows[at / cols] as usize + col * usize::from(BY_COLUMN)..];
                let sum: f32 =
                    (0..depth).map(|term| window[terms[term] as usize] * weight(term, col)).sum();
                assert_eq!(got, bias[col] + sum);
            }
        }
    }

    /// Vectors of any width run on any CPU, so this covers the instruction sets that it lacks.
    #[test]
    fn the_register_tiles_of_every_instruction_set_give_exact_products() {
        dispatch!(Level::baseline(), simd => {
            check::<_, f32x4<_>, 4, false>(simd);
            check::<_, f32x8<_>, 2, true>(simd);
            check::<_, f32x16<_>, 4, false>(simd);
            check::<_, f32x16<_>, 4, true>(simd);
        });
    }
}
