//! Prints what `scripts/check-sass` reads, as lines of JSON: every kernel's PTX, and the launches of
//! some cases. The stand-in driver prints those, in place of running them.

use std::num::NonZero;

use serde_json::json;
use sparse_vd::bench::Workload;
use sparse_vd::ops::{
    Divergence, Kl, KlBackward, Operands, Parameter, Posterior, PosteriorStep, Prepare, Prior,
    UpdatePosterior,
};
use sparse_vd::{
    CudaOptions, DType, Dataset, Device, Estimator, GpuPath, Precision, Result, Rule, Sequential,
    Split, Step, Tensor, Threshold, TrainConfig, Trainer,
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
    let divergence = Divergence { posterior, prior: Prior::LogUniform, factor: 1.0 };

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
    weight_passes()?;
    default_run()
}
