//! LeNet-300-100 under every method, on upright and on rotated digits.

use std::path::Path;

use sparse_vd::data::Features;
use sparse_vd::plot::{Mark, Panel, render};
use sparse_vd::uncertainty::{
    Laplace, LaplaceConfig, Metrics, Model, PredictOptions, PriorPrecision,
};
use sparse_vd::{Activation, Dataset, Device, Method, Split, Stopwatch, TrainConfig};

use crate::{Outcome, fit, network};

const ANGLES: [f64; 5] = [0.0, 15.0, 30.0, 60.0, 90.0];

/// Turns each image about its centre, with bilinear interpolation.
fn rotated(data: &Dataset, degrees: f64) -> Outcome<Dataset> {
    let (Features::U8(pixels), [_, height, width]) = (data.features(), data.image()) else {
        return Err("these are not images".into());
    };
    let ((sin, cos), centre) =
        (degrees.to_radians().sin_cos(), [height, width].map(|side| (side - 1) as f64 / 2.0));
    let pixel = |at: usize| {
        let (image, [y, x]) = (
            &pixels[at - at % (height * width)..],
            [(at / width % height) as f64 - centre[0], (at % width) as f64 - centre[1]],
        );
        let [y, x] = [cos * y + sin * x + centre[0], cos * x - sin * y + centre[1]];
        let corners = [[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]]
            .map(|[down, across]| [y.floor() + down, x.floor() + across]);
        let inside = corners
            .into_iter()
            .filter(|[i, j]| (0.0..height as f64).contains(i) && (0.0..width as f64).contains(j));
        inside
            .map(|[i, j]| {
                (1.0 - (y - i).abs())
                    * (1.0 - (x - j).abs())
                    * f64::from(image[i as usize * width + j as usize])
            })
            .sum::<f64>()
            .round() as u8
    };
    Ok(Dataset::new(
        Features::U8((0..pixels.len()).map(pixel).collect()),
        [data.examples(), data.inputs()],
        data.targets().clone(),
    )?)
}

fn figures(metrics: &Metrics) -> [f64; 3] {
    [100.0 * metrics.error.unwrap_or(f64::NAN), metrics.nll, metrics.ece.unwrap_or(f64::NAN)]
}

pub fn run(device: &Device, folder: &Path, epochs: u64, plot: &Path) -> Outcome {
    let (train, test) = (
        Dataset::from_idx_folder(folder, Split::Train)?,
        Dataset::from_idx_folder(folder, Split::Test)?,
    );
    let (train, validation) = train.hold_out(0.05, 0)?;
    let turned = ANGLES.iter().map(|&angle| rotated(&test, angle)).collect::<Outcome<Vec<_>>>()?;
    let mut curves = Vec::new();
    let mut report = |name: &str, model: Model, stopwatch: Stopwatch| -> Outcome {
        let (seconds, point) =
            (stopwatch.seconds(), model.network().map_err(|_| "it is pruned")?.point_estimate()?);
        let weights = point.layers.iter().flat_map(|(_, own)| &own.theta);
        let sparsity = 100.0 * weights.clone().filter(|own| **own == 0.0).count() as f64
            / weights.count() as f64;
        // Gaussian dropout and variational dropout are scored upright only.
        let angles = if name.starts_with(['g', 'v']) { 1 } else { ANGLES.len() };
        let scores = turned[..angles]
            .iter()
            .map(|data| {
                Ok(figures(&model.predict(device, data, PredictOptions::default())?.metrics(0.95)?))
            })
            .collect::<Outcome<Vec<_>>>()?;
        let [error, nll, ece] = scores[0];
        println!("| {name} | {error:.2}% | {nll:.3} | {ece:.3} | {sparsity:.1}% | {seconds:.0} |");
        curves.extend((angles > 1).then(|| (name.to_owned(), scores)));
        Ok(())
    };
    println!("| Method | Error | NLL | ECE | Sparsity | Seconds |\n|---|---|---|---|---|---|");
    let learned = Method::VariationalDropout {
        noise: <_>::default(),
        alpha: <_>::default(),
        kl: <_>::default(),
    };
    for method in [
        Method::Dense,
        Method::BinaryDropout { rate: 0.5 },
        Method::GaussianDropout { rate: 0.5 },
        learned,
        Method::MeanField { prior_scale: 1.0 },
        Method::SparseVd,
    ] {
        let stopwatch = Stopwatch::start();
        let model = fit(
            device,
            &network(&train, &[300, 100], Activation::Relu, method)?,
            &train,
            TrainConfig { epochs, ..TrainConfig::default() },
        )?;
        report(method.name(), Model::Network(model.clone()), stopwatch)?;
        if method == Method::Dense {
            let (stopwatch, config) = (
                Stopwatch::start(),
                LaplaceConfig {
                    prior: PriorPrecision::Validation(&validation),
                    ..LaplaceConfig::default()
                },
            );
            report(
                "laplace on dense",
                Model::Laplace(Laplace::fit(device, &model, &train, config)?),
                stopwatch,
            )?;
        }
    }
    println!(
        "\n| Error / NLL / ECE |{}\n|---|{}",
        ANGLES.map(|angle| format!(" {angle}° |"))[1..].concat(),
        "---|".repeat(ANGLES.len() - 1)
    );
    for (name, scores) in &curves {
        println!(
            "| {name} |{}",
            Vec::from_iter(
                scores[1..]
                    .iter()
                    .map(|[error, nll, ece]| format!(" {error:.1}% / {nll:.2} / {ece:.3} |"))
            )
            .concat()
        );
    }
    let panels = ["error, %", "NLL", "ECE"].into_iter().enumerate().map(|(which, axis)| {
        let series = curves.iter().map(|(name, scores)| {
            Mark::Line.of(
                if which == 1 { name } else { "" },
                ANGLES.into_iter().zip(scores.iter().map(|own| own[which])),
            )
        });
        Panel { axes: ["rotation, degrees", axis], series: series.collect(), ..Panel::default() }
    });
    Ok(std::fs::write(plot, render("Rotated MNIST", panels.collect())?)?)
}
