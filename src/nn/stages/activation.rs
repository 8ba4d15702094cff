//! The activation stage, for an activation that the products cannot fuse.

use crate::ops::{Activate, ActivateBackward};
use crate::{Activation, Device, Result, View, ViewMut};

#[derive(Clone, Copy, Debug)]
pub(super) struct ActivationStage {
    pub activation: Activation,
}

impl ActivationStage {
    pub(super) fn forward(&self, device: &Device, x: View<'_>, y: ViewMut<'_>) -> Result<()> {
        device.activate(Activate { activation: self.activation, x, y })
    }

    pub(super) fn backward(
        &self,
        device: &Device,
        x: View<'_>,
        g: View<'_>,
        dx: ViewMut<'_>,
    ) -> Result<()> {
        device.activate_backward(ActivateBackward { activation: self.activation, x, g, dx })
    }
}
