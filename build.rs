//! Compiles the CUDA kernels to PTX. Without a CUDA compiler, the crate builds its CPU back ends.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use flate2::Compression;
use flate2::read::DeflateEncoder;

/// Each PTX module's name, source and extra flags. A process loads only those that it uses.
const MODULES: [(&str, &str, &[&str]); 14] = [
    ("hopper", "hopper.cu", &[]),
    ("portable_f32", "portable.cu", &["-DPRECISION=F32", "-DSMALL_TILES_ONLY"]),
    ("portable_tf32", "portable.cu", &["-DPRECISION=Tf32"]),
    ("portable_bf16", "portable.cu", &["-DPRECISION=Bf16"]),
    ("portable_f16", "portable.cu", &["-DPRECISION=F16"]),
    ("convolution_f32", "convolution.cu", &["-DPRECISION=F32"]),
    ("convolution_tf32", "convolution.cu", &["-DPRECISION=Tf32"]),
    ("convolution_bf16", "convolution.cu", &["-DPRECISION=Bf16"]),
    ("convolution_f16", "convolution.cu", &["-DPRECISION=F16"]),
    ("per_example", "per_example.cu", &[]),
    ("weights", "weights.cu", &[]),
    ("units", "units.cu", &[]),
    ("sparse", "sparse.cu", &[]),
    ("batch", "batch.cu", &[]),
];

fn main() -> Result<(), String> {
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rustc-check-cfg=cfg(cuda_kernels)");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    // A module that has been renamed must not linger for the scripts that read this folder.
    std::fs::remove_dir_all(&out)
        .and_then(|()| std::fs::create_dir(&out))
        .map_err(|error| error.to_string())?;
    let chosen = variable("NVCC");
    let built = match &chosen {
        Some(nvcc) if nvcc.is_empty() => Err("NVCC is empty".into()),
        Some(nvcc) => Ok(compile(Path::new(nvcc), &out)
            .inspect_err(|log| eprintln!("{log}"))
            .map_err(|_| "NVCC cannot compile the kernels")?),
        None => find_nvcc().ok_or("no nvcc was found".into()).and_then(|nvcc| compile(&nvcc, &out)),
    };
    match built {
        Ok(()) => println!("cargo::rustc-cfg=cuda_kernels"),
        Err(reason) => {
            let reason = reason.lines().next().unwrap_or_default();
            println!("cargo::warning=building without GPU support ({reason}); set NVCC to add it");
            for (name, ..) in MODULES {
                std::fs::write(out.join(format!("{name}.ptx.deflate")), "")
                    .map_err(|error| error.to_string())?;
            }
        }
    }
    Ok(())
}

fn variable(name: &str) -> Option<OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name)
}

fn find_nvcc() -> Option<PathBuf> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable);
    // PATH is not watched: it differs between shells, and every change would rebuild the crate.
    let path = env::var_os("PATH").unwrap_or_default();
    // The last is where `scripts/test` installs one.
    let usual = ["/usr/local/cuda/bin", "/opt/cuda/bin", "target/cuda/nvidia/cu13/bin"];
    toolkits
        .map(|toolkit| Path::new(&toolkit).join("bin"))
        .chain(env::split_paths(&path))
        .chain(usual.map(PathBuf::from))
        .map(|folder| folder.join(format!("nvcc{}", env::consts::EXE_SUFFIX)))
        .find(|nvcc| nvcc.is_file())
}

fn compile(nvcc: &Path, out: &Path) -> Result<(), String> {
    // nvcc finds its headers beside its own path, so a link to it must be resolved.
    let linked = nvcc.is_symlink().then(|| nvcc.canonicalize().ok()).flatten();
    let nvcc =
        linked.as_deref().filter(|real| real.file_name() == nvcc.file_name()).unwrap_or(nvcc);
    println!("cargo::rustc-env=SPARSE_VD_NVCC={}", nvcc.display());
    let one = |(name, source, flags): (&str, &str, &[&str])| {
        let output = Command::new(nvcc)
            .args([
                "--ptx",
                if name == "hopper" { "-arch=compute_90a" } else { "-arch=compute_80" },
                "--std=c++17",
            ])
            .args(flags)
            .arg(Path::new("kernels").join(source))
            .arg("-o")
            .arg(out.join(format!("{name}.ptx")))
            .output()
            .map_err(|error| format!("{} did not start: {error}", nvcc.display()))?;
        let log = String::from_utf8_lossy(&output.stderr);
        if !output.status.success() {
            return Err(format!("{} failed: {log}", nvcc.display()));
        }
        log.lines().for_each(|line| println!("cargo::warning={line}"));
        deflate(&out.join(format!("{name}.ptx"))).map_err(|error| error.to_string())
    };
    std::thread::scope(|scope| {
        let jobs = MODULES.map(|module| scope.spawn(move || one(module)));
        jobs.into_iter().try_for_each(|job| job.join().map_err(|_| "a compiler thread panicked")?)
    })
}

/// PTX is text of several megabytes, and shrinks to a fifth.
fn deflate(ptx: &Path) -> std::io::Result<()> {
    let mut compressed = DeflateEncoder::new(File::open(ptx)?, Compression::new(3));
    std::io::copy(&mut compressed, &mut File::create(ptx.with_extension("ptx.deflate"))?).map(drop)
}
