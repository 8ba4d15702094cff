//! Where convolutions and pooling look.
//!
//! A batch of images is a matrix with one image a row, by default laid out [channels, height, width]
//! as in PyTorch. Flattening one therefore changes nothing. [`ImageLayout`](super::ImageLayout) has the
//! other order.

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{MAX_DIMENSION, Result};

/// The largest side, stride, padding or dilation. It keeps every coordinate within 32 bits.
pub const MAX_WINDOW: usize = 1 << 14;

/// A window that slides over an image. Each pair is down, then across.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// The taps.
    pub kernel_size: [usize; 2],
    /// The pixels from one position to the next.
    pub stride: [usize; 2],
    /// The pixels added on both sides: -∞ for max pooling, and else zeros.
    pub padding: [usize; 2],
    /// The pixels from one tap to the next.
    pub dilation: [usize; 2],
}

impl Window {
    /// A square window that moves by `stride`, with no padding or dilation.
    pub const fn square(side: usize, stride: usize) -> Self {
        Self { kernel_size: [side; 2], stride: [stride; 2], padding: [0; 2], dilation: [1; 2] }
    }

    /// The number of taps.
    pub fn taps(&self) -> usize {
        self.kernel_size[0] * self.kernel_size[1]
    }

    /// The height and width that it spans, and so the smallest image that needs no padding.
    pub fn extent(&self) -> [usize; 2] {
        [0, 1].map(|axis| {
            self.kernel_size[axis]
                .saturating_sub(1)
                .saturating_mul(self.dilation[axis])
                .saturating_add(1)
        })
    }

    /// The pixels from its first tap to its last.
    pub(crate) fn reach(&self, axis: usize) -> usize {
        (self.kernel_size[axis] - 1) * self.dilation[axis] + 1
    }

    /// Its positions, down and across, on an image that has passed `check`.
    pub(crate) fn output(&self, [_, height, width]: [usize; 3]) -> [usize; 2] {
        [(0, height), (1, width)].map(|(axis, size)| {
            (size + 2 * self.padding[axis] - self.reach(axis)) / self.stride[axis] + 1
        })
    }

    /// The pixel under a tap along one axis, unless that is padding.
    #[inline(always)]
    pub(crate) fn pixel(
        &self,
        axis: usize,
        [position, tap]: [usize; 2],
        size: usize,
    ) -> Option<usize> {
        (position * self.stride[axis] + tap * self.dilation[axis])
            .checked_sub(self.padding[axis])
            .filter(|&pixel| pixel < size)
    }

    fn check(&self, input @ [channels, height, width]: [usize; 3], outputs: usize) -> Result<()> {
        let Self { kernel_size, stride, padding, dilation } = *self;
        require!(
            [kernel_size, stride, dilation]
                .as_flattened()
                .iter()
                .all(|n| (1..=MAX_WINDOW).contains(n))
                && padding.iter().all(|&n| n <= MAX_WINDOW),
            "kernel size {kernel_size:?}, stride {stride:?} and dilation {dilation:?} must be 1 to {MAX_WINDOW}, and padding {padding:?} at most that"
        );
        let padded = [height.saturating_add(2 * padding[0]), width.saturating_add(2 * padding[1])];
        let fits = |channels: usize, [a, b]: [usize; 2]| {
            (1..=MAX_DIMENSION).contains(&channels.saturating_mul(a).saturating_mul(b))
        };
        require!(
            fits(channels, padded) && height.min(width) > 0,
            "an image needs 1 to {MAX_DIMENSION} values with its padding, but is {channels}x{height}x{width}"
        );
        require!(
            self.reach(0) <= padded[0] && self.reach(1) <= padded[1],
            "a {}x{} kernel with dilation {dilation:?} spans {}x{} pixels, which leaves no output on a {height}x{width} image with padding {padding:?}",
            kernel_size[0],
            kernel_size[1],
            self.reach(0),
            self.reach(1)
        );
        require!(
            fits(outputs, self.output(input)) && fits(outputs, kernel_size),
            "{outputs} output channels at {:?} positions must make 1 to {MAX_DIMENSION} values",
            self.output(input)
        );
        Ok(())
    }
}

/// A two-dimensional convolution, as `torch.nn.Conv2d` defines it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Convolution {
    /// An input's channels, height and width.
    pub input: [usize; 3],
    /// The output's channels.
    pub out_channels: usize,
    /// The kernel.
    #[serde(flatten)]
    pub window: Window,
    /// The channels of both sides fall into this many groups, each of which sees only its own.
    pub groups: usize,
}

impl Convolution {
    /// The one that is a linear layer: on images of one pixel.
    pub const fn linear(inputs: usize, outputs: usize) -> Self {
        Self {
            input: [inputs, 1, 1],
            out_channels: outputs,
            window: Window::square(1, 1),
            groups: 1,
        }
    }

    /// Whether it is a [`linear`](Self::linear) layer.
    pub(crate) fn is_linear(&self) -> bool {
        *self == Self::linear(self.input[0], self.out_channels)
    }

    /// Fails, naming the numbers, unless the geometry has an output. The other methods need that.
    pub fn check(&self) -> Result<()> {
        let Self { input: [inputs, ..], out_channels, groups, .. } = *self;
        require!(
            groups > 0 && inputs.is_multiple_of(groups) && out_channels.is_multiple_of(groups),
            "{groups} groups must divide both the {inputs} input channels and the {out_channels} output channels"
        );
        self.window.check(self.input, out_channels)
    }

    /// An output's channels, height and width.
    pub fn output(&self) -> [usize; 3] {
        let [height, width] = self.window.output(self.input);
        [self.out_channels, height, width]
    }

    /// The pixels in one channel of an output.
    pub fn positions(&self) -> usize {
        self.window.output(self.input).iter().product()
    }

    /// The weights as a matrix, whose rows are laid out [channels of the group, height, width].
    pub fn weights(&self) -> [usize; 2] {
        [self.out_channels, self.input[0] / self.groups * self.window.taps()]
    }

    /// The output and input channels of one group.
    pub(crate) fn group(&self) -> [usize; 2] {
        [self.out_channels / self.groups, self.input[0] / self.groups]
    }
}

/// The windows of pooling, as `torch.nn.MaxPool2d` and `AvgPool2d` have them without `ceil_mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pooling {
    /// An input's channels, height and width.
    pub input: [usize; 3],
    /// The pixels that become one.
    pub window: Window,
}

impl Pooling {
    /// Fails, naming the numbers, unless the geometry has an output. `output` needs that.
    pub fn check(&self) -> Result<()> {
        let Window { kernel_size, padding, .. } = self.window;
        self.window.check(self.input, self.input[0])?;
        require!(
            (0..2).all(|axis| 2 * padding[axis] <= kernel_size[axis]),
            "pooling's padding {padding:?} must be at most half its kernel size {kernel_size:?}"
        );
        Ok(())
    }

    /// What average pooling needs beyond [`check`](Self::check).
    pub(crate) fn check_for_averaging(&self) -> Result<()> {
        require!(self.window.dilation == [1; 2], "average pooling takes no dilation");
        Ok(())
    }

    /// An output's channels, height and width.
    pub fn output(&self) -> [usize; 3] {
        let [height, width] = self.window.output(self.input);
        [self.input[0], height, width]
    }

    /// The places in a channel that one position covers, in the order that settles ties.
    #[inline(always)]
    pub(crate) fn covered(&self, [y, x]: [usize; 2]) -> impl Iterator<Item = usize> {
        let along = move |axis: usize, position| {
            (0..self.window.kernel_size[axis]).filter_map(move |tap| {
                self.window.pixel(axis, [position, tap], self.input[axis + 1])
            })
        };
        along(0, y).flat_map(move |y| along(1, x).map(move |x| y * self.input[2] + x))
    }
}
