//! Channels-first copies of channels-last operands, for the kernels that need them.

use crate::cpu::Cpu;
use crate::ops::{Convolution, Flipout, Sampled, TransposeRows};
use crate::{Result, View, ViewMut};

/// The channels and pixels in each row of a convolution's three kinds of matrix.
#[derive(Clone, Copy)]
pub(super) struct RowShapes {
    pub input: [usize; 2],
    pub output: [usize; 2],
    pub weights: [usize; 2],
}

impl RowShapes {
    pub(super) fn of(convolution: Convolution) -> Self {
        let [channels, height, width] = convolution.input;
        Self {
            input: [channels, height * width],
            output: [convolution.out_channels, convolution.positions()],
            weights: [channels / convolution.groups, convolution.window.taps()],
        }
    }
}

/// A matrix with its channels first, which stands in for one that has them last.
pub(super) struct Turned {
    values: Vec<f32>,
    rows: usize,
    row_shape: [usize; 2],
}

impl Turned {
    pub(super) fn room(rows: usize, row_shape @ [channels, pixels]: [usize; 2]) -> Result<Self> {
        Ok(Self { values: crate::memory::try_zeroed(rows * channels * pixels)?, rows, row_shape })
    }

    pub(super) fn copy_of(
        cpu: &Cpu,
        from: View<'_>,
        row_shape @ [channels, pixels]: [usize; 2],
    ) -> Result<Self> {
        let mut turned = Self::room(from.height(), row_shape)?;
        cpu.run_transpose_rows(TransposeRows {
            shape: [pixels, channels],
            from,
            to: turned.view_mut(),
        })?;
        Ok(turned)
    }

    /// For an output, whose values matter only if the op adds to them.
    pub(super) fn for_output(
        cpu: &Cpu,
        out: &ViewMut<'_>,
        row_shape: [usize; 2],
        accumulate: bool,
    ) -> Result<Self> {
        if accumulate {
            Self::copy_of(cpu, out.view(), row_shape)
        } else {
            Self::room(out.height(), row_shape)
        }
    }

    fn width(&self) -> usize {
        self.row_shape.iter().product()
    }

    pub(super) fn view(&self) -> View<'_> {
        View::with_pitch(&self.values, [self.rows, self.width()], self.width())
    }

    pub(super) fn view_mut(&mut self) -> ViewMut<'_> {
        let width = self.width();
        ViewMut::with_pitch(&mut self.values, [self.rows, width], width)
    }

    pub(super) fn turn_back(&self, cpu: &Cpu, to: ViewMut<'_>) -> Result<()> {
        cpu.run_transpose_rows(TransposeRows { shape: self.row_shape, from: self.view(), to })
    }
}

/// The operands of a backward op's noise, turned.
pub(super) struct TurnedNoise<'a> {
    original: Sampled<'a>,
    r: Option<Turned>,
    delta: Option<Turned>,
    weight_r: Option<Turned>,
}

impl<'a> TurnedNoise<'a> {
    pub(super) fn of(cpu: &Cpu, original: Sampled<'a>, shapes: RowShapes) -> Result<Self> {
        let mut noise = Self { original, r: None, delta: None, weight_r: None };
        if let Sampled::Lrt { r } = original {
            noise.r = Some(Turned::copy_of(cpu, r, shapes.output)?);
        }
        if let Sampled::Flipout { flips, .. } = original {
            noise.delta = Some(Turned::copy_of(cpu, flips.delta, shapes.weights)?);
        }
        if let Sampled::Shared { weight_r } | Sampled::Flipout { weight_r, .. } = original {
            noise.weight_r = Some(Turned::copy_of(cpu, weight_r, shapes.weights)?);
        }
        Ok(noise)
    }

    pub(super) fn sampled(&self) -> Sampled<'_> {
        let [r, delta, weight_r] =
            [&self.r, &self.delta, &self.weight_r].map(|turned| turned.as_ref().map(Turned::view));
        match (self.original, r, delta, weight_r) {
            (_, Some(r), ..) => Sampled::Lrt { r },
            (Sampled::Flipout { flips, .. }, _, Some(delta), Some(weight_r)) => {
                Sampled::Flipout { flips: Flipout { delta, ..flips }, weight_r }
            }
            (.., Some(weight_r)) => Sampled::Shared { weight_r },
            _ => self.original,
        }
    }
}
