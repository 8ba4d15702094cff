//! A run's progress: a bar on a terminal, and about ten lines anywhere else.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use sparse_vd::Trainer;
use sparse_vd::train::Report;

use crate::outcome::Outcome;
use crate::output::note;

pub struct Progress {
    bar: ProgressBar,
    epochs: u64,
}

impl Progress {
    pub fn new(trainer: &Trainer<'_>) -> Outcome<Self> {
        let bar = ProgressBar::new(trainer.total_steps())
            .with_style(ProgressStyle::with_template("{wide_bar} {msg}  {eta:>3} left")?)
            .with_position(trainer.steps())
            .with_finish(ProgressFinish::AndClear);
        bar.reset_eta();
        Ok(Self { bar, epochs: trainer.config().epochs })
    }

    pub fn step(&self, report: Option<&Report>) {
        self.bar.inc(1);
        let Some(Report { epoch, scores, summary, .. }) = report else { return };
        let line = format!(
            "epoch {epoch}/{}  loss {:.4}  compression {:.1}x",
            self.epochs,
            scores.nll,
            summary.compression()
        );
        if !self.bar.is_hidden() {
            self.bar.set_message(line);
        } else if epoch.is_multiple_of(self.epochs.div_ceil(10)) || *epoch == self.epochs {
            note!("{line}");
        }
    }
}
