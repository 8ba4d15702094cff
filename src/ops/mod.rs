//! The low-level API: ops on borrowed views and caller-owned outputs.
//!
//! Each op is a method of [`Device`] that takes one struct of operands. The device checks their
//! shapes, types and location, and hands them to its [`Backend`]. On a GPU an op only queues work.
//!
//! ```
//! use sparse_vd::ops::Forward;
//! use sparse_vd::{Activation, Device, View, ViewMut};
//!
//! let mut y = [0.0f32];
//! Device::cpu()?.forward(Forward {
//!     convolution: None,
//!     x: View::from_slice(&[1.0f32, 2.0], [1, 2])?,
//!     w: View::from_slice(&[3.0f32, 4.0], [1, 2])?,
//!     bias: None,
//!     sample: None,
//!     activation: Activation::Identity,
//!     y: ViewMut::from_slice(&mut y, [1, 1])?,
//! })?;
//! assert_eq!(y, [11.0]);
//! # Ok::<(), sparse_vd::Error>(())
//! ```

mod activate;
mod batch;
mod check;
mod geometry;
mod layout;
mod optimise;
mod pool;
mod products;
mod pruning;
mod random;
mod settings;
mod sparse;
mod units;
mod weights;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use activate::{Activate, ActivateBackward};
pub use batch::{Gather, Loss, OutputNoise, Score};
pub use geometry::{Convolution, MAX_WINDOW, Pooling, Window};
pub use layout::{ImageLayout, Mode, TransposeRows};
pub use optimise::{Parameter, PosteriorStep, Update, UpdatePosterior};
pub use pool::{AveragePool, AveragePoolBackward, MaxPool, MaxPoolBackward};
pub use products::{
    BackwardInput, BackwardUpdate, BackwardWeight, Flipout, Forward, ForwardMean, PerExample,
    Sample, Sampled,
};
pub use pruning::{CountKept, PruneGroups};
pub use random::{Distribution, FillNoise, SampleOutputs, SampleWeights};
pub(crate) use settings::Coefficients;
pub use settings::{Activation, Precision, Rule, Step, Threshold};
pub use sparse::{SparseForward, SparseLayer};
pub(crate) use units::check_rate;
pub use units::{Convert, Dropout, DropoutBackward, MAX_RATE, Mask, Sum};
pub use weights::{
    Divergence, Kl, KlBackward, Operands, Posterior, Prepare, PrepareBackward, Prior, Variance,
};

use crate::error::require;
use crate::tensor::{Buffer, HostBuffer, Location};
use crate::{DType, Element, Result, Tensor};
use check::Checker;

/// Added to a variance under its square root. A larger one inflates the noise of small inputs.
pub(crate) const VARIANCE_FLOOR: f32 = 1e-30;
/// Optimisers store magnitudes below this as zero.
pub(crate) const FLUSH_BELOW: f32 = 1e-30;
/// Molchanov's fit of the KL divergence: k1, k2 and k3.
pub(crate) const KL_FIT: [f64; 3] = [0.63576, 1.87320, 1.48695];
/// Kingma's cubic, from the constant up. The constant makes it exact at α = 1.
pub(crate) const KL_CUBIC: [f64; 4] = [0.672_395, -1.161_451_24, 1.502_041_18, -0.586_299_21];
/// The constant of Kingma's bound, (γ + ln 2)/2, with which it is exact as α goes to 0.
pub(crate) const KL_BOUND: f64 = 0.635_181_42;

/// A back end at a precision. Clones share the back end, and so each other's tensors.
#[derive(Clone)]
pub struct Device {
    backend: Arc<dyn Backend>,
    mode: Mode,
    tensor_bytes: Arc<AtomicUsize>,
}

/// Declares each op once: as a method of the trait, and as the checked method of [`Device`].
macro_rules! ops {
    ($($(#[$doc:meta])* $name:ident($arguments:ident);)+) => {
        /// An implementation of every op. Only [`Device`] calls it, and only with operands that
        /// have passed their checks. Implement it to hold kernels of your own to the
        /// [conformance suite](crate::conformance).
        pub trait Backend: Send + Sync {
            /// A short name, such as `cpu` or `cuda:0`.
            fn name(&self) -> String;

            /// The hardware, in words.
            fn description(&self) -> String;

            /// The precisions that it computes in; f32 is always among them.
            fn precisions(&self) -> &'static [Precision];

            /// The threads that work on the host may use beside it.
            fn host_threads(&self) -> usize {
                std::thread::available_parallelism().map_or(1, usize::from)
            }

            /// The memory that it works in.
            fn location(&self) -> Location {
                Location::Host
            }

            /// Allocates zeroed memory at its location.
            fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
                HostBuffer::allocate(bytes)
            }

            /// Waits for all queued work.
            fn synchronize(&self) -> Result<()> {
                Ok(())
            }

            /// Lets the ops from here to the matching `end_graph` be queued as one.
            fn begin_graph(&self) {}

            /// Queues what has been held back since `begin_graph`.
            fn end_graph(&self) -> Result<()> {
                Ok(())
            }

            $($(#[$doc])* fn $name(&self, op: $arguments<'_>, mode: Mode) -> Result<()>;)+
        }

        impl Device {
            $($(#[$doc])*
            pub fn $name(&self, op: $arguments<'_>) -> Result<()> {
                let Mode { precision, layout } = self.mode;
                op.check(&Checker { op: stringify!($name), location: self.location(), precision, layout })?;
                self.backend.$name(op, self.mode)
            })+
        }
    };
}

ops! {
    /// Makes the products' operands from a layer's parameters.
    prepare(Prepare);
    /// Turns the operands' gradients into the parameters' gradients.
    prepare_backward(PrepareBackward);
    /// A layer's output, with its noise, bias and activation.
    forward(Forward);
    /// The output of a layer's pruned mean, straight from its parameters.
    forward_mean(ForwardMean);
    /// The gradient of a layer's input.
    backward_input(BackwardInput);
    /// The gradients of a layer's operands and bias.
    backward_weight(BackwardWeight);
    /// Those gradients and the whole update that follows them, in one pass.
    backward_update(BackwardUpdate);
    /// The KL divergence, and the number of kept weights.
    kl(Kl);
    /// The KL divergence's gradients.
    kl_backward(KlBackward);
    /// The number of kept weights under each of several thresholds.
    count_kept(CountKept);
    /// Prunes the least certain weights of each group of four.
    prune_groups(PruneGroups);
    /// One optimiser step on an ordinary tensor.
    update(Update);
    /// The KL's gradients, an optimiser step and the next operands, in one pass.
    update_posterior(UpdatePosterior);
    /// One sample of a layer's weights.
    sample_weights(SampleWeights);
    /// Samples of a layer's outputs, from their moments.
    sample_outputs(SampleOutputs);
    /// Normal values or signs.
    fill_noise(FillNoise);
    /// Multiplies each value by a random factor.
    dropout(Dropout);
    /// The gradients of dropout.
    dropout_backward(DropoutBackward);
    /// Applies an activation to each value.
    activate(Activate);
    /// The gradient of an activation.
    activate_backward(ActivateBackward);
    /// The mean of each window of an image.
    average_pool(AveragePool);
    /// The gradient of average pooling.
    average_pool_backward(AveragePoolBackward);
    /// The largest value in each window of an image.
    max_pool(MaxPool);
    /// The gradient of max pooling.
    max_pool_backward(MaxPoolBackward);
    /// Sums over rows, or over runs of columns.
    sum(Sum);
    /// A copy in another type.
    convert(Convert);
    /// A copy in the other image layout.
    transpose_rows(TransposeRows);
    /// The output of pruned layers.
    sparse_forward(SparseForward);
    /// Builds a batch from rows of a data set.
    gather(Gather);
    /// Losses, errors and the loss's gradient.
    score(Score);
}

impl Device {
    /// Wraps a back end, at precision f32.
    pub fn new(backend: impl Backend + 'static) -> Self {
        Self { backend: Arc::new(backend), mode: Mode::default(), tensor_bytes: Arc::default() }
    }

    /// The same device at another of its [`precisions`](Self::precisions).
    pub fn with_precision(&self, precision: Precision) -> Result<Self> {
        let supported = self.precisions().contains(&precision);
        require!(supported, "the {} back end does not compute in {precision}", self.name());
        Ok(Self { mode: Mode { precision, ..self.mode }, ..self.clone() })
    }

    /// The same device for convolutions whose images and weights all have this layout. The products,
    /// a lone sparse layer, and so a [`Pass`](crate::nn::Pass), follow it. Pooling and learned masks
    /// refuse channels last, and so do the models that own their tensors.
    pub fn with_layout(&self, layout: ImageLayout) -> Self {
        Self { mode: Mode { layout, ..self.mode }, ..self.clone() }
    }

    /// The layout of convolutions' images and weights.
    pub fn layout(&self) -> ImageLayout {
        self.mode.layout
    }

    /// The precision of the matrix products.
    pub fn precision(&self) -> Precision {
        self.mode.precision
    }

    /// The precisions that the back end offers.
    pub fn precisions(&self) -> &'static [Precision] {
        self.backend.precisions()
    }

    /// A short name, such as `cpu` or `cuda:0`.
    pub fn name(&self) -> String {
        self.backend.name()
    }

    /// The hardware, in words.
    pub fn description(&self) -> String {
        self.backend.description()
    }

    /// The threads for work on the host, such as Laplace's algebra.
    pub fn host_threads(&self) -> usize {
        self.backend.host_threads()
    }

    /// The memory that operands must be in.
    pub fn location(&self) -> Location {
        self.backend.location()
    }

    /// Waits for all queued work, and reports any failure in it.
    pub fn synchronize(&self) -> Result<()> {
        self.backend.synchronize()
    }

    /// Runs `ops`, and on a GPU launches their kernels as one CUDA graph. The results are those of
    /// separate launches.
    ///
    /// The graph of each sequence of kernels is built once, and later only given the arguments
    /// that have changed. Allocating, freeing, copying or waiting inside is safe, but launches the
    /// kernels before it one by one.
    pub fn graph<T>(&self, ops: impl FnOnce() -> Result<T>) -> Result<T> {
        self.backend.begin_graph();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(ops));
        let launched = self.backend.end_graph();
        let value = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        launched.map(|()| value)
    }

    /// The bytes in all live tensors of this device and its clones.
    pub fn tensor_bytes(&self) -> usize {
        self.tensor_bytes.load(Ordering::Relaxed)
    }

    /// A tensor of zeros.
    pub fn zeros(&self, dtype: DType, shape: [usize; 2]) -> Result<Tensor> {
        Tensor::new(dtype, shape, self.tensor_bytes.clone(), |bytes| self.backend.allocate(bytes))
    }

    /// Waits for the device, and returns an f32 matrix row by row.
    #[cfg(feature = "models")]
    pub(crate) fn read(&self, matrix: crate::View<'_>) -> Result<Vec<f32>> {
        if self.location() == Location::Host {
            let rows = (0..matrix.height()).map(|row| matrix.row::<f32>(row));
            return Ok(Vec::from_iter(rows).concat());
        }
        let mut copy = self.zeros(DType::F32, matrix.shape())?;
        self.convert(Convert { from: matrix, to: copy.view_mut() })?;
        copy.to_vec()
    }

    /// A copy of a row-major slice.
    pub fn tensor<T: Element>(&self, values: &[T], shape: [usize; 2]) -> Result<Tensor> {
        self.tensor_as(T::DTYPE, values, shape)
    }

    /// A copy of a row-major slice, converted to `dtype`.
    pub fn tensor_as<T: Element>(
        &self,
        dtype: DType,
        values: &[T],
        shape: [usize; 2],
    ) -> Result<Tensor> {
        crate::tensor::check_length("tensor", values.len(), shape)?;
        let mut tensor = self.zeros(dtype, shape)?;
        tensor.write(values)?;
        Ok(tensor)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}, {})", self.name(), self.precision())
    }
}
