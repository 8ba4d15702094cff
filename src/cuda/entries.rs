//! Every kernel's name, tied to the struct that it takes. A launch cannot pair them wrongly, and a
//! test holds each pair to the compiled kernels.

use std::marker::PhantomData;

use super::cost::Epilogue;
use super::modules::{Kernel, Module};
use super::params::{
    ActivateParams, BackwardInputParams, BackwardWeightParams, ConvolutionForwardParams,
    ConvolutionInputParams, ConvolutionWeightParams, CountKeptParams, DropoutParams, ForwardParams,
    GatherParams, KlParams, NoiseParams, PoolParams, PosteriorParams, PruneGroupsParams,
    SampleOutputsParams, SampleWeightsParams, ScoreParams, SparseLayerParams, SparseNetworkParams,
    SparsePickParams, SumParams, TransposeParams, UpdateParams, UpdatePosteriorParams,
};
use crate::ops::{Divergence, Prior, Variance};

/// A kernel whose first argument is a `P`.
#[derive(Clone, Copy)]
pub(super) struct Entry<P> {
    pub module: Module,
    pub name: &'static str,
    params: PhantomData<P>,
}

impl<P> Entry<P> {
    pub(super) fn kernel(&self) -> Kernel {
        Kernel { module: self.module, name: self.name, mainloop: None }
    }
}

/// A product's kernels, whose first argument is a `P`. The planner chooses their module and their
/// mainloop, whose name ends theirs.
#[derive(Clone, Copy)]
pub(super) struct ProductEntries<P> {
    pub epilogue: Epilogue,
    /// With no second product.
    pub plain: &'static str,
    pub lrt: &'static str,
    pub flipout: &'static str,
    params: PhantomData<P>,
}

macro_rules! entries {
    ($($module:ident { $($constant:ident = $name:ident($params:ident);)+ })+) => {
        $($(pub(super) const $constant: Entry<$params> =
            Entry { module: Module::$module, name: stringify!($name), params: PhantomData };)+)+

        #[cfg(test)]
        const SIZES: &[(Module, &str, usize)] =
            &[$($((Module::$module, stringify!($name), size_of::<$params>()),)+)+];
    };
}

macro_rules! products {
    ($($constant:ident = $name:ident($params:ident) ending in $epilogue:ident;)+) => {
        $(pub(super) const $constant: ProductEntries<$params> = ProductEntries {
            epilogue: Epilogue::$epilogue,
            plain: concat!(stringify!($name), "_plain"),
            lrt: stringify!($name),
            flipout: concat!(stringify!($name), "_flipout"),
            params: PhantomData,
        };)+
    };
}

products! {
    FORWARD = forward(ForwardParams) ending in Output;
    BACKWARD_INPUT = backward_input(BackwardInputParams) ending in InputGradient;
    BACKWARD_WEIGHT = backward_weight(BackwardWeightParams) ending in WeightGradient;
    BACKWARD_UPDATE = backward_update(BackwardWeightParams) ending in Update;
    CONVOLVE = forward(ConvolutionForwardParams) ending in Output;
    CONVOLVE_BACK = backward_input(ConvolutionInputParams) ending in InputGradient;
    CORRELATE = backward_weight(ConvolutionWeightParams) ending in WeightGradient;
}

entries! {
    PerExample {
        PER_EXAMPLE_FORWARD = forward(ForwardParams);
        PER_EXAMPLE_BACKWARD_INPUT = backward_input(BackwardInputParams);
        PER_EXAMPLE_BACKWARD_WEIGHT = backward_weight(BackwardWeightParams);
    }
    Weights {
        PREPARE_FREE = prepare_free(PosteriorParams);
        PREPARE_SOFTPLUS = prepare_softplus(PosteriorParams);
        PREPARE_TIED = prepare_tied(PosteriorParams);
        PREPARE_BACKWARD_FREE = prepare_backward_free(PosteriorParams);
        PREPARE_BACKWARD_SOFTPLUS = prepare_backward_softplus(PosteriorParams);
        PREPARE_BACKWARD_TIED = prepare_backward_tied(PosteriorParams);
        KL_PARTS_FREE_LOG_UNIFORM = kl_parts_free_log_uniform(KlParams);
        KL_PARTS_SOFTPLUS_LOG_UNIFORM = kl_parts_softplus_log_uniform(KlParams);
        KL_PARTS_TIED_LOG_UNIFORM = kl_parts_tied_log_uniform(KlParams);
        KL_PARTS_FREE_GAUSSIAN = kl_parts_free_gaussian(KlParams);
        KL_PARTS_SOFTPLUS_GAUSSIAN = kl_parts_softplus_gaussian(KlParams);
        KL_PARTS_TIED_CUBIC = kl_parts_tied_cubic(KlParams);
        KL_PARTS_TIED_BOUND = kl_parts_tied_bound(KlParams);
        KL_BACKWARD_FREE_LOG_UNIFORM = kl_backward_free_log_uniform(PosteriorParams);
        KL_BACKWARD_SOFTPLUS_LOG_UNIFORM = kl_backward_softplus_log_uniform(PosteriorParams);
        KL_BACKWARD_TIED_LOG_UNIFORM = kl_backward_tied_log_uniform(PosteriorParams);
        KL_BACKWARD_FREE_GAUSSIAN = kl_backward_free_gaussian(PosteriorParams);
        KL_BACKWARD_SOFTPLUS_GAUSSIAN = kl_backward_softplus_gaussian(PosteriorParams);
        KL_BACKWARD_TIED_CUBIC = kl_backward_tied_cubic(PosteriorParams);
        KL_BACKWARD_TIED_BOUND = kl_backward_tied_bound(PosteriorParams);
        KL_TOTALS = kl_totals(KlParams);
        COUNT_KEPT = count_kept(CountKeptParams);
        PRUNE_GROUPS = prune_groups(PruneGroupsParams);
        UPDATE = update(UpdateParams);
        UPDATE_POSTERIOR = update_posterior(UpdatePosteriorParams);
    }
    Units {
        DROPOUT = dropout(DropoutParams);
        ACTIVATE_ALONE = activate_alone(ActivateParams);
        AVERAGE_POOL = average_pool(PoolParams);
        AVERAGE_POOL_BACKWARD = average_pool_backward(PoolParams);
        MAX_POOL = max_pool(PoolParams);
        MAX_POOL_BACKWARD = max_pool_backward(PoolParams);
        SUM = sum(SumParams);
        CONVERT = convert(SumParams);
    }
    Sparse {
        SPARSE_NETWORK = sparse_network(SparseNetworkParams);
    }
    SparseLayer {
        SPARSE_PICK = sparse_pick(SparsePickParams);
        SPARSE_ROWS = sparse_rows(SparseLayerParams);
        SPARSE_SITES = sparse_sites(SparseLayerParams);
        SPARSE_SITES_MASKED = sparse_sites_masked(SparseLayerParams);
        SPARSE_SITES_BOUNDED = sparse_sites_bounded(SparseLayerParams);
    }
    Transpose {
        TRANSPOSE = transpose(TransposeParams);
    }
    Batch {
        FILL_NOISE = fill_noise(NoiseParams);
        SAMPLE_WEIGHTS = sample_weights(SampleWeightsParams);
        SAMPLE_OUTPUTS = sample_outputs(SampleOutputsParams);
        GATHER = gather(GatherParams);
        CROSS_ENTROPY = cross_entropy(ScoreParams);
        SQUARED_ERROR = squared_error(ScoreParams);
        BERNOULLI = bernoulli(ScoreParams);
    }
}

/// The kernels that make and differentiate one form of variance's operands.
pub(super) struct OperandKernels {
    pub prepare: Entry<PosteriorParams>,
    pub prepare_backward: Entry<PosteriorParams>,
}

/// The kernels of one pairing of a variance and a prior.
pub(super) struct KlKernels {
    pub parts: Entry<KlParams>,
    pub backward: Entry<PosteriorParams>,
}

pub(super) fn operand_kernels(variance: Variance) -> OperandKernels {
    let kernels = |prepare, prepare_backward| OperandKernels { prepare, prepare_backward };
    match variance {
        Variance::Free => kernels(PREPARE_FREE, PREPARE_BACKWARD_FREE),
        Variance::Softplus => kernels(PREPARE_SOFTPLUS, PREPARE_BACKWARD_SOFTPLUS),
        Variance::Tied => kernels(PREPARE_TIED, PREPARE_BACKWARD_TIED),
    }
}

/// The op's check has refused every other pairing.
pub(super) fn kl_kernels(divergence: &Divergence<'_>) -> KlKernels {
    let kernels = |parts, backward| KlKernels { parts, backward };
    match (divergence.posterior.variance, divergence.prior) {
        (Variance::Free, Prior::LogUniform) => {
            kernels(KL_PARTS_FREE_LOG_UNIFORM, KL_BACKWARD_FREE_LOG_UNIFORM)
        }
        (Variance::Softplus, Prior::LogUniform) => {
            kernels(KL_PARTS_SOFTPLUS_LOG_UNIFORM, KL_BACKWARD_SOFTPLUS_LOG_UNIFORM)
        }
        (Variance::Tied, Prior::LogUniform) => {
            kernels(KL_PARTS_TIED_LOG_UNIFORM, KL_BACKWARD_TIED_LOG_UNIFORM)
        }
        (Variance::Free, Prior::Gaussian { .. }) => {
            kernels(KL_PARTS_FREE_GAUSSIAN, KL_BACKWARD_FREE_GAUSSIAN)
        }
        (_, Prior::Gaussian { .. }) => {
            kernels(KL_PARTS_SOFTPLUS_GAUSSIAN, KL_BACKWARD_SOFTPLUS_GAUSSIAN)
        }
        (_, Prior::Cubic) => kernels(KL_PARTS_TIED_CUBIC, KL_BACKWARD_TIED_CUBIC),
        (_, Prior::Bound) => kernels(KL_PARTS_TIED_BOUND, KL_BACKWARD_TIED_BOUND),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Precision;

    fn assert_takes(module: Module, name: &str, bytes: usize) {
        let kernel = module.kernels().find(|kernel| kernel.name == name).expect(name);
        assert!(kernel.ptx().contains(&format!("{name}_param_0[{bytes}]")), "{name}");
    }

    fn assert_products_take<P>(module: Module, entries: ProductEntries<P>) {
        for name in [entries.plain, entries.lrt, entries.flipout] {
            let suffix = if matches!(module, Module::Narrow(_)) { "" } else { "_small" };
            assert_takes(module, &format!("{name}{suffix}"), size_of::<P>());
        }
    }

    #[test]
    #[cfg_attr(not(cuda_kernels), ignore = "needs nvcc")]
    fn each_kernel_exists_and_takes_a_struct_of_its_size() {
        for &(module, name, bytes) in SIZES {
            assert_takes(module, name, bytes);
        }
        let compiled = Module::COMMON.into_iter().flat_map(Module::kernels);
        assert_eq!(compiled.count(), SIZES.len());

        let linear = Module::Portable(Precision::Bf16);
        assert_products_take(linear, FORWARD);
        assert_products_take(linear, BACKWARD_INPUT);
        assert_products_take(linear, BACKWARD_WEIGHT);
        assert_products_take(linear, BACKWARD_UPDATE);
        for convolution in [Module::Convolution(Precision::Bf16), Module::Narrow(Precision::Bf16)] {
            assert_products_take(convolution, CONVOLVE);
            assert_products_take(convolution, CONVOLVE_BACK);
            assert_products_take(convolution, CORRELATE);
        }
    }
}
