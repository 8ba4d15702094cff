//! Known values of convolutions, pooling, dropout and the other priors.

use super::Failure;
use super::known::{DRAW, Known, expect, expect_nan, expect_within, mean, named, sample_by};
use crate::nn::{Approximation, Connection, Correlation, Parameters, Sharing};
use crate::ops::{Convolution, Window};
use crate::reference::formulas;
use crate::{Device, Estimator, Layer, Method, Purpose, Result, Spec};

pub(super) const ALL: &[(&str, Known)] = named![
    a_kernel_need_not_be_square,
    groups_and_dilation_keep_apart,
    pooling_lets_a_nan_through,
    dropout_keeps_the_mean_and_has_its_variance,
    a_gaussian_kl_is_a_sum,
    each_log_uniform_kl_is_near_the_exact_value,
];

/// A layer with no bias, whose weights all have one value, and whose spreads all have another.
fn uniform(device: &Device, spec: Spec, theta: f32, spread: f32) -> Result<Layer> {
    let spec = Spec { bias: false, ..spec };
    let mut values = [theta, spread].into_iter();
    let parameters: Parameters =
        spec.shapes().map(|[rows, cols]| vec![values.next().unwrap_or(spread); rows * cols]);
    Layer::new(device, spec, &parameters)
}

fn convolution(input: [usize; 3], out_channels: usize, window: Window, groups: usize) -> Spec {
    Spec::new(Connection::Conv2d(Convolution { input, out_channels, window, groups }))
}

fn a_kernel_need_not_be_square(device: &Device) -> Result<(), Failure> {
    let window = Window { kernel_size: [32, 1], stride: [16, 1], ..Window::square(1, 1) };
    let mut layer = uniform(device, convolution([1, 256, 8], 8, window, 1), 1.0, -10.0)?;
    expect_within(
        "the output's shape",
        &layer.spec().output().map(|side| side as f64),
        &[8.0, 15.0, 8.0],
        0.0,
    )?;
    expect_within("y", &mean(&mut layer, &[1.0; 256 * 8])?, &[32.0; 8 * 15 * 8], 0.0)
}

fn groups_and_dilation_keep_apart(device: &Device) -> Result<(), Failure> {
    let window = Window { padding: [2; 2], dilation: [2; 2], ..Window::square(3, 1) };
    let mut layer = uniform(device, convolution([4, 5, 5], 4, window, 2), 1.0, 0.01f32.ln())?;
    let means = mean(&mut layer, &[1.0; 100])?;
    let sample = sample_by(Estimator::Lrt, &mut layer, &[1.0; 100], Some(DRAW))?.0;
    // The centre and a corner of the last channel, which is the second of the second group.
    let found = [12, 0].map(|position| {
        let at = 75 + position;
        let xi = formulas::group_normal(DRAW.noise(Purpose::Activation, 0), position, 1, 1);
        [means[at], ((sample[at] - means[at]) / xi).powi(2)]
    });
    expect_within("means and variances", found.as_flattened(), &[18.0, 0.18, 8.0, 0.08], 1e-3)
}

fn pooling_lets_a_nan_through(device: &Device) -> Result<(), Failure> {
    let spec = Spec {
        pool: Some(Window::square(2, 2)),
        ..convolution([1, 2, 10], 1, Window::square(1, 1), 1)
    };
    let mut x = [1.0; 20];
    [0, 3, 14, 17].into_iter().for_each(|at| x[at] = f64::NAN);
    expect_nan(
        "y",
        &mean(&mut uniform(device, spec, 1.0, -10.0)?, &x)?,
        &[true, true, true, true, false],
    )
}

fn dropout_keeps_the_mean_and_has_its_variance(device: &Device) -> Result<(), Failure> {
    let learned = |noise| Method::VariationalDropout {
        noise,
        alpha: Sharing::Layer,
        kl: Approximation::Cubic,
    };
    let methods = [
        Method::BinaryDropout { rate: 0.2 },
        Method::GaussianDropout { rate: 0.2 },
        learned(Correlation::Correlated),
        learned(Correlation::Independent),
    ];
    methods.into_iter().try_for_each(|method| {
        let mut layer = uniform(device, Spec { method, ..Spec::linear(1, 1) }, 2.0, 0.25f32.ln())?;
        let y = sample_by(Estimator::Lrt, &mut layer, &[1.0; 6000], Some(DRAW))?.0;
        let moment = |power| y.iter().map(|y| (y - 2.0).powi(power)).sum::<f64>() / 6000.0;
        expect_within("bias and variance", &[moment(1), moment(2)], &[0.0, 1.0], 0.07)?;
        expect(device, "the mean", &mean(&mut layer, &[1.0])?, &[2.0])
    })
}

fn a_gaussian_kl_is_a_sum(device: &Device) -> Result<(), Failure> {
    let spec = Spec { method: Method::MeanField { prior_scale: 1.0 }, ..Spec::linear(10, 10) };
    expect_within(
        "KL",
        &[uniform(device, spec, 0.5, 0.1f32.exp_m1().ln())?.summary()?.kl],
        &[193.2585],
        2e-4,
    )
}

/// However an α is shared, there is a term for each noisy value.
fn each_log_uniform_kl_is_near_the_exact_value(device: &Device) -> Result<(), Failure> {
    let forms = [
        (Correlation::Independent, Sharing::Layer, 12.0),
        (Correlation::Independent, Sharing::Unit, 12.0),
        (Correlation::Independent, Sharing::Weight, 12.0),
        (Correlation::Correlated, Sharing::Layer, 4.0),
        (Correlation::Correlated, Sharing::Unit, 4.0),
    ];
    for (noise, alpha, terms) in forms {
        for (log_alpha, exact) in
            [(-8.0, 4.635_014), (-4.0, 2.625_755), (-2.0, 1.544_155), (0.0, 0.426_686)]
        {
            let kl = |kl| -> Result<f64> {
                let spec = Spec {
                    method: Method::VariationalDropout { noise, alpha, kl },
                    ..Spec::linear(4, 3)
                };
                Ok(uniform(device, spec, 0.3, log_alpha)?.summary()?.kl / terms)
            };
            expect_within("Molchanov's fit", &[kl(Approximation::Molchanov)?], &[exact], 0.0094)?;
            expect_within("the cubic", &[kl(Approximation::Cubic)?], &[exact], 0.04)?;
            // The bound lies above the exact value, by less than α.
            let gap = f64::from(log_alpha.exp()) / 2.0;
            expect_within("the bound", &[kl(Approximation::Bound)?], &[exact + gap], gap + 1e-6)?;
        }
    }
    Ok(())
}
