//! Layers as the modules of a `torch.nn.Sequential`, and back.

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::nn::{Method, PoolKind, Spec};
use crate::ops::Window;
use crate::{Activation, Error, Result};

/// An entry of a `torch.nn.Sequential`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Module {
    /// max(x, 0)
    Relu,
    /// tanh x
    Tanh,
    /// x·Φ(x)
    Gelu,
    /// Max pooling.
    MaxPool2d(Window),
    /// Average pooling.
    AvgPool2d(Window),
    /// It changes no value, only an image's shape.
    Flatten,
    /// It changes nothing.
    Identity,
    /// It makes the dense layer after it one of binary dropout.
    Dropout {
        /// The dropout rate.
        rate: f32,
    },
    /// A `linear` or `conv2d` layer, without its activation and pooling.
    #[serde(untagged)]
    Layer(Spec),
}

impl Module {
    /// Its activation, if it is one.
    fn activation(self) -> Option<Activation> {
        ACTIVATIONS
            .into_iter()
            .find(|&(module, _)| module == self)
            .map(|(_, activation)| activation)
    }

    /// Its window, if it pools.
    pub(super) fn pool(self) -> Option<Window> {
        if let Self::MaxPool2d(window) | Self::AvgPool2d(window) = self {
            Some(window)
        } else {
            None
        }
    }
}

/// Each activation's module.
const ACTIVATIONS: [(Module, Activation); 3] = [
    (Module::Relu, Activation::Relu),
    (Module::Tanh, Activation::Tanh),
    (Module::Gelu, Activation::Gelu),
];

/// A layer with the modules around it.
pub(crate) struct PlacedLayer {
    pub spec: Spec,
    /// The place of its own module, which its tensors are named after.
    pub place: usize,
}

/// The modules, and each layer's place among them.
pub(crate) fn of_specs(specs: &[Spec]) -> (Vec<Module>, Vec<usize>) {
    let mut modules = Vec::new();
    let mut places = Vec::new();
    for (index, spec) in specs.iter().enumerate() {
        places.push(modules.len());
        modules.push(Module::Layer(*spec));
        let activation = ACTIVATIONS.into_iter().find(|&(_, kind)| kind == spec.activation);
        modules.extend(activation.map(|(module, _)| module));
        modules.extend(spec.pool.map(match spec.pool_kind {
            PoolKind::Max => Module::MaxPool2d,
            PoolKind::Average => Module::AvgPool2d,
        }));
        let flattens = spec.convolution().is_some()
            && specs.get(index + 1).is_none_or(|next| next.convolution().is_none());
        modules.extend(flattens.then_some(Module::Flatten));
    }
    (modules, places)
}

/// The checked layers.
pub(crate) fn to_specs(modules: &[Module]) -> Result<Vec<PlacedLayer>> {
    let layers = lower(modules)?;
    for PlacedLayer { spec, place } in &layers {
        spec.check().map_err(|error| Error::Invalid(format!("module {place}: {error}")))?;
    }
    Ok(layers)
}

/// Gives each dropout, activation and pooling to its layer. It checks only their order.
pub(super) fn lower(modules: &[Module]) -> Result<Vec<PlacedLayer>> {
    let mut layers: Vec<PlacedLayer> = Vec::new();
    // The rate of a dropout that still waits for its layer.
    let mut dropout = None;
    for (place, &module) in modules.iter().enumerate() {
        let is_in_place = match module {
            Module::Flatten | Module::Identity => true,
            Module::Dropout { rate } => dropout.replace(rate).is_none(),
            Module::Layer(mut spec) => {
                if let Some(rate) = dropout.take() {
                    require!(
                        !spec.method.meaning().is_noisy(),
                        "module {place} has noise of its own, so no dropout can precede it"
                    );
                    spec.method = Method::BinaryDropout { rate };
                }
                layers.push(PlacedLayer { spec, place });
                true
            }
            _ => {
                let open_layer = layers.last_mut().filter(|_| dropout.is_none());
                open_layer.is_some_and(|layer| append(&mut layer.spec, module))
            }
        };
        require!(
            is_in_place,
            "module {place} is out of place: a layer can have one dropout before it, and one activation and one pooling after it; only max pooling may precede the activation, and only ReLU or tanh"
        );
    }
    require!(dropout.is_none(), "a model cannot end in dropout");
    Ok(layers)
}

/// Adds an activation or a pooling to a layer, and returns whether there was room for it.
fn append(spec: &mut Spec, module: Module) -> bool {
    let Some(activation) = module.activation() else {
        let is_average = matches!(module, Module::AvgPool2d(_));
        spec.pool_kind = if is_average { PoolKind::Average } else { PoolKind::Max };
        return std::mem::replace(&mut spec.pool, module.pool()).is_none();
    };
    let had_none = std::mem::replace(&mut spec.activation, activation) == Activation::Identity;
    // A layer pools last. Just where it can fuse its activation, the order makes no difference.
    had_none && (spec.pool.is_none() || spec.fused_activation() == activation)
}
