//! Untyped memory behind a tensor.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Result;
use crate::memory::{Claim, try_zeroed};

/// Whose memory an address points into. An op accepts only its own device's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// Ordinary memory, shared by the CPU and reference back ends.
    Host,
    /// A GPU's memory. Work is ordered only within a stream, so the stream is part of the place.
    Cuda {
        /// The GPU's number.
        ordinal: usize,
        /// The `CUstream` handle on which all work on this memory runs.
        stream: usize,
    },
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => write!(f, "host memory"),
            Self::Cuda { ordinal, stream } => write!(f, "cuda:{ordinal} (stream {stream:#x})"),
        }
    }
}

/// An allocation made by a back end.
///
/// # Safety
/// Until the buffer is dropped, `address` must point to `size` initialised bytes at `location`,
/// aligned to [`ALIGNMENT`], that nothing else uses.
pub unsafe trait Buffer: Send + Sync {
    /// Where the memory lives.
    fn location(&self) -> Location;
    /// The first byte.
    fn address(&self) -> u64;
    /// The size in bytes.
    fn size(&self) -> usize;
    /// Copies bytes in, after all queued work.
    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Copies bytes out, after all queued work.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;
}

/// The alignment of every buffer: a cache line, and the widest SIMD register.
pub const ALIGNMENT: usize = 64;

/// Zeroed host memory.
pub(crate) struct HostBuffer {
    bytes: Vec<u8>,
    /// Where `address` lies in `bytes`.
    start: usize,
    size: usize,
    address: u64,
    _claim: Claim,
}

impl HostBuffer {
    pub(crate) fn allocate(size: usize) -> Result<Box<dyn Buffer>> {
        // Large blocks all start alike within a page, so an op's streams would fight over the same
        // cache sets. Successive buffers start an odd number of cache lines apart.
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let skew =
            if size >= 1 << 16 { NEXT.fetch_add(5, Ordering::Relaxed) % 64 * ALIGNMENT } else { 0 };
        let mut bytes: Vec<u8> = try_zeroed(size.saturating_add(ALIGNMENT + skew))?;
        let base = bytes.as_mut_ptr().expose_provenance();
        let address = base.next_multiple_of(ALIGNMENT) + skew;
        Ok(Box::new(Self {
            bytes,
            start: address - base,
            size,
            address: address as u64,
            _claim: Claim::new(size)?,
        }))
    }
}

// SAFETY: `bytes` is never resized, and holds `size()` bytes after the aligned `address`.
unsafe impl Buffer for HostBuffer {
    fn location(&self) -> Location {
        Location::Host
    }

    fn address(&self) -> u64 {
        self.address
    }

    fn size(&self) -> usize {
        self.size
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.bytes[self.start + offset..][..bytes.len()].copy_from_slice(bytes);
        // The borrow above ends the earlier pointer's right to write, so expose a new one.
        self.bytes.as_mut_ptr().expose_provenance();
        Ok(())
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.bytes[self.start + offset..][..bytes.len()]);
        Ok(())
    }
}
