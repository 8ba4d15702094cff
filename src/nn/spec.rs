//! What a layer is, apart from its values.

use serde::{Deserialize, Serialize};

use super::{MAX_WEIGHTS, Method, Parameters, Sharing};
use crate::error::require;
use crate::ops::{Convolution, Pooling, Variance, Window};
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
    /// Max pooling, for a convolution. A file lists it as a module of its own.
    #[serde(skip)]
    pub pool: Option<Window>,
}

impl Spec {
    /// Sparse VD with a bias, and with no activation or pooling.
    pub fn new(connection: Connection) -> Self {
        let (method, pruning) = Default::default();
        Self {
            connection,
            bias: true,
            method,
            pruning,
            activation: Activation::Identity,
            pool: None,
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
        self.pooling().map_or(Ok(()), |pooling| pooling.check())
    }

    /// Its convolution, if it is one.
    pub fn convolution(&self) -> Option<Convolution> {
        if let Connection::Conv2d(convolution) = self.connection { Some(convolution) } else { None }
    }

    /// Its pooling, if it has any.
    pub fn pooling(&self) -> Option<Pooling> {
        Some(Pooling { input: self.convolution()?.output(), window: self.pool? })
    }

    /// The weights as a matrix, with a row for each output or output channel.
    pub fn weights(&self) -> [usize; 2] {
        match self.connection {
            Connection::Linear { inputs, outputs } => [outputs, inputs],
            Connection::Conv2d(convolution) => convolution.weights(),
        }
    }

    /// One input's channels, height and width. A linear layer has a channel for each value.
    pub fn input(&self) -> [usize; 3] {
        self.convolution().map_or([self.weights()[1], 1, 1], |convolution| convolution.input)
    }

    /// One output's channels, height and width, after any pooling.
    pub fn output(&self) -> [usize; 3] {
        self.pooling().map_or(self.unpooled(), |pooling| pooling.output())
    }

    pub(crate) fn unpooled(&self) -> [usize; 3] {
        self.convolution().map_or([self.weights()[0], 1, 1], |convolution| convolution.output())
    }

    /// The values in one input.
    pub fn inputs(&self) -> usize {
        self.input().iter().product()
    }

    /// The values in one output.
    pub fn outputs(&self) -> usize {
        self.output().iter().product()
    }

    /// The shape of each parameter, as a matrix.
    pub fn shapes(&self) -> Parameters<[usize; 2]> {
        let theta @ [outputs, _] = self.weights();
        let spread = self.method.family().map(|_| match self.method {
            Method::VariationalDropout { alpha: Sharing::Layer, .. } => [1, 1],
            _ if self.method.drops_units() => [1, self.input()[0]],
            Method::VariationalDropout { alpha: Sharing::Unit, .. } => [outputs, 1],
            _ => theta,
        });
        let bias = self.bias.then_some([1, outputs]);
        let bias_spread = bias.filter(|_| matches!(self.method, Method::MeanField { .. }));
        Parameters { theta, spread, bias, bias_spread }
    }

    /// The shape of each parameter in a file, as in PyTorch.
    pub fn dimensions(&self) -> Parameters<Vec<usize>> {
        let mut all = self.shapes().map(|[rows, cols]| vec![rows * cols]);
        all.theta = self.convolution().map_or(self.weights().into(), |of| {
            [[of.out_channels, of.group()[1]], of.window.kernel_size].concat()
        });
        if !matches!(
            self.method,
            Method::VariationalDropout { alpha: Sharing::Layer | Sharing::Unit, .. }
        ) {
            all.spread = all.spread.and(Some(all.theta.clone()));
        }
        all
    }

    /// The name of each parameter in a file.
    pub fn names(&self) -> Parameters<&'static str> {
        let shapes = self.shapes();
        let spread = self.method.family().map(|(variance, _)| match variance {
            Variance::Free => "log_sigma2",
            Variance::Softplus => "rho",
            Variance::Tied => "log_alpha",
        });
        Parameters {
            theta: "weight",
            spread,
            bias: shapes.bias.and(Some("bias")),
            bias_spread: shapes.bias_spread.and(Some("bias_rho")),
        }
    }

    /// Which weights a pass leaves out of its mean.
    pub fn mask(&self, sampled: bool) -> Option<Threshold> {
        (self.method == Method::SparseVd && (self.pruning.in_training || !sampled))
            .then_some(self.pruning.threshold)
    }
}

/// How many examples go through these layers at a time when nothing is trained: `most`, unless a
/// layer's values would then pass 64 MiB.
pub(crate) fn rows_at_once<'a>(specs: impl IntoIterator<Item = &'a Spec>, most: usize) -> usize {
    let widths = specs.into_iter().map(|spec| spec.inputs().max(spec.unpooled().iter().product()));
    ((1 << 24) / widths.fold(1, usize::max)).clamp(1, most)
}
