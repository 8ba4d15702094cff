//! Pruned models, and compaction during training.

mod common;

use common::{assert_error, cpu, digits, epochs, network};
use sparse_vd::io::{ModelFile, Values};
use sparse_vd::sparse::{LogAlphas, Pruned, Weights};
use sparse_vd::train::Checkpoint;
use sparse_vd::uncertainty::{Model, PredictOptions};
use sparse_vd::{Device, Method, TrainConfig, Trainer};

#[test]
fn a_pruned_model_gives_the_masked_models_outputs() {
    [cpu(1), cpu(3), Device::reference()].iter().for_each(common::assert_pruning_keeps_the_outputs);
}

#[test]
fn large_layers_run_alone_and_give_the_same_outputs_on_any_threads() {
    let data = digits().1.select(&Vec::from_iter(0..21)).unwrap();
    let options = PredictOptions { samples: 0, ..<_>::default() };
    for name in ["mlp:700,600", "cnn:128,160:40"] {
        let model = common::thinned(name, &[0.8, 0.95, 0.9, 0.5]);
        let pruned = Pruned::new(&model).unwrap();
        assert!(matches!(pruned.layers()[1].weights, Weights::Sparse { .. }));
        let predict = |model: Model, threads| model.predict(&cpu(threads), &data, options).unwrap();
        let got = predict(Model::Pruned(pruned.clone()), 1).mean;
        assert_eq!(got, predict(Model::Pruned(pruned), 3).mean);
        let want = predict(Model::Network(model), 1).mean;
        assert!(got.iter().zip(&want).all(|(a, b)| (a / b - 1.0).abs() < 1e-4), "{name}");
    }
}

#[test]
fn a_constant_unit_joins_the_next_bias_and_dead_units_go() {
    let mut model = sparse_vd::nn::Snapshot::initial(
        &[
            sparse_vd::Spec {
                activation: sparse_vd::Activation::Relu,
                ..sparse_vd::Spec::linear(3, 3)
            },
            sparse_vd::Spec::linear(3, 1),
        ],
        0,
    )
    .unwrap();
    // Unit 0 reads input 1, unit 1 is the constant 2, and unit 2 reads input 2 but feeds nothing.
    (model.layers[0].1.theta, model.layers[0].1.bias) =
        (vec![0.0, 4.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0], Some(vec![0.0, 2.0, 0.0]));
    model.layers[1].1.theta = vec![5.0, 3.0, 0.0];
    let pruned = Pruned::new(&model).unwrap();
    let [first, last] = pruned.layers() else { unreachable!() };
    assert_eq!(
        (pruned.inputs(), first.dense().unwrap(), last.dense().unwrap(), &last.bias[..]),
        (&[1][..], vec![4.0], vec![5.0], &[6.0][..])
    );
    assert_eq!(pruned.summary().compression(), 6.0);
}

#[test]
fn a_target_sparsity_is_met_and_sets_the_storage() {
    let mut model = network(&cpu(1), "mlp:300", Method::SparseVd, &digits().1).snapshot().unwrap();
    for (sparsity, sparse) in [(0.0, false), (0.3, false), (0.97, true)] {
        model.set_threshold(LogAlphas::of(&model).unwrap().threshold_for(sparsity).unwrap());
        let kept = model.point_estimate().unwrap().flat().iter().filter(|own| **own != 0.0).count();
        assert!((kept as f64 - 22_200.0 * (1.0 - sparsity)).abs() <= 1.0);
        assert_eq!(
            matches!(Pruned::new(&model).unwrap().layers()[0].weights, Weights::Sparse { .. }),
            sparse
        );
    }
}

#[test]
fn a_file_with_bad_indices_is_refused_though_its_checksum_holds() {
    let (folder, pruned) = (
        tempfile::tempdir().unwrap(),
        Pruned::new(&common::thinned("mlp:30", &[0.9, 0.9])).unwrap(),
    );
    let path = folder.path().join("small");
    pruned.save(&path).unwrap();
    assert_eq!(Pruned::load(&path).unwrap(), pruned);
    assert_error(sparse_vd::Sequential::load(&cpu(1), &path), "pruned model");
    let whole = ModelFile::read(&path).unwrap();
    type Fault = fn(&mut Vec<u16>);
    let faults: [(&str, Fault, &str); 6] = [
        ("0.columns", |all| *all.last_mut().unwrap() = 64, "out of range"),
        ("0.columns", |all| all.fill(0), "out of order"),
        ("0.offsets", |all| all.reverse(), "do not rise"),
        ("0.offsets", |all| *all.last_mut().unwrap() += 1, "do not rise"),
        ("inputs", |all| *all.last_mut().unwrap() = 64, "rising indices below 64"),
        ("inputs", |all| all.swap(0, 1), "rising indices below 64"),
    ];
    for (name, fault, words) in faults {
        let mut file = whole.clone();
        let Some((_, Values::U16(indices))) = file.tensors.get_mut(name) else {
            panic!("no {name}")
        };
        fault(indices);
        file.write().unwrap();
        assert_error(Pruned::load(&path), words);
    }
}

#[test]
fn compaction_drops_units_and_keeps_the_model_whole_and_resumable() {
    let ((train, test), device, folder) = (digits(), cpu(1), tempfile::tempdir().unwrap());
    for name in ["mlp:80,40", "cnn:16:60"] {
        let start = |compact| {
            Trainer::new(
                network(&device, name, Method::SparseVd, &train),
                &train,
                TrainConfig { compact, ..epochs(200) },
            )
            .unwrap()
        };
        let (mut trainer, path) = (start(true), folder.path().join("checkpoint"));
        let units = |trainer: &Trainer<'_>| trainer.live_units().iter().sum::<usize>();
        let (before, specs) = (units(&trainer), trainer.snapshot().unwrap().specs());
        (0..2507).for_each(|_| drop(trainer.step().unwrap()));
        assert!(units(&trainer) < before - 10, "{name}: {:?}", trainer.live_units());
        trainer.save_checkpoint(&path, ().into()).unwrap();
        let (mut model, resumed) = (
            trainer.fit().unwrap(),
            Checkpoint::open(&path).unwrap().resume(&device, &train).unwrap().fit().unwrap(),
        );
        assert!(
            model.snapshot().unwrap() == resumed.snapshot().unwrap()
                && model.snapshot().unwrap().specs() == specs
        );
        let mut plain = start(false).fit().unwrap();
        let ratio = model.summary().unwrap().compression() / plain.summary().unwrap().compression();
        assert!(
            (0.85..1.15).contains(&ratio)
                && (model.evaluate(&test).unwrap().error - plain.evaluate(&test).unwrap().error)
                    .abs()
                    < 0.025,
            "{name}: {ratio}"
        );
    }
}
