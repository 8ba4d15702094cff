//! Convolutions with nothing unfolded. A *band* of a few rows, or of a few small images, is copied
//! into a *frame*, with its padding and its channels last. One kernel then reads windows from there,
//! through two lists of offsets, against packed panels:
//!
//! | Product | Rows | Depth | Panels' columns |
//! |---|---|---|---|
//! | Forward | Positions | Channels and taps | The weights' output channels |
//! | The input's gradient | The same, for the [`reversed`] convolution of `g` | | |
//! | The weights' gradient | Channels and taps | Positions | The channels of `g` |
//!
//! A depthwise convolution counts as one group, whose columns each read a channel of their own.

mod backward_input;
mod backward_weight;
mod forward;
mod frame;
mod kernel;
mod panels;
mod register_tile;

use std::ops::Range;

use crate::ViewMut;
use crate::cpu::lanes::LANES;
use crate::cpu::tiling::pieces;
use crate::ops::{Convolution, ImageLayout, Window};
use crate::tensor::Tile;

/// The output channels that are summed together: whole panels, and whole spans of the noise.
const BLOCK: usize = 64;
/// About this many positions make a band. Each band reads all of the weights.
const BAND_POSITIONS: usize = 288;
/// A frame of several images has at most this many values.
const FRAME_VALUES: usize = 1 << 18;
/// A group with fewer outputs would leave most of a register idle.
const LEAST_OUTPUTS: usize = 5;

/// A convolution's sizes, as these kernels see it.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Plan {
    convolution: Convolution,
    layout: ImageLayout,
    pub is_depthwise: bool,
    groups: usize,
    /// The channels of one group.
    inputs: usize,
    outputs: usize,
    /// The terms of one output.
    depth: usize,
    /// An output's height and width.
    down: usize,
    across: usize,
    /// The most rows of the output, and the most images, in a band.
    band_rows: usize,
    band_images: usize,
}

/// The same rows of some outputs. With several images, it has all of their rows.
#[derive(Clone)]
struct Band {
    images: Range<usize>,
    rows: Range<usize>,
}

/// Some output channels of one group, at most [`BLOCK`].
#[derive(Clone)]
struct Block {
    group: usize,
    /// Counted within the group.
    columns: Range<usize>,
    /// Counted through the whole image.
    channels: Range<usize>,
}

/// The convolution of `g`, with the taps in reverse, that gives the input's gradient. There is none
/// under a stride, or if a window can lie wholly on padding.
pub(super) fn reversed(convolution: Convolution) -> Option<Convolution> {
    let window = convolution.window;
    let padding = |axis: usize| (window.reach(axis) - 1).checked_sub(window.padding[axis]);
    let reversed = Convolution {
        input: convolution.output(),
        out_channels: convolution.input[0],
        window: Window { padding: [padding(0)?, padding(1)?], ..window },
        groups: convolution.groups,
    };
    (window.stride == [1, 1] && reversed.check().is_ok()).then_some(reversed)
}

impl Plan {
    /// `None` if its groups are too narrow.
    pub(super) fn new(convolution: Convolution, layout: ImageLayout) -> Option<Self> {
        let is_depthwise = convolution.group() == [1, 1];
        let groups = if is_depthwise { 1 } else { convolution.groups };
        let [channels, down, across] = convolution.output();
        let bands = (down * across).div_ceil(BAND_POSITIONS);
        let mut plan = Self {
            convolution,
            layout,
            is_depthwise,
            groups,
            inputs: convolution.input[0] / groups,
            outputs: channels / groups,
            depth: convolution.weights()[1],
            down,
            across,
            band_rows: down.div_ceil(bands),
            band_images: 1,
        };
        let by_memory = FRAME_VALUES / plan.frame_image_len(down);
        plan.band_images = (BAND_POSITIONS / plan.positions()).min(by_memory).max(1);
        (plan.outputs >= LEAST_OUTPUTS).then_some(plan)
    }

    fn positions(&self) -> usize {
        self.down * self.across
    }

    fn out_channels(&self) -> usize {
        self.groups * self.outputs
    }

    /// What the product costs on a batch, in multiply-adds.
    fn work(&self, batch: usize) -> usize {
        (batch * self.positions() * self.out_channels()).saturating_mul(self.depth + LANES)
    }

    /// A band's positions in each of its images.
    fn positions_of(&self, band: &Band) -> Range<usize> {
        band.rows.start * self.across..band.rows.end * self.across
    }

    /// The rows of a band's sums.
    fn height_of(&self, band: &Band) -> usize {
        band.images.len() * self.positions_of(band).len()
    }

    fn bands(
        &self,
        images: Range<usize>,
        rows: Range<usize>,
    ) -> impl Iterator<Item = Band> + use<> {
        let band_rows = self.band_rows;
        pieces(images, self.band_images).flat_map(move |images| {
            pieces(rows.clone(), band_rows).map(move |rows| Band { images: images.clone(), rows })
        })
    }

    /// The blocks of one group that lie among these channels.
    fn blocks(&self, group: usize, channels: &Range<usize>) -> impl Iterator<Item = Block> + use<> {
        let first = group * self.outputs;
        let own = channels.start.max(first)..channels.end.min(first + self.outputs);
        pieces(own, BLOCK).map(move |channels| Block {
            group,
            columns: channels.start - first..channels.end - first,
            channels,
        })
    }

    /// The tiles of an output that keep some threads busy. Each is whole rows, or whole channels.
    fn tile_size(&self, batch: usize, threads: usize) -> [usize; 2] {
        let images = self.band_images.min(batch.div_ceil(threads)).max(1);
        let cuts = threads.div_ceil(batch.div_ceil(images).max(1));
        let width = match self.layout {
            ImageLayout::ChannelsLast => {
                self.band_rows.min(self.down.div_ceil(cuts)) * self.across * self.out_channels()
            }
            ImageLayout::ChannelsFirst => {
                let unit = if self.groups > 1 { self.outputs } else { BLOCK };
                self.out_channels().div_ceil(cuts).next_multiple_of(unit) * self.positions()
            }
        };
        [images, width]
    }

    /// Visits each band and group of a tile, with the tile's channels.
    #[inline(always)]
    fn pieces_of(&self, tile: &Tile<'_>) -> impl Iterator<Item = Piece> + use<> {
        let in_units = |unit: usize| tile.cols.start / unit..tile.cols.end / unit;
        let mut rows = 0..self.down;
        let mut channels = 0..self.out_channels();
        match self.layout {
            ImageLayout::ChannelsLast => rows = in_units(self.across * self.out_channels()),
            ImageLayout::ChannelsFirst => channels = in_units(self.positions()),
        }
        let groups = channels.start / self.outputs..channels.end.div_ceil(self.outputs);
        self.bands(tile.rows.clone(), rows).flat_map(move |band| {
            let channels = channels.clone();
            groups.clone().map(move |group| Piece {
                band: band.clone(),
                group,
                channels: channels.clone(),
            })
        })
    }

    /// Where a band's block lies in one image of the output: its start, its shape and its pitch.
    fn window_in_output(&self, band: &Band, channels: &Range<usize>) -> OutputWindow {
        let positions = self.positions_of(band);
        let start = self
            .layout
            .place([channels.start, self.out_channels()], [positions.start, self.positions()]);
        match self.layout {
            ImageLayout::ChannelsLast => OutputWindow {
                start,
                shape: [positions.len(), channels.len()],
                pitch: self.out_channels(),
            },
            ImageLayout::ChannelsFirst => OutputWindow {
                start,
                shape: [channels.len(), positions.len()],
                pitch: self.positions(),
            },
        }
    }

    /// A band's block within one image of a tile.
    fn part_of<'a>(
        &self,
        tile: &'a mut Tile<'_>,
        image: usize,
        band: &Band,
        channels: &Range<usize>,
    ) -> ViewMut<'a> {
        let window = self.window_in_output(band, channels);
        let row = tile.out.row::<f32>(image - tile.rows.start);
        ViewMut::with_pitch(&mut row[window.start - tile.cols.start..], window.shape, window.pitch)
    }
}

/// What one frame serves.
struct Piece {
    band: Band,
    group: usize,
    channels: Range<usize>,
}

/// A matrix within an image.
struct OutputWindow {
    start: usize,
    shape: [usize; 2],
    pitch: usize,
}
