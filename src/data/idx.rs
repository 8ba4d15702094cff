//! IDX files, as MNIST and its relatives are published, and the embedded digits.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::text::gunzipped;
use super::{Dataset, Features, Targets};
use crate::{Error, Result};

/// The most data that an IDX file may hold once decompressed: 2 GiB, or 45 times MNIST.
pub const MAX_IDX_BYTES: u64 = 1 << 31;

/// One of a data set's two parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// The examples to fit.
    Train,
    /// The examples to score.
    Test,
}

impl Dataset {
    /// Reads one split from a folder of IDX files of bytes, gzipped or not.
    ///
    /// The files are found by the words in their names, in any letter case: `train`, or `t10k` or
    /// `test`; `images` or `labels`; and `ubyte` or `idx`.
    pub fn from_idx_folder(folder: impl AsRef<Path>, split: Split) -> Result<Self> {
        let folder = folder.as_ref();
        if folder.is_file() {
            return Err(Error::file(folder, "this is a file; give a folder of IDX files"));
        }
        let images = find(folder, split, "images")?;
        let labels = find(folder, split, "labels")?;
        let open = |path: &Path| File::open(path).map(BufReader::new).map_err(Error::io(path));
        pair((&images, open(&images)?), (&labels, open(&labels)?))
    }

    /// The embedded 8×8 handwritten digits: 1,438 to train on, and 359 to test.
    ///
    /// They are scikit-learn's copy of the UCI Optical Recognition of Handwritten Digits data
    /// (E. Alpaydin and C. Kaynak, CC BY 4.0), with every fifth image in the test split.
    pub fn digits(split: Split) -> Result<Self> {
        macro_rules! embedded {
            ($name:literal) => {
                (Path::new($name), &include_bytes!(concat!("../../data/digits/", $name))[..])
            };
        }
        match split {
            Split::Train => pair(
                embedded!("train-images-idx3-ubyte.gz"),
                embedded!("train-labels-idx1-ubyte.gz"),
            ),
            Split::Test => {
                pair(embedded!("test-images-idx3-ubyte.gz"), embedded!("test-labels-idx1-ubyte.gz"))
            }
        }
    }
}

fn find(folder: &Path, split: Split, content: &str) -> Result<PathBuf> {
    let splits: &[&str] = if split == Split::Train { &["train"] } else { &["t10k", "test"] };
    let mut found = Vec::new();
    for entry in folder.read_dir().map_err(Error::io(folder))? {
        let entry = entry.map_err(Error::io(folder))?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let words: Vec<_> = name.split(['-', '_', '.', ' ']).collect();
        let stem = words.strip_suffix(&["gz"]).unwrap_or(&words);
        let is_idx = stem.last().is_some_and(|word| *word == "ubyte" || word.starts_with("idx"));
        let wanted = stem.contains(&content) && splits.iter().any(|split| stem.contains(split));
        if is_idx && wanted && !name.starts_with('.') && entry.path().is_file() {
            found.push((stem.join("-"), entry.path()));
        }
    }
    // A file beside its own archive is one file, and the plain one sorts first.
    found.sort();
    found.dedup_by(|later, first| later.0 == first.0);
    match &found[..] {
        [(_, path)] => Ok(path.clone()),
        [] => {
            let name = format!(
                "{}-{content}-idx{}-ubyte",
                splits[0],
                if content == "images" { 3 } else { 1 }
            );
            Err(Error::file(folder, format!("there is no file like {name} or {name}.gz")))
        }
        [(a, _), (b, _), ..] => {
            Err(Error::file(folder, format!("both {a} and {b} could be the {content}; keep one")))
        }
    }
}

fn pair(images: (&Path, impl BufRead), labels: (&Path, impl BufRead)) -> Result<Dataset> {
    let ([examples, image @ ..], pixels) =
        read(images.1).map_err(|problem| Error::file(images.0, problem))?;
    let shape = [examples, image.iter().product()];
    let ([count, label @ ..], classes) =
        read(labels.1).map_err(|problem| Error::file(labels.0, problem))?;
    let width = label.iter().product();
    if [count, width] != [shape[0], 1] {
        let problem = format!("it holds {count}x{width} labels, but there are {} images", shape[0]);
        return Err(Error::file(labels.0, problem));
    }
    let targets = Targets::Labels(classes.into_iter().map(u32::from).collect());
    Dataset::new(Features::U8(pixels), shape, targets)
        .and_then(|data| data.with_image(image))
        .map_err(|error| Error::file(images.0, error))
}

/// Returns the number of items, their channels, height and width, and the bytes.
fn read(source: impl BufRead) -> Result<([usize; 4], Vec<u8>), String> {
    let describe = |error: std::io::Error| match error.kind() {
        ErrorKind::UnexpectedEof => "the file is cut short".into(),
        _ => format!("the file is corrupt or unreadable: {error}"),
    };
    let mut source = gunzipped(source).map_err(describe)?;
    let mut word = || {
        let mut bytes = [0; 4];
        source.read_exact(&mut bytes).map(|()| bytes).map_err(describe)
    };
    let rank = match word()? {
        [0, 0, 0x08, rank @ 1..=255] => rank,
        [0, 0, kind @ 0x09..=0x0E, _] => {
            return Err(format!(
                "its elements have IDX type {kind:#04x}; only unsigned bytes (0x08) are read"
            ));
        }
        _ => return Err("this is not an IDX file".into()),
    };
    let count = u64::from(u32::from_be_bytes(word()?));
    let mut image = [1u64; 3];
    for _ in 1..rank {
        image = [image[0].saturating_mul(image[1]), image[2], u32::from_be_bytes(word()?).into()];
    }
    let size = image.iter().fold(count.max(1), |size, side| size.saturating_mul(*side));
    if size > MAX_IDX_BYTES {
        return Err(format!("its header declares {size} bytes, past the limit of {MAX_IDX_BYTES}"));
    }
    let size = size * count.min(1);
    // The buffer grows with what is really there, so a lying header costs nothing. Asking for one
    // byte more finds trailing data, and makes the decoder verify its checksum.
    let mut bytes = Vec::new();
    source.take(size + 1).read_to_end(&mut bytes).map_err(describe)?;
    match bytes.len() as u64 {
        len if len < size => Err(format!("the file is cut short: it holds {len} of {size} bytes")),
        len if len > size => {
            Err(format!("the file holds more than the {size} bytes that its header declares"))
        }
        _ => Ok(([count, image[0], image[1], image[2]].map(|side| side as usize), bytes)),
    }
}
