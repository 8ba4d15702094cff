//! A pruned model's file.

use std::path::Path;

use super::{Pruned, PrunedLayer, Weights};
use crate::Result;
use crate::io::{Metadata, ModelFile, Origin, PlacedLayer, of_specs, to_specs};

const OFFSET: &str = "preprocessing.offset";
const SCALE: &str = "preprocessing.scale";

impl Pruned {
    /// Its file, not yet written.
    pub fn file(&self, path: &Path) -> ModelFile {
        let (architecture, places) =
            of_specs(&Vec::from_iter(self.layers.iter().map(|layer| layer.spec)));
        let pruned = Some(Origin {
            features: self.features,
            weights: self.layers.iter().map(|layer| layer.original).collect(),
        });
        let metadata = Metadata {
            architecture,
            likelihood: self.likelihood.clone(),
            preprocessing: self.preprocessing.clone(),
            provenance: self.provenance.clone(),
            pruned,
            ..Metadata::default()
        };
        let mut file = ModelFile { path: path.into(), metadata, ..ModelFile::default() };
        // As text, these would be the larger part of a small file.
        if let Some(mut preprocessing) = file.metadata.preprocessing.take() {
            file.insert(OFFSET.into(), &[self.features], std::mem::take(&mut preprocessing.offset));
            file.insert(SCALE.into(), &[self.features], std::mem::take(&mut preprocessing.scale));
            file.metadata.preprocessing = Some(preprocessing);
        }
        file.insert_indices("inputs".into(), &self.inputs);
        for (layer, place) in self.layers.iter().zip(places) {
            file.insert(format!("{place}.bias"), &[layer.bias.len()], layer.bias.clone());
            match &layer.weights {
                Weights::Dense(values) => file.insert(
                    format!("{place}.weight"),
                    &layer.spec.dimensions().theta,
                    values.clone(),
                ),
                Weights::Sparse { offsets, columns, values } => {
                    file.insert_indices(format!("{place}.offsets"), offsets);
                    file.insert_indices(format!("{place}.columns"), columns);
                    file.insert(format!("{place}.values"), &[values.len()], values.clone());
                }
            }
        }
        file
    }

    /// Saves it atomically: the file is either as it was, or whole and new.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.file(path.as_ref()).write()
    }

    /// Loads a pruned model, or prunes any other. Every index is checked.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_file(ModelFile::read(path.as_ref())?)
    }

    /// As [`load`](Self::load), from a file that has been read.
    pub fn from_file(mut file: ModelFile) -> Result<Self> {
        let Some(origin) = file.metadata.pruned.take() else {
            return Self::new(&file.take_model()?);
        };
        let specs = to_specs(&file.metadata.architecture).map_err(|error| file.problem(error))?;
        if specs.len() != origin.weights.len() {
            return Err(file.problem("it does not give the original size of each layer"));
        }
        let mut layers = Vec::new();
        for (PlacedLayer { spec, place }, original) in specs.into_iter().zip(origin.weights) {
            let name = |part: &str| format!("{place}.{part}");
            let weights = if file.tensors.contains_key(&name("weight")) {
                Weights::Dense(file.take(&name("weight"), &spec.dimensions().theta)?)
            } else {
                let offsets = file.take_indices(&name("offsets"))?;
                let columns = file.take_indices(&name("columns"))?;
                Weights::Sparse {
                    values: file.take(&name("values"), &[columns.len()])?,
                    offsets,
                    columns,
                }
            };
            layers.push(PrunedLayer {
                spec,
                original,
                weights,
                bias: file.take(&name("bias"), &[spec.out_channels()])?,
            });
        }
        let Metadata { mut preprocessing, likelihood, provenance, .. } =
            std::mem::take(&mut file.metadata);
        if let Some(preprocessing) = &mut preprocessing {
            preprocessing.offset = file.take(OFFSET, &[origin.features])?;
            preprocessing.scale = file.take(SCALE, &[origin.features])?;
        }
        let model = Self {
            features: origin.features,
            inputs: file.take_indices("inputs")?,
            layers,
            preprocessing,
            likelihood,
            provenance,
        };
        model
            .checked()
            .map_err(|error| file.problem(format!("the pruned model is corrupt: {error}")))
    }
}
