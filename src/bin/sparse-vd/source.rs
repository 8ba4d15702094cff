//! Where a command's data comes from.

use std::path::{Path, PathBuf};

use clap::Args;
use serde::{Deserialize, Serialize};
use sparse_vd::data::{Examples, Format, Table};
use sparse_vd::nn::{Columns, Preprocessing, Snapshot};
use sparse_vd::uncertainty::Model;
use sparse_vd::{Dataset, Likelihood, Loss, Split};

use crate::outcome::{Outcome, misuse};
use crate::output::{STDIN, note};
use crate::values::positive;

#[derive(Clone, Debug, Default, Args, Serialize, Deserialize)]
pub struct Source {
    /// A CSV file, gzipped or not; - for standard input; or a folder of MNIST-style IDX files
    /// [default: the embedded 8x8 digits]
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    #[command(flatten)]
    #[serde(flatten)]
    pub format: Format,
    /// For a model that does not record its preprocessing: what its raw input was multiplied by
    #[arg(long, value_name = "FACTOR", value_parser = positive)]
    #[serde(skip)]
    pub input_scale: Option<f64>,
}

/// What data must fit: a model's two ends.
pub struct Ends<'a> {
    pub preprocessing: Option<&'a Preprocessing>,
    pub likelihood: &'a Likelihood,
    pub inputs: usize,
    pub outputs: usize,
}

impl Source {
    pub fn table_path(&self) -> Option<&Path> {
        self.data.as_deref().filter(|path| !path.is_dir())
    }

    pub fn open(&self, path: &Path) -> Outcome<Table> {
        Ok(if path == STDIN {
            Table::from_reader(std::io::stdin().lock(), "standard input", &self.format)?
        } else {
            Table::open(path, &self.format)?
        })
    }

    /// The preprocessing for a model, if it lacks one and the flags give it.
    pub fn preprocessing(&self, model: &Ends<'_>) -> Outcome<Option<Preprocessing>> {
        let inputs = model.inputs;
        match (model.preprocessing, self.input_scale) {
            (Some(_), Some(_)) => Err(misuse("the model records its preprocessing; leave out --input-scale").into()),
            (None, Some(scale)) => Ok(Some(Preprocessing { scale: vec![scale as f32; inputs], ..Preprocessing::identity(inputs) })),
            (None, None) if self.table_path().is_none() => Err("the model does not record how pixels become its input; save it with `input_scale`, or give --input-scale: 0.00392157 if it was trained on pixels / 255, or 1 for raw pixels".into()),
            (None, None) => {
                note!("note: the model records no preprocessing, so it gets the numbers as they are");
                Ok(None)
            }
            (Some(_), None) => Ok(None),
        }
    }

    /// The model with that preprocessing.
    pub fn model(&self, mut model: Snapshot) -> Outcome<Snapshot> {
        let given = self.preprocessing(&Ends::from(&model))?;
        // A trainer would otherwise standardise the input of a model that expects it as it is.
        let inputs = model.widths()[0];
        model
            .preprocessing
            .get_or_insert_with(|| given.unwrap_or_else(|| Preprocessing::identity(inputs)));
        Ok(model)
    }

    pub fn images(&self, split: Split, model: Option<&Ends<'_>>) -> Outcome<Dataset> {
        if model.is_some_and(|model| model.columns().is_some()) {
            return Err("the model was trained on a table, so give a CSV file with --data".into());
        }
        Ok(match &self.data {
            Some(folder) => Dataset::from_idx_folder(folder, split)?,
            None => Dataset::digits(split)?,
        })
    }

    /// The test images, or all rows of a table, for a model.
    pub fn read(&self, model: &Ends<'_>, with_targets: bool) -> Outcome<Examples> {
        let Some(path) = self.table_path() else {
            let data = self.images(Split::Test, Some(model))?;
            return Ok(Examples { data, notes: Vec::new(), blank_records: Vec::new() });
        };
        let table = self.open(path)?;
        examples(&table, &model.columns_in(&table, with_targets)?, with_targets)
    }
}

/// Reads a table's rows, and says what that took.
pub fn examples(table: &Table, columns: &Columns, with_targets: bool) -> Outcome<Examples> {
    let examples = table.examples(columns, with_targets)?;
    examples.notes.iter().for_each(|remark| note!("note: {remark}"));
    Ok(examples)
}

impl<'a> From<&'a Snapshot> for Ends<'a> {
    fn from(model: &'a Snapshot) -> Self {
        Self {
            preprocessing: model.preprocessing.as_ref(),
            likelihood: &model.likelihood,
            inputs: model.inputs(),
            outputs: model.outputs(),
        }
    }
}

impl<'a> From<&'a Model> for Ends<'a> {
    fn from(model: &'a Model) -> Self {
        Self {
            preprocessing: model.preprocessing(),
            likelihood: model.likelihood(),
            inputs: model.inputs(),
            outputs: model.outputs(),
        }
    }
}

impl Ends<'_> {
    pub fn columns(&self) -> Option<&Columns> {
        self.preprocessing?.columns.as_ref()
    }

    /// A model that names no columns takes the table's in their order, with the target last.
    pub fn columns_in(&self, table: &Table, with_targets: bool) -> Outcome<Columns> {
        let Self { inputs, outputs, .. } = *self;
        let loss = self.likelihood.loss();
        if loss == Loss::CrossEntropy && outputs == 1 {
            return Err("the model has one output, but was saved as a classifier of many; save it with `likelihood`: a GaussianLikelihood, or \"bernoulli\"".into());
        }
        if let Some(columns) = self.columns() {
            return Ok(columns.clone());
        }
        let mut features = Vec::from_iter(table.value_columns().map(String::from));
        let has_target = with_targets || features.len() == inputs + 1;
        if features.len() != inputs + usize::from(has_target) {
            let found = features.len();
            let target = if with_targets { " and then the target" } else { "" };
            return Err(format!("the model names no columns, so the table needs just its {inputs} features{target}, but it has {found} columns").into());
        }
        let target = features.pop_if(|_| has_target).unwrap_or_default();
        note!(
            "note: the model names no columns, so its features are the table's first {inputs}, in their order"
        );
        let classes = (0..outputs.max(2)).map(|class| class.to_string());
        let classes = (loss != Loss::SquaredError).then(|| classes.collect());
        Ok(Columns { features, target, classes, ..Columns::default() })
    }
}
