//! The pool stage: each window of an image becomes one value.

use crate::nn::Spec;
use crate::ops::{MaxPool, MaxPoolBackward, Pooling};
use crate::{Device, Result, View, ViewMut};

#[derive(Clone, Copy, Debug)]
pub(super) struct Pool {
    pub pooling: Pooling,
}

impl Pool {
    pub(super) fn of(spec: &Spec) -> Option<Self> {
        spec.pooling().map(|pooling| Self { pooling })
    }

    pub(super) fn forward(&self, device: &Device, x: View<'_>, y: ViewMut<'_>) -> Result<()> {
        device.max_pool(MaxPool { pooling: self.pooling, x, y })
    }

    pub(super) fn backward(
        &self,
        device: &Device,
        x: View<'_>,
        g: View<'_>,
        dx: ViewMut<'_>,
    ) -> Result<()> {
        device.max_pool_backward(MaxPoolBackward { pooling: self.pooling, x, g, dx })
    }
}
