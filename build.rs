//! Compiles the CUDA kernels to PTX. Without a CUDA compiler, the crate builds its CPU back ends.

use std::env;
use std::error::Error;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use flate2::Compression;
use flate2::read::DeflateEncoder;

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

/// Each module's name, source and extra flags.
const MODULES: [(&str, &str, &[&str]); 20] = [
    ("hopper", "hopper.cu", &[]),
    ("portable_f32", "portable.cu", &["-DPRECISION=F32", "-DNO_LARGE_TILES"]),
    ("portable_tf32", "portable.cu", &["-DPRECISION=Tf32"]),
    ("portable_bf16", "portable.cu", &["-DPRECISION=Bf16"]),
    ("portable_f16", "portable.cu", &["-DPRECISION=F16"]),
    ("convolution_f32", "convolution.cu", &["-DPRECISION=F32", "-DNO_LARGE_TILES"]),
    ("convolution_tf32", "convolution.cu", &["-DPRECISION=Tf32", "-DNO_LARGE_TILES"]),
    ("convolution_bf16", "convolution.cu", &["-DPRECISION=Bf16"]),
    ("convolution_f16", "convolution.cu", &["-DPRECISION=F16"]),
    ("narrow_f32", "narrow.cu", &["-DPRECISION=F32"]),
    ("narrow_tf32", "narrow.cu", &["-DPRECISION=Tf32"]),
    ("narrow_bf16", "narrow.cu", &["-DPRECISION=Bf16"]),
    ("narrow_f16", "narrow.cu", &["-DPRECISION=F16"]),
    ("per_example", "per_example.cu", &[]),
    ("weights", "weights.cu", &[]),
    ("units", "units.cu", &[]),
    ("sparse", "sparse.cu", &[]),
    ("sparse_layer", "sparse_layer.cu", &[]),
    ("transpose", "transpose.cu", &[]),
    ("batch", "batch.cu", &[]),
];

/// nvcc stamps PTX with its own version, which older drivers refuse. The kernels need only this
/// one, from CUDA 12.0, and `scripts/check-sass` holds them to it.
const PTX_VERSION: &str = ".version 8.0";

fn main() -> Outcome {
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rustc-check-cfg=cfg(cuda_kernels)");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let built = match variable("NVCC") {
        Some(nvcc) if nvcc.is_empty() => Err("NVCC is empty".into()),
        Some(nvcc) => Ok(compile(Path::new(&nvcc), &out)
            .inspect_err(|log| eprintln!("{log}"))
            .map_err(|_| "NVCC cannot compile the kernels")?),
        None => find_nvcc().ok_or("no nvcc was found".into()).and_then(|nvcc| compile(&nvcc, &out)),
    };
    let mut reason = String::new();
    let table = built.unwrap_or_else(|log| {
        reason = log.to_string().lines().next().unwrap_or_default().into();
        println!("cargo::warning=building without GPU support ({reason}); set NVCC to add it");
        String::new()
    });
    if !table.is_empty() {
        println!("cargo::rustc-cfg=cuda_kernels");
    }
    println!("cargo::rustc-env=SPARSE_VD_WHY_NO_KERNELS={reason}");
    Ok(std::fs::write(out.join("kernels.rs"), format!("&[{table}]"))?)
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

/// Returns the entries of the table in `src/cuda/ptx.rs`.
fn compile(nvcc: &Path, out: &Path) -> Outcome<String> {
    // nvcc finds its headers beside its own path, so a link to it must be resolved.
    let linked = nvcc.is_symlink().then(|| nvcc.canonicalize().ok()).flatten();
    let nvcc =
        linked.as_deref().filter(|real| real.file_name() == nvcc.file_name()).unwrap_or(nvcc);
    println!("cargo::rustc-env=SPARSE_VD_NVCC={}", nvcc.display());
    let compile_module = |(module, source, flags): (&str, &str, &[&str])| {
        let architecture = if module == "hopper" { "compute_90a" } else { "compute_80" };
        let ptx = out.join(format!("{module}.ptx"));
        // The host's compiler only preprocesses, so any version will do.
        run(Command::new(nvcc)
            .args(["--ptx", "--std=c++17", "-allow-unsupported-compiler", "-arch", architecture])
            .args(flags)
            .arg(Path::new("kernels").join(source))
            .arg("-o")
            .arg(&ptx))?;
        embed_each_kernel(module, &std::fs::read_to_string(ptx)?, out)
    };
    let table = std::thread::scope(|scope| {
        let jobs = MODULES.map(|module| scope.spawn(move || compile_module(module)));
        let finished = jobs.map(|job| job.join().map_err(|_| "a compiler thread panicked")?);
        finished.into_iter().collect::<Outcome<String>>()
    })?;
    if env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        link_driver_alias(out)?;
    }
    Ok(table)
}

fn run(command: &mut Command) -> Outcome {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|error| format!("{program} did not start: {error}"))?;
    let log = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        return Err(format!("{program} failed: {log}").into());
    }
    log.lines().for_each(|line| println!("cargo::warning={line}"));
    Ok(())
}

/// Makes each kernel a compressed unit of its own, so that a driver compiles only those that run.
fn embed_each_kernel(module: &str, ptx: &str, out: &Path) -> Outcome<String> {
    const ENTRY: &str = "\n.visible .entry ";
    // This hint is newer than the version that the kernels are stamped with.
    let ptx: String =
        ptx.split_inclusive('\n').filter(|line| !line.contains("used_bytes_mask")).collect();
    let mut parts = ptx.split(ENTRY);
    let header = parts.next().unwrap_or_default();
    let stamp = header.lines().find(|line| line.starts_with(".version")).ok_or("no PTX version")?;
    let header = header.replace(stamp, PTX_VERSION);
    let mut table = String::new();
    for kernel in parts {
        let (name, _) = kernel.split_once('(').ok_or("a kernel has no parameters")?;
        let text = format!("{header}{ENTRY}{kernel}");
        let path = out.join(format!("{module}.{name}.deflate"));
        let mut compressed = DeflateEncoder::new(text.as_bytes(), Compression::new(3));
        std::io::copy(&mut compressed, &mut File::create(&path)?)?;
        table += &format!(
            "Embedded {{ module: {module:?}, name: {name:?}, deflated: include_bytes!({path:?}) }},"
        );
    }
    Ok(table)
}

/// An empty library, named `libcuda.so`, that passes every lookup on to `libcuda.so.1`. See
/// `src/cuda/driver.rs`.
fn link_driver_alias(out: &Path) -> Outcome {
    run(cc::Build::new()
        .try_get_compiler()?
        .to_command()
        .args(["-shared", "-nostdlib", "-Wl,-soname,libcuda.so", "-Wl,--filter,libcuda.so.1"])
        .args(["-x", "c", "/dev/null", "-o"])
        .arg(out.join("driver_alias")))
}
