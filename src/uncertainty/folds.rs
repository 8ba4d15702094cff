//! Training rows that a model has not been fitted to.

use std::ops::Range;

use crate::error::require;
use crate::nn::{Likelihood, Snapshot, Unseen};
use crate::{Dataset, Device, Result, Sequential, TrainConfig, Trainer};

/// The seed of the rows' order. The rows that the commands hold out to score have seed 0.
const SEED: u64 = 1;
/// A fold is a fifth of the rows, and there are as many as give about this many rows in all.
const WANTED_ROWS: usize = 300;
const MOST_FOLDS: usize = 5;
/// From this many rows on, a twentieth is enough, and no model needs it back.
pub(crate) const MANY_ROWS: usize = 10_000;
const LARGEST_FOLD: usize = 5000;

/// The rows of a fold, and the others.
pub(crate) struct Fold {
    pub fitted: Dataset,
    pub unseen: Dataset,
}

impl Fold {
    /// The rows in each fold of a data set.
    pub(crate) fn size(examples: usize) -> usize {
        (examples / if examples >= MANY_ROWS { 20 } else { MOST_FOLDS }).min(LARGEST_FOLD)
    }

    /// The first so many rows.
    pub(crate) fn aside(data: &Dataset, rows: usize) -> Result<Self> {
        require!(rows < data.examples(), "{rows} of {} rows cannot be kept aside", data.examples());
        Self::at(data, 0..rows)
    }

    fn at(data: &Dataset, places: Range<usize>) -> Result<Self> {
        data.split(places, SEED).map(|(fitted, unseen)| Self { fitted, unseen })
    }

    /// There are none if the data has fewer than five rows.
    pub(crate) fn all(data: &Dataset) -> Result<Vec<Self>> {
        let size = Self::size(data.examples());
        let count = (WANTED_ROWS + size / 2)
            .checked_div(size)
            .map_or(0, |count| count.clamp(1, MOST_FOLDS));
        (0..count).map(|index| Self::at(data, index * size..(index + 1) * size)).collect()
    }

    /// Trains from `start` without the fold's rows.
    pub(crate) fn train(
        &self,
        device: &Device,
        start: &Snapshot,
        config: &TrainConfig,
    ) -> Result<Snapshot> {
        let mut trainer =
            Trainer::new(Sequential::from_snapshot(device, start)?, &self.fitted, config.clone())?;
        trainer.run_to_the_end()?;
        trainer.snapshot()
    }
}

impl Snapshot {
    /// Where unseen rows come from, if these are its training rows.
    pub(crate) fn unseen_rows_of(&self, data: &Dataset) -> Option<&Unseen> {
        self.provenance.as_ref().filter(|provenance| data.is_source_of(provenance))?.unseen.as_ref()
    }

    /// The same network before any training.
    pub(crate) fn untrained(&self, seed: u64) -> Result<Self> {
        let likelihood = match self.likelihood {
            Likelihood::Gaussian { learned: true, .. } => Likelihood::learned_noise(self.outputs()),
            _ => self.likelihood.clone(),
        };
        Ok(Self {
            preprocessing: self.preprocessing.clone(),
            likelihood,
            ..Self::initial(&self.specs(), seed)?
        })
    }
}
