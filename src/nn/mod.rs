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
//! | mask | Dropout's factors on a layer's inputs; or, as a [`Threshold`](crate::Threshold), what zeroes pruned weights |
//! | `g`, `dx` | The loss's gradient at an output, and at an input |
//! | `r` | The derivative of a sample by its variance |
//!
//! # Where to read
//!
//! `stages/mod.rs` lists the stages. `pass.rs` runs them forward and `backward.rs` in reverse, and
//! `model/tape.rs` does so layer after layer.
//!
//! A backward pass leaves the KL divergence out. Its gradient joins in the optimiser's step, by one
//! of three routes:
//!
//! | Layer | Route |
//! |---|---|
//! | Linear, of Sparse VD, in `backward_and_step` | `Layer::backward_update`: one op makes the weights' gradients, adds the KL's and steps |
//! | Any other of Sparse VD | `step.rs`: one op adds the KL's gradient to the stored ones and steps |
//! | Any other method | `step.rs`: `prior.rs` adds it, and then each tensor takes its step |

mod backward;
mod meaning;
mod method;
#[cfg(feature = "models")]
mod model;
mod moments;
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
pub use moments::{Moments, ProductMoments};
pub use parameters::{MAX_WEIGHTS, Parameters, SPREAD_LIMIT};
pub use pass::Pass;
pub use prior::Centres;
pub use sampling::{Draw, Estimator, Sampling};
pub use spec::{Connection, PoolKind, Pruning, Spec};
pub use stages::Target;
#[cfg(feature = "models")]
pub(crate) use stages::tail::{Tail, TailBuffers};
pub use step::LayerStep;
