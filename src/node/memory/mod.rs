//! A job's memory: its nodes, its limit, the limit on all jobs together, its peak, its file cache, and
//! the kernel's kills.

pub(crate) mod cache;
pub(crate) mod fence;
pub mod joint;
pub mod kills;
pub mod limit;
pub mod samples;
