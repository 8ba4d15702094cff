//! Dropout, samples of outputs, sums and copies.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Cpu;
use super::families::{gate, hold};
use super::lanes::{Lanes, for_lanes, keep, load, store};
use super::math::{activate, activate_backward, exp_scaled, zero_where};
use super::noise::{TILE, fill_tile};
use super::tiling::{COPY_WORK, NOISE_WORK};
use super::transpose::transpose;
use crate::ops::{
    Convert, Dropout, DropoutBackward, Mask, SampleOutputs, Sum, TransposeRows, VARIANCE_FLOOR,
};
use crate::tensor::Tile;
use crate::{Activation, Noise, Result, View, ViewMut};

/// The sums that one pass over the rows keeps at a time.
const SUMS_AT_ONCE: usize = 256;

/// One tile of `dx`, and of its `shares`.
#[inline(always)]
fn drop_out<S: Simd>(
    simd: S,
    (mask, noise, activation): (Mask<'_>, Noise, Activation),
    [g, x]: [View<'_>; 2],
    (mut dx, mut shares): (Tile<'_>, Option<Tile<'_>>),
) -> Result<()> {
    let ([mut log_alphas, mut deviations], width) = ([[0.0; TILE[1]]; 2], dx.cols.len());
    match mask {
        Mask::Binary { .. } => {}
        Mask::Gaussian { rate } => deviations.fill(Mask::deviation(rate)),
        Mask::Learned { log_alpha } => {
            let (all, run) = (log_alpha.row(0), x.shape()[1] / log_alpha.shape()[1]);
            log_alphas.iter_mut().zip(dx.cols.clone()).for_each(|(own, col)| *own = all[col / run]);
            for_lanes!(at in width => { store(exp_scaled(hold(load(simd, &log_alphas, at)), 0.5), &mut deviations, at) });
        }
    }
    let binary = if let Mask::Binary { rate } = mask { Some(Mask::binary(rate)) } else { None };
    if binary.is_some() {
        fill_tile::<S, false>(simd, noise, &mut dx)
    } else {
        fill_tile::<S, true>(simd, noise, &mut dx)
    }?;
    let (g, x) = (dx.of(g), dx.of(x));
    for i in 0..dx.rows.len() {
        let (g, x, dx, mut shares) =
            (g.row(i), x.row(i), dx.out.row(i), shares.as_mut().map(|all| all.out.row(i)));
        for_lanes!(at in width => {
            let (g, x, random) = (load(simd, g, at), load(simd, x, at), load(simd, dx, at));
            let factor = if let Some((dropped, scale)) = binary {
                zero_where(random.simd_lt(dropped as f32), Lanes::splat(simd, scale))
            } else {
                let noise = random * load(simd, &deviations, at);
                if let Some(shares) = &mut shares {
                    store(gate(load(simd, &log_alphas, at), noise * g * x * 0.5), shares, at);
                }
                noise + 1.0
            };
            store(activate_backward(activation, x, g * factor), dx, at);
        });
    }
    Ok(())
}

#[inline(always)]
fn sample_outputs<S: Simd>(
    simd: S,
    (noise, activation): (Noise, Activation),
    mean: View<'_>,
    variance: Option<View<'_>>,
    mut y: Tile<'_>,
) -> Result<()> {
    if variance.is_some() {
        fill_tile::<S, true>(simd, noise, &mut y)?;
    }
    for (i, row) in y.rows.clone().enumerate() {
        let (row, cols) = (row % mean.shape()[0], y.cols.clone());
        let (mean, variance, y) =
            (&mean.row(row)[cols.clone()], variance.map(|all| &all.row(row)[cols]), y.out.row(i));
        for_lanes!(at in mean.len() => {
            let mut value = load(simd, mean, at);
            if let Some(variance) = variance {
                value += (load(simd, variance, at) + VARIANCE_FLOOR).sqrt() * load(simd, y, at);
            }
            store(activate(activation, value), y, at);
        });
    }
    Ok(())
}

/// Adds each run of a row's terms to its sum.
#[inline(always)]
fn add_runs<S: Simd>(simd: S, values: &[f32], factors: Option<&[f32]>, sums: &mut [f64]) {
    let run = values.len() / sums.len();
    for (index, sum) in sums.iter_mut().enumerate() {
        if run == 1 {
            *sum += f64::from(values[index] * factors.map_or(1.0, |factors| factors[index]));
            continue;
        }
        // Blocks keep a long run from drifting in f32.
        for start in (index * run..(index + 1) * run).step_by(4096) {
            let (values, mut lanes) =
                (&values[start..((index + 1) * run).min(start + 4096)], Lanes::splat(simd, 0.0));
            let factors = factors.map(|factors| &factors[start..][..values.len()]);
            for_lanes!(at in values.len() => {
                let terms = load(simd, values, at);
                lanes += if let Some(factors) = factors { terms * load(simd, factors, at) } else { terms };
            });
            *sum += f64::from(lanes.reduce_sum());
        }
    }
}

impl Cpu {
    pub(super) fn run_dropout(&self, op: Dropout<'_>) -> Result<()> {
        let (Dropout { mask, noise, x, y }, input_activation) = (op, Activation::Identity);
        self.run_dropout_backward(DropoutBackward {
            mask,
            noise,
            x,
            input_activation,
            g: x,
            dx: y,
            shares: None,
        })
    }

    pub(super) fn run_dropout_backward(&self, op: DropoutBackward<'_>) -> Result<()> {
        let (threads, _) = self.row_tiling(op.x.shape(), NOISE_WORK);
        let mut shares = op.shares.map(|all| all.tiles(TILE));
        let tiles = op.dx.tiles(TILE).map(|dx| (dx, shares.as_mut().and_then(Iterator::next)));
        self.pool.run(threads, tiles, |tiles| {
            dispatch!(self.level, simd => drop_out(simd, (op.mask, op.noise, op.input_activation), [op.g, op.x], tiles))
        })
    }

    pub(super) fn run_sample_outputs(&self, op: SampleOutputs<'_>) -> Result<()> {
        self.pool.run(self.row_tiling(op.y.shape(), NOISE_WORK).0, op.y.tiles(TILE), |tile| {
            dispatch!(self.level, simd => sample_outputs(simd, (op.noise, op.activation), op.mean, op.variance, tile))
        })
    }

    pub(super) fn run_sum(&self, op: Sum<'_>) -> Result<()> {
        let ([rows, cols], [height, width]) = (op.values.shape(), op.out.shape());
        let (threads, _) = self.row_tiling([rows, cols], COPY_WORK);
        self.pool.run(threads, op.out.tiles([64, SUMS_AT_ONCE]), |mut tile| {
            let terms = tile.cols.start * (cols / width)..tile.cols.end * (cols / width);
            for (i, row) in tile.rows.clone().enumerate() {
                let sums = &mut [0.0; SUMS_AT_ONCE][..tile.cols.len()];
                for row in if height == 1 { 0..rows } else { row..row + 1 } {
                    let factors = op.factors.map(|all| &all.row(row)[terms.clone()]);
                    dispatch!(self.level, simd => add_runs(simd, &op.values.row(row)[terms.clone()], factors, sums));
                }
                tile.out.row::<f32>(i).iter_mut().zip(sums).for_each(|(out, sum)| *out = *sum as f32);
            }
            Ok(())
        })
    }

    pub(super) fn run_transpose_rows(&self, op: TransposeRows<'_>) -> Result<()> {
        let [rows, cols] = op.shape;
        self.for_rows(op.from.shape(), COPY_WORK, op.to, |row, to| {
            let from = View::with_pitch(op.from.row(row), [rows, cols], cols);
            let to = ViewMut::with_pitch(to, [cols, rows], rows);
            dispatch!(self.level, simd => transpose::<_, false>(simd, from, to));
            Ok(())
        })
    }

    pub(super) fn run_convert(&self, mut op: Convert<'_>) -> Result<()> {
        dispatch!(self.level, simd => keep(simd, op.from, &mut op.to, false));
        Ok(())
    }
}
