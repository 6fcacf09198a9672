//! Kills a job's processes, and watches whether they die.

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

/// The processes that must never be killed, even if they are in the job's cgroup:
///
/// - pbs_mom;
/// - this process and its ancestors;
/// - the leader of a new run that is now starting, and that leader's descendants.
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

    fn contains(&self, pid: Pid) -> bool {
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

/// Sends SIGKILL to the job's processes and to its `strays`, except for protected processes.
/// Returns true if none is left to kill.
pub fn kill_and_check_empty(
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
    strays.retain(|stray| !protected.contains(stray.pid));
    strays.iter().try_for_each(|&stray| kill::kill(stray))?;
    let Some(spared) = cgroup.kill_except(|pid| protected.contains(pid))? else {
        return Ok(false);
    };
    if treatment == Treatment::Remove {
        // A cgroup can be removed only when it is empty, so protected processes are moved out.
        for pid in spared {
            // If this fails, so does the cgroup's removal, and the next round tries again.
            let _ = cgroup.evict(pid);
        }
    }
    // The cgroup has to stay until no stray is left. A stray without `PBS_JOBID` is recognised only
    // by the job's cpuset having no CPUs.
    Ok(strays.is_empty())
}

/// Tells processes that are slow to die from processes that are stuck. It counts the job's
/// processes once in every `kill_timeout`, and compares each count with the one before.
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

    /// Whether the processes that a round has left are still dying.
    pub fn count_remains(&mut self, job: &LocalJob) -> Result<Remains> {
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
