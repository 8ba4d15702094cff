//! Prints what `scripts/check-sass` reads, as lines of JSON: every kernel's PTX, and the launches of
//! some cases. The stand-in driver prints those, in place of running them.

use std::num::NonZero;

use serde_json::json;
use sparse_vd::bench::Workload;
use sparse_vd::nn::{Backward, Connection, Pass, Sampling, Spec};
use sparse_vd::ops::{
    Convolution, Divergence, ImageLayout, Kl, KlBackward, Operands, Parameter, Posterior,
    PosteriorStep, Prepare, Prior, SparseForward, SparseLayer, TransposeRows, UpdatePosterior,
    Window,
};
use sparse_vd::{
    Activation, CudaOptions, DType, Dataset, Device, Estimator, GpuPath, Precision, Result, Rule,
    Sequential, Split, Step, Tensor, Threshold, TrainConfig, Trainer,
};

/// The stand-in's second GPU has compute 9.0.
fn begin_case(name: &str, precision: Precision, options: CudaOptions) -> Result<Device> {
    println!("{}", json!({"case": name}));
    Device::cuda_with(usize::from(options.path == GpuPath::Hopper), options)?
        .with_precision(precision)
}

/// A step whose hidden layers have whole tiles.
fn products(name: &str, precision: Precision, path: GpuPath) -> Result<()> {
    let options = CudaOptions { path, splits: NonZero::new(1), graphs: false };
    let device = begin_case(name, precision, options)?;
    Workload::new(&device, &[1024, 1024, 1024, 8], 1024, Estimator::Lrt)?.step()
}

/// As many channels in as out, on 16x16 pixels.
fn square(channels: usize, side: usize) -> Convolution {
    let window = Window { padding: [side / 2; 2], ..Window::square(side, 1) };
    Convolution { input: [channels, 16, 16], out_channels: channels, window, groups: 1 }
}

/// Both passes, with the channels last.
fn convolution(name: &str, path: GpuPath, geometry: Convolution) -> Result<()> {
    const BATCH: usize = 8;
    let options = CudaOptions { path, splits: NonZero::new(1), graphs: false };
    let device = begin_case(name, Precision::Bf16, options)?.with_layout(ImageLayout::ChannelsLast);
    let spec = Spec { activation: Activation::Relu, ..Spec::new(Connection::Conv2d(geometry)) };
    let tensors = || spec.shapes().try_map(|shape| device.zeros(DType::F32, shape));
    let images = || device.zeros(DType::Bf16, [BATCH, spec.inputs()]);
    let parameters = tensors()?;
    let x = images()?;
    let [saved, scratch] = spec.workspace_sizes(Precision::Bf16, Some(Estimator::Lrt));
    let mut saved = device.zeros(DType::U8, saved.shape(BATCH))?;

    let parameters = parameters.as_ref().map(Tensor::view);
    let pass = Pass::new(&device, &spec, parameters, x.view(), Some(Sampling::default()))?;
    pass.forward(saved.view_mut(), images()?.view_mut())?;
    pass.backward(Backward {
        saved: saved.view(),
        scratch: device.zeros(DType::U8, scratch.shape(BATCH))?.view_mut(),
        g: images()?.view(),
        input_activation: Activation::Relu,
        dx: Some(images()?.view_mut()),
        gradients: Some(tensors()?.as_mut().map(Tensor::view_mut)),
    })
}

fn transposition() -> Result<()> {
    let device = begin_case("transpose", Precision::Bf16, CudaOptions::default())?;
    let images = || device.zeros(DType::Bf16, [8, 64 * 1024]);
    let shape = [64, 1024];
    device.transpose_rows(TransposeRows { shape, from: images()?.view(), to: images()?.view_mut() })
}

/// A layer that keeps a tenth of each row. Its kernels branch on the offsets, so those are printed.
fn pruned(name: &str, convolution: Convolution, batch: usize) -> Result<()> {
    let device = begin_case(name, Precision::F32, CudaOptions::default())?;
    let [rows, cols] = convolution.weights();
    let kept = rows * (cols / 10);
    let words = Vec::from_iter((0..=rows).map(|row| (row * (cols / 10)) as u32));
    let offsets = device.tensor(&words, [1, rows + 1])?;
    let address = offsets.view().layout().address;
    let products = kept * batch * convolution.positions();
    println!("{}", json!({"known": {"address": address, "words": words, "products": products}}));

    let zeros = |shape| device.zeros(DType::F32, shape);
    let inputs = convolution.input.iter().product();
    device.sparse_forward(SparseForward {
        x: zeros([batch, inputs])?.view(),
        inputs: None,
        layers: &[SparseLayer {
            convolution,
            offsets: offsets.view(),
            columns: device.zeros(DType::U32, [1, kept])?.view(),
            values: zeros([1, kept])?.view(),
            bias: zeros([1, rows])?.view(),
            activation: Activation::Relu,
            pool: None,
        }],
        scratch: Some(zeros([batch, 2 * inputs])?.view_mut()),
        y: zeros([batch, rows * convolution.positions()])?.view_mut(),
    })
}

fn parameter([value, first, second]: &mut [Tensor; 3]) -> Parameter<'_> {
    Parameter {
        value: value.view_mut(),
        first_moment: first.view_mut(),
        second_moment: Some(second.view_mut()),
    }
}

fn weight_passes() -> Result<()> {
    let device = begin_case("weights", Precision::Bf16, CudaOptions::default())?;
    let zeros = |dtype| device.zeros(dtype, [4096, 4096]);
    let state =
        || Ok::<_, sparse_vd::Error>([zeros(DType::F32)?, zeros(DType::F32)?, zeros(DType::F32)?]);
    let (mut theta, mut log_sigma2) = (state()?, state()?);
    let (mut d_theta, mut d_log_sigma2) = (zeros(DType::F32)?, zeros(DType::F32)?);
    let (mut w, mut s) = (zeros(DType::Bf16)?, zeros(DType::Bf16)?);
    let mask = Some(Threshold::default());
    let posterior = Posterior::free(theta[0].view(), log_sigma2[0].view());
    let divergence = Divergence { posterior, prior: Prior::LogUniform, centre: None, factor: 1.0 };

    let operands = Operands { w: w.view_mut(), s: s.view_mut() };
    device.prepare(Prepare { posterior, mask, operands })?;
    device.kl(Kl {
        divergence,
        mask,
        workspace: device.zeros(DType::F64, Kl::WORKSPACE)?.view_mut(),
        totals: device.zeros(DType::F64, [1, 2])?.view_mut(),
    })?;
    device.kl_backward(KlBackward {
        divergence,
        d_theta: Some(d_theta.view_mut()),
        d_spread: d_log_sigma2.view_mut(),
        accumulate: true,
    })?;
    device.update_posterior(UpdatePosterior {
        d_theta: d_theta.view(),
        d_log_sigma2: d_log_sigma2.view(),
        update: PosteriorStep {
            theta: parameter(&mut theta),
            log_sigma2: parameter(&mut log_sigma2),
            kl_weight: 1.0,
            mask,
            step: Step { rule: Rule::ADAM, learning_rate: 1e-3, index: 0 },
            operands: Some(Operands { w: w.view_mut(), s: s.view_mut() }),
        },
    })
}

/// What `sparse-vd train` launches.
fn default_run() -> Result<()> {
    let device = begin_case("default run", Precision::Bf16, CudaOptions::default())?;
    let data = Dataset::digits(Split::Train)?;
    let model = Sequential::mlp(&device, &[64, 300, 100, 10], 0)?;
    let mut trainer = Trainer::new(model, &data, TrainConfig::default())?;
    trainer.step()?;
    trainer.evaluate(&data)?;
    trainer
        .snapshot()
        .and_then(|snapshot| Sequential::from_snapshot(&device, &snapshot)?.summary())
        .map(drop)
}

fn main() -> Result<()> {
    gpu_sim::StandIn::install();
    sparse_vd::kernel_ptx().for_each(|ptx| println!("{}", json!({"kernel": ptx})));
    products("bf16, 128x128", Precision::Bf16, GpuPath::Large)?;
    products("bf16, 64x64", Precision::Bf16, GpuPath::Small)?;
    products("bf16, 32x32", Precision::Bf16, GpuPath::Tiny)?;
    products("f16, 128x128", Precision::F16, GpuPath::Large)?;
    products("tf32, 128x128", Precision::Tf32, GpuPath::Large)?;
    products("f32, 64x64", Precision::F32, GpuPath::Small)?;
    products("Hopper", Precision::Bf16, GpuPath::Hopper)?;
    convolution("conv, 128x128", GpuPath::Large, square(256, 3))?;
    convolution("conv, 64x64", GpuPath::Small, square(256, 3))?;
    convolution("conv of 20", GpuPath::Small, square(20, 5))?;
    convolution("conv of 50", GpuPath::Small, square(50, 5))?;
    convolution("depthwise", GpuPath::Small, Convolution { groups: 256, ..square(256, 3) })?;
    transposition()?;
    let linear = Convolution::linear(4096, 4096);
    pruned("sparse, 1", linear, 1)?;
    pruned("sparse, 16", linear, 16)?;
    pruned("sparse, 256", linear, 256)?;
    pruned("sparse conv", square(256, 3), 32)?;
    weight_passes()?;
    default_run()
}
