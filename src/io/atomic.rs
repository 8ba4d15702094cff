//! Replacing a file in one step.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::{Error, Result};

/// The file that a path names, through any link, its permissions, and a temporary file beside it.
fn stage(path: &Path) -> io::Result<(PathBuf, fs::Permissions, TempPath)> {
    // A link whose target does not exist yet cannot be canonicalised.
    let dangling =
        || fs::read_link(path).map_or(path.into(), |link| path.parent().unwrap_or(path).join(link));
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(dangling()))?;
    let existing = match fs::metadata(&target) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        found => Some(found?),
    };
    let names_folder = path.to_string_lossy().ends_with(std::path::is_separator);
    if names_folder || existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("this is a folder or a device, not a file"));
    }
    // `create_new` gives the permissions of any other new file, where `tempfile` would give 0600.
    let create = |path: &Path| fs::File::create_new(path);
    let staged = tempfile::Builder::new().make_in(target.parent().unwrap_or(&target), create)?;
    // The file that it replaces may be private.
    #[cfg(unix)]
    if let Some(existing) = &existing {
        use std::os::unix::fs::PermissionsExt;
        let writable = existing.permissions().mode() | 0o200;
        staged.as_file().set_permissions(fs::Permissions::from_mode(writable))?;
    }
    let permissions = existing.map_or_else(|| staged.as_file().metadata(), Ok)?.permissions();
    Ok((target, permissions, staged.into_temp_path()))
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
        let (target, permissions, staged) = stage(path)?;
        write(&staged)?;
        let written = fs::File::options().write(true).open(&staged)?;
        if written.metadata()?.permissions() != permissions {
            written.set_permissions(permissions)?;
        }
        written.sync_all()?;
        drop(written);
        Ok(staged.persist(target)?)
    };
    attempt().map_err(Error::io(path))
}
