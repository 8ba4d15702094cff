//! candle's CUDA devices.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::num::NonZero;
use std::sync::{Mutex, PoisonError};

use candle_core::backend::BackendDevice;
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::DevicePtr;
use candle_core::{CudaDevice, CudaStorage, DType, Error, Result, Shape, Storage, bail};
use sparse_vd::{BorrowedStream, CudaKernels, CudaOptions, Device};

/// candle keeps all work on a tensor on its device's one stream, which orders it.
pub fn address(storage: &CudaStorage) -> Result<u64> {
    let stream = storage.device.cuda_stream();
    Ok(match &storage.slice {
        CudaStorageSlice::F32(slice) => slice.device_ptr(&stream).0,
        CudaStorageSlice::F64(slice) => slice.device_ptr(&stream).0,
        CudaStorageSlice::BF16(slice) => slice.device_ptr(&stream).0,
        CudaStorageSlice::F16(slice) => slice.device_ptr(&stream).0,
        _ => bail!("sparse-vd takes floating-point tensors"),
    })
}

pub fn allocate(device: &CudaDevice, shape: &Shape, dtype: DType) -> Result<Storage> {
    // SAFETY: the ops write every value before anything reads it.
    unsafe { device.alloc_uninit(shape, dtype) }.map(Storage::Cuda)
}

/// A device on candle's stream, and the workspace that must outlive it.
pub fn device(own: &CudaDevice) -> Result<(Device, Storage)> {
    static KERNELS: Mutex<BTreeMap<usize, CudaKernels>> = Mutex::new(BTreeMap::new());
    let (stream, mut all) =
        (own.cuda_stream(), KERNELS.lock().unwrap_or_else(PoisonError::into_inner));
    let ordinal = stream.context().ordinal();
    let kernels = match all.entry(ordinal) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry
            .insert(CudaKernels::primary(ordinal, CudaOptions::default()).map_err(Error::wrap)?),
    };
    // SAFETY: a workspace may hold anything.
    let workspace =
        unsafe { own.alloc_uninit(&kernels.workspace_bytes().div_ceil(4).into(), DType::F32) }?;
    let borrowed = BorrowedStream {
        stream: stream.cu_stream().addr(),
        workspace: NonZero::new(address(&workspace)?),
        salt: None,
    };
    // SAFETY: candle uses the primary context, and frees the workspace in the stream's order. The
    // kernels are kept for good.
    Ok((unsafe { Device::on_stream(kernels, borrowed) }, Storage::Cuda(workspace)))
}
