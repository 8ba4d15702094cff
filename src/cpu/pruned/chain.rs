//! A chain of small pruned layers, a few examples at a time.
//!
//! Each value of a layer's input is held for all of those examples side by side. A weight then
//! meets whole vectors, and in a convolution a whole row of positions, at the cost of one index.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x4, f32x8};

use super::row::{Row, Rows, Spaced};
use crate::cpu::lanes::{LANES, Lanes, load, store};
use crate::cpu::math::activate;
use crate::cpu::picks::Picks;
use crate::cpu::scratch::{IMAGES, PATCHES, SUMS, Scratch};
use crate::cpu::tiling::COPY_WORK;
use crate::cpu::transpose::transpose;
use crate::cpu::{Cpu, SimdLevel};
use crate::ops::{Convolution, Pooling, SparseForward, SparseLayer};
use crate::{Activation, Result, View, ViewMut};

/// The most examples side by side, with AVX-512. Narrower registers take half as many.
const SIDE_BY_SIDE: usize = 64;
/// Fewer go if a layer's values would then pass this many, and leave the L2 cache.
const CACHED: usize = 1 << 16;
/// Vectors read and write past the ends of their spans by less than this.
const SLACK: usize = 2 * SIDE_BY_SIDE;

fn padded(of: &Convolution) -> [usize; 2] {
    [0, 1].map(|axis| of.input[axis + 1] + 2 * of.window.padding[axis])
}

impl Cpu {
    pub(super) fn run_sparse_chain(&self, op: SparseForward<'_>) -> Result<()> {
        let SparseForward { x, inputs, layers, y, .. } = op;
        let (mut widest, mut work) = (y.shape()[1], COPY_WORK * x.shape()[1]);
        for SparseLayer { convolution: of, values, .. } in layers {
            let positions = of.positions();
            widest = widest
                .max(of.input[0] * padded(of).iter().product::<usize>())
                .max(of.out_channels * positions);
            work = work.saturating_add(values.shape()[1] * positions);
        }
        let side = if self.simd == SimdLevel::Avx512 { SIDE_BY_SIDE } else { SIDE_BY_SIDE / 2 };
        let most = if widest > 16 * CACHED {
            1
        } else {
            1 << (CACHED / widest.max(1)).clamp(8, side).ilog2()
        };
        let mut scratch = Scratch::take(&SUMS);
        let mut picks = Picks::new(inputs.map(|inputs| inputs.row(0)), x.shape());
        if y.shape()[0] > 1 {
            picks.plan(self.simd, &mut scratch)?;
        }
        let run = |x: View<'_>, y: ViewMut<'_>| dispatch!(self.level, simd => run(simd, x, picks, layers, widest, y));
        if y.shape()[0] <= most {
            return run(x, y);
        }
        self.pool.run(
            self.pool.threads_for(work.saturating_mul(y.shape()[0])),
            y.tiles([most, usize::MAX]),
            |y| run(x.rows(y.rows), y.out),
        )
    }
}

#[inline(always)]
fn run<S: Simd>(
    simd: S,
    x: View<'_>,
    picks: Picks<'_>,
    layers: &[SparseLayer<'_>],
    widest: usize,
    mut y: ViewMut<'_>,
) -> Result<()> {
    let [rows, outputs] = y.shape();
    if rows == 0 {
        return Ok(());
    }
    if layers.is_empty() {
        (0..rows).for_each(|i| picks.pick(x.row(i), y.row(i)));
        return Ok(());
    }
    let side = match rows {
        1 => 1,
        2..=8 => rows.next_multiple_of(4),
        _ => rows.next_multiple_of(LANES),
    };
    let mut scratch = Scratch::take(&IMAGES);
    let len = (widest * side).next_multiple_of(LANES) + SLACK;
    let (mut values, mut spare) = scratch.values(2 * len)?.split_at_mut(len);
    if side == 1 {
        picks.pick(x.row(0), values)
    } else {
        picks.spread_out(simd, x, side, values)
    }
    for layer in layers {
        let of = &layer.convolution;
        if of.window.padding != [0; 2] {
            pad(of, side, values, spare);
            (values, spare) = (spare, values);
        }
        convolve(simd, layer, side, values, spare)?;
        (values, spare) = (spare, values);
        // Both activations rise, so they can wait until there are fewer values.
        if let Some(pooling) = layer.pooling() {
            pool(simd, pooling, side, values, spare);
            (values, spare) = (spare, values);
        }
        if layer.activation != Activation::Identity {
            for at in (0..layer.output().iter().product::<usize>() * side).step_by(LANES) {
                store(activate(layer.activation, load(simd, values, at)), values, at);
            }
        }
    }
    if side == 1 {
        y.row(0).copy_from_slice(&values[..outputs]);
    } else {
        transpose::<S, false>(simd, View::with_pitch(values, [outputs, rows], side), y);
    }
    Ok(())
}

fn pad(of: &Convolution, side: usize, images: &[f32], out: &mut [f32]) {
    let ([channels, height, width], [down, across], [top, left]) =
        (of.input, padded(of), of.window.padding);
    out[..channels * down * across * side].fill(0.0);
    for (row, values) in images.chunks_exact(width * side).take(channels * height).enumerate() {
        out[((row / height * down + top + row % height) * across + left) * side..][..values.len()]
            .copy_from_slice(values);
    }
}

#[inline(always)]
fn pool<S: Simd>(simd: S, pooling: Pooling, side: usize, images: &[f32], out: &mut [f32]) {
    let ([channels, down, across], plane) =
        (pooling.output(), pooling.input[1] * pooling.input[2] * side);
    out[..channels * down * across * side].fill(f32::NEG_INFINITY);
    for position in 0..down * across {
        for pixel in pooling.covered([position / across, position % across]) {
            for channel in 0..channels {
                let from = &images[channel * plane + pixel * side..][..side];
                let best = &mut out[(channel * down * across + position) * side..][..side];
                if side == 1 && (from[0] > best[0] || from[0].is_nan()) {
                    best[0] = from[0];
                }
                for (from, best) in from.as_chunks::<4>().0.iter().zip(best.as_chunks_mut::<4>().0)
                {
                    let (next, before) =
                        (f32x4::from_slice(simd, from), f32x4::from_slice(simd, best));
                    (next.simd_gt(before) | !next.simd_eq(next))
                        .select(next, before)
                        .store_slice(best);
                }
            }
        }
    }
}

#[inline(always)]
fn convolve<S: Simd>(
    simd: S,
    layer: &SparseLayer<'_>,
    side: usize,
    images: &[f32],
    out: &mut [f32],
) -> Result<()> {
    let of = &layer.convolution;
    let rows = Rows::of(layer);
    if of.is_linear() {
        for n in 0..of.out_channels {
            span(simd, rows.get(n), side, images, &mut out[n * side..], side);
        }
        return Ok(());
    }
    let (window, [height, width], [_, down, across], [outputs, inputs]) =
        (of.window, padded(of), of.output(), of.group());
    let mut scratch = Scratch::take(&PATCHES);
    let pixels: &mut [u32] = scratch.offsets(layer.values.width())?;
    let pixel = |column: u32| {
        let (channel, tap, taps_across) = (
            column / window.taps() as u32,
            column % window.taps() as u32,
            window.kernel_size[1] as u32,
        );
        (channel * height as u32 + tap / taps_across * window.dilation[0] as u32) * width as u32
            + tap % taps_across * window.dilation[1] as u32
    };
    // With a stride of one, a row of positions is one span.
    let (spans, len) = if window.stride[1] == 1 { (1, across * side) } else { (across, side) };
    for n in 0..of.out_channels {
        let own = rows.get(n);
        let last = own.last;
        pixels
            .iter_mut()
            .zip(own.indices)
            .for_each(|(out, &column)| *out = pixel(column.min(last)));
        let own = Row { indices: &pixels[..own.values.len()], last: pixel(last), ..own };
        for y in 0..down {
            for x in 0..spans {
                let corner = (n / outputs * inputs * height + y * window.stride[0]) * width
                    + x * window.stride[1];
                span(
                    simd,
                    own,
                    side,
                    &images[corner * side..],
                    &mut out[((n * down + y) * across + x) * side..],
                    len,
                );
            }
        }
    }
    Ok(())
}

/// Writes `len` sums, and some nonsense after them that the next span replaces. The row's indices
/// count pixels of `side` values.
#[inline(always)]
fn span<S: Simd>(simd: S, row: Row<'_>, side: usize, images: &[f32], out: &mut [f32], len: usize) {
    let mut at = 0;
    while at < len {
        let images = Spaced { values: &images[at..], pitch: side };
        let out = &mut out[at..];
        at += match len - at {
            ..=4 => row.sum::<S, f32x4<S>, 1, 4>(simd, images, out),
            5..=8 => row.sum::<S, f32x8<S>, 1, 4>(simd, images, out),
            9..=16 => row.sum::<S, Lanes<S>, 1, 4>(simd, images, out),
            17..=32 => row.sum::<S, Lanes<S>, 2, 2>(simd, images, out),
            33..=48 => row.sum::<S, Lanes<S>, 3, 2>(simd, images, out),
            _ => row.sum::<S, Lanes<S>, 4, 1>(simd, images, out),
        };
    }
}
