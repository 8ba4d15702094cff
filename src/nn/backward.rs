//! A layer's backward pass: its stages in reverse.
//!
//! A gradient is always that of the loss. `g` is the one that arrives at a stage's output, `dx` the
//! one that leaves its input, and `d_name` that of a parameter.
//!
//! ```text
//! g → pool → activation → product → mask → times the previous layer's fused derivative → dx
//!                            │        └→ a learned mask's spread
//!                            └→ theta, its spread, the bias → a noisy bias's spread
//! ```
//!
//! A fused activation is not among these stages: its derivative is already in `g`, as [`Backward`]
//! explains. That is right even before max pooling's backward pass, which only moves each value of
//! `g` to the place that the output came from.

use super::stages::Saved;
use super::stages::product::{InputGradient, ProductBackward};
use super::{Parameters, Pass};
use crate::ops::{Sampled, Sum};
use crate::tensor::Cutter;
use crate::{Activation, Result, View, ViewMut};

/// The memory of a backward pass.
///
/// A [fused activation](super::Spec::fused_activation) is differentiated not by its own layer but by
/// the next one, whose kernel holds that activation's output anyway: it is its input. So `g` comes
/// in with this layer's derivative applied, and `dx` goes out with the previous layer's. For a
/// layer that has no activation, between others that have none, both are plain gradients.
#[derive(Debug)]
pub struct Backward<'a> {
    /// What the forward pass left.
    pub saved: View<'a>,
    /// The second [workspace](super::Spec::workspace_sizes).
    pub scratch: ViewMut<'a>,
    /// The gradient of the output times the derivative of the layer's fused activation, in the
    /// precision's type.
    pub g: View<'a>,
    /// The previous layer's fused activation. Its derivative makes `dx` that layer's `g`.
    pub input_activation: Activation,
    /// Receives the input's gradient.
    pub dx: Option<ViewMut<'a>>,
    /// Receive the parameters' gradients, without the KL's share: f32.
    pub gradients: Option<Parameters<ViewMut<'a>>>,
}

/// What a backward pass has brought to a layer's product.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "models"), expect(dead_code, reason = "only models read it"))]
pub(crate) struct AtProduct<'a> {
    /// The gradient of the product's output, before the activation.
    pub g: View<'a>,
    /// The noise that the product had. A convolution's `r` may have its channels last.
    pub sampled: Sampled<'a>,
}

impl Pass<'_> {
    /// The gradients of the forward pass that had the same arguments and left `saved`.
    pub fn backward(&self, memory: Backward<'_>) -> Result<()> {
        self.run_backward(memory).map(drop)
    }

    /// Also returns what reached the product, for callers that go on from there themselves.
    pub(super) fn run_backward<'a>(&self, memory: Backward<'a>) -> Result<AtProduct<'a>> {
        let Backward { saved, scratch, g, input_activation, dx, mut gradients } = memory;
        if let Some(gradients) = &gradients {
            self.spec.check_shapes("gradients", gradients.as_ref().map(ViewMut::shape))?;
        }
        let stages = &self.stages;
        let batch = self.x.height();
        let saved = self.read_saved(saved)?;
        let mut cutter = Cutter::writing(scratch, "scratch", stages.scratch_size().shape(batch))?;
        let scratch = stages.cut_scratch(batch, &mut |dtype, shape| cutter.take(dtype, shape));

        let g = stages.tail.backward(self.device, &saved.tail, scratch.tail, g)?;

        // A learned mask needs the gradient at its output even if the caller wants no `dx`.
        let learns_mask = gradients.is_some() && stages.mask.is_some_and(|mask| mask.is_learned());
        let needs_mask_backward = dx.is_some() || learns_mask;
        let mut mask = stages.mask.zip(scratch.mask).filter(|_| needs_mask_backward);
        // The product's `dx` goes to the mask if there is one, and is else the layer's.
        let mut layer_dx = dx.map(|dx| InputGradient { dx, input_activation });
        let product_dx = match &mut mask {
            Some((_, scratch)) => Some(InputGradient::plain(scratch.g.reborrow())),
            None => layer_dx.take(),
        };
        let wanted = ProductBackward {
            x: saved.masked_input.unwrap_or(self.x),
            g,
            input: product_dx,
            gradients: gradients.as_mut().map(Parameters::reborrow),
        };
        stages.product.backward(self, &saved.product, scratch.product, wanted)?;

        if let Some((mask, scratch)) = mask {
            let d_spread = gradients.as_mut().and_then(|gradients| gradients.reborrow().spread);
            mask.backward(self, scratch, layer_dx, d_spread)?;
        }

        let at_product = AtProduct { g, sampled: saved.product.noise.sampled(self) };
        let Some(mut gradients) = gradients else { return Ok(at_product) };
        self.zero_unread_spreads(gradients.reborrow())?;
        if let Some((bias, saved)) = stages.bias.zip(saved.bias)
            && let Some((d_bias, d_spread)) = gradients.bias.zip(gradients.bias_spread)
        {
            bias.backward(self, saved, d_bias, d_spread)?;
        }
        Ok(at_product)
    }

    fn read_saved<'a>(&self, saved: View<'a>) -> Result<Saved<View<'a>>> {
        let batch = self.x.height();
        let mut cutter = Cutter::reading(saved, "saved", self.stages.saved_size().shape(batch))?;
        Ok(self.stages.cut_saved(batch, &mut |dtype, shape| cutter.take(dtype, shape)))
    }

    /// In a pass of the mean, a spread may have no stage to write its gradient.
    fn zero_unread_spreads(&self, gradients: Parameters<ViewMut<'_>>) -> Result<()> {
        let is_spread_read = self.stages.mask.is_some() || self.stages.product.reads_spread();
        let spread = gradients.spread.filter(|_| !is_spread_read);
        let bias_spread = gradients.bias_spread.filter(|_| self.stages.bias.is_none());
        for gradient in spread.into_iter().chain(bias_spread) {
            self.device.sum(Sum::zero(gradient))?;
        }
        Ok(())
    }
}
