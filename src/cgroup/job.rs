//! A job's cgroup: all that the life cycle does to the kernel goes through it.
//!
//! On v2 a job has one directory. On v1 it has one for each controller in use, which is cpuset
//! alone.

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;

use super::{CpusAndMems, Cpuset, Hierarchy, members::USUAL_EXIT_TIME};
use crate::{
    sets::{Cpus, Mems},
    sys::{
        Deadline, affinity,
        process::{self, Identity, Pid},
    },
    ticket::Address,
};

/// What a job may use, over all controllers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    pub cpus: Cpus,
    pub mems: Mems,
}

#[derive(Clone, Debug)]
pub struct JobCgroup {
    cpuset: Cpuset,
    /// Where a process goes that is taken out and must live on.
    outside: Cpuset,
}

impl JobCgroup {
    /// `path` is as in `/proc/PID/cgroup`. The cgroup need not exist.
    pub fn at(hierarchy: &Hierarchy, path: impl Into<std::path::PathBuf>) -> Self {
        Self {
            cpuset: hierarchy.cpuset(path),
            outside: hierarchy.outside(),
        }
    }

    pub fn address(&self) -> &Address {
        &self.cpuset.address
    }

    /// `None` if it doesn't exist. It tells this cgroup from a later one of the same name.
    pub fn inode(&self) -> Option<u64> {
        self.cpuset.inode()
    }

    /// Creates it if it is missing, sets the limits and reads them back.
    pub fn apply(&self, limits: &Limits) -> Result<()> {
        self.cpuset.establish(&CpusAndMems {
            cpus: limits.cpus.clone(),
            mems: limits.mems.clone(),
        })
    }

    /// What its processes really get. Empty if it is gone.
    pub fn limits(&self) -> Result<Limits> {
        let CpusAndMems { cpus, mems } = self.cpuset.effective()?;
        Ok(Limits { cpus, mems })
    }

    /// Unlike `limits`, on v2 this includes CPUs that are offline for now.
    pub fn requested_cpus(&self) -> Result<Cpus> {
        self.cpuset.requested_cpus()
    }

    pub fn add_mems(&self, mems: &Mems) -> Result<()> {
        self.cpuset.add_mems(mems)
    }

    pub fn processes(&self) -> Result<Vec<Pid>> {
        self.cpuset.processes()
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.cpuset.contains(pid)
    }

    /// Moves a process in with all its threads, and lets each use all the CPUs.
    pub fn attach(&self, process: Identity) -> Result<()> {
        let pid = process.pid;
        ensure!(process.is_alive(), "process {pid} has exited");
        self.cpuset.move_in(pid)?;
        // The kernel takes only a number, which can have passed to another process since the check.
        if !process.is_alive() {
            if self.contains(pid) {
                self.evict(pid)?;
            }
            bail!("process {pid} has exited");
        }
        ensure!(
            self.contains(pid),
            "process {pid} didn't arrive in {}",
            self.cpuset.path().display()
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

    /// Moves a process out, to where no job is.
    pub fn evict(&self, pid: Pid) -> Result<()> {
        self.outside.make()?;
        self.outside.move_in(pid)
    }

    /// One pass, which a forking tree can outrun. Returns the processes that it spared, and whether
    /// there were any others.
    pub fn kill_except(&self, is_spared: impl Fn(Pid) -> bool) -> Result<(Vec<Pid>, bool)> {
        let (spared, doomed): (Vec<_>, Vec<_>) = self
            .processes()?
            .into_iter()
            .partition(|&pid| is_spared(pid));
        if !(spared.is_empty() && self.cpuset.kill_all_at_once()?) {
            self.cpuset.kill_members(&doomed)?;
        }
        Ok((spared, !doomed.is_empty()))
    }

    /// False while it still has processes.
    pub fn remove(&self) -> Result<bool> {
        self.cpuset.remove()
    }

    /// Waits a moment for processes that have been killed.
    pub fn remove_shortly(&self) -> Result<bool> {
        let moment = Deadline::after(USUAL_EXIT_TIME);
        while !self.remove()? {
            if !moment.pause() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
