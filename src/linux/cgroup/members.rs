//! The processes of a cgroup: listing, moving and killing them.

use std::time::Duration;

use anyhow::{Context, Result};
use cgroups_rs::{CgroupPid, fs::Controller};

use super::{Cgroup, Version, cpuset::system_error};
use crate::sys::{
    Deadline,
    kill::Target,
    process::{self, Pid},
};

/// How many pidfds we open at once. This is well below the usual limit of 1,024 open files.
const PIDFDS_AT_ONCE: usize = 256;
/// Most killed processes have exited after this time. Waiting for them costs less than listing and
/// killing them again.
pub(super) const USUAL_EXIT_TIME: Duration = Duration::from_millis(20);

impl Cgroup {
    /// The processes in this cgroup and its descendants, sorted by pid.
    pub fn processes(&self) -> Result<Vec<Pid>> {
        let mut pids = Vec::new();
        for cgroup in self.tree()? {
            // A threaded cgroup refuses to list processes. The domain cgroup above it lists them.
            match cgroup.own_processes() {
                Err(_) if cgroup.read("cgroup.type")?.trim() == "threaded" => {}
                listed => pids.extend(listed?),
            }
        }
        pids.sort_unstable();
        pids.dedup();
        Ok(pids)
    }

    /// The processes in this cgroup, without those in its descendants.
    pub fn own_processes(&self) -> Result<Vec<Pid>> {
        // A process in another pid namespace is listed as 0. Leave it out, because kill(2) takes 0
        // to mean our own process group.
        Ok(self
            .read("cgroup.procs")?
            .lines()
            .filter_map(|line| line.parse().ok())
            .filter(|&pid| pid > 0)
            .collect())
    }

    /// Whether processes can join this cgroup's children. On v2 they can't while this cgroup has
    /// processes of its own.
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
            .map_err(system_error)
            .with_context(|| format!("can't move process {pid} into {}", self.path().display()))
    }

    /// Kills each process of `pids` that is still in this cgroup. `pids` comes from an earlier
    /// listing, so a pid may by now belong to a process outside.
    pub(super) fn kill_members(&self, pids: &[Pid]) -> Result<()> {
        let mut targets = Vec::new();
        for batch in pids.chunks(PIDFDS_AT_ONCE) {
            targets = batch.iter().map(|&pid| Target::open(pid)).collect();
            // List the cgroup again, now that the pidfds are open. `/proc/PID/cgroup` can't be used
            // for this check: on v1 it shows the root cgroup once a process's first thread has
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

    /// Kills all processes through `cgroup.kill`. Returns false if the kernel lacks that file, as
    /// on v1 and before Linux 5.14.
    pub(super) fn kill_all_at_once(&self) -> Result<bool> {
        let is_offered = self.version == Version::V2 && self.path_of("cgroup.kill").exists();
        if is_offered {
            self.write("cgroup.kill", "1")?;
        }
        Ok(is_offered)
    }
}
