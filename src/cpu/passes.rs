//! The passes over a layer's weights that change no parameter: operands, chain rule and KL.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Cpu;
use super::families::AnyWeights;
use super::lanes::{Lanes, for_lanes, load, past_end, store};
use super::math::zero_where;
use super::tiling::ROW;
use super::weights::Weights;
use crate::ops::{Kl, KlBackward, Posterior, Prepare, PrepareBackward, Prior, Variance};
use crate::tensor::Tile;
use crate::{Result, Threshold, View, ViewMut};

/// Sparse VD's operands.
#[inline(always)]
pub(super) fn prepare_row<S: Simd>(
    simd: S,
    posterior: [&[f32]; 2],
    cutoff: f32,
    [w, s]: [&mut [f32]; 2],
) {
    let len = w.len();
    let (posterior, s) = (posterior.map(|row| &row[..len]), &mut s[..len]);
    for_lanes!(at in len => {
        let operands = Weights::load(simd, posterior, at).operands(cutoff);
        store(operands[0], w, at);
        store(operands[1], s, at);
    });
}

/// Part of a row of a [`Posterior`]. A spread that the row shares has one value.
#[derive(Clone, Copy)]
struct Row<'a> {
    theta: &'a [f32],
    spread: &'a [f32],
    /// What `theta` counts from, in a KL divergence.
    centre: Option<&'a [f32]>,
    variance: Variance,
}

impl<'a> Row<'a> {
    #[inline(always)]
    fn new(
        Posterior { theta, spread, variance }: Posterior<'a>,
        centre: Option<View<'a>>,
        row: usize,
        cols: Range<usize>,
    ) -> Self {
        let own = spread.row(row.min(spread.shape()[0] - 1));
        Self {
            theta: &theta.row(row)[cols.clone()],
            centre: centre.map(|centre| &centre.row(row)[cols.clone()]),
            spread: if own.len() == 1 { own } else { &own[cols] },
            variance,
        }
    }

    #[inline(always)]
    fn load<S: Simd>(self, simd: S, at: usize) -> AnyWeights<S> {
        let spread = if let [shared] = *self.spread {
            Lanes::splat(simd, shared)
        } else {
            load(simd, self.spread, at)
        };
        let mut theta = load(simd, self.theta, at);
        if let Some(centre) = self.centre {
            theta -= load(simd, centre, at);
        }
        AnyWeights::new(self.variance, theta, spread)
    }

    /// The KL and the kept count. A row of a tile is short enough to sum in f32 lanes.
    #[inline(always)]
    fn kl<S: Simd>(self, simd: S, prior: Prior, cutoff: f32) -> [f64; 2] {
        let (mut sum, mut kept) = (Lanes::splat(simd, 0.0), 0);
        for_lanes!(at in self.theta.len() => {
            let (weights, padding) = (self.load(simd, at), past_end(simd, self.theta.len(), at));
            sum += zero_where(padding, weights.kl(prior));
            kept += (!(weights.free.pruned(cutoff) | padding)).to_bitmask().count_ones();
        });
        [sum.reduce_sum().into(), kept.into()]
    }
}

/// What a pass does to a pair of outputs.
#[derive(Clone, Copy)]
enum Pass<'a> {
    Prepare { cutoff: f32 },
    Chain { cutoff: f32 },
    KlGradients { prior: Prior, centre: Option<View<'a>>, factor: f32, accumulate: bool },
}

impl Pass<'_> {
    #[inline(always)]
    fn run<S: Simd>(
        self,
        simd: S,
        posterior: Posterior<'_>,
        mut a: Option<Tile<'_>>,
        mut b: Tile<'_>,
    ) {
        let mut unwanted = [0.0; ROW];
        let centre = if let Self::KlGradients { centre, .. } = self { centre } else { None };
        for (i, row) in b.rows.clone().enumerate() {
            let row = Row::new(posterior, centre, row, b.cols.clone());
            let b = b.out.row(i);
            let a = &mut a.as_mut().map_or(&mut unwanted[..], |a| a.out.row(i))[..b.len()];
            if let (Self::Prepare { cutoff }, Variance::Free) = (self, row.variance) {
                prepare_row(simd, [row.theta, row.spread], cutoff, [a, b]);
                continue;
            }
            for_lanes!(at in b.len() => {
                let weights = row.load(simd, at);
                let pair = match self {
                    Self::Prepare { cutoff } => weights.operands(cutoff),
                    Self::Chain { cutoff } => weights.chain(cutoff, load(simd, a, at), load(simd, b, at)),
                    Self::KlGradients { prior, factor, accumulate, .. } => {
                        let own = weights.kl_gradients(prior, factor);
                        if accumulate { [own[0] + load(simd, a, at), own[1] + load(simd, b, at)] } else { own }
                    }
                };
                store(pair[0], a, at);
                store(pair[1], b, at);
            });
        }
    }
}

impl Cpu {
    fn run_pass(
        &self,
        pass: Pass<'_>,
        posterior: Posterior<'_>,
        a: Option<ViewMut<'_>>,
        b: ViewMut<'_>,
    ) -> Result<()> {
        let (threads, size) = self.row_tiling(b.shape(), 16);
        let mut a = a.map(|a| a.tiles(size));
        self.pool.run(
            threads,
            b.tiles(size).map(|b| (a.as_mut().and_then(Iterator::next), b)),
            |(a, b)| {
                dispatch!(self.level, simd => pass.run(simd, posterior, a, b));
                Ok(())
            },
        )
    }

    pub(super) fn run_prepare(&self, op: Prepare<'_>) -> Result<()> {
        let pass = Pass::Prepare { cutoff: Threshold::cutoff(op.mask) };
        self.run_pass(pass, op.posterior, Some(op.operands.w), op.operands.s)
    }

    pub(super) fn run_prepare_backward(&self, op: PrepareBackward<'_>) -> Result<()> {
        let pass = Pass::Chain { cutoff: Threshold::cutoff(op.mask) };
        self.run_pass(pass, op.posterior, Some(op.d_theta), op.d_spread)
    }

    pub(super) fn run_kl_backward(&self, op: KlBackward<'_>) -> Result<()> {
        let pass = Pass::KlGradients {
            prior: op.divergence.prior,
            centre: op.divergence.centre,
            factor: op.divergence.factor,
            accumulate: op.accumulate,
        };
        self.run_pass(pass, op.divergence.posterior, op.d_theta, op.d_spread)
    }

    pub(super) fn run_kl(&self, mut op: Kl<'_>) -> Result<()> {
        let (of, cutoff) = (op.divergence, Threshold::cutoff(op.mask));
        let shape @ [rows, cols] = of.posterior.theta.shape();
        let (threads, [height, _]) = self.row_tiling(shape, 32);
        let height = height.max(rows.div_ceil(Kl::WORKSPACE[0]));
        let mut parts = op.workspace.rows(0..rows.div_ceil(height));
        self.pool.run(threads, parts.reborrow().tiles([1, 2]), |mut part| {
            let mut totals = [0.0; 2];
            for i in (part.rows.start * height..rows).take(height) {
                for start in (0..cols).step_by(ROW) {
                    let row = Row::new(of.posterior, of.centre, i, start..cols.min(start + ROW));
                    let sums = dispatch!(self.level, simd => row.kl(simd, of.prior, cutoff));
                    totals = [totals[0] + sums[0] * f64::from(of.factor), totals[1] + sums[1]];
                }
            }
            part.out.row(0).copy_from_slice(&totals);
            Ok(())
        })?;
        for (j, total) in op.totals.row::<f64>(0).iter_mut().enumerate() {
            *total = (0..parts.shape()[0]).fold(0.0, |sum, i| sum + parts.row::<f64>(i)[j]);
        }
        Ok(())
    }
}
