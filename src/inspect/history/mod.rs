//! Reads nodes' histories and accounting logs, and tells what the runs in them have used.

mod accounting;
pub mod from_qstat;
pub mod harm;
pub mod join;
pub mod packed;
mod phases;
pub mod read;
mod starts;
pub mod sums;
#[cfg(test)]
mod tests;
pub mod totals;

pub use cpusetctl_node::history::{Ending, Line, VERSION, best_walltime, file, readers, share};
