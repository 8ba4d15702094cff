//! The CUDA back end. An op plans a launch, packs one parameter struct and queues it on a stream.

mod backend;
mod call;
mod convolution;
mod cost;
mod driver;
mod entries;
mod footprint;
mod graph;
mod images;
mod kernels;
mod mainloop;
mod memory;
mod modules;
mod narrow;
mod params;
mod path;
mod plan;
mod products;
mod ptx;
mod queue;
mod sparse;
mod sparse_layer;
mod step;
mod tensor_map;
mod transpose;

use std::num::NonZero;
use std::sync::Arc;

use cudarc::driver::CudaFunction;
use cudarc::driver::result::memset_d8_async;

pub(crate) use driver::gpu_count;
pub use kernels::{BorrowedStream, CudaKernels};
pub use path::GpuPath;
pub use ptx::{kernel_hash, kernel_ptx};
pub use step::LiveStep;

use crate::ops::Backend;
use crate::tensor::Buffer;
use crate::{Noise, Result};
use call::{Arguments, Call, Params};
use driver::failed;
use entries::Entry;
use memory::DeviceBuffer;
use modules::Kernel;
use params::Schedule;
use plan::Launch;
use queue::Queue;

/// How a GPU runs its kernels. No setting changes a result by more than rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CudaOptions {
    /// Which kernels may run the products. By default `SPARSE_VD_GPU_PATH` says. Hopper's run only
    /// when asked for, because they have not yet passed the conformance suite on a real GPU.
    pub path: GpuPath,
    /// Cuts the depth of the tiles that do not fill the GPU into this many parts, or as near as
    /// fits, whatever the planner would choose.
    pub splits: Option<NonZero<usize>>,
    /// Whether [`Device::graph`](crate::Device::graph) makes CUDA graphs, as it does by default.
    pub graphs: bool,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self { path: GpuPath::default(), splits: None, graphs: true }
    }
}

/// Split-K's counters and parts. Kernels on one stream take turns with them.
enum Workspace {
    /// It starts as zeros, and every kernel leaves the counters so.
    Own(Box<dyn Buffer>),
    Borrowed(u64),
}

pub(crate) struct Cuda {
    queue: Arc<Queue>,
    kernels: CudaKernels,
    workspace: Workspace,
    /// The address of the noise's salt, or 0.
    salt: u64,
    live: Option<LiveStep>,
    graphs: bool,
}

impl Cuda {
    pub(crate) fn new(ordinal: usize, options: CudaOptions) -> Result<Self> {
        let kernels = CudaKernels::primary(ordinal, options)?;
        let queue =
            Queue::new(kernels.modules.context.new_stream().map_err(failed("create a stream"))?);
        let workspace = Workspace::Own(DeviceBuffer::allocate(&queue, kernels.workspace_bytes())?);
        Ok(Self { queue, kernels, workspace, salt: 0, live: None, graphs: options.graphs })
    }

    /// A schedule that has only split-K's workspace, whose counters are zero for the next kernel.
    fn with_workspace(&self, splits: usize, arguments: &mut Arguments) -> Result<Schedule> {
        if splits == 1 {
            return Ok(Schedule::default());
        }
        let bytes = self.kernels.counter_bytes();
        let arrivals = match self.workspace {
            Workspace::Own(ref buffer) => buffer.address(),
            Workspace::Borrowed(address) => {
                // SAFETY: the caller lent a whole workspace for this stream.
                unsafe { memset_d8_async(address, 0, bytes, self.queue.stream()?.cu_stream()) }
                    .map_err(failed("clear the workspace"))?;
                address
            }
        };
        let parts = arrivals + bytes as u64;
        // The counters stand for the whole workspace, so that split products take turns.
        arguments.footprint.add(arrivals..parts, true);
        Ok(Schedule { parts, arrivals, ..Schedule::default() })
    }

    fn noise(&self, noise: Noise) -> params::Noise {
        params::Noise {
            salt: self.salt,
            key: noise.key_words(),
            draw: noise.draw,
            row_offset: noise.row_offset,
        }
    }

    /// Queues a kernel. The arguments must be those that it takes, made from checked operands.
    fn launch(&self, kernel: Kernel, launch: Launch, arguments: Arguments) -> Result<()> {
        if launch.blocks == 0 {
            return Ok(());
        }
        self.queue.push(Call { function: self.function(kernel)?, launch, arguments })
    }

    fn function(&self, kernel: Kernel) -> Result<CudaFunction> {
        if let Some(function) = self.kernels.modules.ready(kernel) {
            return Ok(function);
        }
        // Stopwatches stand still while a kernel is compiled, so the GPU must too.
        if let Workspace::Own(_) = self.workspace {
            self.queue.wait_for_launched()?;
        }
        self.kernels.modules.prepare(kernel)
    }

    /// Queues a kernel whose threads stride over their work.
    fn strided<P: Params>(&self, entry: Entry<P>, threads: usize, params: P) -> Result<()> {
        self.launch(entry.kernel(), plan::strided(threads), Arguments::new(params))
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // The modules are unloaded next, and queued kernels still need their code. Nobody is left
        // to hear of a failure, but cudarc would report an earlier one in place of waiting.
        if let Workspace::Own(_) = self.workspace {
            let _ = self.synchronize().or_else(|_| self.synchronize());
        }
    }
}
