//! Where a command's data comes from.

use std::path::{Path, PathBuf};

use clap::Args;
use serde::{Deserialize, Serialize};
use sparse_vd::data::{Decimal, Table, TableOptions, Task};
use sparse_vd::nn::{Columns, Preprocessing};
use sparse_vd::{Dataset, Split};

use crate::Outcome;
use crate::network::misuse;
use crate::output::note;
use crate::values::fraction;

/// The share of a table that is held out by default.
const HOLDOUT: f64 = 0.1;

#[derive(Clone, Debug, Default, Args, Serialize, Deserialize)]
pub struct Source {
    /// A CSV file, or a folder of MNIST-style IDX files [default: the embedded 8x8 digits]
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    /// A CSV file's decimal mark [default: as its numbers show]
    #[arg(long, ignore_case = true)]
    pub decimal: Option<Decimal>,
}

impl Source {
    fn table(&self) -> Option<&Path> {
        self.data.as_deref().filter(|path| !path.is_dir())
    }

    /// A split of images, or all rows of a table, for a model.
    pub fn read(
        &self,
        split: Split,
        model: Option<&Preprocessing>,
        with_targets: bool,
    ) -> Outcome<Dataset> {
        let columns = model.and_then(|own| own.columns.as_ref());
        let Some(path) = self.table() else {
            if columns.is_some() {
                return Err(
                    "the model was trained on a table, so give a CSV file with --data".into()
                );
            }
            return Ok(self.data.as_ref().map_or_else(
                || Dataset::digits(split),
                |folder| Dataset::from_idx_folder(folder, split),
            )?);
        };
        let table = Table::read(path, self.decimal)?;
        Ok(table.dataset(columns.ok_or("the model was not trained on a table, so it names no columns; give a folder of IDX files")?, with_targets)?)
    }
}

/// A checkpoint keeps this, so that `--resume` needs no other flag.
#[derive(Clone, Debug, Default, Args, Serialize, Deserialize)]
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
}

impl Splits {
    /// Whether the second part of `load` is other than the test files, and so may be tuned on.
    pub fn holds_out(&self) -> bool {
        self.holdout.is_some() || self.source.table().is_some()
    }

    /// The examples to fit, and those to score. The held-out ones are the same for every seed. A
    /// table is read with the columns of the `model`, if there is one.
    pub fn load(&self, model: Option<&Preprocessing>) -> Outcome<(Dataset, Dataset)> {
        let options = TableOptions {
            target: self.target.clone(),
            task: self.task,
            ignore: self.ignore.clone(),
        };
        let Some(path) = self.source.table() else {
            if options != TableOptions::default() || self.test_data.is_some() {
                return Err(misuse(
                    "--target, --task, --ignore and --test-data apply only to a CSV file",
                )
                .into());
            }
            let train = self.source.read(Split::Train, model, true)?;
            let (train, test) = match self.holdout {
                Some(fraction) => train.hold_out(fraction, 0)?,
                None => (train, self.source.read(Split::Test, model, true)?),
            };
            let (wanted, found) = (train.inputs(), test.inputs());
            if wanted != found {
                return Err(format!(
                    "the training images have {wanted} pixels, but the test images have {found}"
                )
                .into());
            }
            return Ok((train, test));
        };
        let (table, known) =
            (Table::read(path, self.source.decimal)?, model.and_then(|own| own.columns.as_ref()));
        let columns = match known {
            Some(known) if options == TableOptions::default() => known.clone(),
            _ => table.columns(&options)?,
        };
        if known.is_some_and(|known| *known != columns) {
            return Err(misuse(
                "the model fixes the columns and the task; leave out --target, --task and --ignore",
            )
            .into());
        }
        let (all, Columns { features, target, classes }) =
            (table.dataset(&columns, true)?, &columns);
        let task = classes.as_ref().map_or("values".into(), |all| format!("{} classes", all.len()));
        note!(
            "table: {} rows, {} features, and {task} in `{target}`",
            all.examples(),
            features.len()
        );
        Ok(match &self.test_data {
            Some(path) => (all, Table::read(path, self.source.decimal)?.dataset(&columns, true)?),
            None => all.hold_out(self.holdout.unwrap_or(HOLDOUT), 0)?,
        })
    }

    /// A resumed run's, with any files that have moved since.
    pub fn resumed(&self, stored: Self) -> Self {
        let source = Source {
            data: self.source.data.clone().or(stored.source.data),
            decimal: self.source.decimal.or(stored.source.decimal),
        };
        Self {
            source,
            holdout: stored.holdout,
            test_data: self.test_data.clone().or(stored.test_data),
            ..self.clone()
        }
    }

    /// For a checkpoint. A path that JSON cannot hold is left out, and must then be given again.
    pub fn to_notes(&self) -> Outcome<serde_json::Value> {
        let mut own = self.clone();
        for path in [&mut own.source.data, &mut own.test_data] {
            *path = path
                .take()
                .and_then(|path| path.canonicalize().ok())
                .filter(|path| path.to_str().is_some());
        }
        Ok(serde_json::to_value(own)?)
    }
}
