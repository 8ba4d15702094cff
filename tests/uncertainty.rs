//! Predictions and posteriors, against closed forms.

mod common;

use common::{assert_error, cpu, digits, epochs, network};
use sparse_vd::data::{Features, Targets};
use sparse_vd::nn::{Parameters, Preprocessing, Snapshot};
use sparse_vd::optim::WarmUp;
use sparse_vd::reference::formulas::normal;
use sparse_vd::uncertainty::{
    Draws, HmcConfig, Laplace, LaplaceConfig, Link, Model, PredictOptions, Prediction,
    PriorPrecision, Selection,
};
use sparse_vd::{
    Dataset, Device, Draw, Estimator, Likelihood, Method, Noise, Sequential, Spec, Tape,
    TrainConfig, Trainer,
};

fn table(x: &[f32], width: usize, targets: Targets) -> Dataset {
    Dataset::new(Features::F32(x.into()), [x.len() / width, width], targets).unwrap()
}

fn unit_noise(outputs: usize) -> Likelihood {
    Likelihood::Gaussian { log_variance: vec![0.0; outputs], learned: false }
}

/// One dense layer with no bias.
fn linear(theta: &[f32], outputs: usize, likelihood: Likelihood) -> Snapshot {
    let spec =
        Spec { bias: false, method: Method::Dense, ..Spec::linear(theta.len() / outputs, outputs) };
    let own = Parameters { theta: theta.into(), spread: None, bias: None, bias_spread: None };
    Snapshot {
        layers: vec![(spec, own)],
        preprocessing: Some(Preprocessing::identity(spec.inputs())),
        provenance: None,
        likelihood,
    }
}

fn predict(model: &Model, data: &Dataset, samples: u32) -> Prediction {
    model.predict(&cpu(1), data, PredictOptions { samples, ..PredictOptions::default() }).unwrap()
}

fn laplace(model: &Snapshot, data: &Dataset, indices: &[u32], prior: f64) -> Laplace {
    Laplace::fit_indices(&cpu(1), model, data, indices, PriorPrecision::Fixed(prior)).unwrap()
}

#[track_caller]
fn assert_near(got: &[f64], want: &[f64], tolerance: f64) {
    let scale = want.iter().fold(0.0f64, |most, own| most.max(own.abs()));
    assert!(
        got.len() == want.len()
            && got.iter().zip(want).all(|(a, b)| (a - b).abs() <= tolerance * scale),
        "{got:?}, not {want:?}"
    );
}

/// Bayesian linear regression on two correlated features, with unit noise and a unit prior.
struct Regression {
    data: Dataset,
    precision: [f64; 4],
    covariance: [f64; 4],
    mean: [f64; 2],
}

fn regression() -> Regression {
    let xi = |i, j| normal(Noise::default(), i, j) as f32;
    let rows: Vec<_> = (0..40).map(|i| [xi(i, 0), 0.8 * xi(i, 0) + 0.5 * xi(i, 1)]).collect();
    let y: Vec<_> = rows.iter().enumerate().map(|(i, x)| 1.5 * x[0] - x[1] + xi(i, 2)).collect();
    let precision @ [a, b, _, d] = [0, 1, 2, 3].map(|at| {
        f64::from(at % 3 == 0) + rows.iter().map(|x| f64::from(x[at / 2] * x[at % 2])).sum::<f64>()
    });
    let covariance = [d, -b, -b, a].map(|own| own / (a * d - b * b));
    let moment = [0, 1].map(|j| rows.iter().zip(&y).map(|(x, y)| f64::from(x[j] * y)).sum::<f64>());
    let mean = [0, 2].map(|row| covariance[row] * moment[0] + covariance[row + 1] * moment[1]);
    Regression {
        data: table(rows.as_flattened(), 2, Targets::Values(y)),
        precision,
        covariance,
        mean,
    }
}

impl Regression {
    /// Checks the mean and the variance at (1, 0), (0, 1) and (1, 1), which fix the whole posterior.
    fn assert_posterior(&self, model: &Model, tolerance: f64) {
        let (got, [a, b, _, d]) = (
            predict(model, &table(&[1.0, 0.0, 0.0, 1.0, 1.0, 1.0], 2, Targets::Unknown), 100),
            self.covariance,
        );
        assert_near(
            &got.mean,
            &[self.mean[0], self.mean[1], self.mean[0] + self.mean[1]],
            tolerance / 4.0,
        );
        got.model_variance
            .iter()
            .zip([a, d, a + 2.0 * b + d])
            .for_each(|(got, want)| assert_near(&[*got], &[want], tolerance));
        assert_eq!(got.noise_variance, [1.0; 3]);
    }
}

#[test]
fn laplace_is_exact_on_linear_regression() {
    let exact = regression();
    let fitted = laplace(
        &linear(&exact.mean.map(|own| own as f32), 1, unit_noise(1)),
        &exact.data,
        &[0, 1],
        1.0,
    );
    assert_near(&fitted.precision(), &exact.precision, 1e-6);
    exact.assert_posterior(&Model::Laplace(fitted), 1e-5);
}

#[test]
fn hmc_finds_the_posterior_of_linear_regression() {
    let (exact, config) = (
        regression(),
        HmcConfig {
            prior_scale: Some(1.0),
            warm_up: 200,
            draws: 1000,
            leapfrog_steps: 8,
            ..HmcConfig::default()
        },
    );
    let (draws, report) =
        Draws::sample_hmc(&cpu(1), &linear(&[0.0; 2], 1, unit_noise(1)), &exact.data, config)
            .unwrap();
    assert!(report.r_hat < 1.02 && (0.65..0.97).contains(&report.acceptance), "{report:?}");
    exact.assert_posterior(&Model::Draws(draws), 0.1);
}

#[test]
fn mean_field_finds_the_exact_mean_and_the_precisions_diagonal() {
    let (exact, point) = (regression(), linear(&[0.0; 2], 1, unit_noise(1)));
    let spec = Spec { method: Method::MeanField { prior_scale: 1.0 }, ..point.layers[0].0 };
    let model = Sequential::from_snapshot(&cpu(1), &point.restart(&[spec]).unwrap()).unwrap();
    let config = TrainConfig { learning_rate: 0.02, warm_up: WarmUp::NONE, ..epochs(8000) };
    let own = common::parameters(&Trainer::new(model, &exact.data, config).unwrap().fit().unwrap())
        .remove(0);
    assert_near(&Vec::from_iter(own.theta.into_iter().map(f64::from)), &exact.mean, 0.02);
    let precisions =
        own.spread.unwrap().into_iter().map(|rho| f64::from(rho).exp().ln_1p().powi(-2));
    assert_near(&Vec::from_iter(precisions), &[exact.precision[0], exact.precision[3]], 0.08);
}

#[test]
fn a_huge_jacobian_keeps_its_small_direction() {
    let fitted = laplace(
        &linear(&[0.0; 2], 1, unit_noise(1)),
        &table(&[1e4, 1e4], 2, Targets::Unknown),
        &[0, 1],
        1.0,
    );
    assert_near(
        &predict(&Model::Laplace(fitted), &table(&[1.0, -1.0], 2, Targets::Unknown), 0)
            .model_variance,
        &[2.0],
        1e-6,
    );
}

#[test]
fn a_weight_with_no_curvature_is_not_chosen_first() {
    let (data, config) = (
        table(&[1.0, 0.0].repeat(10), 2, Targets::Unknown),
        LaplaceConfig { size: 1, prior: PriorPrecision::Fixed(1.0), ..LaplaceConfig::default() },
    );
    let fitted =
        Laplace::fit(&cpu(1), &linear(&[0.0; 2], 1, unit_noise(1)), &data, config).unwrap();
    assert_near(
        &predict(&Model::Laplace(fitted), &data, 0).model_variance,
        &[1.0 / 11.0; 10],
        1e-9,
    );
}

#[test]
fn the_probit_has_its_known_value_and_sampling_is_near_it() {
    // Data at zero leaves the prior, so both logits have variance 4.
    let model = Model::Laplace(laplace(
        &linear(&[2.0, 0.0], 2, Likelihood::Categorical),
        &table(&[0.0], 1, Targets::Unknown),
        &[0, 1],
        0.25,
    ));
    let at_one = table(&[1.0], 1, Targets::Unknown);
    assert_near(&predict(&model, &at_one, 100).mean[..1], &[0.776_845], 1e-6);
    let sampled = model
        .predict(
            &cpu(1),
            &at_one,
            PredictOptions { samples: 40_000, link: Link::Sampling, seed: 0 },
        )
        .unwrap();
    // The integral of sigmoid(2 + sqrt(8)·ξ), by the midpoint rule.
    let term = |step: i32| (f64::from(step) + 0.5) / 100.0;
    let exact: f64 = (-800..800)
        .map(term)
        .map(|xi| (-0.5 * xi * xi).exp() / (1.0 + (-2.0 - 8f64.sqrt() * xi).exp()))
        .sum();
    assert_near(&sampled.mean[..1], &[exact / 100.0 / std::f64::consts::TAU.sqrt()], 0.01);
}

#[test]
fn the_curvature_of_a_convolutional_network_follows_the_finite_differences() {
    let data = digits().1.select(&[0, 1, 2]).unwrap();
    let fused = (sparse_vd::Activation::Tanh, sparse_vd::nn::PoolKind::Max);
    let likelihoods = [
        Likelihood::Categorical,
        Likelihood::Bernoulli,
        Likelihood::Gaussian { log_variance: vec![0.5, -1.0, 0.0], learned: false },
    ];
    let staged = common::TAILS.map(|tail| (Likelihood::Categorical, tail));
    for (likelihood, tail) in likelihoods.map(|each| (each, fused)).into_iter().chain(staged) {
        let specs = "cnn:2,3:4"
            .parse::<sparse_vd::Architecture>()
            .unwrap()
            .specs(data.image(), 3, Method::Dense, sparse_vd::Activation::Tanh)
            .unwrap();
        let model = Snapshot {
            preprocessing: Some(data.preprocessing()),
            likelihood: likelihood.clone(),
            ..common::with_tail(Snapshot::initial(&specs, 1).unwrap(), tail)
        };
        let outputs = |index: u32, step: f32| {
            let mut moved = model.clone();
            let mut all = moved
                .layers
                .iter_mut()
                .flat_map(|(_, own)| own.theta.iter_mut().chain(own.bias.iter_mut().flatten()));
            *all.nth(index as usize).unwrap() += step;
            Vec::from_iter(
                Sequential::from_snapshot(&Device::reference(), &moved)
                    .unwrap()
                    .predict(&data)
                    .unwrap()
                    .into_iter()
                    .map(f64::from),
            )
        };
        // A weight and a bias of each layer.
        let (indices, at_point) = ([4, 19, 33, 75, 90, 126, 130, 142], outputs(0, 0.0));
        let columns = indices.map(|index| {
            Vec::from_iter(
                outputs(index, 2e-4).iter().zip(outputs(index, -2e-4)).map(|(a, b)| (a - b) / 4e-4),
            )
        });
        let hessian = |a: usize, b: usize| {
            let (same, p) = (f64::from(a == b), |at: usize| {
                at_point[at].exp()
                    / at_point[at / 3 * 3..][..3].iter().map(|y| y.exp()).sum::<f64>()
            });
            match &likelihood {
                _ if a / 3 != b / 3 => 0.0,
                Likelihood::Categorical => p(a) * (same - p(b)),
                Likelihood::Bernoulli => same / (2.0 + 2.0 * at_point[a].cosh()),
                Likelihood::Gaussian { log_variance, .. } => {
                    same / f64::from(log_variance[a % 3]).exp()
                }
            }
        };
        let entry = |at: usize| {
            1e-3 * f64::from(at / 8 == at % 8)
                + (0..81)
                    .map(|pair| {
                        columns[at / 8][pair / 9]
                            * hessian(pair / 9, pair % 9)
                            * columns[at % 8][pair % 9]
                    })
                    .sum::<f64>()
        };
        assert_near(
            &laplace(&model, &data, &indices, 1e-3).precision(),
            &Vec::from_iter((0..64).map(entry)),
            2e-3,
        );

        // The choice by variance uses the diagonal of the same matrix.
        let (count, many) = (model.flat().len(), digits().1);
        let whole = laplace(&model, &many, &Vec::from_iter(0..count as u32), 1e-9).precision();
        let mut curved: Vec<_> = (0..count)
            .map(|at| (whole[at * (count + 1)], at as u32))
            .filter(|own| own.0 >= 1.0)
            .collect();
        curved.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut least: Vec<_> = curved[..10].iter().map(|own| own.1).collect();
        least.sort();
        assert_eq!(Selection::Variance.choose(&cpu(1), &model, &many, 10, 0).unwrap(), least);
    }
}

#[test]
fn each_selection_and_each_tuning_gives_a_posterior_that_survives_its_file() {
    let ((train, test), device, folder) = (digits(), cpu(1), tempfile::tempdir().unwrap());
    let trained = common::trainer(&device, &[12], &train, epochs(100)).fit().unwrap();
    let (model, path) = (trained.snapshot().unwrap(), folder.path().join("posterior"));
    let values = model.point_estimate().unwrap().flat();
    let choose =
        |selection: Selection, size| selection.choose(&device, &model, &train, size, 0).unwrap();
    let kept = choose(Selection::Kept, usize::MAX);
    assert!(
        kept.len() as u64
            == trained.summary().unwrap().layers.iter().map(|own| own.kept).sum::<u64>()
            && kept.iter().all(|&at| values[at as usize] != 0.0)
    );
    assert_eq!(choose(Selection::LastLayer, 999), Vec::from_iter(780..910));
    assert_eq!(
        values[choose(Selection::Magnitude, 1)[0] as usize].abs(),
        values.iter().fold(0.0f32, |most, own| most.max(own.abs()))
    );

    let nll = |selection, prior| {
        let fitted = Laplace::fit(
            &device,
            &model,
            &train,
            LaplaceConfig { size: 40, selection, prior, seed: 0 },
        )
        .unwrap();
        fitted.save(&path).unwrap();
        let (prior, got) = (fitted.prior_precision(), predict(&Model::Laplace(fitted), &test, 5));
        assert!(
            got == predict(&Model::load(&path).unwrap(), &test, 5)
                && got.mutual_information.iter().sum::<f64>() > 0.0
        );
        (prior, got.metrics(0.95).unwrap().nll)
    };
    let (best, least) = nll(Selection::Variance, PriorPrecision::Validation(&test));
    for factor in [0.1, 10.0].into_iter().filter(|factor| factor * best <= 1e6) {
        assert!(least <= nll(Selection::Variance, PriorPrecision::Fixed(factor * best)).1);
    }
    assert!(nll(Selection::Swag, PriorPrecision::MarginalLikelihood).1 < 0.5);
}

#[test]
fn the_marginal_likelihood_peaks_at_the_chosen_precision() {
    // With curvature 10 and a weight of 0.5, the peak solves p/4 = 10/(10 + p).
    let fitted = Laplace::fit_indices(
        &cpu(1),
        &linear(&[0.5], 1, unit_noise(1)),
        &table(&[1.0; 10], 1, Targets::Unknown),
        &[0],
        PriorPrecision::MarginalLikelihood,
    );
    assert_near(&[fitted.unwrap().prior_precision()], &[65f64.sqrt() - 5.0], 1e-9);
}

#[test]
fn a_subnetwork_too_large_for_memory_is_refused_with_its_size() {
    let (model, config) = (
        linear(&vec![0.0; 1_000_000], 1000, unit_noise(1000)),
        LaplaceConfig { size: 1_000_000, ..LaplaceConfig::default() },
    );
    assert_error(
        Laplace::fit(&cpu(1), &model, &table(&[0.0; 1000], 1000, Targets::Unknown), config),
        "needs 40000.0 GB",
    );
}

#[test]
fn samples_of_every_method_have_the_moments_of_passes_with_drawn_weights() {
    const SAMPLES: usize = 3000;
    let (device, data) = (cpu(1), digits().1.select(&[0, 1]).unwrap());
    let Features::U8(pixels) = data.features() else { unreachable!() };
    let pixels: Vec<_> = pixels.iter().map(|&own| f32::from(own) / 16.0).collect();
    let data = table(&pixels, 64, Targets::Labels(vec![0, 1])).with_image([1, 8, 8]).unwrap();
    let (x, raw) = (device.tensor(&pixels, [2, 64]).unwrap(), table(&pixels, 64, Targets::Unknown));
    let staged = [Method::SparseVd, Method::MeanField { prior_scale: 1.0 }];
    let staged = staged.into_iter().flat_map(|method| [(method, Some(common::TAILS[0])); 2]);
    let fused = common::methods().into_iter().map(|method| (method, None));
    for (turn, (method, tail)) in fused.chain(staged).enumerate() {
        let mut model =
            network(&device, ["mlp:9,7", "cnn:2:6"][turn % 2], method, &data).snapshot().unwrap();
        if let Some(tail) = tail {
            model = common::with_tail(model, tail);
        }
        model.likelihood = unit_noise(2);
        for (_, own) in &mut model.layers {
            own.spread
                .iter_mut()
                .for_each(|all| all.fill(if method == Method::SparseVd { -5.0 } else { -2.0 }));
            own.bias_spread.iter_mut().for_each(|all| all.fill(-1.0));
        }
        if turn % 3 == 2 {
            let mut specs = model.specs();
            specs[0].method = Method::Dense;
            model = model.restart(&specs).unwrap();
        }
        let mut network = Sequential::from_snapshot(&device, &model).unwrap();
        let (mut tape, mut moments) =
            (Tape::new(&network, Estimator::Shared, 2).unwrap(), [[0.0; 2]; 4]);
        for index in 0..SAMPLES as u32 {
            tape.sample(&mut network, x.view(), Draw { index, ..Draw::default() }).unwrap();
            for (sums, y) in moments.iter_mut().zip(tape.outputs_to_vec().unwrap()) {
                *sums = [
                    sums[0] + f64::from(y) / SAMPLES as f64,
                    sums[1] + f64::from(y * y) / SAMPLES as f64,
                ];
            }
        }
        let got = predict(&Model::Network(model), &raw, SAMPLES as u32);
        for (at, [mean, square]) in moments.into_iter().enumerate() {
            let variance = (square - mean * mean).max(0.0);
            assert!(
                (got.mean[at] - mean).abs() <= 0.12 * variance.sqrt() + 1e-6
                    && (got.model_variance[at] - variance).abs() <= 0.25 * variance + 1e-6,
                "{method:?}: {got:?}, not {moments:?}"
            );
        }
    }
}

#[test]
fn an_ensemble_splits_its_variance_and_its_entropy() {
    let together = |theta: [f32; 2], likelihood: Likelihood, targets| {
        let models = theta.map(|own| Model::Network(linear(&[own], 1, likelihood.clone())));
        Model::predict_together(
            &models,
            &cpu(1),
            &table(&[1.0], 1, targets),
            PredictOptions::default(),
        )
        .unwrap()
    };
    let values = together([1.0, 5.0], unit_noise(1), Targets::Values(vec![1.0]));
    let density = 0.5 * (1.0 + (-8f64).exp()) / std::f64::consts::TAU.sqrt();
    assert_near(
        &[
            values.mean[0],
            values.model_variance[0],
            values.noise_variance[0],
            values.log_likelihood[0],
            values.mutual_information[0],
        ],
        &[3.0, 4.0, 1.0, density.ln(), 0.5 * 5f64.ln()],
        1e-12,
    );
    assert_near(
        &values.intervals(0.95).unwrap()[0],
        &[-1.959_964, 1.959_964].map(|z| 3.0 + z * 5f64.sqrt()),
        1e-7,
    );
    let metrics = values.metrics(0.5).unwrap();
    assert_eq!(
        (metrics.rmse, metrics.coverage, values.metrics(0.7).unwrap().coverage),
        (Some(2.0), Some(0.0), Some(1.0))
    );

    let classes = together([40.0, -40.0], Likelihood::Bernoulli, Targets::Labels(vec![1]));
    assert_near(
        &[
            classes.mean[0],
            classes.model_variance[0],
            classes.noise_variance[0],
            classes.entropy[0],
            classes.mutual_information[0],
        ],
        &[0.5, 0.25, 0.0, 2f64.ln(), 2f64.ln()],
        1e-12,
    );
    let others = [linear(&[1.0], 1, unit_noise(1)), linear(&[1.0], 1, Likelihood::Bernoulli)]
        .map(Model::Network);
    assert_error(
        Model::predict_together(
            &others,
            &cpu(1),
            &table(&[1.0], 1, Targets::Unknown),
            PredictOptions::default(),
        ),
        "model 2 of the ensemble differs",
    );
}

#[test]
fn a_classifiers_metrics_have_their_values_by_hand() {
    // The first class has probabilities 0.9, 0.9 and 0.25.
    let (model, x) =
        (linear(&[1.0, 0.0], 2, Likelihood::Categorical), [9.0, 9.0, 1.0 / 3.0].map(f32::ln));
    let got = predict(&Model::Network(model), &table(&x, 1, Targets::Labels(vec![0, 1, 1])), 0)
        .metrics(0.95)
        .unwrap();
    let want = [-(0.9f64 * 0.1 * 0.75).ln(), 1.0, 2.0 * (0.01 + 0.81 + 0.0625), 2.0 * 0.4 + 0.25]
        .map(|sum| sum / 3.0);
    assert_near(&[got.nll, got.error.unwrap(), got.brier.unwrap(), got.ece.unwrap()], &want, 1e-6);
}

#[test]
fn a_prediction_depends_on_its_seed_and_not_on_the_threads() {
    let data = digits().0;
    let model =
        Model::Network(network(&cpu(1), "mlp:300", Method::SparseVd, &data).snapshot().unwrap());
    let run = |threads, seed| {
        model
            .predict(
                &cpu(threads),
                &data,
                PredictOptions { samples: 3, seed, ..PredictOptions::default() },
            )
            .unwrap()
    };
    assert!(run(1, 0) == run(3, 0) && run(1, 0) != run(1, 1));
}
