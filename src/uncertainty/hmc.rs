//! Hamiltonian Monte Carlo over all weights of a small network.

use std::path::Path;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use serde::Serialize;

use super::hyperpriors::{Hyperpriors, Scales};
use super::moments::Mixture;
use crate::error::require;
use crate::io::{ModelFile, PosteriorKind};
use crate::nn::Snapshot;
use crate::running::Running;
use crate::train::{Batches, Feed};
use crate::{Dataset, Device, Estimator, Precision, Purpose, Result, Sequential, Tape};

/// The most values in all draws together: 1 GiB of them.
const MAX_VALUES: usize = 1 << 28;
/// The examples that go through the network at a time.
const BATCH: usize = 1024;
/// R-hat watches the outputs of this many examples.
const WATCHED: usize = 32;
/// The acceptance that the step size is tuned to.
const TARGET_ACCEPTANCE: f64 = 0.8;

/// The settings of a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HmcConfig {
    /// Each weight and bias has the prior N(0, scale²). By default each layer's weights have a scale
    /// that is sampled too, and the biases a scale of 1.
    pub prior_scale: Option<f64>,
    /// 4 by default. Each starts near the model's weights.
    pub chains: usize,
    /// Each chain's trajectories that tune its step size and masses, and are dropped; 500 by default.
    pub warm_up: usize,
    /// Each chain's draws; 250 by default.
    pub draws: usize,
    /// A trajectory takes a random number of steps up to this; 100 by default.
    pub leapfrog_steps: usize,
    /// Fixes the run.
    pub seed: u64,
}

impl Default for HmcConfig {
    fn default() -> Self {
        Self {
            prior_scale: None,
            chains: 4,
            warm_up: 500,
            draws: 250,
            leapfrog_steps: 100,
            seed: 0,
        }
    }
}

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

/// A network whose weights are set from a vector.
struct Movable {
    host: Snapshot,
    model: Sequential,
    tape: Tape,
}

impl Movable {
    fn new(device: &Device, point: &Snapshot, examples: usize) -> Result<Self> {
        let model = Sequential::from_snapshot(&device.with_precision(Precision::F32)?, point)?;
        Ok(Self {
            host: point.clone(),
            tape: Tape::new(&model, Estimator::Lrt, examples.min(BATCH))?,
            model,
        })
    }

    fn set(&mut self, values: impl IntoIterator<Item = f32>) -> Result<()> {
        self.host.set_flat(values);
        self.model
            .layers
            .iter_mut()
            .zip(&self.host.layers)
            .try_for_each(|(layer, (_, own))| layer.write(own))
    }
}

#[derive(Clone)]
struct Point {
    position: Vec<f64>,
    /// The negative log of the unnormalised posterior.
    energy: f64,
    gradient: Vec<f64>,
    /// The mean over the rows, in the outputs' units.
    nll: f64,
}

struct Chain<'a> {
    network: Movable,
    batches: Batches<'a>,
    config: HmcConfig,
    random: Xoshiro256PlusPlus,
    /// Each parameter's scale: the inverse root of its mass.
    scales: Vec<f64>,
    hyperpriors: Hyperpriors,
    /// The prior and the noise as they are, and as they were when the masses were set.
    current: Scales,
    tuned_for: Scales,
}

impl Chain<'_> {
    fn at(&mut self, position: Vec<f64>) -> Result<Point> {
        self.network.set(position.iter().map(|&own| own as f32))?;
        let (Movable { model, tape, .. }, examples) =
            (&mut self.network, self.batches.data.examples());
        let mut gradient: Vec<_> = position
            .iter()
            .zip(&self.current.priors)
            .map(|(value, prior)| value / prior.powi(2))
            .collect();
        let prior = 0.5 * position.iter().zip(&gradient).map(|(a, b)| a * b).sum::<f64>();
        for start in (0..examples).step_by(BATCH) {
            let x = self.batches.run(model, tape, start..start + BATCH, None)?;
            tape.backward(model, x, None)?;
            let mut sums = gradient.iter_mut();
            for part in tape.gradients()?.flat_map(|own| own.as_ref()) {
                part.to_vec::<f64>()?
                    .into_iter()
                    .zip(&mut sums)
                    .for_each(|(mean, sum)| *sum += mean * x.shape()[0] as f64);
            }
        }
        let nll = self.batches.mean_score(0..examples)?.nll;
        Ok(Point { position, energy: prior + examples as f64 * nll, gradient, nll })
    }

    /// A Gibbs step of the prior and the noise.
    fn draw_scales(&mut self, point: &mut Point) -> Result<()> {
        if !self.hyperpriors.are_fixed() {
            let rows = self.batches.data.examples();
            self.hyperpriors.draw(
                &mut self.current,
                &point.position,
                point.nll,
                rows,
                &mut self.random,
            );
            self.network.model.set_likelihood(self.hyperpriors.likelihood(self.current.noise))?;
            *point = self.at(std::mem::take(&mut point.position))?;
        }
        Ok(())
    }

    /// Each parameter's scale, less if its prior or the noise has narrowed since it was tuned.
    fn current_scales(&self) -> Vec<f64> {
        let of_noise = (self.current.noise / self.tuned_for.noise).sqrt().min(1.0);
        let of_priors =
            self.current.priors.iter().zip(&self.tuned_for.priors).map(|(now, then)| now / then);
        self.scales
            .iter()
            .zip(of_priors)
            .map(|(scale, of_prior)| scale * of_prior.min(of_noise))
            .collect()
    }

    fn normals(&mut self) -> Vec<f64> {
        (0..self.scales.len()).map(|_| self.random.sample(StandardNormal)).collect()
    }

    /// One trajectory. It returns the probability with which its end was accepted.
    fn advance(&mut self, current: &mut Point, step: f64) -> Result<f64> {
        self.draw_scales(current)?;
        let scales = self.current_scales();
        let (mut momentum, mut point) = (self.normals(), current.clone());
        let total = |point: &Point, momentum: &[f64]| {
            point.energy + 0.5 * momentum.iter().map(|own| own * own).sum::<f64>()
        };
        let before = total(current, &momentum);
        for _ in 0..self.random.random_range(1..=self.config.leapfrog_steps) {
            let kick = |momentum: &mut [f64], point: &Point, scales: &[f64]| {
                momentum
                    .iter_mut()
                    .zip(&point.gradient)
                    .zip(scales)
                    .for_each(|((own, gradient), scale)| *own -= 0.5 * step * scale * gradient);
            };
            kick(&mut momentum, &point, &scales);
            point = self.at(point
                .position
                .iter()
                .zip(&momentum)
                .zip(&scales)
                .map(|((at, own), scale)| at + step * scale * own)
                .collect())?;
            kick(&mut momentum, &point, &scales);
            if !point.energy.is_finite() {
                return Ok(0.0);
            }
        }
        let gain = before - total(&point, &momentum);
        let acceptance = if gain.is_nan() { 0.0 } else { gain.min(0.0).exp() };
        if self.random.random::<f64>() < acceptance {
            *current = point;
        }
        Ok(acceptance)
    }

    /// Tunes the step by Hoffman and Gelman's dual averaging, and returns it with the variances on the way.
    fn tune(&mut self, current: &mut Point, first: f64, count: usize) -> Result<(f64, Vec<f64>)> {
        let (mut step, mut average, mut shortfall, mut visited) =
            (first, first.ln(), 0.0, Running::default());
        for done in (1..=count).map(|done| done as f64) {
            shortfall +=
                (TARGET_ACCEPTANCE - self.advance(current, step)? - shortfall) / (done + 10.0);
            step = 10.0 * first * (-20.0 * done.sqrt() * shortfall).exp();
            average += (step.ln() - average) * done.powf(-0.75);
            visited.add(&current.position);
        }
        Ok((average.exp(), visited.variances().collect()))
    }

    /// Returns the step size.
    fn warm_up(&mut self, current: &mut Point) -> Result<f64> {
        let quarter = self.config.warm_up.div_ceil(4);
        self.scales.fill(1.0);
        self.draw_scales(current)?;
        self.tuned_for = self.current.clone();
        let (mut step, _) = self.tune(current, 1e-3, quarter)?;
        for _ in 0..2 {
            let (tuned, variances) = self.tune(current, step, quarter)?;
            // A chain that has hardly moved keeps the distance of one step.
            self.scales
                .iter_mut()
                .zip(variances)
                .for_each(|(scale, variance)| *scale = variance.sqrt().max(tuned * *scale));
            self.tuned_for = self.current.clone();
            step = 0.05;
        }
        self.tune(current, step, quarter).map(|(step, _)| step)
    }
}

/// Gelman and Rubin's statistic, over the halves of each chain.
fn split_r_hat(series: &[f64], draws: usize) -> f64 {
    let moments = |values: &[f64]| {
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        (
            mean,
            values.iter().map(|own| (own - mean).powi(2)).sum::<f64>() / (values.len() - 1) as f64,
        )
    };
    let half = draws / 2;
    let (means, variances): (Vec<_>, Vec<_>) =
        series.chunks(draws).flat_map(|chain| chain.chunks_exact(half)).map(moments).unzip();
    (1.0 - 1.0 / half as f64 + moments(&means).1 / moments(&variances).0).sqrt()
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
        let (HmcConfig { prior_scale, chains, warm_up, draws, leapfrog_steps, seed }, point) =
            (config, model.point_estimate()?);
        let start = point.flat();
        let hyperpriors = Hyperpriors::new(&point, prior_scale.is_none());
        let prior_scale = prior_scale.unwrap_or(1.0);
        let first_scales = Scales { priors: vec![prior_scale; start.len()], noise: 1.0 };
        require!(
            prior_scale.is_normal() && prior_scale > 0.0,
            "the prior's scale must be positive, not {prior_scale}"
        );
        require!(
            chains > 0 && leapfrog_steps > 0 && warm_up > 0 && draws >= 4,
            "HMC needs a chain, a step, a warm-up and at least 4 draws"
        );
        require!(
            chains
                .saturating_mul(draws)
                .saturating_mul(start.len().max(WATCHED * point.widths()[1]))
                <= MAX_VALUES,
            "{chains} chains of {draws} draws of {} parameters pass the limit of {MAX_VALUES} values; HMC is for small models",
            start.len()
        );
        let network = Movable::new(device, &point, data.examples())?;
        let batches = Batches::in_order(network.model.ends(), data, BATCH)?;
        let mut chain = Chain {
            network,
            batches,
            config,
            random: Xoshiro256PlusPlus::seed_from_u64(Purpose::Prediction.key(seed, u64::MAX)),
            scales: vec![1.0; start.len()],
            hyperpriors,
            current: first_scales.clone(),
            tuned_for: first_scales,
        };
        let (mut all, mut report) = (
            Self { point, values: Vec::new() },
            HmcReport { acceptance: 0.0, step_sizes: Vec::new(), r_hat: 1.0 },
        );
        let mut noises = 0.0;
        for _ in 0..chains {
            let position = start
                .iter()
                .zip(chain.normals())
                .map(|(&own, xi)| f64::from(own) + 0.1 * prior_scale.min(1.0) * xi)
                .collect();
            let mut current = chain.at(position)?;
            require!(
                current.energy.is_finite(),
                "the model's likelihood on this data is not finite"
            );
            let step = chain.warm_up(&mut current)?;
            report.step_sizes.push(step);
            for _ in 0..draws {
                report.acceptance += chain.advance(&mut current, step)? / (chains * draws) as f64;
                noises += chain.current.noise;
                all.values.extend(current.position.iter().map(|&own| own as f32));
            }
        }
        all.point.likelihood = chain.hyperpriors.likelihood(noises / (chains * draws) as f64);
        all.point.provenance.iter_mut().for_each(|provenance| provenance.unseen = None);
        let watched =
            Vec::from_iter((0..data.examples() as u32).step_by(data.examples().div_ceil(WATCHED)));
        let mut outputs = Vec::new();
        all.run(device, &data.select(&watched)?, |_, own| outputs.push(own))?;
        let series = |at: usize| Vec::from_iter(outputs.iter().map(|own| f64::from(own[at])));
        report.r_hat =
            (0..outputs[0].len()).map(|at| split_r_hat(&series(at), draws)).fold(1.0, f64::max);
        Ok((all, report))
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
        mut visit: impl FnMut(std::ops::Range<usize>, Vec<f32>),
    ) -> Result<()> {
        let mut network = Movable::new(device, &self.point, data.examples())?;
        let mut feed = Feed::new(
            network.model.device(),
            self.point.widths()[0],
            self.point.preprocessing.as_ref(),
            data,
            None,
            BATCH,
        )?;
        for start in (0..data.examples()).step_by(BATCH) {
            let x = feed.batch(start..start + BATCH)?;
            for draw in self.iter() {
                network.set(draw.iter().copied())?;
                network.tape.mean(&mut network.model, x)?;
                visit(start..start + x.shape()[0], network.tape.outputs_to_vec()?);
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
        let (mut file, count) =
            (ModelFile::of(self.point.clone(), path.as_ref())?, self.iter().len());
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
        if count == 0 || !values.iter().all(|own| own.is_finite()) {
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
