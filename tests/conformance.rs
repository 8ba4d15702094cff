//! The conformance suite on this machine's hardware. What the machine lacks is reported as ignored.

mod common;

use libtest_mimic::{Arguments, Trial};
use sparse_vd::{
    CpuOptions, CudaOptions, Device, Error, GpuPath, Precision, SimdLevel, conformance,
};

fn trial(
    name: String,
    device: Option<Device>,
    test: impl FnOnce(&Device) + Send + 'static,
) -> Trial {
    let ignored = device.is_none();
    let run =
        move || device.map(|device| test(&device)).ok_or("this machine lacks the device".into());
    Trial::test(name, run).with_ignored_flag(ignored)
}

fn passes(group: &'static str) -> impl FnOnce(&Device) {
    move |device| {
        let cases = conformance::cases().into_iter().filter(|case| case.group() == group);
        let failures =
            cases.filter_map(|case| Some(format!("{}: {}", case.name(), case.run(device).err()?)));
        assert_eq!(failures.collect::<Vec<_>>(), [""; 0]);
    }
}

fn main() {
    let mut devices = Vec::new();
    for simd in [SimdLevel::Avx512, SimdLevel::Avx2, SimdLevel::Baseline] {
        let device = Device::cpu_with(CpuOptions { threads: Some(3), simd: Some(simd) });
        devices.push((format!("cpu_{simd:?}").to_lowercase(), device.ok()));
    }
    let opened = Device::cuda(0);
    // SAFETY: this only tries to load the driver library.
    let untestable = unsafe { cudarc::driver::sys::is_culib_present() } || !cfg!(cuda_kernels);
    let typed = matches!(opened, Err(Error::NoDriver));
    let no_driver = Trial::test("a_missing_driver_is_a_typed_error", move || {
        typed.then_some(()).ok_or("it is not".into())
    });
    let mut trials = vec![no_driver.with_ignored_flag(untestable)];
    // A GPU that is there but fails to open is a failure, not a reason to skip.
    let gpu = match opened {
        Err(Error::NoKernels | Error::NoDriver | Error::NoGpu { .. } | Error::GpuTooOld { .. }) => {
            None
        }
        opened => Some(opened.unwrap()),
    };
    for precision in Precision::ALL {
        devices.push((
            format!("gpu_{precision}"),
            gpu.as_ref().map(|gpu| gpu.with_precision(precision).unwrap()),
        ));
        let reference = Device::reference().with_precision(precision).ok();
        trials.push(trial(
            format!("reference_{precision}::known_values"),
            reference,
            passes("known_values"),
        ));
    }
    for path in [GpuPath::Tiny, GpuPath::Small, GpuPath::Large, GpuPath::Hopper] {
        let device = Device::cuda_with(0, CudaOptions { path, ..CudaOptions::default() });
        devices.push((
            format!("gpu_{path:?}").to_lowercase(),
            device.and_then(|gpu| gpu.with_precision(Precision::Bf16)).ok(),
        ));
    }
    let mut groups: Vec<_> = conformance::cases().iter().map(conformance::Case::group).collect();
    groups.dedup();
    for (name, device) in devices {
        trials.extend(
            groups
                .iter()
                .map(|group| trial(format!("{name}::{group}"), device.clone(), passes(group))),
        );
        trials.push(trial(
            format!("{name}::follows_the_training_curve"),
            device,
            common::assert_follows_the_cpu,
        ));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
