//! The processes of a cgroup: listing, moving and killing them.

use std::time::Duration;

use anyhow::{Context, Result};
use cgroups_rs::{CgroupPid, fs::Controller};

use super::{Cgroup, Version, cpuset::kernels_answer};
use crate::sys::{
    Deadline,
    kill::Target,
    process::{self, Pid},
};

/// Well below the usual limit of 1,024 open files.
const PIDFDS_AT_ONCE: usize = 256;
/// Most processes are gone by then, and waiting for that costs less than another round of killing.
pub(super) const USUAL_EXIT_TIME: Duration = Duration::from_millis(20);

impl Cgroup {
    /// Sorted, and with those of nested cgroups.
    pub fn processes(&self) -> Result<Vec<Pid>> {
        let mut pids = Vec::new();
        for cgroup in self.tree()? {
            // A threaded cgroup refuses to list processes; its domain above lists them.
            match cgroup.own_processes() {
                Err(_) if cgroup.read("cgroup.type")?.trim() == "threaded" => {}
                listed => pids.extend(listed?),
            }
        }
        pids.sort_unstable();
        pids.dedup();
        Ok(pids)
    }

    pub fn own_processes(&self) -> Result<Vec<Pid>> {
        // A process of another pid namespace is listed as 0, which to `kill` means our own group.
        Ok(self
            .read("cgroup.procs")?
            .lines()
            .filter_map(|line| line.parse().ok())
            .filter(|&pid| pid > 0)
            .collect())
    }

    /// On v2, a process in a cgroup keeps all others out of its children.
    pub fn can_have_members_below(&self) -> Result<bool> {
        Ok(self.version != Version::V2 || self.own_processes()?.is_empty())
    }

    pub fn contains(&self, pid: Pid) -> bool {
        process::cpuset(pid).is_some_and(|cgroup| cgroup.starts_with(&self.name))
    }

    pub(super) fn move_in(&self, pid: Pid) -> Result<()> {
        let moved = self
            .controller()
            .add_task_by_tgid(&CgroupPid::from(pid as u64));
        moved
            .map_err(kernels_answer)
            .with_context(|| format!("can't move process {pid} into {}", self.path().display()))
    }

    /// Kills those of `pids` that are still in it. `pids` is from an earlier listing, and since
    /// then any of them can have passed to a process outside.
    pub(super) fn kill_members(&self, pids: &[Pid]) -> Result<()> {
        let mut targets = Vec::new();
        for batch in pids.chunks(PIDFDS_AT_ONCE) {
            targets = batch.iter().map(|&pid| Target::open(pid)).collect();
            // /proc/PID/cgroup won't do: on v1 it shows the root once a process's first thread has
            // exited.
            let members = self.processes()?;
            targets.retain(|target| members.binary_search(&target.pid).is_ok());
            targets.iter().try_for_each(Target::kill)?;
        }
        let moment = Deadline::after(USUAL_EXIT_TIME);
        for target in targets {
            target.wait_for_exit(moment);
        }
        Ok(())
    }

    /// False where the kernel has no `cgroup.kill`: on v1, and before Linux 5.14.
    pub(super) fn kill_all_at_once(&self) -> Result<bool> {
        let is_offered = self.version == Version::V2 && self.path_of("cgroup.kill").exists();
        if is_offered {
            self.write("cgroup.kill", "1")?;
        }
        Ok(is_offered)
    }
}
