//! How a convolution's operands become the matrices of `kernels/images.cuh`, in either layout.

use super::params::{Axis, Matrix, Patches, Planes};
use crate::View;
use crate::ops::{Convolution, ImageLayout};

/// Evenly spaced pixels, or taps, along one axis.
#[derive(Clone, Copy)]
struct Comb {
    first: usize,
    step: usize,
    count: usize,
}

impl Comb {
    fn all(count: usize) -> Self {
        Self { first: 0, step: 1, count }
    }
}

/// Along one axis, the input's pixels that are a whole number of strides apart. They all meet the
/// same taps, so their gradient is a convolution of `g` with those taps and no stride.
#[derive(Clone, Copy)]
pub(super) struct Phase {
    pixels: Comb,
    taps: Comb,
    /// From those two to the positions of `g`.
    axis: Axis,
}

#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub convolution: Convolution,
    pub layout: ImageLayout,
}

impl Geometry {
    pub(super) fn inputs(self, images: View<'_>) -> Planes {
        let [_, height, width] = self.convolution.input;
        self.planes(images, self.convolution.input, [height, width].map(Comb::all))
    }

    pub(super) fn outputs(self, images: View<'_>) -> Planes {
        let shape @ [_, down, across] = self.convolution.output();
        self.planes(images, shape, [down, across].map(Comb::all))
    }

    /// Their columns are in the order of the weights'.
    pub(super) fn input_patches(self, images: View<'_>) -> Patches {
        let Convolution { input, window, .. } = self.convolution;
        let [_, down, across] = self.convolution.output();
        let planes = on_grid(self.inputs(images), images.height(), [down, across]);
        patches(planes, window.kernel_size, Axis::both(window, input), self.layout)
    }

    /// The first group's rows.
    pub(super) fn weights(self, all: View<'_>) -> Matrix {
        all.rows(0..self.convolution.group()[0]).into()
    }

    pub(super) fn bias(self, all: Option<View<'_>>) -> Matrix {
        all.map(|all| all.block(0..1, 0..self.convolution.group()[0])).into()
    }

    /// Together they cover each pixel of the input once.
    pub(super) fn phases(self) -> impl Iterator<Item = [Phase; 2]> {
        let along = move |axis: usize| {
            let count = self.convolution.window.stride[axis].min(self.convolution.input[axis + 1]);
            (0..count).map(move |first_pixel| self.phase(axis, first_pixel))
        };
        along(0).flat_map(move |down| along(1).map(move |across| [down, across]))
    }

    pub(super) fn inputs_in(self, phases: [Phase; 2], images: View<'_>) -> Planes {
        self.planes(images, self.convolution.input, phases.map(|phase| phase.pixels))
    }

    /// The outputs that each of those pixels has a part in, tap by tap.
    pub(super) fn output_patches(self, phases: [Phase; 2], images: View<'_>) -> Patches {
        let grid = phases.map(|phase| phase.pixels.count);
        let planes = on_grid(self.outputs(images), images.height(), grid);
        let taps = phases.map(|phase| phase.taps.count);
        patches(planes, taps, phases.map(|phase| phase.axis), ImageLayout::ChannelsLast)
    }

    /// The weights that those patches meet, as `KernelTaps`.
    pub(super) fn kernel_taps(self, phases: [Phase; 2], all: View<'_>) -> Planes {
        let [outputs, inputs] = self.convolution.group();
        let [height, width] = self.convolution.window.kernel_size;
        let one_group = Self { convolution: Convolution { groups: 1, ..self.convolution }, ..self };
        let taps = phases.map(|phase| phase.taps);
        let planes = one_group.planes(all.rows(0..outputs), [inputs, height, width], taps);
        Planes { group_pitch: outputs as u64 * planes.pitch, positions: outputs.into(), ..planes }
    }

    fn phase(self, axis: usize, first_pixel: usize) -> Phase {
        let window = self.convolution.window;
        let stride = window.stride[axis] as i32;
        let pixel_count =
            (self.convolution.input[axis + 1] - first_pixel).div_ceil(stride as usize);
        // Where the window starts when this tap lies on the first pixel.
        let start = |tap: usize| {
            (first_pixel + window.padding[axis]) as i32 - (tap * window.dilation[axis]) as i32
        };
        let mut taps = (0..window.kernel_size[axis]).filter(|&tap| start(tap) % stride == 0);
        let tap_count = taps.clone().count();
        let first_tap = taps.next().unwrap_or(0);
        let tap_step = taps.next().map_or(0, |second| second - first_tap);
        Phase {
            pixels: Comb { first: first_pixel, step: stride as usize, count: pixel_count },
            taps: Comb { first: first_tap, step: tap_step, count: tap_count },
            axis: Axis {
                stride: 1,
                dilation: -((tap_step * window.dilation[axis]) as i32) / stride,
                padding: -start(first_tap) / stride,
                size: self.convolution.output()[axis + 1] as u32,
            },
        }
    }

    /// Some pixels of `images`, which has one of `shape` in each row, or one value for each channel.
    fn planes(self, images: View<'_>, shape: [usize; 3], [down, across]: [Comb; 2]) -> Planes {
        let [channels, _, width] = shape;
        let matrix = Matrix::from(images);
        let size = usize::from(matrix.element_bytes);
        let pixels = images.width() / channels;
        let channel_pitch = size * self.layout.place([1, channels], [0, pixels]);
        let x_pitch =
            if pixels == 1 { 0 } else { size * self.layout.place([0, channels], [1, pixels]) };
        let y_pitch = width * x_pitch;
        let cols = channels / self.convolution.groups;
        // Every pitch within an image is a multiple of a group's bytes.
        let all_offsets = matrix.data | matrix.pitch | (cols * size) as u64;
        let widest = if u32::try_from(matrix.pitch).is_ok() { 16 } else { 8 };
        let serves = |&bytes: &u32| {
            channel_pitch == size && bytes <= widest && all_offsets.is_multiple_of(bytes.into())
        };
        let planes = Planes {
            data: matrix.data + (down.first * y_pitch + across.first * x_pitch) as u64,
            pitch: matrix.pitch,
            group_pitch: (cols * channel_pitch) as u64,
            cols: cols as u32,
            dtype: matrix.dtype,
            // One that passes 32 bits is multiplied only by zero.
            channel_pitch: channel_pitch as u32,
            y_pitch: (down.step * y_pitch) as u32,
            x_pitch: (across.step * x_pitch) as u32,
            piece_bytes: [16, 8, 4].into_iter().find(serves).unwrap_or(0),
            ..Planes::default()
        };
        on_grid(planes, images.height(), [down.count, across.count])
    }
}

/// With a row for each position of a grid, which may be empty.
fn on_grid(planes: Planes, batch: usize, [down, across]: [usize; 2]) -> Planes {
    Planes {
        rows: (batch * down * across) as u32,
        positions: (down * across).max(1).into(),
        width: across.max(1).into(),
        ..planes
    }
}

/// What so many taps cover from each position, with the columns in this order.
fn patches(planes: Planes, taps: [usize; 2], [y, x]: [Axis; 2], order: ImageLayout) -> Patches {
    let tap_count = taps[0] * taps[1];
    let tap_by_tap = order == ImageLayout::ChannelsLast || tap_count == 1;
    let run = if tap_by_tap { planes.cols as usize } else { tap_count };
    // A cursor adds a tap's offset to a patch's corner, as a signed 32-bit number.
    let reach = |count: usize, axis: Axis| count as u64 * u64::from(axis.dilation.unsigned_abs());
    let span = reach(taps[0], y) * u64::from(planes.y_pitch)
        + reach(taps[1], x) * u64::from(planes.x_pitch)
        + u64::from(planes.cols) * u64::from(planes.channel_pitch);
    let widest = if i32::try_from(span).is_ok() { 16 } else { 8 };
    let piece_bytes = if tap_by_tap { planes.piece_bytes.min(widest) } else { 0 };
    Patches {
        planes: Planes { cols: planes.cols * tap_count as u32, piece_bytes, ..planes },
        run: run.into(),
        tap_width: taps[1].max(1).into(),
        y,
        x,
        tap_by_tap: tap_by_tap.into(),
        padding: 0,
    }
}
