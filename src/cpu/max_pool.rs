//! Max pooling, with vectors for the usual halving of both sides.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x4, mask32x4};

use super::Cpu;
use super::tiling::COPY_WORK;
use crate::Result;
use crate::ops::{MaxPool, MaxPoolBackward, Pooling, Window};

/// Whether windows of 2x2 tile the image, in rows of at least four.
fn halves(Pooling { input: [_, height, width], window }: Pooling) -> bool {
    window == Window::square(2, 2) && height % 2 == 0 && width % 2 == 0 && width >= 8
}

/// Where each four of `len` outputs start. The last four may overlap those before.
#[inline(always)]
fn fours(len: usize) -> impl Iterator<Item = usize> {
    (0..len).step_by(4).map(move |at| at.min(len - 4))
}

/// The largest of four windows in a pair of rows, and where each later pixel took the lead.
#[inline(always)]
fn contest<S: Simd>(simd: S, rows: [&[f32]; 2], at: usize) -> (f32x4<S>, [mask32x4<S>; 3]) {
    let (top, bottom) = (&rows[0][2 * at..][..8], &rows[1][2 * at..][..8]);
    let (mut best, second) =
        f32x4::from_slice(simd, &top[..4]).deinterleave(f32x4::from_slice(simd, &top[4..]));
    let (third, fourth) =
        f32x4::from_slice(simd, &bottom[..4]).deinterleave(f32x4::from_slice(simd, &bottom[4..]));
    let mut leads = [best.simd_eq(best); 3];
    for (lead, next) in leads.iter_mut().zip([second, third, fourth]) {
        *lead = next.simd_gt(best) | !next.simd_eq(next);
        best = lead.select(next, best);
    }
    (best, leads)
}

#[inline(always)]
fn halve<S: Simd>(simd: S, width: usize, x: &[f32], y: &mut [f32]) {
    for (rows, y) in x.chunks_exact(2 * width).zip(y.chunks_exact_mut(width / 2)) {
        for at in fours(width / 2) {
            contest(simd, rows.split_at(width).into(), at).0.store_slice(&mut y[at..at + 4]);
        }
    }
}

#[inline(always)]
fn halve_backward<S: Simd>(simd: S, width: usize, [x, g]: [&[f32]; 2], dx: &mut [f32]) {
    let zero = f32x4::splat(simd, 0.0);
    for ((rows, g), dx) in
        x.chunks_exact(2 * width).zip(g.chunks_exact(width / 2)).zip(dx.chunks_exact_mut(2 * width))
    {
        for at in fours(width / 2) {
            let (mut shares, leads) = (
                [f32x4::from_slice(simd, &g[at..at + 4]); 4],
                contest(simd, rows.split_at(width).into(), at).1,
            );
            // The last pixel to take the lead has won.
            for pixel in [3, 2, 1] {
                shares[pixel] = leads[pixel - 1].select(shares[0], zero);
                shares[0] = leads[pixel - 1].select(zero, shares[0]);
            }
            for row in 0..2 {
                let ((low, high), out) = (
                    shares[2 * row].interleave(shares[2 * row + 1]),
                    &mut dx[row * width + 2 * at..][..8],
                );
                low.store_slice(&mut out[..4]);
                high.store_slice(&mut out[4..]);
            }
        }
    }
}

/// Calls `visit(output, input)` with the winner of each window that covers a pixel.
fn for_winners(pooling: Pooling, image: &[f32], mut visit: impl FnMut(usize, usize)) {
    let ([_, down, across], pixels) = (pooling.output(), pooling.input[1] * pooling.input[2]);
    for (channel, plane) in image.chunks_exact(pixels).enumerate() {
        for y in 0..down {
            for x in 0..across {
                let better = |best: usize, next: usize| {
                    if plane[next] > plane[best] || plane[next].is_nan() { next } else { best }
                };
                if let Some(best) = pooling.covered([y, x]).reduce(better) {
                    visit((channel * down + y) * across + x, channel * pixels + best);
                }
            }
        }
    }
}

impl Cpu {
    pub(super) fn run_max_pool(&self, MaxPool { pooling, x, y }: MaxPool<'_>) -> Result<()> {
        self.for_rows(x.shape(), COPY_WORK, y, |example, y| {
            let x = x.row(example);
            if halves(pooling) {
                dispatch!(self.level, simd => halve(simd, pooling.input[2], x, y));
                return Ok(());
            }
            y.fill(f32::NEG_INFINITY);
            for_winners(pooling, x, |output, input| y[output] = x[input]);
            Ok(())
        })
    }

    pub(super) fn run_max_pool_backward(&self, op: MaxPoolBackward<'_>) -> Result<()> {
        self.for_rows(op.x.shape(), COPY_WORK, op.dx, |example, dx| {
            let [x, g] = [op.x.row(example), op.g.row(example)];
            if halves(op.pooling) {
                dispatch!(self.level, simd => halve_backward(simd, op.pooling.input[2], [x, g], dx));
                return Ok(());
            }
            dx.fill(0.0);
            for_winners(op.pooling, x, |output, input| dx[input] += g[output]);
            Ok(())
        })
    }
}
