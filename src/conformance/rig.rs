//! Makes a case's operands on any device, and compares the outputs of two devices.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;

use super::Failure;
use crate::reference::Matrix;
use crate::{DType, Device, Precision, Result, Tensor, View, ViewMut};

/// Where an operand lies in its tensor. Whatever surrounds it is NaN, and must stay so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    /// It is the whole tensor, so a memory checker sees an overrun.
    Whole,
    /// Its rows are aligned, with a margin after each and after the last.
    Padded,
    /// Its rows also start one element late.
    Unaligned,
}

/// How close an output must come to the reference's.
#[derive(Clone, Copy, Debug)]
pub(super) enum Tolerance {
    /// Equal, element by element.
    Exact,
    /// Each element within `relative`·(|reference| + `floor`).
    Each { relative: f64, floor: f64 },
    /// A product's output, of size about 1. It is held norm-wise to the reference at f32, and more
    /// tightly to the reference on identically rounded operands.
    Product,
}

/// An operand inside its tensor.
pub(super) struct Slot {
    tensor: Tensor,
    shape: [usize; 2],
    first_col: usize,
}

impl Slot {
    pub(super) fn view(&self) -> View<'_> {
        self.tensor.view().block(0..self.shape[0], self.first_col..self.first_col + self.shape[1])
    }

    pub(super) fn view_mut(&mut self) -> ViewMut<'_> {
        self.tensor
            .view_mut()
            .block(0..self.shape[0], self.first_col..self.first_col + self.shape[1])
    }

    /// The operand's own coordinates for those in the tensor, if it covers them.
    fn inside(&self, row: usize, col: usize) -> Option<[usize; 2]> {
        let col = col.checked_sub(self.first_col)?;
        (row < self.shape[0] && col < self.shape[1]).then_some([row, col])
    }
}

struct Output {
    name: &'static str,
    values: Matrix,
    dtype: DType,
    tolerance: Tolerance,
}

/// One run of a case on one device. Every run draws the same values.
pub(super) struct Rig {
    pub device: Device,
    placement: Placement,
    random: Xoshiro256PlusPlus,
    outputs: Vec<Output>,
}

impl Rig {
    /// Runs a case on the device and on the reference, and compares what it collects.
    pub(super) fn compare(
        device: &Device,
        placement: Placement,
        case: impl Fn(&mut Self) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let run = |device: Device| {
            let random = Xoshiro256PlusPlus::seed_from_u64(0x5EED);
            let mut rig = Self { device, placement, random, outputs: Vec::new() };
            case(&mut rig).map(|()| rig.outputs)
        };
        let precision = device.precision();
        let outputs = run(device.clone())?;
        for (got, want) in outputs.iter().zip(run(Device::reference().with_precision(precision)?)?)
        {
            got.check(&want, if precision == Precision::F32 { 1e-5 } else { 5e-5 })?;
        }
        let is_product = |output: &&Output| matches!(output.tolerance, Tolerance::Product);
        if precision != Precision::F32 && outputs.iter().any(|output| is_product(&output)) {
            let exact = run(Device::reference())?;
            for (got, want) in
                outputs.iter().filter(is_product).zip(exact.iter().filter(is_product))
            {
                got.check(want, if precision == Precision::Tf32 { 3e-3 } else { 1.5e-2 })?;
            }
        }
        Ok(())
    }

    /// The element type of the products' operands.
    pub(super) fn dtype(&self) -> DType {
        self.device.precision().dtype()
    }

    /// That of the second product's own operands.
    pub(super) fn noise_dtype(&self) -> DType {
        self.device.precision().of_noise().dtype()
    }

    pub(super) fn normals(&mut self, shape: [usize; 2], deviation: f64) -> Matrix {
        Matrix::from_fn(shape, |_, _| deviation * self.random.sample::<f64, _>(StandardNormal))
    }

    pub(super) fn integers(&mut self, shape: [usize; 2], range: std::ops::Range<i32>) -> Matrix {
        Matrix::from_fn(shape, |_, _| self.random.random_range(range.clone()).into())
    }

    pub(super) fn place(&self, dtype: DType, values: &Matrix) -> Result<Slot> {
        let shape @ [rows, cols] = values.shape();
        let first_col = usize::from(self.placement == Placement::Unaligned);
        let outer = if self.placement == Placement::Whole { shape } else { [rows + 1, cols + 17] };
        let mut slot = Slot { tensor: self.device.zeros(dtype, outer)?, shape, first_col };
        let all =
            Matrix::from_fn(outer, |i, j| slot.inside(i, j).map_or(f64::NAN, |at| values[at]));
        slot.tensor.write(all.values())?;
        Ok(slot)
    }

    /// An output, which starts as NaN.
    pub(super) fn blank(&self, dtype: DType, shape: [usize; 2]) -> Result<Slot> {
        self.place(dtype, &Matrix::from_fn(shape, |_, _| f64::NAN))
    }

    pub(super) fn collect(
        &mut self,
        name: &'static str,
        slot: &Slot,
        tolerance: Tolerance,
    ) -> Result<(), Failure> {
        let all = slot.tensor.to_vec::<f64>()?;
        let width = slot.tensor.shape()[1];
        let stray = |(at, value): &(usize, &f64)| {
            !value.is_nan() && slot.inside(at / width, at % width).is_none()
        };
        if let Some((at, _)) = all.iter().enumerate().find(stray) {
            return Err(Failure::Mismatch(format!(
                "`{name}` was overrun at [{}, {}]",
                at / width,
                at % width
            )));
        }
        let values = Matrix::from_fn(slot.shape, |i, j| all[i * width + j + slot.first_col]);
        self.outputs.push(Output { name, values, dtype: slot.tensor.dtype(), tolerance });
        Ok(())
    }
}

fn root_mean_square(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len().max(1) as f64;
    (values.map(|value| value * value).sum::<f64>() / count).sqrt()
}

impl Output {
    fn check(&self, reference: &Self, norm_wise: f64) -> Result<(), Failure> {
        let got = self.values.values();
        let want = reference.values.values();
        // Two values that differ by nothing much can still round to neighbours in 16 bits.
        let (storage, smallest) = match self.dtype {
            DType::Bf16 => (f64::from(half::bf16::EPSILON), 0.0),
            DType::F16 => (half::f16::EPSILON.into(), half::f16::MIN_POSITIVE.into()),
            _ => (0.0, 0.0),
        };
        let (relative, floor) = match self.tolerance {
            Tolerance::Exact => (0.0, 0.0),
            Tolerance::Each { relative, floor } => (relative.max(storage), floor.max(smallest)),
            Tolerance::Product => {
                // The floor keeps a lone output that happens to cancel from setting the scale.
                let bound = norm_wise.max(storage / 4.0);
                let scale = root_mean_square(want.iter().copied()).max(0.25);
                let error =
                    root_mean_square(got.iter().zip(want).map(|(got, want)| got - want)) / scale;
                if error > bound {
                    let name = self.name;
                    return Err(Failure::Mismatch(format!(
                        "`{name}` is off by {error:.1e} norm-wise, past {bound:.1e}"
                    )));
                }
                (8.0 * bound, scale)
            }
        };
        super::expect_close(self.name, got, want, self.values.shape()[1], |want| {
            relative * (want.abs() + floor)
        })
    }
}
