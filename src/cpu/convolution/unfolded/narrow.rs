//! Groups with too few outputs to pay for unfolding, as in a depthwise convolution. A vector holds
//! neighbouring pixels of one row, and each tap reads it straight from the image.
//!
//! The backward passes slide over the output's gradient. It is spread out by the stride and framed
//! with zeros, so that every pixel of the input meets every tap.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::backward::Layer;
use super::{Sizes, cut};
use crate::cpu::backward::{gradient_factor, input_gradient};
use crate::cpu::lanes::{LANES, Lanes, for_lanes, load, store, strided, total};
use crate::cpu::scratch::{IMAGES, PATCHES, Scratch};
use crate::tensor::Tile;
use crate::{Activation, Result, View, ViewMut};

/// The sums that are kept apart, so that their additions overlap.
const APART: usize = 3;

/// Rows of about this many pixels are summed in f32 lanes, before they join the total.
const BAND: usize = 4096;

/// Σ weight · pixels over the taps, for every `STRIDE`th pixel from the start of `images`.
#[inline(always)]
fn weighted<S: Simd, const STRIDE: usize, const SQUARE: bool>(
    simd: S,
    images: &[f32],
    taps: &[u32],
    weights: &[f32],
) -> Lanes<S> {
    let mut sums = [Lanes::splat(simd, 0.0); APART];
    let ((taps, more_taps), (weights, more_weights)) =
        (taps.as_chunks::<APART>(), weights.as_chunks::<APART>());
    for (taps, weights) in taps.iter().zip(weights) {
        for (k, sum) in sums.iter_mut().enumerate() {
            *sum = pixels::<S, STRIDE, SQUARE>(simd, images, taps[k]).mul_add(weights[k], *sum);
        }
    }
    for (&tap, &weight) in more_taps.iter().zip(more_weights) {
        sums[0] = pixels::<S, STRIDE, SQUARE>(simd, images, tap).mul_add(weight, sums[0]);
    }
    sums[0] + sums[1] + sums[2]
}

#[inline(always)]
fn pixels<S: Simd, const STRIDE: usize, const SQUARE: bool>(
    simd: S,
    images: &[f32],
    at: u32,
) -> Lanes<S> {
    let span = &images[at as usize..at as usize + STRIDE * LANES];
    let values = strided::<S, Lanes<S>, STRIDE>(simd, span);
    if SQUARE { values * values } else { values }
}

impl Sizes {
    pub(super) fn is_narrow(&self) -> bool {
        self.outputs <= 4 && self.window.stride.iter().all(|&stride| stride <= 2)
    }

    /// The forward product at a chunk's positions, with a row of `out` for each row of `weights`. The
    /// padded `images` have two vectors to spare, and may be `squared` on the way.
    #[inline(never)]
    pub(super) fn slide<S: Simd>(
        &self,
        simd: S,
        weights: View<'_>,
        (images, squared): (&[f32], bool),
        taps: &[u32],
        chunk: &Range<usize>,
        out: &mut ViewMut<'_>,
    ) {
        let stride = self.window.stride[1];
        simd.vectorize(
            #[inline(always)]
            || {
                for [first, len, start] in self.rows(chunk, self.inputs) {
                    for n in 0..weights.shape()[0] {
                        let (weights, out) = (weights.row(n), out.row(n));
                        for at in (0..len).step_by(LANES) {
                            let images = &images[first + at * stride..];
                            let sums = match (stride, squared) {
                                (1, false) => weighted::<S, 1, false>(simd, images, taps, weights),
                                (1, true) => weighted::<S, 1, true>(simd, images, taps, weights),
                                (_, false) => weighted::<S, 2, false>(simd, images, taps, weights),
                                (_, true) => weighted::<S, 2, true>(simd, images, taps, weights),
                            };
                            // The next row mends what this one overruns.
                            store(sums, out, start + at);
                        }
                    }
                }
            },
        );
    }
}

/// One group of one example's `g` and `h`, spread out and framed.
struct Frames<'a> {
    /// For each channel `g`, and then `h`.
    values: &'a mut [f32],
    plane: usize,
    pitch: usize,
    /// Where each tap's gradient lies from an input pixel's own place.
    taps: &'a [u32],
}

impl<'a> Frames<'a> {
    #[inline(always)]
    fn new(sizes: &Sizes, [values, taps]: &'a mut [Scratch; 2]) -> Result<Self> {
        let (window, [down, across]) = (sizes.window, sizes.window.kernel_size);
        let [height, pitch] = [0, 1].map(|axis| sizes.padded[axis] + window.reach(axis) - 1);
        let plane = height * pitch + LANES;
        let values = values.values(2 * sizes.outputs * plane)?;
        values.fill(0.0);
        let taps: &mut [u32] = bytemuck::cast_slice_mut(taps.values(window.taps())?);
        for (tap, offset) in taps.iter_mut().enumerate() {
            let y = window.padding[0] + (down - 1 - tap / across) * window.dilation[0];
            let x = window.padding[1] + (across - 1 - tap % across) * window.dilation[1];
            *offset = (y * pitch + x) as u32;
        }
        Ok(Self { values, plane, pitch, taps })
    }

    /// A channel's `g` and `h`, from an input pixel's own place on.
    #[inline(always)]
    fn at(&self, channel: usize, [y, x]: [usize; 2]) -> [&[f32]; 2] {
        let start = 2 * channel * self.plane + y * self.pitch + x;
        [&self.values[start..], &self.values[start + self.plane..]]
    }
}

impl Layer<'_> {
    /// Frames these channels of the output. It leaves the zeros between their values alone.
    #[inline(always)]
    fn frame<S: Simd>(
        &self,
        simd: S,
        example: usize,
        channels: Range<usize>,
        frames: &mut Frames<'_>,
    ) {
        let Sizes { window, positions, output: [_, width], .. } = self.sizes;
        let (g, r) = (
            self.g.row::<f32>(example),
            gradient_factor(self.sampled).map(|r| r.row::<f32>(example)),
        );
        for (channel, planes) in channels.zip(frames.values.chunks_exact_mut(2 * frames.plane)) {
            let (framed_g, framed_h) = planes.split_at_mut(frames.plane);
            for (y, from) in
                (channel * positions..(channel + 1) * positions).step_by(width).enumerate()
            {
                let to = (y * window.stride[0] + window.reach(0) - 1) * frames.pitch
                    + window.reach(1)
                    - 1;
                let (g, r) = (&g[from..][..width], r.map(|r| &r[from..][..width]));
                let place = to..to + (width - 1) * window.stride[1] + 1;
                let (framed_g, framed_h) = (&mut framed_g[place.clone()], &mut framed_h[place]);
                for_lanes!(at in width => {
                    let g = load(simd, g, at);
                    spread(g, window.stride[1], framed_g, at);
                    if let Some(r) = r {
                        spread(g * load(simd, r, at), window.stride[1], framed_h, at);
                    }
                });
            }
        }
    }

    /// Some groups of one example.
    #[inline(always)]
    pub(super) fn narrow_input_tile<S: Simd>(
        &self,
        simd: S,
        [w, s]: [View<'_>; 2],
        activation: Activation,
        mut dx: Tile<'_>,
    ) -> Result<()> {
        let Sizes { image: [height, width], inputs, outputs, .. } = self.sizes;
        let (mut scratch, x) =
            ([&IMAGES, &PATCHES].map(Scratch::take), dx.of(self.x).row::<f32>(0));
        let (mut frames, pixels) = (Frames::new(&self.sizes, &mut scratch)?, height * width);
        let planes = dx.out.row::<f32>(0).chunks_exact_mut(pixels).zip(x.chunks_exact(pixels));
        for (channel, (out, x)) in (dx.cols.start / pixels..).zip(planes) {
            let (first, taps) = (channel / inputs * outputs, frames.taps);
            if channel % inputs == 0 {
                self.frame(simd, dx.rows.start, first..first + outputs, &mut frames);
            }
            let own = channel % inputs * taps.len()..(channel % inputs + 1) * taps.len();
            for y in 0..height {
                for at in (0..width).step_by(LANES) {
                    let [mut mean, mut noise] = [Lanes::splat(simd, 0.0); 2];
                    for n in 0..outputs {
                        let [g, h] = frames.at(n, [y, at]);
                        mean +=
                            weighted::<S, 1, false>(simd, g, taps, &w.row(first + n)[own.clone()]);
                        if gradient_factor(self.sampled).is_some() {
                            noise += weighted::<S, 1, false>(
                                simd,
                                h,
                                taps,
                                &s.row(first + n)[own.clone()],
                            );
                        }
                    }
                    // The next row mends what this one overruns.
                    let sums = [mean, noise, load(simd, x, y * width + at)];
                    store(input_gradient(self.sampled, activation, sums), out, y * width + at);
                }
            }
        }
        Ok(())
    }

    /// Some channels' sums over some examples, laid out as for the other kernels.
    #[inline(always)]
    pub(super) fn narrow_weight_tile<S: Simd>(
        &self,
        simd: S,
        examples: Range<usize>,
        mut sums: Tile<'_>,
    ) -> Result<()> {
        let sizes @ Sizes { image: [height, width], positions, depth, .. } = self.sizes;
        let mut scratch = [&IMAGES, &PATCHES].map(Scratch::take);
        let (mut frames, band) = (Frames::new(&sizes, &mut scratch)?, BAND.div_ceil(width));
        (0..sums.rows.len()).for_each(|i| sums.out.row::<f32>(i).fill(0.0));
        for example in examples {
            for (group, own, first) in cut(sums.rows.clone(), sizes.outputs) {
                let channels = group * sizes.outputs + own.start..group * sizes.outputs + own.end;
                self.frame(simd, example, channels.clone(), &mut frames);
                let x = &self.x.row::<f32>(example)[sizes.group_of(group)];
                for (n, channel) in channels.enumerate() {
                    let sums = sums.out.row::<f32>(first + n);
                    for part in self.g.row(example)[channel * positions..][..positions].chunks(BAND)
                    {
                        sums[2 * depth] += total(simd, part);
                    }
                    for (input, x) in x.chunks_exact(height * width).enumerate() {
                        for top in (0..height).step_by(band) {
                            let rows = top..height.min(top + band);
                            self.correlate_band(simd, (&frames, n), x, rows, &mut sums[input..]);
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds some rows of one input channel to the sums of each tap.
    #[inline(always)]
    fn correlate_band<S: Simd>(
        &self,
        simd: S,
        (frames, channel): (&Frames<'_>, usize),
        x: &[f32],
        rows: Range<usize>,
        sums: &mut [f32],
    ) {
        let Sizes { image: [_, width], inputs, depth, .. } = self.sizes;
        let last = frames.taps.len() - 1;
        for first in (0..=last).step_by(APART) {
            let taps: [_; APART] = std::array::from_fn(|k| frames.taps[last.min(first + k)]);
            let mut own = [[Lanes::splat(simd, 0.0); 2]; APART];
            for y in rows.clone() {
                let x = &x[y * width..][..width];
                for_lanes!(at in width => {
                    let (x, [g, h]) = (load(simd, x, at), frames.at(channel, [y, at]));
                    for (own, tap) in own.iter_mut().zip(taps) {
                        own[0] = pixels::<S, 1, false>(simd, g, tap).mul_add(x, own[0]);
                        if gradient_factor(self.sampled).is_some() {
                            own[1] = pixels::<S, 1, false>(simd, h, tap).mul_add(x * x, own[1]);
                        }
                    }
                });
            }
            for (tap, own) in (first..=last).zip(own) {
                sums[tap * inputs] += own[0].reduce_sum();
                sums[depth + tap * inputs] += own[1].reduce_sum();
            }
        }
    }
}

/// Stores the values from `at` on, `stride` apart with zeros between them.
#[inline(always)]
fn spread<S: Simd>(values: Lanes<S>, stride: usize, out: &mut [f32], at: usize) {
    if stride == 1 {
        return store(values, out, at);
    }
    let (low, high) = values.interleave(Lanes::splat(values.simd, 0.0));
    store(low, out, 2 * at);
    store(high, out, out.len().min(2 * at + LANES));
}
