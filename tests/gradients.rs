//! Analytic gradients against finite differences of the loss, which is computed here in f64.

mod common;

use sparse_vd::nn::{Connection, Correlation, Parameters, PoolKind, Sampling, Snapshot};
use sparse_vd::ops::{Convolution, Prior, Variance, Window};
use sparse_vd::reference::formulas::{self, Weight};
use sparse_vd::{
    Activation, DType, Device, Draw, Estimator, Likelihood, Method, Noise, Optimizer, Purpose,
    Rates, Rule, Sequential, Spec, Tape,
};

const LABELS: [u32; 3] = [2, 0, 1];
const DRAW: Draw = Draw { seed: 3, index: 5, row_offset: 7 };
const KL_WEIGHT: f64 = 0.02;
const CONVOLUTION: Convolution = Convolution {
    input: [2, 4, 3],
    out_channels: 4,
    window: Window { kernel_size: [2, 3], stride: [1, 1], padding: [0, 1], dilation: [2, 1] },
    groups: 2,
};
const POOL: Window = Window::square(2, 1);

fn values(key: u64, count: usize, scale: f64) -> Vec<f32> {
    (0..count)
        .map(|i| (scale * formulas::normal(Noise { key, ..Noise::default() }, i, 0)) as f32)
        .collect()
}

/// Two convolutions, the second of them pooled, and two linear layers.
fn start(method: Method, likelihood: &Likelihood) -> Snapshot {
    let first =
        Convolution { out_channels: 2, window: Window::square(1, 1), groups: 1, ..CONVOLUTION };
    let specs = [
        Spec { activation: Activation::Tanh, ..Spec::new(Connection::Conv2d(first)) },
        Spec {
            activation: Activation::Tanh,
            pool: Some(POOL),
            ..Spec::new(Connection::Conv2d(CONVOLUTION))
        },
        Spec { activation: Activation::Relu, ..Spec::linear(8, 5) },
        Spec::linear(5, 3),
    ];
    let mut key = 10;
    let layers = specs.map(|spec| {
        let spec = Spec { method, ..spec };
        let parameters = spec.shapes().zip(spec.names()).map(|([rows, cols], name)| {
            key += 1;
            let shift = if matches!(name, "weight" | "bias") { 0.0 } else { -3.0 };
            values(key, rows * cols, 0.6).iter().map(|value| value + shift).collect()
        });
        (spec, parameters)
    });
    Snapshot {
        layers: layers.into(),
        preprocessing: None,
        likelihood: likelihood.clone(),
        provenance: None,
    }
}

fn flatten(model: &Snapshot) -> Vec<f64> {
    let noise = if let Likelihood::Gaussian { log_variance, .. } = &model.likelihood {
        &log_variance[..]
    } else {
        &[]
    };
    model
        .layers
        .iter()
        .flat_map(|(_, all)| all.as_ref())
        .flatten()
        .chain(noise)
        .map(|&value| value.into())
        .collect()
}

fn family(method: Method) -> Option<(Variance, Prior)> {
    match method {
        Method::SparseVd => Some((Variance::Free, Prior::LogUniform)),
        Method::MeanField { prior_scale } => {
            Some((Variance::Softplus, Prior::Gaussian { scale: prior_scale }))
        }
        Method::VariationalDropout { kl, .. } => {
            Some((Variance::Tied, [Prior::Cubic, Prior::Bound, Prior::LogUniform][kl as usize]))
        }
        _ => None,
    }
}

/// One layer in f64. A linear one is a convolution on images of one pixel.
struct Plain<'a> {
    spec: Spec,
    parameters: Parameters<&'a [f64]>,
    sampling: Sampling,
}

impl Plain<'_> {
    fn correlated(&self) -> bool {
        matches!(
            self.spec.method,
            Method::VariationalDropout { noise: Correlation::Correlated, .. }
        )
    }

    /// The one of `count` noisy values that comes `at`th, with its share of a spread.
    fn weight(
        &self,
        theta: f64,
        spreads: Option<&[f64]>,
        at: usize,
        count: usize,
    ) -> Option<Weight> {
        let ((variance, _), spreads) = family(self.spec.method).zip(spreads)?;
        Some(Weight { theta, spread: spreads[at / (count / spreads.len())], variance })
    }

    fn kl(&self) -> f64 {
        let Parameters { theta, spread, bias, bias_spread } = self.parameters;
        let ones = vec![1.0; self.spec.input()[0]];
        let parts =
            [(if self.correlated() { &ones } else { theta }, spread), (bias.unwrap(), bias_spread)];
        let all = parts.into_iter().flat_map(|(means, spreads)| {
            (0..means.len()).filter_map(move |at| self.weight(means[at], spreads, at, means.len()))
        });
        all.map(|weight| weight.kl(family(self.spec.method).unwrap().1)).sum()
    }

    fn factor(&self, b: usize, input: usize) -> f64 {
        let noise = self.sampling.noise(Purpose::Mask);
        let gaussian = |alpha: f64| 1.0 + alpha.sqrt() * formulas::normal(noise, b, input);
        match self.spec.method {
            Method::BinaryDropout { rate } => {
                f64::from(formulas::mask_bits(noise, b, input) as f32 >= rate * 65536.0)
                    / (1.0 - f64::from(rate))
            }
            Method::GaussianDropout { rate } => gaussian((rate / (1.0 - rate)).into()),
            _ if self.correlated() => gaussian(
                self.weight(1.0, self.parameters.spread, input, self.spec.inputs())
                    .unwrap()
                    .spread
                    .exp(),
            ),
            _ => 1.0,
        }
    }

    /// The normal value that an estimator of weight noise gives weight (n, k) in example b.
    fn weight_normal(&self, [b, n, k]: [usize; 3], channel: usize) -> f64 {
        let noise = self.sampling.noise(Purpose::Weight);
        let sign = |purpose, col| formulas::sign(self.sampling.noise(purpose), b, col);
        match self.sampling.estimator {
            Estimator::PerExample if self.spec.convolution().is_some() => formulas::normal(
                Noise { row_offset: 0, ..noise },
                (noise.row_offset as usize + b) * self.spec.weights()[0] + n,
                k,
            ),
            Estimator::PerExample => formulas::example_normal(noise, b, n, k),
            Estimator::Flipout => {
                formulas::normal(noise, n, k)
                    * sign(Purpose::InputSigns, channel)
                    * sign(Purpose::OutputSigns, n)
            }
            _ => formulas::normal(noise, n, k),
        }
    }

    fn output(&self, b: usize, x: &[f64], [n, row, col]: [usize; 3]) -> f64 {
        let (spec, all, [outputs, depth]) = (self.spec, self.parameters, self.spec.weights());
        let of = spec.convolution().unwrap_or(Convolution {
            input: spec.input(),
            out_channels: outputs,
            window: Window::square(1, 1),
            groups: 1,
        });
        let (group, taps, [_, height, width]) =
            (n / (outputs / of.groups), of.window.taps(), of.input);
        let (mut mean, mut variance, mut noise) = (all.bias.unwrap()[n], 0.0, 0.0);
        if let Some(bias) = self.weight(mean, all.bias_spread, n, outputs) {
            mean += bias.operands(None)[1].sqrt()
                * formulas::normal(self.sampling.noise(Purpose::Bias), 0, n);
        }
        for k in 0..depth {
            let (channel, tap) = (
                group * depth / taps + k / taps,
                [k % taps / of.window.kernel_size[1], k % of.window.kernel_size[1]],
            );
            let [i, j] = [(0, row), (1, col)].map(|(axis, at)| {
                (at + tap[axis] * of.window.dilation[axis]).wrapping_sub(of.window.padding[axis])
            });
            if i < height && j < width {
                let (input, at) = ((channel * height + i) * width + j, n * depth + k);
                let weight = self.weight(
                    all.theta[at],
                    all.spread.filter(|_| !self.correlated()),
                    at,
                    all.theta.len(),
                );
                let (x, [w, s]) = (
                    x[input] * self.factor(b, input),
                    weight.map_or([all.theta[at], 0.0], |own| own.operands(spec.mask(true))),
                );
                (mean, variance, noise) = (
                    mean + x * w,
                    variance + x * x * s,
                    noise + x * s.sqrt() * self.weight_normal([b, n, k], channel),
                );
            }
        }
        if self.sampling.estimator == Estimator::Lrt {
            let place =
                (DRAW.row_offset as usize + b) * of.positions() + row * of.output()[2] + col;
            noise = variance.sqrt()
                * formulas::group_normal(
                    self.sampling.noise(Purpose::Activation),
                    place,
                    group,
                    n % (outputs / of.groups),
                );
        }
        formulas::activate(spec.activation, mean + noise)
    }

    fn apply(&self, b: usize, x: &[f64]) -> Vec<f64> {
        let ([_, height, width], side) =
            (self.spec.output(), self.spec.pool.map_or(1, |pool| pool.kernel_size[0]));
        let pooled = |at: usize| {
            let window = (0..side * side).map(|tap| {
                [at / (height * width), at / width % height + tap / side, at % width + tap % side]
            });
            let values = window.map(|place| self.output(b, x, place));
            match self.spec.pool_kind {
                PoolKind::Average => values.sum::<f64>() / (side * side) as f64,
                _ => values.fold(f64::MIN, f64::max),
            }
        };
        (0..self.spec.outputs()).map(pooled).collect()
    }
}

fn objective(model: &Snapshot, mut flat: &[f64], estimator: Estimator) -> f64 {
    let x: Vec<f64> = values(1, LABELS.len() * 24, 1.0).into_iter().map(f64::from).collect();
    let (mut rows, mut kl): (Vec<_>, _) = (x.chunks(24).map(<[f64]>::to_vec).collect(), 0.0);
    for (layer, (spec, given)) in model.layers.iter().enumerate() {
        let parameters = given.as_ref().map(|values| flat.split_off(..values.len()).unwrap());
        let plain = Plain {
            spec: *spec,
            parameters,
            sampling: Sampling { estimator, draw: DRAW, layer, salt: 0 },
        };
        rows = rows.iter().enumerate().map(|(b, row)| plain.apply(b, row)).collect();
        kl += plain.kl();
    }
    let nll = |(row, label): (&Vec<f64>, u32)| match model.likelihood {
        Likelihood::Categorical => formulas::log_sum_exp(row) - row[label as usize],
        Likelihood::Bernoulli => {
            row.iter().map(|y| y.exp().ln_1p() - y * f64::from(label) / 2.0).sum()
        }
        Likelihood::Gaussian { .. } => row
            .iter()
            .zip(flat)
            .map(|(y, log)| 0.5 * ((y - f64::from(label) / 2.0).powi(2) / log.exp() + log))
            .sum(),
    };
    rows.iter().zip(LABELS).map(nll).sum::<f64>() / LABELS.len() as f64 + KL_WEIGHT * kl
}

/// One step of plain descent moves each parameter against its gradient.
fn analytic(
    device: &Device,
    fused: bool,
    start: &Snapshot,
    estimator: Estimator,
) -> sparse_vd::Result<Vec<f64>> {
    let (mut model, rows) = (Sequential::from_snapshot(device, start)?, LABELS.len());
    let x = device.tensor(&values(1, rows * 24, 1.0), [rows, 24])?;
    let targets = match start.likelihood {
        Likelihood::Categorical => device.tensor(&LABELS, [rows, 1])?,
        _ => {
            device.tensor(LABELS.map(|label| [label as f32 / 2.0; 3]).as_flattened(), [rows, 3])?
        }
    };
    let mut tape = Tape::new(&model, estimator, 9)?;
    tape.sample(&mut model, x.view(), DRAW)?;
    tape.score(&model, targets.view(), device.zeros(DType::F32, [rows, 2])?.view_mut())?;
    let mut optimizer = Optimizer::new(&model, Rule::Sgd { momentum: 0.0 })?;
    let rates = Rates { learning_rate: 0.5, kl_weight: KL_WEIGHT };
    if fused {
        optimizer.backward_and_step(&mut model, &mut tape, x.view(), None, rates)?;
    } else {
        tape.backward(&model, x.view(), None)?;
        optimizer.step(&mut model, &mut tape, rates)?;
    }
    // The likelihood's noise takes steps five times as long.
    let weights = start.layers.iter().flat_map(|(_, all)| all.as_ref()).flatten().count();
    let moves = flatten(start).into_iter().zip(flatten(&model.snapshot()?)).enumerate();
    Ok(moves
        .map(|(at, (before, after))| (before - after) / if at < weights { 0.5 } else { 2.5 })
        .collect())
}

fn assert_follows_the_finite_differences(model: &Snapshot, estimator: Estimator) {
    let moved = |at: usize, by: f64| {
        let mut flat = flatten(model);
        flat[at] += by;
        objective(model, &flat, estimator)
    };
    let slopes: Vec<_> =
        (0..flatten(model).len()).map(|at| (moved(at, 1e-6) - moved(at, -1e-6)) / 2e-6).collect();
    for (device, fused) in [false, true]
        .into_iter()
        .flat_map(|fused| [(Device::reference(), fused), (common::cpu(1), fused)])
    {
        for (at, (got, want)) in
            analytic(&device, fused, model, estimator).unwrap().into_iter().zip(&slopes).enumerate()
        {
            assert!(
                (got - want).abs() < 4e-6 + 2e-5 * want.abs(),
                "{device:?}, {estimator}, {:?}, {:?}, parameter {at}: {got}, not {want}",
                model.layers[0].0.method,
                model.likelihood
            );
        }
    }
}

#[test]
fn every_method_and_estimator_follows_the_finite_differences() {
    for method in common::methods() {
        Estimator::ALL.into_iter().for_each(|estimator| {
            assert_follows_the_finite_differences(
                &start(method, &Likelihood::Categorical),
                estimator,
            )
        });
    }
}

#[test]
fn every_activation_and_pooling_follows_the_finite_differences() {
    for (tail, method) in common::TAILS.into_iter().zip(common::methods().into_iter().cycle()) {
        for method in [Method::SparseVd, method] {
            let model = common::with_tail(start(method, &Likelihood::Categorical), tail);
            assert_follows_the_finite_differences(&model, Estimator::Lrt);
        }
    }
}

#[test]
fn every_likelihood_follows_the_finite_differences() {
    for likelihood in [
        Likelihood::Bernoulli,
        Likelihood::Gaussian { log_variance: vec![0.3, -0.2, 1.0], learned: true },
    ] {
        assert_follows_the_finite_differences(
            &start(Method::SparseVd, &likelihood),
            Estimator::Lrt,
        );
    }
}

#[test]
fn pruned_weights_can_stay_in_the_mean() {
    let mut model = start(Method::SparseVd, &Likelihood::Categorical);
    assert!(model.layers.iter().any(|(spec, all)| all.masked(spec).contains(&0.0)));
    model.layers.iter_mut().for_each(|(spec, _)| spec.pruning.in_training = false);
    assert_follows_the_finite_differences(&model, Estimator::Lrt);
}

#[test]
fn the_kl_gradients_follow_the_finite_differences() {
    for (theta, log_sigma2) in
        [(1.0, -20.0), (-0.3, -4.0), (0.01, -10.0), (-1e-4, -12.0), (2.0, 6.0)]
    {
        let slope = |[a, b]: [f64; 2]| {
            formulas::kl(theta + a, log_sigma2 + b) - formulas::kl(theta - a, log_sigma2 - b)
        };
        let want = [slope([1e-6 * theta, 0.0]) / (2e-6 * theta), slope([0.0, 1e-6]) / 2e-6];
        for (got, want) in formulas::kl_gradients(theta, log_sigma2).into_iter().zip(want) {
            assert!((got / want - 1.0).abs() < 1e-6, "at {theta}, {log_sigma2}: {got}, not {want}");
        }
    }
}

#[test]
fn a_backward_pass_refuses_weights_that_another_pass_has_pruned_since() {
    let device = common::cpu(1);
    let mut model = Sequential::mlp(&device, &[2, 3], 0).unwrap();
    model.set_pruning(sparse_vd::nn::Pruning { in_training: false, ..<_>::default() });
    let x = device.tensor(&[1.0f32, 2.0], [1, 2]).unwrap();
    let label = device.tensor(&[0u32], [1, 1]).unwrap();
    let [mut training, mut other] = [(); 2].map(|()| Tape::new(&model, Estimator::Lrt, 1).unwrap());
    training.sample(&mut model, x.view(), DRAW).unwrap();
    let mut scores = device.zeros(DType::F32, [1, 2]).unwrap();
    training.score(&model, label.view(), scores.view_mut()).unwrap();
    other.mean(&mut model, x.view()).unwrap();
    common::assert_error(training.backward(&model, x.view(), None), "run the forward pass again");
}
