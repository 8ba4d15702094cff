//! What `bench` has measured, as its JSON file has it.

use serde::Serialize;
use sparse_vd::bench::{Race, StepCost};
use sparse_vd::{Precision, TrainConfig};

use super::standings::{Goal, Standing};

/// The step costs of one network and batch.
#[derive(Serialize)]
pub(super) struct Shape {
    pub width: u32,
    pub batch_size: u32,
    pub costs: Vec<StepCost>,
}

#[derive(Serialize)]
pub(super) struct Results {
    pub device: String,
    pub description: String,
    pub precision: Precision,
    pub steps: Vec<Shape>,
    pub widths: Vec<usize>,
    pub config: TrainConfig,
    /// The first seed's.
    #[serde(flatten)]
    pub race: Race,
    /// One for each seed.
    pub goals: Vec<Goal>,
    pub standings: Vec<Standing>,
}
