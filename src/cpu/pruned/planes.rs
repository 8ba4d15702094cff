//! Copying between images and *planes*, each of which holds one channel's cells of a [`Grid`].

use std::marker::PhantomData;
use std::ops::Range;

use fearless_simd::f32x8;
use fearless_simd::prelude::*;

use super::grid::{Grid, Run};
use crate::cpu::lanes::{LANES, prefetch};
use crate::cpu::transpose::load_turned;
use crate::ops::ImageLayout;
use crate::{View, ViewMut};

/// The side of the blocks in which channels-last pixels are turned.
pub(super) const BLOCK: usize = 8;

/// The most cells whose pixels' addresses are listed at once.
pub(super) const MAX_CELLS: usize = 12 * LANES;

/// One image a row.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub(super) images: View<'a>,
    pub(super) channels: usize,
    pub(super) layout: ImageLayout,
}

impl Input<'_> {
    /// Fills a plane for each channel and phase, in that order, with these cells. They are a multiple
    /// of [`BLOCK`]. `zeros` has one for each channel.
    #[inline(never)]
    pub(super) fn copy_to_planes<S: Simd>(
        self,
        simd: S,
        grid: &Grid,
        cells: Range<usize>,
        zeros: &[f32],
        mut planes: ViewMut<'_>,
    ) {
        assert_eq!(planes.shape(), [self.channels * grid.phases(), cells.len()]);
        assert!(cells.len().is_multiple_of(BLOCK) && zeros.len() >= self.channels);
        if self.layout == ImageLayout::ChannelsFirst || self.channels < BLOCK {
            return self.copy_runs(grid, cells, planes);
        }
        let pitch = planes.layout().pitch;
        let channel_pitch = grid.phases() * pitch;
        for phase in 0..grid.phases() {
            for first in (0..cells.len()).step_by(MAX_CELLS) {
                let count = MAX_CELLS.min(cells.len() - first);
                let start = cells.start + first;
                let mut pixels = [zeros.as_ptr(); MAX_CELLS];
                for run in grid.inputs(phase, start..start + count) {
                    let image = self.images.row::<f32>(run.image);
                    for (index, pixel) in pixels[run.cells].iter_mut().enumerate() {
                        let at = (run.first_pixel + index * run.step) * self.channels;
                        *pixel = image[at..at + self.channels].as_ptr();
                    }
                }
                let target = planes.as_mut_ptr::<f32>().wrapping_add(phase * pitch + first);
                // SAFETY: each pixel has all channels, and each channel's plane has these cells.
                unsafe {
                    turn_pixels(simd, &pixels[..count], self.channels, target, channel_pitch)
                };
            }
        }
    }

    fn copy_runs(self, grid: &Grid, cells: Range<usize>, mut planes: ViewMut<'_>) {
        let pixels = self.images.width() / self.channels;
        for plane in 0..planes.height() {
            planes.row::<f32>(plane).fill(0.0);
        }
        for phase in 0..grid.phases() {
            for run in grid.inputs(phase, cells.clone()) {
                let image = self.images.row::<f32>(run.image);
                let step = self.layout.place([0, self.channels], [run.step, pixels]);
                for channel in 0..self.channels {
                    let first =
                        self.layout.place([channel, self.channels], [run.first_pixel, pixels]);
                    let plane = planes.row::<f32>(channel * grid.phases() + phase);
                    let out = &mut plane[run.cells.clone()];
                    if step == 1 {
                        out.copy_from_slice(&image[first..first + out.len()]);
                    } else {
                        for (index, out) in out.iter_mut().enumerate() {
                            *out = image[first + index * step];
                        }
                    }
                }
            }
        }
    }
}

/// # Safety
/// `channels`, at least [`BLOCK`], must be readable at each pixel. As many rows, `pitch` apart, must
/// be writable at `target`, with a value for each pixel.
#[inline(always)]
unsafe fn turn_pixels<S: Simd>(
    simd: S,
    pixels: &[*const f32],
    channels: usize,
    target: *mut f32,
    pitch: usize,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            // A whole cache line of each plane is written at a time.
            for (line, pixels) in pixels.chunks(LANES).enumerate() {
                for channel in (0..channels).step_by(BLOCK) {
                    let channel = channel.min(channels - BLOCK);
                    for (block, pixels) in pixels.as_chunks::<BLOCK>().0.iter().enumerate() {
                        let mut sources = *pixels;
                        for source in &mut sources {
                            *source = source.wrapping_add(channel);
                        }
                        let corner = channel * pitch + line * LANES + block * BLOCK;
                        // SAFETY: the caller's promise.
                        unsafe {
                            let rows = load_turned::<S, f32x8<S>, BLOCK>(simd, sources);
                            for (index, row) in rows.iter().enumerate() {
                                row.store_array(&mut *target.add(corner + index * pitch).cast());
                            }
                        }
                    }
                }
            }
        },
    );
}

/// One image a row, which several threads fill at once.
#[derive(Clone, Copy)]
pub(super) struct Output<'a> {
    start: *mut f32,
    batch: usize,
    pitch: usize,
    channels: usize,
    pixels: usize,
    layout: ImageLayout,
    borrowed: PhantomData<&'a mut [f32]>,
}

// SAFETY: it is written only by `copy_from_planes`, whose callers keep to values of their own.
unsafe impl Sync for Output<'_> {}

impl<'a> Output<'a> {
    pub(super) fn new(mut images: ViewMut<'a>, channels: usize, layout: ImageLayout) -> Self {
        Self {
            start: images.as_mut_ptr(),
            batch: images.height(),
            pitch: images.layout().pitch,
            channels,
            pixels: images.width() / channels,
            layout,
            borrowed: PhantomData,
        }
    }

    /// The address of a run's first pixel in this channel.
    fn address(&self, run: &Run, channel: usize) -> *mut f32 {
        assert!(run.image < self.batch && run.first_pixel + run.cells.len() <= self.pixels);
        let place = self.layout.place([channel, self.channels], [run.first_pixel, self.pixels]);
        self.start.wrapping_add(run.image * self.pitch + place)
    }

    /// Takes the channels from `first_channel` on, at these cells: at most [`MAX_CELLS`].
    ///
    /// # Safety
    /// No other thread may write the same channels at the same cells.
    #[inline(never)]
    pub(super) unsafe fn copy_from_planes<S: Simd>(
        &self,
        simd: S,
        grid: &Grid,
        cells: Range<usize>,
        first_channel: usize,
        planes: View<'_>,
    ) {
        let count = planes.height();
        assert!(first_channel + count <= self.channels && planes.width() == cells.len());
        if self.layout == ImageLayout::ChannelsFirst || count < BLOCK || cells.len() < BLOCK {
            let step = self.layout.place([0, self.channels], [1, self.pixels]);
            for run in grid.outputs(cells) {
                for plane in 0..count {
                    let values = &planes.row::<f32>(plane)[run.cells.clone()];
                    let target = self.address(&run, first_channel + plane);
                    if step == 1 {
                        // SAFETY: `address` has checked the run, and the caller has it alone.
                        unsafe { target.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
                        continue;
                    }
                    for (index, &value) in values.iter().enumerate() {
                        // SAFETY: as above.
                        unsafe { *target.add(index * step) = value };
                    }
                }
            }
            return;
        }
        let mut pixels = [std::ptr::null_mut::<f32>(); MAX_CELLS];
        for run in grid.outputs(cells.clone()) {
            let first = self.address(&run, first_channel);
            for (index, pixel) in pixels[run.cells].iter_mut().enumerate() {
                *pixel = first.wrapping_add(index * self.channels);
            }
        }
        let source = planes.as_ptr::<f32>();
        let pitch = planes.layout().pitch;
        simd.vectorize(
            #[inline(always)]
            || {
                // The last block along each side overlaps the one before it.
                for cell in (0..cells.len()).step_by(BLOCK) {
                    let cell = cell.min(cells.len() - BLOCK);
                    for plane in (0..count).step_by(BLOCK) {
                        let plane = plane.min(count - BLOCK);
                        let mut sources = [source; BLOCK];
                        for (index, source) in sources.iter_mut().enumerate() {
                            *source = source.wrapping_add((plane + index) * pitch + cell);
                        }
                        // SAFETY: the block lies inside `planes`.
                        let rows = unsafe { load_turned::<S, f32x8<S>, BLOCK>(simd, sources) };
                        for (row, pixel) in rows.iter().zip(&pixels[cell..cell + BLOCK]) {
                            if !pixel.is_null() {
                                // The next channels' lines arrive while those are summed.
                                prefetch(pixel.wrapping_add(count + plane));
                                // SAFETY: the pixel has these channels, for the caller alone.
                                row.store_array(unsafe { &mut *pixel.add(plane).cast() });
                            }
                        }
                    }
                }
            },
        );
    }
}
