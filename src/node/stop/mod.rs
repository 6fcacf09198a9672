//! The end of a job: no new tasks, no processes, a report of what it used, no cgroup and no record,
//! in that order.
//!
//! The first two go on even without the lock, so that a call that hangs can't keep an ended job
//! running. What can hang, the history and giving the file cache back, is left to child processes,
//! which are waited for without the lock and only for a while.

mod kill;
mod outcome;
mod plan;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::Result;

use self::{
    kill::{ProtectedProcesses, Watch},
    plan::{LockState, Remains, Step, Treatment},
};
pub use self::{
    outcome::Outcome,
    plan::{Cleanup, EndNotice},
};
use super::{LocalJob, Node, RunId, gate::LockedJob, history, memory::cache, ownership, strays};
use crate::{
    JobId,
    problem::ErrorKind,
    store::{Record, State},
    sys::{
        Deadline,
        process::{self, Identity},
        syslog,
    },
};

/// How long a round waits for the lock before it kills without.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// Whether the mom's notice of an end is about an earlier run than `job`, which then has to be
/// spared.
pub fn must_spare(notice: EndNotice, job: &LocalJob) -> bool {
    job.record.as_ref().is_some_and(|record| {
        let living_leader = record.run.leader.filter(|leader| leader.is_alive());
        plan::is_of_earlier_run(notice, record, living_leader.map(|leader| leader.pid))
    })
}

/// Before a run that is only observed.
pub fn end_earlier_run(node: &Node, id: &JobId, deadline: Deadline) -> Result<()> {
    let earlier = node.get(id)?;
    ownership::check_sole_mom(node, [&earlier])?;
    if earlier.record.is_some() {
        Stop::new(node).end(&earlier, Cleanup::KeepMomsCgroup, deadline)?;
    }
    Ok(())
}

/// So that a prologue that is killed early doesn't leave the job an earlier run's ticket.
pub fn withdraw_earlier_ticket(node: &Node, id: &JobId) -> Result<()> {
    if node.store.ticket(id).is_some() {
        ownership::check_sole_mom(node, [&node.get(id)?])?;
        node.store.withdraw_ticket(id)?;
    }
    Ok(())
}

pub struct Stop<'a> {
    pub node: &'a Node<'a>,
    /// The mom's fork for the run that is now starting. It and its children are spared.
    pub new_leader: Option<Identity>,
    /// No epilogue has come for it.
    pub is_reaping: bool,
    /// The seconds that the job has run, if the mom has said.
    pub moms_walltime: Option<f64>,
}

impl<'a> Stop<'a> {
    pub fn new(node: &'a Node) -> Self {
        Self {
            node,

            new_leader: None,
            is_reaping: false,
            moms_walltime: None,
        }
    }

    /// Ends a job on the word of the mom or an admin, and logs that.
    pub fn end(&self, job: &LocalJob, cleanup: Cleanup, deadline: Deadline) -> Result<Outcome> {
        let outcome = self.run(job, cleanup, deadline)?;
        if outcome.is_some() && job.run != RunId::Absent {
            let freed = match job.record.as_ref().map(|record| &record.placement) {
                Some(placed) if placed.cgroup.is_some() => {
                    format!(
                        ": cpus {} mems {} are free",
                        placed.layout.cpus, placed.layout.mems
                    )
                }
                _ => String::new(),
            };
            syslog::info(&format!("job {}: ended{freed}", job.id));
        }
        Ok(outcome.unwrap_or_default())
    }

    /// `None` if the run in `seen` has gone by other means. Each round checks the run first, so a
    /// later one is left alone, unless it starts in the very moment of a round that has no lock.
    pub(crate) fn run(
        &self,
        seen: &LocalJob,
        cleanup: Cleanup,
        deadline: Deadline,
    ) -> Result<Option<Outcome>> {
        let outcome = self.run_rounds(seen, cleanup, deadline)?;
        self.node.store.remove_discarded_sockets();
        if let Some(writer) = outcome.as_ref().and_then(|it| it.history_writer.as_ref())
            && !writer.wait(deadline.at_most(history::writer::PATIENCE))
        {
            syslog::warning(&format!(
                "job {}: its line of the history is late, or lost: the disk doesn't answer",
                seen.id
            ));
        }
        Ok(outcome)
    }

    fn run_rounds(
        &self,
        seen: &LocalJob,
        cleanup: Cleanup,
        deadline: Deadline,
    ) -> Result<Option<Outcome>> {
        let node = self.node;
        let protected = ProtectedProcesses::new(self.node.mom.home(), self.new_leader);
        let mut watch = Watch::new(self.node.settings.kill_timeout);
        let mut outcome = (cleanup == Cleanup::FailedStart).then(Outcome::default);
        let mut is_reported = false;
        loop {
            // They are known by their environment, and reading that can wait for their disk.
            let strays = strays::of(node, seen)?;
            let gate = node.lock(deadline.at_most(LOCK_PATIENCE));
            let locked = gate
                .as_ref()
                .ok()
                .map(|gate| gate.read_locked(&seen.id))
                .transpose()?;
            let job = match &locked {
                Some(locked) => locked.job.clone(),
                None => node.get(&seen.id)?,
            };
            if job.run != seen.run {
                return Ok(outcome.filter(|_| is_reported));
            }
            let withdrawn = node.store.withdraw_ticket(&job.id);
            let lock = match (&withdrawn, &gate) {
                (Ok(()), Ok(_)) => LockState::Held,
                (Ok(()), Err(error)) if ErrorKind::of(error) == ErrorKind::Transient => {
                    LockState::Busy
                }
                _ => LockState::Broken,
            };
            let treatment = plan::treatment(&job, cleanup, lock);
            let mut is_complete = kill::round(&job, strays, treatment, &protected)?;
            if let Some(locked) = locked
                .as_ref()
                .filter(|_| is_complete && lock == LockState::Held)
            {
                if outcome.is_none() {
                    // The counters go with the cgroup, and count the cache until it is given back.
                    let usage = outcome.insert(outcome::report(self, locked, seen)).usage;
                    is_reported = true;
                    let patience = cache::patience(self.node.settings, deadline);
                    if treatment == Treatment::Remove
                        && let Some(reclaimer) =
                            cache::give_back(node, locked, usage.memory, patience)
                    {
                        drop(gate);
                        reclaimer.wait(patience);
                        continue;
                    }
                }
                is_complete = remove(node, &job, treatment)?;
            }
            let remains = if is_complete {
                Remains::Nothing
            } else {
                watch.remains(&job)?
            };
            match (
                plan::next_stop_step(job.phase(), lock, remains, deadline.has_passed()),
                locked,
            ) {
                (Step::Repeat, _) => {}
                (Step::Fail, _) | (_, None) => {
                    let cause = withdrawn.err().or(gate.err());
                    return Err(cause.expect("a step fails only where the lock or the ticket has"));
                }
                (Step::Finish, _) if cleanup == Cleanup::ProcessesOnly => return Ok(outcome),
                (Step::Finish, Some(locked)) => {
                    let is_epilogue = cleanup == Cleanup::KeepMomsCgroup && !self.is_reaping;
                    if is_epilogue && job.record.is_some() {
                        locked.note_ending();
                    }
                    return locked.forget().map(|()| outcome);
                }
                (Step::MarkEnding, Some(locked)) => mark_ending(&locked),
                (Step::MarkStuck, Some(locked)) => return Err(mark_stuck(&locked, &node.host)),
            }
            // Others get the lock between the rounds, so that one stuck job doesn't hold up the node.
            drop(gate);
            watch.next_count.pause();
        }
    }
}

/// False while something still has processes. What we have made on v1 goes even where the cpuset
/// stays, or has gone before.
fn remove(node: &Node, job: &LocalJob, treatment: Treatment) -> Result<bool> {
    let Ok(cgroup) = node.cgroup_for(&job.id, job.record.as_ref()) else {
        return Ok(true);
    };
    match &job.record {
        Some(record) if cache::blocks_removal(record) => Ok(false),
        _ if treatment == Treatment::Remove && job.cgroup.is_some() => cgroup.remove(),
        Some(record) => cgroup.remove_controllers(&record.run.controllers),
        None => Ok(true),
    }
}

/// The killing goes on even if `/run` is full.
fn mark_ending(locked: &LockedJob) {
    let _ = locked.amend_record(|record| record.state = record.state.ending(None));
}

/// Returns the error for the admin.
fn mark_stuck(locked: &LockedJob, host: &str) -> anyhow::Error {
    let (job, cgroup) = (&locked.job, locked.job.cgroup.as_ref());
    let mut record = job
        .record
        .clone()
        .unwrap_or_else(|| Record::new("", None, host, process::uptime()));
    let cache_reclaimer = record.state.cache_reclaimer();
    record.state = State::Stuck { cache_reclaimer };
    record.placement.cgroup = cgroup.map(|cgroup| cgroup.name().to_owned());
    if let Err(error) = locked.write_record(&record) {
        syslog::error(&format!("job {}: {error:#}", job.id));
    }
    let pids: Vec<_> = job
        .read_processes()
        .unwrap_or_default()
        .into_iter()
        .chain(cache_reclaimer.map(|process| process.pid))
        .take(10)
        .map(|pid| pid.to_string())
        .collect();
    let cpus = cgroup
        .and_then(|cgroup| cgroup.requested_cpus().ok())
        .unwrap_or_default();
    ErrorKind::Node.error(
        format!(
            "stuck: processes {} survive SIGKILL, so CPUs {cpus} stay held",
            pids.join(" ")
        ),
        "free them (often a hung mount) and run cpusetctl reconcile, or drain the node and reboot it",
    )
}
