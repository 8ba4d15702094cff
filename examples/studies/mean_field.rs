//! A 7-20-15-1 tanh classifier under a prior of scale 100, at batch 50,000.

use sparse_vd::data::{Features, Targets};
use sparse_vd::nn::Snapshot;
use sparse_vd::reference::formulas::normal;
use sparse_vd::uncertainty::{Model, PredictOptions};
use sparse_vd::{Activation, Dataset, Device, Likelihood, Method, Noise, Stopwatch, TrainConfig};

use crate::{Outcome, fit, network};

/// The label is the sign of a smooth function of the features, plus noise.
fn generate(rows: usize, key: u64) -> Outcome<Dataset> {
    let draw = |row| {
        std::array::from_fn::<_, 8, _>(|col| {
            normal(Noise { key, ..Noise::default() }, row, col) as f32
        })
    };
    let all: Vec<_> = (0..rows).map(draw).collect();
    let label = |x: &[f32; 8]| {
        f32::from(
            x[0] * x[1] + (2.0 * x[2]).sin() + 0.5 * (x[3] * x[3] - 1.0) + 0.5 * x[4] + 0.3 * x[7]
                > 0.0,
        )
    };
    Ok(Dataset::new(
        Features::F32(all.iter().flat_map(|x| &x[..7]).copied().collect()),
        [rows, 7],
        Targets::Values(all.iter().map(label).collect()),
    )?)
}

pub fn run(device: &Device) -> Outcome {
    let (train, test) = (generate(500_000, 1)?, generate(100_000, 2)?);
    println!("| Method | Accuracy | NLL | Seconds |\n|---|---|---|---|");
    for method in [Method::Dense, Method::MeanField { prior_scale: 100.0 }] {
        let (model, stopwatch) = (
            Snapshot {
                likelihood: Likelihood::Bernoulli,
                ..network(&train, &[20, 15], Activation::Tanh, method)?
            },
            Stopwatch::start(),
        );
        let model = fit(
            device,
            &model,
            &train,
            TrainConfig { batch_size: 50_000, learning_rate: 0.02, ..TrainConfig::default() },
        )?;
        let seconds = stopwatch.seconds();
        let metrics = Model::Network(model)
            .predict(device, &test, PredictOptions::default())?
            .metrics(0.95)?;
        println!(
            "| {} | {:.2}% | {:.4} | {seconds:.0} |",
            method.name(),
            100.0 - 100.0 * metrics.error.unwrap_or(f64::NAN),
            metrics.nll
        );
    }
    Ok(())
}
