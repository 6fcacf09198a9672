//! A job's memory.
//!
//! | file | deals with |
//! |---|---|
//! | `limit.rs` | the job's own limit |
//! | `joint.rs` | the limit on all jobs together |
//! | `fence.rs` | how much memory is free on each NUMA node |
//! | `samples.rs` | the job's peak, without its file cache |
//! | `kills.rs` | the processes that the kernel has killed for memory |
//! | `cache.rs` | the file cache that an ended job leaves |

pub(crate) mod cache;
pub(crate) mod fence;
pub mod joint;
pub mod kills;
pub mod limit;
pub mod samples;
