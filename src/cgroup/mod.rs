//! The kernel's side: cgroup v1, the legacy cpuset mount and cgroup v2. The only writer of
//! cgroupfs.

mod cpuset;
mod hierarchy;
mod job;
mod members;
mod scope;

pub use cpuset::{CpusAndMems, Cpuset};
pub use hierarchy::{Hierarchy, Version};
pub use job::{JobCgroup, Limits};
