//! What a layer's passes keep in their two workspaces.

use super::{Estimator, Method, Spec};
use crate::tensor::{Take, WorkspaceSize};
use crate::{DType, Precision};

/// All that decides a pass's workspaces, but the batch size.
#[derive(Clone, Copy)]
pub(super) struct Plan<'a> {
    pub spec: &'a Spec,
    pub precision: Precision,
    /// `None` for the mean.
    pub estimator: Option<Estimator>,
    /// Whether the caller holds the operands.
    pub prepared: bool,
}

/// What an estimator keeps. Each sample of the weights comes with its `weight_r`.
pub(super) enum Kept<V> {
    Nothing,
    Lrt {
        r: V,
    },
    Shared([V; 2]),
    Flipout {
        delta: [V; 2],
        signs: [V; 2],
    },
    /// A convolution has room for one example's weights.
    PerExample(Option<[V; 2]>),
}

/// From a forward pass to its backward pass.
pub(super) struct Saved<V> {
    pub w: Option<V>,
    pub s: Option<V>,
    /// The input, after dropout.
    pub dropped: Option<V>,
    /// A noisy bias's `w` and `s`, its sample, and its `weight_r`.
    pub bias: Option<[V; 4]>,
    pub kept: Kept<V>,
    pub unpooled: Option<V>,
}

/// Within a backward pass.
pub(super) struct Scratch<V> {
    /// The gradients of the output before pooling, and of the input after dropout.
    pub unpooled: Option<V>,
    pub dropped: Option<V>,
    /// An input's gradient that the caller does not want.
    pub dx: Option<V>,
    /// The shares of a spread's gradient, and their sums along each row.
    pub shares: Option<[V; 2]>,
    pub example: Option<[V; 2]>,
}

impl Plan<'_> {
    /// Which of `w` and `s` are not the parameters as they are.
    pub(super) fn makes_operands(self) -> [bool; 2] {
        let both = self.spec.method.variance().is_some()
            && (self.estimator.is_some() || self.spec.method == Method::SparseVd);
        [both || self.precision.dtype() != DType::F32, both]
    }

    fn dtypes(self) -> [DType; 2] {
        [self.precision.dtype(), self.precision.of_noise().dtype()]
    }

    fn weight_noise(self) -> Option<Estimator> {
        self.estimator.filter(|_| self.spec.method.variance().is_some())
    }

    fn drops_units(self) -> bool {
        self.estimator.is_some() && self.spec.method.drops_units()
    }

    fn example<V>(self, take: Take<'_, V>) -> Option<[V; 2]> {
        let wanted =
            self.weight_noise() == Some(Estimator::PerExample) && self.spec.convolution().is_some();
        wanted.then(|| self.dtypes().map(|dtype| take(dtype, self.spec.weights())))
    }

    pub(super) fn saved<V>(self, batch: usize, take: Take<'_, V>) -> Saved<V> {
        let (spec, [main, noise]) = (self.spec, self.dtypes());
        let (weights, outputs) = (spec.weights(), [batch, spec.unpooled().iter().product()]);
        let [w, s] = self.makes_operands().map(|made| made && !self.prepared);
        Saved {
            w: w.then(|| take(main, weights)),
            s: s.then(|| take(noise, weights)),
            dropped: self.drops_units().then(|| take(main, [batch, spec.inputs()])),
            bias: self
                .estimator
                .and(spec.shapes().bias_spread)
                .map(|shape| [(); 4].map(|()| take(DType::F32, shape))),
            kept: match self.weight_noise() {
                None => Kept::Nothing,
                Some(Estimator::Lrt) => Kept::Lrt { r: take(noise, outputs) },
                Some(Estimator::Shared) => {
                    Kept::Shared([take(main, weights), take(noise, weights)])
                }
                Some(Estimator::Flipout) => Kept::Flipout {
                    delta: [take(noise, weights), take(noise, weights)],
                    signs: [spec.input()[0], weights[0]].map(|cols| take(noise, [batch, cols])),
                },
                Some(Estimator::PerExample) => Kept::PerExample(self.example(take)),
            },
            unpooled: spec.pool.map(|_| take(main, outputs)),
        }
    }

    pub(super) fn scratch<V>(self, batch: usize, take: Take<'_, V>) -> Scratch<V> {
        let (spec, [main, _], inputs) = (self.spec, self.dtypes(), [batch, self.spec.inputs()]);
        let learns_mask = self.drops_units() && spec.method.family().is_some();
        let shares_spread =
            self.weight_noise().is_some() && spec.shapes().spread != Some(spec.weights());
        let shares =
            if learns_mask { Some(inputs) } else { shares_spread.then_some(spec.weights()) };
        Scratch {
            unpooled: spec.pool.map(|_| take(main, [batch, spec.unpooled().iter().product()])),
            dropped: self.drops_units().then(|| take(main, inputs)),
            dx: learns_mask.then(|| take(main, inputs)),
            shares: shares.map(|shape| [take(DType::F32, shape), take(DType::F32, [shape[0], 1])]),
            example: self.example(take),
        }
    }

    pub(super) fn sizes(self) -> [WorkspaceSize; 2] {
        [
            WorkspaceSize::of(|batch, take| {
                self.saved(batch, take);
            }),
            WorkspaceSize::of(|batch, take| {
                self.scratch(batch, take);
            }),
        ]
    }
}

impl Spec {
    /// The sizes of a [`Pass`](super::Pass)'s workspaces: `saved`, then `scratch`. The estimator is
    /// `None` for a pass of the mean.
    pub fn workspace_sizes(
        &self,
        precision: Precision,
        estimator: Option<Estimator>,
    ) -> [WorkspaceSize; 2] {
        Plan { spec: self, precision, estimator, prepared: false }.sizes()
    }
}
