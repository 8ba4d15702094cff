//! Opening a GPU, on the stand-in driver.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use crate::{expect, json, on_stand_in, program};

const SHORT_RUN: &str = "train --device cuda --epochs 1 --model mlp:8";

#[test]
#[cfg_attr(not(all(cuda_kernels, target_os = "linux")), ignore = "needs nvcc and Linux")]
fn an_unusable_gpu_is_an_error_when_asked_for_and_a_note_otherwise() {
    for (setting, words) in [
        (("GPU_SIM_COMPUTE", ""), "sees 0 GPU"),
        (("GPU_SIM_COMPUTE", "75"), "compute capability 7.5, but the kernels need 8.0"),
        (("GPU_SIM_DRIVER", "11080"), "supports CUDA 11.8, but the kernels need CUDA 12.0"),
    ] {
        expect(on_stand_in("train --device cuda", &[setting]), 1, words);
        assert_eq!(json(on_stand_in("train --epochs 1", &[setting]), words)["device"], "cpu");
    }
    expect(on_stand_in("bench", &[]), 1, "never timed");
    expect(on_stand_in("train --device cuda:2", &[]), 1, "no GPU 2");
    expect(
        on_stand_in("train --device cuda:0 --gpu-path hopper", &[]),
        1,
        "need compute capability 9.0",
    );
    assert_eq!(
        json(on_stand_in("train --gpu-path any --epochs 1 --model mlp:8", &[]), "passing over")["device"],
        "cuda:1"
    );
    expect(
        on_stand_in("train --device cuda --model mlp:3000,3000", &[("GPU_SIM_MEMORY", "30000000")]),
        1,
        "cuda:0 is out of memory",
    );
}

#[test]
#[cfg_attr(not(all(cuda_kernels, target_os = "linux")), ignore = "needs nvcc and Linux")]
fn a_driver_for_cuda_12_0_runs_the_kernels() {
    let report = json(on_stand_in(SHORT_RUN, &[("GPU_SIM_DRIVER", "12000")]), "CUDA 12.0");
    assert_eq!(report["device"], "cuda:0");
}

#[test]
#[cfg_attr(not(all(cuda_kernels, target_os = "linux")), ignore = "needs nvcc and Linux")]
fn compiling_is_announced_and_is_no_part_of_the_time() {
    let started = Instant::now();
    let report = json(on_stand_in(SHORT_RUN, &[("GPU_SIM_COMPILE_MS", "300")]), "is compiling");
    let compiling = report["compile_seconds"].as_f64().unwrap();
    assert!(compiling >= 4.0 * 0.3, "{report}");
    assert!(report["seconds"].as_f64().unwrap() + compiling < started.elapsed().as_secs_f64());
}

#[test]
#[cfg_attr(not(all(cuda_kernels, target_os = "linux")), ignore = "needs nvcc and Linux")]
fn the_variable_chooses_the_path_unless_the_flag_does() {
    let with = |path, flags: &str| {
        on_stand_in(&format!("{SHORT_RUN} {flags}"), &[("SPARSE_VD_GPU_PATH", path)])
    };
    expect(with("Hopper", ""), 1, "need compute capability 9.0");
    expect(with("hopper", "--gpu-path small"), 0, "");
    expect(with("fast", ""), 1, "SPARSE_VD_GPU_PATH is \"fast\", but must be one of portable");
}

#[test]
#[cfg_attr(not(all(cuda_kernels, target_os = "linux")), ignore = "needs nvcc and Linux")]
fn a_hopper_kernel_with_other_registers_is_refused() {
    let settings = [("GPU_SIM_COMPUTE", "90"), ("GPU_SIM_REGISTERS", "120")];
    let run = on_stand_in(&format!("{SHORT_RUN} --gpu-path hopper"), &settings);
    expect(run, 1, "120 registers a thread, but the Hopper kernels need");
}

#[test]
#[cfg_attr(not(all(cuda_kernels, target_os = "linux")), ignore = "needs nvcc and Linux")]
fn a_toolkits_stub_does_not_hide_the_driver() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name| folder.path().join(name);
    std::fs::write(file("stub.c"), "int cuInit(unsigned flags) { return 34; }").unwrap();
    let mut link = Command::new("cc");
    link.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "stub.c", "-o", "libcuda.so"]);
    assert!(link.current_dir(&folder).status().unwrap().success());
    let run_with_driver = |driver: &Path| {
        std::fs::copy(driver, file("libcuda.so.1")).unwrap();
        let mut command = program(".", SHORT_RUN);
        command.env("LD_LIBRARY_PATH", folder.path());
        command
    };
    assert_eq!(json(run_with_driver(gpu_sim::library_path()), "")["device"], "cuda:0");
    expect(run_with_driver(&file("libcuda.so")), 1, "toolkit's stub");
}
