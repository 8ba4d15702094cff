//! Sparse Variational Dropout and its relatives for [candle](https://github.com/huggingface/candle),
//! as custom ops with backward passes.
//!
//! ```
//! use candle_core::{Device, ModuleT, Tensor};
//! use sparse_vd_candle::{Layer, Spec};
//!
//! let layer = Layer::new(Spec::linear(784, 10), 0, &Device::Cpu)?;
//! let y = layer.forward_t(&Tensor::randn(0f32, 1.0, (100, 784), &Device::Cpu)?, true)?;
//! let loss = (y.sqr()?.mean_all()? + (layer.kl()? / 60_000.0)?)?;
//! assert!(loss.backward()?.get(layer.parameters().theta).is_some());
//! # Ok::<(), candle_core::Error>(())
//! ```

#[cfg(feature = "cuda")]
mod cuda;
mod graph;
mod memory;
mod ops;

use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::{Device, Error, ModuleT, Result, Tensor, Var};
pub use sparse_vd::nn::{Connection, Parameters, Sampling};
pub use sparse_vd::{Draw, Estimator, Method, Spec};

pub use ops::{forward, kl};

/// A linear or convolution layer of any [`Method`], on candle's variables.
///
/// In training it draws fresh noise at each call, and otherwise gives the masked mean.
#[derive(Debug)]
pub struct Layer {
    spec: Spec,
    parameters: Parameters<Var>,
    estimator: Estimator,
    seed: u64,
    calls: AtomicU64,
}

impl Layer {
    /// The seed fixes the initial weights and the noise, so give each layer its own.
    pub fn new(spec: Spec, seed: u64, device: &Device) -> Result<Self> {
        Self::from_values(
            spec,
            Parameters::initial(&spec, seed).map_err(Error::wrap)?,
            seed,
            device,
        )
    }

    /// A layer with these values, such as those of a loaded model's [`Snapshot`](sparse_vd::nn::Snapshot).
    pub fn from_values(spec: Spec, values: Parameters, seed: u64, device: &Device) -> Result<Self> {
        values.check(&spec).map_err(Error::wrap)?;
        let parameters = values
            .zip(spec.dimensions())
            .try_map(|(values, shape)| Var::from_vec(values, shape, device))?;
        Ok(Self {
            spec,
            parameters,
            estimator: Estimator::default(),
            seed,
            calls: AtomicU64::new(0),
        })
    }

    /// The same layer under another estimator.
    pub fn with_estimator(self, estimator: Estimator) -> Self {
        Self { estimator, ..self }
    }

    /// What the layer is.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Its parameters.
    pub fn parameters(&self) -> Parameters<&Tensor> {
        self.parameters.as_ref().map(Var::as_tensor)
    }

    /// Its parameters, for an optimiser.
    pub fn vars(&self) -> Vec<Var> {
        self.parameters.clone().into_iter().collect()
    }

    /// Copies its parameters to the host.
    pub fn values(&self) -> Result<Parameters> {
        self.parameters().try_map(|tensor| tensor.flatten_all()?.to_vec1())
    }

    /// The KL divergence from the prior, summed over the layer.
    pub fn kl(&self) -> Result<Tensor> {
        kl(&self.spec, self.parameters())
    }
}

impl ModuleT for Layer {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let call = self.calls.fetch_add(train.into(), Ordering::Relaxed);
        let draw = Draw { seed: self.seed, index: call as u32, row_offset: 0 };
        let sampling =
            Sampling { estimator: self.estimator, draw, layer: (call >> 32) as usize, salt: 0 };
        forward(&self.spec, self.parameters(), x, train.then_some(sampling))
    }
}
