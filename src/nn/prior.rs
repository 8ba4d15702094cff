//! A layer's KL divergence from its prior, on borrowed memory.

use super::{Parameters, Spec};
use crate::ops::{Divergence, Kl, KlBackward, Posterior, Variance};
use crate::{Device, Result, View, ViewMut};

/// The means of a Gaussian prior, such as a pretrained layer's parameters. `None` is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Centres<'a> {
    /// One for each weight.
    pub theta: Option<View<'a>>,
    /// One for each value of the bias.
    pub bias: Option<View<'a>>,
}

/// The terms of a layer's KL divergence.
struct Divergences<'a> {
    /// Of the weights, or of their learned mask.
    weights: Option<Divergence<'a>>,
    bias: Option<Divergence<'a>>,
}

impl Spec {
    /// The shape of the `totals` of [`kl`](Self::kl): a row for each spread.
    pub fn kl_totals(&self) -> [usize; 2] {
        let shapes = self.shapes();
        [shapes.spread.iter().chain(&shapes.bias_spread).count(), 2]
    }

    fn divergences<'a>(
        &self,
        parameters: Parameters<View<'a>>,
        centres: Centres<'a>,
        factor: f32,
    ) -> Result<Divergences<'a>> {
        self.check()?;
        self.check_shapes("parameters", parameters.map(|view| view.shape()))?;
        let meaning = self.method.meaning();
        let Some((family, spread)) = meaning.spread.zip(parameters.spread) else {
            return Ok(Divergences { weights: None, bias: None });
        };
        let divergence = |theta, spread, centre, factor| Divergence {
            posterior: Posterior { theta, spread, variance: family.variance },
            prior: family.prior,
            centre,
            factor,
        };

        // The KL has a term for each noisy value, however many of them share an α.
        let noisy_values =
            if meaning.masks_inputs() { self.in_channels() } else { self.weight_count() };
        let values_each = noisy_values / (spread.height() * spread.width());
        // A tied spread's KL reads no mean, so any matrix of its shape will do.
        let theta = if family.variance == Variance::Tied { spread } else { parameters.theta };
        let bias = parameters.bias.zip(parameters.bias_spread);
        Ok(Divergences {
            weights: Some(divergence(theta, spread, centres.theta, factor * values_each as f32)),
            bias: bias.map(|(bias, spread)| divergence(bias, spread, centres.bias, factor)),
        })
    }

    /// The KL divergence is the sum of the first column of `totals`, which is f64. For Sparse VD the
    /// second holds the number of kept weights. `workspace` is that of [`Kl`].
    pub fn kl(
        &self,
        device: &Device,
        parameters: Parameters<View<'_>>,
        workspace: ViewMut<'_>,
        totals: ViewMut<'_>,
    ) -> Result<()> {
        self.kl_around(device, parameters, Centres::default(), workspace, totals)
    }

    /// As [`kl`](Self::kl), with mean field's prior around these centres.
    pub fn kl_around(
        &self,
        device: &Device,
        parameters: Parameters<View<'_>>,
        centres: Centres<'_>,
        mut workspace: ViewMut<'_>,
        mut totals: ViewMut<'_>,
    ) -> Result<()> {
        let Divergences { weights, bias } = self.divergences(parameters, centres, 1.0)?;
        for (row, divergence) in weights.into_iter().chain(bias).enumerate() {
            device.kl(Kl {
                divergence,
                mask: self.mask(false),
                workspace: workspace.reborrow(),
                totals: totals.reborrow().rows(row..row + 1),
            })?;
        }
        Ok(())
    }

    /// Which parameters the KL divergence depends on.
    pub fn kl_depends_on(&self) -> Parameters<bool> {
        let shapes = self.shapes();
        let family = self.method.meaning().spread;
        Parameters {
            theta: family.is_some_and(|family| family.variance != Variance::Tied),
            bias: shapes.bias.map(|_| shapes.bias_spread.is_some()),
            ..shapes.map(|_| true)
        }
    }

    /// Writes or adds `factor` times the KL's gradients. Those that it does not
    /// [depend on](Self::kl_depends_on) are left alone, and may be empty.
    pub fn kl_backward(
        &self,
        device: &Device,
        parameters: Parameters<View<'_>>,
        factor: f32,
        gradients: Parameters<ViewMut<'_>>,
        accumulate: bool,
    ) -> Result<()> {
        let centres = Centres::default();
        self.kl_backward_around(device, parameters, centres, factor, gradients, accumulate)
    }

    /// As [`kl_backward`](Self::kl_backward), with mean field's prior around these centres.
    pub fn kl_backward_around(
        &self,
        device: &Device,
        parameters: Parameters<View<'_>>,
        centres: Centres<'_>,
        factor: f32,
        gradients: Parameters<ViewMut<'_>>,
        accumulate: bool,
    ) -> Result<()> {
        let divergences = self.divergences(parameters, centres, factor)?;
        if let Some((divergence, d_spread)) = divergences.weights.zip(gradients.spread) {
            let d_theta = self.kl_depends_on().theta.then_some(gradients.theta);
            device.kl_backward(KlBackward { divergence, d_theta, d_spread, accumulate })?;
        }
        if let Some((divergence, d_spread)) = divergences.bias.zip(gradients.bias_spread) {
            let d_theta = gradients.bias;
            device.kl_backward(KlBackward { divergence, d_theta, d_spread, accumulate })?;
        }
        Ok(())
    }
}
