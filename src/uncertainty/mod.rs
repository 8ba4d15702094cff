//! Predictions with uncertainty, from any kind of model.
//!
//! ```
//! use sparse_vd::uncertainty::{Model, PredictOptions};
//! use sparse_vd::{Dataset, Device, Sequential, Split, TrainConfig, Trainer};
//!
//! let (device, train, test) = (Device::cpu()?, Dataset::digits(Split::Train)?, Dataset::digits(Split::Test)?);
//! let trained = Trainer::new(Sequential::mlp(&device, &[64, 40, 10], 0)?, &train, TrainConfig::default())?.fit()?;
//! let prediction = Model::Network(trained.snapshot()?).predict(&device, &test, PredictOptions::default())?;
//! assert!(prediction.mutual_information[0] <= prediction.entropy[0]);
//! assert!(prediction.metrics(0.95)?.error < Some(0.1));
//! # Ok::<(), sparse_vd::Error>(())
//! ```

mod calibration;
#[cfg(feature = "laplace")]
mod curvature;
#[cfg(feature = "laplace")]
mod factored;
mod flat;
mod folds;
mod hmc;
#[cfg(feature = "laplace")]
mod jacobian;
#[cfg(feature = "laplace")]
mod laplace;
#[cfg(feature = "laplace")]
pub mod linearised;
mod metrics;
mod mixture;
mod model;
mod monte_carlo;
#[cfg(feature = "laplace")]
mod precision;
mod prediction;
#[cfg(feature = "laplace")]
mod subnetwork;

pub use calibration::Calibration;
pub(crate) use calibration::{Trials, mean};
pub(crate) use folds::{Fold, MANY_ROWS};
pub use hmc::{Draws, HmcConfig, HmcReport};
#[cfg(feature = "laplace")]
pub use laplace::{Laplace, LaplaceConfig};
pub use metrics::{Bin, Metrics};
pub use mixture::Mixture;
pub use model::{Link, MAX_SAMPLES, Model, PredictOptions};
#[cfg(feature = "laplace")]
pub use precision::PriorPrecision;
pub use prediction::Prediction;
#[cfg(feature = "laplace")]
pub use subnetwork::Selection;

/// Where a rising function crosses zero, or the nearer end of the range.
fn bisect([mut low, mut high]: [f64; 2], rising: impl Fn(f64) -> f64) -> f64 {
    for _ in 0..64 {
        let middle = 0.5 * (low + high);
        *if rising(middle) < 0.0 { &mut low } else { &mut high } = middle;
    }
    0.5 * (low + high)
}
