//! What model files and state files share: safetensors, with a version and a checksum.

use std::collections::HashMap;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{SafeTensorError, SafeTensors};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::atomic;
use crate::memory::require_free;
use crate::{Error, Result};

/// Tensors, in the order of their names.
pub(super) type Views<'a> = Vec<(&'a String, TensorView<'a>)>;

#[derive(Serialize, Deserialize)]
struct Envelope {
    format_version: u32,
    /// CRC-32 of the text of `model`, and then of the tensors' bytes in the order of their names.
    /// Other writers may leave it out.
    checksum: Option<u32>,
    model: Box<RawValue>,
}

/// A kind of file.
pub(super) struct Kind {
    /// All metadata is JSON under this one key. The format leaves the order of several keys open,
    /// which would let equal models differ in their bytes.
    pub key: &'static str,
    pub name: &'static str,
    /// The latest.
    pub version: u32,
}

fn checksum<'a>(model: &RawValue, tensors: impl Iterator<Item = &'a [u8]>) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(model.get().as_bytes());
    tensors.for_each(|bytes| hasher.update(bytes));
    hasher.finalize()
}

impl Kind {
    /// The metadata of a file of these tensors.
    pub(super) fn envelope(
        &self,
        description: &impl Serialize,
        views: &Views<'_>,
    ) -> Result<HashMap<String, String>, SafeTensorError> {
        let model = to_raw_value(description)?;
        let checksum = Some(checksum(&model, views.iter().map(|(_, view)| view.data())));
        let envelope = Envelope { format_version: self.version, checksum, model };
        Ok(HashMap::from([(self.key.into(), serde_json::to_string(&envelope)?)]))
    }

    /// Verifies a file's version and its checksum. `path` names it in errors.
    pub(super) fn open<'a, T: DeserializeOwned>(
        &self,
        bytes: &'a [u8],
        path: &Path,
    ) -> Result<(T, SafeTensors<'a>)> {
        let problem = |problem: String| Error::file(path, problem);
        let damaged = |error| {
            problem(format!("this is cut short, corrupt, or not a safetensors file ({error})"))
        };
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
        let text = header.metadata().as_ref().and_then(|entries| entries.get(self.key));
        let other_kind =
            || problem(format!("this safetensors file is not a sparse-vd {}", self.name));
        let (envelope, description) = self.parse(text.ok_or_else(other_kind)?).map_err(problem)?;

        let tensors = SafeTensors::deserialize(bytes).map_err(damaged)?;
        let mut by_name = Vec::from_iter(tensors.iter().map(|(name, view)| (name, view.data())));
        by_name.sort_unstable_by_key(|&(name, _)| name);
        let found = checksum(&envelope.model, by_name.into_iter().map(|(_, bytes)| bytes));
        if envelope.checksum.is_some_and(|stored| stored != found) {
            return Err(problem("the file is corrupt: it does not match its checksum".into()));
        }
        Ok((description, tensors))
    }

    fn parse<T: DeserializeOwned>(&self, text: &str) -> Result<(Envelope, T), String> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u32,
        }
        let corrupt = |error| format!("its metadata is corrupt: {error}");
        let Versioned { format_version } = serde_json::from_str(text).map_err(corrupt)?;
        if !(1..=self.version).contains(&format_version) {
            return Err(format!(
                "it has format version {format_version}, but this sparse-vd reads up to version {}; upgrade sparse-vd",
                self.version
            ));
        }
        let envelope: Envelope = serde_json::from_str(text).map_err(corrupt)?;
        let description = serde_json::from_str(envelope.model.get()).map_err(corrupt)?;
        Ok((envelope, description))
    }
}

/// The bytes of a file that fits into memory twice over.
pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    let found = std::fs::metadata(path).map_err(Error::io(path))?;
    if !found.is_file() {
        return Err(Error::file(path, "this is a folder or a device, not a model file"));
    }
    let bytes = usize::try_from(found.len().saturating_mul(2)).unwrap_or(usize::MAX);
    require_free(format_args!("loading {}", path.display()), bytes)?;
    std::fs::read(path).map_err(Error::io(path))
}

/// The file is either as it was, or whole and new.
pub(super) fn write(
    path: &Path,
    views: Views<'_>,
    metadata: HashMap<String, String>,
) -> Result<()> {
    atomic::replace_with(path, |staged| {
        safetensors::serialize_to_file(views, Some(metadata), staged).map_err(|error| match error {
            SafeTensorError::IoError(source) => source,
            other => std::io::Error::other(other),
        })
    })
}
