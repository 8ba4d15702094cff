//! Finding the driver, and turning its failures into errors that name the cause.

use std::ffi::OsStr;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, DriverError};
use libloading::Library;

use crate::{Error, Result, Version};

/// The CUDA version of R525, the first driver that loads the kernels' PTX.
pub(super) const OLDEST_DRIVER: Version = Version(12, 0);

/// Maps a driver failure to an error that says what was being done.
pub(super) fn failed(action: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| {
        let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        Error::Driver { action, cause: format!("{text} ({:?})", error.0) }
    }
}

/// cudarc panics if it finds no library, so this looks first. The library stays loaded.
fn probe() -> Result<()> {
    static LIBRARY: Mutex<Option<Library>> = Mutex::new(None);
    let mut kept = LIBRARY.lock().unwrap_or_else(PoisonError::into_inner);
    if kept.is_none() {
        // These are in cudarc's order. It has no list if another crate makes it link the driver.
        let mut names = ["libcuda.so", "libcuda.so.1", "nvcuda.dll"].into_iter();
        let found = names.find_map(|name| open(name.as_ref()).transpose());
        *kept = Some(match found.ok_or(Error::NoDriver)? {
            Ok(driver) => driver,
            Err(Stub) => driver_behind_stub().ok_or(Error::StubDriver)?,
        });
    }
    Ok(())
}

/// The library that a CUDA toolkit has for linking, whose every function fails.
struct Stub;

/// The driver, if that file loads and is one.
fn open(file: &OsStr) -> Result<Option<Library>, Stub> {
    // SAFETY: this names the NVIDIA driver, whose initialisers have no preconditions.
    let Ok(library) = (unsafe { Library::new(file) }) else { return Ok(None) };
    // SAFETY: that is the type of `cuInit`, which may be called at any time.
    let started = unsafe { library.get::<extern "C" fn(u32) -> u32>("cuInit") }.map(|init| init(0));
    match started {
        Ok(code) if code == CUresult::CUDA_ERROR_STUB_LIBRARY as u32 => Err(Stub),
        Ok(_) => Ok(Some(library)),
        Err(_) => Ok(None),
    }
}

#[cfg(not(all(cuda_kernels, target_os = "linux")))]
use tempfile as _;

/// cudarc asks for `libcuda.so`, and so finds a stub on the library path before the driver, which is
/// `libcuda.so.1`. The loader prefers a library that it already has under that name: the alias.
#[cfg(all(cuda_kernels, target_os = "linux"))]
fn driver_behind_stub() -> Option<Library> {
    let alias = tempfile::NamedTempFile::new().ok()?;
    std::fs::write(&alias, include_bytes!(concat!(env!("OUT_DIR"), "/driver_alias"))).ok()?;
    open(alias.path().as_ref()).ok()?
}

#[cfg(not(all(cuda_kernels, target_os = "linux")))]
fn driver_behind_stub() -> Option<Library> {
    None
}

/// The number of GPUs that the driver sees.
pub(crate) fn gpu_count() -> Result<usize> {
    probe()?;
    match CudaContext::device_count() {
        Ok(count) => Ok(count as usize),
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => Err(Error::StubDriver),
        Err(error) => Err(failed("start")(error)),
    }
}

/// The newest CUDA version that the driver supports. Call [`gpu_count`] first.
pub(super) fn version() -> Result<Version> {
    let mut version = 0;
    // SAFETY: the pointer is valid for one write.
    unsafe { sys::cuDriverGetVersion(&mut version) }
        .result()
        .map_err(failed("report its version"))?;
    Ok(Version(version as u32 / 1000, version as u32 % 1000 / 10))
}
