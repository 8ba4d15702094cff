//! From a trained model to what is left of it.

use super::{Pruned, PrunedLayer, Weights};
use crate::nn::selection::{Part, Selection, boundaries};
use crate::nn::{Method, Parameters, Provenance, Snapshot, Spec};
use crate::reference::formulas::activate;
use crate::{MAX_DIMENSION, Result};

/// What a sparse weight costs against a dense one: it needs an index, and a load of its own for
/// each multiplication, and the CPU's dense kernels skip zeros too. Measured at a large batch.
const SPARSE_COST: usize = 7;

/// What a dense layer costs beyond its weights, counted in them. It ends a chain of sparse layers,
/// so its input and its output go through memory.
const DENSE_OVERHEAD: usize = 32;

impl Weights {
    /// The storage that should run faster.
    fn cheapest(spec: &Spec, dense: Vec<f32>) -> Self {
        let ([outputs, depth], kept) =
            (spec.weights(), dense.iter().filter(|&&value| value != 0.0).count());
        if SPARSE_COST * kept > dense.len() + DENSE_OVERHEAD * (outputs + depth)
            || kept > MAX_DIMENSION
        {
            return Self::Dense(dense);
        }
        let (mut offsets, mut columns, mut values) =
            (vec![0], Vec::with_capacity(kept), Vec::with_capacity(kept));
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

/// Adds the units of one layer that have no weight left to the next one's bias.
fn fold_constants((spec, own): &(Spec, Parameters), (next, after): &mut (Spec, Parameters)) {
    let ([units, depth], width) = (spec.weights(), next.weights()[1]);
    // At a padded border a constant meets fewer weights, and dilation can leave a pooling window
    // with padding alone.
    let padded = next.convolution().is_some_and(|of| of.window.padding != [0; 2]);
    if spec.pool.is_some_and(|pool| pool.padding != [0; 2] && pool.dilation != [1; 2]) {
        return;
    }
    for ((unit, weights), &bias) in
        own.theta.chunks(depth).enumerate().zip(own.bias.iter().flatten())
    {
        let constant = activate(spec.activation, bias.into());
        if weights.iter().any(|&weight| weight != 0.0) || padded && constant != 0.0 {
            continue;
        }
        for (row, bias) in after.theta.chunks_mut(width).zip(after.bias.iter_mut().flatten()) {
            let outgoing = &mut row[unit * (width / units)..][..width / units];
            *bias +=
                (constant * outgoing.iter().map(|&weight| f64::from(weight)).sum::<f64>()) as f32;
            outgoing.fill(0.0);
        }
    }
}

impl Pruned {
    /// Drops a model's pruned weights, then every input, unit and channel that no longer reaches the
    /// output, and folds constant units into the next bias. Its outputs stay those of the model's
    /// mean. Each layer's own threshold applies.
    pub fn new(model: &Snapshot) -> Result<Self> {
        model.check()?;
        let plain = |(spec, own): &(Spec, Parameters)| {
            let bias = Some(own.bias.clone().unwrap_or_else(|| vec![0.0; spec.weights()[0]]));
            let spec_of_mean =
                Spec { method: Method::Dense, bias: true, pruning: <_>::default(), ..*spec };
            (
                spec_of_mean,
                Parameters { theta: own.masked(spec), spread: None, bias, bias_spread: None },
            )
        };
        let mut layers: Vec<_> = model.layers.iter().map(plain).collect();
        let specs: Vec<_> = layers.iter().map(|(spec, _)| *spec).collect();
        let (all, mut kept) = (boundaries(&specs), Selection::everything(&specs));
        for index in (1..layers.len()).filter(|&index| !all[index].fixed) {
            let (before, after) = layers.split_at_mut(index);
            fold_constants(&before[index - 1], &mut after[0]);
        }
        for index in (0..layers.len()).rev().filter(|&index| !all[index].fixed) {
            let (theta, width) = (&layers[index].1.theta, specs[index].weights()[1]);
            let (run, mut used) = (width / all[index].units, vec![false; all[index].units]);
            for &row in &kept.0[index + 1] {
                for (used, weights) in
                    used.iter_mut().zip(theta[row * width..][..width].chunks(run))
                {
                    *used |= weights.iter().any(|&weight| weight != 0.0);
                }
            }
            // A layer cannot have no input, so one that needs none keeps its first, with no weights.
            if !used.contains(&true) {
                used[0] = true;
                layers[..index]
                    .iter_mut()
                    .rev()
                    .take(1)
                    .for_each(|(_, before)| before.theta.fill(0.0));
            }
            kept.0[index].retain(|&unit| used[unit]);
        }
        let shrink = |(part, (_, full)): (&Part, (Spec, Parameters))| {
            let Parameters { theta, bias, .. } = part.take(full);
            PrunedLayer {
                spec: part.small,
                original: part.full.weights(),
                weights: Weights::cheapest(&part.small, theta),
                bias: bias.unwrap_or_default(),
            }
        };
        Self {
            features: specs[0].inputs(),
            inputs: kept.features(&specs).into_iter().map(|feature| feature as u32).collect(),
            layers: kept.parts(&specs).iter().zip(layers).map(shrink).collect(),
            preprocessing: model.preprocessing.clone(),
            likelihood: model.likelihood.clone(),
            provenance: model.provenance.clone().map(|full| Provenance { unseen: None, ..full }),
        }
        .checked()
    }
}
