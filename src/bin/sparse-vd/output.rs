//! What the commands print. Results go to standard output, and notes to standard error.

use std::fmt::Write as _;
use std::io::{ErrorKind, Write as _};

use serde::Serialize;
use sparse_vd::train::Scores;
use sparse_vd::{Dataset, Precision, Sequential};

use crate::Outcome;

/// Prints a line to standard error. Unlike `eprintln!`, it survives a closed pipe.
macro_rules! note {
    ($($message:tt)+) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stderr(), $($message)+);
    }};
}
pub(crate) use note;

/// Prints a result. A reader that has gone away is not an error.
pub fn print(text: &str) -> Outcome {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("cannot print the result: {error}").into())
        }
        _ => Ok(()),
    }
}

/// The result of `train` or `eval`.
#[derive(Serialize)]
pub struct Scorecard {
    device: String,
    precision: Precision,
    test_examples: usize,
    test_error: f64,
    nll: f64,
    kl: f64,
    compression: f64,
    sparsity: Vec<f64>,
    kept: Vec<u64>,
    shapes: Vec<[usize; 2]>,
    #[serde(flatten)]
    pub timing: Option<Timing>,
}

/// The time that this process spent training.
#[derive(Serialize)]
pub struct Timing {
    /// What compaction has left, from the input to the output.
    pub live_units: Vec<usize>,
    pub steps: u64,
    pub seconds: f64,
    pub step_ms: f64,
}

impl Scorecard {
    pub fn new(scores: Scores, model: &Sequential, test: &Dataset) -> Outcome<Self> {
        let summary = model.summary()?;
        Ok(Self {
            device: model.device().name(),
            precision: model.device().precision(),
            test_examples: test.examples(),
            test_error: scores.error,
            nll: scores.nll,
            kl: summary.kl(),
            compression: summary.compression(),
            sparsity: summary.layers.iter().map(|layer| layer.sparsity()).collect(),
            kept: summary.layers.iter().map(|layer| layer.kept).collect(),
            shapes: model.layers().iter().map(|layer| layer.spec().weights()).collect(),
            timing: None,
        })
    }

    pub fn print(&self, json: bool) -> Outcome {
        if json {
            return print(&serde_json::to_string(self)?);
        }
        let mut text = String::from("layer          shape       kept  sparsity\n");
        for (index, [outputs, inputs]) in self.shapes.iter().enumerate() {
            let (shape, kept, percent) =
                (format!("{outputs}x{inputs}"), self.kept[index], 100.0 * self.sparsity[index]);
            writeln!(text, "{index:<5} {shape:>14} {kept:>10} {percent:>8.2}%")?;
        }
        writeln!(
            text,
            "\ntest error   {:.2}% of {} examples",
            100.0 * self.test_error,
            self.test_examples
        )?;
        writeln!(text, "test NLL     {:.4}\ncompression  {:.1}x", self.nll, self.compression)?;
        if let Some(Timing { steps, seconds, step_ms, .. }) = self.timing {
            writeln!(text, "time         {seconds:.1} s for {steps} steps, {step_ms:.3} ms each")?;
        }
        print(&text)
    }
}
