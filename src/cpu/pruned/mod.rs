//! Pruned layers. Each weight scales a span of adjacent values, so its index is paid for once.
//!
//! A [`chain`] of small layers makes those spans from a few examples side by side. A [`wide`] layer
//! makes them from its positions, so one example fills them.

mod chain;
mod grid;
mod planes;
mod row;
mod wide;

use super::Cpu;
use crate::Result;
use crate::ops::{ImageLayout, SparseForward};

/// A linear layer with no more examples than this has too few to fill the wide kernel's spans.
const FEW_EXAMPLES: usize = 8;

impl Cpu {
    pub(super) fn run_sparse_forward(
        &self,
        op: SparseForward<'_>,
        layout: ImageLayout,
    ) -> Result<()> {
        let (None, [layer]) = (op.inputs, op.layers) else {
            return self.run_sparse_chain(op);
        };
        let is_linear = layer.convolution.is_linear();
        if layer.pool.is_some() || is_linear && op.x.height() <= FEW_EXAMPLES {
            return self.run_sparse_chain(op);
        }
        let layout = if is_linear { ImageLayout::ChannelsLast } else { layout };
        self.run_wide_layer(layer, layout, op.x, op.y)
    }
}
