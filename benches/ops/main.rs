//! Each op and the whole step on each back end, against ceilings measured in the same run.
//!
//! `cargo bench --bench ops -- cpu-avx2` runs one back end. The CPU uses one thread.

mod ceilings;
mod layer;
mod recorder;

use std::error::Error;
use std::num::NonZero;
use std::time::Duration;

use criterion::Criterion;
use sparse_vd::bench::{Workload, check_timeable};
use sparse_vd::{CpuOptions, CudaOptions, Device, Estimator, GpuPath, Precision, SimdLevel};

use recorder::{Recorder, Work};

const LENET: &[usize] = &[784, 300, 100, 10];

/// `sizes` are the batch, outputs and inputs of the layers to time, the main one first.
fn suite(
    mut recorder: Recorder<'_>,
    device: &Device,
    sizes: &[[usize; 3]],
    network: &[usize],
) -> sparse_vd::Result<()> {
    for (index, &size) in sizes.iter().enumerate() {
        let mut bench = layer::Bench { recorder: &mut recorder, device, size, unfused: true };
        bench.products();
        bench.fused_update();
        if index == 0 {
            bench.weights();
            bench.batch();
        }
    }
    for estimator in Estimator::ALL {
        step(&mut recorder, device, network, estimator)?;
    }
    recorder.finish();
    Ok(())
}

fn step(
    recorder: &mut Recorder<'_>,
    device: &Device,
    network: &[usize],
    estimator: Estimator,
) -> sparse_vd::Result<()> {
    // LRT's dense multiplications: two products each for the output and both gradients.
    let weights: Vec<_> = network.windows(2).map(|pair| pair[0] * pair[1]).collect();
    let work = Work::Flops(100 * (12 * weights.iter().sum::<usize>() - 4 * weights[0]));
    let mut workload = Workload::new(device, network, 100, estimator)?;
    let wait = || device.synchronize().expect("the device works");
    recorder.bench(
        &format!("step/{estimator}"),
        work,
        &mut || workload.step().expect("the step runs"),
        &wait,
    );
    Ok(())
}

/// Every choice that the planner has, in bf16, and a step without its graph.
fn candidates(criterion: &mut Criterion) -> sparse_vd::Result<()> {
    let paths = [GpuPath::Tiny, GpuPath::Small, GpuPath::Large, GpuPath::Hopper];
    let forced = paths.into_iter().flat_map(|path| [(path, 1, true), (path, 0, true)]);
    for (path, splits, graphs) in
        [(GpuPath::Portable, 0, false)].into_iter().chain(forced).chain([(GpuPath::Any, 0, true)])
    {
        let name = format!(
            "cuda-{path:?}{}{}",
            ["", "-unsplit"][splits],
            if graphs { "" } else { "-no-graphs" }
        )
        .to_lowercase();
        let device = match Device::cuda_with(
            0,
            CudaOptions { path, splits: NonZero::new(splits), graphs },
        ) {
            Err(sparse_vd::Error::Invalid(reason)) => {
                eprintln!("no {name}: {reason}");
                continue;
            }
            opened => opened?.with_precision(Precision::Bf16)?,
        };
        let mut recorder = Recorder::new(criterion, name);
        for size in [[4096; 3], [256, 4096, 4096], [8, 1024, 1024], [100, 300, 784]]
            .into_iter()
            .filter(|_| graphs)
        {
            let mut bench =
                layer::Bench { recorder: &mut recorder, device: &device, size, unfused: false };
            bench.products();
            bench.fused_update();
        }
        step(&mut recorder, &device, LENET, Estimator::Lrt)?;
        recorder.finish();
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .nresamples(2000)
        .configure_from_args();

    for simd in SimdLevel::available() {
        let device = Device::cpu_with(CpuOptions { threads: Some(1), simd: Some(simd) })?;
        let mut recorder = Recorder::new(&mut criterion, format!("cpu-{simd:?}").to_lowercase());
        ceilings::cpu(&mut recorder, simd);
        suite(recorder, &device, &[[256, 1024, 1024], [2048, 1024, 1024]], LENET)?;
    }
    let recorder = Recorder::new(&mut criterion, "reference".into());
    suite(recorder, &Device::reference(), &[[64, 64, 64]], &[64, 30, 10])?;
    if let Some(gpu) =
        Device::first_gpu(CudaOptions::default(), |reason| eprintln!("no GPU benchmarks: {reason}"))
    {
        check_timeable(&gpu)?;
        for precision in Precision::ALL.into_iter().rev() {
            let mut recorder = Recorder::new(&mut criterion, format!("cuda-{precision}"));
            ceilings::gpu(&mut recorder, precision)?;
            suite(
                recorder,
                &gpu.with_precision(precision)?,
                &[[4096; 3], [256, 1024, 1024]],
                LENET,
            )?;
        }
        candidates(&mut criterion)?;
    }
    Ok(())
}
