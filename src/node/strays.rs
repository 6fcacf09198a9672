//! Processes in the jobs' parent itself. v1 moves a job's there for good when all its CPUs go offline.

use anyhow::Result;

use super::{Node, Resident};
use crate::{
    cgroup::Version,
    sys::process::{self, Pid},
};

pub fn all(node: &Node) -> Result<Vec<Pid>> {
    node.parent()
        .map_or(Ok(Vec::new()), |parent| parent.own_processes())
}

/// Those that are certainly the job's: its user's, with its `PBS_JOBID`, or with none if it is the
/// only job of that user that has lost all its CPUs.
pub fn of(node: &Node, job: &Resident) -> Result<Vec<Pid>> {
    let is_v1 = node
        .hierarchy
        .as_ref()
        .is_some_and(|hierarchy| hierarchy.version != Version::V2);
    let mut pids = if is_v1 { all(node)? } else { Vec::new() };
    pids.retain(|&pid| {
        job.uid()
            .is_some_and(|uid| process::real_uid(pid) == Some(uid))
    });
    if pids.is_empty() {
        return Ok(pids);
    }
    let has_no_cpus = |other: &Resident| {
        other
            .cpuset
            .as_ref()
            .is_some_and(|cpuset| cpuset.requested_cpus().is_ok_and(|cpus| cpus.is_empty()))
    };
    let mut emptied = node.residents()?;
    emptied.retain(|other| other.uid() == job.uid() && has_no_cpus(other));
    let is_only_one = matches!(&emptied[..], [only] if only.id == job.id);
    pids.retain(|&pid| {
        process::variable(pid, "PBS_JOBID").map_or(is_only_one, |id| id == job.id.as_str())
    });
    Ok(pids)
}
