//! The embedded PTX, and the kernels loaded from it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{CUfunction_attribute, CUresult};
use cudarc::driver::{CudaContext, CudaFunction, CudaModule, DriverError};
use flate2::bufread::DeflateDecoder;

use super::driver::{self, failed};
use super::plan::Mainloop;
use crate::{Error, Precision, Result, Version};

/// A unit of PTX. The driver compiles one when its first kernel is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Module {
    Portable(Precision),
    Convolution(Precision),
    Hopper,
    PerExample,
    Weights,
    Units,
    Sparse,
    Batch,
}

impl Module {
    /// Those that serve every precision.
    pub(super) const COMMON: [Self; 5] =
        [Self::PerExample, Self::Weights, Self::Units, Self::Sparse, Self::Batch];

    /// Empty if the build found no CUDA compiler.
    fn ptx(self) -> String {
        macro_rules! built {
            ($name:literal) => {
                &include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".ptx.deflate"))[..]
            };
        }
        let compressed = match self {
            Self::Portable(Precision::F32) => built!("portable_f32"),
            Self::Portable(Precision::Tf32) => built!("portable_tf32"),
            Self::Portable(Precision::Bf16) => built!("portable_bf16"),
            Self::Portable(Precision::F16) => built!("portable_f16"),
            Self::Convolution(Precision::F32) => built!("convolution_f32"),
            Self::Convolution(Precision::Tf32) => built!("convolution_tf32"),
            Self::Convolution(Precision::Bf16) => built!("convolution_bf16"),
            Self::Convolution(Precision::F16) => built!("convolution_f16"),
            Self::Units => built!("units"),
            Self::Sparse => built!("sparse"),
            Self::Hopper => built!("hopper"),
            Self::PerExample => built!("per_example"),
            Self::Weights => built!("weights"),
            Self::Batch => built!("batch"),
        };
        std::io::read_to_string(DeflateDecoder::new(compressed)).unwrap_or_default()
    }

    /// The release of the compiler, from the comment that it puts at the top.
    fn release(self) -> Option<Version> {
        let ptx = self.ptx();
        let (release, _) = ptx.split_once(", release ")?.1.split_once(',')?;
        let (major, minor) = release.split_once('.')?;
        Some(Version(major.parse().ok()?, minor.parse().ok()?))
    }
}

/// The PTX of every module in this build; nothing if the build found no CUDA compiler.
pub fn kernel_ptx() -> impl Iterator<Item = String> {
    let products = [Module::Portable, Module::Convolution]
        .into_iter()
        .flat_map(|kind| Precision::ALL.map(kind));
    products
        .chain(Module::COMMON)
        .chain([Module::Hopper])
        .map(Module::ptx)
        .filter(|ptx| !ptx.is_empty())
}

/// A checksum of [`kernel_ptx`], which ties a report to the kernels that it was made with.
pub fn kernel_hash() -> Option<String> {
    let mut hasher = crc32fast::Hasher::new();
    kernel_ptx().for_each(|ptx| hasher.update(ptx.as_bytes()));
    cfg!(cuda_kernels).then(|| format!("{:08x}", hasher.finalize()))
}

/// Names a kernel. A product's entry point has its mainloop's name as a suffix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    pub module: Module,
    pub name: &'static str,
    pub mainloop: Option<Mainloop>,
}

pub(super) struct Modules {
    pub context: Arc<CudaContext>,
    modules: Mutex<HashMap<Module, Arc<CudaModule>>>,
    functions: Mutex<HashMap<Kernel, CudaFunction>>,
}

impl Modules {
    /// Loads the smallest module now, so that a driver that is too old shows at once.
    pub(super) fn new(context: Arc<CudaContext>) -> Result<Self> {
        let modules = Self { context, modules: Mutex::default(), functions: Mutex::default() };
        modules.module(Module::Batch)?;
        Ok(modules)
    }

    pub(super) fn function(&self, kernel: Kernel) -> Result<CudaFunction> {
        match self.functions.lock().unwrap_or_else(PoisonError::into_inner).entry(kernel) {
            Entry::Occupied(entry) => Ok(entry.get().clone()),
            Entry::Vacant(entry) => Ok(entry.insert(self.load(kernel)?).clone()),
        }
    }

    fn load(&self, kernel: Kernel) -> Result<CudaFunction> {
        self.context.bind_to_thread().map_err(failed("select the GPU"))?;
        let module = self.module(kernel.module)?;
        let suffix =
            kernel.mainloop.map_or(String::new(), |name| format!("_{name:?}").to_lowercase());
        let function = module
            .load_function(&format!("{}{suffix}", kernel.name))
            .map_err(failed("find a kernel"))?;
        if let Some(mainloop) = kernel.mainloop {
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function
                .set_attribute(attribute, mainloop.shared_bytes() as i32)
                .map_err(failed("reserve shared memory"))?;
        }
        Ok(function)
    }

    pub(super) fn module(&self, module: Module) -> Result<Arc<CudaModule>> {
        let mut loaded = self.modules.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = loaded.get(&module) {
            return Ok(found.clone());
        }
        match (self.context.load_module(module.ptx().into()), module.release()) {
            (Ok(new), _) => Ok(loaded.entry(module).or_insert(new).clone()),
            (Err(DriverError(CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION)), Some(kernels)) => {
                Err(Error::DriverTooOld { driver: driver::version()?, kernels })
            }
            (Err(error), _) => Err(failed("load the kernels")(error)),
        }
    }
}
