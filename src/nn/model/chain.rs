//! Layers one after another: whether they fit, and the one loop that runs them forward.

use super::moments::OutputMoments;
use super::{Layer, Trace};
use crate::error::require;
use crate::{Activation, Draw, Result, Spec, Tensor, View};

/// Fails unless each layer takes what the one before it gives, and the last gives raw outputs.
pub(crate) fn check_chain<'a>(specs: impl Iterator<Item = &'a Spec>) -> Result<()> {
    let mut previous: Option<&Spec> = None;
    for (index, spec) in specs.enumerate() {
        spec.check()?;
        if let Some(previous) = previous {
            require!(
                previous.outputs() == spec.inputs(),
                "layer {} has {} outputs, but layer {index} takes {}",
                index - 1,
                previous.outputs(),
                spec.inputs()
            );
        }
        previous = Some(spec);
    }
    require!(
        previous.is_some_and(|last| last.activation == Activation::Identity),
        "a model must end in a layer with no activation"
    );
    Ok(())
}

/// How many examples go through these layers at a time when nothing is trained: `most`, unless a
/// layer's values would then pass 64 MiB.
pub(crate) fn rows_at_once<'a>(specs: impl IntoIterator<Item = &'a Spec>, most: usize) -> usize {
    let widths = specs.into_iter().map(|spec| spec.inputs().max(spec.product_outputs()));
    ((1 << 24) / widths.fold(1, usize::max)).clamp(1, most)
}

/// One layer's memory for a forward pass.
#[derive(Debug)]
pub(super) struct Slot {
    pub output: Tensor,
    pub trace: Trace,
    /// With these, a sample comes from the output's mean and variance, and has no backward pass.
    pub moments: Option<OutputMoments>,
}

/// Runs each layer into its slot, and returns the last one's output.
pub(super) fn forward<'a>(
    layers: &mut [Layer],
    slots: &'a mut [Slot],
    mut x: View<'a>,
    draw: Option<Draw>,
) -> Result<View<'a>> {
    for (layer, slot) in layers.iter_mut().zip(slots) {
        let mut y = slot.output.view_mut().rows(0..x.height());
        match slot.moments.as_mut().zip(draw) {
            Some((moments, draw)) => {
                moments.measure(layer, x)?;
                moments.sample(layer, draw, y.reborrow())?;
            }
            None => layer.forward(x, draw, &mut slot.trace, y.reborrow())?,
        }
        x = y.into_view();
    }
    Ok(x)
}
