//! What the hooks of Torque's and OpenPBS's moms do.
//!
//! A hook finds out what the server has granted to a job, has the crate `cpusetctl-node` start or
//! end the job, and publishes the result. To publish is to make `qstat` show the CPUs that the job
//! really has. A mom is wired once `cpusetctl setup` has given it our hooks.
//!
//! For Torque, read `torque/prologue.rs` and `torque/epilogue.rs` first. For OpenPBS, read
//! `openpbs/hook/` and `openpbs/events.rs`. The files beside those two folders serve both moms.

pub mod described;
pub mod escaped;
pub mod inherit;
mod kill_advice;
pub mod lookups;
pub mod mom_config;
pub mod openpbs;
mod pbs_node;
pub mod programs;
pub mod refusals;
pub mod report;
pub mod summary;
pub mod testing;
pub mod torque;
pub mod unconfined;

pub use self::pbs_node::{PbsMom, PbsNode};
