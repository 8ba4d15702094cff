//! A layer's KL divergence and its optimiser step, on borrowed memory.

use super::{Method, Parameters, Spec};
use crate::ops::{
    Divergence, Kl, KlBackward, Operands, Parameter, Posterior, PosteriorStep, Update,
    UpdatePosterior, Variance,
};
use crate::{Device, Result, Step, Threshold, View, ViewMut};

/// One optimiser step on all of a layer's parameters.
#[derive(Debug)]
pub struct LayerStep<'a> {
    /// What to change.
    pub parameters: Parameters<Parameter<'a>>,
    /// Their gradients, without the KL's share. The step may add that in place.
    pub gradients: Parameters<ViewMut<'a>>,
    /// The KL's factor in the loss: β divided by the size of the data set.
    pub kl_weight: f32,
    /// The weight decay of a layer whose weights have no prior.
    pub weight_decay: f32,
    /// How.
    pub step: Step,
}

impl Spec {
    /// The shape of the `totals` of [`kl`](Self::kl): a row for each spread.
    pub fn kl_totals(&self) -> [usize; 2] {
        [self.shapes().spread.iter().chain(&self.shapes().bias_spread).count(), 2]
    }

    /// Those of the weights or their mask, and of the bias.
    fn divergences<'a>(
        &self,
        parameters: Parameters<View<'a>>,
        factor: f32,
    ) -> Result<[Option<Divergence<'a>>; 2]> {
        self.check()?;
        self.check_shapes("parameters", parameters.map(|view| view.shape()))?;
        let Some((variance, prior)) = self.method.family() else { return Ok([None; 2]) };
        let of = |theta, spread, factor| Divergence {
            posterior: Posterior { theta, spread, variance },
            prior,
            factor,
        };
        let weights = parameters.spread.map(|spread| {
            // The KL has a term for each noisy value, however many of them share an α.
            let noisy = if self.method.drops_units() {
                self.input()[0]
            } else {
                self.weights().iter().product()
            };
            let sharing = noisy / spread.shape().iter().product::<usize>();
            of(
                if variance == Variance::Tied { spread } else { parameters.theta },
                spread,
                factor * sharing as f32,
            )
        });
        Ok([
            weights,
            parameters
                .bias
                .zip(parameters.bias_spread)
                .map(|(bias, spread)| of(bias, spread, factor)),
        ])
    }

    /// The KL divergence is the sum of the first column of `totals`, which is f64. For Sparse VD the
    /// second holds the number of kept weights. `workspace` is that of [`Kl`].
    pub fn kl(
        &self,
        device: &Device,
        parameters: Parameters<View<'_>>,
        mut workspace: ViewMut<'_>,
        mut totals: ViewMut<'_>,
    ) -> Result<()> {
        self.divergences(parameters, 1.0)?.into_iter().flatten().enumerate().try_for_each(
            |(row, divergence)| {
                let (workspace, totals) =
                    (workspace.reborrow(), totals.reborrow().rows(row..row + 1));
                device.kl(Kl { divergence, mask: self.mask(false), workspace, totals })
            },
        )
    }

    /// Which parameters the KL divergence depends on.
    pub fn kl_depends_on(&self) -> Parameters<bool> {
        let (shapes, variance) =
            (self.shapes(), self.method.family().map(|(variance, _)| variance));
        let theta = variance.is_some_and(|variance| variance != Variance::Tied);
        Parameters {
            theta,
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
        let pairs = [
            (self.kl_depends_on().theta.then_some(gradients.theta), gradients.spread),
            (gradients.bias, gradients.bias_spread),
        ];
        self.divergences(parameters, factor)?.into_iter().zip(pairs).try_for_each(|pair| match pair
        {
            (Some(divergence), (d_theta, Some(d_spread))) => {
                device.kl_backward(KlBackward { divergence, d_theta, d_spread, accumulate })
            }
            _ => Ok(()),
        })
    }

    /// Steps along the gradients and the KL's. For Sparse VD that is one pass over the weights.
    pub fn step(&self, device: &Device, op: LayerStep<'_>) -> Result<()> {
        self.step_preparing(device, op, None, [None, None])
    }

    /// Also makes whichever of the next operands there is room for.
    pub(super) fn step_preparing(
        &self,
        device: &Device,
        op: LayerStep<'_>,
        mask: Option<Threshold>,
        operands: [Option<ViewMut<'_>>; 2],
    ) -> Result<()> {
        let LayerStep { mut parameters, mut gradients, kl_weight, weight_decay, step } = op;
        self.check_shapes("gradients", gradients.as_ref().map(ViewMut::shape))?;
        self.check_shapes(
            "parameters",
            parameters.as_ref().map(|parameter| parameter.value.shape()),
        )?;
        if let (Method::SparseVd, Some(d_log_sigma2)) = (self.method, &gradients.spread)
            && let Some(log_sigma2) = parameters.spread.take()
        {
            let [w, s] = operands;
            let operands = w.zip(s).map(|(w, s)| Operands { w, s });
            let update = PosteriorStep {
                theta: parameters.theta,
                log_sigma2,
                kl_weight,
                mask,
                step,
                operands,
            };
            device.update_posterior(UpdatePosterior {
                d_theta: gradients.theta.view(),
                d_log_sigma2: d_log_sigma2.view(),
                update,
            })?;
            return parameters
                .bias
                .zip(gradients.bias)
                .map_or(Ok(()), |(bias, db)| device.update(Update::plain(bias, db.view(), step)));
        }
        let values = parameters.as_ref().map(|parameter| parameter.value.view());
        self.kl_backward(
            device,
            values,
            kl_weight,
            gradients.as_mut().map(ViewMut::reborrow),
            true,
        )?;
        for (((parameter, gradient), name), has_prior) in
            parameters.as_mut().zip(gradients).zip(self.names()).zip(self.kl_depends_on())
        {
            device.update(Update {
                weight_decay: if has_prior { 0.0 } else { weight_decay },
                ceiling: if name == "log_alpha" { 0.0 } else { f32::INFINITY },
                ..Update::plain(parameter.reborrow(), gradient.view(), step)
            })?;
        }
        self.prepare(
            device,
            parameters.as_ref().map(|parameter| parameter.value.view()),
            mask,
            operands,
        )
    }
}
