//! A job's ticket: root's word that the job is ready on this node, with all that a task needs to
//! know to join the job. No task starts without a ticket.
//!
//! `cpusetctl` writes tickets. The starter and its setuid helper read them, and compile this folder
//! into their own programs.
//!
//! A ticket is the symbolic link `/run/cpusetctl/ready/JOBID`, and the link's target is the text.
//! Unlike a file, a link is made whole or not at all, and is read in one system call. A link of less
//! than 128 bytes also takes no space in a tmpfs. The ticket of an unconfined job is always that
//! short, so observe mode works even when `/run` is full.

mod format;
mod variables;

use std::fs;

pub use self::{format::*, variables::*};

impl Ticket {
    /// Returns `None` if the job has no ticket in `store`, or if `job` is not a job id.
    pub fn read(store: &str, job: &str) -> Option<Self> {
        Self::read_with(store, job, |path| {
            fs::read_link(path).ok()?.to_str().map(str::to_owned)
        })
    }
}

#[cfg(test)]
mod tests;
