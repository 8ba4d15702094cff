//! Noise coordinates: every random value is a pure function of a key, a draw, a row and a column.
//!
//! The generator is Philox4x32-10. One call yields four words, and each word a Box-Muller pair
//! from two 16-bit uniforms. The eight values land where one tensor-core thread holds its outputs:
//! columns `32a + 8w + 2b + {0, 1}` come from word `w` of the call with counter
//! `(4a + b, row_offset + row, 0, draw)`. A sample of the weights for example `e` has counter
//! `(4a + b, row, row_offset + e, draw)`.
//!
//! A binary mask uses the same words as uniforms: the high half for an even column, else the low.
//!
//! Signs take one bit each: column `128a + 32w + i` is -1 if bit `i` of word `w` is set, in the
//! call with counter `(a, row_offset + row, 0, draw)`.

pub(crate) const PHILOX_MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
pub(crate) const PHILOX_KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];
pub(crate) const PHILOX_ROUNDS: usize = 10;

/// What random values are used for. Each purpose has its own stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// The noise that the local reparameterisation trick adds to a layer's outputs.
    Activation = 0,
    /// A layer's initial weights.
    Initialisation = 1,
    /// The order of the examples in an epoch.
    Shuffle = 2,
    /// The choice of held-out examples.
    Holdout = 3,
    /// The noise in a sample of a layer's weights.
    Weight = 4,
    /// Flipout's signs on a layer's inputs.
    InputSigns = 5,
    /// Flipout's signs on a layer's outputs.
    OutputSigns = 6,
    /// Dropout's factors on a layer's inputs.
    Mask = 7,
    /// The noise in a sample of a layer's bias.
    Bias = 8,
    /// The samples of a prediction, or of a posterior.
    Prediction = 9,
}

impl Purpose {
    /// The key of this purpose's stream for one seed and one layer (or epoch).
    pub fn key(self, seed: u64, index: u64) -> u64 {
        [seed, index, self as u64].into_iter().fold(0, |state, word| split_mix(state ^ word))
    }
}

fn split_mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// Names one matrix of random values, the same on every back end up to rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Noise {
    /// The Philox key, usually from [`Purpose::key`].
    pub key: u64,
    /// The training step or Monte Carlo sample.
    pub draw: u32,
    /// Where this call's first row lies in the whole batch, so that shards draw what it would.
    pub row_offset: u32,
}

impl Noise {
    /// The key as Philox takes it: low word first.
    pub(crate) fn key_words(self) -> [u32; 2] {
        [self.key as u32, (self.key >> 32) as u32]
    }
}
