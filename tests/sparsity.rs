//! Training to a chosen sparsity.

mod common;

use common::{assert_error, cpu, digits, epochs, parameters, trainer};
use sparse_vd::optim::Sparsity;
use sparse_vd::train::Checkpoint;
use sparse_vd::{Activation, Architecture, Method, Sequential, TrainConfig, Trainer};

#[test]
fn a_run_lands_on_its_sparsity_whether_the_kl_would_prune_more_or_less() {
    let (train, test) = digits();
    for (sparsity, count) in [(0.0, 1), (0.3, 60), (0.9, 10), (0.97, 100)] {
        let config = epochs(count).with_sparsity(Sparsity::Fraction(sparsity));
        let mut model = trainer(&cpu(1), &[100], &train, config).fit().unwrap();
        let reached = 1.0 - model.summary().unwrap().compression().recip();
        assert!((reached - sparsity).abs() < 1e-3, "{reached} for {sparsity}");
        assert!(count < 60 || model.evaluate(&test).unwrap().error < 0.1);
    }
}

#[test]
fn the_pattern_keeps_two_of_each_four_inputs() {
    let train = digits().0;
    let config = epochs(5).with_sparsity(Sparsity::TwoOfFour);
    let model = trainer(&cpu(1), &[20], &train, config).fit().unwrap().snapshot().unwrap();
    for (spec, layer) in &model.layers {
        let masked = layer.masked(spec);
        let kept = |group: &[f32]| group.iter().filter(|&&weight| weight != 0.0).count();
        assert!(masked.chunks(4).all(|group| kept(group) == 2));
    }
}

#[test]
fn a_checkpoint_gives_the_bits_of_an_unbroken_run() {
    let train = digits().0;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    for sparsity in [Sparsity::Fraction(0.95), Sparsity::TwoOfFour] {
        let mut run = trainer(&cpu(1), &[20], &train, epochs(10).with_sparsity(sparsity));
        (0..53).for_each(|_| drop(run.step().unwrap()));
        run.save_checkpoint(&path, <_>::default()).unwrap();
        let resumed = Checkpoint::open(&path).unwrap().resume(&cpu(1), &train).unwrap();
        let [whole, resumed] = [run, resumed].map(|run| run.fit().unwrap());
        assert_eq!(parameters(&whole), parameters(&resumed));
        assert_eq!(whole.summary().unwrap(), resumed.summary().unwrap());
    }
}

#[test]
fn a_request_that_cannot_be_met_names_its_cause() {
    let train = digits().0;
    let start = |method, sparsity| {
        let network = Architecture::mlp(&[10]);
        let specs = network.specs(train.image(), 10, method, Activation::Relu).unwrap();
        let model = Sequential::initial(&cpu(1), &specs, 0).unwrap();
        Trainer::new(model, &train, TrainConfig::default().with_sparsity(sparsity))
    };
    assert_error(start(Method::SparseVd, Sparsity::Fraction(1.0)), "below 1");
    assert_error(start(Method::SparseVd, Sparsity::Fraction(0.9999)), "leaves none of the 740");
    assert_error(start(Method::SparseVd, Sparsity::TwoOfFour), "layer 2 has 10");
    assert_error(start(Method::Dense, Sparsity::Fraction(0.5)), "only Sparse VD prunes");
}
