//! Opening a device: the one place that names the back ends.

use crate::cpu::{Cpu, CpuOptions};
use crate::cuda::{BorrowedStream, Cuda, CudaKernels, CudaOptions, GpuPath, LiveStep, gpu_count};
use crate::reference::Reference;
use crate::{Device, Error, Result};

impl Device {
    /// The first usable GPU, or else the CPU, at precision f32.
    pub fn auto() -> Result<Self> {
        let options = CudaOptions { path: GpuPath::Environment.resolve()?, ..<_>::default() };
        Self::first_gpu(options, |_| ()).map_or_else(Self::cpu, Ok)
    }

    /// The first usable GPU. `passed_over` is told why each earlier one, or the driver, is not.
    pub fn first_gpu(options: CudaOptions, mut passed_over: impl FnMut(Error)) -> Option<Self> {
        let count = gpu_count().map_err(&mut passed_over).ok()?;
        // With no GPU or no kernels, one attempt gives the reason.
        let attempts = if cfg!(cuda_kernels) { count.max(1) } else { 1 };
        (0..attempts)
            .find_map(|ordinal| Self::cuda_with(ordinal, options).map_err(&mut passed_over).ok())
    }

    /// An NVIDIA GPU of compute capability 8.0 or later, at precision f32.
    ///
    /// Each call opens a stream of its own, and tensors cannot pass between streams. Clone the
    /// device to share them.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::cuda_with(ordinal, CudaOptions::default())
    }

    /// As [`cuda`](Self::cuda), with a choice of kernels.
    pub fn cuda_with(ordinal: usize, options: CudaOptions) -> Result<Self> {
        Cuda::new(ordinal, options).map(Self::new)
    }

    /// A GPU device on a stream of the caller's, at precision f32.
    ///
    /// Its ops only launch kernels and clear a few counters. They never allocate, copy or wait, so
    /// a graph can capture them. They leave the kernels' context current on the calling thread.
    /// Make views of the caller's memory with [`View::from_layout`](crate::View::from_layout), at
    /// this device's [`location`](Self::location).
    ///
    /// # Safety
    /// The stream and both addresses must belong to the kernels' context. They, and the kernels,
    /// must stay valid while the device or its tensors are used, and until all queued work and all
    /// captured graphs have run. Work on other streams must not use the workspace meanwhile.
    ///
    /// The stream must not be another `Device`'s own. A special handle, such as 0, names another
    /// stream in each context or thread, so tensors must not pass between those.
    pub unsafe fn on_stream(kernels: &CudaKernels, stream: BorrowedStream) -> Self {
        // SAFETY: the caller's promise.
        Self::new(unsafe { kernels.on_stream(stream, None) })
    }

    /// As [`on_stream`](Self::on_stream), with an optimiser's step, rate and KL weight read from
    /// device memory. Give the ops an index of 0, and 1 for the rate and the weight.
    ///
    /// # Safety
    /// The same, for the addresses in `step` too.
    pub unsafe fn on_stream_live(
        kernels: &CudaKernels,
        stream: BorrowedStream,
        step: LiveStep,
    ) -> Self {
        // SAFETY: the caller's promise.
        Self::new(unsafe { kernels.on_stream(stream, Some(step)) })
    }

    /// The fast CPU back end, on every core.
    pub fn cpu() -> Result<Self> {
        Self::cpu_with(CpuOptions::default())
    }

    /// The fast CPU back end, with a chosen number of threads or instruction set.
    pub fn cpu_with(options: CpuOptions) -> Result<Self> {
        Cpu::new(options).map(Self::new)
    }

    /// The plain f64 [reference](crate::reference).
    pub fn reference() -> Self {
        Self::new(Reference)
    }
}
