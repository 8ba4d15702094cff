//! Element types.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements. The discriminants are shared with the CUDA kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DType {
    /// Parameters, gradients, optimiser state, and operands unless the precision is bf16.
    F32 = 0,
    /// Operands and activations at [`Precision::Bf16`](crate::Precision::Bf16).
    Bf16 = 1,
    /// Raw pixels.
    U8 = 2,
    /// Labels and row numbers.
    U32 = 3,
    /// Sums over many values.
    F64 = 4,
    /// Means, activations and their gradients at [`Precision::F16`](crate::Precision::F16).
    F16 = 5,
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::U32 => 4,
            Self::F64 => 8,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tensors can hold.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// This type's run-time tag.
    const DTYPE: DType;
    /// The exact value.
    fn to_f64(self) -> f64;
    /// The nearest float, or the integer that `as` gives.
    fn from_f64(value: f64) -> Self;
}

macro_rules! element {
    ($type:ty, $dtype:ident, $from:expr) => {
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            fn to_f64(self) -> f64 {
                self.into()
            }
            fn from_f64(value: f64) -> Self {
                $from(value)
            }
        }
    };
}
element!(f32, F32, |value| value as f32);
element!(bf16, Bf16, |value| bf16::from_f32(value as f32));
element!(f16, F16, |value| f16::from_f32(value as f32));
element!(u8, U8, |value| value as u8);
element!(u32, U32, |value| value as u32);
element!(f64, F64, std::convert::identity);

/// Evaluates the body with `$T` standing for the Rust type of a [`DType`].
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::tensor::with_element!(@each $dtype, $T, $body,
            F32 f32, Bf16 half::bf16, F16 half::f16, U8 u8, U32 u32, F64 f64)
    };
    (@each $dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),+) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $type;
                $body
            })+
        }
    };
}
pub(crate) use with_element;
