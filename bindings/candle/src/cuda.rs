//! candle's CUDA devices.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::num::NonZero;
use std::sync::{Mutex, PoisonError};

use candle_core::backend::BackendDevice;
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{DevicePtr, DevicePtrMut};
use candle_core::{CudaDevice, CudaStorage, DType, Error, Result, Shape, Storage, bail};
use sparse_vd::{BorrowedStream, CudaKernels, CudaOptions, Device};

/// Evaluates the body on a floating-point storage's slice.
macro_rules! on_slice {
    ($storage:expr, $slice:ident => $body:expr) => {
        match $storage {
            CudaStorageSlice::F32($slice) => Some($body),
            CudaStorageSlice::F64($slice) => Some($body),
            CudaStorageSlice::BF16($slice) => Some($body),
            CudaStorageSlice::F16($slice) => Some($body),
            _ => None,
        }
    };
}

/// Where it starts, and how many values it has. As with candle's own ops, its device's stream orders
/// the work on it.
pub fn address(storage: &CudaStorage) -> Result<(u64, usize)> {
    let stream = storage.device.cuda_stream();
    let Some(found) =
        on_slice!(&storage.slice, slice => (slice.device_ptr(&stream).0, slice.len()))
    else {
        bail!("sparse-vd takes floating-point tensors");
    };
    Ok(found)
}

/// Records that the work queued so far writes it, for any other stream that reads it.
pub fn written(mut storage: Storage) -> Storage {
    if let Storage::Cuda(CudaStorage { slice, device }) = &mut storage {
        let stream = device.cuda_stream();
        on_slice!(slice, slice => drop(slice.device_ptr_mut(&stream)));
    }
    storage
}

pub fn allocate(device: &CudaDevice, shape: &Shape, dtype: DType) -> Result<Storage> {
    // SAFETY: the ops write every value before anything reads it.
    unsafe { device.alloc_uninit(shape, dtype) }.map(Storage::Cuda)
}

/// A device on candle's stream, and the workspace that must outlive it.
pub fn device(gpu: &CudaDevice) -> Result<(Device, Storage)> {
    static KERNELS: Mutex<BTreeMap<usize, CudaKernels>> = Mutex::new(BTreeMap::new());
    let stream = gpu.cuda_stream();
    let mut by_gpu = KERNELS.lock().unwrap_or_else(PoisonError::into_inner);
    let ordinal = stream.context().ordinal();
    let kernels = match by_gpu.entry(ordinal) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry
            .insert(CudaKernels::primary(ordinal, CudaOptions::default()).map_err(Error::wrap)?),
    };
    // SAFETY: a workspace may hold anything.
    let workspace =
        unsafe { gpu.alloc_uninit(&kernels.workspace_bytes().div_ceil(4).into(), DType::F32) }?;
    let borrowed = BorrowedStream {
        stream: stream.cu_stream().addr(),
        workspace: NonZero::new(address(&workspace)?.0),
        salt: None,
    };
    // SAFETY: candle uses the primary context, and frees the workspace in the stream's order. The
    // kernels are kept for good.
    Ok((unsafe { Device::on_stream(kernels, borrowed) }, Storage::Cuda(workspace)))
}
