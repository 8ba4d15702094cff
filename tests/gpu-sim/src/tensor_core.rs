//! The register layouts of `mma.sync` and `ldmatrix`, from the PTX ISA manual, and how tensor cores
//! add.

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

/// A tensor core's adder, as published experiments describe it (Fasi, Higham, Mikaitis and Pranesh,
/// 2021). It aligns a block of exact products and the running sum to the largest of them, drops the
/// bits that fall off each, and then truncates their total to an f32.
#[derive(Clone, Copy)]
pub(crate) struct Adder {
    /// The products that it adds at once.
    pub block: usize,
    /// The bits that it keeps after the largest addend's leading one.
    pub fraction_bits: i32,
}

impl Adder {
    /// Adds `left[k] · right[k]` over all `k` to eight sums.
    pub(crate) fn accumulate(self, sums: &mut [f32; 8], left: &[f64], right: &[[f64; 8]]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has the feature.
            return unsafe { self.accumulate_with_avx2(sums, left, right) };
        }
        self.add_blocks(sums, left, right);
    }

    /// The same arithmetic. It is half of the interpreter's work, so wider vectors pay.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn accumulate_with_avx2(self, sums: &mut [f32; 8], left: &[f64], right: &[[f64; 8]]) {
        self.add_blocks(sums, left, right);
    }

    #[inline(always)]
    fn add_blocks(self, sums: &mut [f32; 8], left: &[f64], right: &[[f64; 8]]) {
        const EXPONENT: u64 = 0x7FF << 52;
        let fraction = 0.5f64.powi(self.fraction_bits);
        for (left, right) in left.chunks(self.block).zip(right.chunks(self.block)) {
            let products = || left.iter().zip(right).map(|(a, row)| row.map(|b| a * b));
            let before = sums.map(f64::from);
            let mut largest = before.map(f64::abs);
            for addends in products() {
                for (largest, size) in largest.iter_mut().zip(addends.map(f64::abs)) {
                    *largest = if size > *largest { size } else { *largest };
                }
            }
            let unit = largest.map(|size| f64::from_bits(size.to_bits() & EXPONENT) * fraction);
            // Adding this rounds to a whole number of units. Doing so from just under half a unit
            // lower truncates, in steps that the compiler can vectorise.
            let shift =
                unit.map(|unit| if unit.is_finite() { 1.5 * unit / f64::EPSILON } else { 0.0 });
            let half = shift.map(|shift| shift * (f64::EPSILON / 3.0) * (1.0 - 1e-8));
            let mut total = [0.0; 8];
            for addends in products().chain([before]) {
                for j in 0..8 {
                    let size = addends[j].abs() - half[j] + shift[j] - shift[j];
                    total[j] += size.copysign(addends[j]);
                }
            }
            for (sum, total) in sums.iter_mut().zip(total) {
                *sum = round_toward_zero(total);
            }
        }
    }
}

impl MmaType {
    /// Ampere's and Ada's, which drop more than Hopper's.
    fn adder(self) -> Adder {
        Adder { block: 4 * self.values_per_register(), fraction_bits: 24 }
    }

    fn values_per_register(self) -> usize {
        if matches!(self, Self::Tf32) { 1 } else { 2 }
    }

    /// A register's values along the depth. A tf32 operand's low 13 bits are ignored.
    fn values(self, register: u64) -> [f64; 2] {
        match self {
            Self::Bf16 => unpack_bf16(register as u32).map(f64::from),
            Self::F16 => unpack_f16(register as u32).map(f64::from),
            Self::Tf32 => [f32::from_bits(register as u32 & !0x1FFF).into(), 0.0],
        }
    }

    /// `a·b + c`
    pub(crate) fn multiply(self, a: [&Lanes; 4], b: [&Lanes; 2], c: [&Lanes; 4]) -> [Lanes; 4] {
        let count = self.values_per_register();
        let (mut left, mut right) = ([[0.0; 16]; 16], [[0.0; 8]; 16]);
        let mut sums = [[0.0; 8]; 16];
        let place_of_sum = |i: usize, lane: usize| (lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2);
        for lane in 0..32 {
            let group = lane / 4;
            let depth = |half: usize| (half * 4 + lane % 4) * count;
            for (i, register) in a.iter().enumerate() {
                for (k, &value) in self.values(register[lane])[..count].iter().enumerate() {
                    left[group + i % 2 * 8][depth(i / 2) + k] = value;
                }
            }
            for (i, register) in b.iter().enumerate() {
                for (k, &value) in self.values(register[lane])[..count].iter().enumerate() {
                    right[depth(i) + k][group] = value;
                }
            }
            for (i, register) in c.iter().enumerate() {
                let (row, col) = place_of_sum(i, lane);
                sums[row][col] = f32::from_bits(register[lane] as u32);
            }
        }
        for (sums, left) in sums.iter_mut().zip(&left) {
            self.adder().accumulate(sums, &left[..8 * count], &right);
        }
        std::array::from_fn(|i| {
            std::array::from_fn(|lane| {
                let (row, col) = place_of_sum(i, lane);
                sums[row][col].to_bits().into()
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

#[cfg(test)]
mod tests {
    use super::MmaType;

    fn sum(before: f32, products: &[f64]) -> f32 {
        let mut sums = [before; 8];
        MmaType::Bf16.adder().accumulate(&mut sums, products, &[[1.0; 8]; 16]);
        sums[0]
    }

    #[test]
    fn each_addend_is_truncated_toward_zero_and_so_is_the_total() {
        let unit = 0.5f64.powi(24);
        assert_eq!(sum(1.0, &[0.99 * unit; 8]), 1.0);
        assert_eq!(sum(1.0, &[-0.99 * unit; 8]), 1.0);
        assert_eq!(sum(1.0, &[unit; 2]), 1.0 + f32::EPSILON);
        assert_eq!(sum(-1.0, &[-unit; 3]), -1.0 - f32::EPSILON);
        assert_eq!(sum(0.0, &[1.0, -1.0, 0.5 * unit]), 0.0);
        assert_eq!(sum(0.0, &[0.0; 16]), 0.0);
        assert_eq!(sum(1.0, &[f64::INFINITY]), f32::INFINITY);
        assert!(sum(1.0, &[f64::NAN]).is_nan() && sum(f32::NAN, &[1.0]).is_nan());
    }
}
