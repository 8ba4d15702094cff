//! Pruned layers, as the dense ones that they stand for.

use super::products::Map;
use super::units::winner;
use super::{Matrix, formulas};
use crate::Precision;
use crate::ops::{SparseForward, SparseLayer};

fn weights(layer: &SparseLayer<'_>) -> Matrix {
    let [offsets, columns, values] = [layer.offsets, layer.columns, layer.values].map(Matrix::read);
    let [outputs, depth] = layer.convolution.weights();
    let mut dense = vec![0.0; outputs * depth];
    for n in 0..outputs {
        for at in offsets[[0, n]] as usize..values.shape()[1].min(offsets[[0, n + 1]] as usize) {
            dense[n * depth + (columns[[0, at]] as usize).min(depth - 1)] += values[[0, at]];
        }
    }
    Matrix::from_fn([outputs, depth], |n, k| dense[n * depth + k])
}

pub(super) fn forward(op: SparseForward<'_>) {
    let mut x = Matrix::read(op.x);
    let [batch, width] = op.x.shape();
    if let Some(inputs) = op.inputs.map(Matrix::read) {
        x = Matrix::from_fn([batch, inputs.shape()[1]], |b, j| {
            x[[b, (inputs[[0, j]] as usize).min(width - 1)]]
        });
    }
    for layer in op.layers {
        let sums = Map { convolution: Some(layer.convolution), precision: Precision::F32 }
            .apply(&x, &weights(layer));
        let bias = Matrix::read(layer.bias);
        let positions = layer.convolution.positions();
        x = Matrix::from_fn(sums.shape(), |b, j| {
            formulas::activate(layer.activation, sums[[b, j]] + bias[[0, j / positions]])
        });
        if let Some(pooling) = layer.pooling() {
            let pooled =
                |b, j| winner(pooling, x.row(b), j).map_or(f64::NEG_INFINITY, |best| x[[b, best]]);
            x = Matrix::from_fn([batch, layer.output().iter().product()], pooled);
        }
    }
    x.write(op.y);
}
