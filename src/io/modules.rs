//! Layers as the modules of a `torch.nn.Sequential`, and back.

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::nn::{Method, Spec};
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
    /// Max pooling.
    MaxPool2d(Window),
    /// It changes no value.
    Flatten,
    /// It makes the dense layer after it one of binary dropout.
    Dropout {
        /// The dropout rate.
        rate: f32,
    },
    /// A `linear` or `conv2d` layer, without its activation and pooling.
    #[serde(untagged)]
    Layer(Spec),
}

/// The modules, and each layer's place among them.
pub(crate) fn of_specs(specs: &[Spec]) -> (Vec<Module>, Vec<usize>) {
    let (mut modules, mut places) = (Vec::new(), Vec::new());
    for (index, spec) in specs.iter().enumerate() {
        places.push(modules.len());
        modules.push(Module::Layer(*spec));
        modules.extend(match spec.activation {
            Activation::Identity => None,
            Activation::Relu => Some(Module::Relu),
            Activation::Tanh => Some(Module::Tanh),
        });
        modules.extend(spec.pool.map(Module::MaxPool2d));
        let flattens = spec.convolution().is_some()
            && specs.get(index + 1).is_none_or(|next| next.convolution().is_none());
        modules.extend(flattens.then_some(Module::Flatten));
    }
    (modules, places)
}

/// The checked layers, each with its place. Both activations rise, so pooling may precede them.
pub(crate) fn to_specs(modules: &[Module]) -> Result<Vec<(Spec, usize)>> {
    let (mut layers, mut dropout): (Vec<(Spec, usize)>, _) = (Vec::new(), None);
    for (place, &module) in modules.iter().enumerate() {
        let last = layers.last_mut().map(|(spec, _)| spec).filter(|_| dropout.is_none());
        match (module, last) {
            (Module::Flatten, _) => {}
            (Module::Dropout { rate }, _) if dropout.is_none() => dropout = Some(rate),
            (Module::Layer(mut spec), _) => {
                if let Some(rate) = dropout.take() {
                    require!(
                        spec.method == Method::Dense,
                        "module {place} has noise of its own, so no dropout can precede it"
                    );
                    spec.method = Method::BinaryDropout { rate };
                }
                layers.push((spec, place));
            }
            (Module::Relu, Some(spec)) if spec.activation == Activation::Identity => {
                spec.activation = Activation::Relu
            }
            (Module::Tanh, Some(spec)) if spec.activation == Activation::Identity => {
                spec.activation = Activation::Tanh
            }
            (Module::MaxPool2d(window), Some(spec)) if spec.pool.is_none() => {
                spec.pool = Some(window)
            }
            _ => {
                return Err(Error::Invalid(format!(
                    "module {place} is out of place: a layer can have one dropout before it, and one activation and one pooling after it"
                )));
            }
        }
    }
    require!(dropout.is_none(), "a model cannot end in dropout");
    for (spec, place) in &layers {
        spec.check().map_err(|error| Error::Invalid(format!("module {place}: {error}")))?;
    }
    Ok(layers)
}
