//! Gal and Ghahramani's regression benchmark: 50 ReLUs, with dropout before each layer.

use std::path::Path;

use sparse_vd::data::{Table, TableOptions, Task};
use sparse_vd::nn::{Preprocessing, Snapshot};
use sparse_vd::uncertainty::{Metrics, Model, PredictOptions};
use sparse_vd::{Activation, Dataset, Device, Likelihood, Method, TrainConfig};

use crate::{Outcome, fit, network};

const RATES: [f32; 4] = [0.005, 0.01, 0.05, 0.1];

/// The weights' decay, times the number of rows.
const DECAYS: [f64; 3] = [0.05, 0.5, 5.0];

fn noise(log_variance: f32) -> Likelihood {
    Likelihood::Gaussian { log_variance: vec![log_variance], learned: false }
}

fn train(device: &Device, data: &Dataset, (rate, decay): (f32, f64)) -> Outcome<Snapshot> {
    let preprocessing =
        Some(Preprocessing { targets: data.target_scaling(), ..data.preprocessing() });
    let model = Snapshot {
        preprocessing,
        likelihood: noise(0.0),
        ..network(data, &[50], Activation::Relu, Method::BinaryDropout { rate })?
    };
    fit(
        device,
        &model,
        data,
        TrainConfig {
            batch_size: 128,
            learning_rate: 0.01,
            weight_decay: decay / data.examples() as f64,
            ..TrainConfig::default()
        }
        .for_examples(data.examples()),
    )
}

fn score(
    device: &Device,
    model: &Snapshot,
    log_variance: f32,
    data: &Dataset,
    samples: u32,
) -> Outcome<Metrics> {
    let model = Model::Network(Snapshot { likelihood: noise(log_variance), ..model.clone() });
    Ok(model
        .predict(device, data, PredictOptions { samples, ..PredictOptions::default() })?
        .metrics(0.95)?)
}

/// The rate, the decay and the noise are chosen on a fifth of the training rows. The test rows are scored once.
fn split(device: &Device, data: &Dataset, test: &[u32]) -> Outcome<[f64; 2]> {
    let all = data
        .select(&Vec::from_iter((0..data.examples() as u32).filter(|row| !test.contains(row))))?;
    let ((most, validation), mut best) = (all.hold_out(0.2, 0)?, (f64::INFINITY, (0.0, 0.0), 0.0));
    for setting in RATES.into_iter().flat_map(|rate| DECAYS.map(|decay| (rate, decay))) {
        let model = train(device, &most, setting)?;
        for log_variance in (-28..=0).map(|step| 0.25 * step as f32) {
            let nll = score(device, &model, log_variance, &validation, 200)?.nll;
            best = if nll < best.0 { (nll, setting, log_variance) } else { best };
        }
    }
    let metrics =
        score(device, &train(device, &all, best.1)?, best.2, &data.select(test)?, 10_000)?;
    Ok([metrics.rmse.unwrap_or(f64::NAN), -metrics.nll])
}

pub fn run(device: &Device, folder: &Path) -> Outcome {
    let mut names = folder
        .read_dir()?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect::<Outcome<Vec<_>>>()?;
    names.sort();
    println!("| Table | RMSE | Log-likelihood |\n|---|---|---|");
    for name in names.iter().filter_map(|name| name.strip_suffix(".test_splits.txt")) {
        let table = Table::read(folder.join(format!("{name}.csv")), None)?;
        let data = table.dataset(
            &table
                .columns(&TableOptions { task: Some(Task::Regress), ..TableOptions::default() })?,
            true,
        )?;
        let splits = std::fs::read_to_string(folder.join(format!("{name}.test_splits.txt")))?;
        let scores = splits
            .lines()
            .map(|line| {
                split(
                    device,
                    &data,
                    &line.split_whitespace().map(str::parse).collect::<Result<Vec<_>, _>>()?,
                )
            })
            .collect::<Outcome<Vec<_>>>()?;
        let [rmse, log_likelihood] = [0, 1].map(|which| {
            let (count, values) = (scores.len() as f64, scores.iter().map(|own| own[which]));
            let mean = values.clone().sum::<f64>() / count;
            format!(
                "{mean:.2} ± {:.2}",
                (values.map(|own| (own - mean).powi(2)).sum::<f64>() / count / (count - 1.0))
                    .sqrt()
            )
        });
        println!("| {name} | {rmse} | {log_likelihood} |");
    }
    Ok(())
}
