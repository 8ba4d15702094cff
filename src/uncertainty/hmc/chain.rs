//! A Markov chain: its trajectories, and the warm-up that tunes them.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;

use super::config::HmcConfig;
use super::hyperpriors::{Hyperpriors, Scales};
use super::network::{BATCH, Movable};
use crate::error::require;
use crate::nn::Snapshot;
use crate::running::Running;
use crate::train::Batches;
use crate::{Dataset, Device, Purpose, Result};

/// The acceptance that the step size is tuned to.
const TARGET_ACCEPTANCE: f64 = 0.8;

/// A place among the weights, and what the posterior is like there.
#[derive(Clone)]
pub(super) struct Point {
    pub position: Vec<f64>,
    /// The negative log of the unnormalised posterior.
    energy: f64,
    gradient: Vec<f64>,
    /// The mean over the rows, in the outputs' units.
    nll: f64,
}

/// What a stretch of the warm-up has found.
struct Tuned {
    step: f64,
    /// Of each parameter, over the points on the way.
    variances: Vec<f64>,
}

pub(super) struct Chain<'a> {
    network: Movable,
    batches: Batches<'a>,
    config: HmcConfig,
    random: Xoshiro256PlusPlus,
    /// Each parameter's scale: the inverse root of its mass.
    scales: Vec<f64>,
    pub hyperpriors: Hyperpriors,
    /// The prior and the noise as they are.
    pub current: Scales,
    /// The same when the masses were set.
    tuned_for: Scales,
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

impl Point {
    fn total_energy(&self, momentum: &[f64]) -> f64 {
        self.energy + 0.5 * dot(momentum, momentum)
    }

    /// Half a step of the momentum, down the gradient here.
    fn kick(&self, momentum: &mut [f64], step: f64, scales: &[f64]) {
        for ((momentum, gradient), scale) in momentum.iter_mut().zip(&self.gradient).zip(scales) {
            *momentum -= 0.5 * step * scale * gradient;
        }
    }

    /// The position a whole step on.
    fn drift(&self, momentum: &[f64], step: f64, scales: &[f64]) -> Vec<f64> {
        let parameters = self.position.iter().zip(momentum).zip(scales);
        parameters.map(|((value, momentum), scale)| value + step * scale * momentum).collect()
    }
}

impl<'a> Chain<'a> {
    pub(super) fn new(
        device: &Device,
        point: &Snapshot,
        data: &'a Dataset,
        config: HmcConfig,
    ) -> Result<Self> {
        let parameters = point.flat().len();
        let priors = vec![config.prior_scale.unwrap_or(1.0); parameters];
        let first_scales = Scales { priors, noise: 1.0 };
        let network = Movable::new(device, point, data.examples())?;
        let key = Purpose::Prediction.key(config.seed, u64::MAX);
        Ok(Self {
            batches: Batches::in_order(network.model.ends(), data, BATCH)?,
            network,
            config,
            random: Xoshiro256PlusPlus::seed_from_u64(key),
            scales: vec![1.0; parameters],
            hyperpriors: Hyperpriors::new(point, config.prior_scale.is_none()),
            current: first_scales.clone(),
            tuned_for: first_scales,
        })
    }

    /// A random point to start from.
    pub(super) fn near(&mut self, centre: &[f32]) -> Result<Point> {
        let distance = 0.1 * self.config.prior_scale.unwrap_or(1.0).min(1.0);
        let jittered = |(&value, normal): (&f32, f64)| f64::from(value) + distance * normal;
        let position = centre.iter().zip(self.normals()).map(jittered).collect();
        let point = self.at(position)?;
        require!(point.energy.is_finite(), "the model's likelihood on this data is not finite");
        Ok(point)
    }

    fn at(&mut self, position: Vec<f64>) -> Result<Point> {
        self.network.set(position.iter().map(|&value| value as f32))?;
        let Movable { model, tape, .. } = &mut self.network;
        let examples = self.batches.data.examples();
        let with_priors = position.iter().zip(&self.current.priors);
        let mut gradient = Vec::from_iter(with_priors.map(|(value, prior)| value / prior.powi(2)));
        let prior_energy = 0.5 * dot(&position, &gradient);
        for start in (0..examples).step_by(BATCH) {
            let x = self.batches.run(model, tape, start..start + BATCH, None)?;
            tape.backward(model, x, None)?;
            let mut sums = gradient.iter_mut();
            for tensor in tape.gradients()?.flat_map(|layer| layer.as_ref()) {
                for (batch_mean, sum) in tensor.to_vec::<f64>()?.into_iter().zip(&mut sums) {
                    *sum += batch_mean * x.height() as f64;
                }
            }
        }
        let nll = self.batches.scoreboard.mean_in_output_units(0..examples)?.nll;
        Ok(Point { position, energy: prior_energy + examples as f64 * nll, gradient, nll })
    }

    /// A Gibbs step of the prior and the noise.
    fn draw_scales(&mut self, point: &mut Point) -> Result<()> {
        if self.hyperpriors.are_fixed() {
            return Ok(());
        }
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
        Ok(())
    }

    /// Each parameter's scale, less if its prior or the noise has narrowed since it was tuned.
    fn current_scales(&self) -> Vec<f64> {
        let of_noise = (self.current.noise / self.tuned_for.noise).sqrt().min(1.0);
        let priors = self.current.priors.iter().zip(&self.tuned_for.priors);
        let factors = priors.map(|(now, then)| (now / then).min(of_noise));
        self.scales.iter().zip(factors).map(|(scale, factor)| scale * factor).collect()
    }

    fn normals(&mut self) -> Vec<f64> {
        (0..self.scales.len()).map(|_| self.random.sample(StandardNormal)).collect()
    }

    /// One trajectory. It returns the probability with which its end was accepted.
    pub(super) fn advance(&mut self, current: &mut Point, step: f64) -> Result<f64> {
        self.draw_scales(current)?;
        let scales = self.current_scales();
        let mut momentum = self.normals();
        let mut point = current.clone();
        let energy_before = point.total_energy(&momentum);
        for _ in 0..self.random.random_range(1..=self.config.leapfrog_steps) {
            point.kick(&mut momentum, step, &scales);
            point = self.at(point.drift(&momentum, step, &scales))?;
            point.kick(&mut momentum, step, &scales);
            if !point.energy.is_finite() {
                return Ok(0.0);
            }
        }
        let gain = energy_before - point.total_energy(&momentum);
        let acceptance = if gain.is_nan() { 0.0 } else { gain.min(0.0).exp() };
        if self.random.random::<f64>() < acceptance {
            *current = point;
        }
        Ok(acceptance)
    }

    /// Tunes the step over some trajectories, by Hoffman and Gelman's dual averaging.
    fn tune(&mut self, current: &mut Point, first_step: f64, trajectories: usize) -> Result<Tuned> {
        let mut step = first_step;
        let mut mean_log_step = first_step.ln();
        let mut shortfall = 0.0;
        let mut visited = Running::default();
        for done in (1..=trajectories).map(|done| done as f64) {
            let acceptance = self.advance(current, step)?;
            shortfall += (TARGET_ACCEPTANCE - acceptance - shortfall) / (done + 10.0);
            step = 10.0 * first_step * (-20.0 * done.sqrt() * shortfall).exp();
            mean_log_step += (step.ln() - mean_log_step) * done.powf(-0.75);
            visited.add(&current.position);
        }
        Ok(Tuned { step: mean_log_step.exp(), variances: visited.variances().collect() })
    }

    /// Tunes the masses and the step size, and returns that.
    pub(super) fn warm_up(&mut self, current: &mut Point) -> Result<f64> {
        let quarter = self.config.warm_up.div_ceil(4);
        self.scales.fill(1.0);
        self.draw_scales(current)?;
        self.tuned_for = self.current.clone();
        let mut step = self.tune(current, 1e-3, quarter)?.step;
        for _ in 0..2 {
            let tuned = self.tune(current, step, quarter)?;
            for (scale, variance) in self.scales.iter_mut().zip(tuned.variances) {
                // A chain that has hardly moved keeps the distance of one step.
                *scale = variance.sqrt().max(tuned.step * *scale);
            }
            self.tuned_for = self.current.clone();
            step = 0.05;
        }
        Ok(self.tune(current, step, quarter)?.step)
    }
}
