//! Finds and attaches processes that belong to a job but run outside its cgroup. `reconcile` needs
//! this, and so does OpenPBS's hook after a restart from a checkpoint. Each has its own signs for
//! which job a process belongs to.

use anyhow::Result;
use cpusetctl_linux::sys::process::{self, Identity, Process};
use cpusetctl_node::{LocalJob, Node};

/// How often a caller searches again. A job can fork while its processes are being attached, so one
/// search may not find them all.
pub const MAX_PASSES: usize = 5;

/// Lists the live processes that are in no job's cgroup, each with its real uid. Only the uids that
/// `is_wanted` accepts are listed, and pbs_mom never is.
pub fn outside_all_jobs(node: &Node, is_wanted: impl Fn(u32) -> bool) -> Vec<(Process, u32)> {
    let Some(parent) = node.parent() else {
        return Vec::new();
    };
    let if_outside = |found: Process| {
        let uid = process::real_uid(found.pid).filter(|&uid| is_wanted(uid))?;
        let cgroup = process::cpuset(found.pid)?;
        let is_in_a_job = cgroup != *parent.name && cgroup.starts_with(&parent.name);
        (!is_in_a_job).then_some((found, uid))
    };
    process::all()
        .filter(|found| !found.is_zombie && !node.mom.home().is_daemon(found.pid))
        .filter_map(if_outside)
        .collect()
}

/// Moves a process into the job's cgroups. A process that has exited meanwhile is no error.
pub fn attach(node: &Node, job: &LocalJob, process: Identity) -> Result<()> {
    match node.attach(job, process) {
        Err(error) if process.is_alive() => Err(error),
        _ => Ok(()),
    }
}
