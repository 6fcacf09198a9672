//! A job's life on this node, which is the same under any mom. This is the code that runs as root
//! before and after every job.
//!
//! Read `start/mod.rs`, `stop/mod.rs` and `reap/mod.rs` first. Each reads the node, decides in its
//! `plan.rs`, which does no I/O, and then applies the decision. Every change to a job passes `gate.rs`.

#![forbid(unsafe_code)]

// ALIASES
#[allow(unused_imports)]
use cpusetctl_linux::{problem, sets, text, ticket};
#[allow(unused_imports)]
use cpusetctl_place as placement;
#[allow(unused_imports)]
use cpusetctl_settings as settings;
#[allow(unused_imports)]
extern crate self as lifecycle;
#[allow(unused_imports)]
extern crate self as pbs;
#[allow(unused_imports)]
use cpusetctl_linux::host_name::{same_host, short_name};
// END

// The crate reaches cgroups, processes, the clock and the hardware only through these three modules.
// Its unit tests get fakes instead, so that `model/` can run the real code without root.
#[cfg(not(test))]
use cpusetctl_linux::{cgroup, machine, sys};
#[cfg(test)]
use model::linux::{cgroup, machine, sys};

pub mod controllers;
pub mod gate;
mod grant;
pub mod health;
pub mod history;
pub mod holding;
mod job;
mod job_id;
pub mod memory;
#[cfg(test)]
mod model;
mod mom;
mod mom_home;
mod node;
pub mod ownership;
pub mod parent;
pub mod privacy;
pub mod reap;
mod server;
pub mod start;
pub mod stop;
pub mod store;
pub mod strays;
pub mod testing;

pub use self::{
    grant::{Basis, Grant, GrantedGpus, SHOW_ALL_JOBS, Share, UnknownShare},
    job::{LocalJob, Phase, RunId},
    job_id::JobId,
    mom::{Mom, MomBehaviour},
    mom_home::{MomHome, MomsJobs},
    node::Node,
    server::{Answer, JobOnServer, JobState, NodeListing, Part, ServerView, Whereabouts},
};
