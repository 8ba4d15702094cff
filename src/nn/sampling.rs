//! How a pass draws its noise.

use serde::{Deserialize, Serialize};

use crate::{Noise, Purpose};

/// How a layer's noise is sampled. All give each example of a linear layer the same distribution of
/// outputs, and so the same expected gradient. They differ in its variance, and in cost. In a
/// convolution, LRT leaves out the correlation between positions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Estimator {
    /// The local reparameterisation trick: sample the outputs, not the weights
    #[default]
    Lrt,
    /// One sample of the weights for the whole batch
    Shared,
    /// One sample of the weights for each example
    PerExample,
    /// One sample for the batch, with random signs for each example
    Flipout,
}

impl Estimator {
    /// Every estimator.
    pub const ALL: [Self; 4] = [Self::Lrt, Self::Shared, Self::PerExample, Self::Flipout];
}

impl std::fmt::Display for Estimator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// Names the noise of one pass through a model. Each layer derives its own keys from the seed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Draw {
    /// The run's seed.
    pub seed: u64,
    /// The training step, or the number of the sample. Use a new one for each pass.
    pub index: u32,
    /// Where the batch's first row lies in a larger batch that was split.
    pub row_offset: u32,
}

impl Draw {
    /// The noise that a layer, counted from 0, uses for a purpose.
    pub fn noise(self, purpose: Purpose, layer: usize) -> Noise {
        Noise {
            key: purpose.key(self.seed, layer as u64),
            draw: self.index,
            row_offset: self.row_offset,
        }
    }
}

/// The noise of one layer in one pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sampling {
    /// How the weights' noise is sampled. Dropout on units needs none.
    pub estimator: Estimator,
    /// Names the noise.
    pub draw: Draw,
    /// The layer's place in its model, which sets its noise apart from the others'.
    pub layer: usize,
    /// XORed into every key, as a GPU does with [its own](crate::BorrowedStream::salt).
    pub salt: u64,
}

impl Sampling {
    /// The noise for a purpose. What all rows share does not depend on the row offset.
    pub fn noise(self, purpose: Purpose) -> Noise {
        let noise = self.draw.noise(purpose, self.layer);
        let shared = purpose == Purpose::Bias
            || purpose == Purpose::Weight && self.estimator != Estimator::PerExample;
        Noise {
            key: noise.key ^ self.salt,
            row_offset: if shared { 0 } else { noise.row_offset },
            ..noise
        }
    }
}
