//! Copying a product's right operand into panels, transposed or squared on the way.

use std::ops::Range;

use fearless_simd::f32x8;
use fearless_simd::prelude::*;

use super::lanes::{LANES, Lanes, Register, load, prefetch, store, strided};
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
    /// It has two vectors to spare at its end.
    pub images: &'a [f32],
    /// Where each row starts in the images.
    pub rows: &'a [u32],
    /// Where each column lies from there, in rising order.
    pub cols: &'a [u32],
    /// The usual distance from one column to the next.
    pub stride: usize,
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

    /// Writes these depths as panels of `WIDTH` columns, one after another. `panels` has a vector to spare.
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
                Self::Taps(taps) => {
                    let long = taps
                        .cols
                        .get(8)
                        .is_some_and(|ninth| (ninth - taps.cols[0]) as usize == 8 * taps.stride);
                    match (S::f32s::LEN == LANES && long, taps.stride) {
                        (true, 2) => taps.pack::<S, Lanes<S>, WIDTH, 2>(simd, depths, panels),
                        (true, _) => taps.pack::<S, Lanes<S>, WIDTH, 1>(simd, depths, panels),
                        (false, 2) => taps.pack::<S, f32x8<S>, WIDTH, 2>(simd, depths, panels),
                        (false, _) => taps.pack::<S, f32x8<S>, WIDTH, 1>(simd, depths, panels),
                    }
                }
            },
        );
    }
}

impl Taps<'_> {
    /// Each move takes a register of every `STRIDE`th value.
    #[inline(always)]
    fn pack<S: Simd, V: Register<S>, const WIDTH: usize, const STRIDE: usize>(
        self,
        simd: S,
        depths: Range<usize>,
        panels: &mut [f32],
    ) {
        let rows = &self.rows[depths];
        let furthest = rows
            .iter()
            .max()
            .zip(self.cols.iter().max())
            .map_or(0, |(&row, &col)| row as usize + col as usize);
        assert!(
            furthest + STRIDE * V::LEN <= self.images.len()
                && rows.len() * self.cols.len().next_multiple_of(WIDTH) + V::LEN <= panels.len()
        );
        for (index, cols) in self.cols.chunks(WIDTH).enumerate() {
            let panel = &mut panels[index * rows.len() * WIDTH..];
            if cols.len() < WIDTH {
                panel[..rows.len() * WIDTH].fill(0.0);
            }
            // The next move, or the next row, mends what each one overran.
            let (mut moves, mut count) = ([[0; 2]; WIDTH], 0);
            for (to, &from) in cols.iter().enumerate() {
                let [last_from, last_to] = moves[count.max(1) - 1];
                let lane = to - last_to;
                if count == 0 || lane == V::LEN || from as usize - last_from != STRIDE * lane {
                    (moves[count], count) = ([from as usize, to], count + 1);
                }
            }
            let mut copy = std::convert::identity(
                #[inline(always)]
                |k: usize, row: u32, [from, to]: [usize; 2]| {
                    let (from, to) = (row as usize + from, k * WIDTH + to);
                    // SAFETY: the assertion above covers a move from any pixel, to any place.
                    let (from, to) = unsafe {
                        (
                            self.images.get_unchecked(from..from + STRIDE * V::LEN),
                            panel.get_unchecked_mut(to..to + V::LEN),
                        )
                    };
                    let values = strided::<S, V, STRIDE>(simd, from);
                    if self.squared { values * values } else { values }.store_slice(to);
                },
            );
            for (k, &row) in rows.iter().enumerate() {
                // The usual case needs no inner loop.
                if let [first, second] = moves[..count] {
                    copy(k, row, first);
                    copy(k, row, second);
                } else {
                    for &each in &moves[..count] {
                        copy(k, row, each);
                    }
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
