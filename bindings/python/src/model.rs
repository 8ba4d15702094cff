//! Model files and pruned models.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use sparse_vd::io::{Metadata, ModelFile, Values, replace};
use sparse_vd::sparse::{self, Program};
use sparse_vd::tensor::{ALIGNMENT, Location};
use sparse_vd::{DType, Precision};

use crate::Result;
use crate::memory::{Flat, Matrix, Place, Target, workspace};

/// Each tensor's dimensions, and its adjacent f32 values in host memory.
type Tensors = BTreeMap<String, (Vec<usize>, Flat)>;

fn file_of(path: PathBuf, metadata: &str, tensors: Tensors) -> Result<ModelFile> {
    let copy = |(name, (dimensions, (address, len))): (String, (Vec<usize>, Flat))| {
        let values = if len == 0 {
            &[]
        } else {
            // SAFETY: the package's promise.
            unsafe { std::slice::from_raw_parts(address as *const f32, len) }
        };
        (name, (dimensions, Values::F32(values.into())))
    };
    Ok(ModelFile {
        path,
        metadata: serde_json::from_str(metadata)?,
        tensors: tensors.into_iter().map(copy).collect(),
    })
}

/// Writes a model file, if it would load again.
#[pyfunction]
pub fn save(py: Python<'_>, path: PathBuf, metadata: &str, tensors: Tensors) -> Result<()> {
    py.detach(|| {
        let file = file_of(path, metadata, tensors)?;
        file.clone().take_model()?;
        Ok(file.write()?)
    })
}

/// The widths of the input and of the output of the model that this metadata describes.
#[pyfunction]
pub fn widths(metadata: &str) -> Result<[usize; 2]> {
    Ok(serde_json::from_str::<Metadata>(metadata)?.widths()?)
}

type Loaded<'py> = (String, BTreeMap<String, Bound<'py, PyByteArray>>);

/// A checked model's metadata, and its parameters' bytes. A pruned model has none.
#[pyfunction]
pub fn load(py: Python<'_>, path: PathBuf) -> Result<Loaded<'_>> {
    let file = py.detach(|| ModelFile::read(&path))?;
    let mut tensors = BTreeMap::new();
    if file.metadata.pruned.is_none() {
        file.clone().take_model()?;
        for (name, (_, values)) in &file.tensors {
            if let Values::F32(values) = values {
                tensors.insert(name.clone(), PyByteArray::new(py, bytemuck::cast_slice(values)));
            }
        }
    }
    Ok((serde_json::to_string(&file.metadata)?, tensors))
}

/// A pruned model, ready to run.
#[pyclass(frozen)]
pub struct Pruned {
    model: sparse::Pruned,
    program: Program,
}

impl Pruned {
    fn of_file(file: ModelFile) -> Result<Self> {
        let model = sparse::Pruned::from_file(file)?;
        Ok(Self { program: model.compile().0, model })
    }
}

#[pymethods]
impl Pruned {
    /// From the bytes of a model file.
    #[new]
    fn new(bytes: Cow<'_, [u8]>, name: PathBuf) -> Result<Self> {
        Self::of_file(ModelFile::from_bytes(&bytes, &name)?)
    }

    /// From what [`save`] takes.
    #[staticmethod]
    fn of(py: Python<'_>, metadata: &str, tensors: Tensors) -> Result<Self> {
        py.detach(|| Self::of_file(file_of("the model".into(), metadata, tensors)?))
    }

    fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(self.model.file(Path::new("")).to_bytes()?)
    }

    /// Its preprocessing and likelihood, as JSON.
    fn ends(&self) -> String {
        serde_json::json!({"preprocessing": self.model.preprocessing(), "likelihood": self.model.likelihood()}).to_string()
    }

    /// With the preprocessing and the likelihood in this metadata.
    fn save(&self, path: PathBuf, metadata: &str) -> Result<()> {
        let Metadata { preprocessing, likelihood, .. } = serde_json::from_str(metadata)?;
        Ok(self.model.clone().with_ends(preprocessing, likelihood)?.save(path)?)
    }

    fn export_onnx(&self, path: PathBuf) -> Result<()> {
        Ok(replace(path, &self.model.to_onnx()?)?)
    }

    /// The block of bytes that `run` reads.
    fn packed<'py>(&self, py: Python<'py>) -> Bound<'py, PyByteArray> {
        PyByteArray::new(py, &self.model.compile().1)
    }

    /// The values in an input, and one output's channels, height and width.
    fn shapes(&self) -> (usize, [usize; 3]) {
        (self.model.features(), self.model.layers()[self.model.layers().len() - 1].spec.output())
    }

    /// Each layer's weights before pruning, and those that are left.
    fn weights(&self) -> Vec<(u64, u64)> {
        self.model.summary().layers.iter().map(|layer| (layer.weights, layer.kept)).collect()
    }

    /// The bytes of scratch space for each example.
    fn scratch_bytes(&self, gpu: bool) -> usize {
        self.program
            .scratch_size(if gpu {
                Location::Cuda { ordinal: 0, stream: 0 }
            } else {
                Location::Host
            })
            .per_example
            * ALIGNMENT
    }

    fn run(
        &self,
        py: Python<'_>,
        place: Place,
        packed: Flat,
        scratch: Option<Flat>,
        x: Matrix,
        y: u64,
    ) -> Result<()> {
        py.detach(|| {
            let (target, outputs) =
                (Target::new(place, Precision::F32, 0)?, self.program.outputs());
            let scratch =
                scratch.map(|room| target.view_mut(DType::U8, workspace(room))).transpose()?;
            let (packed, y) = (
                target.view(DType::U8, workspace(packed))?,
                target.view_mut(DType::F32, (y, x.1, outputs, outputs))?,
            );
            Ok(self.program.run(&target.device, packed, scratch, target.view(DType::F32, x)?, y)?)
        })
    }
}
