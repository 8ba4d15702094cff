//! From a file's bytes to its text.

use std::io::{BufRead, Read};

use encoding_rs::{Encoding, UTF_8};
use flate2::bufread::MultiGzDecoder;

/// The largest CSV file, once decompressed: 2 GiB.
pub const MAX_TABLE_BYTES: u64 = 1 << 31;

/// The source's bytes, decompressed if they are gzipped.
pub(super) fn gunzipped<'a>(mut source: impl BufRead + 'a) -> std::io::Result<Box<dyn Read + 'a>> {
    let gzipped = source.fill_buf()?.starts_with(&[0x1F, 0x8B]);
    Ok(if gzipped { Box::new(MultiGzDecoder::new(source)) } else { Box::new(source) })
}

pub(super) fn too_large() -> String {
    format!("it is past the limit of {MAX_TABLE_BYTES} bytes")
}

/// A byte-order mark overrides the encoding.
pub(super) fn read(source: impl BufRead, encoding: Option<&str>) -> Result<String, String> {
    let encoding = encoding.map_or(Ok(UTF_8), |name| {
        Encoding::for_label(name.as_bytes())
            .ok_or(format!("`{name}` is no text encoding; try utf-8, latin1 or windows-1252"))
    })?;
    let mut bytes = Vec::new();
    gunzipped(source)
        .and_then(|source| source.take(MAX_TABLE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("the file is corrupt or unreadable: {error}"))?;
    if bytes.len() as u64 > MAX_TABLE_BYTES {
        return Err(too_large());
    }
    let (text, used, malformed) = encoding.decode(&bytes);
    match text.find(|letter| letter == '\0' || malformed && letter == char::REPLACEMENT_CHARACTER) {
        None => Ok(text.into()),
        Some(place) => Err(format!(
            "line {} is not {} text; name the file's encoding with --encoding, such as windows-1252, or save it as CSV in UTF-8",
            1 + text[..place].matches('\n').count(),
            used.name()
        )),
    }
}
