//! The CUDA driver calls that cudarc makes for sparse-vd.
//!
//! Work runs as it is queued, and a fault is printed and returned by its launch. Each stream has
//! its own memory, so a kernel that touches another stream's is out of bounds. These variables
//! describe another machine:
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `GPU_SIM_COMPUTE` | `80,90` | each GPU's compute capability |
//! | `GPU_SIM_DRIVER` | 13000 | the driver's CUDA version |
//! | `GPU_SIM_MEMORY` | 16 GiB | the bytes that a stream can allocate |
//! | `GPU_SIM_COMPILE_MS` | 0 | the time that loading a module takes |
//! | `GPU_SIM_REGISTERS` | all that fit | the registers of a kernel's thread |
//! | `GPU_SIM_PRINT_LAUNCHES` | 0 | 1 to print each launch as JSON, in place of running it |
//!
//! # Safety
//! Every function has the contract of the driver function with its name.
#![allow(non_snake_case, reason = "the driver's names")]

mod launch;

use std::cell::Cell;
use std::ffi::c_char;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Counters, Fault, Memory, TensorMap, Traffic};

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const NO_DEVICE: u32 = 100;
const INVALID_CONTEXT: u32 = 201;
const CAPTURE_UNSUPPORTED: u32 = 900;

type Stream = Mutex<Memory>;

thread_local! {
    /// The current device's number, plus one.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
    static COUNTERS: Cell<Counters> = Cell::default();
}

fn count(change: impl FnOnce(&mut Counters)) {
    let mut counters = COUNTERS.get();
    change(&mut counters);
    COUNTERS.set(counters);
}

fn compute_capability(device: usize) -> Option<i32> {
    std::env::var("GPU_SIM_COMPUTE").unwrap_or("80,90".into()).split(',').nth(device)?.parse().ok()
}

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).ok().and_then(|value| value.parse().ok()).unwrap_or(default)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Prints a fault, and turns it into a result code.
fn report(code: u32) -> impl Fn(Fault) -> u32 {
    move |fault| {
        eprintln!("gpu-sim: {fault}");
        code
    }
}

/// The current device.
fn need_context() -> Result<usize, u32> {
    CONTEXT.get().checked_sub(1).ok_or(INVALID_CONTEXT)
}

/// A stream's memory, for a call that neither a training step nor a capture may make.
fn from_host(stream: &Stream) -> Result<MutexGuard<'_, Memory>, u32> {
    if launch::is_capturing() {
        return Err(CAPTURE_UNSUPPORTED);
    }
    count(|counters| counters.host_calls += 1);
    need_context().map(|_| lock(stream))
}

/// Exports functions whose bodies may use `?` on result codes.
macro_rules! driver {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)+) => {
        $(#[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            #[allow(unused_mut, reason = "only some bodies write through their arguments")]
            let mut call = move || -> Result<(), u32> {
                $body;
                Ok(())
            };
            call().err().unwrap_or(0)
        })+
    };
}
use driver;

type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

driver! {
    fn cuInit(_flags: u32) {
        compute_capability(0).ok_or(NO_DEVICE)?;
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.write(setting("GPU_SIM_DRIVER", 13000) as i32);
    }

    fn cuGetErrorString(_code: u32, text: Out<*const c_char>) {
        text.write(c"the stand-in driver refused".as_ptr());
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        count.write((0..).map_while(compute_capability).count() as i32);
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        device.write(ordinal);
    }

    fn cuDeviceGetName(name: *mut c_char, len: i32, _device: i32) {
        let own = c"gpu-sim PTX interpreter";
        // SAFETY: `name` has room for `len` bytes.
        unsafe { name.copy_from(own.as_ptr(), (own.count_bytes() + 1).min(len as usize)) };
    }

    fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) {
        let compute = compute_capability(device as usize).ok_or(INVALID_VALUE)?;
        value.write(match attribute {
            // Multiprocessors. With few, even a small product gives a persistent block several tiles.
            16 => if compute == 90 { 3 } else { 108 },
            75 => compute / 10,
            76 => compute % 10,
            81 => if compute == 90 { 228 << 10 } else { 164 << 10 }, // shared memory
            115 => 1, // memory pools
            _ => return Err(report(INVALID_VALUE)(format!("unknown attribute {attribute}"))),
        });
    }

    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) {
        context.write(device as usize + 1);
    }

    fn cuDevicePrimaryCtxRelease_v2(_device: i32) {}

    fn cuCtxGetCurrent(context: Out<usize>) {
        context.write(CONTEXT.get());
    }

    fn cuCtxSetCurrent(context: usize) {
        CONTEXT.set(context);
    }

    fn cuStreamCreate(stream: Out<Box<Stream>>, _flags: u32) {
        need_context()?;
        stream.write(Box::default());
    }

    fn cuStreamDestroy_v2(stream: Box<Stream>) {
        drop(stream);
    }

    fn cuStreamSynchronize(stream: &Stream) {
        drop(from_host(stream)?);
    }

    fn cuMemAllocAsync(address: Out<u64>, size: usize, stream: &Stream) {
        let mut memory = from_host(stream)?;
        if size == 0 {
            return Err(INVALID_VALUE);
        }
        if memory.allocated_bytes().saturating_add(size) > setting("GPU_SIM_MEMORY", 16 << 30) {
            return Err(OUT_OF_MEMORY);
        }
        address.write(memory.allocate(size));
    }

    fn cuMemFreeAsync(address: u64, stream: &Stream) {
        from_host(stream)?.free(address).map_err(report(INVALID_VALUE))?;
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: &Stream) {
        // SAFETY: `from` holds `len` bytes.
        let from = unsafe { std::slice::from_raw_parts(from, len) };
        from_host(stream)?.write(to, from).map_err(report(INVALID_VALUE))?;
    }

    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, stream: &Stream) {
        // SAFETY: `to` has room for `len` bytes.
        let to = unsafe { std::slice::from_raw_parts_mut(to, len) };
        from_host(stream)?.read(from, to).map_err(report(INVALID_VALUE))?;
    }

    fn cuTensorMapEncodeTiled(
        map: Out<[u8; 128]>,
        dtype: u32,
        rank: u32,
        address: u64,
        sizes: &[u64; 2],
        pitch: &u64,
        boxed: &[u32; 2],
        strides: &[u32; 2],
        interleave: u32,
        swizzle: u32,
        _promotion: u32,
        fill: u32,
    ) {
        need_context()?;
        // bf16, no interleave, the swizzle of the box's rows, and zeros past the edges.
        let own_swizzle = if boxed[0] == 64 { 3 } else { 2 };
        if ([dtype, rank, interleave, swizzle, fill], *strides) != ([9, 2, 0, own_swizzle, 0], [1, 1]) || !map.as_ptr().addr().is_multiple_of(64) {
            return Err(INVALID_VALUE);
        }
        let new = TensorMap { address, sizes: *sizes, pitch: *pitch, boxed: boxed.map(u64::from) };
        map.write(new.encode().map_err(report(INVALID_VALUE))?);
    }
}

#[unsafe(no_mangle)]
extern "C" fn gpu_sim_counters() -> Counters {
    COUNTERS.get()
}

#[unsafe(no_mangle)]
extern "C" fn gpu_sim_take_traffic(stream: &Stream) -> Traffic {
    lock(stream).traffic.replace(Traffic::default()).unwrap_or_default()
}
