//! Each op as a kernel and its parameters.

use super::driver::failed;
use super::entries::{self, kl_kernels, operand_kernels};
use super::memory::DeviceBuffer;
use super::params::{
    ActivateParams, Axis, BackwardWeightParams, CountKeptParams, DropoutParams, GatherParams,
    KlParams, Matrix, NoiseParams, PoolParams, PosteriorParams, PruneGroupsParams,
    SampleOutputsParams, SampleWeightsParams, ScoreParams, SumParams, UpdateParams,
    UpdatePosteriorParams,
};
use super::{Cuda, plan};
use crate::ops::{
    Activate, ActivateBackward, AveragePool, AveragePoolBackward, Backend, BackwardInput,
    BackwardUpdate, BackwardWeight, Convert, CountKept, Dropout, DropoutBackward, FillNoise,
    Forward, ForwardMean, Gather, Kl, KlBackward, Loss, Mask, MaxPool, MaxPoolBackward, Mode,
    Pooling, Prepare, PrepareBackward, PruneGroups, SampleOutputs, SampleWeights, Score,
    SparseForward, Sum, TransposeRows, Update, UpdatePosterior,
};
use crate::tensor::{Buffer, Location};
use crate::{Activation, Precision, Result, View, ViewMut};

fn elements(matrix: Matrix) -> usize {
    matrix.rows as usize * matrix.cols as usize
}

/// A thread of a pass over the weights takes eight adjacent columns.
fn octets(matrix: Matrix) -> usize {
    matrix.rows as usize * matrix.cols.div_ceil(8) as usize
}

/// A thread of the plain optimiser takes four.
fn quads(matrix: Matrix) -> usize {
    matrix.rows as usize * matrix.cols.div_ceil(4) as usize
}

/// A thread makes the noise of eight out of 32 columns.
fn spaced_octets(matrix: Matrix) -> usize {
    matrix.rows as usize * matrix.cols.div_ceil(32) as usize * 4
}

fn activate_params(
    activation: Activation,
    x: View<'_>,
    g: Option<View<'_>>,
    out: ViewMut<'_>,
) -> ActivateParams {
    let activation = activation as u32;
    ActivateParams { x: x.into(), g: g.into(), out: out.into(), activation, padding: 0 }
}

fn pool_params(pooling: Pooling, [x, g, out]: [Matrix; 3]) -> PoolParams {
    let [y_axis, x_axis] = Axis::both(pooling.window, pooling.input);
    let [kernel_size, output] = [pooling.window.kernel_size, pooling.window.output(pooling.input)]
        .map(|pair| pair.map(|side| side as u32));
    PoolParams { x, g, out, y_axis, x_axis, kernel_size, output }
}

impl Backend for Cuda {
    fn name(&self) -> String {
        format!("cuda:{}", self.queue.ordinal())
    }

    fn description(&self) -> String {
        self.kernels.description.to_string()
    }

    fn precisions(&self) -> &'static [Precision] {
        &Precision::ALL
    }

    fn location(&self) -> Location {
        self.queue.location()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        DeviceBuffer::allocate(&self.queue, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        self.queue.stream()?.synchronize().map_err(failed("finish the queued work"))
    }

    fn begin_graph(&self) {
        if self.graphs {
            self.queue.begin_graph();
        }
    }

    fn end_graph(&self) -> Result<()> {
        if self.graphs { self.queue.end_graph() } else { Ok(()) }
    }

    fn prepare(&self, op: Prepare<'_>, _: Mode) -> Result<()> {
        let params = PosteriorParams::new(
            op.posterior,
            op.mask,
            [op.operands.w.into(), op.operands.s.into()],
        );
        let entry = operand_kernels(op.posterior.variance).prepare;
        self.strided(entry, octets(params.theta), params)
    }

    fn prepare_backward(&self, op: PrepareBackward<'_>, _: Mode) -> Result<()> {
        let gradients = [op.d_theta.into(), op.d_spread.into()];
        let params = PosteriorParams::new(op.posterior, op.mask, gradients);
        let entry = operand_kernels(op.posterior.variance).prepare_backward;
        self.strided(entry, octets(params.theta), params)
    }

    fn forward(&self, op: Forward<'_>, mode: Mode) -> Result<()> {
        match op.convolution {
            Some(convolution) => self.convolve(convolution, op, mode),
            None => self.launch_forward(op, mode.precision),
        }
    }

    fn forward_mean(&self, op: ForwardMean<'_>, mode: Mode) -> Result<()> {
        op.in_two_passes(self, mode)
    }

    fn backward_input(&self, op: BackwardInput<'_>, mode: Mode) -> Result<()> {
        match op.convolution {
            Some(convolution) => self.convolve_back(convolution, op, mode),
            None => self.launch_backward_input(op, mode.precision),
        }
    }

    fn backward_weight(&self, op: BackwardWeight<'_>, mode: Mode) -> Result<()> {
        if let Some(convolution) = op.convolution {
            return self.correlate(convolution, op, mode);
        }
        let [g, x, s] = [op.g, op.x, op.s].map(Matrix::from);
        let dw = op.dw.into();
        let ds = op.ds.into();
        let db = op.db.into();
        self.launch_backward_weight(
            entries::BACKWARD_WEIGHT,
            BackwardWeightParams {
                g,
                x,
                s,
                dw,
                ds,
                db,
                accumulate: op.accumulate.into(),
                ..Default::default()
            },
            op.sampled,
            mode.precision,
        )
    }

    fn backward_update(&self, op: BackwardUpdate<'_>, Mode { precision, .. }: Mode) -> Result<()> {
        let [g, x, s] = [op.g, op.x, op.s()?].map(Matrix::from);
        let update = self.posterior_step(op.update);
        let bias = op.bias.map(Into::into).unwrap_or_default();
        self.launch_backward_weight(
            entries::BACKWARD_UPDATE,
            BackwardWeightParams { g, x, s, update, bias, ..Default::default() },
            op.sampled,
            precision,
        )
    }

    fn kl(&self, op: Kl<'_>, _: Mode) -> Result<()> {
        let posterior = PosteriorParams::of_divergence(op.divergence, op.mask, Default::default());
        // One block per row of the workspace, or as few as the weights need.
        let block = plan::BLOCK_THREADS as usize;
        let parts = op.workspace.rows(0..octets(posterior.theta).div_ceil(block));
        let params = KlParams { posterior, parts: parts.into(), totals: op.totals.into() };
        let entry = kl_kernels(&op.divergence).parts;
        self.strided(entry, params.parts.rows as usize * block, params)?;
        self.strided(entries::KL_TOTALS, block, params)
    }

    fn kl_backward(&self, op: KlBackward<'_>, _: Mode) -> Result<()> {
        let mut params = PosteriorParams::of_divergence(
            op.divergence,
            None,
            [op.d_theta.into(), op.d_spread.into()],
        );
        params.accumulate = op.accumulate.into();
        params.live_factor = self.live.map_or(0, |live| live.kl_weight.get());
        self.strided(kl_kernels(&op.divergence).backward, octets(params.theta), params)
    }

    fn count_kept(&self, op: CountKept<'_>, _: Mode) -> Result<()> {
        let params = CountKeptParams {
            cutoffs: op.cutoffs(),
            theta: op.theta.into(),
            log_sigma2: op.log_sigma2.into(),
            counts: op.counts.into(),
        };
        // Each block ends with sixteen sums, so a thread takes several octets.
        self.strided(entries::COUNT_KEPT, octets(params.theta).div_ceil(4), params)
    }

    fn prune_groups(&self, op: PruneGroups<'_>, _: Mode) -> Result<()> {
        let params = PruneGroupsParams {
            theta: op.theta.into(),
            log_sigma2: op.log_sigma2.into(),
            stride: op.stride as u32,
            pruned: op.pruned as u32,
        };
        self.strided(entries::PRUNE_GROUPS, quads(params.theta), params)
    }

    fn update(&self, op: Update<'_>, _: Mode) -> Result<()> {
        let params = UpdateParams {
            parameter: op.parameter.into(),
            gradient: op.gradient.into(),
            step: self.step(op.step),
            weight_decay: op.weight_decay,
            ceiling: op.ceiling,
        };
        self.strided(entries::UPDATE, quads(params.parameter.value), params)
    }

    fn update_posterior(&self, op: UpdatePosterior<'_>, _: Mode) -> Result<()> {
        let params = UpdatePosteriorParams {
            d_theta: op.d_theta.into(),
            d_log_sigma2: op.d_log_sigma2.into(),
            update: self.posterior_step(op.update),
        };
        self.strided(entries::UPDATE_POSTERIOR, octets(params.d_theta), params)
    }

    fn sample_weights(&self, op: SampleWeights<'_>, _: Mode) -> Result<()> {
        let w = op.w.into();
        let s = op.s.into();
        let noise = self.noise(op.noise);
        let params =
            SampleWeightsParams { w, s, out: op.out.into(), weight_r: op.weight_r.into(), noise };
        self.strided(entries::SAMPLE_WEIGHTS, spaced_octets(s), params)
    }

    fn sample_outputs(&self, op: SampleOutputs<'_>, _: Mode) -> Result<()> {
        let noise = self.noise(op.noise);
        let activation = op.activation as u32;
        let params = SampleOutputsParams {
            mean: op.mean.into(),
            variance: op.variance.into(),
            y: op.y.into(),
            noise,
            activation,
            padding: 0,
        };
        self.strided(entries::SAMPLE_OUTPUTS, spaced_octets(params.y), params)
    }

    fn fill_noise(&self, op: FillNoise<'_>, _: Mode) -> Result<()> {
        let noise = self.noise(op.noise);
        let distribution = op.distribution as u32;
        let params = NoiseParams { out: op.out.into(), noise, distribution, padding: 0 };
        self.strided(entries::FILL_NOISE, spaced_octets(params.out), params)
    }

    fn dropout(&self, op: Dropout<'_>, mode: Mode) -> Result<()> {
        let Dropout { mask, noise, x, y } = op;
        let input_activation = Activation::Identity;
        self.dropout_backward(
            DropoutBackward { mask, noise, x, input_activation, g: x, dx: y, shares: None },
            mode,
        )
    }

    fn dropout_backward(&self, op: DropoutBackward<'_>, _: Mode) -> Result<()> {
        let mut params = DropoutParams {
            values: op.g.into(),
            out: op.dx.into(),
            x: op.x.into(),
            shares: op.shares.into(),
            noise: self.noise(op.noise),
            input_activation: op.input_activation as u32,
            ..DropoutParams::default()
        };
        match op.mask {
            Mask::Binary { rate } => {
                (params.binary, (params.dropped, params.scale)) = (1, Mask::binary(rate))
            }
            Mask::Gaussian { rate } => params.scale = Mask::deviation(rate),
            Mask::Learned { log_alpha } => params.log_alpha = log_alpha.into(),
        }
        self.strided(entries::DROPOUT, spaced_octets(params.out), params)
    }

    fn activate(&self, op: Activate<'_>, _: Mode) -> Result<()> {
        let params = activate_params(op.activation, op.x, None, op.y);
        self.strided(entries::ACTIVATE_ALONE, spaced_octets(params.out), params)
    }

    fn activate_backward(&self, op: ActivateBackward<'_>, _: Mode) -> Result<()> {
        let params = activate_params(op.activation, op.x, Some(op.g), op.dx);
        self.strided(entries::ACTIVATE_ALONE, spaced_octets(params.out), params)
    }

    fn average_pool(&self, op: AveragePool<'_>, _: Mode) -> Result<()> {
        let params = pool_params(op.pooling, [op.x.into(), Matrix::default(), op.y.into()]);
        self.strided(entries::AVERAGE_POOL, elements(params.out), params)
    }

    fn average_pool_backward(&self, op: AveragePoolBackward<'_>, _: Mode) -> Result<()> {
        let params = pool_params(op.pooling, [Matrix::default(), op.g.into(), op.dx.into()]);
        self.strided(entries::AVERAGE_POOL_BACKWARD, elements(params.out), params)
    }

    fn max_pool(&self, op: MaxPool<'_>, _: Mode) -> Result<()> {
        let params = pool_params(op.pooling, [op.x.into(), Matrix::default(), op.y.into()]);
        self.strided(entries::MAX_POOL, elements(params.out), params)
    }

    fn max_pool_backward(&self, op: MaxPoolBackward<'_>, _: Mode) -> Result<()> {
        let params = pool_params(op.pooling, [op.x.into(), op.g.into(), op.dx.into()]);
        self.strided(entries::MAX_POOL_BACKWARD, elements(params.out), params)
    }

    fn sum(&self, op: Sum<'_>, _: Mode) -> Result<()> {
        let params =
            SumParams { values: op.values.into(), factors: op.factors.into(), out: op.out.into() };
        self.strided(entries::SUM, elements(params.out).saturating_mul(32), params)
    }

    fn convert(&self, op: Convert<'_>, _: Mode) -> Result<()> {
        let params =
            SumParams { values: op.from.into(), factors: Matrix::default(), out: op.to.into() };
        self.strided(entries::CONVERT, elements(params.out), params)
    }

    fn transpose_rows(&self, op: TransposeRows<'_>, _: Mode) -> Result<()> {
        self.transpose_each_row(op.from.into(), op.shape, op.to.into())
    }

    fn sparse_forward(&self, op: SparseForward<'_>, mode: Mode) -> Result<()> {
        self.launch_sparse(op, mode.layout)
    }

    fn gather(&self, op: Gather<'_>, _: Mode) -> Result<()> {
        let [source, indices, offset, scale] =
            [op.source, op.indices, op.offset, op.scale].map(Matrix::from);
        let params = GatherParams { source, indices, offset, scale, out: op.out.into() };
        self.strided(entries::GATHER, elements(params.out), params)
    }

    fn score(&self, op: Score<'_>, _: Mode) -> Result<()> {
        let (factor, gradient) = op.gradient.unzip();
        let (log_variance, shares) =
            op.noise.map(|noise| (noise.log_variance, noise.shares)).unzip();
        // A warp takes 256 columns at a time, and many rows fill the GPU by themselves.
        let [rows, cols] = op.outputs.shape();
        let block_per_row = op.loss != Loss::CrossEntropy && cols > 256 && rows < 8 * cols;
        let team = if block_per_row { plan::BLOCK_THREADS as usize } else { 32 };
        let params = ScoreParams {
            outputs: op.outputs.into(),
            targets: op.targets.into(),
            scores: op.scores.into(),
            gradient: gradient.into(),
            log_variance: log_variance.into(),
            shares: shares.flatten().into(),
            factor: factor.unwrap_or_default(),
            block_per_row: block_per_row.into(),
        };
        let entry = match op.loss {
            Loss::CrossEntropy => entries::CROSS_ENTROPY,
            Loss::SquaredError => entries::SQUARED_ERROR,
            Loss::Bernoulli => entries::BERNOULLI,
        };
        self.strided(entry, rows * team, params)
    }
}
