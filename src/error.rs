//! The crate's one error type.

use std::fmt;
use std::path::PathBuf;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A `major.minor` version of CUDA or of a GPU's compute capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// Everything that can go wrong. Each message names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields hold")]
pub enum Error {
    /// Operands whose shapes do not fit together.
    #[error("{op}: {problem}")]
    Shape { op: &'static str, problem: String },

    /// An operand of the wrong element type, or in another device's memory.
    #[error("{op}: {problem}")]
    Operand { op: &'static str, problem: String },

    /// A setting or value outside its range, or calls in the wrong order.
    #[error("{0}")]
    Invalid(String),

    /// An allocation that the device could not satisfy.
    #[error(
        "{device} is out of memory: {bytes} more bytes were needed; use a smaller model, batch or data set"
    )]
    OutOfMemory { device: String, bytes: usize },

    /// A GPU was asked of a build that found no CUDA compiler.
    #[error(
        "this build has no CUDA kernels ({}); install the CUDA toolkit (12.8 or later), set NVCC \
         to its compiler and build again",
        env!("SPARSE_VD_WHY_NO_KERNELS")
    )]
    NoKernels,

    /// The NVIDIA driver library could not be loaded.
    #[error("no NVIDIA driver was found (libcuda did not load); install one to use a GPU")]
    NoDriver,

    /// Only a CUDA toolkit's stand-in for the driver could be loaded.
    #[error(
        "the libcuda that loads is a CUDA toolkit's stub; take its `stubs` folder off \
         LD_LIBRARY_PATH, and check that an NVIDIA driver is installed"
    )]
    StubDriver,

    /// The driver works, but has no GPU with this number.
    #[error("there is no GPU {ordinal}: the NVIDIA driver sees {count} GPU(s)")]
    NoGpu { ordinal: usize, count: usize },

    /// The driver cannot load the kernels' PTX.
    #[error(
        "the NVIDIA driver supports CUDA {driver}, but the kernels need CUDA {kernels}; update the \
         driver to R525 or later"
    )]
    DriverTooOld { driver: Version, kernels: Version },

    /// The GPU lacks the tensor-core instructions that the kernels use.
    #[error(
        "{name} has compute capability {capability}, but the kernels need 8.0 or later; use a newer GPU or the CPU"
    )]
    GpuTooOld { name: String, capability: Version },

    /// Any other failure reported by the CUDA driver.
    #[error("the CUDA driver could not {action}: {cause}")]
    Driver { action: &'static str, cause: String },

    /// A file that could not be read or written.
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: std::io::Error },

    /// A file or folder that is cut short, corrupt, or not what it should be.
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },

    /// Training produced an infinity or a NaN.
    #[error("training diverged: the loss is not finite by step {step}; lower the learning rate")]
    Diverged { step: u64 },

    /// Training pruned every weight of a layer.
    #[error(
        "layer {layer} was pruned to nothing by step {step}; lower the learning rate or the KL \
         weight, raise the threshold, or train on more data"
    )]
    Collapsed { layer: usize, step: u64 },
}

#[cfg(feature = "models")]
impl Error {
    pub(crate) fn io(path: &std::path::Path) -> impl Fn(std::io::Error) -> Self {
        move |source| Self::Io { path: path.into(), source }
    }

    pub(crate) fn file(path: &std::path::Path, problem: impl fmt::Display) -> Self {
        Self::File { path: path.into(), problem: problem.to_string() }
    }
}

/// Returns [`Error::Invalid`] with the formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;
