//! A framework's modules as a chain, before the size of their images is known.

use super::modules::{Module, lower};
use crate::error::require;
use crate::ops::Pooling;
use crate::{Activation, Error, Result};

/// Modules in an order that a model file can hold, and that PyTorch can run: convolutions, then a
/// `Flatten`, then linear layers. The sides of the convolutions' images do not matter yet.
#[derive(Clone, Debug)]
pub struct Outline {
    modules: Vec<Module>,
    takes_images: bool,
    gives_images: bool,
    flattens_its_input: bool,
}

impl Outline {
    /// Fails, naming the module, unless they are in such an order.
    pub fn new(modules: Vec<Module>) -> Result<Self> {
        let layers = lower(&modules)?;
        let (Some(first), Some(last)) = (layers.first(), layers.last()) else {
            return Err(Error::Invalid("a model needs at least one layer".into()));
        };
        require!(
            last.spec.activation == Activation::Identity,
            "a model must end in a layer with no activation"
        );
        let takes_images = first.spec.convolution().is_some();
        let mut has_images = takes_images;
        for (place, module) in modules.iter().enumerate().skip(first.place) {
            let needs_images = match module {
                Module::Layer(spec) => spec.convolution().is_some(),
                _ => module.pool().is_some() || has_images,
            };
            require!(
                needs_images == has_images,
                "module {place} is out of place: convolutions come first, and then a Flatten"
            );
            has_images &= *module != Module::Flatten;
        }
        let flattens_its_input = !takes_images && modules.contains(&Module::Flatten);
        Ok(Self { modules, takes_images, gives_images: has_images, flattens_its_input })
    }

    /// Whether the first layer is a convolution.
    pub fn takes_images(&self) -> bool {
        self.takes_images
    }

    /// Whether the output is an image that no `Flatten` follows.
    pub fn gives_images(&self) -> bool {
        self.gives_images
    }

    /// Whether it starts with linear layers, and takes all dimensions after the first as features.
    pub fn flattens_its_input(&self) -> bool {
        self.flattens_its_input
    }

    /// The modules for inputs of this height and width, which matter only if it takes images.
    pub fn on_image(&self, [height, width]: [usize; 2]) -> Result<Vec<Module>> {
        let mut image = [0, height, width];
        let mut modules = self.modules.clone();
        for (place, module) in modules.iter_mut().enumerate() {
            let at_place = |error| Error::Invalid(format!("module {place}: {error}"));
            let [_, sides @ ..] = image;
            if let Module::Layer(spec) = module {
                *spec = spec.on_image(sides);
                spec.check().map_err(at_place)?;
                image = spec.output();
            } else if let Some(window) = module.pool() {
                let pooling = Pooling { input: image, window };
                pooling.check().map_err(at_place)?;
                image = pooling.output();
            }
        }
        Ok(modules)
    }
}
