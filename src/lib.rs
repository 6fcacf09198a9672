//! The code of the `cpusetctl` program. It is a library only so that `hooks/packaging/manuals.rs`
//! can read the definition of the command line. It offers no API to others.

mod adopt;
mod bind;
mod cli;
mod doctor;
mod reconcile;
mod setup;
mod suggest;
#[cfg(test)]
mod tests;

pub use self::cli::{main, public_program};
