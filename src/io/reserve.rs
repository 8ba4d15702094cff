//! A hidden folder beside a file, which one process at a time holds for its work on that file.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// The right to write a file. The system takes it back from a process that is killed, and the next
/// holder clears what that one left.
#[derive(Debug)]
pub struct Reservation {
    folder: PathBuf,
    _lock: File,
}

const LOCK: &str = "lock";

impl Reservation {
    /// Reserves a file for a whole run. It fails at once if another run has done so.
    pub fn for_run(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let lock = |file: &File| {
            file.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => io::Error::other(
                    "another run is writing to this file; wait for it, or choose another",
                ),
                TryLockError::Error(error) => error,
            })
        };
        super::atomic::target_of(path)
            .and_then(|target| Self::new(&target, "run", lock))
            .map_err(Error::io(path))
    }

    /// Waits for any other process that is saving the file.
    pub(super) fn for_saving(target: &Path) -> io::Result<Self> {
        Self::new(target, "saving", File::lock)
    }

    fn new(
        target: &Path,
        purpose: &str,
        lock: impl Fn(&File) -> io::Result<()>,
    ) -> io::Result<Self> {
        let name = crc32fast::hash(target.file_name().unwrap_or_default().as_encoded_bytes());
        let folder = target.with_file_name(format!(".sparse-vd-{name:08x}-{purpose}"));
        let lock_path = folder.join(LOCK);
        // The last holder removes the folder, perhaps while this process waits for its lock.
        loop {
            match fs::create_dir(&folder) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ if folder.is_symlink() => {
                    return Err(io::Error::other(format!("{} is a link", folder.display())));
                }
                _ => {}
            }
            let file = match File::options().append(true).create(true).open(&lock_path) {
                Err(error)
                    if error.kind() == io::ErrorKind::NotFound && !lock_path.is_symlink() =>
                {
                    continue;
                }
                opened => opened?,
            };
            // A file system with no locks leaves the writers to keep apart by themselves.
            lock(&file).or_else(|error| {
                if error.kind() == io::ErrorKind::Unsupported { Ok(()) } else { Err(error) }
            })?;
            if is_at(&file, &lock_path) {
                let reservation = Self { folder, _lock: file };
                return reservation.clear().map(|()| reservation);
            }
        }
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    fn clear(&self) -> io::Result<()> {
        for entry in self.folder.read_dir()? {
            let entry = entry?;
            if entry.file_name() != LOCK {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}

#[cfg(unix)]
fn is_at(file: &File, path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    file.metadata().is_ok_and(|open| path.metadata().is_ok_and(|named| named.ino() == open.ino()))
}

#[cfg(not(unix))]
fn is_at(_: &File, path: &Path) -> bool {
    path.exists()
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // Whatever stays behind, the next holder clears.
        let _ = self.clear();
        let _ = fs::remove_file(self.folder.join(LOCK));
        let _ = fs::remove_dir(&self.folder);
    }
}
