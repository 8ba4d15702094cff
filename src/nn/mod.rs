//! Layers and models, written once over [`Device`](crate::Device).
//!
//! A [`Spec`] says what a layer is, and its [`Method`]'s [`Meaning`] where its noise lies. A
//! [`Pass`] runs it on borrowed memory, as a framework does. With the feature `models`, `Layer` and
//! `Sequential` own their tensors, and a `Tape` takes a batch through a whole model and back.
//!
//! # Words
//!
//! | Word | Means |
//! |---|---|
//! | `theta` | The weights, or their means |
//! | spread | The learned parameter that sets the size of the noise, such as `log_sigma2` |
//! | operands | The weights as the kernels multiply them: the pruned means `w`, and the variances `s` |
//! | estimator | How a pass samples the weights' noise; see [`Estimator`] |
//! | draw | Names the noise of one pass, which is therefore made again and need not be stored |
//! | stage | One step of a layer: its mask, product, activation or pool |
//!
//! # Where to read
//!
//! `stages/mod.rs` lists the stages. `pass.rs` runs them forward and `backward.rs` in reverse, and
//! `model/tape.rs` does so layer after layer. `prior.rs` has the KL divergence, whose gradient joins
//! the others only in the optimiser's `step.rs`.

mod backward;
mod meaning;
mod method;
#[cfg(feature = "models")]
mod model;
mod parameters;
mod pass;
mod prior;
mod sampling;
mod spec;
mod stages;
mod step;

pub use backward::Backward;
pub use meaning::{Meaning, NoiseSource, Regulariser, Spread};
pub use method::{Approximation, Correlation, Method, Sharing};
#[cfg(feature = "models")]
pub use model::*;
pub use parameters::{MAX_WEIGHTS, Parameters, SPREAD_LIMIT};
pub use pass::Pass;
pub use sampling::{Draw, Estimator, Sampling};
pub use spec::{Connection, PoolKind, Pruning, Spec};
#[cfg(feature = "models")]
pub(crate) use stages::tail::{Tail, TailBuffers};
pub use step::LayerStep;
