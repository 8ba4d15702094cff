//! The commands. Each one's flags stand beside the code that reads them.

use clap::{Parser, Subcommand};

use crate::bench::Bench;
use crate::common::Common;
use crate::settings::Train;
use crate::{posterior, predict, prune};

/// Sparse Variational Dropout on CUDA tensor cores and SIMD CPUs
#[derive(Debug, Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Train a network, and print its error, sparsity and compression
    #[command(allow_negative_numbers = true)]
    Train(Box<Train>),
    /// Score a saved model
    #[command(allow_negative_numbers = true)]
    Eval(predict::Eval),
    /// Write a model without its pruned weights and dead units
    #[command(allow_negative_numbers = true)]
    Prune(prune::Prune),
    /// Write predictions with their uncertainty, as CSV
    #[command(allow_negative_numbers = true)]
    Predict(predict::Predict),
    /// Fit a Gaussian posterior over some of a trained model's weights
    #[command(allow_negative_numbers = true)]
    Laplace(posterior::FitLaplace),
    /// Sample all weights of a small model by Hamiltonian Monte Carlo
    #[command(allow_negative_numbers = true)]
    Hmc(posterior::Hmc),
    /// Measure LRT against weight-noise sampling on this machine
    #[command(allow_negative_numbers = true)]
    Bench(Bench),
    /// Run every op on a device against the reference
    Check {
        /// Leave out the large cases, as under a sanitizer
        #[arg(long)]
        quick: bool,
    },
}
