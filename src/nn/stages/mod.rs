//! A layer as the stages that a pass runs, in their order:
//!
//! ```text
//! x → mask → product (with the bias) → activation → pool → y
//!                                      └────── tail ─────┘
//! ```
//!
//! Only the product is always there. Each stage has a file with its buffers, its `forward` and its
//! `backward`. A stage's *saved* buffers carry values from the forward pass to the backward pass,
//! and its *scratch* buffers live within a backward pass.
//!
//! Buffers are generic over `V`. One function, `cut_saved` or `cut_scratch`, then serves to measure
//! a workspace (`()`), to write it (`ViewMut`) and to read it (`View`).

mod activation;
pub(super) mod bias;
pub(super) mod mask;
pub(super) mod operands;
mod pool;
pub(super) mod product;
mod shares;
pub(super) mod tail;
mod turning;
mod weight_noise;

use bias::{BiasSaved, NoisyBias};
use mask::{InputMask, MaskScratch};
use product::{Product, ProductSaved, ProductScratch};
use tail::{Tail, TailBuffers};

use super::{Estimator, Spec};
use crate::ops::ImageLayout;
use crate::tensor::{Location, Take, WorkspaceSize};
use crate::{Device, Precision};

/// All that a layer's stages, and so its workspaces, depend on of the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// Whether the memory is a GPU's.
    pub on_gpu: bool,
    /// Of a convolution's images and weights, as the caller has them.
    pub layout: ImageLayout,
    /// Of the matrix products.
    pub precision: Precision,
}

impl Target {
    /// That of a device as it is set.
    pub fn of(device: &Device) -> Self {
        let on_gpu = device.location() != Location::Host;
        Self { on_gpu, layout: device.layout(), precision: device.precision() }
    }
}

/// The stages of one layer, for one target and one way to sample.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stages {
    pub mask: Option<InputMask>,
    pub bias: Option<NoisyBias>,
    pub product: Product,
    pub tail: Tail,
}

/// What a forward pass leaves for its backward pass.
pub(super) struct Saved<V> {
    /// The input times the mask.
    pub masked_input: Option<V>,
    pub bias: Option<BiasSaved<V>>,
    pub product: ProductSaved<V>,
    pub tail: TailBuffers<V>,
}

/// What a backward pass needs only while it runs.
pub(super) struct Scratch<V> {
    pub mask: Option<MaskScratch<V>>,
    pub product: ProductScratch<V>,
    pub tail: TailBuffers<V>,
}

impl Stages {
    /// `estimator` is `None` for a pass of the mean, which has no noise anywhere.
    pub(super) fn new(spec: &Spec, target: Target, estimator: Option<Estimator>) -> Self {
        let precision = target.precision;
        Self {
            mask: estimator.and_then(|_| InputMask::of(spec, precision)),
            bias: estimator.and_then(|_| NoisyBias::of(spec)),
            product: Product::of(spec, target, estimator),
            tail: Tail::of(spec, precision),
        }
    }

    /// The same for a caller that keeps the operands between passes, so that none are made.
    #[cfg(feature = "models")]
    pub(super) fn with_kept_operands(mut self) -> Self {
        self.product.makes_operands = false;
        self
    }

    pub(super) fn cut_saved<V>(&self, batch: usize, take: Take<'_, V>) -> Saved<V> {
        Saved {
            masked_input: self.mask.map(|mask| mask.cut_saved(batch, take)),
            bias: self.bias.map(|bias| bias.cut_saved(take)),
            product: self.product.cut_saved(batch, take),
            tail: self.tail.cut(batch, take),
        }
    }

    pub(super) fn cut_scratch<V>(&self, batch: usize, take: Take<'_, V>) -> Scratch<V> {
        Scratch {
            mask: self.mask.map(|mask| mask.cut_scratch(batch, take)),
            product: self.product.cut_scratch(batch, take),
            tail: self.tail.cut(batch, take),
        }
    }

    pub(super) fn saved_size(&self) -> WorkspaceSize {
        WorkspaceSize::of(|batch, take| _ = self.cut_saved(batch, take))
    }

    pub(super) fn scratch_size(&self) -> WorkspaceSize {
        WorkspaceSize::of(|batch, take| _ = self.cut_scratch(batch, take))
    }
}

/// The size that serves for both.
pub(super) fn larger(first: WorkspaceSize, second: WorkspaceSize) -> WorkspaceSize {
    WorkspaceSize {
        fixed: first.fixed.max(second.fixed),
        per_example: first.per_example.max(second.per_example),
    }
}

impl Spec {
    /// The sizes of a [`Pass`](super::Pass)'s workspaces, for any device: `saved`, then `scratch`. The
    /// estimator is `None` for a pass of the mean.
    pub fn workspace_sizes(
        &self,
        precision: Precision,
        estimator: Option<Estimator>,
    ) -> [WorkspaceSize; 2] {
        // With the channels last, a GPU needs what a CPU does.
        let layout = ImageLayout::ChannelsFirst;
        let [on_cpu, on_gpu] = [false, true]
            .map(|on_gpu| self.workspace_sizes_at(Target { on_gpu, layout, precision }, estimator));
        [0, 1].map(|workspace| larger(on_cpu[workspace], on_gpu[workspace]))
    }

    /// The same for one target, and no larger than it needs. They differ only for a convolution on a
    /// GPU with the channels first, which may keep copies with the channels last.
    pub fn workspace_sizes_at(
        &self,
        target: Target,
        estimator: Option<Estimator>,
    ) -> [WorkspaceSize; 2] {
        let stages = Stages::new(self, target, estimator);
        [stages.saved_size(), stages.scratch_size()]
    }
}
