//! Each method's NLL and coverage under its defaults, against a regularised linear model.

#[path = "../../tests/calibration/linear.rs"]
mod linear;
#[path = "../../tests/calibration/trial.rs"]
mod trial;

use std::path::Path;

use rayon::prelude::*;
use sparse_vd::data::{Table, TableOptions, Task};
use sparse_vd::uncertainty::{HmcConfig, Metrics, Model};
use sparse_vd::{CpuOptions, Device, Method, Result};

use crate::Outcome;
use trial::{Generated, Problem, methods};

/// A fifth of the default's work, which is plenty for these scores.
const HMC: HmcConfig = HmcConfig {
    prior_scale: None,
    chains: 2,
    warm_up: 300,
    draws: 200,
    leapfrog_steps: 60,
    seed: 0,
};

struct Scores {
    linear_nll: f64,
    /// Each method's, then those of Laplace on the dense network and of HMC.
    metrics: Vec<Metrics>,
}

fn scores(problem: &Problem) -> Result<Scores> {
    let device = Device::cpu_with(CpuOptions { threads: Some(1), simd: None })?;
    let mut models = Vec::new();
    let mut posteriors = Vec::new();
    for method in methods() {
        let model = problem.train(&device, method, None)?;
        if method == Method::Dense {
            posteriors.push(problem.laplace(&device, &model)?);
        }
        models.push(Model::Network(model));
    }
    posteriors.push(problem.hmc(&device, HMC)?);
    let metrics = models.iter().chain(&posteriors).map(|model| problem.score(&device, model));
    Ok(Scores {
        linear_nll: linear::test_nll(&problem.train, &problem.test),
        metrics: metrics.collect::<Result<_>>()?,
    })
}

fn print_row(name: &str, draws: u64, draw: impl Fn(u64) -> Result<Problem> + Sync) -> Outcome {
    let all =
        (0..draws).into_par_iter().map(|seed| scores(&draw(seed)?)).collect::<Result<Vec<_>>>()?;
    let mean = |figure: &dyn Fn(&Scores) -> Option<f64>| {
        Some(all.iter().map(figure).sum::<Option<f64>>()? / draws as f64)
    };
    let linear_nll = mean(&|scores| Some(scores.linear_nll)).unwrap_or_default();
    print!("| {name} | {linear_nll:.2} |");
    for method in 0..all[0].metrics.len() {
        let excess =
            mean(&|scores| Some(scores.metrics[method].nll)).unwrap_or_default() - linear_nll;
        let coverage = mean(&|scores| scores.metrics[method].coverage);
        print!(
            " {excess:+.2}{} |",
            coverage.map_or(String::new(), |share| format!(", {:.0}%", 100.0 * share))
        );
    }
    let rmse = mean(&|scores| scores.metrics[0].rmse);
    println!(" {} |", rmse.map_or(String::new(), |rmse| format!("{rmse:.3}")));
    Ok(())
}

/// Runs the tables whose names hold `only`.
pub fn run(folder: Option<&Path>, draws: u64, only: &str) -> Outcome {
    let names = methods().map(Method::name).join(" | ");
    println!(
        "| Table | Linear NLL | {names} | laplace | hmc | sparse-vd's RMSE |\n|{}",
        "---|".repeat(11)
    );
    for has_classes in [false, true] {
        for rows in [40, 150, 1000] {
            for is_noisy in [true, false] {
                let kind = if has_classes { "classes" } else { "values" };
                let name =
                    format!("{rows} {kind}, {} noise", if is_noisy { "much" } else { "little" });
                if name.contains(only) {
                    print_row(&name, draws, |seed| {
                        Generated { rows, has_classes, is_noisy }.draw(seed)
                    })?;
                }
            }
        }
    }
    let Some(folder) = folder else { return Ok(()) };
    let mut files =
        folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Outcome<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "csv"));
    files.sort();
    for file in files {
        let name = file.file_stem().unwrap_or_default().to_string_lossy();
        if !name.contains(only) {
            continue;
        }
        let table = Table::read(&file, None)?;
        let mut columns = table.columns(&TableOptions::default())?;
        if columns.classes.as_ref().is_some_and(|classes| classes.len() > 2) {
            columns = table
                .columns(&TableOptions { task: Some(Task::Regress), ..TableOptions::default() })?;
        }
        let data = table.dataset(&columns, true)?;
        print_row(&name, draws, |seed| {
            data.hold_out(0.1, seed).map(|(train, test)| Problem { train, test })
        })?;
    }
    Ok(())
}
