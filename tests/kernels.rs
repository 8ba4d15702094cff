//! The PTX that the build emits, run on the interpreter through the unchanged CUDA back end.

mod common;

use std::num::NonZero;

use cudarc::driver::result;
use gpu_sim::{Counters, Kernel, StandIn};
use sparse_vd::bench::Workload;
use sparse_vd::conformance::Case;
use sparse_vd::ops::{FillNoise, Forward, Sample};
use sparse_vd::tensor::{Layout, Location};
use sparse_vd::uncertainty::{Laplace, LaplaceConfig, Model, PredictOptions, Selection};
use sparse_vd::{Activation, DType, Device, Error, Noise, Precision, View, ViewMut, conformance};
use sparse_vd::{CudaOptions, Estimator, GpuPath, Tensor, TrainConfig};

macro_rules! needs_kernels {
    ($($test:item)+) => {
        $(#[test]
        #[cfg_attr(not(all(cuda_kernels, target_os = "linux")), ignore = "needs nvcc and Linux")]
        $test)+
    };
}

/// The stand-in's first GPU has compute 8.0, and its second 9.0.
fn simulated_with(precision: Precision, options: CudaOptions) -> Device {
    StandIn::install();
    let ordinal = usize::from(matches!(options.path, GpuPath::Hopper | GpuPath::Any));
    let device = Device::cuda_with(ordinal, options).unwrap().with_precision(precision).unwrap();
    assert!(device.description().contains("gpu-sim"));
    device
}

fn simulated(precision: Precision) -> Device {
    simulated_with(precision, CudaOptions::default())
}

fn forced(path: GpuPath, splits: usize) -> CudaOptions {
    CudaOptions { path, splits: NonZero::new(splits), ..CudaOptions::default() }
}

needs_kernels! {
    fn every_kernel_passes_conformance() {
        // Small cases get tiny tiles by themselves.
        let planned = Precision::ALL.map(|precision| (precision, CudaOptions::default()));
        let paths = [
            (Precision::F32, forced(GpuPath::Small, 0)),
            (Precision::Tf32, forced(GpuPath::Small, 2)),
            (Precision::Bf16, forced(GpuPath::Small, 0)),
            (Precision::F16, forced(GpuPath::Small, 0)),
            (Precision::Tf32, forced(GpuPath::Large, 1)),
            (Precision::Bf16, forced(GpuPath::Large, 2)),
            (Precision::F16, forced(GpuPath::Large, 0)),
        ];
        let hopper = [1, 3].map(|splits| (Precision::Bf16, forced(GpuPath::Hopper, splits)));
        let failures_of = |(precision, options): (Precision, CudaOptions)| {
            let device = simulated_with(precision, options);
            let applies = |case: &&Case| {
                let is_product = case.group() == "forward" || case.group().starts_with("backward");
                // Large cases test indexing, which the precisions share. Products are dearest here.
                let suits_large = precision == Precision::Bf16 || precision == Precision::F32 && !is_product;
                if case.is_large() && !suits_large {
                    return false;
                }
                if options == CudaOptions::default() {
                    return true;
                }
                // A forced path changes only the products on tensor cores. Unsplit, their sums are longest.
                let is_unsplit = options.splits == NonZero::new(1);
                is_product && !case.name().contains("per-example") && (!case.is_large() || is_unsplit)
            };
            let failure = |case: &Case| {
                Some(format!("{precision} {options:?} {} {}: {}", case.group(), case.name(), case.run(&device).err()?))
            };
            conformance::cases().iter().filter(applies).filter_map(failure).collect::<Vec<_>>()
        };
        let failures: Vec<_> = std::thread::scope(|scope| {
            let runs = planned.into_iter().chain(paths).chain(hopper);
            let jobs: Vec<_> = runs.map(|run| scope.spawn(move || failures_of(run))).collect();
            jobs.into_iter().flat_map(|job| job.join().unwrap()).collect()
        });
        assert!(failures.is_empty(), "{failures:#?}");
        assert_eq!(StandIn::install().launched_kernels(), sparse_vd::kernel_ptx().map(|ptx| Kernel::entries(&ptx).count()).sum::<usize>());
    }

    fn a_small_network_follows_the_cpu_at_every_precision_and_on_hopper() {
        Precision::ALL.map(simulated).iter().for_each(common::assert_follows_the_cpu);
        common::assert_follows_the_cpu(&simulated_with(Precision::Bf16, forced(GpuPath::Hopper, 0)));
    }

    fn a_pruned_model_gives_the_masked_models_outputs() {
        common::assert_pruning_keeps_the_outputs(&simulated(Precision::F32));
    }

    fn predictions_and_posteriors_are_the_cpus() {
        let data = common::digits().1.select(&[0, 1, 2]).unwrap();
        let [gpu, cpu] = [simulated(Precision::Bf16), common::cpu(1)].map(|device| {
            let mut models = Vec::from_iter(common::methods()[..5].iter().map(|&method| Model::Network(common::network(&device, "cnn:2:6", method, &data).snapshot().unwrap())));
            let laplace = Laplace::fit(&device, models[0].network().unwrap(), &data, LaplaceConfig { size: 20, selection: Selection::Magnitude, ..<_>::default() });
            models.push(Model::Laplace(laplace.unwrap()));
            Model::predict_together(&models, &device, &data, PredictOptions { samples: 4, ..<_>::default() }).unwrap().mean
        });
        assert!(gpu.iter().zip(&cpu).all(|(a, b)| (a - b).abs() < 1e-3), "{gpu:?}, not {cpu:?}");
    }

    fn a_lenet_step_is_one_graph_of_ten_kernels_and_nothing_else() {
        let (device, data) = (simulated(Precision::Bf16), common::digits().1);
        let mut trainer = common::trainer(&device, &[300, 100], &data, common::epochs(1));
        trainer.step().unwrap();
        let Counters { host_calls, launches, kernels, overtakings } = StandIn::install().counters();
        assert_eq!([trainer.step().unwrap(), trainer.step().unwrap()], [None, None]);
        assert_eq!(StandIn::install().counters(), Counters { host_calls, launches: launches + 2, kernels: kernels + 20, overtakings: overtakings + 6 });
    }

    fn graphs_give_the_bits_of_plain_launches() {
        let data = common::digits().1;
        for (path, estimator) in [(GpuPath::Portable, Estimator::Flipout), (GpuPath::Hopper, Estimator::Lrt)] {
            let [replayed, plain] = [true, false].map(|graphs| {
                let device = simulated_with(Precision::Bf16, CudaOptions { graphs, ..forced(path, 0) });
                let config = TrainConfig { estimator, ..common::epochs(2) };
                common::parameters(&common::trainer(&device, &[24], &data, config).fit().unwrap())
            });
            assert!(replayed == plain, "{path:?}");
        }
    }

    fn each_replay_draws_fresh_noise() {
        let mut workload = Workload::new(&simulated(Precision::F32), &[8, 8], 4, Estimator::Lrt).unwrap();
        workload.rates.learning_rate = 0.0;
        let [a, b, c] = [(); 3].map(|()| workload.step().and_then(|()| workload.tape.outputs_to_vec()).unwrap());
        assert!((0..32).all(|at| a[at] != b[at] && b[at] != c[at] && (a[at] - c[at]).abs() < 0.3));
    }

    fn a_copy_or_a_free_inside_a_graph_keeps_its_place() {
        let device = simulated(Precision::F32);
        let fill = |out: &mut Tensor| device.fill_noise(FillNoise::normal(Noise::default(), out.view_mut()));
        let inside = device.graph(|| {
            let [mut kept, mut freed] = [device.zeros(DType::F32, [1, 4])?, device.zeros(DType::F32, [1, 4])?];
            fill(&mut freed)?;
            drop(freed);
            fill(&mut kept)?;
            kept.to_vec::<f32>()
        });
        assert!(inside.unwrap().iter().all(|&value| value != 0.0));
        device.synchronize().unwrap();
    }

    fn mainloops_have_no_bank_conflicts_and_read_whole_sectors() {
        let portable = [GpuPath::Tiny, GpuPath::Small, GpuPath::Large].map(|path| Precision::ALL.map(|precision| (path, precision)));
        for (path, precision) in portable.concat().into_iter().chain([(GpuPath::Hopper, Precision::Bf16)]) {
            let device = simulated_with(precision, forced(path, 1));
            let Location::Cuda { stream, .. } = device.location() else { unreachable!() };
            let size = if matches!(path, GpuPath::Tiny | GpuPath::Small) { 64 } else { 128 };
            for estimator in [Estimator::Lrt, Estimator::Shared, Estimator::Flipout] {
                let mut workload = Workload::new(&device, &[size, size], size, estimator).unwrap();
                // SAFETY: the device keeps its stream alive.
                let traffic = || unsafe { StandIn::install().take_traffic(stream) };
                traffic();
                workload.step().unwrap();
                let counted = traffic();
                let whole = counted.copied_bytes > 0 && counted.copied_bytes == 32 * counted.copied_sectors;
                assert!(whole && counted.shared_passes > 0 && counted.bank_conflicts == 0, "{path:?} {precision} {estimator}: {counted:?}");
            }
        }
    }

    fn memory_of_the_host_or_of_another_stream_is_refused() {
        let device = simulated(Precision::F32);
        for owner in [simulated(Precision::F32), common::cpu(1)] {
            let mut foreign = owner.zeros(DType::F32, [2, 2]).unwrap();
            let result = device.fill_noise(FillNoise::normal(Noise::default(), foreign.view_mut()));
            assert!(matches!(result, Err(Error::Operand { .. })), "{result:?}");
        }
        let mut own = device.zeros(DType::F32, [2, 2]).unwrap();
        let on_cpu = common::cpu(1).fill_noise(FillNoise::normal(Noise::default(), own.view_mut()));
        common::assert_error(on_cpu, "`out` is in cuda:0");
    }

    fn a_tensor_outlives_its_device_and_its_thread() {
        let make = || simulated(Precision::F32).tensor(&[1.0f32, 2.0], [1, 2]).unwrap();
        assert_eq!(std::thread::spawn(make).join().unwrap().to_vec::<f32>().unwrap(), [1.0, 2.0]);
    }

    fn offsets_past_2_to_the_31_elements_work() {
        const PITCH: usize = (1 << 30) + 64;
        let device = simulated_with(Precision::Bf16, forced(GpuPath::Small, 1));
        let location @ Location::Cuda { stream, .. } = device.location() else { unreachable!() };
        // SAFETY: the stream is alive. The interpreter backs only the pages that are touched.
        let base = unsafe { result::malloc_async(stream as _, 2 * (2 * PITCH + 64)) }.unwrap();
        // Aligned and unaligned rows take different paths.
        for skew in [0, 1] {
            let [x, y] = [skew, 32 + skew].map(|col| {
                Layout { location, address: base + 2 * col, dtype: DType::Bf16, rows: 3, cols: 16, pitch: PITCH }
            });
            let [mut near_x, mut near_y] = [(); 2].map(|()| device.zeros(DType::Bf16, [3, 16]).unwrap());
            let mut copy = device.zeros(DType::Bf16, [3, 16]).unwrap();
            let identity: Vec<_> = (0..256).map(|at| f32::from(at % 17 == 0)).collect();
            let w = device.tensor_as(DType::Bf16, &identity, [16, 16]).unwrap();
            let (w, noise) = (w.view(), Noise::default());
            let forward = |x: View<'_>, noisy: bool, y: ViewMut<'_>| {
                let sample = noisy.then_some(Sample::Lrt { s: w, noise, r: None });
                device.forward(Forward { convolution: None, x, w, bias: None, sample, activation: Activation::Identity, y }).unwrap();
            };
            device.fill_noise(FillNoise::normal(noise, near_x.view_mut())).unwrap();
            forward(near_x.view(), true, near_y.view_mut());
            // SAFETY: both layouts lie in the allocation, apart from each other.
            unsafe {
                device.fill_noise(FillNoise::normal(noise, ViewMut::from_layout(x))).unwrap();
                forward(View::from_layout(x), true, ViewMut::from_layout(y));
                forward(View::from_layout(y), false, copy.view_mut());
            }
            assert_eq!(copy.to_vec::<f32>().unwrap(), near_y.to_vec::<f32>().unwrap());
        }
    }
}
