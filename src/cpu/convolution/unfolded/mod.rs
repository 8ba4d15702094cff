//! Channels-first convolutions as products. A few images at a time are copied with their padding, and unfolded at
//! a few positions at a time, so that the patches stay in the cache.
//!
//! The forward pass wants each tap's pixels side by side, as images have them. The backward passes
//! want each position's patch side by side, so they work on copies with the channels last.

mod backward;
mod forward;
mod images;
mod narrow;
mod scatter;

use std::ops::Range;

use crate::cpu::tiling::TILE;
use crate::ops::{Convolution, Window};

/// A pass over a chunk of each channel fetches the one this many channels on. The chunks are short
/// and far apart, which the hardware's prefetcher does not follow.
const AHEAD: usize = 2;

/// A convolution's sizes.
#[derive(Clone, Copy)]
struct Sizes {
    window: Window,
    /// The channels of one group.
    inputs: usize,
    outputs: usize,
    /// The height and width of an input, of one with its padding, and of an output.
    image: [usize; 2],
    padded: [usize; 2],
    output: [usize; 2],
    positions: usize,
    /// The values in a patch.
    depth: usize,
    /// The positions that are unfolded at once.
    chunk: usize,
    /// The images that are copied at once.
    together: usize,
}

impl Sizes {
    fn new(of: Convolution) -> Self {
        let ([outputs, inputs], image) = (of.group(), [of.input[1], of.input[2]]);
        let (positions, depth) = (of.positions(), of.weights()[1]);
        // Patches of about 256 KiB leave room in the L2 cache for their panels. But each chunk reads
        // all of the weights, so those that do not fit it want few chunks.
        let cached = outputs * depth <= 1 << 17;
        let chunk = if cached { ((1 << 16) / depth).clamp(96, TILE[1]) / 32 * 32 } else { TILE[1] };
        Self {
            window: of.window,
            inputs,
            outputs,
            image,
            padded: [0, 1].map(|axis| image[axis] + 2 * of.window.padding[axis]),
            output: of.window.output(of.input),
            positions,
            depth,
            chunk: 0,
            together: 0,
        }
        .with_chunk(chunk)
    }

    fn with_chunk(self, chunk: usize) -> Self {
        // A large stride can leave few positions on a large image.
        Self {
            chunk,
            together: (chunk / self.positions).min((1 << 18) / self.padded_len()).max(1),
            ..self
        }
    }

    /// The values in one group of one padded image.
    fn padded_len(&self) -> usize {
        self.inputs * self.padded[0] * self.padded[1]
    }

    /// Equal parts of the positions of some images, counted through all of them.
    fn chunks(&self, images: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let all = images * self.positions;
        let size = all.div_ceil(all.div_ceil(self.chunk)).next_multiple_of(16);
        (0..all).step_by(size).map(move |start| start..all.min(start + size))
    }

    /// A chunk's part in each image: the image, its positions, and where they start in the chunk.
    #[inline(always)]
    fn parts(
        &self,
        chunk: &Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>, usize)> + use<> {
        cut(chunk.clone(), self.positions)
    }

    /// The top left pixel of each row's first position in a chunk, counted through padded images of
    /// `planes` planes, with the positions in that row and where they start in the chunk.
    #[inline(always)]
    fn rows(
        &self,
        chunk: &Range<usize>,
        planes: usize,
    ) -> impl Iterator<Item = [usize; 3]> + use<> {
        let Self { output, padded, window: Window { stride, .. }, .. } = *self;
        cut(chunk.clone(), output[1]).map(move |(row, cols, at)| {
            let y = row / output[0] * planes * padded[0] + row % output[0] * stride[0];
            [y * padded[1] + cols.start * stride[1], cols.len(), at]
        })
    }
}

/// Cuts a range at the multiples of `unit`. Each piece has its unit's number, its own range within
/// that unit, and its distance from the start.
#[inline(always)]
fn cut(range: Range<usize>, unit: usize) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
    (range.start / unit..range.end.div_ceil(unit)).map(move |index| {
        let (first, start) = (index * unit, range.start.max(index * unit));
        (index, start - first..unit.min(range.end - first), start - range.start)
    })
}
