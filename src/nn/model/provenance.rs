//! What a model was trained on.

use serde::{Deserialize, Serialize};

/// The rows that a model was trained on, and how to get predictions for rows that it has not seen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    /// The number of training rows, with any that were kept aside.
    pub examples: usize,
    /// Their CRC-32.
    pub checksum: u32,
    /// Absent unless the model was [calibrated](crate::tuning).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unseen: Option<Unseen>,
}

/// Where training rows come from that a model was not fitted to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unseen {
    /// This many rows were kept aside, the first in the order of
    /// [`Dataset::hold_out`](crate::Dataset::hold_out) under seed 1.
    Aside(usize),
    /// It was fitted to all rows, and its like can be fitted to fewer.
    Refit {
        /// The run's [`TrainConfig`](crate::TrainConfig).
        config: serde_json::Value,
        /// What the logits were then divided by.
        temperature: f64,
    },
}
