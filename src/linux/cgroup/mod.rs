//! Reads and changes cgroups, on cgroup v1, on the legacy cpuset mount and on cgroup v2. In the
//! main program, only this module writes to the cgroup file systems.
//!
//! [`Hierarchy`] is the mounted cgroup tree, [`Cgroup`] is one directory in it, and [`JobCgroup`]
//! is all the directories of one job.

mod controller;
mod cpu;
mod cpuset;
pub mod devices;
mod directory;
mod hierarchy;
mod job;
mod members;
pub mod memory;
mod offline;
pub mod scope;
mod waits;

pub use controller::Controller;
pub use cpuset::CpusAndMems;
pub use directory::Cgroup;
pub use hierarchy::{Hierarchy, Version};
pub use job::{JobCgroup, Limits, Usage};
pub use memory::{MemoryLimit, MemoryUsage};
pub use offline::ParentAsSeen;
pub use waits::Waits;
