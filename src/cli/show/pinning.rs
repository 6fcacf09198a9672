//! Reads which CPUs each process of a job is bound to. This doesn't need root.

use anyhow::Result;
use cpusetctl_linux::{
    sets::Cpus,
    sys::process::{self, Pid},
};
use cpusetctl_moms::lookups::JobProcesses;
use cpusetctl_node::LocalJob;
use serde::Serialize;

/// One process of a job.
#[derive(Default, Serialize)]
pub struct Member {
    pub pid: Pid,
    pub name: String,
    pub threads: usize,
    /// The CPUs that any of the process's threads may run on.
    pub affinity: Cpus,
    #[serde(skip)]
    running_threads: usize,
}

/// The job's processes, as far as the caller is allowed to see them.
pub fn members(job: &LocalJob) -> Result<Vec<Member>> {
    let read = |pid| {
        let masks: Vec<Cpus> = process::affinities(pid).collect();
        Some(Member {
            pid,
            name: process::name(pid)?,
            threads: masks.len(),
            affinity: Cpus::union_of(&masks),
            running_threads: process::runnable_threads(pid),
        })
    };
    let pids = job.read_other_processes()?.into_iter().flatten();
    Ok(pids.filter_map(read).collect())
}

/// Returns a warning if the job's processes crowd onto some of its CPUs and leave others unused.
/// Only processes that are bound to a part of the job's CPUs count, which leaves out the job's
/// shell.
pub fn crowding(members: &[Member], cpus: &Cpus) -> Option<String> {
    let bound = || {
        members
            .iter()
            .filter(|member| !cpus.is_subset(&member.affinity))
    };
    let used = Cpus::union_of(bound().map(|member| &member.affinity));
    // Count only running threads, because a library's sleeping helper threads take no CPU.
    let count: usize = bound().map(|member| member.running_threads.max(1)).sum();
    (count > used.len() && used.len() < cpus.len()).then(|| {
        format!(
            "{count} of its processes or threads crowd onto CPUs {used}, though it has {cpus}: put cpusetctl bind in front of its program, as in mpirun cpusetctl bind ./program, or with --rank and --of if a script starts several"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_more_work_than_cpus_beside_unused_cpus_is_a_crowd() {
        for (members, is_crowded) in [
            (&[("0-3", 0), ("0", 0), ("0", 0)][..], true),
            (&[("0-3", 0), ("0-1", 4)], true),
            (&[("0-3", 0), ("0", 1), ("1", 1)], false),
            (&[("0-1", 4), ("2-3", 4)], false),
            (&[("0-3", 9)], false),
        ] {
            let member = |&(list, running_threads): &(&str, usize)| Member {
                affinity: list.parse().unwrap(),
                running_threads,
                ..Member::default()
            };
            let all: Vec<_> = members.iter().map(member).collect();
            let found = crowding(&all, &"0-3".parse().unwrap());
            assert_eq!(found.is_some(), is_crowded, "{members:?}");
        }
    }
}
