//! The reference back end: plain f64 loops, short enough to read against the formulas.
//!
//! [`Device::reference`](crate::Device::reference) reads its operands into f64, computes there,
//! and rounds once on the way out. At the lower precisions it rounds each product's operands as the
//! tensor cores do, so that a kernel can be held to a tight tolerance at any precision.

pub mod formulas;
mod matrix;
mod products;
mod pruning;
mod sparse;
mod units;

pub use matrix::Matrix;

use formulas::Weight;
use products::Map;

use crate::ops::{
    Activate, ActivateBackward, AveragePool, AveragePoolBackward, Backend, BackwardInput,
    BackwardUpdate, BackwardWeight, Convert, CountKept, Distribution, Divergence, Dropout,
    DropoutBackward, FLUSH_BELOW, FillNoise, Forward, ForwardMean, Gather, Kl, KlBackward, MaxPool,
    MaxPoolBackward, Mode, Parameter, Posterior, PosteriorStep, Prepare, PrepareBackward, Prior,
    PruneGroups, SampleOutputs, SampleWeights, Score, SparseForward, Sum, TransposeRows, Update,
    UpdatePosterior,
};
use crate::{Precision, Result, Step, ViewMut};

pub(crate) struct Reference;

/// Two values for each weight, as two matrices.
fn for_weights(
    posterior: Posterior<'_>,
    pair: impl Fn(Weight, [usize; 2]) -> [f64; 2],
) -> [Matrix; 2] {
    let [theta, spread] = [posterior.theta, posterior.spread].map(Matrix::read);
    let [rows, cols] = spread.shape();
    let variance = posterior.variance;
    let weight =
        |i, j| Weight { theta: theta[[i, j]], spread: spread[[i % rows, j % cols]], variance };
    [0, 1].map(|which| Matrix::from_fn(theta.shape(), |i, j| pair(weight(i, j), [i, j])[which]))
}

/// The same, where each mean counts from the centre of its prior.
fn for_divergence(of: Divergence<'_>, pair: impl Fn(Weight) -> [f64; 2]) -> [Matrix; 2] {
    let centre = of.centre.map(Matrix::read);
    for_weights(of.posterior, |weight, at| {
        let origin = centre.as_ref().map_or(0.0, |centre| centre[at]);
        pair(Weight { theta: weight.theta - origin, ..weight })
    })
}

/// Steps a parameter along `gradient`, and returns a view of its new values.
fn optimise<'a>(mut parameter: Parameter<'a>, gradient: &Matrix, step: Step) -> ViewMut<'a> {
    let value = Matrix::read(parameter.value.view());
    let first = Matrix::read(parameter.first_moment.view());
    let second = parameter.second_moment.as_ref().map(|second| Matrix::read(second.view()));
    let outputs =
        [Some(parameter.value.reborrow()), Some(parameter.first_moment), parameter.second_moment];
    for (which, output) in outputs.into_iter().enumerate() {
        let Some(output) = output else { continue };
        Matrix::from_fn(value.shape(), |i, j| {
            let state = [value[[i, j]], first[[i, j]], second.as_ref().map_or(0.0, |v| v[[i, j]])];
            let next = formulas::optimise(step, state, gradient[[i, j]])[which];
            if next.abs() < f64::from(FLUSH_BELOW) { 0.0 } else { next }
        })
        .write(output);
    }
    parameter.value
}

/// `gradients` turns the given pair into the parameters' gradients, without the KL's share.
fn step_posterior(
    update: PosteriorStep<'_>,
    given: [Matrix; 2],
    gradients: impl Fn(Weight, [f64; 2]) -> [f64; 2],
) {
    let before = Posterior::free(update.theta.value.view(), update.log_sigma2.value.view());
    let [d_theta, d_log_sigma2] = for_weights(before, |weight, at| {
        let data = gradients(weight, [given[0][at], given[1][at]]);
        let kl = weight.kl_gradients(Prior::LogUniform, update.kl_weight.into());
        [data[0] + kl[0], data[1] + kl[1]]
    });
    let theta = optimise(update.theta, &d_theta, update.step);
    let log_sigma2 = optimise(update.log_sigma2, &d_log_sigma2, update.step);
    if let Some(operands) = update.operands {
        prepare(Prepare {
            posterior: Posterior::free(theta.view(), log_sigma2.view()),
            mask: update.mask,
            operands,
        });
    }
}

fn prepare(op: Prepare<'_>) {
    let [w, s] = for_weights(op.posterior, |weight, _| weight.operands(op.mask));
    w.write(op.operands.w);
    s.write(op.operands.s);
}

fn fill(view: ViewMut<'_>, value: impl FnMut(usize, usize) -> f64) {
    Matrix::from_fn(view.shape(), value).write(view);
}

impl Backend for Reference {
    fn name(&self) -> String {
        "reference".into()
    }

    fn description(&self) -> String {
        "plain f64 loops".into()
    }

    fn precisions(&self) -> &'static [Precision] {
        &Precision::ALL
    }

    fn prepare(&self, op: Prepare<'_>, _: Mode) -> Result<()> {
        prepare(op);
        Ok(())
    }

    fn prepare_backward(&self, op: PrepareBackward<'_>, _: Mode) -> Result<()> {
        let [dw, ds] = [op.d_theta.view(), op.d_spread.view()].map(Matrix::read);
        let [d_theta, d_spread] =
            for_weights(op.posterior, |weight, at| weight.chain(op.mask, [dw[at], ds[at]]));
        d_theta.write(op.d_theta);
        d_spread.write(op.d_spread);
        Ok(())
    }

    fn forward(&self, op: Forward<'_>, mode: Mode) -> Result<()> {
        products::forward(op, mode);
        Ok(())
    }

    fn forward_mean(&self, op: ForwardMean<'_>, mode: Mode) -> Result<()> {
        op.in_two_passes(self, mode)
    }

    fn backward_input(&self, op: BackwardInput<'_>, mode: Mode) -> Result<()> {
        products::backward_input(op, mode);
        Ok(())
    }

    fn backward_weight(&self, op: BackwardWeight<'_>, mode: Mode) -> Result<()> {
        let map = Map::new(op.convolution, mode);
        let gradients = products::weight_gradients([op.g, op.x, op.s], op.sampled, map);
        for (gradient, out) in gradients.iter().zip([Some(op.dw), op.ds, op.db]) {
            out.into_iter().for_each(|out| gradient.keep(out, op.accumulate));
        }
        Ok(())
    }

    fn backward_update(&self, op: BackwardUpdate<'_>, mode: Mode) -> Result<()> {
        let map = Map::new(None, mode);
        let mask = op.update.mask;
        let [dw, ds, db] = products::weight_gradients([op.g, op.x, op.s()?], op.sampled, map);
        if let Some(bias) = op.bias {
            optimise(bias, &db, op.update.step);
        }
        step_posterior(op.update, [dw, ds], |weight, raw| weight.chain(mask, raw));
        Ok(())
    }

    fn kl(&self, op: Kl<'_>, _: Mode) -> Result<()> {
        let of = op.divergence;
        let factor = f64::from(op.divergence.factor);
        let terms = for_divergence(of, |weight| {
            [factor * weight.kl(of.prior), f64::from(!weight.is_pruned(op.mask))]
        });
        fill(op.totals, |_, j| terms[j].values().iter().sum());
        Ok(())
    }

    fn kl_backward(&self, op: KlBackward<'_>, _: Mode) -> Result<()> {
        let of = op.divergence;
        let [d_theta, d_spread] =
            for_divergence(of, |weight| weight.kl_gradients(of.prior, of.factor.into()));
        op.d_theta.into_iter().for_each(|out| d_theta.keep(out, op.accumulate));
        d_spread.keep(op.d_spread, op.accumulate);
        Ok(())
    }

    fn count_kept(&self, op: CountKept<'_>, _: Mode) -> Result<()> {
        pruning::count_kept(op);
        Ok(())
    }

    fn prune_groups(&self, op: PruneGroups<'_>, _: Mode) -> Result<()> {
        pruning::prune_groups(op);
        Ok(())
    }

    fn update(&self, op: Update<'_>, _: Mode) -> Result<()> {
        let decay = f64::from(op.weight_decay);
        let ceiling = f64::from(op.ceiling);
        let gradient = Matrix::read(op.gradient)
            .zip(&Matrix::read(op.parameter.value.view()), |g, value| g + decay * value);
        let values = optimise(op.parameter, &gradient, op.step);
        Matrix::read(values.view())
            .map(|value| if value > ceiling { ceiling } else { value })
            .write(values);
        Ok(())
    }

    fn update_posterior(&self, op: UpdatePosterior<'_>, _: Mode) -> Result<()> {
        step_posterior(op.update, [op.d_theta, op.d_log_sigma2].map(Matrix::read), |_, given| {
            given
        });
        Ok(())
    }

    fn dropout(&self, op: Dropout<'_>, _: Mode) -> Result<()> {
        units::dropout(op);
        Ok(())
    }

    fn dropout_backward(&self, op: DropoutBackward<'_>, _: Mode) -> Result<()> {
        units::dropout_backward(op);
        Ok(())
    }

    fn activate(&self, op: Activate<'_>, _: Mode) -> Result<()> {
        units::activate(op);
        Ok(())
    }

    fn activate_backward(&self, op: ActivateBackward<'_>, _: Mode) -> Result<()> {
        units::activate_backward(op);
        Ok(())
    }

    fn average_pool(&self, op: AveragePool<'_>, _: Mode) -> Result<()> {
        units::average_pool(op);
        Ok(())
    }

    fn average_pool_backward(&self, op: AveragePoolBackward<'_>, _: Mode) -> Result<()> {
        units::average_pool_backward(op);
        Ok(())
    }

    fn max_pool(&self, op: MaxPool<'_>, _: Mode) -> Result<()> {
        units::max_pool(op);
        Ok(())
    }

    fn max_pool_backward(&self, op: MaxPoolBackward<'_>, _: Mode) -> Result<()> {
        units::max_pool_backward(op);
        Ok(())
    }

    fn sum(&self, op: Sum<'_>, _: Mode) -> Result<()> {
        let values = Matrix::read(op.values);
        let terms = op.factors.map(|factors| values.zip(&Matrix::read(factors), |a, b| a * b));
        terms.unwrap_or(values).summed(op.out.shape()).write(op.out);
        Ok(())
    }

    fn convert(&self, op: Convert<'_>, _: Mode) -> Result<()> {
        Matrix::read(op.from).write(op.to);
        Ok(())
    }

    fn sample_weights(&self, op: SampleWeights<'_>, _: Mode) -> Result<()> {
        let w = op.w.map(Matrix::read);
        let s = Matrix::read(op.s);
        let mean = |i, j| w.as_ref().map_or(0.0, |w| w[[i, j]]);
        let draw = |i, j| formulas::sample(mean(i, j), s[[i, j]], formulas::normal(op.noise, i, j));
        fill(op.out, |i, j| draw(i, j).0);
        fill(op.weight_r, |i, j| draw(i, j).1);
        Ok(())
    }

    fn sample_outputs(&self, op: SampleOutputs<'_>, _: Mode) -> Result<()> {
        let mean = Matrix::read(op.mean);
        let variance = op.variance.map(Matrix::read);
        fill(op.y, |i, j| {
            let at = [i % mean.shape()[0], j];
            let noisy = variance
                .as_ref()
                .map(|all| formulas::sample(mean[at], all[at], formulas::normal(op.noise, i, j)).0);
            formulas::activate(op.activation, noisy.unwrap_or(mean[at]))
        });
        Ok(())
    }

    fn fill_noise(&self, op: FillNoise<'_>, _: Mode) -> Result<()> {
        fill(op.out, |i, j| match op.distribution {
            Distribution::Normal => formulas::normal(op.noise, i, j),
            Distribution::Sign => formulas::sign(op.noise, i, j),
        });
        Ok(())
    }

    fn transpose_rows(&self, op: TransposeRows<'_>, _: Mode) -> Result<()> {
        let from = Matrix::read(op.from);
        let [rows, cols] = op.shape;
        fill(op.to, |i, j| from[[i, j % rows * cols + j / rows]]);
        Ok(())
    }

    fn sparse_forward(&self, op: SparseForward<'_>, mode: Mode) -> Result<()> {
        sparse::forward(op, mode.layout);
        Ok(())
    }

    fn gather(&self, op: Gather<'_>, _: Mode) -> Result<()> {
        let [indices, offset, scale] = [op.indices, op.offset, op.scale].map(Matrix::read);
        let rows = indices.values().iter().map(|&index| index as usize);
        let rows: Vec<_> = rows.map(|row| Matrix::read(op.source.rows(row..row + 1))).collect();
        fill(op.out, |i, j| {
            (rows[i].values().get(j).unwrap_or(&f64::NAN) - offset[[0, j]]) * scale[[0, j]]
        });
        Ok(())
    }

    fn score(&self, op: Score<'_>, _: Mode) -> Result<()> {
        units::score(op);
        Ok(())
    }
}
