//! A whole step in a caller's own CUDA graph, on the interpreter.

use std::num::NonZero;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, DevicePtr};
use sparse_vd::ops::{
    BackwardUpdate, Divergence, Forward, KlBackward, Operands, Parameter, Posterior, PosteriorStep,
    Prior, Sample, Sampled, Update, UpdatePosterior,
};
use sparse_vd::{
    Activation, BorrowedStream, CudaKernels, CudaOptions, Device, LiveStep, Noise, Result, Rule,
    Step, Tensor,
};

/// Every matrix is square.
const SIDE: usize = 8;

fn filled(device: &Device, rows: usize, scale: f32) -> Tensor {
    let values = Vec::from_iter((0..rows * SIDE).map(|at| scale * (1.0 + (at % 5) as f32)));
    device.tensor(&values, [rows, SIDE]).unwrap()
}

/// A tensor, and its two moments.
struct Trained([Tensor; 3]);

impl Trained {
    fn new(device: &Device, rows: usize, scale: f32) -> Self {
        Self([scale, 0.0, 0.0].map(|scale| filled(device, rows, scale)))
    }

    fn parameter(&mut self) -> Parameter<'_> {
        let [value, first_moment, second_moment] = self.0.each_mut().map(Tensor::view_mut);
        Parameter { value, first_moment, second_moment: Some(second_moment) }
    }
}

struct Weights {
    theta: Trained,
    log_sigma2: Trained,
    w: Tensor,
    s: Tensor,
}

impl Weights {
    fn update(&mut self, step: Step, kl_weight: f32) -> PosteriorStep<'_> {
        PosteriorStep {
            theta: self.theta.parameter(),
            log_sigma2: self.log_sigma2.parameter(),
            kl_weight,
            mask: None,
            step,
            operands: Some(Operands { w: self.w.view_mut(), s: self.s.view_mut() }),
        }
    }
}

struct Memory {
    weights: Weights,
    bias: Trained,
    lone: Trained,
    x: Tensor,
    y: Tensor,
    r: Tensor,
    d_theta: Tensor,
    d_spread: Tensor,
}

impl Memory {
    fn new(device: &Device) -> Self {
        let [w, s, x, y, r, d_theta, d_spread] = [(); 7].map(|()| filled(device, SIDE, 0.1));
        let theta = Trained::new(device, SIDE, 0.1);
        let log_sigma2 = Trained::new(device, SIDE, -1.0);
        let bias = Trained::new(device, 1, 0.2);
        let lone = Trained::new(device, SIDE, 0.3);
        Self {
            weights: Weights { theta, log_sigma2, w, s },
            bias,
            lone,
            x,
            y,
            r,
            d_theta,
            d_spread,
        }
    }

    /// Runs each op that takes a step or a KL weight. The output serves as its own gradient.
    fn step(&mut self, device: &Device, step: Step, kl_weight: f32) -> Result<()> {
        let Self { weights, bias, lone, x, y, r, d_theta, d_spread } = self;
        let noise = Noise::default();
        device.forward(Forward {
            convolution: None,
            x: x.view(),
            w: weights.w.view(),
            bias: Some(bias.0[0].view()),
            sample: Some(Sample::Lrt { s: weights.s.view(), noise, r: Some(r.view_mut()) }),
            activation: Activation::Identity,
            y: y.view_mut(),
        })?;
        device.backward_update(BackwardUpdate {
            g: y.view(),
            x: x.view(),
            sampled: Sampled::Lrt { r: r.view() },
            update: weights.update(step, kl_weight),
            bias: Some(bias.parameter()),
        })?;
        let posterior = Posterior::free(weights.theta.0[0].view(), weights.log_sigma2.0[0].view());
        device.kl_backward(KlBackward {
            divergence: Divergence {
                posterior,
                prior: Prior::LogUniform,
                centre: None,
                factor: kl_weight,
            },
            d_theta: Some(d_theta.view_mut()),
            d_spread: d_spread.view_mut(),
            accumulate: false,
        })?;
        device.update(Update::plain(lone.parameter(), d_spread.view(), step))?;
        let update = weights.update(step, kl_weight);
        device.update_posterior(UpdatePosterior {
            d_theta: y.view(),
            d_log_sigma2: r.view(),
            update,
        })
    }

    fn values(&self) -> Vec<f32> {
        let trained = [&self.weights.theta, &self.weights.log_sigma2, &self.bias, &self.lone];
        let tensors = trained.into_iter().flat_map(|own| &own.0).chain([&self.y]);
        tensors.flat_map(|tensor| tensor.to_vec::<f32>().unwrap()).collect()
    }
}

#[test]
#[cfg_attr(not(all(cuda_kernels, target_os = "linux")), ignore = "needs nvcc and Linux")]
fn each_replay_takes_the_current_step_rate_kl_weight_and_noise() {
    gpu_sim::StandIn::install();
    let kernels = CudaKernels::primary(0, CudaOptions::default()).unwrap();
    let context = CudaContext::new(0).unwrap();
    // SAFETY: there is one stream.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream().unwrap();
    let mut salt = stream.alloc_zeros::<u64>(1).unwrap();
    let mut rates = stream.alloc_zeros::<f32>(3).unwrap();
    let address = |place: u64| NonZero::new(rates.device_ptr(&stream).0 + 4 * place).unwrap();
    let live = LiveStep { index: address(0), learning_rate: address(1), kl_weight: address(2) };
    let lent = BorrowedStream {
        stream: stream.cu_stream() as usize,
        workspace: None,
        salt: NonZero::new(salt.device_ptr(&stream).0),
    };
    // SAFETY: all of it belongs to the context, and lives to the end of the test.
    let plain = unsafe { Device::on_stream(&kernels, lent) };
    // SAFETY: the same.
    let capturing = unsafe { Device::on_stream_live(&kernels, lent, live) };

    for rule in [Rule::ADAM, Rule::Adam { beta1: 0.0, beta2: 0.5, epsilon: 1e-3 }] {
        let (mut replayed, mut stepped) = (Memory::new(&plain), Memory::new(&plain));
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
        replayed.step(&capturing, Step { rule, learning_rate: 1.0, index: 0 }, 1.0).unwrap();
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags).unwrap().unwrap();

        for (index, rate, kl_weight) in [(0, 0.01, 0.0), (1, 0.03, 0.5), (5000, 0.002, 2.0)] {
            stream.memcpy_htod(&[index], &mut salt).unwrap();
            stream.memcpy_htod(&[index as f32, rate, kl_weight], &mut rates).unwrap();
            graph.launch().unwrap();
            stepped
                .step(&plain, Step { rule, learning_rate: rate.into(), index }, kl_weight)
                .unwrap();
            for (got, wanted) in replayed.values().into_iter().zip(stepped.values()) {
                assert!((got - wanted).abs() <= 1e-5 * wanted.abs().max(1.0), "{got} {wanted}");
            }
        }
    }
}
