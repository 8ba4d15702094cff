//! Pruned layers, as the dense ones that they stand for.

use super::products::Map;
use super::units::winner;
use super::{Matrix, formulas};
use crate::Precision;
use crate::ops::{ImageLayout, SparseForward, SparseLayer};

fn weights(layer: &SparseLayer<'_>, layout: ImageLayout) -> Matrix {
    let [offsets, columns, values] = [layer.offsets, layer.columns, layer.values].map(Matrix::read);
    let [outputs, depth] = layer.convolution.weights();
    let mut dense = vec![0.0; outputs * depth];
    for n in 0..outputs {
        for at in offsets[[0, n]] as usize..values.shape()[1].min(offsets[[0, n + 1]] as usize) {
            dense[n * depth + (columns[[0, at]] as usize).min(depth - 1)] += values[[0, at]];
        }
    }
    let taps = layer.convolution.window.taps();
    Matrix::from_fn([outputs, depth], |n, k| {
        let [channel, tap] = layout.coordinates(k, depth / taps, taps);
        dense[n * depth + channel * taps + tap]
    })
}

pub(super) fn forward(op: SparseForward<'_>, layout: ImageLayout) {
    let mut x = Matrix::read(op.x);
    let [batch, width] = op.x.shape();
    if let Some(inputs) = op.inputs.map(Matrix::read) {
        x = Matrix::from_fn([batch, inputs.shape()[1]], |b, j| {
            x[[b, (inputs[[0, j]] as usize).min(width - 1)]]
        });
    }
    for layer in op.layers {
        let map = Map { convolution: Some(layer.convolution), precision: Precision::F32, layout };
        let sums = map.apply(&x, &weights(layer, layout));
        let bias = Matrix::read(layer.bias);
        x = Matrix::from_fn(sums.shape(), |b, j| {
            formulas::activate(layer.activation, sums[[b, j]] + bias[[0, map.output_at(j)[0]]])
        });
        if let Some(pooling) = layer.pooling() {
            let pooled =
                |b, j| winner(pooling, x.row(b), j).map_or(f64::NEG_INFINITY, |best| x[[b, best]]);
            x = Matrix::from_fn([batch, layer.output().iter().product()], pooled);
        }
    }
    x.write(op.y);
}
