//! Replacing a file in one step.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::Reservation;
use crate::{Error, Result};

/// The file that a path names, through any link.
pub(super) fn target_of(path: &Path) -> io::Result<PathBuf> {
    // A link whose target does not exist yet cannot be canonicalised.
    let dangling =
        || fs::read_link(path).map_or(path.into(), |link| path.parent().unwrap_or(path).join(link));
    fs::canonicalize(path).or_else(|_| std::path::absolute(dangling()))
}

/// An empty file that is to take the place of another.
struct Staged {
    path: PathBuf,
    target: PathBuf,
    permissions: fs::Permissions,
    _folder: Reservation,
}

fn stage(path: &Path) -> io::Result<Staged> {
    let target = target_of(path)?;
    let existing = match fs::metadata(&target) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        found => Some(found?),
    };
    let names_folder = path.to_string_lossy().ends_with(std::path::is_separator);
    if names_folder || existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("this is a folder or a device, not a file"));
    }
    let folder = Reservation::for_saving(&target)?;
    let path = folder.folder().join("staged");
    let file = fs::File::create_new(&path)?;
    // The file that it replaces may be private.
    #[cfg(unix)]
    if let Some(existing) = &existing {
        use std::os::unix::fs::PermissionsExt;
        let writable = existing.permissions().mode() | 0o200;
        file.set_permissions(fs::Permissions::from_mode(writable))?;
    }
    let permissions = existing.map_or_else(|| file.metadata(), Ok)?.permissions();
    Ok(Staged { path, target, permissions, _folder: folder })
}

/// Fails now if a model could not be saved at `path` later. It changes nothing.
pub fn check_writable(path: impl AsRef<Path>) -> Result<()> {
    stage(path.as_ref()).map(drop).map_err(Error::io(path.as_ref()))
}

/// Writes a file, leaving either the old file or the whole new one, whatever happens meanwhile.
pub fn replace(path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
    replace_with(path.as_ref(), |staged| fs::write(staged, bytes))
}

/// The same, where `write` fills or replaces the file that it is given.
pub(super) fn replace_with(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let attempt = || -> io::Result<()> {
        let Staged { path: staged, target, permissions, _folder } = stage(path)?;
        write(&staged)?;
        let written = fs::File::options().write(true).open(&staged)?;
        if written.metadata()?.permissions() != permissions {
            written.set_permissions(permissions)?;
        }
        written.sync_all()?;
        drop(written);
        fs::rename(staged, target)
    };
    attempt().map_err(Error::io(path))
}
