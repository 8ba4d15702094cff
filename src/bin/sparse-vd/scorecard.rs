//! A model's size and scores, as the commands report them.

use std::fmt::Write as _;

use serde::Serialize;
use sparse_vd::nn::Summary;
use sparse_vd::uncertainty::{Link, Metrics, Model, PredictOptions};
use sparse_vd::{Dataset, Device, Precision, Sequential};

use crate::outcome::Outcome;
use crate::output::print;

/// The default level of an interval.
pub const LEVEL: f64 = 0.95;
/// A network's pruned mean.
pub const MEAN: PredictOptions = PredictOptions { samples: 0, seed: 0, link: Link::Probit };

/// Samples for the models that predict by them, and else the mean.
pub fn usual_options(models: &[Model]) -> PredictOptions {
    if models.iter().any(Model::predicts_by_sampling) { PredictOptions::default() } else { MEAN }
}

/// What is left of a model's layers.
#[derive(Serialize)]
pub struct Size {
    compression: f64,
    sparsity: Vec<f64>,
    kept: Vec<u64>,
    shapes: Vec<[usize; 2]>,
    kl: f64,
}

impl Size {
    pub fn of(device: &Device, model: &Model) -> Outcome<Self> {
        let (summary, shapes): (Summary, _) = match model.network() {
            Ok(network) => (
                Sequential::from_snapshot(device, network)?.summary()?,
                network.specs().iter().map(|spec| spec.weights()).collect(),
            ),
            Err(pruned) => {
                (pruned.summary(), pruned.layers().iter().map(|layer| layer.original).collect())
            }
        };
        Ok(Self {
            compression: summary.compression(),
            sparsity: summary.layers.iter().map(|layer| layer.sparsity()).collect(),
            kept: summary.layers.iter().map(|layer| layer.kept).collect(),
            shapes,
            kl: summary.kl(),
        })
    }

    pub fn table(&self) -> Outcome<String> {
        let mut text = String::from("layer          shape       kept  sparsity\n");
        for (index, [outputs, inputs]) in self.shapes.iter().enumerate() {
            let shape = format!("{outputs}x{inputs}");
            let kept = self.kept[index];
            let percent = 100.0 * self.sparsity[index];
            writeln!(text, "{index:<5} {shape:>14} {kept:>10} {percent:>8.2}%")?;
        }
        writeln!(text, "\ncompression  {:.1}x", self.compression)?;
        Ok(text)
    }
}

/// The time that this process spent training.
#[derive(Serialize)]
pub struct Timing {
    /// What compaction has left, from the input to the output.
    pub live_units: Vec<usize>,
    pub steps: u64,
    pub seconds: f64,
    /// What the trial runs took before that.
    pub tuning_seconds: f64,
    /// What a GPU's driver took to compile kernels, which `seconds` leaves out.
    pub compile_seconds: f64,
    pub step_ms: f64,
}

#[derive(Serialize)]
pub struct Scorecard {
    device: String,
    precision: Precision,
    test_examples: usize,
    /// How many of those the first model is known to have been trained on.
    trained_on: usize,
    samples: u32,
    #[serde(flatten)]
    pub metrics: Metrics,
    level: f64,
    /// Of the first model.
    #[serde(flatten)]
    size: Size,
    #[serde(flatten)]
    pub timing: Option<Timing>,
}

impl Scorecard {
    pub fn new(
        device: &Device,
        models: &[Model],
        test: &Dataset,
        options: PredictOptions,
        level: f64,
    ) -> Outcome<Self> {
        let at_precision = options.samples == 0 && matches!(models[0], Model::Network(_));
        let seen = models[0].provenance().filter(|provenance| test.includes_source_of(provenance));
        Ok(Self {
            trained_on: seen.map_or(0, |provenance| provenance.examples),
            samples: options.samples,
            device: device.name(),
            precision: if at_precision { device.precision() } else { Precision::F32 },
            test_examples: test.examples(),
            metrics: Model::predict_together(models, device, test, options)?.metrics(level)?,
            level,
            size: Size::of(device, &models[0])?,
            timing: None,
        })
    }

    pub fn scores(&self) -> Outcome<String> {
        let Metrics { nll, error, brier, ece, rmse, coverage, .. } = &self.metrics;
        let examples = self.test_examples;
        let mut text = String::new();
        let rows = if self.trained_on == 0 { "test" } else { "fit " };
        if self.trained_on > 0 {
            writeln!(
                text,
                "rows         all {examples}; the model was trained on {} of them, so this is no test",
                self.trained_on
            )?;
        }
        if let Some(((error, brier), ece)) = error.zip(*brier).zip(*ece) {
            writeln!(
                text,
                "{rows} error   {:.2}% of {examples} examples\nBrier score  {brier:.4}\nECE          {ece:.4}",
                100.0 * error
            )?;
        }
        if let Some((rmse, coverage)) = rmse.zip(*coverage) {
            writeln!(text, "{rows} RMSE    {} over {examples} examples", rmse as f32)?;
            writeln!(
                text,
                "coverage     {:.1}% in {}% intervals",
                100.0 * coverage,
                (100.0 * self.level) as f32
            )?;
        }
        writeln!(text, "{rows} NLL     {nll:.4}")?;
        Ok(text)
    }

    pub fn print(&self, json: bool) -> Outcome {
        if json {
            return print(&serde_json::to_string(self)?);
        }
        let mut text = self.size.table()? + &self.scores()?;
        if let Some(Timing { steps, seconds, step_ms, tuning_seconds, .. }) = self.timing {
            write!(text, "time         {seconds:.1} s for {steps} steps, {step_ms:.3} ms each")?;
            if tuning_seconds >= 0.05 {
                write!(text, ", after {tuning_seconds:.1} s of trial runs")?;
            }
        }
        print(&text)
    }
}
