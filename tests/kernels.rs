//! The PTX that the build emits, run on the interpreter through the unchanged CUDA back end.

mod common;

use std::num::NonZero;
use std::ops::Range;

use cudarc::driver::result;
use gpu_sim::{Counters, Kernel, StandIn};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use sparse_vd::bench::Workload;
use sparse_vd::conformance::Case;
use sparse_vd::nn::{Backward, Connection, Pass, Sampling, Spec, Target};
use sparse_vd::ops::{Convolution, FillNoise, Forward, ImageLayout, Sample, Window};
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

/// The interpreter is slow, so a case runs only where it meets other code than in the other runs.
fn is_worth_running(case: &Case, precision: Precision, options: CudaOptions) -> bool {
    let is_planned = options == CudaOptions::default();
    let is_unsplit = options.splits == NonZero::new(1);
    let is_product = case.group() == "forward" || case.group().starts_with("backward");
    // Large cases test indexing, which the precisions share. Products are dearest here.
    let suits_large = precision == Precision::Bf16 || precision == Precision::F32 && !is_product;
    if case.is_large() && !suits_large {
        return false;
    }
    match case.group() {
        // It is f32 at every precision. The GPU of compute 9.0 has so few multiprocessors that it
        // shares out the work otherwise.
        "sparse_forward" if is_planned => precision == Precision::F32,
        "sparse_forward" => options.path == GpuPath::Hopper && is_unsplit,
        // They are f32 at every precision.
        "kl" | "update" | "count_kept" | "prune_groups" => {
            is_planned && precision == Precision::F32
        }
        // The layouts differ in how they are loaded, which depends only on the size of an element.
        "convolution" | "forward_mean" if case.name().contains("ChannelsFirst") => {
            is_planned && matches!(precision, Precision::Bf16 | Precision::F32)
        }
        "convolution" if !is_planned => {
            options.path == GpuPath::Large && precision != Precision::Tf32
        }
        _ if is_planned => true,
        // A forced path changes only the products on tensor cores. Unsplit, their sums are longest.
        _ => is_product && !case.name().contains("per-example") && (!case.is_large() || is_unsplit),
    }
}

/// A padded convolution of Sparse VD, with a square kernel.
fn convolution(input: [usize; 3], out_channels: usize, side: usize, stride: usize) -> Spec {
    let window = Window { padding: [side / 2; 2], ..Window::square(side, stride) };
    Spec::new(Connection::Conv2d(Convolution { input, out_channels, window, groups: 1 }))
}

/// A layer's output and all of its gradients, from seeded values.
fn pass_results(
    device: &Device,
    spec: &Spec,
    batch: usize,
    estimator: Option<Estimator>,
) -> Vec<Vec<f32>> {
    let dtype = device.precision().dtype();
    let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
    let mut tensor = |dtype, shape: [usize; 2], range: Range<f32>| {
        let values =
            Vec::from_iter((0..shape[0] * shape[1]).map(|_| random.random_range(range.clone())));
        device.tensor_as(dtype, &values, shape).unwrap()
    };
    let mut parameters = spec.shapes().map(|shape| tensor(DType::F32, shape, -0.3..0.3));
    parameters.spread = Some(tensor(DType::F32, spec.weights(), -8.0..-4.0));
    let x = tensor(dtype, [batch, spec.inputs()], -1.0..1.0);
    let g = tensor(dtype, [batch, spec.outputs()], -1.0..1.0);
    let mut y = device.zeros(DType::F32, g.shape()).unwrap();
    let mut dx = device.zeros(dtype, x.shape()).unwrap();
    let mut gradients = spec.shapes().map(|shape| device.zeros(DType::F32, shape).unwrap());
    let sizes = spec.workspace_sizes_at(Target::of(device), estimator);
    let [mut saved, mut scratch] =
        sizes.map(|size| device.zeros(DType::U8, size.shape(batch)).unwrap());

    let sampling = estimator.map(|estimator| Sampling { estimator, ..Sampling::default() });
    let pass =
        Pass::new(device, spec, parameters.as_ref().map(Tensor::view), x.view(), sampling).unwrap();
    pass.forward(saved.view_mut(), y.view_mut()).unwrap();
    pass.backward(Backward {
        saved: saved.view(),
        scratch: scratch.view_mut(),
        g: g.view(),
        input_activation: Activation::Tanh,
        dx: Some(dx.view_mut()),
        gradients: Some(gradients.as_mut().map(Tensor::view_mut)),
    })
    .unwrap();
    [y, dx].into_iter().chain(gradients).map(|tensor| tensor.to_vec().unwrap()).collect()
}

#[test]
fn only_a_gpu_with_its_channels_first_pays_for_turning_them() {
    let spec = convolution([16, 6, 5], 8, 3, 1);
    let precision = Precision::Bf16;
    for estimator in [None, Some(Estimator::Lrt)] {
        let sizes = |on_gpu, layout| {
            spec.workspace_sizes_at(Target { on_gpu, layout, precision }, estimator)
        };
        let on_cpu = sizes(false, ImageLayout::ChannelsFirst);
        let turned = sizes(true, ImageLayout::ChannelsFirst);
        assert_eq!(sizes(true, ImageLayout::ChannelsLast), on_cpu);
        for (workspace, anywhere) in
            spec.workspace_sizes(precision, estimator).into_iter().enumerate()
        {
            assert!(on_cpu[workspace].per_example < turned[workspace].per_example);
            for own in [on_cpu[workspace], turned[workspace]] {
                assert!(own.fixed <= anywhere.fixed && own.per_example <= anywhere.per_example);
            }
        }
    }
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
            let failure = |case: &Case| {
                Some(format!("{precision} {options:?} {} {}: {}", case.group(), case.name(), case.run(&device).err()?))
            };
            conformance::cases().iter().filter(|case| is_worth_running(case, precision, options)).filter_map(failure).collect::<Vec<_>>()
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

    fn turning_the_channels_changes_no_result_and_no_noise() {
        let specs = [convolution([8, 5, 4], 6, 3, 2), convolution([10, 3, 4], 8, 1, 1), convolution([3, 4, 4], 32, 3, 1)];
        let estimators = Estimator::ALL.map(Some).into_iter().chain([None]);
        for (precision, tolerance) in [(Precision::F32, 1e-4), (Precision::F16, 2e-2)] {
            let devices = [simulated(precision), Device::reference().with_precision(precision).unwrap()];
            for (spec, estimator) in estimators.clone().flat_map(|estimator| specs.map(|spec| (spec, estimator))) {
                let [got, want] = devices.each_ref().map(|device| pass_results(device, &spec, 3, estimator));
                for (got, want) in got.iter().zip(&want) {
                    let largest = want.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
                    let is_close = got.iter().zip(want).all(|(a, b)| (a - b).abs() <= tolerance * largest);
                    assert!(is_close, "{precision} {estimator:?} {spec:?}: {got:?}, not {want:?}");
                }
            }
        }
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

    fn convolutions_copy_whole_sectors_with_no_bank_conflicts() {
        for (path, precision, channels) in [(GpuPath::Small, Precision::Bf16, 64), (GpuPath::Small, Precision::Tf32, 64), (GpuPath::Large, Precision::Bf16, 128)] {
            let device = simulated_with(precision, forced(path, 1)).with_layout(ImageLayout::ChannelsLast);
            let Location::Cuda { stream, .. } = device.location() else { unreachable!() };
            // SAFETY: the device keeps its stream alive.
            let traffic = || unsafe { StandIn::install().take_traffic(stream) };
            traffic();
            pass_results(&device, &convolution([channels, 8, 8], channels, 3, 1), 3, Some(Estimator::Lrt));
            let counted = traffic();
            let whole = counted.copied_bytes > 0 && counted.copied_bytes == 32 * counted.copied_sectors;
            assert!(whole && counted.bank_conflicts == 0, "{path:?} {precision}: {counted:?}");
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
