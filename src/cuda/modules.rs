//! Having the driver compile kernels, each when it is first needed.

use std::collections::HashMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use cudarc::driver::sys::{CUfunction_attribute, CUresult};
use cudarc::driver::{CudaContext, CudaFunction, DriverError};

use super::driver::{self, OLDEST_DRIVER, failed};
use super::mainloop::{HOPPER_REGISTERS, Mainloop};
use super::ptx::{Embedded, KERNELS};
use crate::error::require;
use crate::{Error, Precision, Result, stopwatch};

/// A kernel from the driver's cache loads in less time than this, and needs no announcement.
const QUIET_WAIT: Duration = Duration::from_millis(50);

/// A source file of kernels, at one precision if it has several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Module {
    Portable(Precision),
    Convolution(Precision),
    Narrow(Precision),
    Hopper,
    PerExample,
    Weights,
    Units,
    Sparse,
    SparseLayer,
    Transpose,
    Batch,
}

impl Module {
    /// Those that serve every precision.
    pub(super) const COMMON: [Self; 7] = [
        Self::PerExample,
        Self::Weights,
        Self::Units,
        Self::Sparse,
        Self::SparseLayer,
        Self::Transpose,
        Self::Batch,
    ];

    pub(super) fn kernels(self) -> impl Iterator<Item = &'static Embedded> {
        let name = match self {
            Self::Portable(precision) => format!("portable_{precision}"),
            Self::Convolution(precision) => format!("convolution_{precision}"),
            Self::Narrow(precision) => format!("narrow_{precision}"),
            Self::Hopper => "hopper".into(),
            Self::PerExample => "per_example".into(),
            Self::Weights => "weights".into(),
            Self::Units => "units".into(),
            Self::Sparse => "sparse".into(),
            Self::SparseLayer => "sparse_layer".into(),
            Self::Transpose => "transpose".into(),
            Self::Batch => "batch".into(),
        };
        KERNELS.iter().filter(move |kernel| kernel.module == name)
    }
}

/// Names a kernel. A product's entry point has its mainloop's name as a suffix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    pub module: Module,
    pub name: &'static str,
    pub mainloop: Option<Mainloop>,
}

#[derive(Default)]
struct Loaded {
    by_entry_point: HashMap<(Module, &'static str), CudaFunction>,
    /// Those that are ready to launch.
    by_kernel: HashMap<Kernel, CudaFunction>,
}

pub(super) struct Modules {
    pub context: Arc<CudaContext>,
    loaded: Mutex<Loaded>,
}

impl Modules {
    pub(super) fn new(context: Arc<CudaContext>) -> Self {
        Self { context, loaded: Mutex::default() }
    }

    /// The kernel, if it is ready to launch.
    pub(super) fn ready(&self, kernel: Kernel) -> Option<CudaFunction> {
        self.lock().by_kernel.get(&kernel).cloned()
    }

    /// Makes a kernel ready to launch.
    pub(super) fn prepare(&self, kernel: Kernel) -> Result<CudaFunction> {
        let entry_point = match kernel.mainloop {
            Some(mainloop) => format!("{}_{mainloop:?}", kernel.name).to_lowercase(),
            None => kernel.name.into(),
        };
        let embedded = kernel.module.kernels().find(|embedded| embedded.name == entry_point);
        let function = self.compiled(kernel.module, embedded.ok_or(Error::NoKernels)?)?;
        if let Some(mainloop) = kernel.mainloop {
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function
                .set_attribute(attribute, mainloop.shared_bytes() as i32)
                .map_err(failed("reserve shared memory"))?;
        }
        self.lock().by_kernel.insert(kernel, function.clone());
        Ok(function)
    }

    pub(super) fn compile_all(&self, module: Module) -> Result<()> {
        module.kernels().try_for_each(|embedded| self.compiled(module, embedded).map(drop))
    }

    fn lock(&self) -> MutexGuard<'_, Loaded> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn compiled(&self, module: Module, embedded: &'static Embedded) -> Result<CudaFunction> {
        self.context.bind_to_thread().map_err(failed("select the GPU"))?;
        let mut loaded = self.lock();
        if let Some(function) = loaded.by_entry_point.get(&(module, embedded.name)) {
            return Ok(function.clone());
        }
        let function = stopwatch::paused(|| announced(|| self.compile(embedded)))?;
        if module == Module::Hopper {
            check_registers(&function, embedded.name)?;
        }
        loaded.by_entry_point.insert((module, embedded.name), function.clone());
        Ok(function)
    }

    fn compile(&self, embedded: &Embedded) -> Result<CudaFunction> {
        let unit = self.context.load_module(embedded.ptx().into());
        match unit.and_then(|unit| unit.load_function(embedded.name)) {
            Err(DriverError(CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION)) => {
                Err(Error::DriverTooOld { driver: driver::version()?, kernels: OLDEST_DRIVER })
            }
            Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)) => {
                Err(Error::Invalid(
                    "this driver cannot load a kernel while a graph is being captured; run the \
                     same work once before the capture"
                        .into(),
                ))
            }
            loaded => loaded.map_err(failed("load a kernel")),
        }
    }
}

/// Tells the user, once in a process, why it is waiting.
fn announced<T>(compile: impl FnOnce() -> T) -> T {
    static ANNOUNCED: Once = Once::new();
    let (compiling, watch) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            if watch.recv_timeout(QUIET_WAIT) == Err(RecvTimeoutError::Timeout) {
                ANNOUNCED.call_once(|| {
                    let note = "note: the driver is compiling sparse-vd's GPU kernels, and keeps \
                                them for later runs\n";
                    let _ = std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes());
                });
            }
        });
        let _compiling = compiling;
        compile()
    })
}

/// The warp groups share out exactly these registers with `setmaxnreg`. Given fewer, one would wait
/// for ever. The count is the choice of the driver's own assembler.
fn check_registers(function: &CudaFunction, name: &str) -> Result<()> {
    let registers = function.num_regs().map_err(failed("describe a kernel"))?;
    require!(
        registers == HOPPER_REGISTERS,
        "this driver gave `{name}` {registers} registers a thread, but the Hopper kernels need \
         {HOPPER_REGISTERS}; set SPARSE_VD_GPU_PATH=portable, or update the driver"
    );
    Ok(())
}
