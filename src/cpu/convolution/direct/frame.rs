//! Moving bands between the caller's images, of either layout, and memory with the channels last.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{Band, Plan};
use crate::cpu::lanes::{LANES, for_lanes, load, prefetch, store};
use crate::cpu::scratch::Scratch;
use crate::cpu::transpose::transpose;
use crate::ops::ImageLayout;
use crate::tensor::Tile;
use crate::{Result, View, ViewMut};

/// A depthwise panel reads this far past a pixel's last channel.
const SLACK: usize = 4 * LANES;

/// How far ahead of a copy its source is fetched.
const PIXELS_AHEAD: usize = 8;

/// What the second product multiplies each value of its frame by.
#[derive(Clone, Copy)]
pub(super) enum Factor<'a> {
    Itself,
    /// The same value of these images.
    Images(View<'a>),
    /// Its image's and channel's.
    Signs(View<'a>),
}

/// One group of a band's input, for each product.
pub(super) struct Frames<'a> {
    pub first: &'a [f32],
    /// Empty if there is no second product.
    pub second: &'a [f32],
    /// The values from one pixel to the next.
    pixel_pitch: usize,
}

/// Copies a matrix of images' values, so that `to` has a row for each pixel.
#[inline(always)]
fn copy_by_pixel<S: Simd>(simd: S, layout: ImageLayout, from: View<'_>, mut to: ViewMut<'_>) {
    if layout == ImageLayout::ChannelsFirst {
        return transpose::<S, false>(simd, from, to);
    }
    let [pixels, channels] = from.shape();
    if channels < LANES && from.layout().pitch == channels && to.layout().pitch == channels {
        // SAFETY: both are host matrices of f32 with no gaps, and `to` is borrowed alone.
        return unsafe {
            to.as_mut_ptr::<f32>().copy_from_nonoverlapping(from.as_ptr(), pixels * channels)
        };
    }
    let ahead = PIXELS_AHEAD * from.layout().pitch;
    for pixel in 0..pixels {
        let from = from.row::<f32>(pixel);
        let to = &mut to.row(pixel)[..from.len()];
        for_lanes!(at in from.len() => {
            prefetch(from.as_ptr().wrapping_add(at + ahead));
            store(load(simd, from, at), to, at);
        });
    }
}

/// Multiplies each row by the signs.
#[inline(always)]
pub(super) fn flip<S: Simd>(simd: S, mut values: ViewMut<'_>, signs: &[f32]) {
    for row in 0..values.height() {
        let row = &mut values.row(row)[..signs.len()];
        for_lanes!(at in signs.len() => { store(load(simd, row, at) * load(simd, signs, at), row, at) });
    }
}

impl Plan {
    /// An odd number of cache lines spreads a channel's pixels over every set of the cache.
    fn pixel_pitch(&self) -> usize {
        if self.inputs.is_multiple_of(4 * LANES) { self.inputs + LANES } else { self.inputs }
    }

    fn frame_width(&self) -> usize {
        self.convolution.input[2] + 2 * self.convolution.window.padding[1]
    }

    fn frame_height(&self, output_rows: usize) -> usize {
        let window = &self.convolution.window;
        (output_rows - 1) * window.stride[0] + window.reach(0)
    }

    pub(super) fn frame_image_len(&self, output_rows: usize) -> usize {
        self.frame_height(output_rows) * self.frame_width() * self.pixel_pitch()
    }

    /// Frames one group of a band of `images`.
    #[inline(always)]
    pub(super) fn frames<'a, S: Simd>(
        &self,
        simd: S,
        room: &'a mut Scratch,
        images: View<'a>,
        factor: Option<Factor<'_>>,
        band: &Band,
        group: usize,
    ) -> Result<Frames<'a>> {
        let window = &self.convolution.window;
        let [channels, _, width] = self.convolution.input;
        let needs_no_copy = self.layout == ImageLayout::ChannelsLast
            && window.padding == [0, 0]
            && band.images.len() == 1
            && factor.is_none()
            && !self.is_depthwise;
        if needs_no_copy {
            let start = band.rows.start * window.stride[0] * width * channels + group * self.inputs;
            let first = &images.row(band.images.start)[start..];
            return Ok(Frames { first, second: &[], pixel_pitch: channels });
        }

        let image_len = self.frame_image_len(band.rows.len());
        let len = (band.images.len() * image_len + SLACK).next_multiple_of(LANES);
        let (first, second) =
            room.values(len * (1 + usize::from(factor.is_some())))?.split_at_mut(len);
        self.fill(simd, images, band, group, first);
        match factor {
            None => {}
            Some(Factor::Itself) => {
                for_lanes!(at in len => { store(load(simd, first, at) * load(simd, first, at), second, at) });
            }
            Some(Factor::Images(factors)) => {
                self.fill(simd, factors, band, group, second);
                for_lanes!(at in len => { store(load(simd, first, at) * load(simd, second, at), second, at) });
            }
            Some(Factor::Signs(signs)) => {
                second.copy_from_slice(first);
                for (image, frame) in band.images.clone().zip(second.chunks_exact_mut(image_len)) {
                    let shape = [image_len / self.pixel_pitch(), self.inputs];
                    let signs = &signs.row(image)[group * self.inputs..][..self.inputs];
                    flip(simd, ViewMut::with_pitch(frame, shape, self.pixel_pitch()), signs);
                }
            }
        }
        Ok(Frames { first, second, pixel_pitch: self.pixel_pitch() })
    }

    #[inline(always)]
    fn fill<S: Simd>(
        &self,
        simd: S,
        images: View<'_>,
        band: &Band,
        group: usize,
        frame: &mut [f32],
    ) {
        let window = &self.convolution.window;
        let [channels, height, width] = self.convolution.input;
        let [top, left] = window.padding;
        let pitch = self.pixel_pitch();
        let row_len = self.frame_width() * pitch;
        let frames = frame.chunks_exact_mut(self.frame_image_len(band.rows.len()));
        for (image, frame) in band.images.clone().zip(frames) {
            // The frame's rows that lie on the image.
            let first_row = band.rows.start * window.stride[0];
            let rows = frame.len() / row_len;
            let start = top.saturating_sub(first_row).min(rows);
            let end = (height + top).saturating_sub(first_row).clamp(start, rows);
            frame[..start * row_len].fill(0.0);
            frame[end * row_len..].fill(0.0);
            // With no padding at their sides, rows follow one another in both.
            let rows_at_once = if left == 0 { (end - start).max(1) } else { 1 };
            for row in (start..end).step_by(rows_at_once) {
                let to = &mut frame[row * row_len..][..rows_at_once * row_len];
                let pixels = rows_at_once * width;
                to[..left * pitch].fill(0.0);
                to[(left + pixels) * pitch..].fill(0.0);
                let first_pixel = (first_row + row - top) * width;
                let place = self
                    .layout
                    .place([group * self.inputs, channels], [first_pixel, height * width]);
                let from = &images.row(image)[place..];
                let from = match self.layout {
                    ImageLayout::ChannelsLast => {
                        View::with_pitch(from, [pixels, self.inputs], channels)
                    }
                    ImageLayout::ChannelsFirst => {
                        View::with_pitch(from, [self.inputs, pixels], height * width)
                    }
                };
                let to = ViewMut::with_pitch(&mut to[left * pitch..], [pixels, self.inputs], pitch);
                copy_by_pixel(simd, self.layout, from, to);
            }
        }
    }

    /// Where each position's window starts in the frames.
    #[inline(always)]
    pub(super) fn corners(&self, frames: &Frames<'_>, band: &Band, corners: &mut [u32]) {
        let [down, across] = self.convolution.window.stride;
        let image_rows = self.frame_height(band.rows.len());
        for (index, row) in corners.chunks_exact_mut(self.across).enumerate() {
            let frame_row = index / band.rows.len() * image_rows + index % band.rows.len() * down;
            for (x, corner) in row.iter_mut().enumerate() {
                *corner =
                    ((frame_row * self.frame_width() + x * across) * frames.pixel_pitch) as u32;
            }
        }
    }

    /// Where each term of an output lies from its corner. The terms are in this `order`, and with
    /// `is_reversed` their taps run backwards.
    #[inline(always)]
    pub(super) fn terms(
        &self,
        frames: &Frames<'_>,
        order: ImageLayout,
        is_reversed: bool,
        terms: &mut [u32],
    ) {
        let window = &self.convolution.window;
        let taps = window.taps();
        let channels = self.depth / taps;
        for tap in 0..taps {
            let place = if is_reversed { taps - 1 - tap } else { tap };
            let y = place / window.kernel_size[1] * window.dilation[0];
            let x = place % window.kernel_size[1] * window.dilation[1];
            let pixel = (y * self.frame_width() + x) * frames.pixel_pitch;
            for channel in 0..channels {
                terms[order.place([channel, channels], [tap, taps])] = (pixel + channel) as u32;
            }
        }
    }

    /// Copies some channels of a band of output-shaped `images`, a row for each position.
    #[inline(always)]
    pub(super) fn gather<S: Simd>(
        &self,
        simd: S,
        images: View<'_>,
        band: &Band,
        channels: &Range<usize>,
        mut to: ViewMut<'_>,
    ) {
        let window = self.window_in_output(band, channels);
        for (image, rows) in self.rows_by_image(band) {
            let from =
                View::with_pitch(&images.row(image)[window.start..], window.shape, window.pitch);
            copy_by_pixel(simd, self.layout, from, to.reborrow().block(rows, 0..channels.len()));
        }
    }

    /// The other way, into a tile of the output.
    #[inline(always)]
    pub(super) fn scatter<S: Simd>(
        &self,
        simd: S,
        from: View<'_>,
        band: &Band,
        channels: &Range<usize>,
        tile: &mut Tile<'_>,
    ) {
        for (image, rows) in self.rows_by_image(band) {
            // A copy and a transposition are each their own inverse.
            let from = from.block(rows, 0..channels.len());
            copy_by_pixel(simd, self.layout, from, self.part_of(tile, image, band, channels));
        }
    }

    /// Each image of a band, with its rows of the band's sums.
    #[inline(always)]
    pub(super) fn rows_by_image(
        &self,
        band: &Band,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        band.images
            .clone()
            .zip(super::pieces(0..self.height_of(band), self.positions_of(band).len()))
    }
}
