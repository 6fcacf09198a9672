//! Finds strays. When all of a job's CPUs go offline, cgroup v1 moves the job's processes into the
//! parent cpuset, and never moves them back. The job's end has to kill them there.

use anyhow::Result;

use crate::{
    LocalJob, Node,
    sys::process::{self, Identity, Pid},
};

/// The processes that are directly in the parent, whichever job they came from.
pub fn all(node: &Node) -> Result<Vec<Pid>> {
    node.parent()
        .map_or(Ok(Vec::new()), |parent| parent.own_processes())
}

/// The strays that certainly belong to this job. A stray must run as the job's owner, and have the
/// job's id in `PBS_JOBID`. A stray without that variable counts only if this is the owner's only
/// job that has lost all its CPUs.
pub fn of(node: &Node, job: &LocalJob) -> Result<Vec<Identity>> {
    let can_have_strays = node
        .cgroups
        .as_ref()
        .is_some_and(|hierarchy| hierarchy.loses_offline_cpus());
    let Some(uid) = job.uid().filter(|_| can_have_strays) else {
        return Ok(Vec::new());
    };
    let mut strays: Vec<_> = all(node)?.into_iter().filter_map(Identity::of).collect();
    strays.retain(|stray| process::real_uid(stray.pid) == Some(uid));
    if strays.is_empty() {
        return Ok(strays);
    }
    let mut emptied = node.all()?;
    emptied.retain(|other| other.uid() == Some(uid) && has_no_cpus(other));
    let is_only_one = matches!(&emptied[..], [only] if only.id == job.id);
    strays.retain(|stray| match process::variable(stray.pid, "PBS_JOBID") {
        Some(id) => id == job.id.as_str(),
        None => is_only_one,
    });
    Ok(strays)
}

fn has_no_cpus(job: &LocalJob) -> bool {
    let cpus = job
        .cgroup
        .as_ref()
        .and_then(|cgroup| cgroup.requested_cpus().ok());
    cpus.is_some_and(|cpus| cpus.is_empty())
}
