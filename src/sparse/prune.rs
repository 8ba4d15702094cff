//! From a trained model to what is left of it.

use super::cost::is_best_sparse_in_a_model;
use super::{Pruned, PrunedLayer, Weights};
use crate::nn::selection::{Part, Selection, boundaries};
use crate::nn::{Method, Parameters, Provenance, Snapshot, Spec};
use crate::reference::formulas::activate;
use crate::{MAX_DIMENSION, Result};

impl Weights {
    /// The storage that should run faster.
    fn cheapest(spec: &Spec, dense: Vec<f32>) -> Self {
        let depth = spec.depth();
        let kept = dense.iter().filter(|&&value| value != 0.0).count();
        if !is_best_sparse_in_a_model(spec, kept) || kept > MAX_DIMENSION {
            return Self::Dense(dense);
        }
        let mut offsets = vec![0];
        let mut columns = Vec::with_capacity(kept);
        let mut values = Vec::with_capacity(kept);
        for row in dense.chunks(depth) {
            for (column, &value) in (0..).zip(row).filter(|(_, value)| **value != 0.0) {
                columns.push(column);
                values.push(value);
            }
            offsets.push(values.len() as u32);
        }
        Self::Sparse { offsets, columns, values }
    }
}

/// A layer's pruned mean, at its full size. It always has a bias.
struct MeanLayer {
    spec: Spec,
    weights: Vec<f32>,
    bias: Vec<f32>,
}

impl MeanLayer {
    fn of(spec: &Spec, parameters: &Parameters) -> Self {
        Self {
            spec: Spec { method: Method::Dense, bias: true, pruning: <_>::default(), ..*spec },
            weights: parameters.masked(spec),
            bias: parameters.bias.clone().unwrap_or_else(|| vec![0.0; spec.out_channels()]),
        }
    }

    /// Adds its units that have no weight left to the next layer's bias.
    fn fold_constants_into(&self, next: &mut Self) {
        if !self.spec.pools_constants_unchanged() {
            return;
        }
        // At a padded border a constant meets fewer weights.
        let is_padded = next.spec.convolution().is_some_and(|conv| conv.window.padding != [0; 2]);
        let columns_each = next.spec.depth() / self.spec.out_channels();
        for (unit, incoming) in self.weights.chunks(self.spec.depth()).enumerate() {
            let constant = activate(self.spec.activation, self.bias[unit].into());
            if incoming.iter().any(|&weight| weight != 0.0) || is_padded && constant != 0.0 {
                continue;
            }
            for (row, bias) in next.weights.chunks_mut(next.spec.depth()).zip(&mut next.bias) {
                let outgoing = &mut row[unit * columns_each..][..columns_each];
                let total: f64 = outgoing.iter().map(|&weight| f64::from(weight)).sum();
                *bias += (constant * total) as f32;
                outgoing.fill(0.0);
            }
        }
    }

    /// Whether each of the `units` of its input has a weight in one of these rows.
    fn inputs_used_by(&self, rows: &[usize], units: usize) -> Vec<bool> {
        let depth = self.spec.depth();
        let mut is_used = vec![false; units];
        for row in rows {
            let by_unit = self.weights[row * depth..][..depth].chunks(depth / units);
            for (is_used, weights) in is_used.iter_mut().zip(by_unit) {
                *is_used |= weights.iter().any(|&weight| weight != 0.0);
            }
        }
        is_used
    }

    fn shrink(self, part: &Part) -> PrunedLayer {
        let bias = Some(self.bias);
        let small =
            part.take(Parameters { theta: self.weights, spread: None, bias, bias_spread: None });
        PrunedLayer {
            spec: part.small,
            original: part.full.weights(),
            weights: Weights::cheapest(&part.small, small.theta),
            bias: small.bias.unwrap_or_default(),
        }
    }
}

impl Pruned {
    /// Drops a model's pruned weights, then every input, unit and channel that no longer reaches the
    /// output, and folds constant units into the next bias. Its outputs stay those of the model's
    /// mean. Each layer's own threshold applies.
    pub fn new(model: &Snapshot) -> Result<Self> {
        model.check()?;
        let layers = model.layers.iter().map(|(spec, parameters)| MeanLayer::of(spec, parameters));
        let mut layers = Vec::from_iter(layers);
        let specs = Vec::from_iter(layers.iter().map(|layer| layer.spec));
        let boundaries = boundaries(&specs);
        let has_free_input = |&index: &usize| !boundaries[index].fixed;

        for index in (1..layers.len()).filter(has_free_input) {
            let (earlier, later) = layers.split_at_mut(index);
            earlier[index - 1].fold_constants_into(&mut later[0]);
        }

        let mut kept = Selection::everything(&specs);
        for index in (0..layers.len()).rev().filter(has_free_input) {
            let live_outputs = &kept.boundaries[index + 1];
            let mut is_used = layers[index].inputs_used_by(live_outputs, boundaries[index].units);
            // A layer cannot have no input, so one that needs none keeps its first, with no weights.
            if !is_used.contains(&true) {
                is_used[0] = true;
                if let Some(previous) = layers[..index].last_mut() {
                    previous.weights.fill(0.0);
                }
            }
            kept.boundaries[index].retain(|&unit| is_used[unit]);
        }

        let parts = kept.parts(&specs);
        Self {
            features: model.inputs(),
            inputs: kept.features(&specs).into_iter().map(|feature| feature as u32).collect(),
            layers: layers
                .into_iter()
                .zip(&parts)
                .map(|(layer, part)| layer.shrink(part))
                .collect(),
            preprocessing: model.preprocessing.clone(),
            likelihood: model.likelihood.clone(),
            provenance: model.provenance.clone().map(|full| Provenance { unseen: None, ..full }),
        }
        .checked()
    }
}
