//! Wires the hooks into pbs_mom. The changes are worked out first, and then shown or made.

mod change;
pub mod openpbs;
mod programs;
pub mod torque;

pub use change::Change;
pub use programs::{Programs, word};
