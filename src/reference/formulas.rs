//! The maths of each value, in f64.

use std::f64::consts::TAU;

use crate::noise::{PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS};
use crate::ops::{KL_BOUND, KL_CUBIC, KL_FIT, Prior, VARIANCE_FLOOR, Variance};
use crate::{Activation, Noise, Precision, Rule, Step, Threshold};

/// The Philox4x32-10 block function (Salmon et al., 2011).
pub fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..PHILOX_ROUNDS {
        let a = u64::from(PHILOX_MULTIPLIERS[0]) * u64::from(counter[0]);
        let b = u64::from(PHILOX_MULTIPLIERS[1]) * u64::from(counter[2]);
        let a_high = (a >> 32) as u32;
        let b_high = (b >> 32) as u32;
        counter = [b_high ^ counter[1] ^ key[0], b as u32, a_high ^ counter[3] ^ key[1], a as u32];
        key = [0, 1].map(|i| key[i].wrapping_add(PHILOX_KEY_STEPS[i]));
    }
    counter
}

/// The standard normal value at a row and column.
pub fn normal(noise: Noise, row: usize, col: usize) -> f64 {
    normal_at(noise, [noise.row_offset.wrapping_add(row as u32), 0], col)
}

/// The standard normal value of one weight, in the sample for one row of the batch.
pub fn example_normal(noise: Noise, example: usize, row: usize, col: usize) -> f64 {
    normal_at(noise, [row as u32, noise.row_offset.wrapping_add(example as u32)], col)
}

/// The random sign at a row and column.
pub fn sign(noise: Noise, row: usize, col: usize) -> f64 {
    let counter = [(col >> 7) as u32, noise.row_offset.wrapping_add(row as u32), 0, noise.draw];
    let word = philox(counter, noise.key_words())[(col >> 5) & 3];
    if word >> (col & 31) & 1 == 1 { -1.0 } else { 1.0 }
}

/// The standard normal value at a row of a convolution's noise, and a channel of one group.
pub fn group_normal(noise: Noise, row: usize, group: usize, channel: usize) -> f64 {
    normal_at(noise, [row as u32, group as u32], channel)
}

/// The 16-bit uniform value of a binary mask at a row and column.
pub fn mask_bits(noise: Noise, row: usize, col: usize) -> u32 {
    let word = word_at(noise, [noise.row_offset.wrapping_add(row as u32), 0], col);
    if col % 2 == 1 { word & 0xFFFF } else { word >> 16 }
}

fn word_at(noise: Noise, [row, example]: [u32; 2], col: usize) -> u32 {
    let counter = [((col >> 5) * 4 + ((col >> 1) & 3)) as u32, row, example, noise.draw];
    philox(counter, noise.key_words())[(col >> 3) & 3]
}

fn normal_at(noise: Noise, place: [u32; 2], col: usize) -> f64 {
    let word = word_at(noise, place, col);
    let uniform = |bits: u32| (f64::from(bits) + 0.5) / 65536.0;
    let radius = (-2.0 * uniform(word >> 16).ln()).sqrt();
    let angle = TAU * uniform(word & 0xFFFF);
    radius * if col % 2 == 1 { angle.sin() } else { angle.cos() }
}

/// A draw from N(`mean`, `variance`), and its derivative `r` with respect to the variance.
pub fn sample(mean: f64, variance: f64, xi: f64) -> (f64, f64) {
    let deviation = (variance + f64::from(VARIANCE_FLOOR)).sqrt();
    (mean + deviation * xi, if variance == 0.0 { 0.0 } else { xi / (2.0 * deviation) })
}

/// An activation's value.
pub fn activate(activation: Activation, y: f64) -> f64 {
    match activation {
        Activation::Relu if y < 0.0 => 0.0,
        Activation::Relu | Activation::Identity => y,
        Activation::Tanh => y.tanh(),
        Activation::Gelu => y * normal_cdf(y),
    }
}

fn normal_cdf(x: f64) -> f64 {
    0.5 * libm::erfc(-x / std::f64::consts::SQRT_2)
}

/// A gradient times any activation's derivative at `input`.
pub fn activate_backward_at(activation: Activation, input: f64, gradient: f64) -> f64 {
    if activation != Activation::Gelu {
        return activate_backward(activation, activate(activation, input), gradient);
    }
    let density = (-0.5 * input * input).exp() / std::f64::consts::TAU.sqrt();
    gradient * (normal_cdf(input) + input * density)
}

/// A gradient times the activation's derivative at the point where its value is `output`. That is
/// NaN unless the activation is [fusable](Activation::is_fusable).
pub fn activate_backward(activation: Activation, output: f64, gradient: f64) -> f64 {
    match activation {
        Activation::Relu if output <= 0.0 => 0.0,
        Activation::Relu | Activation::Identity => gradient,
        Activation::Tanh => gradient * (1.0 - output * output),
        Activation::Gelu => f64::NAN,
    }
}

/// `log(σ²/θ²)`, which is +∞ at `theta` = 0.
pub fn log_alpha(theta: f64, log_sigma2: f64) -> f64 {
    log_sigma2 - 2.0 * theta.abs().ln()
}

/// Whether the mask removes a weight. A NaN is never pruned, so that it shows in the loss.
pub fn is_pruned(theta: f64, log_sigma2: f64, mask: Option<Threshold>) -> bool {
    mask.is_some_and(|threshold| log_alpha(theta, log_sigma2) >= f64::from(threshold.log_alpha()))
}

/// `1/(1 + exp(−x))`
pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `log(1 + exp(x))`
pub fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// A tied `log_alpha` as it counts: at most 0.
pub fn hold(log_alpha: f64) -> f64 {
    if log_alpha > 0.0 { 0.0 } else { log_alpha }
}

/// The gradient that reaches a tied `log_alpha`. Past its limit, only one that leads back does.
pub fn gate(log_alpha: f64, gradient: f64) -> f64 {
    if log_alpha > 0.0 && gradient < 0.0 { 0.0 } else { gradient }
}

/// One weight's parameters.
#[derive(Clone, Copy, Debug)]
pub struct Weight {
    /// The mean.
    pub theta: f64,
    /// What sets the variance.
    pub spread: f64,
    /// How.
    pub variance: Variance,
}

impl Weight {
    /// A `theta` and `log_sigma2` with the same `log_alpha`, and the derivative of the latter with
    /// respect to the spread. They are the weight's own, unless its variance is tied.
    fn free(self) -> [f64; 3] {
        let Self { theta, spread, .. } = self;
        match self.variance {
            Variance::Free => [theta, spread, 1.0],
            Variance::Softplus => {
                [theta, 2.0 * softplus(spread).ln(), 2.0 * sigmoid(spread) / softplus(spread)]
            }
            Variance::Tied => [1.0, hold(spread), 1.0],
        }
    }

    /// Whether the mask removes it.
    pub fn is_pruned(self, mask: Option<Threshold>) -> bool {
        is_pruned(self.free()[0], self.free()[1], mask)
    }

    /// Its masked mean and its variance.
    pub fn operands(self, mask: Option<Threshold>) -> [f64; 2] {
        let scale = if self.variance == Variance::Tied { self.theta * self.theta } else { 1.0 };
        [if self.is_pruned(mask) { 0.0 } else { self.theta }, scale * self.free()[1].exp()]
    }

    /// From the gradients of its operands to those of its parameters.
    pub fn chain(self, mask: Option<Threshold>, [dw, ds]: [f64; 2]) -> [f64; 2] {
        let d_spread = ds * self.operands(None)[1] * self.free()[2];
        if self.variance == Variance::Tied {
            [dw + ds * 2.0 * hold(self.spread).exp() * self.theta, gate(self.spread, d_spread)]
        } else {
            [if self.is_pruned(mask) { 0.0 } else { dw }, d_spread]
        }
    }

    /// Its KL divergence from a prior.
    pub fn kl(self, prior: Prior) -> f64 {
        let [theta, log, _] = self.free();
        let [c0, c1, c2, c3] = KL_CUBIC;
        let s = log.exp();
        match prior {
            Prior::LogUniform => kl(theta, log),
            Prior::Cubic => c0 - 0.5 * log + c1 * s + c2 * s * s + c3 * s * s * s,
            Prior::Bound => KL_BOUND - 0.5 * log,
            Prior::Gaussian { scale } => {
                let scale = f64::from(scale);
                scale.ln() - 0.5 * log + (s + theta * theta) / (2.0 * scale * scale) - 0.5
            }
        }
    }

    /// The gradients of `factor` times that divergence.
    pub fn kl_gradients(self, prior: Prior, factor: f64) -> [f64; 2] {
        let [theta, log, slope] = self.free();
        let [_, c1, c2, c3] = KL_CUBIC;
        let s = log.exp();
        let [d_theta, d_log] = match prior {
            Prior::LogUniform => kl_gradients(theta, log),
            Prior::Cubic => [0.0, c1 * s + 2.0 * c2 * s * s + 3.0 * c3 * s * s * s - 0.5],
            Prior::Bound => [0.0, -0.5],
            Prior::Gaussian { scale } => {
                let variance = f64::from(scale).powi(2);
                [theta / variance, 0.5 * (s / variance - 1.0)]
            }
        };
        if self.variance == Variance::Tied {
            [0.0, gate(self.spread, factor * d_log)]
        } else {
            [factor * d_theta, factor * d_log * slope]
        }
    }
}

/// One weight's KL divergence from the log-uniform prior, by Molchanov's fit.
pub fn kl(theta: f64, log_sigma2: f64) -> f64 {
    let [k1, k2, k3] = KL_FIT;
    let log_alpha = log_alpha(theta, log_sigma2);
    k1 * sigmoid(-k2 - k3 * log_alpha) + 0.5 * (-log_alpha).exp().ln_1p()
}

/// The derivatives of [`kl`] with respect to `theta` and `log_sigma2`.
pub fn kl_gradients(theta: f64, log_sigma2: f64) -> [f64; 2] {
    let [k1, k2, k3] = KL_FIT;
    let log_alpha = log_alpha(theta, log_sigma2);
    let fit = sigmoid(-k2 - k3 * log_alpha);
    let slope = -k1 * k3 * fit * (1.0 - fit) - 0.5 * sigmoid(-log_alpha);
    [if theta == 0.0 { 0.0 } else { -2.0 * slope / theta }, slope]
}

/// One optimiser step: takes and returns the value and its first and second moments.
pub fn optimise(step: Step, [value, first, second]: [f64; 3], gradient: f64) -> [f64; 3] {
    match step.rule {
        Rule::Adam { beta1, beta2, epsilon } => {
            let first = beta1 * first + (1.0 - beta1) * gradient;
            let second = beta2 * second + (1.0 - beta2) * gradient * gradient;
            let unbias =
                |moment: f64, beta: f64| moment / (1.0 - beta.powf(step.index as f64 + 1.0));
            let direction = unbias(first, beta1) / (unbias(second, beta2).sqrt() + epsilon);
            [value - step.learning_rate * direction, first, second]
        }
        Rule::Sgd { momentum } => {
            let velocity = momentum * first + gradient;
            [value - step.learning_rate * velocity, velocity, second]
        }
    }
}

/// `log Σ exp(x)`
pub fn log_sum_exp(values: &[f64]) -> f64 {
    let largest = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    largest + values.iter().map(|value| (value - largest).exp()).sum::<f64>().ln()
}

/// A product's operand as the tensor cores see it at a precision. At f32 it is left exact.
pub fn round(precision: Precision, value: f64) -> f64 {
    match precision {
        Precision::F32 => value,
        // Ties go away from zero, as in PTX's `cvt.rna`.
        Precision::Tf32 if value.is_finite() => {
            f32::from_bits(((value as f32).to_bits() + 0x1000) & !0x1FFF).into()
        }
        Precision::Tf32 => value,
        Precision::Bf16 => half::bf16::from_f32(value as f32).into(),
        Precision::F16 => half::f16::from_f32(value as f32).into(),
    }
}
