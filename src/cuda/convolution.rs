//! Launching a convolution's products: how each operand becomes a matrix of images.

use super::Cuda;
use super::entries::{self, ProductEntries};
use super::params::{
    Axis, ConvolutionForwardParams, ConvolutionInputParams, ConvolutionWeightParams, Matrix,
    Patches, Planes,
};
use super::products::{Product, Second, Sides};
use crate::ops::{BackwardInput, BackwardWeight, Convolution, Forward, Sample, Sampled};
use crate::{Noise, Precision, Result, View};

#[derive(Clone, Copy)]
struct Geometry(Convolution);

impl Geometry {
    /// `images` has one of `shape` in each row, or else one value for each channel.
    fn planes(self, images: View<'_>, [channels, height, width]: [usize; 3]) -> Planes {
        let matrix = Matrix::from(images);
        let pixels = height * width;
        let channel_pitch = images.shape()[1] / channels;
        let cols = channels / self.0.groups;
        Planes {
            data: matrix.data,
            pitch: matrix.pitch,
            group_pitch: (cols * channel_pitch * images.layout().dtype.size()) as u64,
            rows: matrix.rows * pixels as u32,
            cols: cols as u32,
            dtype: matrix.dtype,
            channel_pitch: channel_pitch as u32,
            pixel_pitch: (channel_pitch > 1).into(),
            positions: pixels.into(),
        }
    }

    fn inputs(self, images: View<'_>) -> Planes {
        self.planes(images, self.0.input)
    }

    fn outputs(self, images: View<'_>) -> Planes {
        self.planes(images, self.0.output())
    }

    /// What the window covers of `planes` from each pixel of another image, `grid`.
    fn patches(self, planes: Planes, grid: [usize; 3], [y, x]: [Axis; 2]) -> Patches {
        let window = self.0.window;
        let positions = grid[1] * grid[2];
        let rows = planes.rows / planes.positions.value * positions as u32;
        let cols = planes.cols * window.taps() as u32;
        Patches {
            planes: Planes { rows, cols, positions: positions.into(), ..planes },
            width: grid[2].into(),
            taps: window.taps().into(),
            tap_width: window.kernel_size[1].into(),
            y,
            x,
            padding: 0,
        }
    }

    fn input_patches(self, images: View<'_>) -> Patches {
        self.patches(self.inputs(images), self.0.output(), Axis::both(self.0.window, self.0.input))
    }

    /// The outputs that each input pixel has a part in.
    fn output_patches(self, images: View<'_>) -> Patches {
        let [y, x] = Axis::both(self.0.window, self.0.input);
        let [_, down, across] = self.0.output();
        self.patches(self.outputs(images), self.0.input, [y.reversed(down), x.reversed(across)])
    }

    /// The first group's rows.
    fn weights(self, all: View<'_>) -> Matrix {
        all.rows(0..self.0.group()[0]).into()
    }

    /// The same with a row for each output channel and tap, and a column for each input channel.
    fn weights_by_tap(self, all: View<'_>) -> Planes {
        let own = all.rows(0..self.0.group()[0]);
        let [height, width] = self.0.window.kernel_size;
        let planes = Self(Convolution { groups: 1, ..self.0 })
            .planes(own, [self.0.group()[1], height, width]);
        Planes { group_pitch: own.shape()[0] as u64 * planes.pitch, ..planes }
    }

    fn bias(self, all: Option<View<'_>>) -> Matrix {
        all.map(|all| all.block(0..1, 0..self.0.group()[0])).into()
    }

    fn product<P>(self, entries: ProductEntries<P>, second: Second, size: [u32; 3]) -> Product<P> {
        Product { entries, second, size, sides: Sides::Images(self.0.groups) }
    }
}

impl Cuda {
    pub(super) fn convolve(
        &self,
        convolution: Convolution,
        op: Forward<'_>,
        precision: Precision,
    ) -> Result<()> {
        let of = Geometry(convolution);
        let second = Second::of_forward(op.sample.as_ref());
        let mut p = ConvolutionForwardParams {
            x: of.input_patches(op.x),
            w: of.weights(op.w),
            bias: of.bias(op.bias),
            y: of.outputs(op.y.view()),
            activation: op.activation as u32,
            ..Default::default()
        };
        match op.sample {
            Some(Sample::Lrt { s, noise, r }) => {
                let row_offset = noise.row_offset.wrapping_mul(p.y.positions.value);
                (p.s, p.noise) = (of.weights(s), self.noise(Noise { row_offset, ..noise }));
                p.r = r.map(|r| of.outputs(r.view())).unwrap_or_default();
            }
            Some(Sample::Flipout(flips)) => {
                (p.s, p.input_signs, p.r) = (
                    of.weights(flips.delta),
                    of.input_patches(flips.input_signs),
                    of.outputs(flips.output_signs),
                );
            }
            _ => {}
        }
        let size = [p.y.rows, p.y.cols, p.w.cols];
        self.product(of.product(entries::CONVOLVE, second, size), precision, p)
    }

    pub(super) fn convolve_back(
        &self,
        convolution: Convolution,
        op: BackwardInput<'_>,
        precision: Precision,
    ) -> Result<()> {
        let of = Geometry(convolution);
        let second = Second::of_backward(op.sampled);
        let mut p = ConvolutionInputParams {
            g: of.output_patches(op.g),
            w: of.weights_by_tap(op.w),
            x: of.inputs(op.x),
            dx: of.inputs(op.dx.view()),
            input_activation: op.input_activation as u32,
            ..Default::default()
        };
        match op.sampled {
            Sampled::Lrt { r } => (p.s, p.r) = (of.weights_by_tap(op.s), of.output_patches(r)),
            Sampled::Flipout { flips, .. } => {
                (p.s, p.r, p.input_signs) = (
                    of.weights_by_tap(flips.delta),
                    of.output_patches(flips.output_signs),
                    of.inputs(flips.input_signs),
                );
            }
            _ => {}
        }
        let size = [p.dx.rows, p.dx.cols, p.w.rows];
        self.product(of.product(entries::CONVOLVE_BACK, second, size), precision, p)
    }

    pub(super) fn correlate(
        &self,
        convolution: Convolution,
        op: BackwardWeight<'_>,
        precision: Precision,
    ) -> Result<()> {
        let of = Geometry(convolution);
        let second = Second::of_backward(op.sampled);
        let mut p = ConvolutionWeightParams {
            g: of.outputs(op.g),
            x: of.input_patches(op.x),
            dw: of.weights(op.dw.view()),
            ds: op.ds.map(|ds| of.weights(ds.view())).unwrap_or_default(),
            db: of.bias(op.db.map(|db| db.into_view())),
            accumulate: op.accumulate.into(),
            ..Default::default()
        };
        match op.sampled {
            Sampled::Lrt { r } => p.r = of.outputs(r),
            Sampled::Shared { weight_r } => p.weight_r = of.weights(weight_r),
            Sampled::Flipout { flips, weight_r } => {
                (p.r, p.input_signs, p.weight_r) = (
                    of.outputs(flips.output_signs),
                    of.input_patches(flips.input_signs),
                    of.weights(weight_r),
                );
            }
            _ => {}
        }
        let size = [p.dw.rows, p.dw.cols, p.g.rows];
        self.product(of.product(entries::CORRELATE, second, size), precision, p)
    }
}
