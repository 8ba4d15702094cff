//! Finding the driver, and turning its failures into errors that name the cause.

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, DriverError};

use crate::{Error, Result, Version};

/// Maps a driver failure to an error that says what was being done.
pub(super) fn failed(action: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| {
        let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        Error::Driver { action, cause: format!("{text} ({:?})", error.0) }
    }
}

/// cudarc panics if it finds no library, so this looks first, under the driver's names in the same
/// order. cudarc has no list of them if another crate, such as candle, makes it link the driver.
fn probe() -> Result<()> {
    static LIBRARY: std::sync::OnceLock<libloading::Library> = std::sync::OnceLock::new();
    if LIBRARY.get().is_none() {
        let mut names = ["libcuda.so", "libcuda.so.1", "nvcuda.dll"].into_iter();
        // SAFETY: these name the NVIDIA driver, whose initialisers have no preconditions.
        let library = names.find_map(|name| unsafe { libloading::Library::new(name) }.ok());
        // SAFETY: the symbol is only looked up, never used.
        let library =
            library.filter(|library| unsafe { library.get::<*const ()>("cuInit") }.is_ok());
        let _ = LIBRARY.set(library.ok_or(Error::NoDriver)?);
    }
    Ok(())
}

/// The number of GPUs that the driver sees.
pub(crate) fn gpu_count() -> Result<usize> {
    probe()?;
    match CudaContext::device_count() {
        Ok(count) => Ok(count as usize),
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => Err(Error::NoDriver),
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
