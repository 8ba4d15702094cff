//! What the commands print. Results go to standard output, and notes to standard error.

use std::io::{ErrorKind, Write as _};
use std::path::Path;

use sparse_vd::io::check_writable;

use crate::outcome::{Outcome, misuse};

/// The name of standard input.
pub const STDIN: &str = "-";

/// Prints a line to standard error. Unlike `eprintln!`, it survives a closed pipe.
macro_rules! note {
    ($($message:tt)+) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stderr(), $($message)+);
    }};
}
pub(crate) use note;

/// Prints a result. A reader that has gone away is not an error.
pub fn print(text: &str) -> Outcome {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("cannot print the result: {error}").into())
        }
        _ => Ok(()),
    }
}

/// Fails unless each output can be written, and none is one of the inputs or another output.
pub fn check_outputs(outputs: &[Option<&Path>], inputs: &[Option<&Path>]) -> Outcome {
    let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    // The shell may have opened a file as standard input.
    let source = |&path: &&Path| real(if path == STDIN { Path::new("/dev/stdin") } else { path });
    let mut taken: Vec<_> = inputs.iter().flatten().map(source).collect();
    for path in outputs.iter().flatten() {
        check_writable(path)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_idx = path.exists() && (name.contains("ubyte") || name.contains("idx"));
        let folder = real(path).and_then(|path| path.parent().map(Path::to_path_buf));
        if taken.contains(&real(path)) || is_idx && taken.contains(&folder) {
            return Err(misuse(&format!(
                "{} is already an input or an output of this command; write to another file",
                path.display()
            ))
            .into());
        }
        taken.push(real(path));
    }
    Ok(())
}
