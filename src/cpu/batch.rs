//! Building and scoring a batch.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Cpu;
use super::lanes::{Lanes, for_lanes, load, past_end, prefetch, store};
use super::math::{exp, softplus, zero_where};
use super::tiling::COPY_WORK;
use crate::ops::{Gather, Loss, OutputNoise, Score};
use crate::tensor::{ALIGNMENT, Layout};
use crate::{DType, Result};

impl Cpu {
    pub(super) fn run_gather(&self, op: Gather<'_>) -> Result<()> {
        let (threads, [height, _]) = self.row_tiling(op.out.shape(), COPY_WORK);
        let Gather { source, indices, offset, scale, out } = op;
        self.pool.run(threads, out.tiles([height, usize::MAX]), |tile| {
            let part =
                Gather { source, indices: indices.rows(tile.rows), offset, scale, out: tile.out };
            dispatch!(self.level, _simd => gather(part));
            Ok(())
        })
    }

    pub(super) fn run_score(&self, op: Score<'_>) -> Result<()> {
        let (threads, [height, _]) = self.row_tiling(op.outputs.shape(), 4 * COPY_WORK);
        let (Score { loss, outputs, targets, scores, gradient, noise }, size) =
            (op, [height, usize::MAX]);
        let mut noise =
            noise.map(|noise| (noise.log_variance, noise.shares.map(|all| all.tiles(size))));
        let mut gradients =
            gradient.map(|(factor, all)| all.tiles(size).map(move |tile| (factor, tile.out)));
        let parts = scores.tiles(size).map(|tile| {
            let gradient = gradients.as_mut().and_then(Iterator::next);
            let [outputs, targets] = [outputs, targets].map(|view| view.rows(tile.rows.clone()));
            let noise = noise.as_mut().map(|(log_variance, shares)| OutputNoise {
                log_variance: *log_variance,
                shares: shares.as_mut().and_then(Iterator::next).map(|tile| tile.out),
            });
            Score { loss, outputs, targets, scores: tile.out, gradient, noise }
        });
        self.pool.run(threads, parts, |part| {
            dispatch!(self.level, simd => score(simd, part));
            Ok(())
        })
    }
}

#[inline(always)]
fn gather(mut op: Gather<'_>) {
    #[inline(always)]
    fn normalise<T: Copy + Into<f32>>(from: &[T], [offset, scale]: [&[f32]; 2], to: &mut [f32]) {
        for (((to, &from), offset), scale) in to.iter_mut().zip(from).zip(offset).zip(scale) {
            *to = (from.into() - offset) * scale;
        }
    }

    let affine = [op.offset.row(0), op.scale.row(0)];
    for i in 0..op.out.shape()[0] {
        // Shuffled rows come from main memory.
        let ahead = op.indices.row::<u32>((i + 2).min(op.out.shape()[0] - 1))[0] as usize;
        let Layout { address, dtype, cols, .. } = *op.source.rows(ahead..ahead + 1).layout();
        for offset in (0..cols * dtype.size()).step_by(ALIGNMENT).take(16) {
            prefetch(std::ptr::without_provenance(address as usize + offset));
        }
        let (row, out) = (op.indices.row::<u32>(i)[0] as usize, op.out.row(i));
        match op.source.layout().dtype {
            _ if row >= op.source.shape()[0] => out.fill(f32::NAN),
            DType::U8 => normalise(op.source.row::<u8>(row), affine, out),
            _ => normalise(op.source.row::<f32>(row), affine, out),
        }
    }
}

#[inline(always)]
fn score<S: Simd>(simd: S, mut op: Score<'_>) {
    for i in 0..op.outputs.shape()[0] {
        let outputs = op.outputs.row(i);
        let gradient = op.gradient.as_mut().map(|(factor, gradient)| (*factor, gradient.row(i)));
        let scores = match op.loss {
            Loss::CrossEntropy => {
                cross_entropy(simd, outputs, op.targets.row::<u32>(i)[0] as usize, gradient)
            }
            Loss::SquaredError => {
                let noise = op.noise.as_mut().map(|noise| {
                    (noise.log_variance.row(0), noise.shares.as_mut().map(|all| all.row(i)))
                });
                squared_error(simd, outputs, op.targets.row(i), gradient, noise)
            }
            Loss::Bernoulli => bernoulli(simd, outputs, op.targets.row(i), gradient),
        };
        op.scores.row(i).copy_from_slice(&scores);
    }
}

/// exp(logit − largest), with zeros past the end and in place of values that would go subnormal.
#[inline(always)]
fn likelihoods<S: Simd>(simd: S, logits: &[f32], at: usize, largest: f32) -> Lanes<S> {
    let shifted = load(simd, logits, at) - largest;
    zero_where(past_end(simd, logits.len(), at) | shifted.simd_lt(-50.0), exp(shifted))
}

#[inline(always)]
fn cross_entropy<S: Simd>(
    simd: S,
    logits: &[f32],
    label: usize,
    gradient: Option<(f32, &mut [f32])>,
) -> [f32; 2] {
    let first_largest =
        |best: (usize, f32), next: (usize, f32)| if next.1 > best.1 { next } else { best };
    let (best, largest) = logits.iter().copied().enumerate().fold((0, logits[0]), first_largest);
    let mut sums = Lanes::splat(simd, 0.0);
    for_lanes!(at in logits.len() => { sums += likelihoods(simd, logits, at, largest) });
    let sum = sums.reduce_sum();
    if let Some((factor, gradient)) = gradient {
        for_lanes!(at in logits.len() => {
            store(likelihoods(simd, logits, at, largest) * (factor / sum), gradient, at);
        });
        if let Some(own) = gradient.get_mut(label) {
            *own -= factor;
        }
    }
    [sum.ln() + (largest - logits.get(label).unwrap_or(&f32::NAN)), f32::from(best != label)]
}

#[inline(always)]
fn squared_error<S: Simd>(
    simd: S,
    outputs: &[f32],
    targets: &[f32],
    mut gradient: Option<(f32, &mut [f32])>,
    mut noise: Option<(&[f32], Option<&mut [f32]>)>,
) -> [f32; 2] {
    let [mut losses, mut errors] = [Lanes::splat(simd, 0.0); 2];
    let factor = gradient.as_ref().map_or(0.0, |(factor, _)| *factor);
    for_lanes!(at in outputs.len() => {
        let residual = load(simd, outputs, at) - load(simd, targets, at);
        let mut slope = residual;
        if let Some((log_variance, shares)) = &mut noise {
            let log_variance = load(simd, log_variance, at);
            slope *= exp(-log_variance);
            losses += log_variance;
            if let Some(shares) = shares {
                store((slope * residual).mul_add(-0.5 * factor, 0.5 * factor), shares, at);
            }
        }
        (losses, errors) = (slope.mul_add(residual, losses), residual.mul_add(residual, errors));
        if let Some((_, gradient)) = &mut gradient {
            store(slope * factor, gradient, at);
        }
    });
    let constant = noise.map_or(0.0, |_| outputs.len() as f32 * std::f32::consts::TAU.ln());
    [0.5 * (losses.reduce_sum() + constant), errors.reduce_sum()]
}

#[inline(always)]
fn bernoulli<S: Simd>(
    simd: S,
    logits: &[f32],
    targets: &[f32],
    mut gradient: Option<(f32, &mut [f32])>,
) -> [f32; 2] {
    let (mut losses, mut wrong) = (Lanes::splat(simd, 0.0), 0);
    for_lanes!(at in logits.len() => {
        let (logit, target) = (load(simd, logits, at), load(simd, targets, at));
        let [total, sigmoid] = softplus(logit);
        losses += zero_where(past_end(simd, logits.len(), at), total - logit * target);
        wrong += (logit.simd_gt(0.0) ^ target.simd_gt(0.5)).to_bitmask().count_ones();
        if let Some((factor, gradient)) = &mut gradient {
            // A sigmoid far below any target would go subnormal.
            store((zero_where(logit.simd_lt(-50.0), sigmoid) - target) * *factor, gradient, at);
        }
    });
    [losses.reduce_sum(), wrong as f32 / logits.len() as f32]
}
