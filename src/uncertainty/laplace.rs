//! Subnetwork linearised Laplace (Daxberger et al., 2021).

use std::f64::consts::PI;
use std::path::Path;

use faer::linalg::triangular_solve::solve_lower_triangular_in_place;
use faer::{Mat, MatRef, Par, Side};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand_distr::{Distribution, StandardNormal};

use super::curvature::Columns;
use super::folds::Fold;
use super::jacobian::axes;
use super::mixture::Mixture;
use super::precision::{Subnetwork, Sweep, harmless};
use super::{Calibration, Link, PredictOptions, Prediction, PriorPrecision, Selection};
use crate::error::require;
use crate::io::{ModelFile, PosteriorKind, Values};
use crate::memory::require_free;
use crate::nn::{Snapshot, Unseen};
use crate::{Dataset, Device, Error, Loss, Purpose, Result};

/// The peak memory of fitting and saving, in f64 matrices of the subnetwork's size.
const MATRICES: usize = 5;

/// How to fit a [`Laplace`] posterior.
#[derive(Clone, Copy, Debug)]
pub struct LaplaceConfig<'a> {
    /// The most weights in the subnetwork; 1,000 by default.
    pub size: usize,
    /// Which weights.
    pub selection: Selection,
    /// Their prior.
    pub prior: PriorPrecision<'a>,
    /// Fixes SWAG's walk.
    pub seed: u64,
}

impl Default for LaplaceConfig<'_> {
    fn default() -> Self {
        Self { size: 1000, selection: <_>::default(), prior: <_>::default(), seed: 0 }
    }
}

/// A full Gaussian over some weights of a trained network, which is linearised in them. The network's
/// passes run on the device, and the f64 algebra on the host.
#[derive(Clone, Debug)]
pub struct Laplace {
    pub(super) point: Snapshot,
    indices: Vec<u32>,
    prior_precision: f64,
    temperature: f64,
    unseen_rows: usize,
    /// L, where the posterior's precision is L·Lᵀ.
    factor: Mat<f64>,
}

fn check_memory(size: usize) -> Result<()> {
    let bytes = size.saturating_mul(size).saturating_mul(MATRICES * size_of::<f64>());
    require_free(format_args!("a subnetwork of {size} weights"), bytes)
}

fn check_indices(indices: &[u32], point: &Snapshot) -> Result<()> {
    let count: usize = point.layers.iter().map(|(spec, _)| spec.flat_len()).sum();
    require!(
        indices.is_sorted_by(|a, b| a < b)
            && indices.last().is_some_and(|&last| (last as usize) < count),
        "a subnetwork needs rising indices below {count}"
    );
    check_memory(indices.len())
}

pub(super) fn failed(error: impl std::fmt::Debug) -> Error {
    Error::Invalid(format!(
        "the posterior's precision cannot be factored ({error:?}); raise the prior precision"
    ))
}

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

fn mixture_of(point: &Snapshot, data: &Dataset) -> Result<Mixture> {
    Mixture::new(data, point.outputs(), &point.likelihood, point.preprocessing.as_ref())
}

/// Visits each batch's first example, its outputs, and its Jacobian transposed.
pub(super) fn linearise(
    device: &Device,
    point: &Snapshot,
    indices: &[u32],
    data: &Dataset,
    mut visit: impl FnMut(usize, &[f32], &mut Mat<f64>) -> Result<()>,
) -> Result<()> {
    let mut columns = Columns::new(device, point, data, indices)?;
    columns.network.batches().try_for_each(|batch| {
        let outputs = columns.network.forward(batch.clone())?;
        columns.pull(&axes(batch.len(), point.outputs(), |_| 1.0))?;
        visit(batch.start, &outputs, &mut columns.rows)
    })
}

impl Laplace {
    /// Chooses a subnetwork of the model's [point estimate](Snapshot::point_estimate), and fits it to
    /// the training data. One too large for memory is refused before any work.
    pub fn fit(
        device: &Device,
        model: &Snapshot,
        data: &Dataset,
        config: LaplaceConfig<'_>,
    ) -> Result<Self> {
        require!(config.size > 0, "a subnetwork needs a weight");
        if matches!(config.selection, Selection::Variance | Selection::Swag) {
            check_memory(config.size.min(model.flat().len()))?;
        }
        let choose = |model: &Snapshot, data: &Dataset| {
            config.selection.choose(device, model, data, config.size, config.seed)
        };
        Self::fit_choosing(device, model, data, &choose, config.prior)
    }

    /// The same, for these rising places in [`Snapshot::flat`].
    pub fn fit_indices(
        device: &Device,
        model: &Snapshot,
        data: &Dataset,
        indices: &[u32],
        prior: PriorPrecision<'_>,
    ) -> Result<Self> {
        Self::fit_choosing(device, model, data, &|_, _| Ok(indices.into()), prior)
    }

    /// `choose` gives a model's subnetwork.
    fn fit_choosing(
        device: &Device,
        model: &Snapshot,
        data: &Dataset,
        choose: &dyn Fn(&Snapshot, &Dataset) -> Result<Vec<u32>>,
        prior: PriorPrecision<'_>,
    ) -> Result<Self> {
        let point = model.point_estimate()?;
        let aside = match (prior, model.unseen_rows_of(data)) {
            (PriorPrecision::Fixed(precision), _) => {
                require!(
                    precision.is_finite() && precision > 0.0,
                    "a prior precision must be positive, not {precision}"
                );
                None
            }
            (PriorPrecision::Validation(unseen), _) => {
                crate::train::encode(unseen, &point.likelihood, point.outputs(), None)?;
                None
            }
            (PriorPrecision::Automatic, Some(&Unseen::Aside(rows))) => {
                Some(Fold::aside(data, rows)?)
            }
            _ => None,
        };
        let (data, prior) = match &aside {
            Some(fold) => (&fold.fitted, PriorPrecision::Validation(&fold.unseen)),
            None => (data, prior),
        };
        let indices = choose(model, data)?;
        check_indices(&indices, &point)?;
        let mut subnetwork = Subnetwork::new(device, point, indices, data)?;

        let mut sweep = Sweep::new(&subnetwork.point);
        match prior {
            PriorPrecision::Validation(unseen) => sweep.add(device, &subnetwork, unseen)?,
            PriorPrecision::Automatic => sweep.add_refits(device, model, data, choose)?,
            PriorPrecision::Fixed(_) | PriorPrecision::MarginalLikelihood => {}
        }
        let mut temperature = 1.0;
        let prior_precision = match prior {
            PriorPrecision::Fixed(precision) => precision,
            PriorPrecision::MarginalLikelihood => subnetwork.most_likely_precision()?,
            _ if sweep.rows() == 0 => {
                harmless(device, &subnetwork, data, subnetwork.most_likely_precision()?)?
            }
            _ => {
                let (precision, calibration) = sweep.best(subnetwork.most_likely_precision()?);
                match calibration {
                    Calibration::Temperature(chosen) => temperature = chosen,
                    Calibration::Noise(_) => calibration.apply(&mut subnetwork.point),
                }
                precision
            }
        };

        let Subnetwork { mut point, indices, curvature: mut precision } = subnetwork;
        if let Some(provenance) = &mut point.provenance {
            provenance.unseen = None;
        }
        (0..indices.len()).for_each(|i| precision[(i, i)] += prior_precision);
        let factor = precision.llt(Side::Lower).map_err(failed)?.L().to_owned();
        Ok(Self { point, indices, prior_precision, temperature, unseen_rows: sweep.rows(), factor })
    }

    /// The rows, unseen by the network, on which this fit chose its prior. A file does not keep it.
    pub fn unseen_rows(&self) -> usize {
        self.unseen_rows
    }

    /// What a classifier's logits are divided by, after their variance has been taken into account.
    pub fn temperature(&self) -> f64 {
        self.temperature
    }

    /// The network that it is centred on.
    pub fn point(&self) -> &Snapshot {
        &self.point
    }

    /// The subnetwork's places in [`Snapshot::flat`].
    pub fn indices(&self) -> &[u32] {
        &self.indices
    }

    /// The prior's precision.
    pub fn prior_precision(&self) -> f64 {
        self.prior_precision
    }

    /// The posterior's precision, row by row.
    pub fn precision(&self) -> Vec<f64> {
        (&self.factor * self.factor.transpose())
            .col_iter()
            .flat_map(|col| col.iter().copied())
            .collect()
    }

    /// Variances and entropies come from samples of the logits, whatever the link.
    pub(super) fn predict(
        &self,
        device: &Device,
        data: &Dataset,
        options: PredictOptions,
    ) -> Result<Prediction> {
        let point = &self.point;
        let width = self.point.outputs();
        let loss = self.point.likelihood.loss();
        let samples = if loss == Loss::SquaredError { 0 } else { options.samples };
        let mut marginal = mixture_of(point, data)?;
        let mut sampled = mixture_of(point, data)?;
        let mut xi = vec![0.0; width];
        let mut logits = vec![0.0; width];
        linearise(device, point, &self.indices, data, |first, outputs, rows| {
            solve_lower_triangular_in_place(self.factor.as_ref(), rows.as_mut(), Par::Seq);
            for (index, outputs) in outputs.chunks(width).enumerate() {
                let whitened = rows.subcols(index * width, width);
                let example = first + index;
                let variances: Vec<_> =
                    whitened.col_iter().map(|col| col.squared_norm_l2()).collect();
                if loss == Loss::SquaredError {
                    marginal.add(example, outputs, Some(&variances));
                } else {
                    let logits = probit(outputs, &variances).map(|logit| logit / self.temperature);
                    marginal.add(example, &Vec::from_iter(logits), None);
                }
                if samples == 0 {
                    continue;
                }
                let root = root((whitened.transpose() * whitened).as_ref())?;
                let mut random = Xoshiro256PlusPlus::seed_from_u64(
                    Purpose::Prediction.key(options.seed, example as u64),
                );
                for _ in 0..samples {
                    xi.fill_with(|| StandardNormal.sample(&mut random));
                    for (i, (logit, &mean)) in logits.iter_mut().zip(outputs).enumerate() {
                        let noise: f64 = root.row(i).iter().zip(&xi).map(|(r, xi)| r * xi).sum();
                        *logit = (f64::from(mean) + noise) / self.temperature;
                    }
                    sampled.add(example, &logits, None);
                }
            }
            Ok(())
        })?;
        if samples == 0 {
            return marginal.finish();
        }
        let mut prediction = sampled.finish()?;
        if options.link == Link::Probit {
            let marginal = marginal.finish()?;
            prediction.mean = marginal.mean;
            prediction.entropy = marginal.entropy;
            prediction.log_likelihood = marginal.log_likelihood;
            for (part, whole) in prediction.mutual_information.iter_mut().zip(&prediction.entropy) {
                *part = part.min(*whole);
            }
        }
        Ok(prediction)
    }

    /// Saves it atomically, for [`Model::load`](super::Model::load).
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut file = ModelFile::of(self.point.clone(), path.as_ref())?;
        file.metadata.posterior = Some(PosteriorKind::Laplace {
            prior_precision: self.prior_precision,
            temperature: Some(self.temperature),
        });
        file.insert_indices("posterior.indices".into(), &self.indices);
        let lower: Vec<_> = (0..self.indices.len())
            .flat_map(|j| &self.factor.col_as_slice(j)[j..])
            .copied()
            .collect();
        file.tensors.insert("posterior.factor".into(), (vec![lower.len()], Values::F64(lower)));
        file.write()
    }

    pub(super) fn from_file(
        mut file: ModelFile,
        prior_precision: f64,
        temperature: f64,
    ) -> Result<Self> {
        if temperature <= 0.0 {
            return Err(file.problem("its temperature is not positive"));
        }
        let point = file.take_model()?.point_estimate()?;
        let indices = file.take_indices("posterior.indices")?;
        check_indices(&indices, &point).map_err(|error| file.problem(error))?;
        let size = indices.len();
        let factor = match file.tensors.remove("posterior.factor") {
            Some((_, Values::F64(lower))) if lower.len() == size * (size + 1) / 2 => {
                Some(Mat::from_fn(size, size, |i, j| {
                    if i < j { 0.0 } else { lower[j * (2 * size - j - 1) / 2 + i] }
                }))
            }
            _ => None,
        };
        let factor = factor
            .filter(|factor| factor.is_all_finite() && (0..size).all(|i| factor[(i, i)] > 0.0));
        let factor = factor.ok_or_else(|| {
            file.problem(format!("`posterior.factor` is not a Cholesky factor for {size} weights"))
        })?;
        Ok(Self { point, indices, prior_precision, temperature, unseen_rows: 0, factor })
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
