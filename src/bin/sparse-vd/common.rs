//! The flags that every command takes, and the device that they choose.

use std::num::NonZero;
use std::str::FromStr;

use clap::{Args, value_parser};
use sparse_vd::{CpuOptions, CudaOptions, Device, GpuPath, Precision};

use crate::outcome::Outcome;
use crate::output::note;

#[derive(Debug, Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, global = true, default_value = "auto")]
    pub device: DeviceChoice,
    /// The precision of the matrix products [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long, global = true, ignore_case = true)]
    pub precision: Option<Precision>,
    /// CPU threads; they never change a result [default: all cores]
    #[arg(long, global = true, value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Which kernels may run a GPU's matrix products [default: SPARSE_VD_GPU_PATH, or portable]
    #[arg(long, global = true, value_name = "PATH", ignore_case = true)]
    pub gpu_path: Option<GpuPath>,
    /// Cut the depth of a GPU's products into this many parts [default: by shape]
    #[arg(long, global = true, value_name = "PARTS")]
    pub split_k: Option<NonZero<usize>>,
    /// Launch a GPU's kernels one by one, not as a CUDA graph per step
    #[arg(long, global = true)]
    pub no_graphs: bool,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other => {
                let ordinal = other.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
                ordinal.map(Self::Cuda).ok_or("expected auto, cpu, cuda or cuda:N")
            }
        }
    }
}

impl Common {
    /// The chosen device, at f32.
    pub fn open_device(&self) -> Outcome<Device> {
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
    pub fn device_at_precision(&self, earlier: Option<Precision>) -> Outcome<Device> {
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
