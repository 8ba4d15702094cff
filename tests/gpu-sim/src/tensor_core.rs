//! The register layouts of `mma.sync` and `ldmatrix`, from the PTX ISA manual.

use crate::Lanes;
use crate::alu::{round_toward_zero, unpack_bf16, unpack_f16};

#[derive(Clone, Copy)]
pub(crate) enum MmaType {
    /// m16n8k16
    Bf16,
    /// m16n8k16
    F16,
    /// m16n8k8
    Tf32,
}

impl MmaType {
    /// A register's values along the depth. A tf32 operand's low 13 bits are ignored.
    fn values(self, register: u64) -> [f64; 2] {
        match self {
            Self::Bf16 => unpack_bf16(register as u32).map(f64::from),
            Self::F16 => unpack_f16(register as u32).map(f64::from),
            Self::Tf32 => [f32::from_bits(register as u32 & !0x1FFF).into(), 0.0],
        }
    }

    /// `a·b + c`. Like the hardware's, the sum is rounded toward zero.
    pub(crate) fn multiply(self, a: [&Lanes; 4], b: [&Lanes; 2], c: [&Lanes; 4]) -> [Lanes; 4] {
        let (mut left, mut right) = ([[0.0; 16]; 16], [[0.0; 8]; 16]);
        for lane in 0..32 {
            let (group, depth) = (lane / 4, lane % 4 * 2);
            for (i, register) in a.iter().enumerate() {
                left[group + i % 2 * 8][depth + i / 2 * 8..][..2]
                    .copy_from_slice(&self.values(register[lane]));
            }
            for (i, register) in b.iter().enumerate() {
                [right[depth + i * 8][group], right[depth + i * 8 + 1][group]] =
                    self.values(register[lane]);
            }
        }
        let product = left.map(|row| {
            row.iter()
                .zip(&right)
                .fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|j| sums[j] + a * b[j]))
        });
        std::array::from_fn(|i| {
            std::array::from_fn(|lane| {
                let before = f64::from(f32::from_bits(c[i][lane] as u32));
                round_toward_zero(before + product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2])
                    .to_bits()
                    .into()
            })
        })
    }
}

/// Spreads one 8×8 matrix of 16-bit values over a warp.
pub(crate) fn distribute(rows: &[[u8; 16]], transposed: bool) -> Lanes {
    let element = |row: usize, col: usize| {
        let (row, col) = if transposed { (col, row) } else { (row, col) };
        u64::from(u16::from_le_bytes([rows[row][2 * col], rows[row][2 * col + 1]]))
    };
    std::array::from_fn(|lane| {
        element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16
    })
}
