//! The algebra of subnetwork Laplace, for a network that someone else runs.
//!
//! [`Laplace`](super::Laplace) uses it on this crate's own chains. A framework that can take
//! gradients of its outputs does the same for any model:
//!
//! 1. Rank the weights by a [`merit`], and keep the [`merit::best`].
//! 2. Pull each batch's [`hessian_roots`] back to those weights, and add them to a [`Curvature`].
//! 3. Choose the prior with a [`Sweep`] over [`Linearised`] batches.
//! 4. Factor the result as a [`Gaussian`], and predict with it.

mod curvature;
mod gaussian;
pub mod merit;
mod roots;
mod sweep;

pub use curvature::Curvature;
pub(super) use curvature::check_memory;
pub use gaussian::Gaussian;
pub(super) use gaussian::Predictor;
pub(super) use roots::axes;
pub use roots::hessian_roots;
pub use sweep::{Spectrum, Sweep};

use faer::Mat;

use crate::error::require;
use crate::{Error, Result};

/// A network's outputs on a batch, and their derivatives by a subnetwork's weights.
#[derive(Clone, Debug)]
pub struct Linearised {
    pub(super) outputs: Vec<f32>,
    /// The Jacobian, transposed: a column for each output of each example in turn.
    pub(super) gradients: Mat<f64>,
}

impl Linearised {
    /// `outputs` has a row for each example. `gradients` has a row of `size` for each of its values.
    pub fn new(outputs: &[f32], gradients: &[f32], size: usize) -> Result<Self> {
        let gradients = as_columns(gradients, size)?;
        require!(gradients.ncols() == outputs.len(), "each output needs a gradient");
        Ok(Self { outputs: outputs.into(), gradients })
    }

    fn check(&self, size: usize, width: usize) -> Result<()> {
        require!(
            self.gradients.nrows() == size && width > 0 && self.outputs.len().is_multiple_of(width),
            "the batch needs {width} outputs an example, with gradients by {size} weights"
        );
        Ok(())
    }
}

fn as_columns(rows: &[f32], size: usize) -> Result<Mat<f64>> {
    require!(size > 0 && rows.len().is_multiple_of(size), "each gradient needs {size} values");
    Ok(Mat::from_fn(size, rows.len() / size, |weight, row| rows[row * size + weight].into()))
}

fn failed(error: impl std::fmt::Debug) -> Error {
    Error::Invalid(format!(
        "the posterior's precision cannot be factored ({error:?}); raise the prior precision"
    ))
}
