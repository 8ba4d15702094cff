//! Sparse Variational Dropout (Molchanov, Ashukha and Vetrov, 2017) on hand-written CUDA kernels,
//! a SIMD CPU back end and a plain f64 reference.
//!
//! ```
//! use sparse_vd::{Dataset, Device, Sequential, Split, TrainConfig, Trainer};
//!
//! let device = Device::cpu()?;
//! let (train, test) = (Dataset::digits(Split::Train)?, Dataset::digits(Split::Test)?);
//! let model = Sequential::mlp(&device, &[64, 100, 10], 0)?;
//! let mut model = Trainer::new(model, &train, TrainConfig::default())?.fit()?;
//! assert!(model.evaluate(&test)?.error < 0.08);
//! assert!(model.summary()?.compression() > 10.0);
//! # Ok::<(), sparse_vd::Error>(())
//! ```
//!
//! There are three levels, each built on the next:
//! - [`Trainer`] runs a whole fit.
//! - [`Sequential`], [`Layer`], [`Tape`] and [`Optimizer`] are the parts of a loop of your own.
//! - [`ops`] holds the kernels' calls, on borrowed [`View`]s.
//!
//! [`sparse`] makes a trained model small and fast, and [`uncertainty`] predicts with any model.

pub mod bench;
pub mod conformance;
mod cpu;
mod cuda;
pub mod data;
mod devices;
mod error;
pub mod io;
mod memory;
pub mod nn;
mod noise;
pub mod ops;
pub mod optim;
#[cfg(feature = "plot")]
pub mod plot;
pub mod reference;
mod running;
pub mod sparse;
mod stopwatch;
pub mod tensor;
pub mod train;
pub mod tuning;
pub mod uncertainty;

pub use cpu::{CpuOptions, SimdLevel};
pub use cuda::{
    BorrowedStream, CudaKernels, CudaOptions, GpuPath, LiveStep, kernel_hash, kernel_ptx,
};
pub use data::{Dataset, Split};
pub use error::{Error, Result, Version};
pub use nn::{Architecture, Draw, Estimator, Layer, Likelihood, Method, Sequential, Spec, Tape};
pub use noise::{Noise, Purpose};
pub use ops::{Activation, Device, Loss, Precision, Rule, Step, Threshold};
pub use optim::{Optimizer, Rates};
pub use stopwatch::Stopwatch;
pub use tensor::{DType, Element, MAX_DIMENSION, Tensor, View, ViewMut};
pub use train::{TrainConfig, Trainer};

// Model files and the kernels' parameters are little-endian, and are written as they lie in memory.
#[cfg(target_endian = "big")]
compile_error!("sparse-vd needs a little-endian target");

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;
