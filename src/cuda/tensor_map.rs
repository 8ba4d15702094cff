//! Tensor maps, through which Hopper's copy engine reads and writes bf16 matrices.

use cudarc::driver::sys::{self, CUtensorMap};
use cudarc::driver::sys::{
    CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion,
    CUtensorMapSwizzle,
};

use super::driver::failed;
use super::params::Matrix;
use crate::{DType, Result};

type Map = [u64; 16];

/// Whether the first is there, and both that are there pass the test.
fn all([first, second]: &[Matrix; 2], test: impl Fn(&Matrix) -> bool) -> bool {
    test(first) && (second.rows == 0 || test(second))
}

/// The driver's limits on a map.
pub(super) fn can_read(pair: &[Matrix; 2]) -> bool {
    all(pair, |matrix| matrix.aligned != 0)
}

/// Rows must also end on a whole 16 bytes, so that no store shares them with a neighbour.
pub(super) fn can_write(pair: &[Matrix; 2]) -> bool {
    can_read(pair)
        && all(pair, |matrix| matrix.dtype == DType::Bf16 as u32 && matrix.cols.is_multiple_of(8))
}

/// Boxes of 64×64 with the 128-byte swizzle, and zeros past the edges.
pub(super) fn of_operands(pair: &[Matrix; 2]) -> Result<[Map; 2]> {
    let map = |matrix| encode(matrix, [64, 64], CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B);
    Ok([map(&pair[0])?, map(&pair[1])?])
}

/// Boxes of 16 rows by 32 columns with the 64-byte swizzle.
pub(super) fn of_outputs(pair: &[Matrix; 2]) -> Result<[Map; 2]> {
    let map = |matrix| encode(matrix, [32, 16], CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B);
    Ok([map(&pair[0])?, map(&pair[1])?])
}

/// `boxed` is columns, then rows. The context must be current.
fn encode(matrix: &Matrix, boxed: [u32; 2], swizzle: CUtensorMapSwizzle) -> Result<Map> {
    if matrix.rows == 0 {
        return Ok(Map::default());
    }
    let mut map = CUtensorMap { opaque: [0; 16] };
    let sizes = [matrix.cols, matrix.rows].map(u64::from);
    // SAFETY: each array has the entries that a map of rank 2 needs. No device memory is touched.
    let result = unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            2,
            std::ptr::without_provenance_mut(matrix.data as usize),
            sizes.as_ptr(),
            &matrix.pitch,
            boxed.as_ptr(),
            [1, 1].as_ptr(),
            CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    result.result().map(|()| map.opaque).map_err(failed("describe a matrix to the copy engine"))
}
