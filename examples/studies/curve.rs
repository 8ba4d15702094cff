//! One-dimensional regression on two clusters of points, with a gap between them.

use std::path::Path;

use sparse_vd::data::{Features, Targets};
use sparse_vd::nn::{Preprocessing, Snapshot};
use sparse_vd::plot::{Mark, Panel, render};
use sparse_vd::reference::formulas::normal;
use sparse_vd::uncertainty::{
    Draws, HmcConfig, Laplace, LaplaceConfig, Model, PredictOptions, PriorPrecision,
};
use sparse_vd::{Activation, Dataset, Device, Likelihood, Method, Noise, TrainConfig};

use crate::{Outcome, fit, network};

const NOISE: f64 = 0.1;
const POINTS: usize = 60;

pub fn run(device: &Device, plot: &Path) -> Outcome {
    let place = |i: usize| (0.8 + 1.2 * (i / 2) as f64 / (POINTS / 2) as f64) * [1.0, -1.0][i % 2];
    let points: Vec<_> = (0..POINTS)
        .map(|i| (place(i), (2.0 * place(i)).sin() + NOISE * normal(Noise::default(), i, 0)))
        .collect();
    let (x, y) = points.iter().map(|&(x, y)| (x as f32, y as f32)).unzip();
    let train = Dataset::new(Features::F32(x), [POINTS, 1], Targets::Values(y))?;
    let grid: Vec<_> = (-70..=70).map(|step| f64::from(step) / 20.0).collect();
    let across = Dataset::new(
        Features::F32(grid.iter().map(|&x| x as f32).collect()),
        [grid.len(), 1],
        Targets::Unknown,
    )?;

    // The weight decay is that of the unit prior which the others have.
    let config = TrainConfig {
        epochs: 10_000,
        learning_rate: 0.01,
        weight_decay: 1.0 / POINTS as f64,
        ..TrainConfig::default()
    };
    let trained = |method| {
        let likelihood =
            Likelihood::Gaussian { log_variance: vec![2.0 * NOISE.ln() as f32], learned: false };
        fit(
            device,
            &Snapshot {
                likelihood,
                preprocessing: Some(Preprocessing::identity(1)),
                ..network(&train, &[30], Activation::Tanh, method)?
            },
            &train,
            config.clone(),
        )
    };
    let point = trained(Method::Dense)?;
    let (draws, report) = Draws::sample_hmc(
        device,
        &point,
        &train,
        HmcConfig { leapfrog_steps: 400, prior_scale: Some(1.0), ..HmcConfig::default() },
    )?;
    println!("HMC: acceptance {:.2}, R-hat {:.3}\n", report.acceptance, report.r_hat);
    let laplace = Laplace::fit(
        device,
        &point,
        &train,
        LaplaceConfig { size: 45, prior: PriorPrecision::Fixed(1.0), ..LaplaceConfig::default() },
    )?;
    let models = [
        ("HMC", Model::Draws(draws)),
        ("Point estimate", Model::Network(point)),
        ("MC dropout", Model::Network(trained(Method::BinaryDropout { rate: 0.02 })?)),
        ("Mean field", Model::Network(trained(Method::MeanField { prior_scale: 1.0 })?)),
        ("Sparse VD", Model::Network(trained(Method::SparseVd)?)),
        ("Laplace, 45 of 91 weights", Model::Laplace(laplace)),
    ];
    println!("| The model's deviation | In the gap | In a cluster | Outside |\n|---|---|---|---|");
    let mut panels = Vec::new();
    for (name, model) in models {
        let all = model.predict(
            device,
            &across,
            PredictOptions { samples: 4000, ..PredictOptions::default() },
        )?;
        let ([gap, inside, outside], intervals) =
            ([70, 98, 130].map(|at| all.model_variance[at].sqrt()), all.intervals(0.95)?);
        println!("| {name} | {gap:.2} | {inside:.2} | {outside:.2} |");
        let edge = |side: usize| grid.iter().zip(&intervals).map(move |(&x, own)| (x, own[side]));
        let series = vec![
            Mark::Area.of("", edge(0).chain(edge(1).rev())),
            Mark::Line.of("", grid.iter().copied().zip(all.mean)),
            Mark::Dots.of("", points.clone()),
        ];
        panels.push(Panel {
            title: name.into(),
            axes: ["x", "y"],
            range: Some([-4.0, 4.0]),
            series,
            ..Panel::default()
        });
    }
    Ok(std::fs::write(plot, render("Means and 95% intervals", panels)?)?)
}
