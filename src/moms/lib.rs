//! What the hooks of Torque's and OpenPBS's moms do.
//!
//! Each mom's folder finds out what the server has granted, has the node's crate start or end the
//! job, and publishes the result. The files beside those folders serve both moms.

// ALIASES
#[allow(unused_imports)]
use cpusetctl_linux::{cgroup, machine, problem, sets, sys, text, ticket};
#[allow(unused_imports)]
use cpusetctl_node::{self as lifecycle, store};
#[allow(unused_imports)]
use cpusetctl_pbs as pbs;
#[allow(unused_imports)]
use cpusetctl_place as placement;
#[allow(unused_imports)]
use cpusetctl_settings as settings;
// END

pub mod described;
pub mod inherit;
mod kill_advice;
pub mod mom_config;
pub mod openpbs;
mod pbs_node;
pub mod programs;
pub mod report;
pub mod summary;
pub mod testing;
pub mod torque;
pub mod unconfined;

pub use self::pbs_node::{PbsMom, PbsNode};
