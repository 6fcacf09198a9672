//! The kernel's side: cgroup v1, the legacy cpuset mount and cgroup v2. The only writer of
//! cgroupfs.

mod controller;
mod cpu;
mod cpuset;
pub mod devices;
mod directory;
mod hierarchy;
mod job;
mod members;
pub mod memory;
pub mod scope;

pub use controller::Controller;
pub use cpuset::CpusAndMems;
pub use directory::Cgroup;
pub use hierarchy::{Hierarchy, Version};
pub use job::{JobCgroup, Limits, Usage};
pub use memory::{MemoryLimit, MemoryUsage};
