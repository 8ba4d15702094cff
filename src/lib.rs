//! Sparse Variational Dropout (Molchanov, Ashukha and Vetrov, 2017) on hand-written CUDA kernels,
//! a SIMD CPU back end and a plain f64 reference.
//!
//! # To train a model
//!
//! ```
//! # #[cfg(feature = "models")] {
//! use sparse_vd::{Dataset, Device, Sequential, Split, TrainConfig, Trainer};
//!
//! let train = Dataset::digits(Split::Train)?;
//! let model = Sequential::mlp(&Device::cpu()?, &[64, 100, 10], 0)?;
//! let mut model = Trainer::new(model, &train, TrainConfig::default())?.fit()?;
//! assert!(model.evaluate(&Dataset::digits(Split::Test)?)?.error < 0.08);
//! assert!(model.summary()?.compression() > 10.0);
//! # }
//! # Ok::<(), sparse_vd::Error>(())
//! ```
//!
//! `Trainer` runs a whole fit. `Sequential`, `Layer`, `Tape` and `Optimizer` are the parts of a loop
//! of your own. `sparse` makes a trained model small and fast, and `uncertainty` predicts with any
//! model. All of these need the feature `models`, which is on by default.
//!
//! # To build a framework
//!
//! With `default-features = false` the crate holds only tensors, ops, back ends and [`nn::Pass`].
//!
//! 1. Open a [`Device`]. On a GPU, [`Device::on_stream`] runs on a stream of yours.
//! 2. Lend it your memory as a [`View`] or a [`ViewMut`]; [`View::from_layout`] takes any address.
//! 3. Describe a layer with a [`Spec`], and run it forward and backward with an [`nn::Pass`], whose
//!    page has a whole example. [`Spec::kl_backward`] and [`Spec::step`] do the rest of a step.
//!
//! [`ops`] has the single kernels beneath that, and [`reference`](mod@reference) their formulas.

#[cfg(feature = "bench")]
pub mod bench;
#[cfg(feature = "conformance")]
pub mod conformance;
mod cpu;
mod cuda;
#[cfg(feature = "models")]
pub mod data;
mod devices;
mod error;
#[cfg(feature = "models")]
pub mod io;
mod memory;
pub mod nn;
mod noise;
pub mod ops;
#[cfg(feature = "models")]
pub mod optim;
#[cfg(feature = "plot")]
pub mod plot;
pub mod reference;
#[cfg(feature = "models")]
mod running;
#[cfg(feature = "models")]
pub mod sparse;
mod stopwatch;
pub mod tensor;
#[cfg(feature = "models")]
pub mod train;
#[cfg(feature = "models")]
pub mod tuning;
#[cfg(feature = "models")]
pub mod uncertainty;

pub use cpu::{CpuOptions, SimdLevel};
pub use cuda::{
    BorrowedStream, CudaKernels, CudaOptions, GpuPath, LiveStep, kernel_hash, kernel_ptx,
};
#[cfg(feature = "models")]
pub use data::{Dataset, Split};
pub use error::{Error, Result, Version};
#[cfg(feature = "models")]
pub use nn::{Architecture, Layer, Likelihood, Sequential, Tape};
pub use nn::{Draw, Estimator, Method, Spec};
pub use noise::{Noise, Purpose};
pub use ops::{Activation, Device, Loss, Precision, Rule, Step, Threshold};
#[cfg(feature = "models")]
pub use optim::{Optimizer, Rates};
pub use stopwatch::Stopwatch;
pub use tensor::{DType, Element, MAX_DIMENSION, Tensor, View, ViewMut};
#[cfg(feature = "models")]
pub use train::{TrainConfig, Trainer};

// Model files and the kernels' parameters are little-endian, and are written as they lie in memory.
#[cfg(target_endian = "big")]
compile_error!("sparse-vd needs a little-endian target");

#[cfg(all(doctest, feature = "models"))]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(all(doctest, feature = "models"))]
#[doc = include_str!("../docs/library.md")]
struct Manual;
