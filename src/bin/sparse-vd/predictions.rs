//! Predictions as CSV and as JSON, with a row for each record of the data.

use serde::{Serialize, Serializer};
use sparse_vd::Loss;
use sparse_vd::uncertainty::Prediction;

use crate::outcome::Outcome;

const MOMENTS: [&str; 4] = ["lower", "upper", "model_variance", "noise_variance"];

pub struct Report<'a> {
    pub prediction: &'a Prediction,
    pub intervals: &'a [[f64; 2]],
    pub classes: &'a [String],
    /// For each blank record, the examples before it.
    pub blank_records: &'a [usize],
}

/// Each record's part of some values; a blank one has `null`.
struct PerRecord<'a, T> {
    report: &'a Report<'a>,
    values: &'a [T],
    /// A matrix has one.
    width: Option<usize>,
}

impl<T: Serialize> Serialize for PerRecord<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let records = self.report.records();
        match self.width {
            Some(width) => serializer.collect_seq(
                records.map(|example| Some(&self.values[example? * width..][..width])),
            ),
            None => serializer.collect_seq(records.map(|example| Some(&self.values[example?]))),
        }
    }
}

#[derive(Serialize)]
struct Json<'a> {
    classes: Option<&'a [String]>,
    mean: PerRecord<'a, f64>,
    model_variance: PerRecord<'a, f64>,
    noise_variance: PerRecord<'a, f64>,
    intervals: PerRecord<'a, [f64; 2]>,
    entropy: PerRecord<'a, f64>,
    mutual_information: PerRecord<'a, f64>,
}

/// Keeps a spreadsheet from running a label as a formula.
fn as_text(label: &str) -> String {
    let is_formula = label.starts_with(['=', '+', '-', '@', '\t', '\r'])
        && !label.parse().is_ok_and(f64::is_finite);
    if is_formula { format!("'{label}") } else { label.into() }
}

impl Report<'_> {
    /// Each record's example, unless it is blank.
    fn records(&self) -> impl Iterator<Item = Option<usize>> {
        let mut blanks = self.blank_records.iter().peekable();
        let mut examples = 0..self.prediction.examples();
        std::iter::from_fn(move || match blanks.next_if(|&&before| before == examples.start) {
            Some(_) => Some(None),
            None => examples.next().map(Some),
        })
    }

    fn is_regression(&self) -> bool {
        self.prediction.loss == Loss::SquaredError
    }

    pub fn to_json(&self) -> Outcome<String> {
        let prediction = self.prediction;
        let report = self;
        let width = Some(prediction.outputs);
        Ok(serde_json::to_string(&Json {
            classes: (!self.is_regression()).then_some(self.classes),
            mean: PerRecord { report, values: &prediction.mean, width },
            model_variance: PerRecord { report, values: &prediction.model_variance, width },
            noise_variance: PerRecord { report, values: &prediction.noise_variance, width },
            intervals: PerRecord { report, values: self.intervals, width },
            entropy: PerRecord { report, values: &prediction.entropy, width: None },
            mutual_information: PerRecord {
                report,
                values: &prediction.mutual_information,
                width: None,
            },
        })?)
    }

    fn header(&self) -> Vec<String> {
        let mut header = Vec::new();
        if self.is_regression() {
            for output in 0..self.prediction.outputs {
                let suffix =
                    if self.prediction.outputs > 1 { format!("_{output}") } else { String::new() };
                header
                    .extend(["mean"].iter().chain(&MOMENTS).map(|name| format!("{name}{suffix}")));
            }
        } else {
            header.extend(["class", "probability"].into_iter().chain(MOMENTS).map(String::from));
            header.extend(self.classes.iter().map(|class| format!("p_{class}")));
        }
        header.extend(["entropy", "mutual_information"].map(String::from));
        header
    }

    /// The mean, and the values of `MOMENTS`.
    fn moments(&self, at: usize) -> [f64; 5] {
        let [lower, upper] = self.intervals[at];
        [
            self.prediction.mean[at],
            lower,
            upper,
            self.prediction.model_variance[at],
            self.prediction.noise_variance[at],
        ]
    }

    fn numbers(&self, example: usize) -> Vec<f64> {
        let width = self.prediction.outputs;
        let cells = example * width..(example + 1) * width;
        let mut numbers = Vec::new();
        if self.is_regression() {
            numbers.extend(cells.flat_map(|at| self.moments(at)));
        } else {
            let (class, _) = self.prediction.class(example);
            // A lone output is the probability of the second of two classes.
            let moments @ [p, lower, upper, model, noise] =
                self.moments(cells.start + class.min(width - 1));
            let is_reversed = width == 1 && class == 0;
            numbers.extend(if is_reversed {
                [1.0 - p, 1.0 - upper, 1.0 - lower, model, noise]
            } else {
                moments
            });
            numbers
                .extend((width == 1).then_some(1.0 - p).iter().chain(&self.prediction.mean[cells]));
        }
        numbers.extend([
            self.prediction.entropy[example],
            self.prediction.mutual_information[example],
        ]);
        numbers
    }

    pub fn to_csv(&self) -> Outcome<String> {
        let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
        let header = self.header();
        writer.write_record(&header)?;
        // Seven digits are enough, unless the intervals are tiny beside their ends.
        let is_tiny = |[lower, upper]: &[f64; 2]| upper - lower < 1e-4 * upper.abs();
        let needs_more_digits = self.is_regression() && self.intervals.iter().any(is_tiny);
        for record in self.records() {
            let Some(example) = record else {
                writer.write_record(header.iter().map(|_| ""))?;
                continue;
            };
            if !self.is_regression() {
                let (class, _) = self.prediction.class(example);
                writer.write_field(as_text(&self.classes[class]))?;
            }
            let numbers = self.numbers(example);
            if needs_more_digits {
                writer.serialize(numbers)?;
            } else {
                writer
                    .serialize(Vec::from_iter(numbers.into_iter().map(|number| number as f32)))?;
            }
        }
        Ok(String::from_utf8(writer.into_inner()?)?)
    }
}
