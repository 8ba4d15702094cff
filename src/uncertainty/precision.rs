//! Choosing the precision of a Laplace posterior's prior.

use std::ops::RangeInclusive;

use faer::{Mat, Side};
use serde::Deserialize;

use super::calibration::{Calibration, Trials, mean, targets_of};
use super::folds::Fold;
use super::laplace::{failed, linearise, probit};
use super::{bisect, curvature};
use crate::error::require;
use crate::nn::{Snapshot, Unseen};
use crate::{Dataset, Device, Error, Loss, Result, TrainConfig};

/// The range in which it is tuned, in powers of ten, and the values tried in each.
const DECADES: RangeInclusive<i32> = -4..=8;
const PER_DECADE: i32 = 3;
/// Unseen rows must gain this many nats, in all, for each decade from the marginal likelihood's choice.
const DECADE_COST: f64 = 0.3;
/// Without unseen rows, the posterior may raise the training rows' NLL by this much.
const HARMLESS_RISE: f64 = 0.01;
/// That is checked on at most this many.
const CHECKED_ROWS: usize = 3000;

/// The precision of the subnetwork's prior, which is N(0, 1/precision) for each weight.
#[derive(Clone, Copy, Debug, Default)]
pub enum PriorPrecision<'a> {
    /// As `Validation`, on training rows that the model was not fitted to, if its
    /// [`Provenance`](crate::nn::Provenance) gives any. That may train it again on each fold.
    /// Otherwise the marginal likelihood's, raised until it hardly changes the training rows' NLL.
    #[default]
    Automatic,
    /// The one that maximises the marginal likelihood. It is too low for a network that has
    /// memorised its rows.
    MarginalLikelihood,
    /// The one of the lowest negative log-likelihood on this data. A classifier's temperature, or a
    /// regression's learned noise, is chosen with it.
    Validation(&'a Dataset),
    /// This one.
    Fixed(f64),
}

/// A subnetwork of a point estimate, with its curvature on some rows.
pub(super) struct Subnetwork {
    pub point: Snapshot,
    pub indices: Vec<u32>,
    pub curvature: Mat<f64>,
}

impl Subnetwork {
    pub(super) fn new(
        device: &Device,
        point: Snapshot,
        indices: Vec<u32>,
        data: &Dataset,
    ) -> Result<Self> {
        let curvature = curvature::whole(device, &point, data, &indices)?;
        require!(curvature.is_all_finite(), "the network's gradients overflow on this data");
        Ok(Self { point, indices, curvature })
    }

    /// The curvature plus the identity. The eigensolver may not converge on many eigenvalues of 0.
    fn shifted_curvature(&self) -> Mat<f64> {
        &self.curvature + Mat::<f64>::identity(self.indices.len(), self.indices.len())
    }

    /// MacKay's condition: the precision times |θ|² is the number of well-determined directions.
    pub(super) fn most_likely_precision(&self) -> Result<f64> {
        let shifted =
            self.shifted_curvature().self_adjoint_eigenvalues(Side::Lower).map_err(failed)?;
        let curvatures = Vec::from_iter(shifted.iter().map(|value| (value - 1.0).max(0.0)));
        let values = self.point.flat();
        let squares: f64 =
            self.indices.iter().map(|&at| f64::from(values[at as usize]).powi(2)).sum();
        let determined = |prior: f64| -> f64 {
            curvatures.iter().map(|curvature| curvature / (curvature + prior)).sum()
        };
        let excess = |prior: f64| prior * squares - determined(prior);
        let decades = [*DECADES.start(), *DECADES.end()].map(f64::from);
        Ok(10f64.powf(bisect(decades, |decade| excess(10f64.powf(decade)))))
    }
}

/// The predictions for some rows under one precision.
struct Rung {
    precision: f64,
    trials: Trials,
}

/// The same under each precision, from the lowest up.
pub(super) struct Sweep {
    rungs: Vec<Rung>,
}

impl Sweep {
    pub(super) fn new(point: &Snapshot) -> Self {
        let steps = PER_DECADE * DECADES.start()..=PER_DECADE * DECADES.end();
        let precisions = steps.map(|step| 10f64.powf(f64::from(step) / f64::from(PER_DECADE)));
        let rungs = precisions.map(|precision| Rung { precision, trials: Trials::new(point) });
        Self { rungs: rungs.collect() }
    }

    /// In the eigenvectors of the curvature, each precision's variances are one product.
    pub(super) fn add(
        &mut self,
        device: &Device,
        subnetwork: &Subnetwork,
        data: &Dataset,
    ) -> Result<()> {
        let Subnetwork { point, indices, .. } = subnetwork;
        let eigen =
            subnetwork.shifted_curvature().self_adjoint_eigen(Side::Lower).map_err(failed)?;
        let inverses = Mat::from_fn(indices.len(), self.rungs.len(), |i, j| {
            ((eigen.S()[i] - 1.0).max(0.0) + self.rungs[j].precision).recip()
        });
        let width = point.outputs();
        let targets = targets_of(point, data)?;
        linearise(device, point, indices, data, |first, outputs, rows| {
            let mut turned = rows.transpose() * eigen.U();
            turned.col_iter_mut().flat_map(|col| col.iter_mut()).for_each(|value| *value *= *value);
            let variances = turned * &inverses;
            for (column, Rung { trials, .. }) in self.rungs.iter_mut().enumerate() {
                let of_rows =
                    outputs.chunks(width).zip(variances.col_as_slice(column).chunks(width));
                for ((outputs, variances), target) in of_rows.zip(&targets[first..]) {
                    if point.likelihood.loss() == Loss::SquaredError {
                        trials.add_row(target.clone(), outputs.into(), variances.into());
                    } else {
                        let logits = probit(outputs, variances).map(|logit| logit as f32);
                        trials.add_row(target.clone(), logits.collect(), Vec::new());
                    }
                }
            }
            Ok(())
        })
    }

    /// Adds each fold's rows, under a model that is trained as `model` was, without them.
    pub(super) fn add_refits(
        &mut self,
        device: &Device,
        model: &Snapshot,
        data: &Dataset,
        choose: &dyn Fn(&Snapshot, &Dataset) -> Result<Vec<u32>>,
    ) -> Result<()> {
        let Some(Unseen::Refit { config, temperature }) = model.unseen_rows_of(data) else {
            return Ok(());
        };
        let config = TrainConfig::deserialize(config).map_err(|error| {
            Error::Invalid(format!("the model's training settings are corrupt: {error}"))
        })?;
        let start = model.untrained(config.seed)?;
        for fold in Fold::all(data)? {
            let mut refitted = fold.train(device, &start, &config)?;
            Calibration::Temperature(*temperature).apply(&mut refitted);
            refitted.likelihood = model.likelihood.clone();
            let indices = choose(&refitted, &fold.fitted)?;
            let subnetwork =
                Subnetwork::new(device, refitted.point_estimate()?, indices, &fold.fitted)?;
            self.add(device, &subnetwork, &fold.unseen)?;
        }
        Ok(())
    }

    pub(super) fn rows(&self) -> usize {
        self.rungs[0].trials.rows()
    }

    /// The best precision for unseen rows, and its calibration.
    pub(super) fn best(&self, most_likely: f64) -> (f64, Calibration) {
        let mut best = (most_likely, Calibration::Temperature(1.0));
        let mut least_cost = f64::INFINITY;
        for Rung { precision, trials } in &self.rungs {
            let calibration = trials.calibration();
            let decades = (precision / most_likely).log10().abs();
            let cost =
                mean(trials.nlls(&calibration)) + DECADE_COST * decades / trials.rows() as f64;
            if cost < least_cost {
                least_cost = cost;
                best = (*precision, calibration);
            }
        }
        best
    }
}

/// The lowest precision from `most_likely` on that does the training rows no harm.
pub(super) fn harmless(
    device: &Device,
    subnetwork: &Subnetwork,
    data: &Dataset,
    most_likely: f64,
) -> Result<f64> {
    let rows = (0..data.examples() as u32).step_by(data.examples().div_ceil(CHECKED_ROWS));
    let mut sweep = Sweep::new(&subnetwork.point);
    sweep.add(device, subnetwork, &data.select(&Vec::from_iter(rows))?)?;
    let nll = |rung: &Rung| mean(rung.trials.nlls(&rung.trials.as_it_is()));
    // The narrowest prior stands for the point estimate.
    let narrowest = &sweep.rungs[sweep.rungs.len() - 1];
    let allowed = nll(narrowest) + HARMLESS_RISE;
    let widest = sweep.rungs.iter().rev().take_while(|rung| nll(rung) <= allowed).last();
    Ok(widest.unwrap_or(narrowest).precision.max(most_likely))
}
