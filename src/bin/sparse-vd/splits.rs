//! The examples to fit, and those to score.

use std::path::PathBuf;

use clap::Args;
use serde::{Deserialize, Serialize};
use sparse_vd::data::{Format, Table, TableOptions, Task};
use sparse_vd::nn::{Columns, Snapshot};
use sparse_vd::{Dataset, Split};

use crate::outcome::{Outcome, misuse};
use crate::output::note;
use crate::source::{Ends, Source, examples};
use crate::values::fraction;

/// The share of a table that is held out by default.
const HOLDOUT: f64 = 0.1;
const TABLE_FLAGS: &str = "--target, --task, --ignore, --categories and --numbers";

/// A checkpoint keeps this, so that `--resume` needs no other flag.
#[derive(Clone, Debug, Default, Args, Serialize, Deserialize)]
#[serde(default)]
pub struct Splits {
    #[command(flatten)]
    pub source: Source,
    /// Hold out this fraction of the training data, in place of the test files [default for a table: 0.1]
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    pub holdout: Option<f64>,
    /// Hold out this CSV file, and train on all of --data
    #[arg(long, value_name = "FILE", conflicts_with = "holdout", requires = "data")]
    pub test_data: Option<PathBuf>,
    /// The column to predict [default: the last]
    #[arg(long, value_name = "NAME")]
    pub target: Option<String>,
    /// [default: classify for text or up to 20 whole numbers, else regress]
    #[arg(long, ignore_case = true)]
    pub task: Option<Task>,
    /// Columns that are not features
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub ignore: Vec<String>,
    /// Columns that hold categories, whatever they look like
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub categories: Vec<String>,
    /// Columns that hold numbers, even if they look like an index
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub numbers: Vec<String>,
}

pub struct Parts {
    pub train: Dataset,
    pub test: Dataset,
}

impl Parts {
    /// Says so if the held-out rows may be among those that a model was trained on.
    pub fn note_overlap(&self, model: &Snapshot) {
        let has_other_rows = model
            .provenance
            .as_ref()
            .is_some_and(|provenance| !self.train.is_source_of(provenance));
        if has_other_rows && self.train.columns().is_some() {
            note!(
                "note: the model was trained on other rows than these training rows; if it has seen the held-out ones, their scores are no test"
            );
        }
    }
}

impl Splits {
    /// Whether the test part is other than the test files, and so may be tuned on.
    pub fn holds_out(&self) -> bool {
        self.holdout.is_some() || self.source.table_path().is_some()
    }

    fn options(&self) -> TableOptions {
        let Self { target, task, ignore, categories, numbers, .. } = self.clone();
        TableOptions { target, task, ignore, categories, numbers }
    }

    /// The held-out examples are the same for every seed. A table is read with the columns of the
    /// `model`, if there is one.
    pub fn load(&self, model: Option<&Ends<'_>>) -> Outcome<Parts> {
        let Some(path) = self.source.table_path() else { return self.images(model) };
        let table = self.source.open(path)?;
        let columns = self.columns(&table, model)?;
        let rows = examples(&table, &columns, true)?.data;
        let task = columns
            .classes
            .as_ref()
            .map_or("values".into(), |classes| format!("{} classes", classes.len()));
        note!(
            "table: {} rows, {} features, and {task} in `{}`",
            rows.examples(),
            columns.features.len(),
            columns.target
        );
        let (train, test) = match &self.test_data {
            Some(path) => (rows, examples(&self.source.open(path)?, &columns, true)?.data),
            None => rows.hold_out(self.holdout.unwrap_or(HOLDOUT), 0)?,
        };
        Ok(Parts { train, test })
    }

    fn images(&self, model: Option<&Ends<'_>>) -> Outcome<Parts> {
        if self.options() != TableOptions::default() || self.test_data.is_some() {
            return Err(misuse(&format!(
                "{TABLE_FLAGS}, and --test-data, apply only to a CSV file"
            ))
            .into());
        }
        let train = self.source.images(Split::Train, model)?;
        let (train, test) = match self.holdout {
            Some(fraction) => train.hold_out(fraction, 0)?,
            None => (train, self.source.images(Split::Test, model)?),
        };
        let wanted = train.inputs();
        let found = test.inputs();
        if wanted != found {
            return Err(format!(
                "the training images have {wanted} pixels, but the test images have {found}"
            )
            .into());
        }
        Ok(Parts { train, test })
    }

    fn columns(&self, table: &Table, model: Option<&Ends<'_>>) -> Outcome<Columns> {
        let options = self.options();
        if let Some(model) = model.filter(|_| options == TableOptions::default()) {
            return model.columns_in(table, true);
        }
        let survey = table.survey(&options)?;
        let Some(known) = model.and_then(Ends::columns) else {
            survey.notes.iter().for_each(|remark| note!("note: {remark}"));
            return Ok(survey.columns);
        };
        // The flags may repeat those of training. A column that the model reads may now be left out.
        let found = survey.columns;
        let agree = found.target == known.target
            && found.classes == known.classes
            && found.features.iter().all(|name| known.features.contains(name))
            && !known.features.iter().any(|name| self.ignore.contains(name));
        if !agree {
            return Err(misuse(&format!(
                "the model fixes the columns and the task; leave out {TABLE_FLAGS}"
            ))
            .into());
        }
        Ok(known.clone())
    }

    /// A resumed run's, with any files that have moved since.
    pub fn resumed(&self, stored: Self) -> Self {
        let given = self.source.clone();
        let kept = stored.source;
        let format = Format {
            decimal: given.format.decimal.or(kept.format.decimal),
            encoding: given.format.encoding.or(kept.format.encoding),
            no_header: given.format.no_header || kept.format.no_header,
        };
        Self {
            source: Source { data: given.data.or(kept.data), format, input_scale: None },
            holdout: stored.holdout,
            test_data: self.test_data.clone().or(stored.test_data),
            ..self.clone()
        }
    }

    /// For a checkpoint. A path that JSON cannot hold is left out, and must then be given again.
    pub fn with_whole_paths(&self) -> Self {
        let mut splits = self.clone();
        for path in [&mut splits.source.data, &mut splits.test_data] {
            *path = path
                .take()
                .and_then(|path| path.canonicalize().ok())
                .filter(|path| path.to_str().is_some());
        }
        splits
    }
}
