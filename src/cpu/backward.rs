//! The two fused backward passes, tile by tile.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::dense::STRIP;
use super::gemm::{Left, multiply};
use super::lanes::{ALL, LANES, Lanes, for_lanes, keep, load, store, times, total};
use super::math::activate_backward;
use super::optimise::PosteriorTile;
use super::pack::Right;
use super::scratch::{SHARED, SHARED_INPUT, SUMS, Scratch};
use super::tiling::{COPY_WORK, NOISE_WORK, ROW, TILE, UPDATE_WORK};
use super::transpose::transpose;
use super::{Cpu, per_example};
use crate::ops::{BackwardInput, BackwardUpdate, BackwardWeight, PerExample, Sampled, Update};
use crate::tensor::Tile;
use crate::{Activation, Result, View, ViewMut};

/// A tile of a transposed gradient, which stays in the L1 cache with its source.
const TRANSPOSED: [usize; 2] = [64, 64];

/// A tile whose gradients are used at once. The update streams best along whole rows.
const UPDATED: [usize; 2] = [TILE[0], ROW];

/// What a tile's width must be a multiple of: a span of noise, or a panel of the sparse kernel.
fn column_unit(sampled: Sampled<'_>) -> usize {
    if let Sampled::PerExample(_) = sampled { per_example::SPAN } else { 6 * LANES }
}

/// What `g` is multiplied by to make `h`, the left operand of the second product.
pub(super) fn gradient_factor(sampled: Sampled<'_>) -> Option<View<'_>> {
    match sampled {
        Sampled::Lrt { r } => Some(r),
        Sampled::Flipout { flips, .. } => Some(flips.output_signs),
        Sampled::Mean | Sampled::Shared { .. } | Sampled::PerExample(_) => None,
    }
}

/// The gradient of some inputs `x`, from their two sums.
#[inline(always)]
pub(super) fn input_gradient<S: Simd>(
    sampled: Sampled<'_>,
    activation: Activation,
    [first, second, x]: [Lanes<S>; 3],
) -> Lanes<S> {
    let gradient = match sampled {
        Sampled::Mean | Sampled::Shared { .. } => first,
        Sampled::Lrt { .. } => (x + x).mul_add(second, first),
        Sampled::Flipout { .. } | Sampled::PerExample(_) => first + second,
    };
    activate_backward(activation, x, gradient)
}

/// The same for a row.
#[inline(always)]
pub(super) fn finish_input<S: Simd>(
    simd: S,
    sampled: Sampled<'_>,
    activation: Activation,
    [firsts, seconds, x]: [&[f32]; 3],
    dx: &mut [f32],
) {
    for_lanes!(at in dx.len() => {
        let values = [load(simd, firsts, at), load(simd, seconds, at), load(simd, x, at)];
        store(input_gradient(sampled, activation, values), dx, at);
    });
}

/// `out = left · right` for one tile of the whole product.
fn tile_product<S: Simd>(
    simd: S,
    tile: &Tile<'_>,
    (left, right): (Left<'_>, View<'_>),
    out: ViewMut<'_>,
) -> Result<()> {
    let right =
        Right { matrix: right.block(ALL, tile.cols.clone()), transposed: false, squared: false };
    multiply(simd, left.rows(tile.rows.clone()), right, out)
}

impl Cpu {
    fn backward_tiling(
        &self,
        sampled: Sampled<'_>,
        output: [usize; 2],
        depth: usize,
        largest: [usize; 2],
    ) -> (usize, [usize; 2]) {
        let work = if let Sampled::PerExample(_) = sampled { depth * NOISE_WORK } else { depth };
        self.product_tiling(output, work, [[STRIP, column_unit(sampled)], largest])
    }

    pub(super) fn run_backward_input(&self, op: BackwardInput<'_>) -> Result<()> {
        let BackwardInput { g, w, s, x, sampled, input_activation, dx, .. } = op;
        let mut shared = Scratch::take(&SHARED);
        let [h] = shared.matrices(g.shape())?;
        let h = gradient_factor(sampled).map_or(Ok(g), |factor| self.run_times(g, factor, h))?;
        let (threads, size) =
            self.backward_tiling(sampled, dx.shape(), g.shape()[1], [TILE[0], self.strip()]);
        let inputs = Inputs::new([g, h], x, sampled);
        self.pool.run(
            threads,
            dx.tiles(size),
            |dx| dispatch!(self.level, simd => inputs.input_tile(simd, [w, s], input_activation, dx)),
        )
    }

    pub(super) fn run_backward_weight(&self, op: BackwardWeight<'_>) -> Result<()> {
        let BackwardWeight { g, x, s, sampled, dw, ds, db, accumulate, .. } = op;
        let mut scratch = [&SHARED, &SHARED_INPUT].map(Scratch::take);
        let inputs = self.weight_inputs(&mut scratch, [g, x], sampled)?;
        if let Some(mut db) = db {
            dispatch!(self.level, simd => sum_rows(simd, inputs.g.matrix(), db.row(0), accumulate));
        }
        let (threads, size) =
            self.backward_tiling(sampled, dw.shape(), g.shape()[0], [TILE[0], self.strip()]);
        let mut ds = ds.map(|ds| ds.tiles(size));
        let tiles = dw.tiles(size).map(|dw| (dw, ds.as_mut().and_then(Iterator::next)));
        self.pool.run(threads, tiles, |(mut dw, ds)| {
            let s = dw.of(s);
            if !accumulate {
                return self.weight_tile(&inputs, s, dw, ds);
            }
            let mut sums = Scratch::take(&SUMS);
            let [mut first, mut second] = sums.matrices(dw.out.shape())?;
            let [own, other] = [first.reborrow(), second.reborrow()].map(|out| Tile {
                rows: dw.rows.clone(),
                cols: dw.cols.clone(),
                out,
            });
            self.weight_tile(&inputs, s, own, Some(other))?;
            dispatch!(self.level, simd => {
                keep(simd, first.view(), &mut dw.out, true);
                if let Some(mut ds) = ds {
                    keep(simd, second.view(), &mut ds.out, true);
                }
            });
            Ok(())
        })
    }

    pub(super) fn run_backward_update(&self, op: BackwardUpdate<'_>) -> Result<()> {
        let BackwardUpdate { g, x, sampled, update, bias } = op;
        let mut scratch = [&SHARED, &SHARED_INPUT].map(Scratch::take);
        let inputs = self.weight_inputs(&mut scratch, [g, x], sampled)?;
        if let Some(parameter) = bias {
            let mut sums = Scratch::take(&SUMS);
            let [mut db] = sums.matrices(parameter.value.shape())?;
            dispatch!(self.level, simd => sum_rows(simd, inputs.g.matrix(), db.row(0), false));
            self.run_update(Update::plain(parameter, db.view(), update.step))?;
        }
        let (threads, size) = self.backward_tiling(
            sampled,
            update.theta.value.shape(),
            g.shape()[0] + UPDATE_WORK,
            UPDATED,
        );
        self.pool.run(threads, PosteriorTile::all(update, size), |tile| {
            let (mut sums, [rows, cols]) = (Scratch::take(&SUMS), tile.place());
            let [mut dw, mut ds] = sums.matrices([rows.len(), cols.len()])?;
            let strips = [usize::MAX, self.strip().next_multiple_of(column_unit(sampled))];
            for (dw, ds) in dw.reborrow().tiles(strips).zip(ds.reborrow().tiles(strips)) {
                let (s, cols) =
                    (dw.of(tile.s()), cols.start + dw.cols.start..cols.start + dw.cols.end);
                let [dw, ds] = [dw.out, ds.out].map(|out| Tile {
                    rows: rows.clone(),
                    cols: cols.clone(),
                    out,
                });
                self.weight_tile(&inputs, s, dw, Some(ds))?;
            }
            self.update_tile(tile, [dw.view(), ds.view()], true);
            Ok(())
        })
    }

    /// `s` is the tile's own.
    fn weight_tile(
        &self,
        inputs: &Inputs<'_>,
        s: View<'_>,
        dw: Tile<'_>,
        ds: Option<Tile<'_>>,
    ) -> Result<()> {
        dispatch!(self.level, simd => inputs.weight_tile(simd, s, dw, ds))
    }

    fn weight_inputs<'a>(
        &self,
        [shared, shared_input]: &'a mut [Scratch; 2],
        [g, x]: [View<'a>; 2],
        sampled: Sampled<'a>,
    ) -> Result<Inputs<'a>> {
        let [batch, outputs] = g.shape();
        let [mut g_t, mut h_t] = shared.matrices([outputs, batch])?;
        let (threads, _) = self.row_tiling(g.shape(), 2 * COPY_WORK);
        let tiles = g_t.reborrow().tiles(TRANSPOSED).zip(h_t.reborrow().tiles(TRANSPOSED));
        self.pool.run(threads, tiles, |(mut g_t, mut h_t)| {
            let (examples, outputs) = (h_t.cols, h_t.rows);
            dispatch!(self.level, simd => {
                transpose::<_, false>(simd, g.block(examples.clone(), outputs.clone()), g_t.out.reborrow());
                if let Some(factor) = gradient_factor(sampled) {
                    transpose::<_, false>(simd, factor.block(examples, outputs), h_t.out.reborrow());
                    times(simd, None, g_t.out.view(), &mut h_t.out);
                }
            });
            Ok(())
        })?;
        let mut inputs = Inputs::new([g_t.into_view(), h_t.into_view()], x, sampled);
        if let Sampled::Flipout { flips, .. } = sampled {
            let [flipped] = shared_input.matrices(x.shape())?;
            inputs.second_x = self.run_times(x, flips.input_signs, flipped)?;
        }
        Ok(inputs)
    }
}

/// What a pass's tiles share. For the weights' gradients, `g` and `h` are transposed.
struct Inputs<'a> {
    g: Left<'a>,
    h: Left<'a>,
    x: View<'a>,
    /// The right operand of the weights' second product, before any squaring.
    second_x: View<'a>,
    sampled: Sampled<'a>,
}

impl<'a> Inputs<'a> {
    fn new([g, h]: [View<'a>; 2], x: View<'a>, sampled: Sampled<'a>) -> Self {
        let g = Left::new(g, Some(x.shape()[1]));
        Self { g, h: g.alike(h), x, second_x: x, sampled }
    }

    #[inline(always)]
    fn input_tile<S: Simd>(
        &self,
        simd: S,
        [w, s]: [View<'_>; 2],
        activation: Activation,
        mut dx: Tile<'_>,
    ) -> Result<()> {
        let ([rows, cols], x) = (dx.out.shape(), dx.of(self.x));
        let mut scratch = Scratch::take(&SUMS);
        let [mut firsts, mut seconds] = scratch.matrices([rows, cols.next_multiple_of(LANES)])?;
        tile_product(simd, &dx, (self.g, w), firsts.reborrow())?;
        match self.sampled {
            Sampled::Mean | Sampled::Shared { .. } => {}
            Sampled::Lrt { .. } => tile_product(simd, &dx, (self.h, s), seconds.reborrow())?,
            Sampled::Flipout { flips, .. } => {
                tile_product(simd, &dx, (self.h, flips.delta), seconds.reborrow())?;
                times(simd, None, dx.of(flips.input_signs), &mut seconds);
            }
            Sampled::PerExample(noise) => {
                per_example::backward_input(
                    simd,
                    PerExample { s, noise },
                    self.g.matrix(),
                    [dx.rows.clone(), dx.cols.clone()],
                    &mut seconds,
                )?;
            }
        }
        for i in 0..rows {
            let rows = [&*firsts.row(i), seconds.row(i), x.row(i)];
            finish_input(simd, self.sampled, activation, rows, dx.out.row(i));
        }
        Ok(())
    }

    #[inline(always)]
    fn weight_tile<S: Simd>(
        &self,
        simd: S,
        s: View<'_>,
        mut dw: Tile<'_>,
        ds: Option<Tile<'_>>,
    ) -> Result<()> {
        let x =
            Right { matrix: self.x.block(ALL, dw.cols.clone()), transposed: false, squared: false };
        multiply(simd, self.g.rows(dw.rows.clone()), x, dw.out.reborrow())?;
        let Some(mut ds) = ds else { return Ok(()) };
        match self.sampled {
            Sampled::Mean => (0..ds.rows.len()).for_each(|i| ds.out.row::<f32>(i).fill(0.0)),
            Sampled::Lrt { .. } => {
                multiply(simd, self.h.rows(ds.rows), Right { squared: true, ..x }, ds.out)?
            }
            Sampled::Shared { weight_r } => {
                times(simd, Some(dw.out.view()), dw.of(weight_r), &mut ds.out)
            }
            Sampled::Flipout { weight_r, .. } => {
                tile_product(simd, &dw, (self.h, self.second_x), ds.out.reborrow())?;
                times(simd, None, dw.of(weight_r), &mut ds.out);
            }
            Sampled::PerExample(noise) => per_example::backward_weight(
                simd,
                PerExample { s, noise },
                self.g.matrix(),
                self.x,
                ds,
            )?,
        }
        Ok(())
    }
}

#[inline(always)]
fn sum_rows<S: Simd>(simd: S, matrix: View<'_>, out: &mut [f32], accumulate: bool) {
    for (i, out) in out.iter_mut().enumerate() {
        *out = total(simd, matrix.row(i)) + if accumulate { *out } else { 0.0 };
    }
}
