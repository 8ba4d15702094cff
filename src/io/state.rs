//! State files: any framework's named tensors, where zeros take next to no room.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::{Deserialize, Serialize};

use super::container::{self, Kind};
use crate::error::require;
use crate::{Error, Result};

/// The version of state files that this crate writes. It reads every earlier one.
pub const STATE_VERSION: u32 = 1;

const KIND: Kind = Kind { key: "sparse_vd_state", name: "state", version: STATE_VERSION };

/// A mask pays once one value in this many is zero.
const SPARSE_FROM: usize = 8;

/// What a state says of one tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateEntry {
    /// Its element type, by its name in safetensors.
    pub dtype: Dtype,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// The tensor whose values it shares, if it is tied to one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub same_as: Option<String>,
}

impl StateEntry {
    fn value_bytes(&self) -> usize {
        self.dtype.bitsize().div_ceil(8)
    }

    fn bytes(&self) -> usize {
        self.shape.iter().fold(self.value_bytes(), |bytes, &side| bytes.saturating_mul(side))
    }
}

struct Stored<'a> {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Cow<'a, [u8]>,
}

/// Named tensors for inference. One with many zeros is stored as its other values and a deflated
/// mask of their places.
pub struct StateFile<'a> {
    path: PathBuf,
    entries: BTreeMap<String, StateEntry>,
    stored: BTreeMap<String, Stored<'a>>,
}

/// No framework's names hold a colon.
fn mask_name(name: &str) -> String {
    format!("{name}:mask")
}

/// The values with a bit that is set, and a bit for each value that says whether it is one of them.
fn split<const BYTES: usize>(bytes: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let (values, _) = bytes.as_chunks::<BYTES>();
    let is_kept = |value: &[u8; BYTES]| *value != [0; BYTES];
    let bits =
        |eight: &[_]| eight.iter().rfold(0, |bits, value| bits << 1 | u8::from(is_kept(value)));
    let kept = Vec::from_iter(values.iter().copied().filter(is_kept));
    (kept.into_flattened(), values.chunks(8).map(bits).collect())
}

/// About the bytes that a tensor takes in a state, if its zeros lie at random.
pub fn stored_bytes(values: u64, kept: u64, value_bytes: u64) -> u64 {
    if (values - kept.min(values)) * (SPARSE_FROM as u64) < values || values == 0 {
        return values * value_bytes;
    }
    let term = |share: f64| if share > 0.0 { -share * share.log2() } else { 0.0 };
    let density = kept as f64 / values as f64;
    let entropy = term(density) + term(1.0 - density);
    // Deflate's codes are whole bits long, and it wastes some on chance repeats.
    let mask_bits = (1.25 * entropy).min(1.0) * values as f64;
    kept * value_bytes + mask_bits as u64 / 8
}

impl<'a> StateFile<'a> {
    /// An empty one, to be written at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), entries: BTreeMap::new(), stored: BTreeMap::new() }
    }

    /// Adds a tensor, given its little-endian values row by row. A tied one needs none.
    pub fn insert(&mut self, name: &str, entry: StateEntry, bytes: &'a [u8]) -> Result<()> {
        if entry.same_as.is_none() {
            require!(bytes.len() == entry.bytes(), "`{name}` does not fill its shape");
            self.store(name, &entry, bytes).map_err(Error::io(&self.path))?;
        }
        self.entries.insert(name.into(), entry);
        Ok(())
    }

    fn store(&mut self, name: &str, entry: &StateEntry, bytes: &'a [u8]) -> std::io::Result<()> {
        let dtype = entry.dtype;
        let (kept, mask) = match entry.value_bytes() {
            1 => split::<1>(bytes),
            2 => split::<2>(bytes),
            4 => split::<4>(bytes),
            _ => split::<8>(bytes),
        };
        if (bytes.len() - kept.len()) * SPARSE_FROM < bytes.len() || entry.shape.len() < 2 {
            let whole = Stored { dtype, shape: entry.shape.clone(), bytes: bytes.into() };
            self.stored.insert(name.into(), whole);
            return Ok(());
        }
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(&mask)?;
        let mask = encoder.finish()?;
        let shape = vec![kept.len() / entry.value_bytes()];
        self.stored.insert(name.into(), Stored { dtype, shape, bytes: kept.into() });
        let mask = Stored { dtype: Dtype::U8, shape: vec![mask.len()], bytes: mask.into() };
        self.stored.insert(mask_name(name), mask);
        Ok(())
    }

    /// Writes it atomically: the file is either as it was, or whole and new.
    pub fn write(&self) -> Result<()> {
        let problem = |error| Error::file(&self.path, error);
        let mut views = Vec::new();
        for (name, Stored { dtype, shape, bytes }) in &self.stored {
            views.push((name, TensorView::new(*dtype, shape.clone(), bytes).map_err(problem)?));
        }
        let metadata = KIND.envelope(&self.entries, &views).map_err(problem)?;
        container::write(&self.path, views, metadata)
    }

    /// Reads a file, and verifies its version and its checksum.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = container::read(path)?;
        let (entries, tensors) = KIND.open(&bytes, path)?;
        let stored = tensors.iter().map(|(name, view)| {
            let bytes = view.data().to_vec().into();
            (name.into(), Stored { dtype: view.dtype(), shape: view.shape().into(), bytes })
        });
        Ok(Self { path: path.into(), entries, stored: stored.collect() })
    }

    /// Its tensors, by name.
    pub fn entries(&self) -> &BTreeMap<String, StateEntry> {
        &self.entries
    }

    /// Fills `out` with a tensor's values. Its size bounds the work, whatever the file claims.
    pub fn copy_to(&self, name: &str, out: &mut [u8]) -> Result<()> {
        let corrupt = || Error::file(&self.path, format!("its tensor `{name}` is corrupt"));
        let entry = self.entries.get(name).filter(|entry| entry.bytes() == out.len());
        let entry = entry.ok_or_else(corrupt)?;
        let source = entry.same_as.as_deref().unwrap_or(name);
        let stored = self.stored.get(source).filter(|stored| stored.dtype == entry.dtype);
        let values = &stored.ok_or_else(corrupt)?.bytes;
        let Some(deflated) = self.stored.get(&mask_name(source)) else {
            return (values.len() == out.len())
                .then(|| out.copy_from_slice(values))
                .ok_or_else(corrupt);
        };
        let size = entry.value_bytes();
        let mut mask = vec![0u8; (out.len() / size).div_ceil(8)];
        DeflateDecoder::new(&deflated.bytes[..]).read_exact(&mut mask).map_err(|_| corrupt())?;
        let mut kept = values.chunks_exact(size);
        out.fill(0);
        for (eight, mut bits) in out.chunks_mut(8 * size).zip(mask) {
            while bits != 0 {
                let start = bits.trailing_zeros() as usize * size;
                let place = eight.get_mut(start..start + size);
                let (place, value) = place.zip(kept.next()).ok_or_else(corrupt)?;
                place.copy_from_slice(value);
                bits &= bits - 1;
            }
        }
        if kept.next().is_some() { Err(corrupt()) } else { Ok(()) }
    }
}
