//! The order of an image's values, and the op that changes it.

use super::check::Checker;
use crate::error::require;
use crate::{Precision, Result, View, ViewMut};

/// Where the channels lie, in each row of a convolution's images and of its weights. These are
/// PyTorch's contiguous format and its `channels_last`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum ImageLayout {
    /// Channels, height, width. Model files have this order.
    #[default]
    ChannelsFirst,
    /// Height, width, channels, so that a patch is a few long runs.
    ChannelsLast,
}

impl ImageLayout {
    /// Where a pixel of a channel lies, in an image or a kernel of so many of each.
    pub fn place(self, [channel, channels]: [usize; 2], [pixel, pixels]: [usize; 2]) -> usize {
        match self {
            Self::ChannelsFirst => channel * pixels + pixel,
            Self::ChannelsLast => pixel * channels + channel,
        }
    }

    /// The channel and the pixel at a place.
    pub fn coordinates(self, place: usize, channels: usize, pixels: usize) -> [usize; 2] {
        match self {
            Self::ChannelsFirst => [place / pixels, place % pixels],
            Self::ChannelsLast => [place % channels, place / channels],
        }
    }
}

/// What a [`Device`](super::Device) is set to, which its back end gets with each op.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mode {
    /// Of the matrix products.
    pub precision: Precision,
    /// Of convolutions.
    pub layout: ImageLayout,
}

/// Takes each row as a matrix, and transposes it. That turns images, or a convolution's weights, from
/// one [`ImageLayout`] to the other. Each side is f32, or of the precision's or its noise's type.
#[derive(Debug)]
pub struct TransposeRows<'a> {
    /// The rows and columns of each row of `from`: channels and pixels, to put the channels last.
    pub shape: [usize; 2],
    /// The values.
    pub from: View<'a>,
    /// Receives them.
    pub to: ViewMut<'a>,
}

impl TransposeRows<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let from = check.any_output("from", self.from.layout())?;
        check.any_output("to", self.to.layout())?.is_like(from)?;
        let [rows, cols] = self.shape;
        require!(
            rows.checked_mul(cols) == Some(self.from.width()),
            "{}: a row of {} values is no {rows}x{cols} matrix",
            check.op,
            self.from.width()
        );
        Ok(())
    }
}
