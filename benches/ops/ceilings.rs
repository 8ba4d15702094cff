//! The most that the hardware does: multiply-adds that touch no memory, and a plain copy.

use std::hint::black_box;

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use sparse_vd::{Precision, SimdLevel};

use crate::recorder::{Recorder, Work};

/// Far larger than any cache.
const COPY_BYTES: usize = 256 << 20;
const ITERATIONS: u32 = 1 << 14;

#[inline(always)]
fn multiply_adds<S: Simd>(simd: S) -> usize {
    let factor = black_box(S::f32s::splat(simd, 0.5));
    let mut sums = black_box([factor; 12]);
    for _ in 0..ITERATIONS {
        for sum in &mut sums {
            *sum = sum.mul_add(factor, factor);
        }
    }
    black_box(sums).len() * S::f32s::LEN * ITERATIONS as usize
}

pub fn cpu(recorder: &mut Recorder<'_>, simd: SimdLevel) {
    let level = match simd {
        SimdLevel::Baseline => Level::baseline(),
        #[cfg(target_arch = "x86_64")]
        SimdLevel::Avx2 => Level::new().as_avx2().expect("the level is available").level(),
        _ => Level::new(),
    };
    let run = || dispatch!(level, simd => multiply_adds(simd));
    recorder.ceiling(Work::Flops(2 * run()), &mut || _ = black_box(run()), &|| ());
    let (from, mut to) = (vec![1u8; COPY_BYTES], vec![2u8; COPY_BYTES]);
    recorder.ceiling(
        Work::Bytes(2 * COPY_BYTES),
        &mut || black_box(&mut to).copy_from_slice(&from),
        &|| (),
    );
}

/// Eight independent chains of `mma.sync`. That is the ceiling of our kernels' instruction; on
/// Hopper, `wgmma` has a higher one.
fn mma_ptx(shape_and_types: &str) -> String {
    let chains = |line: &dyn Fn(usize) -> String| (0..8).map(line).collect::<Vec<_>>().join("\n");
    let clear =
        chains(&|i| (4 * i..4 * i + 4).map(|j| format!("mov.f32 %f{j}, 0f00000000;")).collect());
    let multiply = chains(&|i| {
        let sums = format!("{{%f{}, %f{}, %f{}, %f{}}}", 4 * i, 4 * i + 1, 4 * i + 2, 4 * i + 3);
        format!(
            "mma.sync.aligned.{shape_and_types}.f32 {sums}, {{%r0, %r0, %r0, %r0}}, {{%r0, %r{0}}}, {sums};",
            i + 2
        )
    });
    let operands = chains(&|i| format!("add.u32 %r{}, %r0, {i};", i + 2));
    let keep = chains(&|i| format!("st.global.f32 [%rd0+{}], %f{};", 4 * i, 4 * i));
    format!(
        ".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry peak(\n.param .u64 out\n)\n{{
        .reg .f32 %f<32>; .reg .b32 %r<10>; .reg .b64 %rd<1>; .reg .pred %p<1>;
        mov.u32 %r0, %tid.x; mov.u32 %r1, {ITERATIONS};\n{operands}\n{clear}
        again:\n{multiply}
        sub.u32 %r1, %r1, 1; setp.ne.u32 %p0, %r1, 0; @%p0 bra again;
        ld.param.u64 %rd0, [out];\n{keep}\nret;\n}}\n"
    )
}

pub fn gpu(
    recorder: &mut Recorder<'_>,
    precision: Precision,
) -> Result<(), cudarc::driver::DriverError> {
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let wait = || stream.synchronize().expect("the GPU works");
    // One f32 product takes three tf32 ones.
    let (instruction, flops) = match precision {
        Precision::F16 => ("m16n8k16.row.col.f32.f16.f16", 2 * 16 * 8 * 16),
        Precision::Bf16 => ("m16n8k16.row.col.f32.bf16.bf16", 2 * 16 * 8 * 16),
        Precision::Tf32 => ("m16n8k8.row.col.f32.tf32.tf32", 2 * 16 * 8 * 8),
        Precision::F32 => ("m16n8k8.row.col.f32.tf32.tf32", 2 * 16 * 8 * 8 / 3),
    };
    let kernel = context.load_module(mma_ptx(instruction).into())?.load_function("peak")?;
    let (from, mut to) =
        (stream.alloc_zeros::<u8>(COPY_BYTES)?, stream.alloc_zeros::<u8>(COPY_BYTES)?);
    let (blocks, warps) = (8192, 4);
    let config = LaunchConfig {
        grid_dim: (blocks, 1, 1),
        block_dim: (32 * warps, 1, 1),
        shared_mem_bytes: 0,
    };
    let work = Work::Flops(flops * 8 * ITERATIONS as usize * (blocks * warps) as usize);
    let mut launch = || {
        // SAFETY: the kernel takes one pointer, and writes 32 bytes there.
        unsafe { stream.launch_builder(&kernel).arg(&mut to).launch(config) }.expect("it launches");
    };
    recorder.ceiling(work, &mut launch, &wait);
    recorder.ceiling(
        Work::Bytes(2 * COPY_BYTES),
        &mut || stream.memcpy_dtod(&from, &mut to).expect("it copies"),
        &wait,
    );
    Ok(())
}
