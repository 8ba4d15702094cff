//! Model files: one safetensors file, with tensors named as in `torch.nn.Sequential`.

mod atomic;
mod container;
mod modules;
mod outline;
mod reserve;
mod state;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use bytemuck::pod_collect_to_vec;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError};
use serde::{Deserialize, Serialize};

pub use atomic::{check_writable, replace};
pub use modules::Module;
pub(crate) use modules::{PlacedLayer, of_specs, to_specs};
pub use outline::Outline;
pub use reserve::Reservation;
pub use state::{STATE_VERSION, StateEntry, StateFile, stored_bytes};

use container::{Kind, Views};

use crate::nn::{Likelihood, Preprocessing, Provenance, Sequential, Snapshot, check_chain};
use crate::{Device, Error, Result};

/// The version of the file format that this crate writes. It reads every earlier one.
pub const FORMAT_VERSION: u32 = 2;

const KIND: Kind = Kind { key: "sparse_vd", name: "model", version: FORMAT_VERSION };

/// What a file says of its model, beside the tensors.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Metadata {
    /// Its modules, whose places give the tensors their names.
    pub architecture: Vec<Module>,
    /// What is done to raw examples.
    pub preprocessing: Option<Preprocessing>,
    /// What the outputs mean.
    #[serde(default)]
    pub likelihood: Likelihood,
    /// What it was trained on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provenance: Option<Provenance>,
    /// For a pruned model, what it was before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pruned: Option<Origin>,
    /// For a posterior around the model, which kind the tensors `posterior.*` hold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub posterior: Option<PosteriorKind>,
    /// A checkpoint's run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub training: Option<serde_json::Value>,
}

impl Metadata {
    /// The widths of the architecture's input and of its output.
    pub fn widths(&self) -> Result<[usize; 2]> {
        let layers = to_specs(&self.architecture)?;
        check_chain(layers.iter().map(|layer| &layer.spec))?;
        Ok([layers[0].spec.inputs(), layers[layers.len() - 1].spec.outputs()])
    }
}

/// A posterior that is stored beside a model.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum PosteriorKind {
    /// A Gaussian over a subnetwork.
    Laplace {
        /// Its prior's precision.
        prior_precision: f64,
        /// What a classifier's logits are divided by, last of all.
        temperature: Option<f64>,
    },
    /// Samples of all weights.
    Draws {
        /// How many.
        count: usize,
    },
}

/// What a pruned model was before.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    /// The width of its input.
    pub features: usize,
    /// Each layer's weights, as a matrix.
    pub weights: Vec<[usize; 2]>,
}

/// A tensor's values.
#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    /// Parameters.
    F32(Vec<f32>),
    /// Small indices.
    U16(Vec<u16>),
    /// Any indices.
    U32(Vec<u32>),
    /// A posterior's factor.
    F64(Vec<f64>),
}

impl Values {
    fn stored(&self) -> (Dtype, &[u8]) {
        match self {
            Self::F32(values) => (Dtype::F32, bytemuck::cast_slice(values)),
            Self::U16(values) => (Dtype::U16, bytemuck::cast_slice(values)),
            Self::U32(values) => (Dtype::U32, bytemuck::cast_slice(values)),
            Self::F64(values) => (Dtype::F64, bytemuck::cast_slice(values)),
        }
    }
}

/// The contents of a model file, in host memory. [`Sequential::save`] and [`Sequential::load`] are
/// the short way; a framework with modules of its own can work with this.
#[derive(Clone, Debug, Default)]
pub struct ModelFile {
    /// Where it is read from or written to.
    pub path: PathBuf,
    /// What the model is.
    pub metadata: Metadata,
    /// Each tensor's dimensions and values, by name.
    pub tensors: BTreeMap<String, (Vec<usize>, Values)>,
}

impl ModelFile {
    /// A model's file, not yet written.
    pub fn of(model: Snapshot, path: &Path) -> Result<Self> {
        // What is saved must load again.
        model.check().map_err(|error| {
            Error::file(
                path,
                format!(
                    "not saved, because training has diverged: {error}; lower the learning rate"
                ),
            )
        })?;
        let (architecture, places) = of_specs(&model.specs());
        let metadata = Metadata {
            architecture,
            preprocessing: model.preprocessing,
            likelihood: model.likelihood,
            provenance: model.provenance,
            ..Metadata::default()
        };
        let mut file = Self { path: path.into(), metadata, ..Self::default() };
        for ((spec, parameters), place) in model.layers.into_iter().zip(places) {
            for ((name, dimensions), values) in spec.names().zip(spec.dimensions()).zip(parameters)
            {
                file.insert(format!("{place}.{name}"), &dimensions, values);
            }
        }
        Ok(file)
    }

    /// Checks the model, and takes its tensors out.
    pub fn take_model(&mut self) -> Result<Snapshot> {
        if self.metadata.pruned.is_some() {
            return Err(self.problem(
                "this is a pruned model, which can only be run; use the file that it was made from",
            ));
        }
        let mut layers = Vec::new();
        for PlacedLayer { spec, place } in
            to_specs(&self.metadata.architecture).map_err(|error| self.problem(error))?
        {
            let named = spec.names().zip(spec.dimensions());
            let parameters = named
                .try_map(|(name, dimensions)| self.take(&format!("{place}.{name}"), &dimensions))?;
            parameters
                .check(&spec)
                .map_err(|error| self.problem(format!("module {place}: {error}")))?;
            layers.push((spec, parameters));
        }
        let Metadata { preprocessing, likelihood, provenance, .. } = self.metadata.clone();
        let model = Snapshot { layers, preprocessing, likelihood, provenance };
        model.check().map(|()| model).map_err(|error| self.problem(error))
    }

    pub(crate) fn insert(&mut self, name: String, shape: &[usize], values: Vec<f32>) {
        self.tensors.insert(name, (shape.to_vec(), Values::F32(values)));
    }

    /// In 16 bits each, if all fit.
    pub(crate) fn insert_indices(&mut self, name: String, indices: &[u32]) {
        let narrow = indices.iter().map(|&index| u16::try_from(index)).collect::<Result<_, _>>();
        self.tensors.insert(
            name,
            (vec![indices.len()], narrow.map_or_else(|_| Values::U32(indices.into()), Values::U16)),
        );
    }

    pub(crate) fn take_indices(&mut self, name: &str) -> Result<Vec<u32>> {
        match self.tensors.remove(name) {
            Some((_, Values::U16(indices))) => Ok(indices.into_iter().map(u32::from).collect()),
            Some((_, Values::U32(indices))) => Ok(indices),
            _ => Err(self.problem(format!("there is no tensor `{name}` of unsigned indices"))),
        }
    }

    pub(crate) fn take(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        match self.tensors.remove(name) {
            Some((found, Values::F32(values))) if found == shape => Ok(values),
            Some((found, values)) if found == shape => {
                Err(self.problem(format!("`{name}` is {}, not F32", values.stored().0)))
            }
            Some((found, _)) => {
                Err(self
                    .problem(format!("`{name}` has shape {found:?}, but should have {shape:?}")))
            }
            None => Err(self.problem(format!("the tensor `{name}` is missing"))),
        }
    }

    pub(crate) fn problem(&self, problem: impl Display) -> Error {
        Error::file(&self.path, problem)
    }

    /// Writes it atomically: the file is either as it was, or whole and new.
    pub fn write(&self) -> Result<()> {
        let (views, metadata) = self.contents().map_err(|error| self.problem(error))?;
        container::write(&self.path, views, metadata)
    }

    /// What `write` writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.contents()
            .and_then(|(views, metadata)| safetensors::serialize(views, Some(metadata)))
            .map_err(|error| self.problem(error))
    }

    fn contents(&self) -> Result<(Views<'_>, HashMap<String, String>), SafeTensorError> {
        let views = self.tensors.iter().map(|(name, (shape, values))| {
            TensorView::new(values.stored().0, shape.clone(), values.stored().1)
                .map(|view| (name, view))
        });
        let views = views.collect::<Result<_, _>>()?;
        let metadata = KIND.envelope(&self.metadata, &views)?;
        Ok((views, metadata))
    }

    /// Reads a file, and verifies its version and its checksum.
    pub fn read(path: &Path) -> Result<Self> {
        Self::from_bytes(&container::read(path)?, path)
    }

    /// The same for a file in memory. `path` names it in errors.
    pub fn from_bytes(bytes: &[u8], path: &Path) -> Result<Self> {
        let (metadata, tensors) = KIND.open(bytes, path)?;
        let mut file = Self { path: path.into(), metadata, ..Self::default() };
        for (name, tensor) in tensors.iter() {
            let values = match tensor.dtype() {
                Dtype::F32 => Values::F32(pod_collect_to_vec(tensor.data())),
                Dtype::U16 => Values::U16(pod_collect_to_vec(tensor.data())),
                Dtype::U32 => Values::U32(pod_collect_to_vec(tensor.data())),
                Dtype::F64 => Values::F64(pod_collect_to_vec(tensor.data())),
                other => return Err(file.problem(format!("`{name}` is {other}, not F32"))),
            };
            file.tensors.insert(name.into(), (tensor.shape().into(), values));
        }
        Ok(file)
    }
}

impl Sequential {
    /// Saves the model atomically: the file is either as it was, or whole and new.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        ModelFile::of(self.snapshot()?, path.as_ref())?.write()
    }

    /// Loads a saved model, or the model in a checkpoint, onto any device.
    pub fn load(device: &Device, path: impl AsRef<Path>) -> Result<Self> {
        Self::from_snapshot(device, &ModelFile::read(path.as_ref())?.take_model()?)
    }
}
