//! Philox noise, one row of the batch per lane, so that no value has to change lanes.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, i32x16, u32x16, u64x8};

use super::Cpu;
use super::lanes::{LANES, Lanes, for_lanes, load, store};
use super::math::{draw, ln, polar};
use super::scratch::{SUMS, Scratch};
use super::tiling::NOISE_WORK;
use super::transpose::transpose;
use crate::noise::{PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS};
use crate::ops::{Distribution, FillNoise, SampleWeights};
use crate::tensor::Tile;
use crate::{Noise, Result, View, ViewMut};

const SIGNS_PER_CALL: usize = 128;
/// A tile of noise: one row per lane, and few enough columns to stay in the L1 cache.
pub(super) const TILE: [usize; 2] = [LANES, 2 * SIGNS_PER_CALL];

/// The high and low words of each lane's product.
#[inline(always)]
fn multiply_wide<S: Simd>(x: u32x16<S>, factor: u32) -> (u32x16<S>, u32x16<S>) {
    const LOW: u64 = 0xFFFF_FFFF;
    let pairs: u64x8<S> = x.bitcast();
    let (even, odd) = ((pairs & LOW) * u64::from(factor), (pairs >> 32) * u64::from(factor));
    (((even >> 32) | (odd & !LOW)).bitcast(), x * factor)
}

/// The generator of one [`Noise`], with its round keys spread across the lanes.
pub(super) struct Generator<S: Simd> {
    simd: S,
    noise: Noise,
    keys: [[u32x16<S>; 2]; PHILOX_ROUNDS],
}

impl<S: Simd> Generator<S> {
    #[inline(always)]
    pub(super) fn new(simd: S, noise: Noise) -> Self {
        let mut keys = [[u32x16::splat(simd, 0); 2]; PHILOX_ROUNDS];
        for (round, keys) in (0..).zip(&mut keys) {
            for (word, key) in keys.iter_mut().enumerate() {
                *key += noise.key_words()[word]
                    .wrapping_add(PHILOX_KEY_STEPS[word].wrapping_mul(round));
            }
        }
        // As with a `Fit`, they stay memory operands.
        Self { simd, noise, keys: std::hint::black_box(keys) }
    }

    /// One call for each of the rows from `first_row` on.
    #[inline(always)]
    fn rows(&self, first_row: usize, group: usize, example: usize) -> [u32x16<S>; 4] {
        let rows = self.counting(self.noise.row_offset.wrapping_add(first_row as u32));
        self.philox([self.all(group as u32), rows, self.all(example as u32)])
    }

    /// One call for each of the groups from `first_group` on, in one example's row of weights.
    #[inline(always)]
    pub(super) fn groups(&self, example: usize, row: usize, first_group: usize) -> [u32x16<S>; 4] {
        let example = self.noise.row_offset.wrapping_add(example as u32);
        self.philox([self.counting(first_group as u32), self.all(row as u32), self.all(example)])
    }

    #[inline(always)]
    fn all(&self, value: u32) -> u32x16<S> {
        u32x16::splat(self.simd, value)
    }

    #[inline(always)]
    fn counting(&self, first: u32) -> u32x16<S> {
        u32x16::from_fn(self.simd, |lane| lane as u32) + first
    }

    #[inline(always)]
    fn philox(&self, [group, row, example]: [u32x16<S>; 3]) -> [u32x16<S>; 4] {
        // Outside the loop, the parts of the first two rounds that a caller's loop does not
        // change can be hoisted.
        let first = round([group, row, example, self.all(self.noise.draw)], &self.keys[0]);
        let mut counter = round(first, &self.keys[1]);
        for keys in &self.keys[2..] {
            counter = round(counter, keys);
        }
        counter
    }
}

#[inline(always)]
fn round<S: Simd>(counter: [u32x16<S>; 4], keys: &[u32x16<S>; 2]) -> [u32x16<S>; 4] {
    let a = multiply_wide(counter[0], PHILOX_MULTIPLIERS[0]);
    let b = multiply_wide(counter[2], PHILOX_MULTIPLIERS[1]);
    [b.0 ^ (counter[1] ^ keys[0]), b.1, a.0 ^ (counter[3] ^ keys[1]), a.1]
}

/// The radius of a word's Box-Muller pair.
#[inline(always)]
pub(super) fn radius<S: Simd>(word: u32x16<S>) -> Lanes<S> {
    let high = (word >> 16).bitcast::<i32x16<S>>().to_float::<Lanes<S>>();
    (ln(high.mul_add(1.0 / 65536.0, 0.5 / 65536.0)) * -2.0).sqrt()
}

/// A word's Box-Muller pair. Read as signed, its low half is the same angle less a whole turn.
#[inline(always)]
pub(super) fn turn<S: Simd>(word: u32x16<S>, radius: Lanes<S>) -> [Lanes<S>; 2] {
    let low = (word << 16).bitcast::<i32x16<S>>().to_float::<Lanes<S>>();
    polar(radius, low.mul_add(1.0 / 65536.0 / 65536.0, 0.5 / 65536.0))
}

/// A word's two normal values.
#[inline(always)]
fn normals<S: Simd>(word: u32x16<S>) -> [Lanes<S>; 2] {
    turn(word, radius(word))
}

/// A word's two 16-bit uniforms.
#[inline(always)]
fn uniforms<S: Simd>(word: u32x16<S>) -> [Lanes<S>; 2] {
    [
        (word >> 16).bitcast::<i32x16<S>>().to_float(),
        (word & 0xFFFF).bitcast::<i32x16<S>>().to_float(),
    ]
}

/// Writes the noise of the given columns, from `first_row` on, transposed: one column per row of
/// `out`, whose width is a multiple of the lanes. `NORMAL` chooses normal or uniform values.
#[inline(always)]
pub(super) fn fill_transposed<S: Simd, const NORMAL: bool>(
    simd: S,
    noise: Noise,
    [first_row, example]: [usize; 2],
    cols: Range<usize>,
    out: &mut ViewMut<'_>,
) {
    let generator = Generator::new(simd, noise);
    for group in cols.start / 32 * 4..cols.end.div_ceil(32) * 4 {
        let first_col = group / 4 * 32 + group % 4 * 2;
        if first_col >= cols.end {
            continue;
        }
        for at in (0..out.shape()[1]).step_by(LANES) {
            for (index, word) in
                generator.rows(first_row + at, group, example).into_iter().enumerate()
            {
                let col = first_col + 8 * index;
                if col + 1 < cols.start || col >= cols.end {
                    continue;
                }
                for (col, values) in
                    (col..).zip(if NORMAL { normals(word) } else { uniforms(word) })
                {
                    if cols.contains(&col) {
                        store(values, out.row(col - cols.start), at);
                    }
                }
            }
        }
    }
}

#[inline(always)]
pub(super) fn fill_tile<S: Simd, const NORMAL: bool>(
    simd: S,
    noise: Noise,
    tile: &mut Tile<'_>,
) -> Result<()> {
    let [rows, cols] = tile.out.shape();
    let mut scratch = Scratch::take(&SUMS);
    let [mut values] = scratch.matrices([cols, rows.next_multiple_of(LANES)])?;
    fill_transposed::<S, NORMAL>(simd, noise, [tile.rows.start, 0], tile.cols.clone(), &mut values);
    transpose::<S, false>(simd, values.view().block(0..cols, 0..rows), tile.out.reborrow());
    Ok(())
}

#[inline(always)]
fn fill_signs<S: Simd>(simd: S, noise: Noise, mut tile: Tile<'_>) {
    let bits = u32x16::from_fn(simd, |lane| 1 << lane);
    for first_col in tile.cols.clone().step_by(SIGNS_PER_CALL) {
        let words =
            Generator::new(simd, noise).rows(tile.rows.start, first_col / SIGNS_PER_CALL, 0);
        for (lane, _) in tile.rows.clone().enumerate() {
            let own = [words[0][lane], words[1][lane], words[2][lane], words[3][lane]];
            let row = &mut tile.out.row(lane)[first_col - tile.cols.start..];
            for_lanes!(at in row.len().min(SIGNS_PER_CALL) => {
                let clear = (bits & (own[at / 32] >> (at % 32))).simd_eq(0);
                store(clear.select(Lanes::splat(simd, 1.0), Lanes::splat(simd, -1.0)), row, at);
            });
        }
    }
}

#[inline(always)]
fn sample_weights<S: Simd>(
    simd: S,
    noise: Noise,
    w: Option<View<'_>>,
    s: View<'_>,
    [mut out, mut r]: [Tile<'_>; 2],
) -> Result<()> {
    fill_tile::<S, true>(simd, noise, &mut r)?;
    let (w, s) = (w.map(|w| out.of(w)), out.of(s));
    for i in 0..out.rows.len() {
        let (w, s, out, r) = (w.map(|w| w.row(i)), s.row(i), out.out.row(i), r.out.row(i));
        for_lanes!(at in s.len() => {
            let [noise, slope] = draw(load(simd, s, at), load(simd, r, at));
            store(if let Some(w) = w { load(simd, w, at) + noise } else { noise }, out, at);
            store(slope, r, at);
        });
    }
    Ok(())
}

impl Cpu {
    pub(super) fn run_fill_noise(&self, op: FillNoise<'_>) -> Result<()> {
        let work = if op.distribution == Distribution::Sign { 2 } else { NOISE_WORK };
        self.pool.run(self.row_tiling(op.out.shape(), work).0, op.out.tiles(TILE), |mut tile| {
            match op.distribution {
                Distribution::Normal => {
                    dispatch!(self.level, simd => fill_tile::<_, true>(simd, op.noise, &mut tile))?
                }
                Distribution::Sign => {
                    dispatch!(self.level, simd => fill_signs(simd, op.noise, tile))
                }
            }
            Ok(())
        })
    }

    pub(super) fn run_sample_weights(&self, op: SampleWeights<'_>) -> Result<()> {
        let (threads, _) = self.row_tiling(op.s.shape(), NOISE_WORK);
        self.pool.run(threads, op.out.tiles(TILE).zip(op.weight_r.tiles(TILE)), |tiles| {
            dispatch!(self.level, simd => sample_weights(simd, op.noise, op.w, op.s, tiles.into()))
        })
    }
}
