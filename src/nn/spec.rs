//! What a layer is, apart from its values.

use serde::{Deserialize, Serialize};

use super::{MAX_WEIGHTS, Method, Parameters, Sharing};
use crate::error::require;
use crate::ops::{Convolution, Pooling, Window};
use crate::{Activation, MAX_DIMENSION, Result, Threshold};

/// How a layer's weights join its inputs to its outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Connection {
    /// Each input to each output.
    Linear {
        /// The width of the input.
        inputs: usize,
        /// The width of the output.
        outputs: usize,
    },
    /// Through a window that slides over an image.
    Conv2d(Convolution),
}

/// Which of Sparse VD's weights count as pruned, and when they are left out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pruning {
    /// Applies to the mean, and to every report of sparsity.
    pub threshold: Threshold,
    /// Whether samples leave pruned weights out of their mean too, as the paper's authors do. It
    /// about doubles the compression, and is the default.
    pub in_training: bool,
}

impl Default for Pruning {
    fn default() -> Self {
        Self { threshold: Threshold::default(), in_training: true }
    }
}

/// What pooling makes of each window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum PoolKind {
    /// Its largest value
    #[default]
    Max,
    /// Its mean, in which padding counts as zeros
    Average,
}

/// A layer: its noise, weights and bias, then its activation, then its pooling.
///
/// ```
/// use sparse_vd::nn::{Method, Spec};
///
/// let spec = Spec { method: Method::MeanField { prior_scale: 1.0 }, ..Spec::linear(784, 300) };
/// assert_eq!(spec.names().spread, Some("rho"));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    /// The weights' shape.
    #[serde(flatten)]
    pub connection: Connection,
    /// Whether it has a bias.
    pub bias: bool,
    /// Its noise and its prior.
    #[serde(default)]
    pub method: Method,
    /// For Sparse VD.
    #[serde(default)]
    pub pruning: Pruning,
    /// Follows the bias. A file lists it as a module of its own.
    #[serde(skip)]
    pub activation: Activation,
    /// Pooling, for a convolution. A file lists it as a module of its own.
    #[serde(skip)]
    pub pool: Option<Window>,
    /// Which pooling that is.
    #[serde(skip)]
    pub pool_kind: PoolKind,
}

impl Spec {
    /// Sparse VD with a bias, and with no activation or pooling.
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            bias: true,
            method: Method::default(),
            pruning: Pruning::default(),
            activation: Activation::Identity,
            pool: None,
            pool_kind: PoolKind::default(),
        }
    }

    /// As [`new`](Self::new), fully connected.
    pub fn linear(inputs: usize, outputs: usize) -> Self {
        Self::new(Connection::Linear { inputs, outputs })
    }

    /// Fails unless the layer can exist. The other methods need that.
    pub fn check(&self) -> Result<()> {
        self.method.check()?;
        self.convolution().map_or(Ok(()), |convolution| convolution.check())?;
        let [outputs, inputs] = self.weights();
        require!(
            (1..=MAX_WEIGHTS).contains(&outputs.saturating_mul(inputs))
                && outputs.max(inputs) <= MAX_DIMENSION,
            "a layer needs 1 to {MAX_WEIGHTS} weights, not {outputs}x{inputs}"
        );
        require!(
            self.pool.is_none() || self.convolution().is_some(),
            "only a convolution can be pooled"
        );
        let Some(pooling) = self.pooling() else { return Ok(()) };
        if self.pool_kind == PoolKind::Average {
            pooling.check_for_averaging()?;
        }
        pooling.check()
    }

    /// The same layer for images of this height and width. A linear layer stays as it is.
    pub fn on_image(mut self, [height, width]: [usize; 2]) -> Self {
        if let Connection::Conv2d(Convolution { input: [_, sides @ ..], .. }) = &mut self.connection
        {
            *sides = [height, width];
        }
        self
    }

    /// Its convolution, if it is one.
    pub fn convolution(&self) -> Option<Convolution> {
        if let Connection::Conv2d(convolution) = self.connection { Some(convolution) } else { None }
    }

    /// Its convolution, where a linear layer is one of a single pixel.
    pub fn as_convolution(&self) -> Convolution {
        self.convolution().unwrap_or(Convolution::linear(self.depth(), self.out_channels()))
    }

    /// Its pooling, if it has any.
    pub fn pooling(&self) -> Option<Pooling> {
        Some(Pooling { input: self.convolution()?.output(), window: self.pool? })
    }

    /// Whether a channel of one value still has that value everywhere after any pooling.
    #[cfg(feature = "models")]
    pub(crate) fn pools_constants_unchanged(&self) -> bool {
        // Padding lowers an average, and with dilation it can fill a whole window.
        let ignores_padding =
            |window: Window| self.pool_kind == PoolKind::Max && window.dilation == [1; 2];
        self.pool.is_none_or(|window| window.padding == [0; 2] || ignores_padding(window))
    }

    /// The weights as a matrix, with a row for each output or output channel.
    pub fn weights(&self) -> [usize; 2] {
        match self.connection {
            Connection::Linear { inputs, outputs } => [outputs, inputs],
            Connection::Conv2d(convolution) => convolution.weights(),
        }
    }

    /// The weights' rows: the outputs of a linear layer, or a convolution's output channels.
    pub fn out_channels(&self) -> usize {
        let [rows, _] = self.weights();
        rows
    }

    /// The weights' columns: the terms in the sum that makes one output.
    pub fn depth(&self) -> usize {
        let [_, cols] = self.weights();
        cols
    }

    /// The number of weights.
    pub fn weight_count(&self) -> usize {
        self.out_channels() * self.depth()
    }

    /// The channels of one input. A linear layer has a channel for each value.
    pub fn in_channels(&self) -> usize {
        let [channels, ..] = self.input();
        channels
    }

    /// One input's channels, height and width.
    pub fn input(&self) -> [usize; 3] {
        match self.connection {
            Connection::Linear { inputs, .. } => [inputs, 1, 1],
            Connection::Conv2d(convolution) => convolution.input,
        }
    }

    /// One output's channels, height and width, after any pooling.
    pub fn output(&self) -> [usize; 3] {
        self.pooling().map_or_else(|| self.product_output(), |pooling| pooling.output())
    }

    fn product_output(&self) -> [usize; 3] {
        match self.connection {
            Connection::Linear { outputs, .. } => [outputs, 1, 1],
            Connection::Conv2d(convolution) => convolution.output(),
        }
    }

    /// The values in one input.
    pub fn inputs(&self) -> usize {
        self.input().iter().product()
    }

    /// The values in one output.
    pub fn outputs(&self) -> usize {
        self.output().iter().product()
    }

    /// The values in one output before any pooling.
    pub(crate) fn product_outputs(&self) -> usize {
        self.product_output().iter().product()
    }

    /// The shape of each parameter, as a matrix.
    pub fn shapes(&self) -> Parameters<[usize; 2]> {
        let meaning = self.method.meaning();
        let spread = meaning.spread.map(|spread| match spread.sharing {
            Sharing::Layer => [1, 1],
            _ if meaning.masks_inputs() => [1, self.in_channels()],
            Sharing::Unit => [self.out_channels(), 1],
            Sharing::Weight => self.weights(),
        });
        let bias = self.bias.then_some([1, self.out_channels()]);
        let bias_spread = bias.filter(|_| meaning.spread.is_some_and(|spread| spread.covers_bias));
        Parameters { theta: self.weights(), spread, bias, bias_spread }
    }

    /// The shape of each parameter in a file, as in PyTorch.
    pub fn dimensions(&self) -> Parameters<Vec<usize>> {
        let mut dimensions = self.shapes().map(|[rows, cols]| vec![rows * cols]);
        dimensions.theta = match self.connection {
            Connection::Linear { inputs, outputs } => vec![outputs, inputs],
            Connection::Conv2d(convolution) => {
                let [_, group_inputs] = convolution.group();
                let [height, width] = convolution.window.kernel_size;
                vec![convolution.out_channels, group_inputs, height, width]
            }
        };
        if self.method.meaning().spread.is_some_and(|spread| spread.sharing == Sharing::Weight) {
            dimensions.spread = Some(dimensions.theta.clone());
        }
        dimensions
    }

    /// The name of each parameter in a file.
    pub fn names(&self) -> Parameters<&'static str> {
        let shapes = self.shapes();
        Parameters {
            theta: "weight",
            spread: self.method.meaning().spread.map(|spread| spread.name),
            bias: shapes.bias.and(Some("bias")),
            bias_spread: shapes.bias_spread.and(Some("bias_rho")),
        }
    }

    /// Which weights a pass leaves out of its mean.
    pub fn mask(&self, sampled: bool) -> Option<Threshold> {
        let applies = self.method.meaning().prunes && (self.pruning.in_training || !sampled);
        applies.then_some(self.pruning.threshold)
    }
}
