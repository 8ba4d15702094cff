//! Average pooling. A window's rows are added first, as whole rows of the image.

use fearless_simd::dispatch;

use super::Cpu;
use super::scratch::{SUMS, Scratch};
use super::tiling::COPY_WORK;
use crate::Result;
use crate::ops::{AveragePool, AveragePoolBackward, Pooling};

/// `line` has room for a row of the image.
#[inline(always)]
fn forward(pooling: Pooling, image: &[f32], pooled: &mut [f32], line: &mut [f32]) {
    let [_, height, width] = pooling.input;
    let [_, down, across] = pooling.output();
    let share = (pooling.window.taps() as f32).recip();
    let channels = image.chunks_exact(height * width).zip(pooled.chunks_exact_mut(down * across));
    for (plane, pooled) in channels {
        for (y, outputs) in pooled.chunks_exact_mut(across).enumerate() {
            line.fill(0.0);
            for row in pooling.span(0, y) {
                line.iter_mut().zip(&plane[row * width..]).for_each(|(sum, value)| *sum += value);
            }
            if pooling.halves_rows() {
                for (output, [left, right]) in outputs.iter_mut().zip(line.as_chunks().0) {
                    *output = (left + right) * share;
                }
                continue;
            }
            for (x, output) in outputs.iter_mut().enumerate() {
                *output = line[pooling.span(1, x)].iter().sum::<f32>() * share;
            }
        }
    }
}

#[inline(always)]
fn backward(pooling: Pooling, g: &[f32], dx: &mut [f32], line: &mut [f32]) {
    let [_, height, width] = pooling.input;
    let [_, down, across] = pooling.output();
    let share = (pooling.window.taps() as f32).recip();
    dx.fill(0.0);
    for (plane, g) in dx.chunks_exact_mut(height * width).zip(g.chunks_exact(down * across)) {
        for (y, g) in g.chunks_exact(across).enumerate() {
            line.fill(0.0);
            if pooling.halves_rows() {
                for (pair, g) in line.as_chunks_mut().0.iter_mut().zip(g) {
                    *pair = [g * share; 2];
                }
            } else {
                for (x, g) in g.iter().enumerate() {
                    line[pooling.span(1, x)].iter_mut().for_each(|sum| *sum += g * share);
                }
            }
            for row in pooling.span(0, y) {
                plane[row * width..].iter_mut().zip(&*line).for_each(|(sum, value)| *sum += value);
            }
        }
    }
}

impl Pooling {
    /// Whether windows of two pixels tile each row.
    fn halves_rows(&self) -> bool {
        let window = &self.window;
        window.kernel_size[1] == 2 && window.stride[1] == 2 && window.padding[1] == 0
    }

    /// The pixels that a position covers along an axis, without dilation.
    #[inline(always)]
    fn span(&self, axis: usize, position: usize) -> std::ops::Range<usize> {
        let window = &self.window;
        let padded_start = position * window.stride[axis];
        let end = padded_start + window.kernel_size[axis] - window.padding[axis];
        padded_start.saturating_sub(window.padding[axis])..end.min(self.input[axis + 1])
    }
}

impl Cpu {
    pub(super) fn run_average_pool(&self, op: AveragePool<'_>) -> Result<()> {
        let [_, _, width] = op.pooling.input;
        self.for_rows(op.x.shape(), COPY_WORK, op.y, |example, y| {
            let mut scratch = Scratch::take(&SUMS);
            let line = scratch.values(width)?;
            dispatch!(self.level, _simd => forward(op.pooling, op.x.row(example), y, line));
            Ok(())
        })
    }

    pub(super) fn run_average_pool_backward(&self, op: AveragePoolBackward<'_>) -> Result<()> {
        let [_, _, width] = op.pooling.input;
        self.for_rows(op.dx.shape(), COPY_WORK, op.dx, |example, dx| {
            let mut scratch = Scratch::take(&SUMS);
            let line = scratch.values(width)?;
            dispatch!(self.level, _simd => backward(op.pooling, op.g.row(example), dx, line));
            Ok(())
        })
    }
}
