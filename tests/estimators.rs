//! The four estimators against each other.

mod common;

use common::{cpu, digits, epochs, trainer};
use sparse_vd::bench::{Workload, gradient_variance};
use sparse_vd::nn::Parameters;
use sparse_vd::{
    Activation, DType, Draw, Estimator, Layer, Result, Sequential, Spec, Tape, TrainConfig,
};

/// The mean of every gradient over many draws, and the variance of that mean.
fn mean_gradients(estimator: Estimator, log_sigma2: f32) -> Result<Vec<(f64, f64)>> {
    const DRAWS: u32 = 20_000;
    let device = cpu(1);
    let layer = |inputs, outputs, activation| {
        let (spec, spread) = (
            Spec { activation, ..Spec::linear(inputs, outputs) },
            Some(vec![log_sigma2; inputs * outputs]),
        );
        Layer::new(&device, spec, &Parameters { spread, ..Parameters::initial(&spec, 5)? })
    };
    let mut model =
        Sequential::new(vec![layer(3, 4, Activation::Tanh)?, layer(4, 2, Activation::Identity)?])?;
    let x = device.tensor(&[1.0f32, -0.5, 2.0, 0.3, 1.5, -1.0, -2.0, 0.7, 0.4], [3, 3])?;
    let (labels, mut scores) =
        (device.tensor(&[0u32, 1, 1], [3, 1])?, device.zeros(DType::F32, [3, 2])?);
    let (mut tape, mut sums) =
        (Tape::new(&model, estimator, 3)?, vec![(0.0, 0.0); 2 * (12 + 8) + 4 + 2]);
    for index in 0..DRAWS {
        tape.sample(&mut model, x.view(), Draw { seed: estimator as u64, index, row_offset: 0 })?;
        tape.score(&model, labels.view(), scores.view_mut())?;
        tape.backward(&model, x.view(), None)?;
        let tensors = tape.gradients()?.flat_map(Parameters::as_ref);
        for (sum, value) in
            sums.iter_mut().zip(tensors.flat_map(|tensor| tensor.to_vec::<f64>().unwrap()))
        {
            *sum = (sum.0 + value / f64::from(DRAWS), sum.1 + value * value / f64::from(DRAWS));
        }
    }
    Ok(sums
        .into_iter()
        .map(|(mean, square)| (mean, (square - mean * mean) / f64::from(DRAWS)))
        .collect())
}

#[test]
fn all_estimators_agree_in_expectation() -> Result<()> {
    let lrt = mean_gradients(Estimator::Lrt, -1.5)?;
    let largest_z = |other: Vec<(f64, f64)>| {
        lrt.iter()
            .zip(other)
            .map(|(a, b)| (a.0 - b.0).abs() / (a.1 + b.1).sqrt())
            .max_by(f64::total_cmp)
            .unwrap()
    };
    for estimator in [Estimator::Shared, Estimator::PerExample, Estimator::Flipout] {
        let z = largest_z(mean_gradients(estimator, -1.5)?);
        assert!(z < 4.5, "{estimator} is {z} standard errors from LRT");
    }
    // The test has the power to see a variance that is wrong by a third.
    assert!(largest_z(mean_gradients(Estimator::Shared, -1.8)?) > 4.5);
    Ok(())
}

#[test]
fn gradient_variance_rises_from_lrt_to_per_example_to_shared() {
    let data = digits().0;
    let mut model = trainer(&cpu(1), &[60, 30], &data, epochs(100)).fit().unwrap();
    let [lrt, per_example, flipout, shared] =
        [Estimator::Lrt, Estimator::PerExample, Estimator::Flipout, Estimator::Shared]
            .map(|estimator| gradient_variance(&mut model, &data, estimator, 200, 400).unwrap());
    for layer in 0..3 {
        let [a, b, c, d] = [&lrt, &per_example, &flipout, &shared].map(|layers| layers[layer]);
        assert!(
            a.log_sigma2 < b.log_sigma2 && b.log_sigma2.max(c.log_sigma2) < d.log_sigma2,
            "layer {layer}: {:?}",
            [a, b, c, d]
        );
        assert!(a.theta.max(b.theta).max(c.theta) < d.theta, "layer {layer}: {:?}", [a, b, c, d]);
    }
}

#[test]
fn every_estimator_trains_a_sparse_accurate_network() {
    let (train, test) = digits();
    for estimator in Estimator::ALL {
        let mut model = trainer(&cpu(1), &[60], &train, TrainConfig { estimator, ..epochs(200) })
            .fit()
            .unwrap();
        let (error, compression) =
            (model.evaluate(&test).unwrap().error, model.summary().unwrap().compression());
        assert!(error < 0.07 && compression > 5.0, "{estimator}: {error} at {compression}x");
    }
}

#[test]
fn per_example_memory_does_not_grow_as_batch_times_weights() {
    let bytes = |estimator| {
        let device = cpu(1);
        let mut workload = Workload::new(&device, &[256, 256], 256, estimator).unwrap();
        workload.step().unwrap();
        let held = device.tensor_bytes();
        drop(workload);
        assert_eq!(device.tensor_bytes(), 0);
        held
    };
    assert!(bytes(Estimator::PerExample) < bytes(Estimator::Lrt));
}
