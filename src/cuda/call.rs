//! A kernel with its launch and its arguments, ready to be queued.

use std::ffi::c_void;

use cudarc::driver::CudaFunction;
use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS_v2, CUresult, CUstream};
use cudarc::driver::{DriverError, sys};

use super::footprint::{Footprint, Touches};
use super::plan::Launch;

/// The largest argument of any kernel, in bytes.
const ARGUMENT_BYTES: usize = 768;

/// A struct that a kernel takes.
pub(super) trait Params: bytemuck::Pod + Touches {}

impl<P: bytemuck::Pod + Touches> Params for P {}

#[derive(Clone, PartialEq)]
#[repr(align(128))]
pub(super) struct Bytes([[u8; ARGUMENT_BYTES]; 3]);

/// A kernel's arguments: its op's parameters, and for a product its schedule and tensor maps.
#[derive(Clone)]
pub(super) struct Arguments {
    pub bytes: Bytes,
    pub footprint: Footprint,
}

impl Arguments {
    pub(super) fn new(params: impl Params) -> Self {
        let bytes = Bytes([[0; ARGUMENT_BYTES]; 3]);
        let mut arguments = Self { bytes, footprint: Footprint::default() };
        arguments.set(0, params);
        arguments
    }

    pub(super) fn set(&mut self, index: usize, params: impl Params) {
        params.touch(&mut self.footprint);
        self.set_within_footprint(index, params);
    }

    /// For an argument that points at nothing beyond the footprint.
    pub(super) fn set_within_footprint<P: bytemuck::Pod>(&mut self, index: usize, value: P) {
        const { assert!(size_of::<P>() <= ARGUMENT_BYTES) };
        self.bytes.0[index][..size_of::<P>()].copy_from_slice(bytemuck::bytes_of(&value));
    }
}

/// Its arguments are those that its kernel takes, made from operands that `Device` has checked:
/// they are in the stream's memory, their shapes agree, and the kernel stays within those shapes.
#[derive(Clone)]
pub(super) struct Call {
    pub function: CudaFunction,
    pub launch: Launch,
    pub arguments: Arguments,
}

impl Call {
    /// Passes this call, as a graph's node, to a driver function, which copies what it needs.
    pub(super) fn as_node(
        &self,
        to_driver: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS_v2) -> CUresult,
    ) -> Result<(), DriverError> {
        // The driver reads only as many as the kernel takes, and writes none.
        let mut pointers = self
            .arguments
            .bytes
            .0
            .each_ref()
            .map(|bytes| bytes.as_ptr().cast_mut().cast::<c_void>());
        let node = CUDA_KERNEL_NODE_PARAMS_v2 {
            func: self.function.cu_function(),
            gridDimX: self.launch.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.launch.shared_bytes,
            kernelParams: pointers.as_mut_ptr(),
            extra: std::ptr::null_mut(),
            kern: std::ptr::null_mut(),
            ctx: std::ptr::null_mut(),
        };
        to_driver(&node).result()
    }

    /// # Safety
    /// `stream` must be the one that its memory belongs to, and no free of that memory may have
    /// been queued.
    pub(super) unsafe fn launch(&self, stream: CUstream) -> Result<(), DriverError> {
        let Launch { blocks, threads, shared_bytes } = self.launch;
        self.as_node(|node| {
            // SAFETY: the caller's promise, and the invariant of `Call`.
            unsafe {
                sys::cuLaunchKernel(
                    node.func,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    stream,
                    node.kernelParams,
                    node.extra,
                )
            }
        })
    }
}
