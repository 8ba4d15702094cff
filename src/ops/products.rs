//! Arguments of the three fused products, for a batch of B rows, K inputs and N outputs.
//!
//! `x`, `w` and `g` have the type [`Precision::dtype`](crate::Precision::dtype), and the noise's
//! operands that of [`Precision::of_noise`](crate::Precision::of_noise). `y`, `dx` and `r` may be
//! written in their type or in f32; everything else is f32.
//!
//! With a [`Convolution`], the rows of `x`, `y`, `r` and their gradients are whole images, N and K
//! are those of its [`weights`](Convolution::weights), and Flipout has a sign for each channel. The
//! noise's row is `(row_offset + example)·positions + position`. Its column is the channel within
//! its group, and the group's number takes the place of the example.

use super::check::{Checker, Extent, Operand};
use super::geometry::Convolution;
use super::optimise::{Parameter, PosteriorStep};
use super::{Backend, Mode, Operands, Prepare};
use crate::error::require;
use crate::{Activation, MAX_DIMENSION, Noise, Result, View, ViewMut};

/// `y = activation(x·wᵀ + bias + noise)`.
#[derive(Debug)]
pub struct Forward<'a> {
    /// Puts convolutions in place of the products.
    pub convolution: Option<Convolution>,
    /// The input, B×K.
    pub x: View<'a>,
    /// The weights' masked means, or a [sample](super::SampleWeights) that all rows share; N×K.
    pub w: View<'a>,
    /// The bias, 1×N.
    pub bias: Option<View<'a>>,
    /// The noise, if any.
    pub sample: Option<Sample<'a>>,
    /// Applied last.
    pub activation: Activation,
    /// The output, B×N.
    pub y: ViewMut<'a>,
}

/// The noise that [`Forward`] adds.
#[derive(Debug)]
pub enum Sample<'a> {
    /// The local reparameterisation trick: `sqrt(x²·sᵀ + 1e-30) ⊙ ξ`.
    Lrt {
        /// The weights' variances, N×K.
        s: View<'a>,
        /// Names ξ.
        noise: Noise,
        /// Receives `∂y/∂variance = ξ / (2·sqrt(variance + 1e-30))` before the activation, or 0
        /// where the variance is 0, for the backward ops; B×N.
        r: Option<ViewMut<'a>>,
    },
    /// `((x ⊙ input_signs)·deltaᵀ) ⊙ output_signs`.
    Flipout(Flipout<'a>),
    /// `x[b]·(sqrt(s) ⊙ ε[b])ᵀ` for each row b.
    PerExample(PerExample<'a>),
}

/// One perturbation of the weights, and the signs that give each row its own version of it.
#[derive(Clone, Copy, Debug)]
pub struct Flipout<'a> {
    /// A [sample](super::SampleWeights) of the weights' noise, N×K.
    pub delta: View<'a>,
    /// Random signs, B×K.
    pub input_signs: View<'a>,
    /// Random signs, B×N.
    pub output_signs: View<'a>,
}

/// A sample of the weights for each row, which exists only in registers. Every op that needs it
/// makes it again. A convolution cannot take it.
#[derive(Clone, Copy, Debug)]
pub struct PerExample<'a> {
    /// The weights' variances, N×K.
    pub s: View<'a>,
    /// Names ε. Row b of the batch is example `row_offset + b`.
    pub noise: Noise,
}

/// How the forward pass was sampled, for the backward ops.
#[derive(Clone, Copy, Debug)]
pub enum Sampled<'a> {
    /// Not at all. `s` is not read, and its gradient is zero.
    Mean,
    /// By the local reparameterisation trick.
    Lrt {
        /// What [`Forward`] saved, B×N.
        r: View<'a>,
    },
    /// With one sample of the weights as `w`.
    Shared {
        /// What [`SampleWeights`](super::SampleWeights) saved, N×K.
        weight_r: View<'a>,
    },
    /// By Flipout.
    Flipout {
        /// What [`Forward`] was given.
        flips: Flipout<'a>,
        /// What [`SampleWeights`](super::SampleWeights) saved with `delta`, N×K.
        weight_r: View<'a>,
    },
    /// With a sample of the weights for each row, named by this noise.
    PerExample(Noise),
}

/// A layer's input, weights and output, or their gradients, whose shapes agree.
#[derive(Clone, Copy)]
struct Layer {
    input: Operand,
    weights: Operand,
    output: Operand,
    convolution: Option<Convolution>,
}

impl Layer {
    fn new(
        check: &Checker,
        convolution: Option<Convolution>,
        [input, weights, output]: [Operand; 3],
    ) -> Result<Self> {
        let mut widths = [weights.cols(), weights.rows()];
        if let Some(convolution) = convolution {
            convolution.check()?;
            let [rows, cols] = convolution.weights().map(Extent::fixed);
            weights.is(rows, cols)?;
            let images = [convolution.input, convolution.output()];
            widths = images.map(|image| Extent::fixed(image.iter().product()));
            let batch = input.rows().size();
            let pixels = images.map(|[_, height, width]| height * width);
            if batch * pixels[0].max(pixels[1]) > MAX_DIMENSION {
                return check
                    .fail(format!("{batch} such images pass {MAX_DIMENSION} pixels a channel"));
            }
        }
        input.has_cols(widths[0])?;
        output.is(input.rows(), widths[1])?;
        Ok(Self { input, weights, output, convolution })
    }

    fn variances(self, check: &Checker, name: &'static str, view: View<'_>) -> Result<()> {
        check.noise_input(name, view.layout())?.is_like(self.weights).map(drop)
    }

    fn flips(self, check: &Checker, flips: Flipout<'_>) -> Result<()> {
        self.variances(check, "delta", flips.delta)?;
        let inputs = self.convolution.map_or(self.input.cols(), |of| Extent::fixed(of.input[0]));
        let batch = self.input.rows();
        check.noise_input("input_signs", flips.input_signs.layout())?.is(batch, inputs)?;
        check
            .noise_input("output_signs", flips.output_signs.layout())?
            .is(batch, self.weights.rows())
            .map(drop)
    }

    fn per_example(self, check: &Checker, each: PerExample<'_>) -> Result<()> {
        require!(
            self.convolution.is_none(),
            "{}: a convolution takes no per-example noise",
            check.op
        );
        self.variances(check, "s", each.s)?;
        check.noise(each.noise, self.input.rows(), 1)
    }

    fn sampled(self, check: &Checker, sampled: Sampled<'_>, s: View<'_>) -> Result<()> {
        match sampled {
            Sampled::Mean => return Ok(()),
            Sampled::Lrt { r } => {
                check.noise_input("r", r.layout())?.is_like(self.output).map(drop)?
            }
            Sampled::Shared { weight_r } => self.variances(check, "weight_r", weight_r)?,
            Sampled::Flipout { flips, weight_r } => {
                self.flips(check, flips)?;
                self.variances(check, "weight_r", weight_r)?;
            }
            Sampled::PerExample(noise) => self.per_example(check, PerExample { s, noise })?,
        }
        self.variances(check, "s", s)
    }
}

impl Forward<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        check.fusable(self.activation)?;
        let w = check.input("w", self.w.layout())?;
        let x = check.input("x", self.x.layout())?;
        let layer =
            Layer::new(check, self.convolution, [x, w, check.output("y", self.y.layout())?])?;
        if let Some(bias) = &self.bias {
            check.f32("bias", bias.layout())?.is_vector(w.rows())?;
        }
        match &self.sample {
            Some(Sample::Lrt { s, noise, r }) => {
                layer.variances(check, "s", *s)?;
                if let Some(r) = r {
                    check.noise_output("r", r.layout())?.is_like(layer.output)?;
                }
                check.noise(*noise, x.rows(), self.convolution.map_or(1, |of| of.positions()))
            }
            Some(Sample::Flipout(flips)) => layer.flips(check, *flips),
            Some(Sample::PerExample(each)) => layer.per_example(check, *each),
            None => Ok(()),
        }
    }
}

/// [`Prepare`] and then [`Forward`] with no noise, for a caller that does not keep the operands. A back
/// end may prune the weights as it multiplies them, and never store them.
#[derive(Debug)]
pub struct ForwardMean<'a> {
    /// The weights and their threshold. What its operands hold afterwards is unspecified.
    pub weights: Prepare<'a>,
    /// As in [`Forward`].
    pub convolution: Option<Convolution>,
    /// As in [`Forward`].
    pub x: View<'a>,
    /// As in [`Forward`].
    pub bias: Option<View<'a>>,
    /// As in [`Forward`].
    pub activation: Activation,
    /// As in [`Forward`].
    pub y: ViewMut<'a>,
}

impl ForwardMean<'_> {
    /// Runs it as the two ops that it stands for, as any back end may.
    pub fn in_two_passes(self, backend: &impl Backend, mode: Mode) -> Result<()> {
        let Self { weights, convolution, x, bias, activation, y } = self;
        let Operands { mut w, s } = weights.operands;
        let operands = Operands { w: w.reborrow(), s };
        backend.prepare(
            Prepare { posterior: weights.posterior, mask: weights.mask, operands },
            mode,
        )?;
        let w = w.view();
        backend.forward(Forward { convolution, x, w, bias, sample: None, activation, y }, mode)
    }

    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        check.fusable(self.activation)?;
        self.weights.check(check)?;
        let w = check.input("w", self.weights.operands.w.layout())?;
        let x = check.input("x", self.x.layout())?;
        Layer::new(check, self.convolution, [x, w, check.output("y", self.y.layout())?])?;
        if let Some(bias) = &self.bias {
            check.f32("bias", bias.layout())?.is_vector(w.rows())?;
        }
        Ok(())
    }
}

/// `dx = (g·w + the noise's share) ⊙ activation′`. For LRT that share is `2x ⊙ ((g ⊙ r)·s)`.
#[derive(Debug)]
pub struct BackwardInput<'a> {
    /// Puts convolutions in place of the products.
    pub convolution: Option<Convolution>,
    /// The loss's gradient at this layer's output, before its activation; B×N.
    pub g: View<'a>,
    /// What [`Forward`] was given, N×K.
    pub w: View<'a>,
    /// The weights' variances, N×K.
    pub s: View<'a>,
    /// The layer's input, B×K.
    pub x: View<'a>,
    /// The forward pass's noise.
    pub sampled: Sampled<'a>,
    /// The activation that produced `x`. Its derivative makes `dx` the previous layer's `g`.
    pub input_activation: Activation,
    /// The result, B×K.
    pub dx: ViewMut<'a>,
}

impl BackwardInput<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        check.fusable(self.input_activation)?;
        let w = check.input("w", self.w.layout())?;
        let x = check.input("x", self.x.layout())?;
        let layer =
            Layer::new(check, self.convolution, [x, w, check.input("g", self.g.layout())?])?;
        check.output("dx", self.dx.layout())?.is_like(x)?;
        layer.sampled(check, self.sampled, self.s)
    }
}

/// `dw = gᵀ·x`, `db` = the column sums of `g`, and `ds`, which for LRT is `(g ⊙ r)ᵀ·x²`.
#[derive(Debug)]
pub struct BackwardWeight<'a> {
    /// Puts convolutions in place of the products.
    pub convolution: Option<Convolution>,
    /// The loss's gradient at this layer's output, before its activation; B×N.
    pub g: View<'a>,
    /// The layer's input, B×K.
    pub x: View<'a>,
    /// The weights' variances, N×K.
    pub s: View<'a>,
    /// The forward pass's noise.
    pub sampled: Sampled<'a>,
    /// The gradient of the weights' masked means, N×K.
    pub dw: ViewMut<'a>,
    /// The gradient of their variances, N×K. Only [`Sampled::Mean`] can do without.
    pub ds: Option<ViewMut<'a>>,
    /// The gradient of the bias, 1×N.
    pub db: Option<ViewMut<'a>>,
    /// Whether to add to the gradients instead of replacing them.
    pub accumulate: bool,
}

impl BackwardWeight<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let dw = check.f32("dw", self.dw.layout())?;
        let x = check.input("x", self.x.layout())?;
        let layer =
            Layer::new(check, self.convolution, [x, dw, check.input("g", self.g.layout())?])?;
        if let Some(ds) = &self.ds {
            check.f32("ds", ds.layout())?.is_like(dw)?;
        } else {
            require!(matches!(self.sampled, Sampled::Mean), "{}: a sample needs `ds`", check.op);
        }
        if let Some(db) = &self.db {
            check.f32("db", db.layout())?.is_vector(dw.rows())?;
        }
        layer.sampled(check, self.sampled, self.s)
    }
}

/// A linear layer's [`BackwardWeight`] with Sparse VD's chain rule and optimiser in its epilogue,
/// so that no gradient reaches memory. It replaces the operands, so the layer's [`BackwardInput`]
/// must come first.
#[derive(Debug)]
pub struct BackwardUpdate<'a> {
    /// The loss's gradient at this layer's output, before its activation; B×N.
    pub g: View<'a>,
    /// The layer's input, B×K.
    pub x: View<'a>,
    /// The forward pass's noise.
    pub sampled: Sampled<'a>,
    /// The weights, N×K. It needs `operands`, whose `s` holds the variances of the forward pass.
    pub update: PosteriorStep<'a>,
    /// The bias, 1×N, which takes the same step.
    pub bias: Option<Parameter<'a>>,
}

impl BackwardUpdate<'_> {
    /// The variances of the forward pass.
    pub(crate) fn s(&self) -> Result<View<'_>> {
        let s = self.update.operands.as_ref().map(|operands| operands.s.view());
        s.ok_or_else(|| crate::Error::Invalid("backward_update: `operands` is needed".into()))
    }

    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let theta = self.update.check(check)?;
        let x = check.input("x", self.x.layout())?;
        let layer = Layer::new(check, None, [x, theta, check.input("g", self.g.layout())?])?;
        if let Some(bias) = &self.bias {
            bias.check(check, "bias", self.update.step)?.is_vector(theta.rows())?;
        }
        layer.sampled(check, self.sampled, self.s()?)
    }
}
