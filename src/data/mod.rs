//! Data sets in host memory, and the files that they come from.

mod cells;
mod examples;
mod idx;
mod layout;
mod numbers;
mod standardise;
mod survey;
mod table;
mod tally;
mod text;

use std::borrow::Cow;
use std::ops::Range;

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;

pub use examples::Examples;
pub use idx::{MAX_IDX_BYTES, Split};
pub use numbers::Decimal;
pub use survey::{Survey, TableOptions, Task};
pub use table::{Format, Table};
pub use tally::MAX_CLASSES;
pub use text::MAX_TABLE_BYTES;

use crate::error::require;
use crate::nn::{Columns, Likelihood, Provenance};
use crate::tensor::check_length;
use crate::{MAX_DIMENSION, Purpose, Result};

/// The examples' raw values, row by row.
#[derive(Clone, Debug, PartialEq)]
pub enum Features {
    /// Pixels, which stay bytes until a batch is built.
    U8(Vec<u8>),
    /// Finite numbers. A table's are NaN where they are missing, and count from their column's
    /// [origin](crate::nn::Number::origin).
    F32(Vec<f32>),
}

/// What a model should predict.
#[derive(Clone, Debug, PartialEq)]
pub enum Targets {
    /// A class for each example, counted from 0.
    Labels(Vec<u32>),
    /// The same number of finite values for each example, row by row. A table's count from their
    /// origin.
    Values(Vec<f32>),
    /// The examples are only to be predicted.
    Unknown,
}

/// Examples and their targets.
#[derive(Clone, Debug, PartialEq)]
pub struct Dataset {
    features: Features,
    targets: Targets,
    shape: [usize; 2],
    image: [usize; 3],
    columns: Option<Columns>,
}

impl Dataset {
    /// Checks that the features are a matrix of `shape`, with targets for each row.
    pub fn new(features: Features, shape: [usize; 2], targets: Targets) -> Result<Self> {
        let [examples, width] = shape;
        let finite = |values: &[f32]| values.iter().all(|v| v.is_finite());
        require!(
            examples > 0 && width > 0,
            "a data set needs at least one example and one feature"
        );
        match &features {
            Features::U8(values) => check_length("features", values.len(), shape)?,
            Features::F32(values) => {
                check_length("features", values.len(), shape)?;
                require!(finite(values), "a feature is not finite");
            }
        }
        match &targets {
            Targets::Labels(labels) => {
                require!(
                    labels.len() == examples,
                    "{examples} examples have {} labels",
                    labels.len()
                );
                require!(
                    labels.iter().all(|&label| (label as usize) < MAX_DIMENSION),
                    "a label is past {MAX_DIMENSION}"
                );
            }
            Targets::Values(values) => {
                check_length(
                    "targets",
                    values.len(),
                    [examples, (values.len() / examples).max(1)],
                )?;
                require!(finite(values), "a target is not finite");
            }
            Targets::Unknown => {}
        }
        Ok(Self { features, targets, shape, image: [width, 1, 1], columns: None })
    }

    /// For checking and encoding targets whose examples a framework holds.
    pub(crate) fn of_targets(examples: usize, targets: Targets) -> Result<Self> {
        Self::new(Features::U8(vec![0; examples]), [examples, 1], targets)
    }

    /// Says that each example is an image of these channels, height and width.
    pub fn with_image(self, image: [usize; 3]) -> Result<Self> {
        let values = image.iter().try_fold(1, |product: usize, &side| product.checked_mul(side));
        require!(
            values == Some(self.inputs()),
            "{} features do not make an image of {image:?}",
            self.inputs()
        );
        Ok(Self { image, ..self })
    }

    /// An example's channels, height and width. Other data has a channel for each feature.
    pub fn image(&self) -> [usize; 3] {
        self.image
    }

    /// The number of examples.
    pub fn examples(&self) -> usize {
        self.shape[0]
    }

    /// The number of features in an example.
    pub fn inputs(&self) -> usize {
        self.shape[1]
    }

    /// The outputs that a model needs: the classes, or the values per example.
    pub fn outputs(&self) -> usize {
        if let Some(Columns { classes: Some(classes), .. }) = &self.columns {
            return classes.len();
        }
        match &self.targets {
            Targets::Unknown => 0,
            Targets::Labels(labels) => labels.iter().max().map_or(0, |&label| label as usize + 1),
            Targets::Values(values) => values.len() / self.examples(),
        }
    }

    /// The names, if it comes from a [`Table`].
    pub fn columns(&self) -> Option<&Columns> {
        self.columns.as_ref()
    }

    /// The raw features.
    pub fn features(&self) -> &Features {
        &self.features
    }

    /// The targets.
    pub fn targets(&self) -> &Targets {
        &self.targets
    }

    /// The likelihood that suits the targets: categorical, or Gaussian with learned noise.
    pub fn likelihood(&self) -> Likelihood {
        match self.targets {
            Targets::Labels(_) | Targets::Unknown => Likelihood::Categorical,
            Targets::Values(_) => Likelihood::learned_noise(self.outputs()),
        }
    }

    /// Splits off a seeded random `fraction` of the examples: returns the rest, then those.
    pub fn hold_out(&self, fraction: f64, seed: u64) -> Result<(Self, Self)> {
        let count = (fraction * self.examples() as f64).round() as usize;
        require!(
            (1..self.examples()).contains(&count),
            "holding out {fraction} of {} examples leaves one part empty",
            self.examples()
        );
        self.split(0..count, seed)
    }

    /// Shuffles the examples by the seed, and returns the rest, then those at these places.
    pub(crate) fn split(&self, places: Range<usize>, seed: u64) -> Result<(Self, Self)> {
        let mut order = vec![0; self.examples()];
        shuffle(&mut order, Purpose::Holdout.key(seed, 0));
        let held = Vec::from_iter(order.drain(places));
        Ok((self.select(&order)?, self.select(&held)?))
    }

    /// What a model records of it.
    pub fn provenance(&self) -> Provenance {
        Provenance { examples: self.examples(), checksum: self.checksum(), unseen: None }
    }

    /// Whether these are the model's training rows.
    pub fn is_source_of(&self, model: &Provenance) -> bool {
        self.examples() == model.examples && self.checksum() == model.checksum
    }

    /// Whether they are, or include those as the rest of a [`hold_out`](Self::hold_out) with seed 0.
    pub fn includes_source_of(&self, model: &Provenance) -> bool {
        match self.examples().checked_sub(model.examples) {
            None => false,
            Some(0) => self.is_source_of(model),
            Some(held) => self.split(0..held, 0).is_ok_and(|(rest, _)| rest.is_source_of(model)),
        }
    }

    /// These examples, counted from 0, in this order.
    pub fn select(&self, rows: &[u32]) -> Result<Self> {
        require!(
            rows.iter().max().is_some_and(|&last| (last as usize) < self.examples()),
            "a selection needs rows below {}",
            self.examples()
        );
        let features = match &self.features {
            Features::U8(values) => Features::U8(self.rows_of(values, rows)),
            Features::F32(values) => Features::F32(self.rows_of(values, rows)),
        };
        let targets = match &self.targets {
            Targets::Labels(labels) => Targets::Labels(self.rows_of(labels, rows)),
            Targets::Values(values) => Targets::Values(self.rows_of(values, rows)),
            Targets::Unknown => Targets::Unknown,
        };
        Ok(Self {
            features,
            targets,
            shape: [rows.len(), self.inputs()],
            image: self.image,
            columns: self.columns.clone(),
        })
    }

    /// The chosen examples' parts of the features or the targets.
    pub(crate) fn rows_of<T: Copy>(&self, values: &[T], rows: &[u32]) -> Vec<T> {
        let width = values.len() / self.examples();
        let mut chosen = Vec::with_capacity(rows.len() * width);
        rows.iter().for_each(|&row| chosen.extend(&values[row as usize * width..][..width]));
        chosen
    }

    /// The chosen features of every example, or else all.
    pub(crate) fn columns_of<'a, T: Copy>(
        &self,
        values: &'a [T],
        columns: Option<&[usize]>,
    ) -> Cow<'a, [T]> {
        let Some(columns) = columns else { return values.into() };
        let mut chosen = Vec::with_capacity(self.examples() * columns.len());
        values
            .chunks(self.inputs())
            .for_each(|row| chosen.extend(columns.iter().map(|&column| row[column])));
        chosen.into()
    }

    /// A checksum, by which a checkpoint knows its data set.
    pub(crate) fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(match &self.features {
            Features::U8(values) => values,
            Features::F32(values) => bytemuck::cast_slice(values),
        });
        hasher.update(match &self.targets {
            Targets::Labels(labels) => bytemuck::cast_slice(labels),
            Targets::Values(values) => bytemuck::cast_slice(values),
            Targets::Unknown => &[],
        });
        hasher.finalize()
    }
}

/// Fills `order` with the permutation that the key names.
pub(crate) fn shuffle(order: &mut [u32], key: u64) {
    order.iter_mut().zip(0..).for_each(|(slot, row)| *slot = row);
    order.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(key));
}
