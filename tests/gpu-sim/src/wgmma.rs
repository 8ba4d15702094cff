//! One warp's 16 rows of a bf16 `wgmma`.
//!
//! It reads its operands when it starts and again when it is waited for, and they must not have
//! changed. Only then does it write its sums, so an earlier use of them gets a wrong result.

use crate::alu::unpack_bf16;
use crate::program::Register;
use crate::shared::Shared;
use crate::tensor_core::Adder;
use crate::tensor_map::swizzle;
use crate::{Fault, Lanes};

const HOPPER_ADDER: Adder = Adder { block: 16, fraction_bits: 25 };

#[derive(Clone)]
pub(crate) enum LeftOperand<T> {
    Registers([Register; 4]),
    Shared(T),
}

/// An operand in shared memory, and whether its rows run across the depth.
#[derive(Clone, Copy)]
pub(crate) struct Described<T> {
    pub descriptor: T,
    pub transposed: bool,
}

/// An instruction, with `T` the type of its run-time values: registers, or their contents.
#[derive(Clone)]
pub(crate) struct Wgmma<T> {
    pub sums: Vec<Register>,
    pub left: LeftOperand<Described<T>>,
    pub right: Described<T>,
    pub accumulate: T,
}

impl Described<u64> {
    /// `count` outputs from `first` on, by 16 of depth, as `values[depth][output]`.
    fn read(
        self,
        shared: &mut Shared,
        warp: usize,
        first: usize,
        count: usize,
    ) -> Result<Vec<f64>, Fault> {
        let [start, leading, stride] =
            [0, 16, 32].map(|shift| (self.descriptor >> shift & 0x3FFF) << 4);
        if self.descriptor >> 46 != 1 << 16 {
            return Err(
                "only descriptors with the 128-byte swizzle and no base offset are supported"
                    .into(),
            );
        }
        let mut values = vec![0.0; 16 * count];
        let (outputs, depths) = if self.transposed { (8, 1) } else { (1, 8) };
        for (i, k) in
            (0..count).step_by(outputs).flat_map(|i| (0..16).step_by(depths).map(move |k| (i, k)))
        {
            let (output, depth) = ((first + i) as u64, k as u64);
            let offset = if self.transposed {
                output / 64 * leading + depth / 8 * stride + depth % 8 * 128 + output % 64 * 2
            } else {
                output / 8 * stride + output % 8 * 128 + depth * 2
            };
            let chunk = shared.read_async(swizzle(start + offset, 128), warp)?;
            for (j, &pair) in chunk.as_chunks().0.iter().enumerate() {
                let at = if self.transposed { k * count + i + j } else { (k + j) * count + i };
                values[at] = unpack_bf16(u16::from_le_bytes(pair).into())[0].into();
            }
        }
        Ok(values)
    }
}

/// A wgmma in flight, with the values of its operands.
#[derive(Clone)]
pub(crate) struct Started {
    wgmma: Wgmma<u64>,
    operands: [Vec<f64>; 2],
}

impl Wgmma<Register> {
    pub(crate) fn start(
        &self,
        registers: &[Lanes],
        shared: &mut Shared,
        warp: usize,
    ) -> Result<Started, Fault> {
        let value = |operand: Described<Register>| Described {
            descriptor: registers[operand.descriptor][0],
            transposed: operand.transposed,
        };
        let left = match self.left {
            LeftOperand::Registers(registers) => LeftOperand::Registers(registers),
            LeftOperand::Shared(operand) => LeftOperand::Shared(value(operand)),
        };
        let wgmma = Wgmma {
            sums: self.sums.clone(),
            left,
            right: value(self.right),
            accumulate: registers[self.accumulate][0],
        };
        Ok(Started { operands: wgmma.operands(registers, shared, warp)?, wgmma })
    }
}

impl Wgmma<u64> {
    fn operands(
        &self,
        registers: &[Lanes],
        shared: &mut Shared,
        warp: usize,
    ) -> Result<[Vec<f64>; 2], Fault> {
        let left = match self.left {
            LeftOperand::Shared(operand) => operand.read(shared, warp, warp % 4 * 16, 16)?,
            LeftOperand::Registers(a) => Vec::from_iter((0..256).map(|at: usize| {
                let (depth, row) = (at / 16, at % 16);
                let pair = registers[a[depth / 8 * 2 + row / 8]][row % 8 * 4 + depth % 8 / 2];
                f64::from(unpack_bf16(pair as u32)[depth % 2])
            })),
        };
        Ok([left, self.right.read(shared, warp, 0, 2 * self.sums.len())?])
    }
}

impl Started {
    /// With `renamed`, the left operand's registers may have been reused.
    pub(crate) fn finish(
        self,
        registers: &mut [Lanes],
        shared: &mut Shared,
        warp: usize,
        renamed: bool,
    ) -> Result<(), Fault> {
        let (Self { wgmma, operands: [left, right] }, same) =
            (self, |a: &f64, b: &f64| a.to_bits() == b.to_bits());
        let now = wgmma.operands(registers, shared, warp)?;
        let kept = |before: &[f64], now: &[f64]| before.iter().zip(now).all(|(a, b)| same(a, b));
        if !(kept(&right, &now[1]) && (renamed || kept(&left, &now[0]))) {
            return Err("an operand changed while its wgmma was in flight".into());
        }
        let right = right.as_chunks::<8>().0;
        let blocks = wgmma.sums.len() / 4;
        // Four registers hold eight columns: two for the upper eight rows, and two for the lower.
        for (block, quad) in wgmma.sums.as_chunks::<4>().0.iter().enumerate() {
            let right: [_; 16] = std::array::from_fn(|depth| right[depth * blocks + block]);
            for row in 0..16 {
                let left: [_; 16] = std::array::from_fn(|depth| left[depth * 16 + row]);
                let place = |col: usize| (quad[row / 8 * 2 + col % 2], row % 8 * 4 + col / 2);
                let mut sums = std::array::from_fn(|col| {
                    let (register, lane) = place(col);
                    let before = f32::from_bits(registers[register][lane] as u32);
                    if wgmma.accumulate & 1 == 1 { before } else { 0.0 }
                });
                HOPPER_ADDER.accumulate(&mut sums, &left, &right);
                for (col, sum) in sums.into_iter().enumerate() {
                    let (register, lane) = place(col);
                    registers[register][lane] = sum.to_bits().into();
                }
            }
        }
        Ok(())
    }
}
