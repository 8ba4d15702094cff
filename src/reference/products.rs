//! The three products of a layer, for each estimator.

use super::{Matrix, fill, formulas};
use crate::ops::{
    BackwardInput, Convolution, Forward, ImageLayout, Mode, PerExample, Sample, Sampled,
};
use crate::{Noise, Precision, View};

/// A linear map or a convolution, from operands rounded to a precision.
#[derive(Clone, Copy)]
pub(super) struct Map {
    pub convolution: Option<Convolution>,
    pub precision: Precision,
    pub layout: ImageLayout,
}

/// Every way in which a weight `[n, k]` joins an input to an output, as `[output, n, k, input]`.
fn links(convolution: Convolution, layout: ImageLayout) -> Vec<[usize; 4]> {
    let Convolution { input: [in_channels, height, width], window, .. } = convolution;
    let [channels, down, across] = convolution.output();
    let [outputs, inputs] = convolution.group();
    let mut links = Vec::new();
    for output in 0..channels * down * across {
        let [n, position] = layout.coordinates(output, channels, down * across);
        for k in 0..convolution.weights()[1] {
            let [channel, tap] = layout.coordinates(k, inputs, window.taps());
            let channel = n / outputs * inputs + channel;
            let y = window.pixel(0, [position / across, tap / window.kernel_size[1]], height);
            let x = window.pixel(1, [position % across, tap % window.kernel_size[1]], width);
            let place =
                |(y, x)| layout.place([channel, in_channels], [y * width + x, height * width]);
            links.extend(y.zip(x).map(|pixel| [output, n, k, place(pixel)]));
        }
    }
    links
}

impl Map {
    pub(super) fn new(convolution: Option<Convolution>, mode: Mode) -> Self {
        Self { convolution, precision: mode.precision, layout: mode.layout }
    }

    /// Adds `term(example, link)`, a place and a value, over the batch and all links.
    fn gather(
        self,
        convolution: Convolution,
        batch: usize,
        shape: [usize; 2],
        term: impl Fn(usize, [usize; 4]) -> ([usize; 2], f64),
    ) -> Matrix {
        let mut sums = vec![0.0; shape[0] * shape[1]];
        let links = links(convolution, self.layout);
        for ([i, j], value) in (0..batch)
            .flat_map(|b| links.iter().map(move |&link| (b, link)))
            .map(|(b, link)| term(b, link))
        {
            sums[i * shape[1] + j] += value;
        }
        Matrix::from_fn(shape, |i, j| sums[i * shape[1] + j])
    }

    fn round(self, matrices: [&Matrix; 2]) -> [Matrix; 2] {
        matrices.map(|matrix| matrix.map(|value| formulas::round(self.precision, value)))
    }

    /// `x · wᵀ`
    pub(super) fn apply(self, x: &Matrix, w: &Matrix) -> Matrix {
        let ([x, w], batch) = (self.round([x, w]), x.shape()[0]);
        let Some(of) = self.convolution else { return x.times_transposed(&w) };
        self.gather(of, batch, [batch, of.output().iter().product()], |b, [output, n, k, input]| {
            ([b, output], x[[b, input]] * w[[n, k]])
        })
    }

    /// `g · w`
    fn back(self, g: &Matrix, w: View<'_>) -> Matrix {
        let ([g, w], batch) = (self.round([g, &Matrix::read(w)]), g.shape()[0]);
        let Some(of) = self.convolution else { return g.times_transposed(&w.transposed()) };
        self.gather(of, batch, [batch, of.input.iter().product()], |b, [output, n, k, input]| {
            ([b, input], g[[b, output]] * w[[n, k]])
        })
    }

    /// `gᵀ · x`
    fn over_batch(self, g: &Matrix, x: &Matrix) -> Matrix {
        let [g, x] = self.round([g, x]);
        let Some(of) = self.convolution else {
            return g.transposed().times_transposed(&x.transposed());
        };
        self.gather(of, g.shape()[0], of.weights(), |b, [output, n, k, input]| {
            ([n, k], g[[b, output]] * x[[b, input]])
        })
    }

    fn of_noise(self) -> Self {
        Self { precision: self.precision.of_noise(), ..self }
    }

    /// Per-example noise has no tensor cores to round its operands.
    fn exact_if(self, per_example: bool) -> Self {
        Self { precision: if per_example { Precision::F32 } else { self.precision }, ..self }
    }

    fn positions(self) -> usize {
        self.convolution.map_or(1, |of| of.positions())
    }

    /// The channel and the position of a column of the output.
    pub(super) fn output_at(self, col: usize) -> [usize; 2] {
        let Some(convolution) = self.convolution else { return [col, 0] };
        self.layout.coordinates(col, convolution.out_channels, convolution.positions())
    }

    /// Outputs with each channel's positions together.
    fn channels_first(self, outputs: &Matrix) -> Matrix {
        let positions = self.positions();
        let channels = outputs.shape()[1] / positions;
        Matrix::from_fn(outputs.shape(), |b, j| {
            outputs[[b, self.layout.place([j / positions, channels], [j % positions, positions])]]
        })
    }

    fn normal(self, noise: Noise, b: usize, col: usize) -> f64 {
        let [channel, position] = self.output_at(col);
        let group = self.convolution.map_or(usize::MAX, |of| of.group()[0]);
        let row = (noise.row_offset as usize + b) * self.positions() + position;
        formulas::group_normal(noise, row, channel / group, channel % group)
    }

    /// `a ⊙ b`, where `b` may have just one column for each channel of the images in `a`.
    fn times(self, a: &Matrix, b: View<'_>) -> Matrix {
        let channels = b.width();
        let b = Matrix::read(b);
        Matrix::from_fn(a.shape(), |i, j| {
            let [channel, _] = self.layout.coordinates(j, channels, a.shape()[1] / channels);
            a[[i, j]] * b[[i, channel]]
        })
    }
}

/// One example's noise in one weight, and its derivative with respect to the variance.
fn weight_noise(each: PerExample<'_>) -> impl Fn(usize, usize, usize) -> (f64, f64) {
    let s = Matrix::read(each.s);
    move |b, n, k| formulas::sample(0.0, s[[n, k]], formulas::example_normal(each.noise, b, n, k))
}

pub(super) fn forward(op: Forward<'_>, mode: Mode) {
    let per_example = matches!(op.sample, Some(Sample::PerExample(_)));
    let map = Map::new(op.convolution, mode).exact_if(per_example);
    let x = Matrix::read(op.x);
    let bias = op.bias.map(Matrix::read);
    let shape = op.y.shape();
    let mean = map.apply(&x, &Matrix::read(op.w));
    let noise = match op.sample {
        None => mean.map(|_| 0.0),
        Some(Sample::Lrt { s, noise, r }) => {
            let variance = map.of_noise().apply(&x.map(|x| x * x), &Matrix::read(s));
            let draw = |b, n| formulas::sample(0.0, variance[[b, n]], map.normal(noise, b, n));
            if let Some(r) = r {
                fill(r, |b, n| draw(b, n).1);
            }
            Matrix::from_fn(shape, |b, n| draw(b, n).0)
        }
        Some(Sample::Flipout(flips)) => map.times(
            &map.of_noise().apply(&map.times(&x, flips.input_signs), &Matrix::read(flips.delta)),
            flips.output_signs,
        ),
        Some(Sample::PerExample(each)) => {
            let draw = weight_noise(each);
            Matrix::from_fn(shape, |b, n| {
                (0..x.shape()[1]).map(|k| x[[b, k]] * draw(b, n, k).0).sum()
            })
        }
    };
    fill(op.y, |b, n| {
        let bias = bias.as_ref().map_or(0.0, |bias| bias[[0, map.output_at(n)[0]]]);
        formulas::activate(op.activation, mean[[b, n]] + bias + noise[[b, n]])
    });
}

pub(super) fn backward_input(op: BackwardInput<'_>, mode: Mode) {
    let per_example = matches!(op.sampled, Sampled::PerExample(_));
    let map = Map::new(op.convolution, mode).exact_if(per_example);
    let [g, x] = [op.g, op.x].map(Matrix::read);
    let by_mean = map.back(&g, op.w);
    let by_noise = match op.sampled {
        Sampled::Mean | Sampled::Shared { .. } => x.map(|_| 0.0),
        Sampled::Lrt { r } => {
            map.of_noise().back(&map.times(&g, r), op.s).zip(&x, |sum, x| 2.0 * x * sum)
        }
        Sampled::Flipout { flips, .. } => map.times(
            &map.of_noise().back(&map.times(&g, flips.output_signs), flips.delta),
            flips.input_signs,
        ),
        Sampled::PerExample(noise) => {
            let draw = weight_noise(PerExample { s: op.s, noise });
            Matrix::from_fn(x.shape(), |b, k| {
                (0..g.shape()[1]).map(|n| g[[b, n]] * draw(b, n, k).0).sum()
            })
        }
    };
    fill(op.dx, |b, k| {
        formulas::activate_backward(
            op.input_activation,
            x[[b, k]],
            by_mean[[b, k]] + by_noise[[b, k]],
        )
    });
}

/// `dw`, `ds` and `db`, from `g`, `x` and `s`.
pub(super) fn weight_gradients(
    [g, x, s]: [View<'_>; 3],
    sampled: Sampled<'_>,
    map: Map,
) -> [Matrix; 3] {
    let map = map.exact_if(matches!(sampled, Sampled::PerExample(_)));
    let [g, x] = [g, x].map(Matrix::read);
    let dw = map.over_batch(&g, &x);
    let batch = 0..g.shape()[0];
    let ds = match sampled {
        Sampled::Mean => dw.map(|_| 0.0),
        Sampled::Lrt { r } => map.of_noise().over_batch(&map.times(&g, r), &x.map(|x| x * x)),
        Sampled::Shared { weight_r } => map.times(&dw, weight_r),
        Sampled::Flipout { flips, weight_r } => map.times(
            &map.of_noise()
                .over_batch(&map.times(&g, flips.output_signs), &map.times(&x, flips.input_signs)),
            weight_r,
        ),
        Sampled::PerExample(noise) => {
            let draw = weight_noise(PerExample { s, noise });
            Matrix::from_fn(dw.shape(), |n, k| {
                batch.clone().map(|b| g[[b, n]] * x[[b, k]] * draw(b, n, k).1).sum()
            })
        }
    };
    let db = map.channels_first(&g).summed([1, dw.shape()[0]]);
    [dw, ds, db]
}
