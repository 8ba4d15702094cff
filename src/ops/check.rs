//! The checks that stand between a safe call and a kernel.

use crate::tensor::{Layout, Location};
use crate::{Activation, DType, Error, Noise, Precision, Result};

/// Checks the operands of one op against its device.
pub(super) struct Checker {
    pub op: &'static str,
    pub location: Location,
    pub precision: Precision,
    pub layout: super::ImageLayout,
}

/// An operand that has passed its type check, and whose shape the others are held to.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    op: &'static str,
    name: &'static str,
    shape: [usize; 2],
}

/// A size, with the operand that dictates it, if any.
#[derive(Clone, Copy)]
pub(super) struct Extent(usize, Option<Operand>);

impl Extent {
    pub(super) const fn fixed(size: usize) -> Self {
        Self(size, None)
    }

    pub(super) fn size(self) -> usize {
        self.0
    }
}

impl Checker {
    pub(super) fn typed(
        &self,
        name: &'static str,
        layout: &Layout,
        allowed: &[DType],
    ) -> Result<Operand> {
        let problem = if layout.location != self.location {
            format!("`{name}` is in {}, but the device works in {}", layout.location, self.location)
        } else if !allowed.contains(&layout.dtype) {
            let allowed: Vec<_> = allowed.iter().map(DType::to_string).collect();
            let found = layout.dtype;
            let allowed = allowed.join(" or ");
            format!("`{name}` is {found}, but at precision {} it must be {allowed}", self.precision)
        } else {
            return Ok(Operand { op: self.op, name, shape: layout.shape() });
        };
        Err(Error::Operand { op: self.op, problem })
    }

    /// A parameter, a gradient of one, or optimiser state.
    pub(super) fn f32(&self, name: &'static str, layout: &Layout) -> Result<Operand> {
        self.typed(name, layout, &[DType::F32])
    }

    /// An input of a product, whose type the precision sets.
    pub(super) fn input(&self, name: &'static str, layout: &Layout) -> Result<Operand> {
        self.typed(name, layout, &[self.precision.dtype()])
    }

    /// An input of the second product alone: a variance, or a factor of the noise.
    pub(super) fn noise_input(&self, name: &'static str, layout: &Layout) -> Result<Operand> {
        self.typed(name, layout, &[self.precision.of_noise().dtype()])
    }

    /// An output that may feed a product, or be kept in f32.
    pub(super) fn output(&self, name: &'static str, layout: &Layout) -> Result<Operand> {
        self.narrow_or_f32(name, layout, self.precision)
    }

    /// An output that may feed the second product, or be kept in f32.
    pub(super) fn noise_output(&self, name: &'static str, layout: &Layout) -> Result<Operand> {
        self.narrow_or_f32(name, layout, self.precision.of_noise())
    }

    /// An output that may feed either product.
    pub(super) fn any_output(&self, name: &'static str, layout: &Layout) -> Result<Operand> {
        self.noise_output(name, layout).or_else(|_| self.output(name, layout))
    }

    fn narrow_or_f32(&self, name: &'static str, layout: &Layout, of: Precision) -> Result<Operand> {
        match of.dtype() {
            DType::F32 => self.f32(name, layout),
            narrow => self.typed(name, layout, &[narrow, DType::F32]),
        }
    }

    /// For what knows only one layout.
    pub(super) fn channels_first(&self, what: &str) -> Result<()> {
        let is_first = self.layout == super::ImageLayout::ChannelsFirst;
        crate::error::require!(is_first, "{}: {what} needs the channels first", self.op);
        Ok(())
    }

    /// An activation that an op applies or differentiates in its epilogue.
    pub(super) fn fusable(&self, activation: Activation) -> Result<()> {
        crate::error::require!(
            activation.is_fusable(),
            "{}: it cannot fuse {activation:?}; use the ops `activate` and `activate_backward`",
            self.op
        );
        Ok(())
    }

    /// Each of the `rows` takes `positions` rows of the noise.
    pub(super) fn noise(&self, noise: Noise, rows: Extent, positions: usize) -> Result<()> {
        if (u64::from(noise.row_offset) + rows.0 as u64) * positions as u64 <= 1 << 32 {
            return Ok(());
        }
        self.fail(format!("{} rows from offset {} pass row 2^32", rows.0, noise.row_offset))
    }

    pub(super) fn fail<T>(&self, problem: String) -> Result<T> {
        Err(Error::Shape { op: self.op, problem })
    }
}

impl Operand {
    pub(super) fn rows(self) -> Extent {
        Extent(self.shape[0], Some(self))
    }

    pub(super) fn cols(self) -> Extent {
        Extent(self.shape[1], Some(self))
    }

    pub(super) fn has_rows(self, rows: Extent) -> Result<Self> {
        self.has(0, "rows", rows)
    }

    pub(super) fn has_cols(self, cols: Extent) -> Result<Self> {
        self.has(1, "columns", cols)
    }

    pub(super) fn is(self, rows: Extent, cols: Extent) -> Result<Self> {
        self.has_rows(rows)?.has_cols(cols)
    }

    pub(super) fn is_like(self, other: Self) -> Result<Self> {
        self.is(other.rows(), other.cols())
    }

    pub(super) fn is_vector(self, len: Extent) -> Result<Self> {
        self.is(Extent::fixed(1), len)
    }

    /// Has all the rows of `whole` or one, and columns that each stand for an equal run of its.
    pub(super) fn divides(self, whole: Self) -> Result<Self> {
        let [rows, cols] = self.shape;
        if (rows == 1 || rows == whole.shape[0]) && whole.shape[1].is_multiple_of(cols) {
            return Ok(self);
        }
        let [height, width] = whole.shape;
        let problem = format!(
            "`{}` is {rows}x{cols}, but `{}` is {height}x{width}, so it needs 1 or {height} rows, and columns that divide {width}",
            self.name, whole.name
        );
        Err(Error::Shape { op: self.op, problem })
    }

    fn has(self, axis: usize, unit: &str, Extent(size, source): Extent) -> Result<Self> {
        if self.shape[axis] == size {
            return Ok(self);
        }
        let describe =
            |Self { name, shape: [rows, cols], .. }| format!("`{name}` is {rows}x{cols}");
        let reason = source.map_or(String::new(), |source| format!("{}, so ", describe(source)));
        let problem =
            format!("{}, but {reason}`{}` needs {size} {unit}", describe(self), self.name);
        Err(Error::Shape { op: self.op, problem })
    }
}
