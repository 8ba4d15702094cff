//! A convolution's forward pass. Its sums have a row for each channel, as the output has.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::images::SLACK;
use super::{AHEAD, Sizes, cut};
use crate::cpu::dense::STRIP;
use crate::cpu::forward::{Second, finish};
use crate::cpu::gemm::{Left, multiply_onto};
use crate::cpu::lanes::{LANES, for_lanes, load, prefetch, store};
use crate::cpu::pack::{Source, Taps};
use crate::cpu::scratch::{IMAGES, PATCHES, SUMS, Scratch};
use crate::cpu::tiling::{NOISE_WORK, TILE};
use crate::cpu::{Cpu, noise};
use crate::ops::{Convolution, Flipout, Forward, Sample};
use crate::tensor::Tile;
use crate::{Activation, Noise, Result, View, ViewMut};

struct Layer<'a> {
    sizes: Sizes,
    x: View<'a>,
    w: Left<'a>,
    bias: Option<View<'a>>,
    lrt: Option<(View<'a>, Noise)>,
    flips: Option<Flipout<'a>>,
    activation: Activation,
}

impl Cpu {
    pub(in crate::cpu::convolution) fn convolve_unfolded(
        &self,
        convolution: Convolution,
        op: Forward<'_>,
    ) -> Result<()> {
        let (sizes, [batch, width]) = (Sizes::new(convolution), op.y.shape());
        let (lrt, r, flips) = match op.sample {
            Some(Sample::Lrt { s, noise, r }) => (Some((s, noise)), r, None),
            Some(Sample::Flipout(flips)) => (None, None, Some(flips)),
            _ => (None, None, None),
        };
        let threads =
            self.pool.threads_for((batch * width).saturating_mul(sizes.depth + NOISE_WORK));
        // Channels are shared out only if there are too few images.
        let cuts = threads
            .div_ceil(batch.div_ceil(sizes.together).max(1))
            .max(convolution.out_channels.div_ceil(TILE[0]));
        let size = [
            sizes.together,
            convolution.out_channels.div_ceil(cuts).next_multiple_of(STRIP) * sizes.positions,
        ];
        let layer = Layer {
            sizes,
            x: op.x,
            w: Left::new(op.w, None),
            bias: op.bias,
            lrt,
            flips,
            activation: op.activation,
        };
        let mut r = r.map(|r| r.tiles(size));
        let tiles = op.y.tiles(size).map(|y| (y, r.as_mut().and_then(Iterator::next)));
        self.pool.run(
            threads,
            tiles,
            |(y, r)| dispatch!(self.level, simd => layer.tile(simd, y, r)),
        )
    }
}

impl Layer<'_> {
    #[inline(always)]
    fn tile<S: Simd>(&self, simd: S, mut y: Tile<'_>, mut r: Option<Tile<'_>>) -> Result<()> {
        let (sizes, x) = (&self.sizes, self.x.rows(y.rows.clone()));
        let [mut images, mut sums, mut taps] = [&IMAGES, &SUMS, &PATCHES].map(Scratch::take);
        let taps = bytemuck::cast_slice_mut(taps.values(sizes.depth)?);
        sizes.taps(taps);
        let len = y.rows.len() * sizes.padded_len() + SLACK;
        let (plain, flipped) = images.values(2 * len)?.split_at_mut(len);
        for (group, channels, first) in
            cut(y.cols.start / sizes.positions..y.cols.end / sizes.positions, sizes.outputs)
        {
            sizes.pad::<S, false>(simd, x, None, group, plain);
            if let Some(flips) = self.flips {
                sizes.pad::<S, false>(
                    simd,
                    x,
                    Some(flips.input_signs.rows(y.rows.clone())),
                    group,
                    flipped,
                );
            }
            for chunk in sizes.chunks(y.rows.len()) {
                let [mut means, mut seconds, mut randoms] =
                    sums.matrices([channels.len(), chunk.len().next_multiple_of(LANES)])?;
                self.chunk(
                    simd,
                    ([plain, flipped], taps),
                    (y.rows.start, &chunk),
                    (group, channels.clone()),
                    [&mut means, &mut seconds, &mut randoms],
                )?;
                for (values, out) in [
                    (means, Some(y.out.reborrow())),
                    (seconds, r.as_mut().map(|r| r.out.reborrow())),
                ] {
                    let Some(mut out) = out else { continue };
                    for (image, positions, at) in sizes.parts(&chunk) {
                        let out =
                            &mut out.row::<f32>(image)[first * sizes.positions + positions.start..];
                        for i in 0..channels.len() {
                            let from = &values.view().row(i)[at..][..positions.len()];
                            let to = &mut out[i * sizes.positions..][..from.len()];
                            for_lanes!(at in from.len() => {
                                prefetch(to.as_ptr().wrapping_add(at + AHEAD * sizes.positions));
                                store(load(simd, from, at), to, at);
                            });
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Some channels of one group, at a chunk of the positions of the images from `first_image` on.
    #[inline(always)]
    fn chunk<S: Simd>(
        &self,
        simd: S,
        ([plain, flipped], taps): ([&[f32]; 2], &[u32]),
        (first_image, chunk): (usize, &Range<usize>),
        (group, channels): (usize, Range<usize>),
        [means, seconds, randoms]: [&mut ViewMut<'_>; 3],
    ) -> Result<()> {
        let sizes = &self.sizes;
        let corners = (!sizes.is_narrow()).then(|| sizes.corners(chunk, false));
        let rows = group * sizes.outputs + channels.start..group * sizes.outputs + channels.end;
        let product = |weights: Left<'_>, images: &[f32], squared, out: &mut ViewMut<'_>| {
            let Some(corners) = &corners else {
                let weights = weights.matrix().rows(rows.clone());
                sizes.slide(simd, weights, (images, squared), taps, chunk, out);
                return Ok(());
            };
            let right = Source::Taps(Taps {
                images,
                rows: taps,
                cols: &corners[..chunk.len()],
                stride: sizes.window.stride[1],
                squared,
            });
            multiply_onto(simd, weights.rows(rows.clone()), right, out.reborrow(), false)
        };
        product(self.w, plain, false, means)?;
        let mut second = Second::Unused;
        if let Some((s, noise)) = self.lrt {
            product(Left::dense(s), plain, true, seconds)?;
            let row = (noise.row_offset as usize + first_image) * sizes.positions + chunk.start;
            noise::fill_transposed::<S, true>(
                simd,
                Noise { row_offset: 0, ..noise },
                [row, group],
                channels,
                randoms,
            );
            second = Second::Variance;
        } else if let Some(flips) = self.flips {
            product(Left::dense(flips.delta), flipped, false, seconds)?;
            for (image, positions, at) in sizes.parts(chunk) {
                for (i, &sign) in flips.output_signs.row::<f32>(first_image + image)[rows.clone()]
                    .iter()
                    .enumerate()
                {
                    randoms.row(i)[at..][..positions.len()].fill(sign);
                }
            }
            second = Second::Signed;
        }
        finish(
            simd,
            second,
            self.bias.map(|bias| &bias.row(0)[rows]),
            self.activation,
            [means, seconds, randoms],
        );
        Ok(())
    }
}
