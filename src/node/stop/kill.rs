//! One round of killing a job's processes, and the watch on those that outlive it.

use std::{cell::OnceCell, time::Duration};

use anyhow::Result;

use super::plan::{self, Remains, Treatment};
use crate::{
    LocalJob, MomHome,
    sys::{
        Deadline, kill,
        process::{self, Identity, Pid, Process},
    },
};

/// The processes that no clean-up may kill, though they can be in the job's cgroup: pbs_mom, this
/// call and its ancestors, and what the run that is now starting has forked so far.
pub struct ProtectedProcesses<'a> {
    mom: &'a MomHome,
    new_leader: Option<Identity>,
    own_lineage: OnceCell<Vec<Pid>>,
}

impl<'a> ProtectedProcesses<'a> {
    pub fn new(mom: &'a MomHome, new_leader: Option<Identity>) -> Self {
        Self {
            mom,
            new_leader,
            own_lineage: OnceCell::new(),
        }
    }

    fn include(&self, pid: Pid) -> bool {
        let is_mom =
            || self.mom.is_daemon(pid) && self.mom.running_daemons().any(|daemon| daemon == pid);
        let descends_from =
            |leader| process::lineage(pid).any(|ancestor| ancestor.identity() == leader);
        self.own_lineage
            .get_or_init(process::own_lineage)
            .contains(&pid)
            || is_mom()
            || self.new_leader.is_some_and(descends_from)
    }
}

/// Whether all the processes that the treatment is to kill are gone. `strays` are those of the job
/// that v1 has moved out of its cpuset.
pub fn round(
    job: &LocalJob,
    mut strays: Vec<Identity>,
    treatment: Treatment,
    protected: &ProtectedProcesses,
) -> Result<bool> {
    let Some(cgroup) = job
        .cgroup
        .as_ref()
        .filter(|_| treatment != Treatment::Leave)
    else {
        return Ok(true);
    };
    strays.retain(|stray| !protected.include(stray.pid));
    strays.iter().try_for_each(|&stray| kill::kill(stray))?;
    let Some(spared) = cgroup.kill_except(|pid| protected.include(pid))? else {
        return Ok(false);
    };
    if treatment == Treatment::Remove {
        for pid in spared {
            // The next round finds any that didn't go.
            let _ = cgroup.evict(pid);
        }
    }
    // The cgroup has to outlast the strays, since only it shows whose some of them are.
    Ok(strays.is_empty())
}

/// Counts a job's processes once in each `kill_timeout`.
pub struct Watch {
    kill_timeout: Duration,
    pub next_count: Deadline,
    last_count: Option<usize>,
}

impl Watch {
    pub fn new(kill_timeout: Duration) -> Self {
        Self {
            kill_timeout,
            next_count: Deadline::after(kill_timeout),
            last_count: None,
        }
    }

    /// After a round that was not complete.
    pub fn remains(&mut self, job: &LocalJob) -> Result<Remains> {
        if self.last_count.is_some() && !self.next_count.has_passed() {
            return Ok(Remains::Dying);
        }
        let pids = job.read_processes()?;
        let is_runnable =
            |&pid: &Pid| Process::find(pid).is_some_and(|process| process.is_runnable);
        let remains = match self.last_count.replace(pids.len()) {
            Some(before) => {
                plan::remains_after_timeout(before, pids.len(), pids.iter().any(is_runnable))
            }
            None => Remains::Dying,
        };
        if remains == Remains::Dying {
            self.next_count = Deadline::after(self.kill_timeout);
        }
        Ok(remains)
    }
}
