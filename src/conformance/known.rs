//! Small inputs whose right values are known without the reference. Each stands for a kind of
//! fault that implementations of variational dropout are prone to.

use super::{Failure, expect_close};
use crate::nn::{Parameters, Pruning, Trace};
use crate::ops::{
    Divergence, FillNoise, Gather, Kl, KlBackward, Operands, Parameter, Posterior, PosteriorStep,
    Prior, Score, UpdatePosterior,
};
use crate::{
    Activation, DType, Device, Draw, Estimator, Layer, Loss, Precision, Purpose, Result, Rule,
    Spec, Step, Tensor, Threshold,
};

pub(super) type Known = fn(&Device) -> Result<(), Failure>;

macro_rules! named {
    ($($case:ident),+ $(,)?) => { &[$((stringify!($case), $case)),+] };
}

pub(super) use named;

pub(super) const ALL: &[(&str, Known)] = named![
    zero_variance_gives_finite_gradients,
    a_zero_weight_is_pruned_and_has_no_kl,
    the_bias_stays_out_of_the_variance,
    a_tiny_weight_can_be_pruned,
    large_and_small_inputs_keep_their_deviation,
    the_kl_is_a_sum_of_the_published_values,
    the_kl_is_finite_over_the_whole_range,
    rows_draw_their_own_noise,
    a_layer_needs_no_bias,
    the_report_and_the_mask_agree,
    shards_draw_what_the_whole_batch_would,
    noise_does_not_depend_on_the_launch,
    dead_weights_are_stored_as_zero,
    a_nan_is_never_hidden,
    indices_out_of_range_give_nan,
];

/// Within the relative error that the device's precision allows a product.
pub(super) fn expect(
    device: &Device,
    name: &str,
    got: &[f64],
    want: &[f64],
) -> Result<(), Failure> {
    let relative = match device.precision() {
        Precision::F32 => 2e-5,
        Precision::Tf32 => 3e-3,
        Precision::Bf16 | Precision::F16 => 1.5e-2,
    };
    expect_close(name, got, want, want.len(), |want| relative * want.abs())
}

pub(super) fn expect_within(
    name: &str,
    got: &[f64],
    want: &[f64],
    bound: f64,
) -> Result<(), Failure> {
    expect_close(name, got, want, want.len(), |_| bound)
}

pub(super) fn expect_nan(name: &str, got: &[f64], want: &[bool]) -> Result<(), Failure> {
    let got: Vec<_> = got.iter().map(|value| f64::from(value.is_nan())).collect();
    expect_within(name, &got, &want.iter().map(|&nan| nan.into()).collect::<Vec<_>>(), 0.0)
}

/// A layer with one output.
fn unit(device: &Device, theta: &[f32], log_sigma2: &[f32], bias: Option<f32>) -> Result<Layer> {
    let spec = Spec { bias: bias.is_some(), ..Spec::linear(theta.len(), 1) };
    Layer::new(
        device,
        spec,
        &Parameters {
            theta: theta.into(),
            spread: Some(log_sigma2.into()),
            bias: bias.map(|bias| vec![bias]),
            bias_spread: None,
        },
    )
}

fn input(layer: &Layer, x: &[f64]) -> Result<Tensor> {
    let device = layer.device();
    device.tensor_as(
        device.precision().dtype(),
        x,
        [x.len() / layer.spec().inputs(), layer.spec().inputs()],
    )
}

pub(super) fn mean(layer: &mut Layer, x: &[f64]) -> Result<Vec<f64>> {
    Ok(sample_by(Estimator::Lrt, layer, x, None)?.0)
}

pub(super) const DRAW: Draw = Draw { seed: 1, index: 2, row_offset: 0 };

pub(super) fn sample_by(
    estimator: Estimator,
    layer: &mut Layer,
    x: &[f64],
    draw: Option<Draw>,
) -> Result<(Vec<f64>, Trace)> {
    let x = input(layer, x)?;
    let mut y = layer.device().zeros(DType::F32, [x.shape()[0], layer.spec().outputs()])?;
    let mut trace = Trace::new(layer, 0, estimator, x.shape()[0])?;
    layer.forward(x.view(), draw, &mut trace, y.view_mut())?;
    Ok((y.to_vec()?, trace))
}

fn sample(layer: &mut Layer, x: &[f64]) -> Result<Vec<f64>> {
    Ok(sample_by(Estimator::Lrt, layer, x, Some(DRAW))?.0)
}

fn normals(device: &Device, shape: [usize; 2]) -> Result<Vec<f64>> {
    let mut out = device.zeros(DType::F32, shape)?;
    device.fill_noise(FillNoise::normal(DRAW.noise(Purpose::Activation, 0), out.view_mut()))?;
    out.to_vec()
}

/// The standard deviation of a layer whose mean output is zero.
fn deviation(layer: &mut Layer, x: f64) -> Result<f64> {
    Ok(sample(layer, &[x])?[0] / normals(layer.device(), [1, 1])?[0])
}

/// The KL and the kept count, and the KL's gradients.
fn kl(device: &Device, theta: &[f32], log_sigma2: &[f32]) -> Result<[Vec<f64>; 3]> {
    let shape = [1, theta.len()];
    let mut d_theta = device.zeros(DType::F32, shape)?;
    let mut d_log_sigma2 = device.zeros(DType::F32, shape)?;
    let mut totals = device.zeros(DType::F64, [1, 2])?;
    let theta = device.tensor(theta, shape)?;
    let log_sigma2 = device.tensor(log_sigma2, shape)?;
    let divergence = Divergence {
        posterior: Posterior::free(theta.view(), log_sigma2.view()),
        prior: Prior::LogUniform,
        centre: None,
        factor: 1.0,
    };
    let mask = Some(Threshold::default());
    let mut workspace = device.zeros(DType::F64, Kl::WORKSPACE)?;
    device.kl(Kl {
        divergence,
        mask,
        workspace: workspace.view_mut(),
        totals: totals.view_mut(),
    })?;
    device.kl_backward(KlBackward {
        divergence,
        d_theta: Some(d_theta.view_mut()),
        d_spread: d_log_sigma2.view_mut(),
        accumulate: false,
    })?;
    Ok([totals.to_vec()?, d_theta.to_vec()?, d_log_sigma2.to_vec()?])
}

fn zero_variance_gives_finite_gradients(device: &Device) -> Result<(), Failure> {
    let mut layer = unit(device, &[1.0, 2.0], &[-10.0; 2], Some(0.5))?;
    for estimator in Estimator::ALL {
        let (y, mut trace) = sample_by(estimator, &mut layer, &[0.0; 2], Some(DRAW))?;
        let x = input(&layer, &[0.0; 2])?;
        let g = device.tensor_as(x.dtype(), &[1.0], [1, 1])?;
        let mut gradients = layer.gradients()?;
        let mut dx = device.zeros(DType::F32, [1, 2])?;
        layer.backward(
            (x.view(), Activation::Identity),
            g.view(),
            &mut trace,
            Some(dx.view_mut()),
            Some(&mut gradients),
        )?;
        let gradients = gradients.try_map(|gradient| gradient.to_vec())?;
        let all = [y, gradients.theta, gradients.spread.unwrap_or_default()].concat();
        expect_within("y, dw and ds", &all, &[0.5, 0.0, 0.0, 0.0, 0.0], 1e-12)?;
        // The other estimators' gradients pass through noisy weights.
        expect_within(
            "dx",
            &dx.to_vec()?,
            &[1.0, 2.0],
            if estimator == Estimator::Lrt { 0.0 } else { 0.05 },
        )?;
    }
    Ok(())
}

fn a_zero_weight_is_pruned_and_has_no_kl(device: &Device) -> Result<(), Failure> {
    expect_within("KL, kept and gradients", &kl(device, &[0.0], &[-10.0])?.concat(), &[0.0; 4], 0.0)
}

fn the_bias_stays_out_of_the_variance(device: &Device) -> Result<(), Failure> {
    let mut layer = unit(device, &[1.0], &[0.01f32.ln()], Some(-1.0))?;
    expect(
        device,
        "mean and deviation",
        &[mean(&mut layer, &[1.0])?[0], deviation(&mut layer, 1.0)?],
        &[0.0, 0.1],
    )
}

fn a_tiny_weight_can_be_pruned(device: &Device) -> Result<(), Failure> {
    let mut layer = unit(device, &[1e-6], &[-20.0], None)?;
    // Its log alpha is 7.631.
    for (threshold, kept) in [(3.0, 0.0), (7.63, 0.0), (7.632, 1.0)] {
        layer.set_pruning(Pruning { threshold: Threshold::new(threshold)?, in_training: true });
        expect_within("kept", &[layer.summary()?.kept as f64], &[kept], 0.0)?;
    }
    Ok(())
}

fn large_and_small_inputs_keep_their_deviation(device: &Device) -> Result<(), Failure> {
    let mut layer = unit(device, &[0.0], &[-10.0], None)?;
    let got = [deviation(&mut layer, 300.0)?, deviation(&mut layer, 1e-4)?];
    expect(device, "deviation", &got, &[2.021_384, 6.737_947e-7])
}

fn the_kl_is_a_sum_of_the_published_values(device: &Device) -> Result<(), Failure> {
    let table = [
        (-8.0, 4.635_899),
        (-4.0, 2.634_208),
        (-2.0, 1.540_533),
        (0.0, 0.431_239),
        (3.0, 0.025_420),
        (8.0, 0.000_168),
    ];
    table.into_iter().try_for_each(|(log_alpha, each)| {
        expect_within(
            "KL of 100 weights",
            &kl(device, &[1.0; 100], &[log_alpha; 100])?[0][..1],
            &[100.0 * each],
            3e-4,
        )
    })
}

fn the_kl_is_finite_over_the_whole_range(device: &Device) -> Result<(), Failure> {
    let grid = |theta| [-100.0, -60.0, 0.0, 80.0].map(|log_sigma2| (theta, log_sigma2));
    let (theta, log_sigma2): (Vec<f32>, Vec<f32>) =
        [0.0, 1e-12, -1.0, 1e6].into_iter().flat_map(grid).unzip();
    let got = kl(device, &theta, &log_sigma2)?.concat();
    let want = kl(&Device::reference(), &theta, &log_sigma2)?.concat();
    expect_close("KL, kept and gradients", &got, &want, want.len(), |want| 1e-5 * want.abs() + 1e-8)
}

fn rows_draw_their_own_noise(device: &Device) -> Result<(), Failure> {
    const PAIRS: usize = 4000;
    let y = sample(&mut unit(device, &[0.0], &[0.25f32.ln()], None)?, &[2.0; 2 * PAIRS])?;
    let moment =
        |a: usize, b: usize| y.chunks(2).map(|pair| pair[a] * pair[b]).sum::<f64>() / PAIRS as f64;
    expect_within(
        "variances and covariance",
        &[moment(0, 0), moment(1, 1), moment(0, 1)],
        &[1.0, 1.0, 0.0],
        0.08,
    )
}

fn a_layer_needs_no_bias(device: &Device) -> Result<(), Failure> {
    expect_within(
        "mean",
        &mean(&mut unit(device, &[3.0, 4.0], &[-10.0; 2], None)?, &[1.0, 2.0])?,
        &[11.0],
        0.0,
    )
}

fn the_report_and_the_mask_agree(device: &Device) -> Result<(), Failure> {
    let mut layer = unit(device, &[1.0; 3], &[2.9, 3.05, 3.1], None)?;
    for (threshold, kept) in [(3.0, 1.0), (4.0, 3.0)] {
        layer.set_pruning(Pruning { threshold: Threshold::new(threshold)?, in_training: true });
        let y = mean(&mut layer, &[1.0; 3])?[0];
        let summary = layer.summary()?;
        expect_within(
            "mean and sparsity",
            &[y, summary.sparsity()],
            &[kept, 1.0 - kept / 3.0],
            0.0,
        )?;
    }
    Ok(())
}

fn shards_draw_what_the_whole_batch_would(device: &Device) -> Result<(), Failure> {
    let mut layer = unit(device, &[1.0], &[-1.0], None)?;
    let x = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
    Estimator::ALL.into_iter().try_for_each(|estimator| {
        let mut rows = |x, row_offset| {
            sample_by(estimator, &mut layer, x, Some(Draw { row_offset, ..DRAW })).map(|(y, _)| y)
        };
        expect_within("y", &[rows(&x[..4], 0)?, rows(&x[4..], 4)?].concat(), &rows(&x, 0)?, 0.0)
    })
}

fn noise_does_not_depend_on_the_launch(device: &Device) -> Result<(), Failure> {
    expect_within("a row", &normals(device, [1, 40_961])?[..3], &normals(device, [1, 3])?, 0.0)?;
    expect_within("a column", &normals(device, [4_097, 1])?[..3], &normals(device, [3, 1])?, 0.0)
}

/// One Adam step on one weight with no gradient. Returns `theta`, its moments, and `w`.
fn coast(device: &Device, [theta, first, second]: [f32; 3]) -> Result<Vec<f64>> {
    let scalars = [theta, first, second, 0.0, -10.0, 0.0, 0.0, 0.0, 0.0]
        .map(|value| device.tensor(&[value], [1, 1]));
    let mut all = scalars.into_iter().collect::<Result<Vec<_>>>()?;
    let [theta, first, second, w, log_sigma2, l_first, l_second, s, zero] = &mut all[..] else {
        unreachable!()
    };
    let [theta, log_sigma2] =
        [[theta, first, second], [log_sigma2, l_first, l_second]].map(|[value, first, second]| {
            Parameter {
                value: value.view_mut(),
                first_moment: first.view_mut(),
                second_moment: Some(second.view_mut()),
            }
        });
    let step = Step { rule: Rule::ADAM, learning_rate: 1e-3, index: 9 };
    let mask = Some(Threshold::default());
    let operands = Some(Operands { w: w.view_mut(), s: s.view_mut() });
    let update = PosteriorStep { theta, log_sigma2, kl_weight: 1e-5, mask, step, operands };
    device.update_posterior(UpdatePosterior {
        d_theta: zero.view(),
        d_log_sigma2: zero.view(),
        update,
    })?;
    all[..4].iter().map(|tensor| Ok(tensor.to_vec()?[0])).collect()
}

fn dead_weights_are_stored_as_zero(device: &Device) -> Result<(), Failure> {
    expect_within(
        "theta, its moments and w",
        &coast(device, [1e-36, 1e-36, 1e-36])?,
        &[0.0; 4],
        0.0,
    )
}

fn a_nan_is_never_hidden(device: &Device) -> Result<(), Failure> {
    expect_nan("w", &coast(device, [f32::NAN, 0.0, 0.0])?[3..], &[true])?;
    expect_nan("KL of a NaN theta", &kl(device, &[f32::NAN], &[0.0])?[0][..1], &[true])?;
    expect_nan("KL of a NaN log_sigma2", &kl(device, &[1.0], &[f32::NAN])?[0][..1], &[true])?;
    let spec = Spec { activation: Activation::Relu, ..Spec::linear(1, 1) };
    let mut layer = Layer::new(device, spec, &Parameters::initial(&spec, 0)?)?;
    expect_nan("ReLU", &sample(&mut layer, &[f64::NAN, 1.0])?, &[true, false])
}

fn indices_out_of_range_give_nan(device: &Device) -> Result<(), Failure> {
    let indices = device.tensor(&[0, 1, u32::MAX], [3, 1])?;
    let ones = device.tensor(&[1.0f32; 3], [3, 1])?;
    let mut out = device.zeros(DType::F32, [3, 1])?;
    let one = ones.view().rows(0..1);
    device.gather(Gather {
        source: one,
        indices: indices.view(),
        offset: one,
        scale: one,
        out: out.view_mut(),
    })?;
    expect_nan("rows", &out.to_vec()?, &[false, true, true])?;
    let mut scores = device.zeros(DType::F32, [3, 2])?;
    let outputs = ones.view();
    let targets = indices.view();
    let gradient = Some((1.0, out.view_mut()));
    device.score(Score {
        loss: Loss::CrossEntropy,
        outputs,
        targets,
        scores: scores.view_mut(),
        gradient,
        noise: None,
    })?;
    expect_nan("scores", &scores.to_vec()?, &[false, false, true, false, true, false])
}
