//! An optimiser's step as the kernels take it, from the host or from device memory.

use std::num::NonZero;

use super::{Cuda, params};
use crate::ops::{self, Rule, Threshold};

/// The addresses of three f32 values that kernels read as they run, so that each replay of a
/// captured graph takes the current step. See
/// [`Device::on_stream_live`](crate::Device::on_stream_live).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LiveStep {
    /// Is added to the index of each [`Step`](crate::Step).
    pub index: NonZero<u64>,
    /// Multiplies its learning rate.
    pub learning_rate: NonZero<u64>,
    /// Multiplies the weight of the KL's gradient, in an update and in
    /// [`KlBackward`](crate::ops::KlBackward).
    pub kl_weight: NonZero<u64>,
}

impl Cuda {
    pub(super) fn step(&self, step: ops::Step) -> params::Step {
        let ops::Coefficients { decay1, gain1, decay2, gain2, rate, epsilon } = step.coefficients();
        let mut coefficients = params::Coefficients { decay1, gain1, decay2, gain2, rate, epsilon };
        // To the kernels, SGD is Adam with nothing to correct, and a denominator of 1.
        let (beta1, beta2, plain_epsilon) = match step.rule {
            Rule::Adam { beta1, beta2, epsilon } => (beta1, beta2, epsilon as f32),
            Rule::Sgd { .. } => (0.0, 0.0, 1.0),
        };
        if self.live.is_some() || !step.rule.is_adam() {
            coefficients.rate = step.learning_rate as f32;
            coefficients.epsilon = plain_epsilon;
        }
        let live = self.live.map(|live| params::LiveStep {
            steps: live.index.get(),
            rate: live.learning_rate.get(),
            kl_weight: live.kl_weight.get(),
            count: step.index as f32 + 1.0,
            log_beta1: beta1.ln() as f32,
            log_beta2: beta2.ln() as f32,
            padding: 0,
        });
        params::Step { coefficients, live: live.unwrap_or_default() }
    }

    pub(super) fn posterior_step(&self, update: ops::PosteriorStep<'_>) -> params::PosteriorStep {
        let (w, s) = update.operands.map(|operands| (operands.w, operands.s)).unzip();
        params::PosteriorStep {
            theta: update.theta.into(),
            log_sigma2: update.log_sigma2.into(),
            w: w.into(),
            s: s.into(),
            step: self.step(update.step),
            cutoff: Threshold::cutoff(update.mask),
            kl_weight: update.kl_weight,
        }
    }
}
