//! Under its defaults, each method is about as sure as it should be. `studies calibration` prints the
//! whole table.

mod linear;
mod trial;

use sparse_vd::data::{Features, Targets};
use sparse_vd::nn::{Parameters, Preprocessing, Snapshot, Unseen};
use sparse_vd::ops::{Convolution, Window};
use sparse_vd::tuning::{Finish, Open, Plan};
use sparse_vd::uncertainty::{HmcConfig, Laplace, LaplaceConfig, Model, PredictOptions};
use sparse_vd::{
    Activation, Architecture, CpuOptions, Dataset, Device, Likelihood, Method, Sequential, Spec,
    Split, TrainConfig, Trainer,
};
use trial::{Generated, Problem, methods};

fn cpu() -> Device {
    Device::cpu_with(CpuOptions { threads: Some(1), simd: None }).unwrap()
}

fn noisy_values(rows: usize) -> Problem {
    Generated { rows, has_classes: false, is_noisy: true }.draw(0).unwrap()
}

fn dense(data: &Dataset, hidden: &[usize]) -> Sequential {
    let specs = Architecture::mlp(hidden).specs(
        data.image(),
        data.outputs(),
        Method::Dense,
        Activation::Relu,
    );
    Sequential::initial(&cpu(), &specs.unwrap(), 0).unwrap()
}

#[track_caller]
fn assert_calibrated(problem: &Problem, model: &Model, name: &str) {
    let metrics = problem.score(&cpu(), model).unwrap();
    let excess = metrics.nll - linear::test_nll(&problem.train, &problem.test);
    let covers = metrics.coverage.is_none_or(|share| (0.88..=0.99).contains(&share));
    assert!(excess < 0.15 && covers, "{name}: {excess:+.2}, {:?}", metrics.coverage);
}

#[test]
fn every_method_matches_a_linear_model_where_the_truth_is_linear() {
    for (has_classes, is_noisy) in [(false, false), (true, true)] {
        let problem = Generated { rows: 150, has_classes, is_noisy }.draw(0).unwrap();
        for method in methods() {
            let model = problem.train(&cpu(), method, None).unwrap();
            let laplace = problem.laplace(&cpu(), &model).unwrap();
            assert_calibrated(&problem, &Model::Network(model), method.name());
            assert_calibrated(&problem, &laplace, &format!("Laplace on {}", method.name()));
        }
    }
}

#[test]
fn hmc_does_not_inherit_a_memorised_noise() {
    let problem = noisy_values(60);
    let config = HmcConfig {
        chains: 1,
        warm_up: 200,
        draws: 200,
        leapfrog_steps: 40,
        ..HmcConfig::default()
    };
    let metrics = problem.score(&cpu(), &problem.hmc(&cpu(), config).unwrap()).unwrap();
    assert!(metrics.coverage > Some(0.88), "{metrics:?}");

    let run = TrainConfig {
        epochs: 3000,
        learning_rate: 0.01,
        calibrate: false,
        ..TrainConfig::default()
    };
    let trainer = Trainer::new(dense(&problem.train, &[20]), &problem.train, run).unwrap();
    let memorised = trainer.fit().unwrap().snapshot().unwrap();
    let (draws, _) =
        sparse_vd::uncertainty::Draws::sample_hmc(&cpu(), &memorised, &problem.train, config)
            .unwrap();
    assert!(problem.score(&cpu(), &Model::Network(memorised)).unwrap().coverage < Some(0.5));
    assert!(problem.score(&cpu(), &Model::Draws(draws)).unwrap().coverage > Some(0.88));
}

#[test]
fn a_trainer_calibrates_the_noise_of_a_network_that_memorises() {
    let problem = noisy_values(150);
    let config = TrainConfig { epochs: 600, learning_rate: 0.01, ..TrainConfig::default() };
    let trainer = Trainer::new(dense(&problem.train, &[60]), &problem.train, config).unwrap();
    let model = trainer.fit().unwrap().snapshot().unwrap();
    for model in [problem.laplace(&cpu(), &model).unwrap(), Model::Network(model)] {
        let coverage = problem.score(&cpu(), &model).unwrap().coverage.unwrap();
        assert!((0.88..=0.99).contains(&coverage), "{coverage}");
    }
}

#[test]
fn a_network_wins_where_the_truth_is_far_from_linear() {
    let bent = |data: &Dataset| {
        let Features::F32(features) = data.features() else { unreachable!() };
        let Targets::Values(values) = data.targets() else { unreachable!() };
        let bend = |(row, value): (&[f32], &f32)| 2.0 * row[0].abs() + 0.1 * value;
        let targets =
            Targets::Values(features.chunks(data.inputs()).zip(values).map(bend).collect());
        Dataset::new(data.features().clone(), [data.examples(), data.inputs()], targets).unwrap()
    };
    let straight = noisy_values(200);
    let problem = Problem { train: bent(&straight.train), test: bent(&straight.test) };
    let config = TrainConfig::default().for_examples(200);
    let model = Sequential::mlp(&cpu(), &[8, 30, 10, 1], 0).unwrap();
    let model = Plan::choose(model, &problem.train, config, Open::ALL)
        .unwrap()
        .fit(&problem.train)
        .unwrap();
    let metrics = problem.score(&cpu(), &Model::Network(model.snapshot().unwrap())).unwrap();
    assert!(metrics.nll < linear::test_nll(&problem.train, &problem.test) - 1.5, "{metrics:?}");
}

#[test]
fn a_plan_changes_only_what_is_open() {
    let data = noisy_values(50).train;
    let fixed = Likelihood::Gaussian { log_variance: vec![-1.0], learned: false };
    let mut model = dense(&data, &[7]);
    model.set_likelihood(fixed.clone()).unwrap();
    let config = TrainConfig {
        epochs: 33,
        learning_rate: 0.004,
        weight_decay: 0.5,
        ..TrainConfig::default()
    };
    let plan = Plan::choose(model, &data, config.clone(), Open::NONE).unwrap();
    assert_eq!(plan.config, config);
    let trained = plan.fit(&data).unwrap();
    assert_eq!((trained.layers()[0].spec().outputs(), trained.likelihood().unwrap()), (7, fixed));
}

#[test]
fn many_rows_keep_some_aside_and_laplace_finds_them_again() {
    let data = Generated { rows: 10_000, has_classes: true, is_noisy: true }.draw(0).unwrap().train;
    let config = TrainConfig { epochs: 2, ..TrainConfig::default() };
    let plan = Plan::choose(dense(&data, &[4]), &data, config, Open::NONE).unwrap();
    assert_eq!(plan.finish, Finish::Aside(500));
    assert_eq!(plan.finish.rows(&data).unwrap().examples(), 9500);
    let model = plan.fit(&data).unwrap().snapshot().unwrap();
    assert_eq!(model.provenance.as_ref().unwrap().unseen, Some(Unseen::Aside(500)));
    let fit =
        |data: &Dataset| Laplace::fit(&cpu(), &model, data, LaplaceConfig::default()).unwrap();
    assert_eq!(fit(&data).unseen_rows(), 500);
    assert_eq!(fit(&data.hold_out(0.1, 0).unwrap().0).unseen_rows(), 0);
}

#[test]
fn laplace_does_no_harm_to_a_memorised_classifier_with_no_record() {
    let [train, test] = [Split::Train, Split::Test].map(|split| Dataset::digits(split).unwrap());
    let config = TrainConfig { epochs: 100, learning_rate: 0.01, ..TrainConfig::default() };
    let model = Trainer::new(dense(&train, &[40]), &train, config)
        .unwrap()
        .fit()
        .unwrap()
        .snapshot()
        .unwrap();
    let laplace =
        Laplace::fit(&cpu(), &model, &train, LaplaceConfig { size: 300, ..<_>::default() })
            .unwrap();
    let problem = Problem { train, test };
    let [point, posterior] = [Model::Network(model), Model::Laplace(laplace)]
        .map(|model| problem.score(&cpu(), &model).unwrap().nll);
    assert!(posterior < point + 0.03, "{point} became {posterior}");
}

#[test]
fn the_positions_of_a_convolution_share_each_sample_of_its_weight() {
    let convolution =
        Convolution { input: [1, 6, 6], out_channels: 1, window: Window::square(1, 1), groups: 1 };
    let shared = Spec { bias: false, ..Spec::new(sparse_vd::nn::Connection::Conv2d(convolution)) };
    let average = Spec { bias: false, method: Method::Dense, ..Spec::linear(36, 1) };
    let parameters = |theta, spread| Parameters { theta, spread, bias: None, bias_spread: None };
    let model = Snapshot {
        layers: vec![
            (shared, parameters(vec![1.0], Some(vec![0.0]))),
            (average, parameters(vec![1.0 / 36.0; 36], None)),
        ],
        preprocessing: Some(Preprocessing::identity(36)),
        likelihood: Likelihood::Gaussian { log_variance: vec![0.0], learned: false },
        provenance: None,
    };
    let ones = Dataset::new(Features::F32(vec![1.0; 36]), [1, 36], Targets::Unknown).unwrap();
    let options = PredictOptions { samples: 4000, ..PredictOptions::default() };
    let variance = Model::Network(model).predict(&cpu(), &ones, options).unwrap().model_variance[0];
    assert!((variance - 1.0).abs() < 0.1, "{variance}");
}
