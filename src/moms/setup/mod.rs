//! What `setup` needs for any mom: changes to files that can be shown as well as made, and our
//! programs' places.

mod change;
mod programs;

pub use change::{Change, Entry};
pub use programs::{Programs, word};
