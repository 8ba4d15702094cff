//! Where a run's model and checkpoints go.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use sparse_vd::Trainer;
use sparse_vd::io::{ModelFile, Reservation, check_writable};
use sparse_vd::nn::Snapshot;

use crate::outcome::Outcome;
use crate::output::note;

const EXTENSION: &str = "checkpoint";

pub struct RunFiles {
    out: PathBuf,
    pub checkpoint: PathBuf,
    /// When this run's own checkpoint was written. Any other file of that name is another run's.
    own_checkpoint: Option<SystemTime>,
    /// They go into each checkpoint.
    pub notes: serde_json::Value,
    _reservation: Reservation,
}

/// The file's name with one more extension.
pub fn beside(file: &Path, extension: &str) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(format!(".{extension}"));
    name.into()
}

fn modified(file: &Path) -> Option<SystemTime> {
    file.metadata().and_then(|metadata| metadata.modified()).ok()
}

/// The checkpoint that `--resume` means: the one beside the file, or else the file itself.
pub fn find_checkpoint(file: &Path) -> Outcome<PathBuf> {
    let names = [beside(file, EXTENSION), file.into()];
    let missing = || {
        format!("there is no checkpoint at {} or {}", names[1].display(), names[0].display()).into()
    };
    names.iter().find(|name| name.exists()).cloned().ok_or_else(missing)
}

impl RunFiles {
    /// Reserves the run's files, and checks that they can be written. A resumed run saves where it was going to,
    /// unless `out` says otherwise.
    pub fn new(out: Option<&Path>, resumed: Option<&Path>) -> Outcome<Option<Self>> {
        let named = resumed.filter(|file| file.extension().is_some_and(|found| found == EXTENSION));
        let Some(out) =
            out.map(PathBuf::from).or_else(|| named.map(|file| file.with_extension("")))
        else {
            return resumed.map_or(Ok(None), |_| {
                Err("this checkpoint was renamed, so say where to save with --out".into())
            });
        };
        let checkpoint = beside(&out, EXTENSION);
        check_writable(&out)?;
        check_writable(&checkpoint)?;
        let real = |file: &Path| file.canonicalize().ok();
        let own_checkpoint =
            resumed.filter(|file| real(file) == real(&checkpoint)).and_then(modified);
        let reservation = Reservation::for_run(&out)?;
        Ok(Some(Self {
            out,
            checkpoint,
            own_checkpoint,
            notes: serde_json::Value::Null,
            _reservation: reservation,
        }))
    }

    /// Another run's checkpoint is moved aside, never overwritten.
    pub fn save_checkpoint(&mut self, trainer: &mut Trainer<'_>) -> Outcome {
        if self.checkpoint.exists() && modified(&self.checkpoint) != self.own_checkpoint {
            let models = (1..).map(|number: u64| beside(&self.out, &number.to_string()));
            let mut names =
                models.filter(|model| !model.exists()).map(|model| beside(&model, EXTENSION));
            let spare = names
                .find(|name| !name.exists())
                .ok_or("no name is free for the old checkpoint")?;
            std::fs::rename(&self.checkpoint, &spare)
                .map_err(|error| format!("{}: {error}", spare.display()))?;
            note!("note: another run's checkpoint is now {}", spare.display());
        }
        trainer.save_checkpoint(&self.checkpoint, self.notes.clone())?;
        self.own_checkpoint = modified(&self.checkpoint);
        Ok(())
    }

    /// Saves the model, and removes this run's checkpoint.
    pub fn finish(&self, model: Snapshot) -> Outcome {
        ModelFile::of(model, &self.out)?.write()?;
        if self.own_checkpoint.is_some() && modified(&self.checkpoint) == self.own_checkpoint {
            // One that stays behind does no harm.
            let _ = std::fs::remove_file(&self.checkpoint);
        }
        note!("saved {}", self.out.display());
        Ok(())
    }
}
