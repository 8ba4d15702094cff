//! Copying a product's right operand into panels, transposed or squared on the way.

use std::ops::Range;

use fearless_simd::f32x8;
use fearless_simd::prelude::*;

use super::lanes::{LANES, load, prefetch, store};
use super::transpose::transpose;
use crate::{View, ViewMut};

/// The right operand of a product.
#[derive(Clone, Copy)]
pub(super) struct Right<'a> {
    pub matrix: View<'a>,
    pub transposed: bool,
    pub squared: bool,
}

/// A right operand that is never stored: a row for each tap, with its pixel at each position.
#[derive(Clone, Copy)]
pub(super) struct Taps<'a> {
    /// It has eight values to spare at its end.
    pub images: &'a [f32],
    /// Where each row starts in the images.
    pub rows: &'a [u32],
    /// Where each column lies from there, in rising order.
    pub cols: &'a [u32],
    pub squared: bool,
}

/// Either kind.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Matrix(Right<'a>),
    Taps(Taps<'a>),
}

impl Source<'_> {
    /// Its depth and columns.
    pub(super) fn shape(&self) -> [usize; 2] {
        match self {
            Self::Matrix(Right { matrix, transposed: true, .. }) => {
                [matrix.shape()[1], matrix.shape()[0]]
            }
            Self::Matrix(right) => right.matrix.shape(),
            Self::Taps(taps) => [taps.rows.len(), taps.cols.len()],
        }
    }

    /// Writes these depths as panels of `WIDTH` columns, one after another. `panels` has eight values to spare.
    #[inline(never)]
    pub(super) fn pack<S: Simd, const WIDTH: usize>(
        self,
        simd: S,
        depths: Range<usize>,
        panels: &mut [f32],
    ) {
        simd.vectorize(
            #[inline(always)]
            || match self {
                Self::Matrix(right) => match (right.transposed, right.squared) {
                    (true, true) => right.pack_columns::<S, WIDTH, true>(simd, depths, panels),
                    (true, false) => right.pack_columns::<S, WIDTH, false>(simd, depths, panels),
                    (false, true) => right.pack_rows::<S, WIDTH, true>(simd, depths, panels),
                    (false, false) => right.pack_rows::<S, WIDTH, false>(simd, depths, panels),
                },
                Self::Taps(taps) => taps.pack::<S, WIDTH>(simd, depths, panels),
            },
        );
    }
}

impl Taps<'_> {
    #[inline(always)]
    fn pack<S: Simd, const WIDTH: usize>(self, simd: S, depths: Range<usize>, panels: &mut [f32]) {
        let rows = &self.rows[depths];
        let furthest = rows
            .iter()
            .max()
            .zip(self.cols.iter().max())
            .map_or(0, |(&row, &col)| row as usize + col as usize);
        assert!(
            furthest + 8 <= self.images.len()
                && rows.len() * self.cols.len().next_multiple_of(WIDTH) + 8 <= panels.len()
        );
        for (index, cols) in self.cols.chunks(WIDTH).enumerate() {
            let panel = &mut panels[index * rows.len() * WIDTH..];
            if cols.len() < WIDTH {
                panel[..rows.len() * WIDTH].fill(0.0);
            }
            // Each move takes eight values. The next one, or the next row, mends what it overran.
            let (mut moves, mut count) = ([[0; 2]; WIDTH], 0);
            for (to, &from) in cols.iter().enumerate() {
                let [last_from, last_to] = moves[count.max(1) - 1];
                if count == 0 || to - last_to == 8 || from as usize - last_from != to - last_to {
                    (moves[count], count) = ([from as usize, to], count + 1);
                }
            }
            let (images, panel) = (self.images.as_ptr(), panel.as_mut_ptr());
            let copy = std::convert::identity(
                #[inline(always)]
                |k: usize, row: u32, [from, to]: [usize; 2]| {
                    // SAFETY: the assertion above covers eight values from any pixel, and any place.
                    unsafe {
                        let values = f32x8::load_array(
                            simd,
                            images.add(row as usize + from).cast::<[f32; 8]>().read(),
                        );
                        panel
                            .add(k * WIDTH + to)
                            .cast::<[f32; 8]>()
                            .write(if self.squared { values * values } else { values }.to_array());
                    }
                },
            );
            for (k, &row) in rows.iter().enumerate() {
                // The usual case needs no inner loop.
                if let [first, second] = moves[..count] {
                    copy(k, row, first);
                    copy(k, row, second);
                } else {
                    moves[..count].iter().for_each(|&each| copy(k, row, each));
                }
            }
        }
    }
}

impl Right<'_> {
    #[inline(always)]
    fn pack_columns<S: Simd, const WIDTH: usize, const SQUARE: bool>(
        self,
        simd: S,
        depths: Range<usize>,
        panels: &mut [f32],
    ) {
        for (index, panel) in panels
            .chunks_exact_mut(depths.len() * WIDTH)
            .take(self.matrix.shape()[0].div_ceil(WIDTH))
            .enumerate()
        {
            let from = self.matrix.block(index * WIDTH..(index + 1) * WIDTH, depths.clone());
            let [cols, depth] = from.shape();
            if cols < WIDTH {
                panel.fill(0.0);
            }
            transpose::<S, SQUARE>(simd, from, ViewMut::with_pitch(panel, [depth, cols], WIDTH));
        }
    }

    #[inline(always)]
    fn pack_rows<S: Simd, const WIDTH: usize, const SQUARE: bool>(
        self,
        simd: S,
        depths: Range<usize>,
        panels: &mut [f32],
    ) {
        // Rows are short and far apart, which the hardware's prefetcher does not follow.
        let (ahead, depth) = (4 * self.matrix.layout().pitch, depths.len());
        let panel_rows = panels.as_chunks_mut::<WIDTH>().0;
        for (k, row) in depths.enumerate() {
            let (whole, rest) = self.matrix.row::<f32>(row).as_chunks::<WIDTH>();
            for (index, from) in whole.iter().enumerate() {
                copy::<S, WIDTH, SQUARE>(simd, from, &mut panel_rows[index * depth + k], ahead);
            }
            if !rest.is_empty() {
                copy::<S, WIDTH, SQUARE>(
                    simd,
                    rest,
                    &mut panel_rows[whole.len() * depth + k],
                    ahead,
                );
            }
        }
    }
}

#[inline(always)]
fn copy<S: Simd, const WIDTH: usize, const SQUARE: bool>(
    simd: S,
    from: &[f32],
    to: &mut [f32; WIDTH],
    ahead: usize,
) {
    for at in (0..WIDTH).step_by(LANES) {
        prefetch(from.as_ptr().wrapping_add(at + ahead));
        let values = load(simd, from, at.min(from.len()));
        store(if SQUARE { values * values } else { values }, to, at);
    }
}
