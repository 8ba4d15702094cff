//! `sparse-vd eval` and `sparse-vd predict`.

use std::path::{Path, PathBuf};

use clap::{Args, value_parser};
use serde::{Serialize, Serializer};
use sparse_vd::io::replace;
use sparse_vd::plot::{Mark, Panel, render};
use sparse_vd::sparse::LogAlphas;
use sparse_vd::uncertainty::{Link, MAX_SAMPLES, Model, PredictOptions, Prediction};
use sparse_vd::{Dataset, Loss, Split, Threshold};

use crate::Outcome;
use crate::args::Common;
use crate::network::misuse;
use crate::output::{check_outputs, note, print};
use crate::scorecard::{LEVEL, Scorecard};
use crate::source::Source;
use crate::values::{fraction, threshold};

#[derive(Debug, Args)]
pub struct Query {
    /// A saved model of any kind; several form an ensemble
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    source: Source,
    /// Samples of each model's noise; 0 runs the mean network [default: 100 in predict, 0 in eval]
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
    fn load(&self, out: Option<&Path>, with_targets: bool) -> Outcome<(Vec<Model>, Dataset)> {
        let inputs =
            self.files.iter().map(|file| Some(file.as_path())).chain([self.source.data.as_deref()]);
        check_outputs(&[out], &Vec::from_iter(inputs))?;
        let mut models = self.files.iter().map(Model::load).collect::<Result<Vec<_>, _>>()?;
        for model in &mut models {
            match (model, self.threshold) {
                (Model::Network(own), Some(threshold)) => {
                    LogAlphas::of(own).map(|_| own.set_threshold(threshold))?
                }
                (_, Some(_)) => {
                    return Err(
                        misuse("--threshold applies only to a model as train saves it").into()
                    );
                }
                (_, None) => {}
            }
        }
        let (data, [inputs, _]) = (
            self.source.read(Split::Test, models[0].preprocessing(), with_targets)?,
            models[0].widths(),
        );
        if self.source.data.is_none() && inputs != data.inputs() {
            return Err(format!("the model takes {inputs} features, so it is not for the embedded digits; give --data").into());
        }
        Ok((models, data))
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
    let (models, test) = query.load(plot.as_deref(), true)?;
    let options = query.options(if query.link == Link::Sampling {
        PredictOptions::default().samples
    } else {
        0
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

/// A matrix and its width.
struct Rows<'a, T>(&'a [T], usize);

impl<T: Serialize> Serialize for Rows<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.chunks(self.1))
    }
}

#[derive(Serialize)]
struct Report<'a> {
    classes: Option<&'a [String]>,
    mean: Rows<'a, f64>,
    model_variance: Rows<'a, f64>,
    noise_variance: Rows<'a, f64>,
    intervals: Rows<'a, [f64; 2]>,
    entropy: &'a [f64],
    mutual_information: &'a [f64],
}

pub fn predict(Predict { query, out }: &Predict, common: &Common) -> Outcome {
    let ((models, data), device) =
        (query.load(out.as_deref(), false)?, common.device_at_precision(None)?);
    let all = Model::predict_together(
        &models,
        &device,
        &data,
        query.options(PredictOptions::default().samples),
    )?;
    if all.model_variance.iter().all(|&variance| variance == 0.0) {
        note!("note: nothing was sampled, so the model variance is 0");
    }
    let intervals = all.intervals(query.level)?;
    let classes = models[0].preprocessing().and_then(|own| own.columns.as_ref()?.classes.clone());
    let classes =
        classes.unwrap_or_else(|| (0..all.outputs.max(2)).map(|class| class.to_string()).collect());
    let text = if common.json {
        let width = all.outputs;
        serde_json::to_string(&Report {
            classes: (all.loss != Loss::SquaredError).then_some(&classes),
            mean: Rows(&all.mean, width),
            model_variance: Rows(&all.model_variance, width),
            noise_variance: Rows(&all.noise_variance, width),
            intervals: Rows(&intervals, width),
            entropy: &all.entropy,
            mutual_information: &all.mutual_information,
        })?
    } else {
        to_csv(&all, &intervals, &classes)?
    };
    out.as_ref().map_or_else(|| print(&text), |file| Ok(replace(file, text.as_bytes())?))
}

/// Keeps a spreadsheet from running a label as a formula.
fn as_text(label: &str) -> String {
    let is_formula = label.starts_with(['=', '+', '-', '@', '\t', '\r'])
        && !label.parse().is_ok_and(f64::is_finite);
    if is_formula { format!("'{label}") } else { label.into() }
}

fn to_csv(all: &Prediction, intervals: &[[f64; 2]], classes: &[String]) -> Outcome<String> {
    const MOMENTS: [&str; 4] = ["lower", "upper", "model_variance", "noise_variance"];
    let (mut writer, width, regression) = (
        csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new()),
        all.outputs,
        all.loss == Loss::SquaredError,
    );
    let mut header = Vec::new();
    if regression {
        let suffix = |output: usize| if width > 1 { format!("_{output}") } else { String::new() };
        (0..width).for_each(|output| {
            header.extend(
                ["mean"].iter().chain(&MOMENTS).map(|name| format!("{name}{}", suffix(output))),
            )
        });
    } else {
        header.extend(["class", "probability"].into_iter().chain(MOMENTS).map(String::from));
        header.extend(classes.iter().map(|class| format!("p_{class}")));
    }
    writer
        .write_record(header.iter().map(String::as_str).chain(["entropy", "mutual_information"]))?;
    let moments = |at: usize| {
        [
            all.mean[at],
            intervals[at][0],
            intervals[at][1],
            all.model_variance[at],
            all.noise_variance[at],
        ]
    };
    for example in 0..all.examples() {
        let (cells, mut values) = (example * width..(example + 1) * width, Vec::new());
        if regression {
            values.extend(cells.flat_map(moments));
        } else {
            let (class, _) = all.class(example);
            writer.write_field(as_text(&classes[class]))?;
            // A lone output is the probability of the second of two classes.
            let own @ [p, lower, upper, model, noise] = moments(cells.start + class.min(width - 1));
            values.extend(if width == 1 && class == 0 {
                [1.0 - p, 1.0 - upper, 1.0 - lower, model, noise]
            } else {
                own
            });
            values.extend((width == 1).then_some(1.0 - p).iter().chain(&all.mean[cells]));
        }
        values.extend([all.entropy[example], all.mutual_information[example]]);
        writer.serialize(Vec::from_iter(values.into_iter().map(|value| value as f32)))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}
