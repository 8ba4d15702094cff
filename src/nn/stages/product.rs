//! The product stage: the input times the weights, plus the bias and the weights' noise.
//!
//! Its ops also apply a fusable activation on the way forward, and the previous layer's
//! activation's derivative on the way back.

use super::Target;
use super::operands::{OperandViews, Prepared};
use super::shares::Shares;
use super::turning::{Turning, TurningSaved, TurningScratch};
use super::weight_noise::{Flips, WeightNoise, WeightSample};
use crate::error::require;
use crate::nn::{Estimator, Parameters, Pass, Spec};
use crate::ops::{
    BackwardInput, BackwardWeight, Convolution, Forward, ForwardMean, PerExample, Prepare,
    PrepareBackward, Sample, Sampled,
};
use crate::tensor::Take;
use crate::{Activation, DType, Device, Precision, Purpose, Result, View, ViewMut};

#[derive(Clone, Copy, Debug)]
pub(in crate::nn) struct Product {
    /// `None` if the weights have no noise in this pass.
    estimator: Option<Estimator>,
    operands: Prepared<DType>,
    /// False if the caller keeps the operands between passes.
    pub makes_operands: bool,
    /// Whether one value of the spread serves many weights.
    shares_spread: bool,
    is_convolution: bool,
    turning: Option<Turning>,
    precision: Precision,
    weights: [usize; 2],
    in_channels: usize,
    out_channels: usize,
    outputs: usize,
}

pub(in crate::nn) struct ProductSaved<V> {
    operands: Prepared<V>,
    pub noise: WeightNoise<V>,
    turned: Option<TurningSaved<V>>,
}

pub(in crate::nn) struct ProductScratch<V> {
    /// Room to make the operands again, if the forward pass did not store them.
    operands: Prepared<V>,
    shares: Option<Shares<V>>,
    /// Room to draw each example's weights again.
    example: Option<WeightSample<V>>,
    turned: Option<TurningScratch<V>>,
}

/// Where the gradient of a stage's input goes.
pub(in crate::nn) struct InputGradient<'a> {
    pub dx: ViewMut<'a>,
    /// `dx` is multiplied by this activation's derivative; see [`Backward`](crate::nn::Backward).
    pub input_activation: Activation,
}

impl<'a> InputGradient<'a> {
    pub(in crate::nn) fn plain(dx: ViewMut<'a>) -> Self {
        Self { dx, input_activation: Activation::Identity }
    }

    pub(super) fn reborrow(&mut self) -> InputGradient<'_> {
        InputGradient { dx: self.dx.reborrow(), input_activation: self.input_activation }
    }
}

/// What a product's backward pass reads and writes, beside its buffers.
pub(in crate::nn) struct ProductBackward<'a> {
    /// The product's input.
    pub x: View<'a>,
    /// The gradient of its output, before any activation.
    pub g: View<'a>,
    pub input: Option<InputGradient<'a>>,
    pub gradients: Option<Parameters<ViewMut<'a>>>,
}

/// The same as the two backward ops take it. The weights' gradients are still those of the operands.
pub(super) struct BackwardOps<'a> {
    pub x: View<'a>,
    pub g: View<'a>,
    /// The weights that the examples met on the way forward.
    pub w: View<'a>,
    pub s: View<'a>,
    pub sampled: Sampled<'a>,
    pub input: Option<InputGradient<'a>>,
    pub dw: Option<ViewMut<'a>>,
    pub ds: Option<ViewMut<'a>>,
    pub db: Option<ViewMut<'a>>,
}

impl Product {
    pub(super) fn of(spec: &Spec, target: Target, estimator: Option<Estimator>) -> Self {
        let precision = target.precision;
        let operands = Prepared::needed(spec, precision, estimator.is_some());
        let estimator = estimator.filter(|_| spec.method.meaning().weight_variance().is_some());
        Self {
            estimator,
            operands,
            makes_operands: true,
            shares_spread: estimator.is_some() && spec.shapes().spread != Some(spec.weights()),
            is_convolution: spec.convolution().is_some(),
            turning: spec.convolution().and_then(|of| Turning::of(of, target, estimator)),
            precision,
            weights: spec.weights(),
            in_channels: spec.in_channels(),
            out_channels: spec.out_channels(),
            outputs: spec.product_outputs(),
        }
    }

    /// Whether the output depends on the spread, through the variances or through pruning.
    pub(in crate::nn) fn reads_spread(&self) -> bool {
        self.operands.s.is_some()
    }

    /// Whether the forward pass prunes the weights as it multiplies them.
    fn prunes_in_passing(&self) -> bool {
        self.makes_operands
            && self.estimator.is_none()
            && self.reads_spread()
            && self.turning.is_none()
    }

    fn goes_example_by_example(&self) -> bool {
        self.estimator == Some(Estimator::PerExample) && self.is_convolution
    }

    fn cut_sample<V>(&self, dtype: DType, take: Take<'_, V>) -> WeightSample<V> {
        WeightSample {
            values: take(dtype, self.weights),
            weight_r: take(self.precision.of_noise().dtype(), self.weights),
        }
    }

    pub(super) fn cut_saved<V>(&self, batch: usize, take: Take<'_, V>) -> ProductSaved<V> {
        let dtype = self.precision.dtype();
        let noise_dtype = self.precision.of_noise().dtype();
        let made_here = if self.makes_operands { self.operands } else { Prepared::NONE };
        let operands = made_here.map(|dtype| take(dtype, self.weights));
        let noise = match self.estimator {
            None => WeightNoise::None,
            Some(Estimator::Lrt) => {
                WeightNoise::Lrt { r: take(noise_dtype, [batch, self.outputs]) }
            }
            Some(Estimator::Shared) => WeightNoise::Shared(self.cut_sample(dtype, take)),
            Some(Estimator::Flipout) => WeightNoise::Flipout(Flips {
                delta: self.cut_sample(noise_dtype, take),
                input_signs: take(noise_dtype, [batch, self.in_channels]),
                output_signs: take(noise_dtype, [batch, self.out_channels]),
            }),
            Some(Estimator::PerExample) if self.goes_example_by_example() => {
                WeightNoise::ExampleByExample(self.cut_sample(dtype, take))
            }
            Some(Estimator::PerExample) => WeightNoise::PerExample,
        };
        let turned = self.turning.map(|turning| turning.cut_saved(batch, take));
        ProductSaved { operands, noise, turned }
    }

    pub(super) fn cut_scratch<V>(&self, batch: usize, take: Take<'_, V>) -> ProductScratch<V> {
        let dtype = self.precision.dtype();
        let made_again = if self.prunes_in_passing() { self.operands } else { Prepared::NONE };
        ProductScratch {
            operands: made_again.map(|dtype| take(dtype, self.weights)),
            shares: self.shares_spread.then(|| Shares::cut(self.weights, take)),
            example: self.goes_example_by_example().then(|| self.cut_sample(dtype, take)),
            turned: self
                .turning
                .map(|turning| turning.cut_scratch(batch, self.reads_spread(), take)),
        }
    }

    pub(in crate::nn) fn forward(
        &self,
        pass: &Pass<'_>,
        mut saved: ProductSaved<ViewMut<'_>>,
        x: View<'_>,
        bias: Option<View<'_>>,
        mut y: ViewMut<'_>,
    ) -> Result<()> {
        let convolution = pass.spec.convolution();
        let activation = pass.stages.tail.fused_activation;
        if self.prunes_in_passing()
            && let Some(posterior) = pass.spec.posterior(pass.parameters)
            && let Some(operands) = saved.operands.as_mut().map(ViewMut::reborrow).both()
        {
            let weights = Prepare { posterior, mask: pass.pruning(), operands };
            let op = ForwardMean { weights, convolution, x, bias, activation, y };
            return pass.device.forward_mean(op);
        }

        let operands = pass.make_operands(saved.operands)?;
        let OperandViews { w, s } = operands;
        let mut turning = self.turning.zip(saved.turned);
        let mut multiply =
            |x: View<'_>, w: View<'_>, sample: Option<Sample<'_>>, y: ViewMut<'_>| {
                let op = Forward { convolution, x, w, bias, sample, activation, y };
                match turning.take() {
                    Some((turning, room)) => turning.forward(pass.device, room, op),
                    None => pass.device.forward(op),
                }
            };
        match saved.noise {
            WeightNoise::None => multiply(x, w, None, y),
            WeightNoise::Lrt { r } => {
                let noise = pass.noise(Purpose::Activation);
                multiply(x, w, Some(Sample::Lrt { s, noise, r: Some(r) }), y)
            }
            WeightNoise::Shared(mut sample) => {
                sample.draw(pass, Some(w), s, pass.noise(Purpose::Weight))?;
                multiply(x, sample.values.view(), None, y)
            }
            WeightNoise::Flipout(mut flips) => {
                multiply(x, w, Some(Sample::Flipout(flips.draw(pass, s)?)), y)
            }
            WeightNoise::PerExample => {
                let noise = pass.noise(Purpose::Weight);
                multiply(x, w, Some(Sample::PerExample(PerExample { s, noise })), y)
            }
            WeightNoise::ExampleByExample(mut sample) => {
                require!(y.height() == x.height(), "`y` needs a row for each example");
                for example in 0..x.height() {
                    sample.draw_for_example(pass, operands, example)?;
                    let row = example..example + 1;
                    let output = y.reborrow().rows(row.clone());
                    multiply(x.rows(row), sample.values.view(), None, output)?;
                }
                Ok(())
            }
        }
    }

    /// Writes whichever are wanted of the input's gradient, and of those of `theta`, the bias and a
    /// spread that the product [reads](Self::reads_spread).
    pub(in crate::nn) fn backward(
        &self,
        pass: &Pass<'_>,
        saved: &ProductSaved<View<'_>>,
        mut scratch: ProductScratch<ViewMut<'_>>,
        wanted: ProductBackward<'_>,
    ) -> Result<()> {
        let ProductBackward { x, g, input, gradients } = wanted;
        let batch = x.height();
        require!(
            g.height() == batch && input.as_ref().is_none_or(|input| input.dx.height() == batch),
            "`g` and `dx` need a row for each of the {batch} examples"
        );
        let operands = if self.prunes_in_passing() {
            pass.make_operands(scratch.operands)?
        } else {
            pass.operands(saved.operands)
        };
        let w = match &saved.noise {
            WeightNoise::Shared(sample) => sample.values,
            _ => operands.w,
        };
        let s = operands.s;
        let sampled = saved.noise.sampled(pass);
        let ops = BackwardOps { x, g, w, s, sampled, input, dw: None, ds: None, db: None };
        let run = |ops: BackwardOps<'_>| {
            if let (Some(turning), Some(saved), Some(room)) =
                (self.turning, &saved.turned, scratch.turned)
            {
                return turning.backward(pass.device, saved, room, ops);
            }
            match scratch.example {
                Some(room) => ops.run_example_by_example(pass, operands, room),
                None => ops.run(pass.device, pass.spec.convolution(), false),
            }
        };
        let Some(mut gradients) = gradients else { return run(ops) };

        // The ops give the gradients of `w` and `s`. Those land where the parameters' gradients
        // belong, but a shared spread is too small to hold one for each weight.
        let mut per_weight = match &mut scratch.shares {
            Some(shares) => Some(shares.each.reborrow()),
            None if self.reads_spread() => gradients.spread.as_mut().map(ViewMut::reborrow),
            None => None,
        };
        run(BackwardOps {
            dw: Some(gradients.theta.reborrow()),
            ds: per_weight.as_mut().map(ViewMut::reborrow),
            db: gradients.bias,
            ..ops
        })?;

        // The chain rule through `prepare` turns them, in place, into those of `theta` and the spread.
        // A pruned weight's `theta` did not reach the output, and so gets a gradient of zero.
        if let (Some(posterior), Some(d_spread)) =
            (pass.spec.posterior(pass.parameters), per_weight)
        {
            pass.device.prepare_backward(PrepareBackward {
                posterior,
                mask: pass.pruning(),
                d_theta: gradients.theta,
                d_spread,
            })?;
        }
        match (scratch.shares, gradients.spread) {
            (Some(shares), Some(d_spread)) => shares.sum_into(pass.device, d_spread),
            _ => Ok(()),
        }
    }
}

impl BackwardOps<'_> {
    /// `accumulate` adds to the weights' gradients.
    pub(super) fn run(
        self,
        device: &Device,
        convolution: Option<Convolution>,
        accumulate: bool,
    ) -> Result<()> {
        let Self { x, g, w, s, sampled, input, dw, ds, db } = self;
        if let Some(InputGradient { dx, input_activation }) = input {
            let op = BackwardInput { convolution, g, w, s, x, sampled, input_activation, dx };
            device.backward_input(op)?;
        }
        if let Some(dw) = dw {
            let op = BackwardWeight { convolution, g, x, s, sampled, dw, ds, db, accumulate };
            device.backward_weight(op)?;
        }
        Ok(())
    }

    /// Draws each example's weights again, and runs them on its row.
    fn run_example_by_example(
        mut self,
        pass: &Pass<'_>,
        operands: OperandViews<'_>,
        mut sample: WeightSample<ViewMut<'_>>,
    ) -> Result<()> {
        // An empty batch still needs one turn, to zero the gradients. Its row is then cut to nothing.
        for example in 0..self.x.height().max(1) {
            sample.draw_for_example(pass, operands, example)?;
            let row = example..example + 1;
            let input = self.input.as_mut().map(|input| InputGradient {
                dx: input.dx.reborrow().rows(row.clone()),
                input_activation: input.input_activation,
            });
            let ops = BackwardOps {
                x: self.x.rows(row.clone()),
                g: self.g.rows(row),
                w: sample.values.view(),
                s: self.s,
                sampled: Sampled::Shared { weight_r: sample.weight_r.view() },
                input,
                dw: self.dw.as_mut().map(ViewMut::reborrow),
                ds: self.ds.as_mut().map(ViewMut::reborrow),
                db: self.db.as_mut().map(ViewMut::reborrow),
            };
            ops.run(pass.device, pass.spec.convolution(), example > 0)?;
        }
        Ok(())
    }
}
