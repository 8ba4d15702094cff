//! The stages after the product. They have no parameters, so a trained layer, a pruned one and a
//! sample from a layer's moments all end in this same code.

use super::activation::ActivationStage;
use super::pool::Pool;
use crate::nn::{PoolKind, Spec};
use crate::tensor::Take;
use crate::{Activation, DType, Device, Precision, Result, View, ViewMut};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tail {
    /// The activation that the product's op applies itself.
    pub fused_activation: Activation,
    activation: Option<ActivationStage>,
    pool: Option<Pool>,
    /// The values in one output of the product.
    width: usize,
    dtype: DType,
}

/// A matrix at the input of each stage that there is: as saved buffers the inputs themselves, and
/// as scratch their gradients.
pub(crate) struct TailBuffers<V> {
    before_activation: Option<V>,
    before_pool: Option<V>,
}

impl Tail {
    pub(crate) fn of(spec: &Spec, precision: Precision) -> Self {
        let activation = spec.activation;
        let fused_activation = spec.fused_activation();
        Self {
            fused_activation,
            activation: (activation != fused_activation).then_some(ActivationStage { activation }),
            pool: Pool::of(spec),
            width: spec.product_outputs(),
            dtype: precision.dtype(),
        }
    }

    pub(crate) fn cut<V>(&self, batch: usize, take: Take<'_, V>) -> TailBuffers<V> {
        let mut matrix = || take(self.dtype, [batch, self.width]);
        TailBuffers {
            before_activation: self.activation.map(|_| matrix()),
            before_pool: self.pool.map(|_| matrix()),
        }
    }

    /// Has `product` write into the first stage's input, or into `y` if there is no stage, and runs
    /// the stages from there.
    pub(crate) fn forward(
        &self,
        device: &Device,
        saved: TailBuffers<ViewMut<'_>>,
        y: ViewMut<'_>,
        product: impl FnOnce(ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let up_to_the_pool = |output: ViewMut<'_>| {
            let Some((stage, mut input)) = self.activation.zip(saved.before_activation) else {
                return product(output);
            };
            product(input.reborrow())?;
            stage.forward(device, input.view(), output)
        };
        let Some((pool, mut input)) = self.pool.zip(saved.before_pool) else {
            return up_to_the_pool(y);
        };
        up_to_the_pool(input.reborrow())?;
        pool.forward(device, input.view(), y)
    }

    /// Takes the gradient of the layer's output back to the product, and returns it.
    pub(in crate::nn) fn backward<'a>(
        &self,
        device: &Device,
        saved: &TailBuffers<View<'_>>,
        scratch: TailBuffers<ViewMut<'a>>,
        mut g: View<'a>,
    ) -> Result<View<'a>> {
        if let (Some(pool), Some(x), Some(mut dx)) =
            (self.pool, saved.before_pool, scratch.before_pool)
        {
            pool.backward(device, x, g, dx.reborrow())?;
            g = dx.into_view();
        }
        if let (Some(stage), Some(x), Some(mut dx)) =
            (self.activation, saved.before_activation, scratch.before_activation)
        {
            stage.backward(device, x, g, dx.reborrow())?;
            g = dx.into_view();
        }
        Ok(g)
    }
}

#[cfg(feature = "models")]
impl Tail {
    /// No stage and no activation.
    pub(crate) const NONE: Self = Self {
        fused_activation: Activation::Identity,
        activation: None,
        pool: None,
        width: 0,
        dtype: DType::F32,
    };

    pub(crate) fn is_empty(&self) -> bool {
        self.activation.is_none() && self.pool.is_none()
    }

    /// For the sparse op, which can do max pooling too: that window, and what is then left.
    pub(crate) fn split_off_max_pool(self) -> (Option<crate::ops::Window>, Self) {
        match self.pool {
            Some(Pool { kind: PoolKind::Max, pooling }) if self.activation.is_none() => {
                (Some(pooling.window), Self { pool: None, ..self })
            }
            _ => (None, self),
        }
    }
}

impl Spec {
    /// The activation that the layer's product applies, and whose derivative the *next* layer applies,
    /// as its [`input_activation`](crate::nn::Backward::input_activation). It is the identity where
    /// the layer's activation has to be a stage of its own: GELU always, since its derivative needs
    /// its input, and ReLU and tanh before average pooling.
    pub fn fused_activation(&self) -> Activation {
        // The next layer takes the derivative from its input. After max pooling that is still one of
        // the activation's outputs, and the only one that gets a gradient. An average is not.
        let reaches_next_layer = self.pool.is_none() || self.pool_kind == PoolKind::Max;
        if self.activation.is_fusable() && reaches_next_layer {
            self.activation
        } else {
            Activation::Identity
        }
    }
}
