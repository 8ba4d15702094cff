//! The user's choice of kernels.

use crate::{Error, Result};

/// The variable that chooses for [`GpuPath::Environment`].
const VARIABLE: &str = "SPARSE_VD_GPU_PATH";

/// Which kernels may run a GPU's matrix products.
///
/// A product that the chosen kernels cannot do falls back to the best portable ones: Hopper's need
/// bf16 and rows aligned to 16 bytes, and there are no large tiles at f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum GpuPath {
    /// The one that the variable `SPARSE_VD_GPU_PATH` names, or else `Portable`
    #[default]
    #[cfg_attr(feature = "cli", value(skip))]
    Environment,
    /// The best mma.sync kernel for each shape
    Portable,
    /// The best kernel for each shape, Hopper's included (compute 9.0)
    Any,
    /// Always mma.sync, with 32x32 tiles
    Tiny,
    /// Always mma.sync, with 64x64 tiles
    Small,
    /// Always mma.sync, with 128x128 tiles
    Large,
    /// Always wgmma and TMA (compute 9.0)
    Hopper,
}

impl GpuPath {
    pub(super) const NAMED: [Self; 6] =
        [Self::Portable, Self::Any, Self::Tiny, Self::Small, Self::Large, Self::Hopper];

    /// The path itself, or for `Environment` the one that it stands for now.
    pub fn resolve(self) -> Result<Self> {
        if self != Self::Environment {
            return Ok(self);
        }
        let Some(value) = std::env::var_os(VARIABLE).filter(|value| !value.is_empty()) else {
            return Ok(Self::Portable);
        };
        let name = |path: &Self| format!("{path:?}").to_lowercase();
        Self::NAMED.into_iter().find(|path| value.eq_ignore_ascii_case(name(path))).ok_or_else(
            || {
                let names = Self::NAMED.each_ref().map(name).join(", ");
                Error::Invalid(format!("{VARIABLE} is {value:?}, but must be one of {names}"))
            },
        )
    }

    pub(super) fn allows_hopper(self) -> bool {
        matches!(self, Self::Any | Self::Hopper)
    }
}
