//! Whether modules form a chain that a model file can hold, and what its shapes are.

use pyo3::prelude::*;
use serde_json::Value;
use sparse_vd::io::{self, Metadata, Module};

use crate::Result;

/// PyTorch's convolutions know their channels, but not the sides of their images.
pub fn with_placeholder_image(mut entry: Value) -> Value {
    if let Some(Value::Array(input)) = entry.get_mut("input") {
        input.resize(3, 1.into());
    }
    entry
}

/// Modules that have passed the checks of [`io::Outline`].
#[pyclass(frozen)]
pub struct Outline {
    outline: io::Outline,
}

/// The same on an input of one size.
#[pyclass(frozen, get_all)]
pub struct Architecture {
    /// As a model file has it.
    json: String,
    inputs: usize,
    outputs: usize,
}

#[pymethods]
impl Outline {
    /// From a list of entries as a model file has them, without the sides of any image.
    #[new]
    fn new(entries: &str) -> Result<Self> {
        let entries: Vec<Value> = serde_json::from_str(entries)?;
        let modules = entries.into_iter().map(with_placeholder_image).map(serde_json::from_value);
        let modules = modules.collect::<serde_json::Result<Vec<Module>>>()?;
        Ok(Self { outline: io::Outline::new(modules)? })
    }

    #[getter]
    fn takes_images(&self) -> bool {
        self.outline.takes_images()
    }

    #[getter]
    fn gives_images(&self) -> bool {
        self.outline.gives_images()
    }

    #[getter]
    fn flattens_its_input(&self) -> bool {
        self.outline.flattens_its_input()
    }

    /// `image` is an input's height and width, if the chain takes images.
    fn fit(&self, image: Option<[usize; 2]>) -> Result<Architecture> {
        let architecture = self.outline.on_image(image.unwrap_or([1, 1]))?;
        let json = serde_json::to_string(&architecture)?;
        let [inputs, outputs] = Metadata { architecture, ..Metadata::default() }.widths()?;
        Ok(Architecture { json, inputs, outputs })
    }
}
