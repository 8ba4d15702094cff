//! Hamiltonian Monte Carlo over all weights of a small network.

mod chain;
mod config;
mod hyperpriors;
mod network;

use std::ops::Range;
use std::path::Path;

use serde::Serialize;

use chain::Chain;
pub use config::HmcConfig;
use network::{BATCH, Movable};

use super::mixture::Mixture;
use crate::error::require;
use crate::io::{ModelFile, PosteriorKind};
use crate::nn::Snapshot;
use crate::train::Feed;
use crate::{Dataset, Device, Result};

/// The most values in all draws together: 1 GiB of them.
const MAX_VALUES: usize = 1 << 28;
/// R-hat watches the outputs of this many examples.
const WATCHED: usize = 32;

/// Whether the draws can be trusted.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HmcReport {
    /// The mean probability of acceptance, after the warm-up.
    pub acceptance: f64,
    /// Each chain's tuned step size.
    pub step_sizes: Vec<f64>,
    /// The largest split R-hat over the outputs of 32 training examples. Above about 1.1 the chains
    /// disagree. The weights' own R-hat would only measure the network's symmetries.
    pub r_hat: f64,
}

/// Samples of all weights from their posterior.
#[derive(Clone, Debug)]
pub struct Draws {
    pub(super) point: Snapshot,
    values: Vec<f32>,
}

/// Gelman and Rubin's statistic, over the halves of each chain.
fn split_r_hat(series: &[f64], draws: usize) -> f64 {
    let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
    let variance = |values: &[f64]| {
        let centre = mean(values);
        values.iter().map(|value| (value - centre).powi(2)).sum::<f64>() / (values.len() - 1) as f64
    };
    let half = draws / 2;
    let halves = || series.chunks(draws).flat_map(|chain| chain.chunks_exact(half));
    let between_halves = variance(&Vec::from_iter(halves().map(mean)));
    let within_halves = mean(&Vec::from_iter(halves().map(variance)));
    (1.0 - 1.0 / half as f64 + between_halves / within_halves).sqrt()
}

impl Draws {
    /// Runs the chains from a model's [point estimate](Snapshot::point_estimate). A learned
    /// noise is sampled too, and the draws get its mean. Each step takes the gradient over all of the data.
    pub fn sample_hmc(
        device: &Device,
        model: &Snapshot,
        data: &Dataset,
        config: HmcConfig,
    ) -> Result<(Self, HmcReport)> {
        let HmcConfig { chains, warm_up, draws, leapfrog_steps, .. } = config;
        let mut point = model.point_estimate()?;
        let start = point.flat();
        let prior_scale = config.prior_scale.unwrap_or(1.0);
        require!(
            prior_scale.is_normal() && prior_scale > 0.0,
            "the prior's scale must be positive, not {prior_scale}"
        );
        require!(
            chains > 0 && leapfrog_steps > 0 && warm_up > 0 && draws >= 4,
            "HMC needs a chain, a step, a warm-up and at least 4 draws"
        );
        let total_draws = chains.saturating_mul(draws);
        require!(
            total_draws.saturating_mul(start.len().max(WATCHED * point.outputs())) <= MAX_VALUES,
            "{chains} chains of {draws} draws of {} parameters pass the limit of {MAX_VALUES} values; HMC is for small models",
            start.len()
        );

        let mut chain = Chain::new(device, &point, data, config)?;
        let mut values = Vec::new();
        let mut step_sizes = Vec::new();
        let mut acceptance = 0.0;
        let mut noise_sum = 0.0;
        for _ in 0..chains {
            let mut current = chain.near(&start)?;
            let step = chain.warm_up(&mut current)?;
            step_sizes.push(step);
            for _ in 0..draws {
                acceptance += chain.advance(&mut current, step)? / total_draws as f64;
                noise_sum += chain.current.noise;
                values.extend(current.position.iter().map(|&value| value as f32));
            }
        }
        point.likelihood = chain.hyperpriors.likelihood(noise_sum / total_draws as f64);
        if let Some(provenance) = &mut point.provenance {
            provenance.unseen = None;
        }
        let posterior = Self { point, values };
        let r_hat = posterior.largest_r_hat(device, data, draws)?;
        Ok((posterior, HmcReport { acceptance, step_sizes, r_hat }))
    }

    fn largest_r_hat(&self, device: &Device, data: &Dataset, draws_each: usize) -> Result<f64> {
        let watched = (0..data.examples() as u32).step_by(data.examples().div_ceil(WATCHED));
        let watched = data.select(&Vec::from_iter(watched))?;
        let mut by_draw = Vec::new();
        self.run(device, &watched, |_, outputs| by_draw.push(outputs))?;
        let r_hats = (0..by_draw[0].len()).map(|place| {
            let series = Vec::from_iter(by_draw.iter().map(|outputs| f64::from(outputs[place])));
            split_r_hat(&series, draws_each)
        });
        Ok(r_hats.fold(1.0, f64::max))
    }

    /// The network that the chains started from.
    pub fn point(&self) -> &Snapshot {
        &self.point
    }

    /// Each draw, chain by chain, laid out as [`Snapshot::flat`].
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        self.values.chunks(self.point.flat().len())
    }

    /// Visits each draw's outputs on each batch.
    fn run(
        &self,
        device: &Device,
        data: &Dataset,
        mut visit: impl FnMut(Range<usize>, Vec<f32>),
    ) -> Result<()> {
        let mut network = Movable::new(device, &self.point, data.examples())?;
        let mut feed = Feed::new(network.model.ends(), data, BATCH)?;
        for examples in feed.batches() {
            let x = feed.batch(examples.clone())?;
            for draw in self.iter() {
                network.set(draw.iter().copied())?;
                network.tape.mean(&mut network.model, x)?;
                visit(examples.clone(), network.tape.outputs_to_vec()?);
            }
        }
        Ok(())
    }

    pub(super) fn sample(
        &self,
        device: &Device,
        data: &Dataset,
        mixture: &mut Mixture,
    ) -> Result<()> {
        self.run(device, data, |examples, outputs| mixture.add_rows(examples, &outputs))
    }

    /// Saves them atomically, for [`Model::load`](super::Model::load).
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut file = ModelFile::of(self.point.clone(), path.as_ref())?;
        let count = self.iter().len();
        file.metadata.posterior = Some(PosteriorKind::Draws { count });
        file.insert(
            "posterior.draws".into(),
            &[count, self.values.len() / count],
            self.values.clone(),
        );
        file.write()
    }

    pub(super) fn from_file(mut file: ModelFile, count: usize) -> Result<Self> {
        let point = file.take_model()?.point_estimate()?;
        let values = file.take("posterior.draws", &[count, point.flat().len()])?;
        if count == 0 || !values.iter().all(|value| value.is_finite()) {
            return Err(file.problem("it has no draws, or one that is not finite"));
        }
        Ok(Self { point, values })
    }
}

#[cfg(test)]
mod tests {
    use super::split_r_hat;

    #[test]
    fn r_hat_sees_chains_that_disagree_and_chains_that_drift() {
        let series = |shift: fn(usize) -> f64| {
            Vec::from_iter((0..200).map(|at| (at % 2) as f64 + shift(at)))
        };
        assert!((split_r_hat(&series(|_| 0.0), 100) - 0.98f64.sqrt()).abs() < 1e-12);
        assert!(split_r_hat(&series(|at| (at / 100) as f64), 100) > 1.5);
        assert!(split_r_hat(&series(|at| (at / 50 % 2) as f64), 100) > 1.5);
    }
}
