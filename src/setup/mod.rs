//! `setup`: gives a mom our hooks, which is called wiring it, and takes them out again.
//!
//! Torque is wired through files on each node. OpenPBS is wired through `qmgr` on the server.
//! `doctor` uses this module too, to compare a mom with what `setup` would write.

mod change;
pub mod openpbs;
pub mod parent;
pub mod privacy;
pub mod torque;

pub use change::{Change, Entry};
