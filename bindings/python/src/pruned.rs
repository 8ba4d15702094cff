//! Pruned models.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use sparse_vd::DType;
use sparse_vd::io::{Metadata, ModelFile, replace};
use sparse_vd::sparse::{self, Program};
use sparse_vd::tensor::{ALIGNMENT, Location};

use crate::Result;
use crate::file::{Tensors, file_of};
use crate::memory::{Flat, Matrix};
use crate::place::Place;

/// A pruned model, ready to run.
#[pyclass(frozen)]
pub struct Pruned {
    model: sparse::Pruned,
    program: Program,
}

impl Pruned {
    fn of_file(file: ModelFile) -> Result<Self> {
        let model = sparse::Pruned::from_file(file)?;
        let (program, _) = model.compile();
        Ok(Self { model, program })
    }
}

#[pymethods]
impl Pruned {
    /// From the bytes of a model file.
    #[new]
    fn new(bytes: Cow<'_, [u8]>, name: PathBuf) -> Result<Self> {
        Self::of_file(ModelFile::from_bytes(&bytes, &name)?)
    }

    /// From what [`save`](crate::file::save) takes.
    ///
    /// # Safety
    /// The [package's promise](crate).
    #[staticmethod]
    unsafe fn of(py: Python<'_>, metadata: &str, tensors: Tensors) -> Result<Self> {
        // SAFETY: the caller's promise.
        py.detach(|| Self::of_file(unsafe { file_of("the model".into(), metadata, tensors) }?))
    }

    /// The same convolutions, on images of this height and width.
    fn on_image(&self, image: [usize; 2]) -> Result<Self> {
        let model = self.model.on_image(image)?;
        let (program, _) = model.compile();
        Ok(Self { model, program })
    }

    fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(self.model.file(Path::new("")).to_bytes()?)
    }

    /// Its preprocessing and likelihood, as JSON.
    fn ends(&self) -> String {
        let preprocessing = self.model.preprocessing();
        let likelihood = self.model.likelihood();
        serde_json::json!({"preprocessing": preprocessing, "likelihood": likelihood}).to_string()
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
        let (_, packed) = self.model.compile();
        PyByteArray::new(py, &packed)
    }

    /// The values in an input.
    #[getter]
    fn inputs(&self) -> usize {
        self.model.features()
    }

    /// The values in an output.
    #[getter]
    fn outputs(&self) -> usize {
        self.model.outputs()
    }

    /// An input's height and width.
    #[getter]
    fn input_sides(&self) -> [usize; 2] {
        let [_, height, width] = self.model.layers()[0].spec.input();
        [height, width]
    }

    /// An output's channels, height and width.
    #[getter]
    fn output_image(&self) -> [usize; 3] {
        let layers = self.model.layers();
        layers[layers.len() - 1].spec.output()
    }

    /// The weights that it had, divided by those that are left.
    fn compression(&self) -> f64 {
        self.model.summary().compression()
    }

    /// The bytes of scratch space for each example.
    fn scratch_bytes(&self, on_gpu: bool) -> usize {
        let location =
            if on_gpu { Location::Cuda { ordinal: 0, stream: 0 } } else { Location::Host };
        self.program.scratch_size(location).per_example * ALIGNMENT
    }

    /// The rows of `y` have no gaps.
    ///
    /// # Safety
    /// The [package's promise](crate).
    unsafe fn run(
        &self,
        py: Python<'_>,
        place: Place,
        packed: Flat,
        scratch: Option<Flat>,
        x: Matrix,
        y_address: u64,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        py.detach(|| unsafe {
            let device = place.device(None)?;
            let packed = packed.as_workspace().view(&device, DType::U8)?;
            let scratch = scratch.map(|bytes| bytes.as_workspace().view_mut(&device, DType::U8));
            let y = Matrix::packed(y_address, x.rows, self.program.outputs());
            let y = y.view_mut(&device, DType::F32)?;
            let x = x.view(&device, DType::F32)?;
            Ok(self.program.run(&device, packed, scratch.transpose()?, x, y)?)
        })
    }
}
