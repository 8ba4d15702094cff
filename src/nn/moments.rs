//! The mean and the variance of a linear layer's product, on borrowed memory.

use crate::ops::{Forward, Sum};
use crate::{Activation, Device, Result, View, ViewMut};

/// Of independent normal values.
#[derive(Clone, Copy, Debug)]
pub struct Moments<T> {
    /// Their means.
    pub mean: T,
    /// Their variances.
    pub variance: T,
}

/// Makes the moments that [`SampleOutputs`](crate::ops::SampleOutputs) draws from. All is f32.
#[derive(Debug)]
pub struct ProductMoments<'a> {
    /// One example a row.
    pub x: View<'a>,
    /// The operands `w` and `s`.
    pub weights: Moments<View<'a>>,
    /// As far as the layer has a bias, and noise on it.
    pub bias: Moments<Option<View<'a>>>,
    /// Scratch space, of the shape of `x`.
    pub squares: ViewMut<'a>,
    /// The results, with a row for each example.
    pub product: Moments<ViewMut<'a>>,
}

impl ProductMoments<'_> {
    /// Writes the results.
    pub fn measure(self, device: &Device) -> Result<()> {
        let Self { x, weights, bias, mut squares, product } = self;
        let multiply = |x: View<'_>, w: View<'_>, bias: Option<View<'_>>, y: ViewMut<'_>| {
            let activation = Activation::Identity;
            device.forward(Forward { convolution: None, x, w, bias, sample: None, activation, y })
        };
        device.sum(Sum::product(x, x, squares.reborrow()))?;
        multiply(x, weights.mean, bias.mean, product.mean)?;
        multiply(squares.view(), weights.variance, bias.variance, product.variance)
    }
}
