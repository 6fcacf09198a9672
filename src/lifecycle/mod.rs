//! A job's life on this node, the same under any mom.
//!
//! Each of `start/`, `stop/`, `reap/` and `reconcile/` reads, then decides, then applies. The
//! deciding is in its `plan.rs`, which does no I/O. Every change to a job passes `gate.rs`.

pub mod adopt;
pub mod controllers;
mod gate;
pub mod health;
mod history_writer;
mod holding;
pub mod inherit;
mod job;
mod jobs;
pub mod load;
pub mod memory;
mod mom;
pub mod ownership;
pub mod parent;
pub mod pinning;
pub mod privacy;
pub mod reap;
pub mod reconcile;
mod report;
pub mod start;
pub mod stop;
mod strays;
#[cfg(test)]
mod testing;
pub mod unconfined;

pub use self::{
    job::{LocalJob, Phase, RunId},
    jobs::Jobs,
    mom::{Basis, Grant, GrantedGpus, Habits, Mom},
};
