//! Copying images with their padding, and unfolding them.

use std::ops::Range;

use fearless_simd::f32x8;
use fearless_simd::prelude::*;

use super::Sizes;
use crate::cpu::lanes::{LANES, add};
use crate::cpu::tiling::TILE;
use crate::cpu::transpose::transpose;
use crate::{View, ViewMut};

/// The values that images, patches and sums have to spare, for vectors that overrun their ends.
pub(super) const SLACK: usize = 2 * LANES;

/// Unfolding moves this many values at a time.
const MOVE: usize = 8;

#[inline(always)]
fn move_eight<S: Simd>(simd: S, from: &[f32], to: &mut [f32]) {
    f32x8::from_slice(simd, &from[..MOVE]).store_slice(&mut to[..MOVE]);
}

impl Sizes {
    /// One group's channels of an image, or of its gradient.
    #[inline(always)]
    pub(super) fn group_of(&self, group: usize) -> Range<usize> {
        let len = self.inputs * self.image[0] * self.image[1];
        group * len..(group + 1) * len
    }

    /// Stretches of pixels that are adjacent both in an image and in its padded copy: where they
    /// start in each, and their length.
    #[inline(always)]
    fn stretches(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let ([height, width], [top, left], pitch) =
            (self.image, self.window.padding, self.padded[1]);
        let (count, len) = if left == 0 { (1, height * width) } else { (height, width) };
        (0..count).map(move |y| [y * width, (top + y) * pitch + left, len])
    }

    /// Copies one group of each image, with its padding, and with the channels last if `LAST`.
    /// Each channel is multiplied by its sign, if there are any.
    #[inline(always)]
    pub(super) fn pad<S: Simd, const LAST: bool>(
        &self,
        simd: S,
        x: View<'_>,
        signs: Option<View<'_>>,
        group: usize,
        out: &mut [f32],
    ) {
        let (channels, pixels, plane) =
            (self.inputs, self.image[0] * self.image[1], self.padded[0] * self.padded[1]);
        for (i, out) in out.chunks_exact_mut(self.padded_len()).take(x.shape()[0]).enumerate() {
            if self.padded != self.image {
                out.fill(0.0);
            }
            let (image, last) = (&x.row::<f32>(i)[self.group_of(group)], LAST && channels > 1);
            for [from, to, len] in self.stretches() {
                if last {
                    let to =
                        ViewMut::with_pitch(&mut out[to * channels..], [len, channels], channels);
                    transpose::<S, false>(
                        simd,
                        View::with_pitch(&image[from..], [channels, len], pixels),
                        to,
                    );
                    continue;
                }
                for channel in 0..channels {
                    out[channel * plane + to..][..len]
                        .copy_from_slice(&image[channel * pixels + from..][..len]);
                }
            }
            let Some(signs) = signs.map(|all| &all.row::<f32>(i)[group * channels..][..channels])
            else {
                continue;
            };
            if last {
                out.chunks_exact_mut(channels).for_each(|pixel| {
                    pixel.iter_mut().zip(signs).for_each(|(value, sign)| *value *= sign)
                });
            } else {
                out.chunks_exact_mut(plane)
                    .zip(signs)
                    .for_each(|(plane, sign)| plane.iter_mut().for_each(|value| *value *= sign));
            }
        }
    }

    /// The inverse of `pad` with the channels last, for one image.
    #[inline(always)]
    pub(super) fn unpad<S: Simd>(&self, simd: S, padded: &[f32], out: &mut [f32]) {
        let (channels, pixels) = (self.inputs, self.image[0] * self.image[1]);
        for [to, from, len] in self.stretches() {
            let from = View::with_pitch(&padded[from * channels..], [len, channels], channels);
            transpose::<S, false>(
                simd,
                from,
                ViewMut::with_pitch(&mut out[to..], [channels, len], pixels),
            );
        }
    }

    /// Where each channel and tap lies from a position's corner, in a padded image.
    pub(super) fn taps(&self, out: &mut [u32]) {
        let (window, [height, width]) = (self.window, self.window.kernel_size);
        for (channel, taps) in out.chunks_exact_mut(height * width).enumerate() {
            for (y, row) in taps.chunks_exact_mut(width).enumerate() {
                let first = (channel * self.padded[0] + y * window.dilation[0]) * self.padded[1];
                row.iter_mut()
                    .enumerate()
                    .for_each(|(x, tap)| *tap = (first + x * window.dilation[1]) as u32);
            }
        }
    }

    /// Where each of a chunk's corners lies in padded images, with the channels last if `last`.
    #[inline(always)]
    pub(super) fn corners(&self, chunk: &Range<usize>, last: bool) -> [u32; TILE[1]] {
        let (mut corners, [planes, values]) =
            ([0; TILE[1]], if last { [1, self.inputs] } else { [self.inputs, 1] });
        for [first, len, at] in self.rows(chunk, planes) {
            for (x, corner) in corners[at..at + len].iter_mut().enumerate() {
                *corner = ((first + x * self.window.stride[1]) * values) as u32;
            }
        }
        corners
    }

    /// Calls `visit(start in the patch, start in the image, length)` for each run of the first patch
    /// that is also a run of an image with its channels last.
    #[inline(always)]
    pub(super) fn for_patch_runs(&self, mut visit: impl FnMut(usize, usize, usize)) {
        let (window, [height, width]) = (self.window, self.window.kernel_size);
        let (runs, len) =
            if window.dilation[1] == 1 { (1, width * self.inputs) } else { (width, self.inputs) };
        for y in 0..height {
            for x in 0..runs {
                visit(
                    (y * runs + x) * len,
                    (y * window.dilation[0] * self.padded[1] + x * window.dilation[1])
                        * self.inputs,
                    len,
                );
            }
        }
    }

    /// The same for each of a chunk's positions, whose place in the chunk comes first.
    #[inline(always)]
    fn for_runs(&self, chunk: &Range<usize>, mut visit: impl FnMut(usize, usize, usize, usize)) {
        for [first, positions, at] in self.rows(chunk, 1) {
            for position in 0..positions {
                let corner = (first + position * self.window.stride[1]) * self.inputs;
                self.for_patch_runs(
                    #[inline(always)]
                    |own, start, len| visit(at + position, own, corner + start, len),
                );
            }
        }
    }

    /// Writes a row for each of the chunk's positions, with its patch, channels last.
    #[inline(always)]
    pub(super) fn unfold_patches<S: Simd>(
        &self,
        simd: S,
        images: &[f32],
        chunk: &Range<usize>,
        out: &mut ViewMut<'_>,
    ) {
        self.for_runs(
            chunk,
            #[inline(always)]
            |row, to, from, len| {
                let len = len.next_multiple_of(MOVE);
                let (from, to) = (&images[from..][..len], &mut out.row::<f32>(row)[to..][..len]);
                for (from, to) in
                    from.as_chunks::<MOVE>().0.iter().zip(to.as_chunks_mut::<MOVE>().0)
                {
                    move_eight(simd, from, to);
                }
            },
        );
    }

    /// Adds each of those patches back to where it came from.
    #[inline(always)]
    pub(super) fn fold<S: Simd>(
        &self,
        simd: S,
        patches: View<'_>,
        chunk: &Range<usize>,
        images: &mut [f32],
    ) {
        self.for_runs(
            chunk,
            #[inline(always)]
            |row, from, to, len| {
                add(simd, &patches.row(row)[from..][..len], &mut images[to..]);
            },
        );
    }

    /// Reorders a row of weights from [channels, taps] to [taps, channels], or with `BACK` the
    /// other way.
    #[inline(always)]
    pub(super) fn reorder<S: Simd, const BACK: bool>(&self, simd: S, from: &[f32], to: &mut [f32]) {
        let (channels, taps) = (self.inputs, self.window.taps());
        let [rows, cols] = if BACK { [taps, channels] } else { [channels, taps] };
        transpose::<S, false>(
            simd,
            View::with_pitch(from, [rows, cols], cols),
            ViewMut::with_pitch(to, [cols, rows], rows),
        );
    }
}
