//! The PTX that the build has embedded: a unit for each kernel.

use flate2::bufread::DeflateDecoder;

/// One kernel. The name is unique within its module.
pub(super) struct Embedded {
    pub module: &'static str,
    pub name: &'static str,
    deflated: &'static [u8],
}

/// Empty if the build found no CUDA compiler.
pub(super) static KERNELS: &[Embedded] = include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

impl Embedded {
    pub(super) fn ptx(&self) -> String {
        std::io::read_to_string(DeflateDecoder::new(self.deflated)).expect("the build deflated it")
    }
}

/// The PTX of every kernel in this build; nothing if the build found no CUDA compiler.
pub fn kernel_ptx() -> impl Iterator<Item = String> {
    KERNELS.iter().map(Embedded::ptx)
}

/// A checksum of [`kernel_ptx`], which ties a report to the kernels that it was made with.
pub fn kernel_hash() -> Option<String> {
    let mut hasher = crc32fast::Hasher::new();
    kernel_ptx().for_each(|ptx| hasher.update(ptx.as_bytes()));
    cfg!(cuda_kernels).then(|| format!("{:08x}", hasher.finalize()))
}
