//! Dropout, activations, pooling and the losses.

use super::{Matrix, fill, formulas};
use crate::Noise;
use crate::ops::{
    Activate, ActivateBackward, AveragePool, AveragePoolBackward, Dropout, DropoutBackward, Loss,
    Mask, MaxPool, MaxPoolBackward, Pooling, Score,
};

/// Each value's factor, and the `log_alpha` behind a learned one.
fn factors(mask: Mask<'_>, noise: Noise, shape: [usize; 2]) -> [Matrix; 2] {
    let given =
        if let Mask::Learned { log_alpha } = mask { Some(Matrix::read(log_alpha)) } else { None };
    let log_alpha = Matrix::from_fn(shape, |_, j| {
        given.as_ref().map_or(0.0, |all| all[[0, j / (shape[1] / all.shape()[1])]])
    });
    let gaussian = |alpha: f64, i, j| 1.0 + alpha.sqrt() * formulas::normal(noise, i, j);
    let factors = Matrix::from_fn(shape, |i, j| match mask {
        Mask::Binary { rate } => {
            let dropped = (f64::from(rate) * 65536.0).round();
            f64::from(f64::from(formulas::mask_bits(noise, i, j)) >= dropped)
                / (1.0 - dropped / 65536.0)
        }
        Mask::Gaussian { rate } => gaussian(f64::from(rate) / (1.0 - f64::from(rate)), i, j),
        Mask::Learned { .. } => gaussian(formulas::hold(log_alpha[[i, j]]).exp(), i, j),
    });
    [factors, log_alpha]
}

pub(super) fn dropout(op: Dropout<'_>) {
    let [factors, _] = factors(op.mask, op.noise, op.x.shape());
    Matrix::read(op.x).zip(&factors, |x, factor| x * factor).write(op.y);
}

pub(super) fn dropout_backward(op: DropoutBackward<'_>) {
    let [factors, log_alpha] = factors(op.mask, op.noise, op.x.shape());
    let [x, g] = [op.x, op.g].map(Matrix::read);
    fill(op.dx, |i, j| {
        formulas::activate_backward(op.input_activation, x[[i, j]], g[[i, j]] * factors[[i, j]])
    });
    if let Some(shares) = op.shares {
        fill(shares, |i, j| {
            formulas::gate(log_alpha[[i, j]], g[[i, j]] * x[[i, j]] * (factors[[i, j]] - 1.0) / 2.0)
        });
    }
}

pub(super) fn activate(op: Activate<'_>) {
    let x = Matrix::read(op.x);
    fill(op.y, |i, j| formulas::activate(op.activation, x[[i, j]]));
}

pub(super) fn activate_backward(op: ActivateBackward<'_>) {
    let [x, g] = [op.x, op.g].map(Matrix::read);
    fill(op.dx, |i, j| formulas::activate_backward_at(op.activation, x[[i, j]], g[[i, j]]));
}

/// The places in an image that an output's window covers.
fn window_of(pooling: &Pooling, output: usize) -> impl Iterator<Item = usize> {
    let [_, height, width] = pooling.input;
    let [_, down, across] = pooling.output();
    let plane = output / (down * across) * height * width;
    pooling.covered([output / across % down, output % across]).map(move |place| plane + place)
}

pub(super) fn average_pool(op: AveragePool<'_>) {
    let x = Matrix::read(op.x);
    let taps = op.pooling.window.taps() as f64;
    fill(op.y, |i, j| window_of(&op.pooling, j).map(|place| x[[i, place]]).sum::<f64>() / taps);
}

pub(super) fn average_pool_backward(op: AveragePoolBackward<'_>) {
    let g = Matrix::read(op.g);
    let taps = op.pooling.window.taps() as f64;
    let mut dx = vec![vec![0.0; op.dx.width()]; op.dx.height()];
    for (i, dx) in dx.iter_mut().enumerate() {
        for (j, g) in g.row(i).iter().enumerate() {
            window_of(&op.pooling, j).for_each(|place| dx[place] += g / taps);
        }
    }
    fill(op.dx, |i, j| dx[i][j]);
}

/// The input that wins an output's window. Dilation can leave a window with padding alone.
pub(super) fn winner(pooling: Pooling, image: &[f64], output: usize) -> Option<usize> {
    window_of(&pooling, output).reduce(|best, next| {
        if image[next] > image[best] || image[next].is_nan() { next } else { best }
    })
}

pub(super) fn max_pool(op: MaxPool<'_>) {
    let x = Matrix::read(op.x);
    fill(op.y, |i, j| {
        winner(op.pooling, x.row(i), j).map_or(f64::NEG_INFINITY, |best| x[[i, best]])
    });
}

pub(super) fn max_pool_backward(op: MaxPoolBackward<'_>) {
    let [x, g] = [op.x, op.g].map(Matrix::read);
    let mut dx = vec![vec![0.0; x.shape()[1]]; x.shape()[0]];
    for (i, dx) in dx.iter_mut().enumerate() {
        for (j, g) in g.row(i).iter().enumerate() {
            winner(op.pooling, x.row(i), j).into_iter().for_each(|best| dx[best] += g);
        }
    }
    fill(op.dx, |i, j| dx[i][j]);
}

pub(super) fn score(op: Score<'_>) {
    let [outputs, targets] = [op.outputs, op.targets].map(Matrix::read);
    let log_variance = op.noise.as_ref().map(|noise| Matrix::read(noise.log_variance));
    let width = outputs.shape()[1];
    // A row's shares of its loss, its error, and the gradients of its outputs and their noise.
    let terms = |i: usize| -> Vec<[f64; 4]> {
        let row = outputs.row(i);
        let total = formulas::log_sum_exp(row);
        let best = (0..width).fold(0, |best, j| if row[j] > row[best] { j } else { best });
        let term = |(j, &y): (usize, &f64)| match op.loss {
            Loss::CrossEntropy => {
                let label = targets[[i, 0]] as usize;
                let loss = if j == 0 { total - row.get(label).unwrap_or(&f64::NAN) } else { 0.0 };
                [
                    loss,
                    f64::from(j == 0 && best != label),
                    (y - total).exp() - f64::from(j == label),
                    0.0,
                ]
            }
            Loss::Bernoulli => {
                let target = targets[[i, j]];
                let error = f64::from((y > 0.0) != (target > 0.5)) / width as f64;
                [formulas::softplus(y) - y * target, error, formulas::sigmoid(y) - target, 0.0]
            }
            Loss::SquaredError => {
                let residual = y - targets[[i, j]];
                let log = log_variance.as_ref().map(|log| log[[0, j]]);
                let square = residual * residual;
                let variance = log.map_or(1.0, f64::exp);
                let constant = log.map_or(0.0, |log| log + std::f64::consts::TAU.ln());
                [
                    0.5 * (square / variance + constant),
                    square,
                    residual / variance,
                    0.5 * (1.0 - square / variance),
                ]
            }
        };
        row.iter().enumerate().map(term).collect()
    };
    let rows: Vec<_> = (0..outputs.shape()[0]).map(terms).collect();
    fill(op.scores, |i, j| rows[i].iter().map(|terms| terms[j]).sum());
    let Some((factor, gradient)) = op.gradient else { return };
    fill(gradient, |i, j| f64::from(factor) * rows[i][j][2]);
    if let Some(shares) = op.noise.and_then(|noise| noise.shares) {
        fill(shares, |i, j| f64::from(factor) * rows[i][j][3]);
    }
}
