//! Putting the stand-in driver in place of the real one.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, OnceLock};

use libloading::Library;
use serde_json::Value;

use crate::Traffic;

/// The stand-in driver, for a child process's `LD_PRELOAD`. Cargo builds it, and says where.
pub fn library_path() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut build = Command::new(env!("CARGO"));
        build.args(["build", "--locked", "--quiet", "--message-format=json-render-diagnostics"]);
        let output = build.current_dir(env!("CARGO_MANIFEST_DIR")).output().expect("cargo runs");
        let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
        let files =
            messages.flatten().filter_map(|message| message["filenames"].as_array().cloned());
        let mut paths = files.flatten().filter_map(|file| file.as_str().map(PathBuf::from));
        let found = paths.find(|path| path.ends_with(libloading::library_filename("gpu_sim")));
        found.unwrap_or_else(|| panic!("no stand-in: {}", String::from_utf8_lossy(&output.stderr)))
    });
    &BUILT
}

/// Calls to the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counters {
    /// Allocations, frees, copies, waits, and instantiations of graphs.
    pub host_calls: u64,
    /// Launches of a kernel or of a whole graph.
    pub launches: u64,
    /// The kernels that those ran.
    pub kernels: u64,
    /// The kernels of graphs that ran before an earlier one, as they did not have to wait for it.
    pub overtakings: u64,
}

/// The stand-in driver, loaded into this process.
pub struct StandIn(Library);

impl StandIn {
    /// Makes every later request for `libcuda.so` get the stand-in.
    pub fn install() -> &'static Self {
        static LOADED: OnceLock<StandIn> = OnceLock::new();
        // SAFETY: it is this crate, which has no initialisers.
        let load = || unsafe { Library::new(library_path()) };
        LOADED.get_or_init(|| Self(load().expect("cargo builds the stand-in")))
    }

    /// What this thread has asked of the driver.
    pub fn counters(&self) -> Counters {
        // SAFETY: the driver module exports it with this type.
        unsafe { self.export::<extern "C" fn() -> Counters>("gpu_sim_counters")() }
    }

    /// How many different kernels this process has run to their end.
    pub fn launched_kernels(&self) -> usize {
        // SAFETY: the driver module exports it with this type.
        unsafe { self.export::<extern "C" fn() -> usize>("gpu_sim_launched_kernels")() }
    }

    /// A stream's traffic since the last call. The first call starts the counting.
    ///
    /// # Safety
    /// `stream` must be the handle of a live stream.
    pub unsafe fn take_traffic(&self, stream: usize) -> Traffic {
        // SAFETY: the driver module exports it with this type, and the caller's promise.
        unsafe {
            self.export::<unsafe extern "C" fn(usize) -> Traffic>("gpu_sim_take_traffic")(stream)
        }
    }

    unsafe fn export<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the caller names the export's type.
        *unsafe { self.0.get(name) }.expect("the stand-in exports it")
    }
}
