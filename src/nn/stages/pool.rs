//! The pool stage: each window of an image becomes one value.

use crate::nn::{PoolKind, Spec};
use crate::ops::{AveragePool, AveragePoolBackward, MaxPool, MaxPoolBackward, Pooling};
use crate::{Device, Result, View, ViewMut};

#[derive(Clone, Copy, Debug)]
pub(super) struct Pool {
    pub kind: PoolKind,
    pub pooling: Pooling,
}

impl Pool {
    pub(super) fn of(spec: &Spec) -> Option<Self> {
        spec.pooling().map(|pooling| Self { kind: spec.pool_kind, pooling })
    }

    pub(super) fn forward(&self, device: &Device, x: View<'_>, y: ViewMut<'_>) -> Result<()> {
        let Self { kind, pooling } = *self;
        match kind {
            PoolKind::Max => device.max_pool(MaxPool { pooling, x, y }),
            PoolKind::Average => device.average_pool(AveragePool { pooling, x, y }),
        }
    }

    pub(super) fn backward(
        &self,
        device: &Device,
        x: View<'_>,
        g: View<'_>,
        dx: ViewMut<'_>,
    ) -> Result<()> {
        let Self { kind, pooling } = *self;
        match kind {
            PoolKind::Max => device.max_pool_backward(MaxPoolBackward { pooling, x, g, dx }),
            PoolKind::Average => {
                device.average_pool_backward(AveragePoolBackward { pooling, g, dx })
            }
        }
    }
}
