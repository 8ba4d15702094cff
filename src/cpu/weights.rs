//! The maths of a vector of weights: their mask and their KL divergence.
//!
//! With z = |θ|/σ, Molchanov's fit is k1·odds/(1 + odds) + ½·ln(1 + z²), where
//! odds = exp(2·k3·ln z − k2). In this form it needs no epsilon and no clip on log α.

use fearless_simd::mask32x16;
use fearless_simd::prelude::*;

use super::lanes::{Lanes, load};
use super::math::{Fit, exp_scaled, ln, log2_roughly, zero_where};
use crate::ops::KL_FIT;

const K1: f32 = KL_FIT[0] as f32;
const K3: f32 = KL_FIT[2] as f32;

/// Past this z, the fit's sigmoid is 1 and ln(1 + z²) is ln z² in f32.
const Z_LIMIT: f32 = 4096.0;
/// Below this z the KL's gradients count as zero, which keeps subnormal numbers out of them.
const Z_FLOOR: f32 = 1e-9;

#[derive(Clone, Copy)]
pub(super) struct Weights<S: Simd> {
    pub theta: Lanes<S>,
    pub sigma: Lanes<S>,
}

impl<S: Simd> Weights<S> {
    #[inline(always)]
    pub(super) fn load(simd: S, [theta, log_sigma2]: [&[f32]; 2], at: usize) -> Self {
        Self { theta: load(simd, theta, at), sigma: exp_scaled(load(simd, log_sigma2, at), 0.5) }
    }

    #[inline(always)]
    pub(super) fn pruned(self, cutoff: f32) -> mask32x16<S> {
        self.theta.abs().simd_le(self.sigma * cutoff)
    }

    /// From `dw` and `ds` to the parameters' gradients.
    #[inline(always)]
    pub(super) fn chain(self, cutoff: f32, dw: Lanes<S>, ds: Lanes<S>) -> [Lanes<S>; 2] {
        [zero_where(self.pruned(cutoff), dw), self.sigma * self.sigma * ds]
    }

    #[inline(always)]
    pub(super) fn operands(self, cutoff: f32) -> [Lanes<S>; 2] {
        [zero_where(self.pruned(cutoff), self.theta), self.sigma * self.sigma]
    }

    /// z, held to its limits. Positive floats order as their bits do, and more of a CPU's units
    /// can compare integers.
    #[inline(always)]
    pub(super) fn ratio(self) -> Lanes<S> {
        Self::held(self.theta.abs() / self.sigma)
    }

    #[inline(always)]
    fn held(z: Lanes<S>) -> Lanes<S> {
        Lanes::from_bits(z.to_bits().max(Z_FLOOR.to_bits()).min(Z_LIMIT.to_bits()))
    }

    #[inline(always)]
    pub(super) fn kl(self, log_sigma2: Lanes<S>) -> Lanes<S> {
        let (z, size) = (self.theta.abs() / self.sigma, self.theta.abs());
        let (held, far) = (Self::held(z), z.simd_ge(Z_LIMIT));
        let (odds, sum) = (odds_over_z2(held) * z.min(held) * z.min(held), z.mul_add(z, 1.0));
        // One logarithm serves both ranges. What rounding took from the sum is added back, which
        // matters only where the sum is near 1, and lets a NaN parameter through.
        let lost = far.select(
            -log_sigma2,
            z.mul_add(z, -(sum - 1.0)) * zero_where(sum.simd_gt(1.5), -sum + 2.0),
        );
        let log = ln(far.select(size, sum));
        (odds / (odds + 1.0)).mul_add(K1, (far.select(log + log, log) + lost) * 0.5)
    }

    /// Adds `weight` times the KL's gradients, given `ratio` and its `odds_over_z2`.
    #[inline(always)]
    pub(super) fn add_kl_gradients(
        self,
        z: Lanes<S>,
        p: Lanes<S>,
        weight: f32,
        to: [Lanes<S>; 2],
    ) -> [Lanes<S>; 2] {
        let z2 = z * z;
        let (a, b) = (p.mul_add(z2, 1.0) * p.mul_add(z2, 1.0), z2 + 1.0);
        // The KL depends on log σ² − log θ² alone, so one quotient gives both gradients.
        let quotient = (p * b).mul_add(2.0 * K1 * K3, a) * z2 / (a * b * self.theta);
        let quotient = zero_where(z.to_bits().simd_eq(Z_FLOOR.to_bits()), quotient);
        [quotient.mul_add(weight, to[0]), (quotient * self.theta).mul_add(-0.5 * weight, to[1])]
    }
}

/// odds/z², within 2e-6, for z within its limits. That is z times exp(−k2)·z^(2·k3 − 3), whose
/// exponent is so near 0 that a short polynomial in log₂ z fits it.
#[inline(always)]
pub(super) fn odds_over_z2<S: Simd>(z: Lanes<S>) -> Lanes<S> {
    static FIT: Fit<6> = Fit::new([
        0.153_631_24,
        -2.779_369e-3,
        2.514_17e-5,
        -1.515_264_8e-7,
        6.820_150_6e-10,
        -2.904_697_7e-12,
    ]);
    FIT.at(log2_roughly(z)) * z
}
