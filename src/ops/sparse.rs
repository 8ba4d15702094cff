//! Arguments of the op that runs pruned layers. It is f32 at every precision.

use super::check::{Checker, Extent};
use super::geometry::{Convolution, Pooling, Window};
use crate::error::require;
use crate::{Activation, DType, MAX_DIMENSION, Result, View, ViewMut};

/// A layer whose weights are in compressed sparse rows.
///
/// The indices stay on the device, so they cannot be checked. One past its range counts as the
/// last within it, and offsets out of order make an empty row: nothing is ever read out of bounds.
#[derive(Clone, Copy, Debug)]
pub struct SparseLayer<'a> {
    /// A linear layer is a convolution on one pixel; see [`Convolution::linear`].
    pub convolution: Convolution,
    /// Where each row's weights start, and where the last one's end: u32, 1×(N + 1).
    pub offsets: View<'a>,
    /// Each weight's column: u32, with one row. Columns count with the channels first, whatever the
    /// layout of the images.
    pub columns: View<'a>,
    /// Each weight's value.
    pub values: View<'a>,
    /// The bias, 1×N.
    pub bias: View<'a>,
    /// Follows the bias.
    pub activation: Activation,
    /// Max pooling, which follows the activation.
    pub pool: Option<Window>,
}

impl SparseLayer<'_> {
    /// Its pooling, if it has any.
    pub fn pooling(&self) -> Option<Pooling> {
        self.pool.map(|window| Pooling { input: self.convolution.output(), window })
    }

    /// One output's channels, height and width.
    pub fn output(&self) -> [usize; 3] {
        self.pooling().map_or_else(|| self.convolution.output(), |pooling| pooling.output())
    }
}

/// Picks columns of the input, and runs sparse layers on them. A few examples at a time go through
/// all layers, so the activations between them stay in the cache.
#[derive(Debug)]
pub struct SparseForward<'a> {
    /// The input.
    pub x: View<'a>,
    /// The columns that the first layer takes, best in rising order: u32, with one row. `None`
    /// takes all.
    pub inputs: Option<View<'a>>,
    /// At most [`MAX_LAYERS`](Self::MAX_LAYERS). With none, `y` receives the picked columns.
    pub layers: &'a [SparseLayer<'a>],
    /// On a GPU, a row for each example with no gaps between them, and twice as many columns as the
    /// widest input of a layer.
    pub scratch: Option<ViewMut<'a>>,
    /// The output.
    pub y: ViewMut<'a>,
}

impl SparseForward<'_> {
    /// The most layers in one call.
    pub const MAX_LAYERS: usize = 4;

    /// The values in the widest input of a layer.
    pub(crate) fn widest(&self) -> usize {
        self.layers.iter().map(|layer| layer.convolution.input.iter().product()).max().unwrap_or(0)
    }

    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let x = check.f32("x", self.x.layout())?;
        let count = self.layers.len();
        require!(
            count <= Self::MAX_LAYERS && x.cols().size() > 0,
            "{}: it takes some inputs, and at most {} layers",
            check.op,
            Self::MAX_LAYERS
        );
        if self.inputs.is_some() || !matches!(self.layers, [SparseLayer { pool: None, .. }]) {
            check.channels_first("anything but one layer with no picks and no pooling")?;
        }
        let indices = |name, view: &View<'_>| {
            check.typed(name, view.layout(), &[DType::U32])?.has_rows(Extent::fixed(1))
        };
        let mut width =
            self.inputs.as_ref().map_or(Ok(x), |inputs| indices("inputs", inputs))?.cols().size();
        for (index, layer) in self.layers.iter().enumerate() {
            check.fusable(layer.activation)?;
            layer.convolution.check()?;
            layer.pooling().map_or(Ok(()), |pooling| pooling.check())?;
            let outputs = layer.convolution.out_channels;
            let inputs = layer.convolution.input.iter().product::<usize>();
            if inputs != width || layer.convolution.weights()[1] > MAX_DIMENSION {
                return check
                    .fail(format!("layer {index} takes {inputs} values, but is given {width}"));
            }
            indices("offsets", &layer.offsets)?.has_cols(Extent::fixed(outputs + 1))?;
            check
                .f32("values", layer.values.layout())?
                .is_like(indices("columns", &layer.columns)?)?;
            check.f32("bias", layer.bias.layout())?.is_vector(Extent::fixed(outputs))?;
            width = layer.output().iter().product();
        }
        check.f32("y", self.y.layout())?.is(x.rows(), Extent::fixed(width))?;
        if let Some(scratch) = &self.scratch {
            let cols = check.f32("scratch", scratch.layout())?.has_rows(x.rows())?.cols().size();
            let fits = cols >= 2 * self.widest() && cols == scratch.layout().pitch;
            require!(
                fits,
                "{}: `scratch` needs {} columns, and no gaps",
                check.op,
                2 * self.widest()
            );
        }
        Ok(())
    }
}
