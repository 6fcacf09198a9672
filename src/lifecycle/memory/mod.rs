//! A job's memory: its nodes, its limit, the limit on all jobs together, its peak, its file cache, and
//! the kernel's kills.

pub(super) mod advice;
pub(super) mod cache;
pub mod fence;
pub mod joint;
pub(super) mod kills;
pub mod limit;
pub mod samples;
