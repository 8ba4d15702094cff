//! The results of `bench`, as an SVG plot of three panels.

use sparse_vd::Estimator;
use sparse_vd::plot::{self, Mark, Panel};

use super::results::Results;
use crate::outcome::Outcome;

pub(super) fn render(results: &Results) -> Outcome<String> {
    let panel = |title: String, axes, line: &dyn Fn(usize) -> Vec<(f64, f64)>| {
        let series = Estimator::ALL.iter().enumerate().map(|(index, estimator)| {
            let mut series = Mark::Line.of(&estimator.to_string(), line(index));
            series.points.sort_by(|a, b| a.0.total_cmp(&b.0));
            series
        });
        Panel { title, axes, log: [true; 2], range: None, series: series.collect() }
    };
    let width = results.steps.iter().map(|shape| shape.width).max().unwrap_or(0);
    let widest = || results.steps.iter().filter(|shape| shape.width == width);
    let mut panels = vec![
        panel(format!("Step of a {width}x{width} layer"), ["batch size", "milliseconds"], &|i| {
            widest().map(|shape| (shape.batch_size.into(), shape.costs[i].step_ms)).collect()
        }),
        panel(
            "Gradient variance of log_sigma2, last layer".into(),
            ["training step", "variance"],
            &|i| {
                let rows =
                    results.race.variances.iter().filter(|row| row.estimator == Estimator::ALL[i]);
                rows.filter_map(|row| Some((row.step as f64, row.layers.last()?.log_sigma2)))
                    .collect()
            },
        ),
        panel("Learning curves".into(), ["seconds of training", "training objective"], &|i| {
            results.race.runs[i]
                .curve
                .iter()
                .map(|point| (point.seconds, point.objective))
                .collect()
        }),
    ];
    panels[1..]
        .iter_mut()
        .flat_map(|panel| &mut panel.series)
        .for_each(|series| series.label.clear());
    Ok(plot::render(
        &format!("{} ({}), {}", results.device, results.description, results.precision),
        panels,
    )?)
}
