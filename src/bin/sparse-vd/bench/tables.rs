//! The results of `bench`, as text.

use std::fmt::{Error, Write};

use sparse_vd::Estimator;
use sparse_vd::bench::VarianceRow;

use super::results::{Results, Shape};
use super::standings::{Goal, Spread};

pub(super) fn render(results: &Results) -> Result<String, Error> {
    let mut text = String::new();
    steps(&mut text, &results.steps)?;
    let network: Vec<_> = results.widths.iter().map(usize::to_string).collect();
    writeln!(
        text,
        "\nGradient variance of a {} network at batch {}, as LRT trains it",
        network.join("-"),
        results.config.batch_size
    )?;
    variances(&mut text, &results.race.variances)?;
    arrivals(&mut text, results)?;
    verdict(&mut text, results)?;
    Ok(text)
}

fn steps(text: &mut String, shapes: &[Shape]) -> Result<(), Error> {
    write!(
        text,
        "One training step of a square layer: time, and memory in tensors\n width  batch"
    )?;
    Estimator::ALL
        .iter()
        .try_for_each(|estimator| write!(text, " {:>22}", estimator.to_string()))?;
    for Shape { width, batch_size, costs } in shapes {
        write!(text, "\n{width:>6} {batch_size:>6}")?;
        costs.iter().try_for_each(|cost| {
            write!(text, " {:>9.3} ms {:>6.1} MB", cost.step_ms, cost.bytes as f64 / 1e6)
        })?;
    }
    writeln!(text)
}

fn variances(text: &mut String, rows: &[VarianceRow]) -> Result<(), Error> {
    writeln!(
        text,
        "  step  estimator    theta: first layer        last  log_sigma2: first        last"
    )?;
    rows.iter().try_for_each(|VarianceRow { estimator, step, layers }| {
        let name = estimator.to_string();
        let first = layers[0];
        let last = layers[layers.len() - 1];
        writeln!(
            text,
            "{step:>6}  {name:<11} {:>19.3e} {:>11.3e} {:>18.3e} {:>11.3e}",
            first.theta, last.theta, first.log_sigma2, last.log_sigma2
        )
    })
}

fn arrivals(text: &mut String, results: &Results) -> Result<(), Error> {
    let goal = match results.goals[0] {
        Goal::Objective(_) => {
            "the lowest training objective that all reach, with the KL at full weight".into()
        }
        Goal::TestNll(nll) => format!("a test NLL of {nll:.4}"),
    };
    writeln!(
        text,
        "\nTime to {goal}\nMedians over {} seeds, and where the runs end",
        results.goals.len()
    )?;
    writeln!(
        text,
        "estimator   seconds   steps  time over LRT's (range) | objective   error  compression"
    )?;
    let median = |spread: Option<Spread>| spread.map_or(f64::NAN, |spread| spread.median);
    for standing in &results.standings {
        let arrival =
            standing.seconds.zip(standing.steps).map_or("never".into(), |(seconds, steps)| {
                format!("{:.2} {:>7.0}", seconds.median, steps.median)
            });
        let ratio = standing.time_ratio.map_or(String::new(), |Spread { median, least, most }| {
            format!("{median:.2} ({least:.2} to {most:.2})")
        });
        writeln!(
            text,
            "{:<11} {arrival:>15} {ratio:>24} | {:>9.4} {:>6.2}% {:>11.1}x",
            standing.estimator.to_string(),
            median(standing.final_objective),
            100.0 * median(standing.final_error),
            median(standing.compression)
        )?;
    }
    Ok(())
}

/// What one shared sample saves in time, and what it costs in variance.
fn verdict(text: &mut String, results: &Results) -> Result<(), Error> {
    let [lrt, shared] = [Estimator::Lrt, Estimator::Shared].map(|wanted| {
        Estimator::ALL.iter().position(|&estimator| estimator == wanted).unwrap_or(0)
    });
    let times =
        results.steps.iter().map(|shape| shape.costs[shared].step_ms / shape.costs[lrt].step_ms);
    let times = range_of(times, 2);
    writeln!(text, "\nA step with one shared sample takes {times} of the time of an LRT step.")?;
    let Some(end) = results.race.variances.rchunks(Estimator::ALL.len()).next() else {
        return Ok(());
    };
    let layers = || end[shared].layers.iter().zip(&end[lrt].layers);
    let theta = range_of(layers().map(|(shared, lrt)| shared.theta / lrt.theta), 1);
    let log_sigma2 = range_of(layers().map(|(shared, lrt)| shared.log_sigma2 / lrt.log_sigma2), 1);
    writeln!(
        text,
        "At the end of the run, by layer, its gradients have {theta} times the variance for theta,\nand {log_sigma2} times for log_sigma2."
    )
}

/// From the least to the greatest value, in words.
fn range_of(values: impl Iterator<Item = f64> + Clone, decimals: usize) -> String {
    let least = values.clone().fold(f64::INFINITY, f64::min);
    let most = values.fold(f64::NEG_INFINITY, f64::max);
    format!("{least:.decimals$} to {most:.decimals$}")
}
