//! Data sets in host memory, and the files that they come from.

mod idx;
mod layout;
mod numbers;
mod table;

use std::borrow::Cow;

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;

pub use idx::{MAX_IDX_BYTES, Split};
pub use numbers::Decimal;
pub use table::{MAX_CLASSES, MAX_TABLE_BYTES, Table, TableOptions, Task};

use crate::error::require;
use crate::nn::{Columns, Likelihood, Preprocessing, TargetScaling};
use crate::tensor::check_length;
use crate::{Element, MAX_DIMENSION, Purpose, Result};

/// The examples' raw values, row by row.
#[derive(Clone, Debug, PartialEq)]
pub enum Features {
    /// Pixels, which stay bytes until a batch is built.
    U8(Vec<u8>),
    /// Finite numbers.
    F32(Vec<f32>),
}

/// What a model should predict.
#[derive(Clone, Debug, PartialEq)]
pub enum Targets {
    /// A class for each example, counted from 0.
    Labels(Vec<u32>),
    /// The same number of finite values for each example, row by row.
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
        let ([examples, width], finite) =
            (shape, |values: &[f32]| values.iter().all(|v| v.is_finite()));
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

    /// Centres target values, and gives them a mean variance of 1.
    pub fn target_scaling(&self) -> Option<TargetScaling> {
        let Targets::Values(values) = &self.targets else { return None };
        let mean = self.column_means(values, |_, value| value);
        let variances = self.column_means(values, |j, value| (value - mean[j]).powi(2));
        let deviation = (variances.iter().sum::<f64>() / mean.len() as f64).sqrt();
        Some(TargetScaling { mean, deviation: if deviation > 0.0 { deviation } else { 1.0 } })
    }

    /// Centres each feature. Pixels share one scale, which makes the brightest 1; other features
    /// each get unit variance. A constant one gets a scale of 0, as nothing can be learned about it.
    pub fn preprocessing(&self) -> Preprocessing {
        let (means, spreads) = match &self.features {
            Features::U8(pixels) => {
                let brightest = pixels.iter().copied().max().unwrap_or(0);
                (self.column_means(pixels, |_, value| value), vec![brightest.into(); self.inputs()])
            }
            Features::F32(values) => {
                let means = self.column_means(values, |_, value| value);
                let variances = self.column_means(values, |j, value| (value - means[j]).powi(2));
                (means, variances.into_iter().map(f64::sqrt).collect())
            }
        };
        let scale = |spread: f64| Some(spread.recip() as f32).filter(|scale| scale.is_finite());
        Preprocessing {
            offset: means.into_iter().map(|mean| mean as f32).collect(),
            scale: spreads.into_iter().map(|spread| scale(spread).unwrap_or(0.0)).collect(),
            targets: None,
            columns: self.columns.clone(),
        }
    }

    fn column_means<T: Element>(&self, values: &[T], term: impl Fn(usize, f64) -> f64) -> Vec<f64> {
        let mut sums = vec![0.0; values.len() / self.examples()];
        for row in values.chunks(sums.len()) {
            for (j, (sum, value)) in sums.iter_mut().zip(row).enumerate() {
                *sum += term(j, value.to_f64());
            }
        }
        sums.into_iter().map(|sum| sum / self.examples() as f64).collect()
    }

    /// Splits off a seeded random `fraction` of the examples: returns the rest, then those.
    pub fn hold_out(&self, fraction: f64, seed: u64) -> Result<(Self, Self)> {
        let count = (fraction * self.examples() as f64).round() as usize;
        require!(
            (1..self.examples()).contains(&count),
            "holding out {fraction} of {} examples leaves one part empty",
            self.examples()
        );
        let mut order = vec![0; self.examples()];
        shuffle(&mut order, Purpose::Holdout.key(seed, 0));
        let (held, rest) = order.split_at(count);
        Ok((self.select(rest)?, self.select(held)?))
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
