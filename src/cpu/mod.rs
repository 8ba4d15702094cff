//! The fast CPU back end: SIMD code written once and chosen at run time, on a pool of threads.
//!
//! Every function that takes a SIMD token is inlined into a `dispatch!`, which compiles it for each
//! instruction set. No result depends on the number of threads.

mod activate;
mod average_pool;
mod backward;
mod batch;
mod convolution;
mod dense;
mod families;
mod forward;
mod gemm;
mod lanes;
mod level;
mod math;
mod max_pool;
mod noise;
mod optimise;
mod pack;
mod passes;
mod per_example;
mod picks;
mod pool;
mod pruned;
mod pruning;
mod scratch;
mod sparse;
mod steering;
mod tiling;
mod transpose;
mod units;
mod weights;

use fearless_simd::Level;
pub use level::SimdLevel;

use crate::error::require;
use crate::ops::{self, Backend, Mode};
use crate::{Error, Precision, Result};
use pool::Pool;
use pruning::MeanWeights;

/// More threads than any machine has cores.
const MAX_THREADS: usize = 1024;

/// How the CPU back end runs. The default uses every core and the best instruction set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuOptions {
    /// The most threads to use, the calling one included: 1 to 1024.
    pub threads: Option<usize>,
    /// The instruction set, one of [`SimdLevel::available`].
    pub simd: Option<SimdLevel>,
}

pub(crate) struct Cpu {
    simd: SimdLevel,
    level: Level,
    pool: Pool,
}

impl Cpu {
    pub(crate) fn new(options: CpuOptions) -> Result<Self> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let threads = options.threads.unwrap_or_else(cores);
        require!(
            (1..=MAX_THREADS).contains(&threads),
            "threads must be 1 to {MAX_THREADS}, not {threads}"
        );
        let simd =
            options.simd.or_else(|| SimdLevel::available().next()).unwrap_or(SimdLevel::Baseline);
        let level =
            simd.token().ok_or_else(|| Error::Invalid(format!("this CPU lacks {simd:?}")))?;
        Ok(Self { simd, level, pool: Pool::new(threads)? })
    }
}

/// Each op is written beside its kernels, and has one precision.
macro_rules! run_each {
    ($($name:ident($arguments:ident) by $method:ident;)+) => {
        $(fn $name(&self, op: ops::$arguments<'_>, _: Mode) -> Result<()> {
            self.$method(op)
        })+
    };
}

impl Backend for Cpu {
    fn name(&self) -> String {
        "cpu".into()
    }

    fn description(&self) -> String {
        let (simd, threads) = (format!("{:?}", self.simd).to_lowercase(), self.pool.threads());
        format!("{simd}, {threads} thread{}", if threads == 1 { "" } else { "s" })
    }

    fn host_threads(&self) -> usize {
        self.pool.threads()
    }

    fn precisions(&self) -> &'static [Precision] {
        &[Precision::F32]
    }

    fn forward(&self, op: ops::Forward<'_>, mode: Mode) -> Result<()> {
        match op.convolution {
            Some(convolution) => self.convolve(convolution, mode.layout, op),
            None => self.multiply_forward(MeanWeights::Prepared(op.w), op),
        }
    }

    fn forward_mean(&self, op: ops::ForwardMean<'_>, mode: Mode) -> Result<()> {
        self.run_forward_mean(op, mode)
    }

    fn backward_input(&self, op: ops::BackwardInput<'_>, mode: Mode) -> Result<()> {
        match op.convolution {
            Some(convolution) => self.convolve_back(convolution, mode.layout, op),
            None => self.run_backward_input(op),
        }
    }

    fn backward_weight(&self, op: ops::BackwardWeight<'_>, mode: Mode) -> Result<()> {
        match op.convolution {
            Some(convolution) => self.correlate(convolution, mode.layout, op),
            None => self.run_backward_weight(op),
        }
    }

    fn sparse_forward(&self, op: ops::SparseForward<'_>, mode: Mode) -> Result<()> {
        self.run_sparse_forward(op, mode.layout)
    }

    run_each! {
        prepare(Prepare) by run_prepare;
        prepare_backward(PrepareBackward) by run_prepare_backward;
        backward_update(BackwardUpdate) by run_backward_update;
        kl(Kl) by run_kl;
        kl_backward(KlBackward) by run_kl_backward;
        count_kept(CountKept) by run_count_kept;
        prune_groups(PruneGroups) by run_prune_groups;
        update(Update) by run_update;
        update_posterior(UpdatePosterior) by run_update_posterior;
        sample_weights(SampleWeights) by run_sample_weights;
        sample_outputs(SampleOutputs) by run_sample_outputs;
        fill_noise(FillNoise) by run_fill_noise;
        dropout(Dropout) by run_dropout;
        dropout_backward(DropoutBackward) by run_dropout_backward;
        activate(Activate) by run_activate;
        activate_backward(ActivateBackward) by run_activate_backward;
        average_pool(AveragePool) by run_average_pool;
        average_pool_backward(AveragePoolBackward) by run_average_pool_backward;
        max_pool(MaxPool) by run_max_pool;
        max_pool_backward(MaxPoolBackward) by run_max_pool_backward;
        sum(Sum) by run_sum;
        convert(Convert) by run_convert;
        transpose_rows(TransposeRows) by run_transpose_rows;
        gather(Gather) by run_gather;
        score(Score) by run_score;
    }
}
