//! The names of the weight passes' kernels, which differ by variance and by prior.

use crate::ops::{Divergence, Prior, Variance};

pub(super) struct OperandKernels {
    pub prepare: &'static str,
    pub prepare_backward: &'static str,
}

pub(super) struct KlKernels {
    pub parts: &'static str,
    pub backward: &'static str,
}

pub(super) fn operand_kernels(variance: Variance) -> OperandKernels {
    macro_rules! named {
        ($family:literal) => {
            OperandKernels {
                prepare: concat!("prepare_", $family),
                prepare_backward: concat!("prepare_backward_", $family),
            }
        };
    }
    match variance {
        Variance::Free => named!("free"),
        Variance::Softplus => named!("softplus"),
        Variance::Tied => named!("tied"),
    }
}

/// The op's check has refused every other pairing.
pub(super) fn kl_kernels(divergence: &Divergence<'_>) -> KlKernels {
    macro_rules! named {
        ($family:literal) => {
            KlKernels {
                parts: concat!("kl_parts_", $family),
                backward: concat!("kl_backward_", $family),
            }
        };
    }
    match (divergence.posterior.variance, divergence.prior) {
        (Variance::Free, Prior::LogUniform) => named!("free_log_uniform"),
        (Variance::Softplus, Prior::LogUniform) => named!("softplus_log_uniform"),
        (Variance::Tied, Prior::LogUniform) => named!("tied_log_uniform"),
        (Variance::Free, Prior::Gaussian { .. }) => named!("free_gaussian"),
        (_, Prior::Gaussian { .. }) => named!("softplus_gaussian"),
        (_, Prior::Cubic) => named!("tied_cubic"),
        (_, Prior::Bound) => named!("tied_bound"),
    }
}
