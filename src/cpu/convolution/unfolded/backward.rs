//! A convolution's backward passes. Their tiles depend on the shapes alone, so each chunk can
//! choose the kernel that suits its own zeros.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::images::SLACK;
use super::{AHEAD, Sizes, cut};
use crate::cpu::backward::{finish_input, gradient_factor};
use crate::cpu::dense::STRIP;
use crate::cpu::gemm::{Left, multiply_onto};
use crate::cpu::lanes::{ALL, add, for_lanes, keep, load, prefetch, store, times, total};
use crate::cpu::pack::{Right, Source};
use crate::cpu::scratch::{IMAGES, PATCHES, SHARED, SUMS, Scratch};
use crate::cpu::tiling::TILE;
use crate::cpu::transpose::transpose;
use crate::cpu::{Cpu, sparse};
use crate::ops::{BackwardInput, BackwardWeight, Convolution, Sampled};
use crate::tensor::Tile;
use crate::{Activation, Result, View, ViewMut};

/// The most parts of the batch whose weight gradients are summed apart, and the most values in all.
const PARTS: [usize; 2] = [16, 1 << 18];

/// `out = left · right`, or `out +=`, in strips whose panels stay in the cache.
fn product<S: Simd>(
    simd: S,
    left: View<'_>,
    right: View<'_>,
    squared: bool,
    out: ViewMut<'_>,
    accumulate: bool,
) -> Result<()> {
    let left = Left::new(left, Some(right.shape()[1]));
    out.block(ALL, 0..right.shape()[1]).tiles([usize::MAX, 2 * TILE[1]]).try_for_each(|strip| {
        let right = Right { matrix: right.block(ALL, strip.cols), transposed: false, squared };
        multiply_onto(simd, left, Source::Matrix(right), strip.out, accumulate)
    })
}

#[derive(Clone, Copy)]
pub(super) struct Layer<'a> {
    pub sizes: Sizes,
    pub g: View<'a>,
    pub x: View<'a>,
    pub sampled: Sampled<'a>,
}

impl Cpu {
    pub(in crate::cpu::convolution) fn convolve_back_unfolded(
        &self,
        convolution: Convolution,
        op: BackwardInput<'_>,
    ) -> Result<()> {
        let (sizes, mut shared) = (Sizes::new(convolution), Scratch::take(&SHARED));
        let layer = Layer { sizes, g: op.g, x: op.x, sampled: op.sampled };
        if layer.is_narrow() {
            let group = sizes.group_of(0).len();
            let tiles = op.dx.tiles([1, group * ((1 << 14) / group).max(1)]);
            return self.pool.run(layer.threads(self), tiles, |dx| {
                dispatch!(self.level, simd => layer.narrow_input_tile(simd, [op.w, op.s], op.input_activation, dx))
            });
        }
        let second = match op.sampled {
            Sampled::Lrt { .. } => Some(op.s),
            Sampled::Flipout { flips, .. } => Some(flips.delta),
            _ => None,
        };
        let mut reordered: [_; 2] = shared.matrices(op.w.shape())?;
        for (from, to) in [op.w].into_iter().chain(second).zip(&mut reordered) {
            for n in 0..from.shape()[0] {
                dispatch!(self.level, simd => sizes.reorder::<_, false>(simd, from.row(n), to.row(n)));
            }
        }
        let weights = reordered.map(ViewMut::into_view);
        let weights = &weights[..1 + usize::from(second.is_some())];
        self.pool.run(layer.threads(self), op.dx.tiles([sizes.together, sizes.group_of(0).len()]), |dx| {
            dispatch!(self.level, simd => layer.input_tile(simd, weights, op.input_activation, dx))
        })
    }

    pub(in crate::cpu::convolution) fn correlate_unfolded(
        &self,
        convolution: Convolution,
        mut op: BackwardWeight<'_>,
    ) -> Result<()> {
        let mut layer =
            Layer { sizes: Sizes::new(convolution), g: op.g, x: op.x, sampled: op.sampled };
        let scatters = !matches!(op.sampled, Sampled::Flipout { .. })
            && (layer.sizes.outputs < STRIP || sparse::pays(op.g));
        if scatters {
            // Longer lists of positions spread the cost of each visit to the sums.
            layer.sizes = layer.sizes.with_chunk(TILE[1]);
        }
        let ([channels, depth], batch) = (op.dw.shape(), op.x.shape()[0]);
        let most = (PARTS[1] / (channels * depth)).clamp(1, PARTS[0]);
        let each = batch.div_ceil(most).max(1).next_multiple_of(layer.sizes.together);
        let parts = batch.div_ceil(each).max(1);
        // A row holds a channel's first sums, its second sums, and its bias's gradient.
        let mut shared = Scratch::take(&SHARED);
        let [mut sums] = shared.matrices([parts * channels, 2 * depth + SLACK])?;
        let tiles =
            sums.reborrow().tiles([channels, usize::MAX]).enumerate().flat_map(|(part, all)| {
                all.out
                    .tiles([if parts > 1 { TILE[0] } else { TILE[0] / 4 }, usize::MAX])
                    .map(move |tile| (part * each..batch.min((part + 1) * each), tile))
            });
        self.pool.run(layer.threads(self), tiles, |(examples, tile)| {
            if layer.is_narrow() {
                return dispatch!(self.level, simd => layer.narrow_weight_tile(simd, examples, tile));
            }
            dispatch!(self.level, simd => layer.weight_tile(simd, examples, scatters, tile))
        })?;
        dispatch!(self.level, simd => layer.combine(simd, sums.view(), &mut op))
    }
}

impl<'a> Layer<'a> {
    fn is_narrow(&self) -> bool {
        self.sizes.is_narrow() && !matches!(self.sampled, Sampled::Flipout { .. })
    }

    fn threads(&self, cpu: &Cpu) -> usize {
        cpu.pool
            .threads_for((self.g.shape()[0] * self.g.shape()[1]).saturating_mul(self.sizes.depth))
    }

    /// Copies `g` at a chunk's positions, a row for each channel, and makes `h` likewise.
    #[inline(always)]
    fn gradients<S: Simd>(
        &self,
        simd: S,
        (first_image, chunk): (usize, &Range<usize>),
        channels: Range<usize>,
        [g, h]: &mut [ViewMut<'_>; 2],
    ) {
        for (image, positions, at) in self.sizes.parts(chunk) {
            let (all, factors) = (
                self.g.row(first_image + image),
                gradient_factor(self.sampled).map(|all| all.row::<f32>(first_image + image)),
            );
            for (i, channel) in channels.clone().enumerate() {
                let (start, len) =
                    (channel * self.sizes.positions + positions.start, positions.len());
                let (own, g, h) =
                    (&all[start..][..len], &mut g.row(i)[at..][..len], &mut h.row(i)[at..][..len]);
                for_lanes!(at in len => {
                    for next in [all, factors.unwrap_or(all)] {
                        prefetch(next.as_ptr().wrapping_add(start + at + AHEAD * self.sizes.positions));
                    }
                    let own = load(simd, own, at);
                    store(own, g, at);
                    match (factors, self.sampled) {
                        (Some(r), Sampled::Lrt { .. }) => store(own * load(simd, &r[start..][..len], at), h, at),
                        (Some(signs), _) => store(own * signs[channel], h, at),
                        (None, _) => {}
                    }
                });
            }
        }
    }

    /// One group of a few images. `weights` has each product's, with the channels last.
    #[inline(always)]
    fn input_tile<S: Simd>(
        &self,
        simd: S,
        weights: &[View<'_>],
        activation: Activation,
        mut dx: Tile<'_>,
    ) -> Result<()> {
        let (sizes, [images, len]) = (&self.sizes, dx.out.shape());
        let (group, padded) = (dx.cols.start / len, sizes.padded_len());
        let channels = group * sizes.outputs..(group + 1) * sizes.outputs;
        let [mut planes, mut patches, mut sums] = [&IMAGES, &PATCHES, &SUMS].map(Scratch::take);
        let (folded, unpadded) =
            planes.values(2 * (images * padded + len))?.split_at_mut(2 * images * padded);
        let (firsts, seconds) = unpadded.split_at_mut(len);
        folded.fill(0.0);
        for chunk in sizes.chunks(images) {
            let (area, shape) = (sizes.outputs * chunk.len(), [sizes.outputs, chunk.len()]);
            let (by_channel, by_position) = sums.values(3 * area)?.split_at_mut(2 * area);
            let mut gradients = <[_; 2]>::from(by_channel.split_at_mut(area))
                .map(|part| ViewMut::with_pitch(part, shape, shape[1]));
            self.gradients(simd, (dx.rows.start, &chunk), channels.clone(), &mut gradients);
            let mut left = ViewMut::with_pitch(by_position, [shape[1], shape[0]], shape[0]);
            let [mut patches] = patches.matrices([chunk.len(), sizes.depth])?;
            for ((weights, gradient), folded) in
                weights.iter().zip(gradients).zip(folded.chunks_exact_mut(images * padded))
            {
                transpose::<S, false>(simd, gradient.view(), left.reborrow());
                product(
                    simd,
                    left.view(),
                    weights.rows(channels.clone()),
                    false,
                    patches.reborrow(),
                    false,
                )?;
                sizes.fold(simd, patches.view(), &chunk, folded);
            }
        }
        for (i, example) in dx.rows.clone().enumerate() {
            let (x, dx) = (&self.x.row(example)[dx.cols.clone()], dx.out.row(i));
            sizes.unpad(simd, &folded[i * padded..], firsts);
            if weights.len() == 2 {
                sizes.unpad(simd, &folded[(images + i) * padded..], seconds);
            }
            if let Sampled::Flipout { flips, .. } = self.sampled {
                let signs = &flips.input_signs.row::<f32>(example)[group * sizes.inputs..];
                seconds
                    .chunks_exact_mut(len / sizes.inputs)
                    .zip(signs)
                    .for_each(|(plane, sign)| plane.iter_mut().for_each(|value| *value *= sign));
            }
            finish_input(simd, self.sampled, activation, [firsts, seconds, x], dx);
        }
        Ok(())
    }

    /// Some channels' sums over some examples.
    #[inline(always)]
    fn weight_tile<S: Simd>(
        &self,
        simd: S,
        examples: Range<usize>,
        scatters: bool,
        mut sums: Tile<'_>,
    ) -> Result<()> {
        let (sizes, depth) = (&self.sizes, self.sizes.depth);
        let [mut planes, mut patches, mut gradients] =
            [&IMAGES, &PATCHES, &SUMS].map(Scratch::take);
        let len = sizes.together * sizes.padded_len() + SLACK;
        let (plain, flipped) = planes.values(2 * len)?.split_at_mut(len);
        (0..sums.rows.len()).for_each(|i| sums.out.row::<f32>(i).fill(0.0));
        for (group, own, first) in cut(sums.rows.clone(), sizes.outputs) {
            let channels = group * sizes.outputs + own.start..group * sizes.outputs + own.end;
            let mut sums = sums.out.reborrow().rows(first..first + own.len());
            for start in examples.clone().step_by(sizes.together) {
                let images = start..examples.end.min(start + sizes.together);
                sizes.pad::<S, true>(simd, self.x.rows(images.clone()), None, group, plain);
                let flips = if let Sampled::Flipout { flips, .. } = self.sampled {
                    Some(flips)
                } else {
                    None
                };
                if let Some(flips) = flips {
                    sizes.pad::<S, true>(
                        simd,
                        self.x.rows(images.clone()),
                        Some(flips.input_signs.rows(images.clone())),
                        group,
                        flipped,
                    );
                }
                for chunk in sizes.chunks(images.len()) {
                    if scatters {
                        let own = |all: View<'a>| {
                            all.block(images.clone(), channels.start * sizes.positions..usize::MAX)
                        };
                        sizes.scatter(
                            simd,
                            plain,
                            (own(self.g), gradient_factor(self.sampled).map(own)),
                            &chunk,
                            sums.reborrow(),
                        );
                        continue;
                    }
                    let mut both = gradients.matrices([own.len(), chunk.len()])?;
                    self.gradients(simd, (start, &chunk), channels.clone(), &mut both);
                    let ([g, h], [mut patches]) = (
                        both.map(ViewMut::into_view),
                        patches.matrices([chunk.len(), depth + SLACK])?,
                    );
                    for i in 0..own.len() {
                        sums.row::<f32>(i)[2 * depth] += total(simd, g.row(i));
                    }
                    sizes.unfold_patches(simd, plain, &chunk, &mut patches);
                    product(
                        simd,
                        g,
                        patches.view().block(ALL, 0..depth),
                        false,
                        sums.reborrow(),
                        true,
                    )?;
                    if flips.is_some() {
                        sizes.unfold_patches(simd, flipped, &chunk, &mut patches);
                    }
                    if gradient_factor(self.sampled).is_some() {
                        let seconds = sums.reborrow().block(ALL, depth..2 * depth);
                        product(
                            simd,
                            h,
                            patches.view().block(ALL, 0..depth),
                            flips.is_none(),
                            seconds,
                            true,
                        )?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds the parts in their own order, and writes the gradients.
    #[inline(always)]
    fn combine<S: Simd>(
        &self,
        simd: S,
        parts: View<'_>,
        op: &mut BackwardWeight<'_>,
    ) -> Result<()> {
        let ([channels, depth], [mut scratch, mut rows]) =
            (op.dw.shape(), [&SUMS, &PATCHES].map(Scratch::take));
        let (sums, [mut dw, mut ds]) =
            (scratch.values(parts.shape()[1])?, rows.matrices([1, depth])?);
        for n in 0..channels {
            sums.fill(0.0);
            for row in (n..parts.shape()[0]).step_by(channels) {
                add(simd, parts.row(row), sums);
            }
            self.sizes.reorder::<S, true>(simd, sums, dw.row(0));
            self.sizes.reorder::<S, true>(simd, &sums[depth..], ds.row(0));
            match self.sampled {
                Sampled::Shared { weight_r } => {
                    times(simd, Some(dw.view()), weight_r.rows(n..n + 1), &mut ds)
                }
                Sampled::Flipout { weight_r, .. } => {
                    times(simd, None, weight_r.rows(n..n + 1), &mut ds)
                }
                _ => {}
            }
            for (own, all) in [(&dw, Some(&mut op.dw)), (&ds, op.ds.as_mut())] {
                if let Some(all) = all {
                    keep(simd, own.view(), &mut all.reborrow().rows(n..n + 1), op.accumulate);
                }
            }
            if let Some(db) = op.db.as_mut().map(|db| &mut db.row::<f32>(0)[n]) {
                *db = sums[2 * depth] + if op.accumulate { *db } else { 0.0 };
            }
        }
        Ok(())
    }
}
