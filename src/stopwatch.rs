//! Wall time without the time that a GPU's driver spends compiling kernels.

use std::cell::Cell;
use std::time::{Duration, Instant};

thread_local! {
    static PAUSED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Runs `compile` with this thread's stopwatches stopped.
pub(crate) fn paused<T>(compile: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = compile();
    PAUSED.set(PAUSED.get() + started.elapsed());
    result
}

/// Measures wall time, less what its thread has waited for a GPU's kernels to be compiled. Read it
/// on the thread that started it.
///
/// ```
/// let stopwatch = sparse_vd::Stopwatch::start();
/// sparse_vd::Device::cpu()?.synchronize()?;
/// println!("{} s", stopwatch.seconds());
/// assert_eq!(stopwatch.compile_seconds(), 0.0);
/// # Ok::<(), sparse_vd::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch {
    started: Instant,
    paused_before: Duration,
}

impl Stopwatch {
    /// Starts from zero.
    pub fn start() -> Self {
        Self { started: Instant::now(), paused_before: PAUSED.get() }
    }

    /// The time so far.
    pub fn seconds(&self) -> f64 {
        self.started.elapsed().as_secs_f64() - self.compile_seconds()
    }

    /// The time that has been left out.
    pub fn compile_seconds(&self) -> f64 {
        PAUSED.get().saturating_sub(self.paused_before).as_secs_f64()
    }
}
