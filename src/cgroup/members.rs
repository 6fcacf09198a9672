//! The processes of a cpuset: listing, attaching and killing them.

use anyhow::{Context, Result, ensure};
use cgroups_rs::{CgroupPid, fs::Controller};
use nix::errno::Errno;

use super::{Cpuset, Version, cpuset::kernels_answer};
use crate::sys::{
    affinity,
    process::{self, Pid},
};

impl Cpuset {
    /// Those of nested cgroups too.
    pub fn processes(&self) -> Result<Vec<Pid>> {
        let mut pids = Vec::new();
        for cpuset in self.tree()? {
            // A threaded cgroup refuses to list processes; its domain above lists them.
            match cpuset.own_processes() {
                Err(_) if cpuset.read("cgroup.type")?.trim() == "threaded" => {}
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
        process::cpuset(pid).is_some_and(|cgroup| cgroup.starts_with(&self.address.cgroup))
    }

    /// Moves a process in with all its threads, and lets each use all the CPUs.
    pub fn attach(&self, pid: Pid) -> Result<()> {
        self.move_in(pid)?;
        // The kernel accepts a zombie, and does nothing.
        ensure!(
            self.contains(pid),
            "process {pid} has exited, or didn't arrive in {}",
            self.path.display()
        );
        for thread in process::threads(pid) {
            match affinity::reset(thread) {
                Ok(()) | Err(Errno::ESRCH) => {}
                Err(error) => {
                    return Err(error)
                        .with_context(|| format!("can't reset the affinity of thread {thread}"));
                }
            }
        }
        Ok(())
    }

    pub fn move_in(&self, pid: Pid) -> Result<()> {
        let moved = self
            .controller()
            .add_task_by_tgid(&CgroupPid::from(pid as u64));
        moved
            .map_err(kernels_answer)
            .with_context(|| format!("can't move process {pid} into {}", self.path.display()))
    }

    /// One pass, which a forking tree can outrun. Returns the processes that it spared, and
    /// whether there were any others.
    pub fn kill_except(&self, spare: impl Fn(Pid) -> bool) -> Result<(Vec<Pid>, bool)> {
        let (spared, doomed): (Vec<_>, Vec<_>) =
            self.processes()?.into_iter().partition(|&pid| spare(pid));
        doomed.iter().try_for_each(|&pid| process::kill(pid))?;
        // cgroup.kill, since Linux 5.14, also gets those that were forked meanwhile.
        if self.version == Version::V2
            && spared.is_empty()
            && self.path.join("cgroup.kill").exists()
        {
            self.write("cgroup.kill", "1")?;
        }
        Ok((spared, !doomed.is_empty()))
    }
}
