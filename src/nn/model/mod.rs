//! Layers and models that own their tensors.

mod architecture;
mod chain;
mod layer;
mod likelihood;
mod moments;
mod optimizer_state;
mod preprocessing;
mod provenance;
mod sampler;
pub(crate) mod selection;
mod sequential;
mod snapshot;
mod tape;

pub use architecture::Architecture;
pub(crate) use chain::{check_chain, rows_at_once};
pub use layer::{Layer, LayerSummary, Trace};
pub use likelihood::Likelihood;
pub(crate) use optimizer_state::{Moment, OptimizerState, Stepping};
pub use preprocessing::{Columns, Kind, Number, Preprocessing, TargetScaling};
pub use provenance::{Provenance, Unseen};
pub(crate) use sampler::Sampler;
pub use sequential::{Sequential, Summary};
pub use snapshot::Snapshot;
pub use tape::Tape;
