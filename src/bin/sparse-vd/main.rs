//! The `sparse-vd` program: argument parsing and printing over the library.

mod args;
mod bench;
mod check;
mod network;
mod output;
mod posterior;
mod predict;
mod predictions;
mod progress;
mod prune;
mod run_files;
mod scorecard;
mod settings;
mod source;
mod splits;
mod train;
mod values;

use std::process::ExitCode;

use clap::Parser;
use sparse_vd::{CpuOptions, CudaOptions, Device, Precision};

use args::{Cli, Command, Common, DeviceChoice};
use output::note;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let Cli { command, common } = Cli::parse();
    let outcome = match command {
        Command::Train(args) => train::run(&args, &common),
        Command::Eval(args) => predict::eval(&args, &common),
        Command::Prune(args) => prune::run(&args, &common),
        Command::Predict(args) => predict::predict(&args, &common),
        Command::Laplace(args) => posterior::laplace(&args, &common),
        Command::Hmc(args) => posterior::hmc(&args, &common),
        Command::Bench(args) => bench::run(&args, &common),
        Command::Check { quick } => check::run(quick, &common),
    };
    match outcome.map_err(|error| error.downcast::<clap::Error>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Ok(usage)) => usage.exit(),
        Err(Err(error)) => {
            note!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

impl Common {
    /// The chosen device, at f32.
    fn open_device(&self) -> Outcome<Device> {
        let cpu =
            || Device::cpu_with(CpuOptions { threads: self.threads.map(usize::from), simd: None });
        let path = self.gpu_path.unwrap_or_default().resolve()?;
        let gpu = CudaOptions { path, splits: self.split_k, graphs: !self.no_graphs };
        Ok(match self.device {
            DeviceChoice::Cpu => cpu()?,
            DeviceChoice::Cuda(ordinal) => Device::cuda_with(ordinal, gpu)?,
            DeviceChoice::Auto => {
                Device::first_gpu(gpu, |reason| note!("note: passing over the GPU: {reason}"))
                    .map_or_else(cpu, Ok)?
            }
        })
    }

    /// The chosen device, at the precision asked for, or else the `earlier` one or the default.
    fn device_at_precision(&self, earlier: Option<Precision>) -> Outcome<Device> {
        let mut device = self.open_device()?;
        let offered = |precision| device.precisions().contains(&precision);
        let mut remark = "";
        match self.precision.or(earlier) {
            Some(precision) if offered(precision) => device = device.with_precision(precision)?,
            Some(precision) => {
                note!("note: {} has no {precision}, so it computes in f32", device.name())
            }
            None if offered(Precision::Bf16) => {
                device = device.with_precision(Precision::Bf16)?;
                remark = " (the default on a GPU; --precision f32 for full accuracy)";
            }
            None => {}
        }
        note!(
            "device: {} ({}), {}{remark}",
            device.name(),
            device.description(),
            device.precision()
        );
        Ok(device)
    }
}
