//! Trying many prior precisions at once.

use std::ops::RangeInclusive;

use faer::{Mat, Side};

use super::gaussian::probit;
use super::{Curvature, Linearised, failed};
use crate::data::Targets;
use crate::error::require;
use crate::uncertainty::calibration::{Calibration, Trials, mean, target_rows};
use crate::{Dataset, Likelihood, Loss, Result};

/// The range in which the precision is tuned, in powers of ten, and the values tried in each.
pub(super) const DECADES: RangeInclusive<i32> = -4..=8;
const PER_DECADE: i32 = 3;
/// Unseen rows must gain this many nats, in all, for each decade from the marginal likelihood's choice.
const DECADE_COST: f64 = 0.3;
/// Without unseen rows, the posterior may raise the training rows' NLL by this much.
const HARMLESS_RISE: f64 = 0.01;

fn precisions() -> impl Iterator<Item = f64> {
    let steps = PER_DECADE * DECADES.start()..=PER_DECADE * DECADES.end();
    steps.map(|step| 10f64.powf(f64::from(step) / f64::from(PER_DECADE)))
}

/// A curvature's eigenvectors, in which each precision's variances are one product.
#[derive(Debug)]
pub struct Spectrum {
    vectors: Mat<f64>,
    /// The posterior's variance along each vector, with a column for each precision.
    variances: Mat<f64>,
}

impl Spectrum {
    /// Decomposes it.
    pub fn of(curvature: &Curvature) -> Result<Self> {
        // The eigensolver may not converge on many eigenvalues of 0.
        let eigen = curvature.plus_prior(1.0)?.self_adjoint_eigen(Side::Lower).map_err(failed)?;
        let precisions = Vec::from_iter(precisions());
        let variances = Mat::from_fn(curvature.size(), precisions.len(), |i, j| {
            ((eigen.S()[i] - 1.0).max(0.0) + precisions[j]).recip()
        });
        Ok(Self { vectors: eigen.U().to_owned(), variances })
    }
}

/// The predictions for some rows under one precision.
struct Rung {
    precision: f64,
    trials: Trials,
}

/// The predictions for some rows under each precision, from the lowest up.
pub struct Sweep {
    likelihood: Likelihood,
    width: usize,
    rungs: Vec<Rung>,
}

impl Sweep {
    /// [`harmless`](Self::harmless) needs no more training rows than this.
    pub const CHECKED_ROWS: usize = 3000;

    /// For a network with this many outputs.
    pub fn new(likelihood: &Likelihood, width: usize) -> Self {
        let rung = |precision| Rung { precision, trials: Trials::of(likelihood, width) };
        Self { likelihood: likelihood.clone(), width, rungs: precisions().map(rung).collect() }
    }

    /// Adds a batch, whose targets are in the outputs' units.
    pub fn add(&mut self, spectrum: &Spectrum, batch: &Linearised, targets: Targets) -> Result<()> {
        batch.check(spectrum.vectors.nrows(), self.width)?;
        require!(batch.outputs.iter().all(|y| y.is_finite()), "the network's outputs overflow");
        let data = Dataset::of_targets(batch.outputs.len() / self.width, targets)?;
        let targets = target_rows(&data, &self.likelihood, self.width, None)?;
        self.add_rows(spectrum, batch, &targets);
        Ok(())
    }

    pub(in crate::uncertainty) fn add_rows(
        &mut self,
        spectrum: &Spectrum,
        batch: &Linearised,
        targets: &[Vec<f32>],
    ) {
        let mut turned = batch.gradients.transpose() * &spectrum.vectors;
        turned.col_iter_mut().flat_map(|col| col.iter_mut()).for_each(|value| *value *= *value);
        let variances = turned * &spectrum.variances;
        for (column, Rung { trials, .. }) in self.rungs.iter_mut().enumerate() {
            let variances = variances.col_as_slice(column).chunks(self.width);
            let of_rows = batch.outputs.chunks(self.width).zip(variances);
            for ((outputs, variances), target) in of_rows.zip(targets) {
                if self.likelihood.loss() == Loss::SquaredError {
                    trials.add_row(target.clone(), outputs.into(), variances.into());
                } else {
                    let logits = probit(outputs, variances).map(|logit| logit as f32);
                    trials.add_row(target.clone(), logits.collect(), Vec::new());
                }
            }
        }
    }

    /// The rows so far.
    pub fn rows(&self) -> usize {
        self.rungs[0].trials.rows()
    }

    /// If its rows are unseen ones: the best precision, and its calibration. `most_likely` is
    /// [`Curvature::most_likely_precision`].
    pub fn best(&self, most_likely: f64) -> (f64, Calibration) {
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

    /// If they are training rows: the lowest precision from `most_likely` on that does them no harm.
    pub fn harmless(&self, most_likely: f64) -> f64 {
        let nll = |rung: &Rung| mean(rung.trials.nlls(&rung.trials.as_it_is()));
        // The narrowest prior stands for the point estimate.
        let narrowest = &self.rungs[self.rungs.len() - 1];
        let allowed = nll(narrowest) + HARMLESS_RISE;
        let widest = self.rungs.iter().rev().take_while(|rung| nll(rung) <= allowed).last();
        widest.unwrap_or(narrowest).precision.max(most_likely)
    }
}
