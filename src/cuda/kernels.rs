//! The kernels of one CUDA context, and devices that run them on a caller's stream.

use std::num::NonZero;
use std::sync::Arc;

use cudarc::driver::sys::{CUcontext, CUdevice_attribute, CUstream};
use cudarc::driver::{CudaContext, result};

use super::driver::{self, OLDEST_DRIVER, failed, gpu_count};
use super::mainloop::{WORKSPACE_BYTES, WORKSPACE_COUNTERS};
use super::modules::{Module, Modules};
use super::plan::Planner;
use super::queue::Queue;
use super::{Cuda, CudaOptions, LiveStep, Workspace};
use crate::error::require;
use crate::{Error, Precision, Result, Version};

/// The kernels in one CUDA context, for running ops on streams and memory of your own.
///
/// Make one for each context and keep it. [`Device::on_stream`](crate::Device::on_stream) then
/// costs next to nothing. `examples/cudarc.rs` is a whole program.
#[derive(Clone)]
pub struct CudaKernels {
    pub(super) modules: Arc<Modules>,
    pub(super) planner: Planner,
    pub(super) description: Arc<str>,
}

/// A stream, and device memory to go with it, that stay the caller's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BorrowedStream {
    /// The `CUstream` handle; 0 is the default stream.
    pub stream: usize,
    /// The address of [`CudaKernels::workspace_bytes`] bytes, aligned to 16, whose contents do not
    /// matter. With none, small products cannot spread their depth over the GPU, and are slower.
    pub workspace: Option<NonZero<u64>>,
    /// The address of a u64 that each kernel reads as it runs, and XORs into the key of its
    /// [`Noise`](crate::Noise). Changing it gives each replay of a captured graph fresh noise.
    pub salt: Option<NonZero<u64>>,
}

fn check_gpu(ordinal: usize) -> Result<()> {
    if !cfg!(cuda_kernels) {
        return Err(Error::NoKernels);
    }
    let count = gpu_count()?;
    if ordinal < count { Ok(()) } else { Err(Error::NoGpu { ordinal, count }) }
}

impl CudaKernels {
    /// In a GPU's primary context, which the CUDA runtime, PyTorch and cudarc all use.
    pub fn primary(ordinal: usize, options: CudaOptions) -> Result<Self> {
        check_gpu(ordinal)?;
        Self::new(CudaContext::new(ordinal).map_err(failed("open the GPU"))?, options)
    }

    /// In any context, given as a `CUcontext` handle. It is never destroyed here.
    ///
    /// # Safety
    /// The context must be one of that GPU, and outlive this value, its clones and their devices.
    pub unsafe fn in_context(ordinal: usize, context: usize, options: CudaOptions) -> Result<Self> {
        check_gpu(ordinal)?;
        let device = result::device::get(ordinal as i32);
        let handle = context as CUcontext;
        // SAFETY: the caller's promise. cudarc would destroy the context with its last handle, so one is leaked.
        let context = device
            .and_then(|device| unsafe { CudaContext::from_raw_context(ordinal, device, handle) });
        let context = context.map_err(failed("use the context"))?;
        std::mem::forget(context.clone());
        Self::new(context, options)
    }

    fn new(context: Arc<CudaContext>, options: CudaOptions) -> Result<Self> {
        let query = failed("describe the GPU");
        let name = context.name().map_err(&query)?;
        let (major, minor) = context.compute_capability().map_err(&query)?;
        let capability = Version(major as u32, minor as u32);
        if capability < Version(8, 0) {
            return Err(Error::GpuTooOld { name, capability });
        }
        let driver = driver::version()?;
        if driver < OLDEST_DRIVER {
            return Err(Error::DriverTooOld { driver, kernels: OLDEST_DRIVER });
        }
        let path = options.path.resolve()?;
        require!(
            capability == Version(9, 0) || !path.allows_hopper(),
            "the Hopper kernels need compute capability 9.0, but {name} has {capability}"
        );
        // SAFETY: this handle is ours alone, and each of its allocations is used on one stream.
        unsafe { context.disable_event_tracking() };
        let multiprocessors = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let multiprocessors = context.attribute(multiprocessors).map_err(&query)? as usize;
        let shared_bytes =
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR;
        let shared_bytes = context.attribute(shared_bytes).map_err(&query)? as usize;
        Ok(Self {
            modules: Arc::new(Modules::new(context)),
            planner: Planner {
                multiprocessors,
                shared_bytes,
                path,
                splits: options.splits.map(usize::from),
            },
            description: format!("{name}, compute {capability}, driver for CUDA {driver}").into(),
        })
    }

    /// The size of [`BorrowedStream::workspace`], for products of any shape.
    pub fn workspace_bytes(&self) -> usize {
        self.counter_bytes() + self.planner.multiprocessors * WORKSPACE_BYTES
    }

    /// The workspace starts with these.
    pub(super) fn counter_bytes(&self) -> usize {
        self.planner.multiprocessors * WORKSPACE_COUNTERS * size_of::<u32>()
    }

    /// Has the driver compile all of a precision's kernels now, not each in the first op that needs
    /// it. Before CUDA 12.3 a driver cannot do that during a capture; running the ops once
    /// beforehand serves too, and compiles far fewer.
    pub fn load(&self, precision: Precision) -> Result<()> {
        let on_hopper = self.planner.path.allows_hopper() && precision == Precision::Bf16;
        let hopper = on_hopper.then_some(Module::Hopper);
        let mut all = Module::COMMON
            .into_iter()
            .chain([Module::Portable, Module::Convolution, Module::Narrow].map(|of| of(precision)))
            .chain(hopper);
        all.try_for_each(|module| self.modules.compile_all(module))
    }

    /// # Safety
    /// As for [`Device::on_stream`](crate::Device::on_stream).
    pub(crate) unsafe fn on_stream(
        &self,
        borrowed: BorrowedStream,
        live: Option<LiveStep>,
    ) -> Cuda {
        // SAFETY: the caller's promise.
        let stream =
            unsafe { self.modules.context.wrap_borrowed_stream(borrowed.stream as CUstream) };
        let mut kernels = self.clone();
        if borrowed.workspace.is_none() {
            kernels.planner.splits = Some(1);
        }
        Cuda {
            queue: Queue::new(stream),
            kernels,
            workspace: Workspace::Borrowed(borrowed.workspace.map_or(0, u64::from)),
            salt: borrowed.salt.map_or(0, u64::from),
            live,
            graphs: false,
        }
    }
}

impl std::fmt::Debug for CudaKernels {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "CudaKernels({})", self.description)
    }
}
