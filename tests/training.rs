//! Whole runs on the CPU.

mod common;

use common::{assert_error, cpu, digits, epochs, parameters, trainer};
use sparse_vd::data::{Features, Targets};
use sparse_vd::nn::{Parameters, Preprocessing, Pruning};
use sparse_vd::optim::{RateSchedule, WarmUp};
use sparse_vd::reference::formulas;
use sparse_vd::train::Checkpoint;
use sparse_vd::{
    Dataset, Device, Error, Estimator, Layer, Noise, Rule, Sequential, Spec, TrainConfig, Trainer,
};

#[test]
fn a_short_run_never_collapses() {
    let (train, test) = digits();
    for (count, batch_size) in
        [(3, 100), (10, 100), (20, 100), (40, 100), (80, 100), (2, 4), (30, 5000)]
    {
        let config = TrainConfig { batch_size, ..epochs(count) };
        let mut model = trainer(&cpu(1), &[300, 100], &train, config).fit().unwrap();
        let error = model.evaluate(&test).unwrap().error;
        assert!(
            error < if count > 3 && batch_size == 100 { 0.08 } else { 0.4 },
            "{count} epochs at batch {batch_size}: {error}"
        );
    }
}

#[test]
fn a_deep_network_learns_under_the_defaults() {
    let (train, test) = digits();
    let mut model = trainer(&cpu(1), &[50; 6], &train, epochs(200)).fit().unwrap();
    assert!(model.evaluate(&test).unwrap().error < 0.1);
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let train = digits().0;
    let run = |threads, estimator| {
        // The high rate and the early KL prune enough for the sparse kernel to take over.
        let (batch_size, warm_up) = (333, WarmUp::NONE);
        let config = TrainConfig {
            batch_size,
            estimator,
            warm_up,
            learning_rate: 0.02,
            kl_weight: 0.1,
            ..epochs(2)
        };
        let hidden = if estimator == Estimator::PerExample { [300, 50] } else { [700, 450] };
        let model = trainer(&cpu(threads), &hidden, &train, config).fit().unwrap();
        (parameters(&model), model.summary().unwrap())
    };
    for estimator in Estimator::ALL {
        let single = run(1, estimator);
        assert!([2, 7].into_iter().all(|threads| run(threads, estimator) == single), "{estimator}");
    }
}

#[test]
fn the_reference_follows_the_cpu() {
    common::assert_follows_the_cpu(&Device::reference());
}

#[test]
fn a_checkpoint_from_any_step_gives_the_bits_of_an_unbroken_run() {
    let (device, (train, test), folder) = (cpu(1), digits(), tempfile::tempdir().unwrap());
    let path = folder.path().join("run");
    for (rule, in_training) in [(Rule::ADAM, true), (Rule::Sgd { momentum: 0.9 }, false)] {
        let start = || {
            let mut model = Sequential::mlp(&device, &[64, 20, 10], 1).unwrap();
            model.set_pruning(Pruning { in_training, ..Pruning::default() });
            Trainer::new(model, &train, TrainConfig { rule, warm_up: WarmUp::NONE, ..epochs(3) })
                .unwrap()
        };
        let unbroken = parameters(&start().fit().unwrap());
        for stop in [0, 7, 15, 44, 45] {
            let mut first = start();
            (0..stop).for_each(|_| drop(first.step().unwrap()));
            first.evaluate(&test).unwrap();
            first.save_checkpoint(&path, serde_json::Value::Null).unwrap();
            let second = Checkpoint::open(&path).unwrap().resume(&device, &train).unwrap();
            assert!(
                [first, second].into_iter().all(|run| parameters(&run.fit().unwrap()) == unbroken),
                "stopped at {stop}"
            );
        }
    }
    assert_error(Checkpoint::open(&path).unwrap().resume(&device, &test), "other data");
}

#[test]
fn regression_keeps_only_the_inputs_that_matter() {
    let (rows, inputs) = (600, 20);
    let x: Vec<_> =
        (0..rows * inputs).map(|at| formulas::normal(Noise::default(), at, 0) as f32).collect();
    let y = x.chunks(inputs).map(|x| 3.0 * x[2] - 2.0 * x[7] + 1.0).collect();
    let data = Dataset::new(Features::F32(x), [rows, inputs], Targets::Values(y)).unwrap();
    for rule in [Rule::ADAM, Rule::Sgd { momentum: 0.9 }] {
        let config = TrainConfig { rule, learning_rate: 0.02, ..epochs(400) };
        let mut model = trainer(&cpu(1), &[], &data, config).fit().unwrap();
        assert!(model.evaluate(&data).unwrap().error < 0.01, "{rule:?}");
        let theta = &parameters(&model)[0].theta;
        assert_eq!((0..inputs).filter(|&j| theta[j].abs() > 0.05).collect::<Vec<_>>(), [2, 7]);
        assert!(!rule.is_adam() || model.summary().unwrap().layers[0].kept == 2);
    }
}

#[test]
fn the_kl_is_scaled_by_the_data_set_at_any_batch_size() {
    // Zero inputs leave only the KL's gradient, which plain descent shows directly.
    let data =
        Dataset::new(Features::F32(vec![0.0; 1000]), [1000, 1], Targets::Values(vec![0.0; 1000]))
            .unwrap();
    let start =
        Parameters { theta: vec![0.5], spread: Some(vec![-4.0]), bias: None, bias_spread: None };
    for batch_size in [1000, 300, 999, 5000] {
        let mut model = Sequential::new(vec![
            Layer::new(&cpu(1), Spec { bias: false, ..Spec::linear(1, 1) }, &start).unwrap(),
        ])
        .unwrap();
        model.set_preprocessing(Preprocessing::identity(1)).unwrap();
        let (rule, schedule) = (Rule::Sgd { momentum: 0.0 }, RateSchedule::Constant);
        let config = TrainConfig {
            batch_size,
            rule,
            schedule,
            learning_rate: 1.0,
            warm_up: WarmUp::NONE,
            ..epochs(1)
        };
        let mut trainer = Trainer::new(model, &data, config).unwrap();
        while !trainer.is_finished() {
            let before = parameters(&trainer.model().unwrap()).remove(0);
            trainer.step().unwrap();
            let moved =
                f64::from(before.theta[0] - parameters(&trainer.model().unwrap())[0].theta[0]);
            let want =
                formulas::kl_gradients(before.theta[0].into(), before.spread.unwrap()[0].into())[0]
                    / 1000.0;
            assert!((moved / want - 1.0).abs() < 1e-4, "batch {batch_size}: {moved}, not {want}");
        }
    }
}

#[test]
fn schedules_stretch_with_the_run_and_keep_their_floors() {
    let beta = |steps| move |step| WarmUp::default().beta(step, steps);
    assert_eq!([0, 3000, 27_000, 51_000, 119_999].map(beta(120_000)), [0.0, 0.0, 0.5, 1.0, 1.0]);
    assert_eq!([199, 200, 700, 1200].map(beta(1500)), [0.0, 0.0, 0.5, 1.0]);
    assert_eq!(WarmUp::NONE.beta(0, 10), 1.0);
    assert_eq!([0, 25, 100].map(|step| RateSchedule::Linear.factor(step, 100)), [1.0, 0.75, 0.0]);
    assert_eq!([0, 50, 100].map(|step| RateSchedule::Cosine.factor(step, 100)), [1.0, 0.5, 0.0]);
}

#[test]
fn only_a_long_run_of_lenet_5_has_defaults_of_its_own() {
    let settings = |model: &str, examples| {
        let config = TrainConfig::default().for_architecture(&model.parse().unwrap(), examples);
        [config.learning_rate, config.warm_up.ramp.fraction]
    };
    assert_eq!(settings("lenet-5", 60_000), [0.0005, 0.075]);
    assert_eq!([settings("lenet-5", 6000), settings("cnn:8", 60_000)], [[0.002, 0.4]; 2]);
}

#[test]
fn a_hopeless_run_stops_with_its_cause() {
    let train = digits().0;
    let fit = |config| trainer(&cpu(1), &[20], &train, config).fit();
    assert!(matches!(
        fit(TrainConfig { learning_rate: 1e6, ..epochs(50) }),
        Err(Error::Diverged { step: 15 })
    ));
    let crushing = TrainConfig { kl_weight: 1e4, warm_up: WarmUp::NONE, ..epochs(100) };
    assert!(matches!(fit(crushing), Err(Error::Collapsed { .. })));
}

#[test]
fn predictions_agree_with_the_scores() {
    let train = digits().0;
    let mut model = trainer(&cpu(1), &[20], &train, epochs(3)).fit().unwrap();
    let (outputs, Targets::Labels(labels)) = (model.predict(&train).unwrap(), train.targets())
    else {
        unreachable!()
    };
    assert_eq!(outputs.len(), 10 * labels.len());
    let wrong = outputs
        .chunks(10)
        .zip(labels)
        .filter(|(row, label)| row.iter().any(|y| *y > row[**label as usize]));
    assert_eq!(model.evaluate(&train).unwrap().error, wrong.count() as f64 / labels.len() as f64);
}
