//! `sparse-vd eval` and `sparse-vd predict`.

use std::path::{Path, PathBuf};

use clap::{Args, value_parser};
use sparse_vd::Threshold;
use sparse_vd::data::Examples;
use sparse_vd::io::replace;
use sparse_vd::plot::{Mark, Panel, render};
use sparse_vd::sparse::LogAlphas;
use sparse_vd::uncertainty::{Link, MAX_SAMPLES, Model, PredictOptions};

use crate::common::Common;
use crate::outcome::{Outcome, misuse};
use crate::output::{check_outputs, note, print};
use crate::predictions::Report;
use crate::scorecard::{LEVEL, Scorecard, usual_options};
use crate::source::Source;
use crate::values::{fraction, threshold};

#[derive(Debug, Args)]
pub struct Query {
    /// A saved model of any kind; several form an ensemble
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    source: Source,
    /// Samples of each model's noise; 0 runs the mean network [default: 100, but 0 for sparse-vd in eval]
    #[arg(long, value_parser = value_parser!(u32).range(..=i64::from(MAX_SAMPLES)))]
    samples: Option<u32>,
    /// Fixes the samples
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How a Laplace posterior's logits become probabilities
    #[arg(long, default_value = "probit", ignore_case = true)]
    link: Link,
    /// The share of the predictive distribution in an interval
    #[arg(long, default_value_t = LEVEL, value_parser = fraction)]
    level: f64,
    /// The log alpha from which a weight is pruned [default: the model's]
    #[arg(long, value_parser = threshold)]
    threshold: Option<Threshold>,
}

#[derive(Debug, Args)]
pub struct Eval {
    #[command(flatten)]
    query: Query,
    /// Write a reliability diagram, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct Predict {
    #[command(flatten)]
    query: Query,
    /// Write here, not to standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

impl Query {
    fn load(&self, out: Option<&Path>, with_targets: bool) -> Outcome<(Vec<Model>, Examples)> {
        let inputs =
            self.files.iter().map(|file| Some(file.as_path())).chain([self.source.data.as_deref()]);
        check_outputs(&[out], &Vec::from_iter(inputs))?;
        let mut models = self.files.iter().map(Model::load).collect::<Result<Vec<_>, _>>()?;
        for model in &mut models {
            if let Some(preprocessing) = self.source.preprocessing(&(&*model).into())? {
                model.set_preprocessing(preprocessing)?;
            }
            match (model, self.threshold) {
                (Model::Network(network), Some(threshold)) => {
                    // This fails if there is no layer to prune.
                    LogAlphas::of(network)?;
                    network.set_threshold(threshold);
                }
                (_, Some(_)) => {
                    return Err(
                        misuse("--threshold applies only to a model as train saves it").into()
                    );
                }
                (_, None) => {}
            }
        }
        let examples = self.source.read(&(&models[0]).into(), with_targets)?;
        let inputs = models[0].inputs();
        if self.source.data.is_none() && inputs != examples.data.inputs() {
            return Err(format!("the model takes {inputs} features, so it is not for the embedded digits; give --data").into());
        }
        Ok((models, examples))
    }

    fn options(&self, samples: u32) -> PredictOptions {
        PredictOptions {
            samples: self.samples.unwrap_or(samples),
            seed: self.seed,
            link: self.link,
        }
    }
}

pub fn eval(Eval { query, plot }: &Eval, common: &Common) -> Outcome {
    let (models, Examples { data: test, .. }) = query.load(plot.as_deref(), true)?;
    let options = query.options(if query.link == Link::Sampling {
        PredictOptions::default().samples
    } else {
        usual_options(&models).samples
    });
    let scorecard =
        Scorecard::new(&common.device_at_precision(None)?, &models, &test, options, query.level)?;
    if let Some(file) = plot {
        let points = scorecard.metrics.reliability.iter().map(|bin| (bin.expected, bin.observed));
        let axes = if scorecard.metrics.rmse.is_some() {
            ["level of the interval", "coverage"]
        } else {
            ["confidence", "accuracy"]
        };
        let series = vec![Mark::Guide.of("", [(0.0, 0.0), (1.0, 1.0)]), Mark::Line.of("", points)];
        replace(
            file,
            render("Reliability", vec![Panel { axes, series, ..Panel::default() }])?.as_bytes(),
        )?;
    }
    scorecard.print(common.json)
}

pub fn predict(Predict { query, out }: &Predict, common: &Common) -> Outcome {
    let (models, Examples { data, blank_records, .. }) = query.load(out.as_deref(), false)?;
    let device = common.device_at_precision(None)?;
    let prediction = Model::predict_together(
        &models,
        &device,
        &data,
        query.options(PredictOptions::default().samples),
    )?;
    if prediction.model_variance.iter().all(|&variance| variance == 0.0) {
        note!("note: nothing was sampled, so the model variance is 0");
    }
    let intervals = prediction.intervals(query.level)?;
    let classes = models[0].preprocessing().and_then(|ends| ends.columns.as_ref()?.classes.clone());
    let classes = classes
        .unwrap_or_else(|| (0..prediction.outputs.max(2)).map(|class| class.to_string()).collect());
    if !blank_records.is_empty() {
        note!("note: blank records, which get blank predictions: {}", blank_records.len());
    }
    let report = Report {
        prediction: &prediction,
        intervals: &intervals,
        classes: &classes,
        blank_records: &blank_records,
    };
    let text = if common.json { report.to_json()? } else { report.to_csv()? };
    out.as_ref().map_or_else(|| print(&text), |file| Ok(replace(file, text.as_bytes())?))
}
