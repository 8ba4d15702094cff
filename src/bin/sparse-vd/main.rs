//! The `sparse-vd` program: argument parsing and printing over the library.

mod args;
mod bench;
mod check;
mod common;
mod network;
mod outcome;
mod output;
mod posterior;
mod predict;
mod predictions;
mod progress;
mod prune;
mod run_files;
mod scorecard;
mod settings;
mod source;
mod splits;
mod train;
mod values;

use std::process::ExitCode;

use clap::Parser;

use args::{Cli, Command};
use output::note;

fn main() -> ExitCode {
    let Cli { command, common } = Cli::parse();
    let outcome = match command {
        Command::Train(args) => train::run(&args, &common),
        Command::Eval(args) => predict::eval(&args, &common),
        Command::Prune(args) => prune::run(&args, &common),
        Command::Predict(args) => predict::predict(&args, &common),
        Command::Laplace(args) => posterior::laplace(&args, &common),
        Command::Hmc(args) => posterior::hmc(&args, &common),
        Command::Bench(args) => bench::run(&args, &common),
        Command::Check { quick } => check::run(quick, &common),
    };
    match outcome.map_err(|error| error.downcast::<clap::Error>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Ok(usage)) => usage.exit(),
        Err(Err(error)) => {
            note!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
