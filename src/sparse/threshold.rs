//! Choosing the threshold.

use serde::Serialize;

use super::{Compact, Pruned};
use crate::error::require;
use crate::nn::Snapshot;
use crate::reference::formulas::log_alpha;
use crate::{Dataset, Device, Result, Threshold};

/// The `log_alpha` of every weight of Sparse VD in a model, in rising order. That of a zero weight
/// is +∞.
#[derive(Clone, Debug)]
pub struct LogAlphas(Vec<f32>);

impl LogAlphas {
    /// It fails if no layer is of Sparse VD.
    pub fn of(model: &Snapshot) -> Result<Self> {
        let layers = model.layers.iter().filter(|(spec, _)| spec.method.meaning().prunes);
        let weights =
            layers.flat_map(|(_, layer)| layer.theta.iter().zip(layer.spread.iter().flatten()));
        let mut values: Vec<_> = weights
            .map(|(&theta, &spread)| log_alpha(theta.into(), spread.into()) as f32)
            .collect();
        require!(
            !values.is_empty(),
            "only Sparse VD has a threshold, and this model has no such layer"
        );
        values.sort_unstable_by(f32::total_cmp);
        Ok(Self(values))
    }

    /// How many lie below a value.
    pub fn below(&self, log_alpha: f32) -> usize {
        self.0.partition_point(|&value| value < log_alpha)
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The threshold that prunes this fraction of the weights, or as little more as it can.
    pub fn threshold_for(&self, sparsity: f64) -> Result<Threshold> {
        require!((0.0..=1.0).contains(&sparsity), "a sparsity must be 0 to 1, not {sparsity}");
        let kept = ((1.0 - sparsity) * self.count() as f64) as usize;
        let first_pruned = self.0.get(kept).map_or(f32::INFINITY, |&value| value);
        // Half way to the last kept weight leaves room for rounding.
        let last_kept =
            self.below(first_pruned).checked_sub(1).map_or(f32::NEG_INFINITY, |last| self.0[last]);
        let [low, high] =
            [last_kept, first_pruned].map(|value| value.clamp(-Threshold::LIMIT, Threshold::LIMIT));
        Threshold::new(0.5 * (low + high))
    }
}

impl Snapshot {
    /// Sets every layer's threshold.
    pub fn set_threshold(&mut self, threshold: Threshold) {
        self.layers.iter_mut().for_each(|(spec, _)| spec.pruning.threshold = threshold);
    }
}

/// How a model fares when it is pruned at one threshold.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct SweepPoint {
    /// The threshold.
    pub threshold: Threshold,
    /// All weights over those that are left.
    pub compression: f64,
    /// As in [`Scores`](crate::train::Scores).
    pub error: f64,
    /// The negative log-likelihood.
    pub nll: f64,
}

/// Prunes a model at each threshold, and scores it on validation data.
pub fn sweep(
    device: &Device,
    model: &Snapshot,
    data: &Dataset,
    thresholds: &[Threshold],
) -> Result<Vec<SweepPoint>> {
    let mut model = model.clone();
    let point = |&threshold: &Threshold| {
        model.set_threshold(threshold);
        let mut compact = Compact::new(device, Pruned::new(&model)?)?;
        let scores = compact.evaluate(data)?;
        let compression = compact.model().summary().compression();
        Ok(SweepPoint { threshold, compression, error: scores.error, nll: scores.nll })
    };
    thresholds.iter().map(point).collect()
}
