//! The stages after the product. They have no parameters, so a trained layer, a pruned one and a
//! sample from a layer's moments all end in this same code.

use super::pool::Pool;
use crate::nn::Spec;
use crate::tensor::Take;
use crate::{Activation, DType, Device, Precision, Result, View, ViewMut};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tail {
    /// The activation that the product's op applies itself.
    pub fused_activation: Activation,
    pool: Option<Pool>,
    /// The values in one output of the product.
    width: usize,
    dtype: DType,
}

/// A matrix at the input of each stage that there is: as saved buffers the inputs themselves, and
/// as scratch their gradients.
pub(crate) struct TailBuffers<V> {
    before_pool: Option<V>,
}

impl Tail {
    pub(crate) fn of(spec: &Spec, precision: Precision) -> Self {
        Self {
            fused_activation: spec.activation,
            pool: Pool::of(spec),
            width: spec.product_outputs(),
            dtype: precision.dtype(),
        }
    }

    pub(crate) fn cut<V>(&self, batch: usize, take: Take<'_, V>) -> TailBuffers<V> {
        TailBuffers { before_pool: self.pool.map(|_| take(self.dtype, [batch, self.width])) }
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
        let Some((pool, mut input)) = self.pool.zip(saved.before_pool) else { return product(y) };
        product(input.reborrow())?;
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
        Ok(g)
    }
}

#[cfg(feature = "models")]
impl Tail {
    /// No stage and no activation.
    pub(crate) const NONE: Self =
        Self { fused_activation: Activation::Identity, pool: None, width: 0, dtype: DType::F32 };

    pub(crate) fn is_empty(&self) -> bool {
        self.pool.is_none()
    }

    /// For the sparse op, which can do max pooling too: that window, and what is then left.
    pub(crate) fn split_off_max_pool(self) -> (Option<crate::ops::Window>, Self) {
        (self.pool.map(|pool| pool.pooling.window), Self { pool: None, ..self })
    }
}

impl Spec {
    /// The activation whose derivative the *next* layer applies, as its
    /// [`input_activation`](crate::nn::Backward::input_activation).
    pub fn fused_activation(&self) -> Activation {
        self.activation
    }
}
