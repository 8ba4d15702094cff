//! Refusing what the host's memory cannot hold. A system that overcommits grants almost any
//! request, and kills the process once the pages are touched.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Error, Result};

/// Below this many bytes, the system is not asked.
const LARGE: usize = 1 << 26;

/// The bytes that this process could have, and those that it can still get.
fn limits() -> [usize; 2] {
    let Ok(mut system) = sysinfo::System::new() else { return [usize::MAX; 2] };
    system.refresh_memory();
    // A system that does not say what it has reports 0, and then panics if asked for its groups.
    if system.total_memory() == 0 {
        return [usize::MAX; 2];
    }
    let group = system
        .cgroup_limits()
        .map_or([u64::MAX; 2], |own| [own.total_memory, own.total_memory.saturating_sub(own.rss)]);
    let machine = [
        system.total_memory() + system.total_swap(),
        system.available_memory() + system.free_swap(),
    ];
    [0, 1].map(|which| group[which].min(machine[which]).try_into().unwrap_or(usize::MAX))
}

fn out_of_memory(bytes: usize) -> Error {
    Error::OutOfMemory { device: "the host".into(), bytes }
}

/// Fails, before any work, unless a job's peak memory is free.
#[cfg(feature = "models")]
pub(crate) fn require_free(job: std::fmt::Arguments<'_>, bytes: usize) -> Result<()> {
    // Reserving finds a limit on the process.
    let reserves = || {
        let mut room = Vec::<u8>::new();
        std::hint::black_box(room.try_reserve_exact(bytes).map(|()| room)).is_ok()
    };
    crate::error::require!(
        bytes < LARGE || bytes <= limits()[1] && reserves(),
        "{job} needs {:.1} GB of memory, which is more than is free; choose a smaller size",
        bytes as f64 / 1e9
    );
    Ok(())
}

/// A vector of zeros, or an error where `vec!` would abort or its pages could not all be had.
pub(crate) fn try_zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    let bytes = len.saturating_mul(size_of::<T>());
    if bytes >= LARGE && bytes > limits()[1] {
        return Err(out_of_memory(bytes));
    }
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| out_of_memory(bytes))
}

static CLAIMED: AtomicUsize = AtomicUsize::new(0);

/// A tensor's share of the memory. The system does not count its pages until they are touched, so
/// all claims together are held to what there is.
pub(crate) struct Claim(usize);

impl Claim {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let before = CLAIMED.fetch_add(bytes, Ordering::Relaxed);
        let claim = Self(bytes);
        let after = before.saturating_add(bytes);
        if after / LARGE > before / LARGE && after > limits()[0] {
            return Err(out_of_memory(bytes));
        }
        Ok(claim)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(self.0, Ordering::Relaxed);
    }
}
