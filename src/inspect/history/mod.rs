//! Reads nodes' histories and accounting logs, and tells what the runs in them have used.

mod accounting;
pub mod join;
pub mod packed;
mod phases;
pub mod read;
mod starts;
#[cfg(test)]
mod tests;
pub mod totals;
pub mod users;

pub use cpusetctl_node::history::{Line, VERSION, best_walltime, file, readers};
