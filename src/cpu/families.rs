//! A vector of weights under any form of variance and any prior.

use fearless_simd::prelude::*;

use super::lanes::Lanes;
use super::math::{exp_scaled, ln, softplus, zero_where};
use super::weights::{Weights, odds_over_z2};
use crate::ops::{KL_BOUND, KL_CUBIC, Prior, Variance};

const CUBIC: [f32; 4] =
    [KL_CUBIC[0] as f32, KL_CUBIC[1] as f32, KL_CUBIC[2] as f32, KL_CUBIC[3] as f32];

/// From here down softplus is the exponential, which soon underflows.
const EXPONENTIAL_BELOW: f32 = -20.0;

/// A tied `log_alpha` as it counts: at most 0.
#[inline(always)]
pub(super) fn hold<S: Simd>(log_alpha: Lanes<S>) -> Lanes<S> {
    zero_where(log_alpha.simd_gt(0.0), log_alpha)
}

/// Past that limit, only a gradient that leads back gets through.
#[inline(always)]
pub(super) fn gate<S: Simd>(log_alpha: Lanes<S>, gradient: Lanes<S>) -> Lanes<S> {
    zero_where(log_alpha.simd_gt(0.0) & gradient.simd_lt(0.0), gradient)
}

#[derive(Clone, Copy)]
pub(super) struct AnyWeights<S: Simd> {
    variance: Variance,
    theta: Lanes<S>,
    spread: Lanes<S>,
    /// The same weights with free variances. Tied ones are divided by their means.
    pub free: Weights<S>,
    /// The derivative of their `log_sigma2` with respect to the spread.
    slope: Lanes<S>,
}

impl<S: Simd> AnyWeights<S> {
    #[inline(always)]
    pub(super) fn new(variance: Variance, theta: Lanes<S>, spread: Lanes<S>) -> Self {
        let one = Lanes::splat(theta.simd, 1.0);
        let (free, slope) = match variance {
            Variance::Free => (Weights { theta, sigma: exp_scaled(spread, 0.5) }, one),
            Variance::Tied => (Weights { theta: one, sigma: exp_scaled(hold(spread), 0.5) }, one),
            Variance::Softplus => {
                let [sigma, sigmoid] = softplus(spread);
                let ratio = spread.simd_lt(EXPONENTIAL_BELOW).select(one, sigmoid / sigma);
                (Weights { theta, sigma }, ratio + ratio)
            }
        };
        Self { variance, theta, spread, free, slope }
    }

    /// `w` and `s`.
    #[inline(always)]
    pub(super) fn operands(self, cutoff: f32) -> [Lanes<S>; 2] {
        let [w, s] = self.free.operands(cutoff);
        if self.variance == Variance::Tied {
            [self.theta, s * self.theta * self.theta]
        } else {
            [w, s]
        }
    }

    /// From `dw` and `ds` to the parameters' gradients.
    #[inline(always)]
    pub(super) fn chain(self, cutoff: f32, dw: Lanes<S>, ds: Lanes<S>) -> [Lanes<S>; 2] {
        let [masked, by_log] = self.free.chain(cutoff, dw, ds);
        if self.variance == Variance::Tied {
            let half = by_log * self.theta;
            [half.mul_add(2.0, dw), gate(self.spread, half * self.theta)]
        } else {
            [masked, by_log * self.slope]
        }
    }

    #[inline(always)]
    pub(super) fn kl(self, prior: Prior) -> Lanes<S> {
        let (Weights { theta, sigma }, [c0, c1, c2, c3]) = (self.free, CUBIC);
        let log = match self.variance {
            Variance::Free => self.spread,
            Variance::Tied => hold(self.spread),
            Variance::Softplus => {
                self.spread.simd_lt(EXPONENTIAL_BELOW).select(self.spread, ln(sigma)) * 2.0
            }
        };
        let s = sigma * sigma;
        match prior {
            Prior::LogUniform => self.free.kl(log),
            Prior::Bound => log.mul_add(-0.5, KL_BOUND as f32),
            Prior::Cubic => s.mul_add(c3, c2).mul_add(s, c1).mul_add(s, log.mul_add(-0.5, c0)),
            Prior::Gaussian { scale } => theta
                .mul_add(theta, s)
                .mul_add(0.5 / (scale * scale), log.mul_add(-0.5, scale.ln() - 0.5)),
        }
    }

    /// The gradients of `factor` times the KL divergence.
    #[inline(always)]
    pub(super) fn kl_gradients(self, prior: Prior, factor: f32) -> [Lanes<S>; 2] {
        let (Weights { theta, sigma }, [_, c1, c2, c3]) = (self.free, CUBIC);
        let (s, zero) = (sigma * sigma, Lanes::splat(theta.simd, 0.0));
        let [d_theta, d_log] = match prior {
            Prior::LogUniform => {
                let z = self.free.ratio();
                self.free.add_kl_gradients(z, odds_over_z2(z), 1.0, [zero; 2])
            }
            Prior::Bound => [zero, zero - 0.5],
            Prior::Cubic => [zero, s.mul_add(3.0 * c3, 2.0 * c2).mul_add(s, c1).mul_add(s, -0.5)],
            Prior::Gaussian { scale } => {
                [theta * scale.powi(-2), s.mul_add(0.5 * scale.powi(-2), -0.5)]
            }
        };
        let d_spread = d_log * self.slope * factor;
        [
            d_theta * factor,
            if self.variance == Variance::Tied { gate(self.spread, d_spread) } else { d_spread },
        ]
    }
}
