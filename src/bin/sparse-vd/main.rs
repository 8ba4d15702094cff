//! The `sparse-vd` program: argument parsing and printing over the library.

mod args;
mod bench;
mod check;
mod network;
mod output;
mod progress;
mod run_files;
mod source;
mod train;

use std::process::ExitCode;

use clap::Parser;
use sparse_vd::nn::Pruning;
use sparse_vd::{CpuOptions, CudaOptions, Device, Precision, Sequential, Split};

use args::{Cli, Command, Common, DeviceChoice, Eval};
use output::{Scorecard, note};
use source::Source;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let Cli { command, common } = Cli::parse();
    let outcome = match command {
        Command::Train(args) => train::run(&args, &common),
        Command::Eval(args) => eval(&args, &common),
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
        let gpu =
            CudaOptions { path: self.gpu_path, splits: self.split_k, graphs: !self.no_graphs };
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

fn eval(args: &Eval, common: &Common) -> Outcome {
    let test = Source { data: args.data.clone(), holdout: None }.split(Split::Test)?;
    let mut model = Sequential::load(&common.device_at_precision(None)?, &args.file)?;
    if args.data.is_none() && model.inputs() != test.inputs() {
        return Err(format!(
            "the model takes {} features, so it is not for the embedded digits; give --data",
            model.inputs()
        )
        .into());
    }
    if let Some(threshold) = args.threshold {
        model.set_pruning(Pruning { threshold, ..Pruning::default() });
    }
    Scorecard::new(model.evaluate(&test)?, &model, &test)?.print(common.json)
}
