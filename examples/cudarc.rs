//! The ops on a program's own cudarc context, stream and memory, captured in its own CUDA graph.
//!
//! `cargo run --release --example cudarc`

use std::error::Error;
use std::num::NonZero;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, DevicePtr};
use sparse_vd::ops::{BackwardWeight, Forward, Sample, Sampled};
use sparse_vd::tensor::Layout;
use sparse_vd::{
    Activation, BorrowedStream, CudaKernels, CudaOptions, DType, Device, Noise, Precision, View,
    ViewMut,
};

const BATCH: usize = 4;
const INPUTS: usize = 512;
const OUTPUTS: usize = 8;

/// Replays a forward pass and a weight gradient twice. Returns both outputs, and the summed gradient.
fn replay_twice() -> Result<[Vec<f32>; 3], Box<dyn Error>> {
    // Unlike cudarc, this gives an error and not a panic if there is no driver.
    CudaKernels::primary(0, CudaOptions::default())?;
    let context = CudaContext::new(0)?;
    // SAFETY: there is one stream. Waiting on events from before a capture would break it.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    // SAFETY: the context outlives the kernels.
    let kernels =
        unsafe { CudaKernels::in_context(0, context.cu_ctx() as usize, CudaOptions::default())? };
    kernels.load(Precision::F32)?;

    let (workspace, mut salt) =
        (stream.alloc_zeros::<u8>(kernels.workspace_bytes())?, stream.alloc_zeros::<u64>(1)?);
    let lent = BorrowedStream {
        stream: stream.cu_stream() as usize,
        workspace: NonZero::new(workspace.device_ptr(&stream).0),
        salt: NonZero::new(salt.device_ptr(&stream).0),
    };
    // SAFETY: all of it belongs to the context, and lives until the stream has finished.
    let device = unsafe { Device::on_stream(&kernels, lent) };

    let matrix = |value: f32,
                  [rows, cols]: [usize; 2]|
     -> Result<(CudaSlice<f32>, Layout), Box<dyn Error>> {
        let memory = stream.clone_htod(&vec![value; rows * cols])?;
        let address = memory.device_ptr(&stream).0;
        Ok((
            memory,
            Layout {
                location: device.location(),
                address,
                dtype: DType::F32,
                rows,
                cols,
                pitch: cols,
            },
        ))
    };
    let (weights, outputs) = ([OUTPUTS, INPUTS], [BATCH, OUTPUTS]);
    let inputs = [
        matrix(1.0, [BATCH, INPUTS])?,
        matrix(0.5, weights)?,
        matrix(1e-3, weights)?,
        matrix(1.0, outputs)?,
    ];
    let results = [
        matrix(0.0, outputs)?,
        matrix(0.0, outputs)?,
        matrix(0.0, weights)?,
        matrix(0.0, weights)?,
    ];
    // SAFETY: each layout covers an allocation of its own, which outlives the graph.
    let ([x, w, s, g], [y, mut r, dw, ds]) = unsafe {
        (
            inputs.each_ref().map(|own| View::from_layout(own.1)),
            results.each_ref().map(|own| ViewMut::from_layout(own.1)),
        )
    };

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let sample = Some(Sample::Lrt { s, noise: Noise::default(), r: Some(r.reborrow()) });
    device.forward(Forward {
        convolution: None,
        x,
        w,
        bias: None,
        sample,
        activation: Activation::Identity,
        y,
    })?;
    let sampled = Sampled::Lrt { r: r.view() };
    device.backward_weight(BackwardWeight {
        convolution: None,
        g,
        x,
        s,
        sampled,
        dw,
        ds: Some(ds),
        db: None,
        accumulate: true,
    })?;
    let graph = stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?
        .ok_or("nothing was captured")?;

    let mut replay = |value: u64| {
        stream.memcpy_htod(&[value], &mut salt)?;
        graph.launch()?;
        stream.clone_dtoh(&results[0].0)
    };
    let all = [replay(1)?, replay(2)?, stream.clone_dtoh(&results[2].0)?];
    stream.synchronize()?;
    Ok(all)
}

fn main() -> Result<(), String> {
    let [first, second, dw] = replay_twice().map_err(|error| error.to_string())?;
    println!("two replays give {} and {}, and a summed gradient of {}", first[0], second[0], dw[0]);
    Ok(())
}

/// The stand-in driver refuses any allocation, copy or wait during a capture.
#[test]
#[cfg_attr(not(all(cuda_kernels, target_os = "linux")), ignore = "needs nvcc and Linux")]
fn each_replay_draws_fresh_noise_and_adds_to_the_gradient() {
    gpu_sim::StandIn::install();
    let [first, second, dw] = replay_twice().unwrap();
    assert!(
        first
            .iter()
            .zip(&second)
            .all(|(a, b)| a != b && (a - 256.0).abs() < 3.5 && (b - 256.0).abs() < 3.5)
    );
    assert_eq!(dw, [2.0 * BATCH as f32; OUTPUTS * INPUTS]);
}
