//! A layer's optimiser step, on borrowed memory.

use super::stages::operands::Prepared;
use super::{Parameters, Spec};
use crate::ops::{Parameter, PosteriorStep, Update, UpdatePosterior};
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
    /// The weight decay of the tensors that the KL does not depend on. Sparse VD has none at all.
    pub weight_decay: f32,
    /// How.
    pub step: Step,
}

/// The next pass's operands, which a step makes while it has the new weights at hand.
pub(super) struct NextOperands<'a> {
    pub room: Prepared<ViewMut<'a>>,
    pub pruning: Option<Threshold>,
}

fn values<'a>(parameters: &'a Parameters<Parameter<'_>>) -> Parameters<View<'a>> {
    parameters.as_ref().map(|parameter| parameter.value.view())
}

impl Spec {
    /// Steps along the gradients and the KL's. For Sparse VD that is one pass over the weights.
    pub fn step(&self, device: &Device, op: LayerStep<'_>) -> Result<()> {
        self.step_and_prepare(device, op, NextOperands { room: Prepared::NONE, pruning: None })
    }

    pub(super) fn step_and_prepare(
        &self,
        device: &Device,
        op: LayerStep<'_>,
        next: NextOperands<'_>,
    ) -> Result<()> {
        self.check_shapes("gradients", op.gradients.as_ref().map(ViewMut::shape))?;
        self.check_shapes("parameters", values(&op.parameters).map(|view| view.shape()))?;
        if self.method.meaning().steps_in_one_pass() {
            step_in_one_pass(device, op, next)
        } else {
            self.step_tensor_by_tensor(device, op, next)
        }
    }

    fn step_tensor_by_tensor(
        &self,
        device: &Device,
        op: LayerStep<'_>,
        next: NextOperands<'_>,
    ) -> Result<()> {
        let LayerStep { mut parameters, mut gradients, kl_weight, weight_decay, step } = op;
        self.kl_backward(device, values(&parameters), kl_weight, gradients.reborrow(), true)?;
        let ceilings = Parameters {
            spread: self.method.meaning().spread.map(|spread| spread.ceiling),
            ..self.shapes().map(|_| f32::INFINITY)
        };
        let tensors = parameters.as_mut().zip(gradients).zip(self.kl_depends_on()).zip(ceilings);
        for (((parameter, gradient), has_prior), ceiling) in tensors {
            device.update(Update {
                weight_decay: if has_prior { 0.0 } else { weight_decay },
                ceiling,
                ..Update::plain(parameter.reborrow(), gradient.view(), step)
            })?;
        }
        next.room.fill(device, self, values(&parameters), next.pruning)
    }
}

fn step_in_one_pass(device: &Device, op: LayerStep<'_>, next: NextOperands<'_>) -> Result<()> {
    let LayerStep { parameters, gradients, kl_weight, step, .. } = op;
    let (log_sigma2, d_log_sigma2) =
        parameters.spread.zip(gradients.spread).expect("the shapes have been checked");
    device.update_posterior(UpdatePosterior {
        d_theta: gradients.theta.view(),
        d_log_sigma2: d_log_sigma2.view(),
        update: PosteriorStep {
            theta: parameters.theta,
            log_sigma2,
            kl_weight,
            mask: next.pruning,
            step,
            operands: next.room.both(),
        },
    })?;
    match parameters.bias.zip(gradients.bias) {
        Some((bias, d_bias)) => device.update(Update::plain(bias, d_bias.view(), step)),
        None => Ok(()),
    }
}
