//! The directions in a network's outputs that are pulled back to its weights.

use crate::{Likelihood, Loss};

/// For each output, the direction that has this multiple of it alone.
pub(in crate::uncertainty) fn axes(
    rows: usize,
    width: usize,
    length: impl Fn(usize) -> f64,
) -> Vec<Vec<f32>> {
    let axis = |j| {
        (0..rows * width).map(|at| if at % width == j { length(at) as f32 } else { 0.0 }).collect()
    };
    (0..width).map(axis).collect()
}

/// Directions whose outer products add up to each row's Hessian of the loss by the outputs.
/// Each is a matrix like `outputs`, which has rows of this `width`.
pub fn hessian_roots(likelihood: &Likelihood, width: usize, outputs: &[f32]) -> Vec<Vec<f32>> {
    let noise = likelihood.variances();
    let rows = outputs.len() / width;
    match likelihood.loss() {
        Loss::SquaredError => axes(rows, width, |at| noise[at % width].sqrt().recip()),
        Loss::Bernoulli => axes(rows, width, |at| 0.5 / (0.5 * f64::from(outputs[at])).cosh()),
        Loss::CrossEntropy => {
            // diag(p) − p·pᵀ has a Cholesky factor in closed form, and one column fewer than p.
            let mut roots = vec![vec![0.0; outputs.len()]; width - 1];
            for (row, logits) in outputs.chunks(width).enumerate() {
                let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let odds: Vec<_> =
                    logits.iter().map(|&y| (f64::from(y) - f64::from(top)).exp()).collect();
                let total = odds.iter().sum::<f64>();
                let mut after = odds[width - 1];
                for (k, root) in roots.iter_mut().enumerate().rev() {
                    let of_class = odds[k];
                    let root = &mut root[row * width..][..width];
                    // Any less cannot show beside a prior, and would fill the pass with subnormals.
                    let length = (of_class / total * (after / (of_class + after))).sqrt();
                    if length > 1e-12 {
                        root[k] = length as f32;
                        (k + 1..width).for_each(|j| root[j] = (-length * odds[j] / after) as f32);
                    }
                    after += of_class;
                }
            }
            roots
        }
    }
}
