//! The scales that HMC samples beside the weights, by Gibbs steps: each layer's prior, and the noise.

use rand::{Rng, RngExt};
use rand_distr::Gamma;

use crate::nn::{Likelihood, SPREAD_LIMIT, Snapshot};

/// The precision of a layer's weights has a Gamma prior of shape 1, and of this rate over its fan-in.
const RATE: f64 = 0.25;

/// The current scales.
#[derive(Clone)]
pub(super) struct Scales {
    /// Each parameter's prior deviation, in the order of [`Snapshot::flat`].
    pub priors: Vec<f64>,
    /// The factor on the variances of the model's noise.
    pub noise: f64,
}

/// The weights that share a prior.
struct LayerWeights {
    places: std::ops::Range<usize>,
    fan_in: usize,
}

pub(super) struct Hyperpriors {
    /// Empty if the prior is fixed.
    layers: Vec<LayerWeights>,
    likelihood: Likelihood,
}

/// The inverse of a Gamma variable.
fn variance(shape: f64, rate: f64, random: &mut impl Rng) -> f64 {
    Gamma::new(shape, 1.0).map_or(f64::NAN, |gamma| rate / random.sample(gamma))
}

impl Hyperpriors {
    pub(super) fn new(point: &Snapshot, samples_priors: bool) -> Self {
        let mut layers = Vec::new();
        let mut start = 0;
        for (spec, parameters) in point.layers.iter().filter(|_| samples_priors) {
            let places = start..start + parameters.theta.len();
            layers.push(LayerWeights { places, fan_in: spec.depth() });
            start += spec.flat_len();
        }
        Self { layers, likelihood: point.likelihood.clone() }
    }

    fn samples_noise(&self) -> bool {
        matches!(self.likelihood, Likelihood::Gaussian { learned: true, .. })
    }

    pub(super) fn are_fixed(&self) -> bool {
        self.layers.is_empty() && !self.samples_noise()
    }

    /// The model's likelihood, with its noise's variances times a factor.
    pub(super) fn likelihood(&self, noise: f64) -> Likelihood {
        let mut likelihood = self.likelihood.clone();
        if let Likelihood::Gaussian { log_variance, .. } = &mut likelihood {
            let scaled =
                |value: f32| (value + noise.ln() as f32).clamp(-SPREAD_LIMIT, SPREAD_LIMIT);
            log_variance.iter_mut().for_each(|value| *value = scaled(*value));
        }
        likelihood
    }

    /// Draws the scales, given the weights and their mean NLL, in the outputs' units, on `rows` rows.
    pub(super) fn draw(
        &self,
        scales: &mut Scales,
        weights: &[f64],
        nll: f64,
        rows: usize,
        random: &mut impl Rng,
    ) {
        for LayerWeights { places, fan_in } in &self.layers {
            let squares: f64 = weights[places.clone()].iter().map(|weight| weight * weight).sum();
            let shape = 1.0 + places.len() as f64 / 2.0;
            let deviation = variance(shape, RATE / *fan_in as f64 + squares / 2.0, random).sqrt();
            scales.priors[places.clone()].fill(deviation);
        }
        if self.samples_noise() {
            // The prior is Jeffreys's. Without its constant, the NLL is half the scaled squares.
            let variances = self.likelihood(scales.noise).variances();
            let constant: f64 = variances
                .iter()
                .map(|variance| 0.5 * (std::f64::consts::TAU * variance).ln())
                .sum();
            let shape = (rows * variances.len()) as f64 / 2.0;
            scales.noise *= variance(shape, rows as f64 * (nll - constant).max(1e-3), random);
        }
    }
}
