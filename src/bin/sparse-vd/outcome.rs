//! How a command ends.

use clap::error::ErrorKind;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// An error in the flags, which exits with clap's status.
pub fn misuse(message: &str) -> clap::Error {
    clap::Error::raw(ErrorKind::ArgumentConflict, format!("{message}\n"))
}
