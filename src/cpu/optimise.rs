//! The optimiser's passes.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, i32x16};

use super::Cpu;
use super::lanes::{LANES, Lanes, for_lanes, load, prefetch, store};
use super::math::zero_where;
use super::passes::prepare_row;
use super::tiling::{ROW, UPDATE_WORK};
use super::weights::{Weights, odds_over_z2};
use crate::ops::{Coefficients, FLUSH_BELOW, Parameter, PosteriorStep, Update, UpdatePosterior};
use crate::tensor::Tile;
use crate::{Result, Threshold, View, ViewMut};

#[inline(always)]
fn flush<S: Simd>(value: Lanes<S>) -> Lanes<S> {
    zero_where(value.abs().bitcast::<i32x16<S>>().simd_lt(FLUSH_BELOW.to_bits() as i32), value)
}

/// A tile of a [`Parameter`].
struct ParameterTile<'a> {
    value: Tile<'a>,
    first: ViewMut<'a>,
    second: Option<ViewMut<'a>>,
}

fn parameter_tiles(
    parameter: Parameter<'_>,
    size: [usize; 2],
) -> impl Iterator<Item = ParameterTile<'_>> + Send {
    let mut second = parameter.second_moment.map(|second| second.tiles(size));
    parameter.value.tiles(size).zip(parameter.first_moment.tiles(size)).map(
        move |(value, first)| {
            let second = second.as_mut().and_then(Iterator::next).map(|tile| tile.out);
            ParameterTile { value, first: first.out, second }
        },
    )
}

/// The start of a row, which may lie past the view, for prefetching.
#[inline(always)]
fn address(view: View<'_>, row: usize) -> *const f32 {
    view.as_ptr::<f32>().wrapping_add(row * view.layout().pitch)
}

#[inline(always)]
fn prefetch_all<const N: usize>(rows: [*const f32; N], at: usize) {
    for row in rows {
        prefetch(row.wrapping_add(at));
    }
}

impl ParameterTile<'_> {
    #[inline(always)]
    fn moments(&self, row: usize) -> [*const f32; 2] {
        [
            address(self.first.view(), row),
            address(self.second.as_ref().unwrap_or(&self.first).view(), row),
        ]
    }

    /// Steps one row along a gradient, while it fetches two others.
    #[inline(always)]
    fn step<S: Simd>(
        &mut self,
        simd: S,
        row: usize,
        gradient: &[f32],
        c: Coefficients,
        fetch: [*const f32; 2],
    ) {
        let len = gradient.len();
        let (value, first) = (&mut self.value.out.row(row)[..len], &mut self.first.row(row)[..len]);
        let mut second = self.second.as_mut().map(|second| &mut second.row(row)[..len]);
        for_lanes!(at in len => {
            prefetch_all(fetch, at);
            let gradient = load(simd, gradient, at);
            let mut direction = load(simd, first, at).mul_add(c.decay1, gradient * c.gain1);
            store(flush(direction), first, at);
            if let Some(second) = &mut second {
                let moment = (gradient * c.gain2).mul_add(gradient, load(simd, second, at) * c.decay2);
                store(flush(moment), second, at);
                direction /= moment.sqrt() + c.epsilon;
            }
            store(flush(direction.mul_add(-c.rate, load(simd, value, at))), value, at);
        });
    }
}

/// A tile of a [`PosteriorStep`], at most [`ROW`] wide.
pub(super) struct PosteriorTile<'a> {
    theta: ParameterTile<'a>,
    log_sigma2: ParameterTile<'a>,
    /// `w` and `s`.
    operands: Option<[ViewMut<'a>; 2]>,
    cutoff: f32,
    kl_weight: f32,
    coefficients: Coefficients,
}

impl<'a> PosteriorTile<'a> {
    pub(super) fn all(
        update: PosteriorStep<'a>,
        size: [usize; 2],
    ) -> impl Iterator<Item = Self> + Send {
        let (cutoff, kl_weight, coefficients) =
            (Threshold::cutoff(update.mask), update.kl_weight, update.step.coefficients());
        let parameters =
            parameter_tiles(update.theta, size).zip(parameter_tiles(update.log_sigma2, size));
        let mut operands = update.operands.map(|all| all.w.tiles(size).zip(all.s.tiles(size)));
        parameters.map(move |(theta, log_sigma2)| Self {
            theta,
            log_sigma2,
            operands: operands.as_mut().and_then(Iterator::next).map(|(w, s)| [w.out, s.out]),
            cutoff,
            kl_weight,
            coefficients,
        })
    }

    /// Its variances, if it has operands, and else some matrix of its shape.
    pub(super) fn s(&self) -> View<'_> {
        self.operands.as_ref().map_or(&self.theta.first, |[_, s]| s).view()
    }

    /// Where it lies in the weights.
    pub(super) fn place(&self) -> [Range<usize>; 2] {
        [self.theta.value.rows.clone(), self.theta.value.cols.clone()]
    }
}

#[repr(align(64))]
struct Row([f32; ROW]);

/// Runs as many rows as fit a [`Row`] in stages. One long loop would wait on its own chain of
/// results, where short ones overlap their iterations. Each stage fetches what a later one needs.
#[inline(always)]
fn update_posterior<S: Simd>(
    simd: S,
    tile: PosteriorTile<'_>,
    [all_dw, all_ds]: [View<'_>; 2],
    chain: bool,
) {
    let PosteriorTile { mut theta, mut log_sigma2, mut operands, cutoff, kl_weight, coefficients } =
        tile;
    let [rows, cols] = all_dw.shape();
    let mut stages = [const { Row([0.0; ROW]) }; 3];
    let ([Row(sigmas), Row(ratios), Row(odds)], padded) =
        (&mut stages, cols.next_multiple_of(LANES));
    let together = ROW / padded;
    for first in (0..rows).step_by(together) {
        // Each row, and where its intermediate values start.
        let group = (first..rows.min(first + together)).zip((0..).step_by(padded));
        for (i, start) in group.clone() {
            let before = [
                &theta.value.out.view().row(i)[..cols],
                &log_sigma2.value.out.view().row(i)[..cols],
            ];
            let (sigmas, ratios) = (&mut sigmas[start..][..padded], &mut ratios[start..][..padded]);
            let gradients = [address(all_dw, i), address(all_ds, i)];
            for_lanes!(at in cols => {
                prefetch_all(gradients, at);
                let weights = Weights::load(simd, before, at);
                store(weights.sigma, sigmas, at);
                store(weights.ratio(), ratios, at);
            });
        }
        for (i, start) in group.clone() {
            let (ratios, odds, moments) =
                (&ratios[start..][..padded], &mut odds[start..][..padded], theta.moments(i));
            for_lanes!(at in padded => {
                prefetch_all(moments, at);
                store(odds_over_z2(load(simd, ratios, at)), odds, at);
            });
        }
        for (i, start) in group.clone() {
            let (means, moments) = (&theta.value.out.view().row(i)[..cols], log_sigma2.moments(i));
            let (dw, ds) = (&all_dw.row(i)[..cols], &all_ds.row(i)[..cols]);
            let (sigmas, ratios, odds) = (
                &sigmas[start..][..padded],
                &mut ratios[start..][..padded],
                &mut odds[start..][..padded],
            );
            for_lanes!(at in cols => {
                prefetch_all(moments, at);
                let weights = Weights { theta: load(simd, means, at), sigma: load(simd, sigmas, at) };
                let (dw, ds) = (load(simd, dw, at), load(simd, ds, at));
                let data = if chain { weights.chain(cutoff, dw, ds) } else { [dw, ds] };
                let sums = weights.add_kl_gradients(load(simd, ratios, at), load(simd, odds, at), kl_weight, data);
                store(sums[0], ratios, at);
                store(sums[1], odds, at);
            });
        }
        let [w, s] =
            operands.as_ref().map_or([all_dw, all_ds], |both| both.each_ref().map(ViewMut::view));
        for (parameter, gradients, operand) in
            [(&mut theta, &*ratios, w), (&mut log_sigma2, &*odds, s)]
        {
            for (i, start) in group.clone() {
                let fetch =
                    [address(parameter.value.out.view(), i + together), address(operand, i)];
                parameter.step(simd, i, &gradients[start..][..cols], coefficients, fetch);
            }
        }
        let Some([w, s]) = &mut operands else { continue };
        for (i, _) in group {
            let after = [theta.value.out.view().row(i), log_sigma2.value.out.view().row(i)];
            prepare_row(simd, after, cutoff, [w.row(i), s.row(i)]);
        }
    }
}

impl Cpu {
    pub(super) fn run_update(&self, op: Update<'_>) -> Result<()> {
        let (threads, size) = self.row_tiling(op.parameter.value.shape(), 16);
        let coefficients = op.step.coefficients();
        self.pool.run(threads, parameter_tiles(op.parameter, size), |mut tile| {
            dispatch!(self.level, simd => update(simd, &mut tile, op.gradient, coefficients, [op.weight_decay, op.ceiling]));
            Ok(())
        })
    }

    /// `gradients` are the tile's own: its operands' if they still need the `chain` rule.
    pub(super) fn update_tile(
        &self,
        tile: PosteriorTile<'_>,
        gradients: [View<'_>; 2],
        chain: bool,
    ) {
        dispatch!(self.level, simd => update_posterior(simd, tile, gradients, chain));
    }

    pub(super) fn run_update_posterior(&self, op: UpdatePosterior<'_>) -> Result<()> {
        let (threads, size) = self.row_tiling(op.d_theta.shape(), UPDATE_WORK);
        self.pool.run(threads, PosteriorTile::all(op.update, size), |tile| {
            let [rows, cols] = tile.place();
            let gradients =
                [op.d_theta, op.d_log_sigma2].map(|all| all.block(rows.clone(), cols.clone()));
            self.update_tile(tile, gradients, false);
            Ok(())
        })
    }
}

#[inline(always)]
fn update<S: Simd>(
    simd: S,
    tile: &mut ParameterTile<'_>,
    gradients: View<'_>,
    coefficients: Coefficients,
    [decay, ceiling]: [f32; 2],
) {
    let (all, mut decayed) = (tile.value.of(gradients), [0.0; ROW]);
    for i in 0..all.shape()[0] {
        let mut gradient = all.row(i);
        if decay != 0.0 {
            let values = tile.value.out.row(i);
            for_lanes!(at in gradient.len() => {
                store(load(simd, values, at).mul_add(decay, load(simd, gradient, at)), &mut decayed, at);
            });
            gradient = &decayed[..gradient.len()];
        }
        let next = [address(all, i + 1), address(tile.value.out.view(), i + 1)];
        tile.step(simd, i, gradient, coefficients, next);
        if ceiling.is_finite() {
            tile.value
                .out
                .row::<f32>(i)
                .iter_mut()
                .for_each(|value| *value = value.clamp(f32::NEG_INFINITY, ceiling));
        }
    }
}
