//! The experiments behind the documentation's tables and plots. Each prints Markdown.
//!
//! `cargo run --release --example studies -- --help`

mod calibration;
mod curve;
mod mean_field;
mod mnist;
mod uci;

use std::path::PathBuf;

use clap::Parser;
use sparse_vd::nn::Snapshot;
use sparse_vd::{
    Activation, Architecture, CpuOptions, Dataset, Device, Method, Sequential, TrainConfig, Trainer,
};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Reproduces a study, on one CPU thread
#[derive(Parser)]
enum Study {
    /// Every method on MNIST, and then on rotated digits
    Mnist {
        /// The IDX files
        folder: PathBuf,
        #[arg(long, default_value_t = 30)]
        epochs: u64,
        #[arg(long, default_value = "rotated.svg")]
        plot: PathBuf,
    },
    /// MC dropout on regression tables
    Uci {
        /// Holds each NAME.csv with NAME.test_splits.txt, which has a line of 0-based test rows a split
        folder: PathBuf,
    },
    /// Each method's prediction of a curve, beside HMC's
    Curve {
        #[arg(long, default_value = "curve.svg")]
        plot: PathBuf,
    },
    /// Each method's NLL and coverage on generated tables and on yours, with a draw on each core
    Calibration {
        /// CSV files whose last column holds values or two classes
        folder: Option<PathBuf>,
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
        draws: u64,
        /// Only the tables with this in their name
        #[arg(long, default_value = "")]
        only: String,
    },
    /// A small mean-field classifier with a wide prior, on 500,000 rows, beside a dense one
    MeanField,
}

fn main() -> Outcome {
    let device = Device::cpu_with(CpuOptions { threads: Some(1), simd: None })?;
    match Study::parse() {
        Study::Mnist { folder, epochs, plot } => mnist::run(&device, &folder, epochs, &plot),
        Study::Uci { folder } => uci::run(&device, &folder),
        Study::Curve { plot } => curve::run(&device, &plot),
        Study::Calibration { folder, draws, only } => {
            calibration::run(folder.as_deref(), draws, &only)
        }
        Study::MeanField => mean_field::run(&device),
    }
}

/// A fresh perceptron for the data.
fn network(
    data: &Dataset,
    hidden: &[usize],
    activation: Activation,
    method: Method,
) -> Outcome<Snapshot> {
    Ok(Snapshot::initial(
        &Architecture::mlp(hidden).specs(data.image(), data.outputs(), method, activation)?,
        0,
    )?)
}

fn fit(
    device: &Device,
    model: &Snapshot,
    data: &Dataset,
    config: TrainConfig,
) -> Outcome<Snapshot> {
    Ok(Trainer::new(Sequential::from_snapshot(device, model)?, data, config)?.fit()?.snapshot()?)
}
