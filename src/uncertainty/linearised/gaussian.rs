//! The posterior over a subnetwork's weights, and its predictions.

use std::f64::consts::PI;

use faer::linalg::triangular_solve::solve_lower_triangular_in_place;
use faer::{Mat, MatRef, Par, Side};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand_distr::{Distribution, StandardNormal};

use super::{Curvature, Linearised, failed};
use crate::error::require;
use crate::uncertainty::{Link, Mixture, PredictOptions, Prediction};
use crate::{Loss, Purpose, Result};

/// The logits that stand for Gaussian ones.
pub(super) fn probit(outputs: &[f32], variances: &[f64]) -> impl Iterator<Item = f64> {
    outputs
        .iter()
        .zip(variances)
        .map(|(&y, variance)| f64::from(y) / (1.0 + PI / 8.0 * variance).sqrt())
}

/// R, such that R·ξ has this covariance. Unlike a Cholesky factor, it exists if that is singular.
fn root(covariance: MatRef<'_, f64>) -> Result<Mat<f64>> {
    let eigen = covariance.self_adjoint_eigen(Side::Lower).map_err(failed)?;
    Ok(Mat::from_fn(covariance.nrows(), covariance.nrows(), |i, j| {
        eigen.U()[(i, j)] * eigen.S()[j].max(0.0).sqrt()
    }))
}

/// A full Gaussian around a subnetwork's trained weights.
#[derive(Clone, Debug)]
pub struct Gaussian {
    /// L, where the precision is L·Lᵀ.
    factor: Mat<f64>,
    temperature: f64,
}

impl Gaussian {
    /// A classifier's logits are divided by the `temperature`, after their variance has counted.
    pub fn new(curvature: &Curvature, prior_precision: f64, temperature: f64) -> Result<Self> {
        Self::check_prior(prior_precision)?;
        let precision = curvature.plus_prior(prior_precision)?;
        let factor = precision.llt(Side::Lower).map_err(failed)?.L().to_owned();
        Self::checked(factor, temperature)
    }

    /// Fails unless a prior can have this precision.
    pub fn check_prior(precision: f64) -> Result<()> {
        require!(
            precision.is_finite() && precision > 0.0,
            "a prior precision must be positive, not {precision}"
        );
        Ok(())
    }

    /// From what [`packed_factor`](Self::packed_factor) gave.
    pub fn from_packed_factor(size: usize, lower: &[f64], temperature: f64) -> Result<Self> {
        require!(
            size > 0 && lower.len() == size.saturating_mul(size + 1) / 2,
            "`posterior.factor` is not a Cholesky factor for {size} weights"
        );
        let entry = |i, j| if i < j { 0.0 } else { lower[j * (2 * size - j - 1) / 2 + i] };
        Self::checked(Mat::from_fn(size, size, entry), temperature)
    }

    fn checked(factor: Mat<f64>, temperature: f64) -> Result<Self> {
        let size = factor.nrows();
        require!(temperature > 0.0, "its temperature is not positive");
        require!(
            factor.is_all_finite() && (0..size).all(|i| factor[(i, i)] > 0.0),
            "`posterior.factor` is not a Cholesky factor for {size} weights"
        );
        Ok(Self { factor, temperature })
    }

    /// The lower triangle of the precision's Cholesky factor, column by column.
    pub fn packed_factor(&self) -> Vec<f64> {
        let columns = (0..self.factor.ncols()).map(|j| &self.factor.col_as_slice(j)[j..]);
        columns.flatten().copied().collect()
    }

    /// Its precision, row by row.
    pub fn precision(&self) -> Vec<f64> {
        let precision = &self.factor * self.factor.transpose();
        precision.col_iter().flat_map(|col| col.iter().copied()).collect()
    }

    /// What a classifier's logits are divided by.
    pub fn temperature(&self) -> f64 {
        self.temperature
    }

    /// The prediction for one batch, in an empty `mixture` of as many examples. The noise of its
    /// samples counts the examples from `first`.
    pub fn predict(
        &self,
        mixture: Mixture,
        mut batch: Linearised,
        first: usize,
        options: PredictOptions,
    ) -> Result<Prediction> {
        batch.check(self.factor.nrows(), mixture.outputs())?;
        mixture.check_values(batch.outputs.len())?;
        let mut predictor = Predictor::new(self, mixture, options);
        predictor.first_draw = first;
        predictor.add(0, &mut batch)?;
        predictor.finish()
    }
}

/// Gathers a prediction. Variances and entropies come from samples of the logits, whatever the link.
pub(in crate::uncertainty) struct Predictor<'a> {
    gaussian: &'a Gaussian,
    options: PredictOptions,
    first_draw: usize,
    marginal: Mixture,
    /// A regression needs no samples.
    sampled: Option<Mixture>,
}

impl<'a> Predictor<'a> {
    pub fn new(gaussian: &'a Gaussian, empty: Mixture, options: PredictOptions) -> Self {
        let samples = empty.loss() != Loss::SquaredError && options.samples > 0;
        let sampled = samples.then(|| empty.clone());
        Self { gaussian, options, first_draw: 0, marginal: empty, sampled }
    }

    /// The batch starts at the example `first`. Its gradients are overwritten.
    pub fn add(&mut self, first: usize, batch: &mut Linearised) -> Result<()> {
        let Gaussian { factor, temperature } = self.gaussian;
        let width = self.marginal.outputs();
        solve_lower_triangular_in_place(factor.as_ref(), batch.gradients.as_mut(), Par::Seq);
        for (index, outputs) in batch.outputs.chunks(width).enumerate() {
            let whitened = batch.gradients.subcols(index * width, width);
            let example = first + index;
            let variances = Vec::from_iter(whitened.col_iter().map(|col| col.squared_norm_l2()));
            if self.marginal.loss() == Loss::SquaredError {
                self.marginal.add(example, outputs, Some(&variances));
            } else {
                let logits = probit(outputs, &variances).map(|logit| logit / temperature);
                self.marginal.add(example, &Vec::from_iter(logits), None);
            }
            self.add_samples(example, outputs, whitened)?;
        }
        Ok(())
    }

    fn add_samples(
        &mut self,
        example: usize,
        means: &[f32],
        whitened: MatRef<'_, f64>,
    ) -> Result<()> {
        let Some(sampled) = &mut self.sampled else { return Ok(()) };
        let root = root((whitened.transpose() * whitened).as_ref())?;
        let key = Purpose::Prediction.key(self.options.seed, (self.first_draw + example) as u64);
        let mut random = Xoshiro256PlusPlus::seed_from_u64(key);
        let mut xi = vec![0.0; means.len()];
        let mut logits = vec![0.0; means.len()];
        for _ in 0..self.options.samples {
            xi.fill_with(|| StandardNormal.sample(&mut random));
            for (i, (logit, &mean)) in logits.iter_mut().zip(means).enumerate() {
                let noise: f64 = root.row(i).iter().zip(&xi).map(|(r, xi)| r * xi).sum();
                *logit = (f64::from(mean) + noise) / self.gaussian.temperature;
            }
            sampled.add(example, &logits, None);
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Prediction> {
        let Some(sampled) = self.sampled else { return self.marginal.finish() };
        let mut prediction = sampled.finish()?;
        if self.options.link == Link::Probit {
            let marginal = self.marginal.finish()?;
            prediction.mean = marginal.mean;
            prediction.entropy = marginal.entropy;
            prediction.log_likelihood = marginal.log_likelihood;
            for (part, whole) in prediction.mutual_information.iter_mut().zip(&prediction.entropy) {
                *part = part.min(*whole);
            }
        }
        Ok(prediction)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_have_the_covariance_and_not_that_of_the_transposed_factor() {
        for correlation in [0.9, 1.0] {
            let covariance = faer::mat![[1.0, correlation], [correlation, 1.0]];
            let root = root(covariance.as_ref()).unwrap();
            assert!((&root * root.transpose() - covariance).norm_max() < 1e-12);
        }
    }
}
