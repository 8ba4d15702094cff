//! Layers and models, written once over [`Device`](crate::Device).
//!
//! One layer serves every [`Method`]. A [`Spec`] says what it is, and a [`Pass`] runs it on borrowed
//! memory, as a framework does. [`Layer`] and [`Sequential`] own their tensors.

mod architecture;
mod backward;
mod layer;
mod likelihood;
mod method;
mod moments;
mod parameters;
mod pass;
mod preprocessing;
mod prior;
mod provenance;
mod sampling;
pub(crate) mod selection;
mod sequential;
mod snapshot;
mod spec;
mod tape;
mod workspace;

pub use architecture::Architecture;
pub use backward::Backward;
pub use layer::{Layer, LayerSummary, Trace};
pub use likelihood::Likelihood;
pub use method::{Approximation, Correlation, Method, Sharing};
pub(crate) use moments::{Moments, Stepping};
pub use parameters::{MAX_WEIGHTS, Parameters, SPREAD_LIMIT};
pub use pass::Pass;
pub use preprocessing::{Columns, Kind, Number, Preprocessing, TargetScaling};
pub use prior::LayerStep;
pub use provenance::{Provenance, Unseen};
pub use sampling::{Draw, Estimator, Sampling};
pub use sequential::{Sequential, Summary};
pub use snapshot::Snapshot;
pub(crate) use snapshot::check_chain;
pub(crate) use spec::rows_at_once;
pub use spec::{Connection, Pruning, Spec};
pub(crate) use tape::Arrived;
pub use tape::Tape;
