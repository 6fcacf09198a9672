//! One round of a job's end. A round goes through the steps in `mod.rs` as far as it can. A job
//! whose processes die at once, and whose file cache may stay, needs only one round.

use std::time::Duration;

use anyhow::Result;
use cpusetctl_linux::problem::ErrorKind;

use super::{
    Cleanup, Outcome, Stop,
    kill::{self, ProtectedProcesses, Watch},
    outcome,
    plan::{self, LockState, Step, Treatment},
};
use crate::{
    LocalJob, Node,
    gate::LockedJob,
    memory::cache,
    store::{Record, State},
    strays,
    sys::{
        Deadline,
        background::Background,
        process::{self, Identity},
        syslog,
    },
};

/// How long a round waits for the lock. After that, the round kills without the lock.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// What the rounds of one end have in common.
pub struct Rounds<'a> {
    stop: &'a Stop<'a>,
    /// The job as it was before its end began.
    seen: &'a LocalJob,
    cleanup: Cleanup,
    deadline: Deadline,
    protected: ProtectedProcesses<'a>,
    watch: Watch,
    /// What the job has used. `None` until a round has got as far as reporting that.
    pub outcome: Option<Outcome>,
}

/// What the caller has to do after a round.
pub enum Next {
    /// Pause, and run another round.
    Pause,
    /// Wait for the child that drops the job's file cache, at most until the deadline. Then run
    /// another round.
    WaitFor(Background, Deadline),
    /// The run is gone.
    Finish,
}

impl<'a> Rounds<'a> {
    pub fn new(stop: &'a Stop, seen: &'a LocalJob, cleanup: Cleanup, deadline: Deadline) -> Self {
        let node = stop.node;
        Self {
            stop,
            seen,
            cleanup,
            deadline,
            protected: ProtectedProcesses::new(node.mom.home(), stop.new_leader),
            watch: Watch::new(node.settings.kill_timeout),
            outcome: None,
        }
    }

    pub fn run_one(&mut self) -> Result<Next> {
        let node = self.stop.node;
        // Strays are recognised by their environment. Reading a process's environment blocks while
        // that process waits for a disk, so this comes before the lock.
        let strays = strays::of(node, self.seen)?;
        let gate = node.lock(self.deadline.at_most(LOCK_PATIENCE));

        // This check keeps us from killing the job's next run. Under the lock it is certain. Without
        // the lock, it misses only a run that starts between this check and the kill.
        let job = node.get(&self.seen.id)?;
        if job.run != self.seen.run {
            return Ok(Next::Finish);
        }

        if let Err(error) = node.store.withdraw_ticket(&job.id) {
            return self.only_kill(&job, strays, LockState::Broken, error);
        }
        match gate {
            Ok(gate) => self.kill_and_remove(&gate.locked(job), strays),
            Err(error) if ErrorKind::of(&error) == ErrorKind::Transient => {
                self.only_kill(&job, strays, LockState::Busy, error)
            }
            Err(error) => self.only_kill(&job, strays, LockState::Broken, error),
        }
    }

    pub fn pause(&self) {
        self.watch.next_count.pause();
    }

    /// The usual round, which has the lock and has withdrawn the ticket.
    fn kill_and_remove(&mut self, locked: &LockedJob, strays: Vec<Identity>) -> Result<Next> {
        let (node, job) = (self.stop.node, &locked.job);
        let treatment = plan::treatment(job, self.cleanup, LockState::Held);

        if !kill::kill_and_check_empty(job, strays, treatment, &self.protected)? {
            return self.go_on_or_give_up(locked);
        }

        // A job whose start has failed has never run, so there is nothing to report.
        if self.outcome.is_none() && self.cleanup != Cleanup::FailedStart {
            // The report comes first, since the next two steps change or remove the job's counters.
            let outcome = outcome::report(self.stop, locked, self.seen);
            let memory = self.outcome.insert(outcome).usage.memory;

            let patience = cache::patience(node.settings, self.deadline);
            if treatment == Treatment::Remove
                && let Some(reclaimer) = cache::start_dropping(node, locked, memory, patience)
            {
                return Ok(Next::WaitFor(reclaimer, patience));
            }
        }

        if !remove_cgroup(node, job, treatment)? {
            return self.go_on_or_give_up(locked);
        }
        self.remove_record(locked)?;
        // This comes last. An end that fails is repeated, and would count the same kills again.
        let kills = self.outcome.get_or_insert_default().oom_kills;
        if kills > 0
            && let Err(error) = locked.add_oom_kills(kills)
        {
            syslog::warning(&format!("job {}: {error:#}", job.id));
        }
        Ok(Next::Finish)
    }

    /// A round that lacks the lock, or can't withdraw the ticket, for the reason in `obstacle`.
    fn only_kill(
        &mut self,
        job: &LocalJob,
        strays: Vec<Identity>,
        lock: LockState,
        obstacle: anyhow::Error,
    ) -> Result<Next> {
        let treatment = plan::treatment(job, self.cleanup, lock);
        let is_empty = kill::kill_and_check_empty(job, strays, treatment, &self.protected)?;
        if !is_empty {
            // The count of processes goes on, so that a later round can tell whether they are stuck.
            self.watch.count_remains(job)?;
        }
        if plan::gives_up_without_lock(lock, is_empty, self.deadline.has_passed()) {
            return Err(obstacle);
        }
        Ok(Next::Pause)
    }

    /// Called when a round has left processes behind.
    fn go_on_or_give_up(&mut self, locked: &LockedJob) -> Result<Next> {
        let remains = self.watch.count_remains(&locked.job)?;
        match plan::next_step(locked.job.phase(), remains, self.deadline.has_passed()) {
            Step::Repeat => {}
            Step::MarkEnding => mark_ending(locked),
            Step::MarkStuck => return Err(mark_stuck(locked, &self.stop.node.host)),
        }
        Ok(Next::Pause)
    }

    fn remove_record(&self, locked: &LockedJob) -> Result<()> {
        // The new run's start will replace the record.
        if self.cleanup == Cleanup::ProcessesOnly {
            return Ok(());
        }
        let is_epilogue = self.cleanup == Cleanup::KeepMomsCgroup && !self.stop.has_no_epilogue;
        if is_epilogue && locked.job.record.is_some() {
            locked.note_ending();
        }
        locked.forget()
    }
}

/// Returns false if a process is still in the way.
///
/// On v1 a job has a directory for each controller. The directories that we have made beside the
/// cpuset are removed even if the cpuset itself has to stay, or is already gone.
fn remove_cgroup(node: &Node, job: &LocalJob, treatment: Treatment) -> Result<bool> {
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

/// A failure to write the record is ignored, so that the killing goes on even if `/run` is full.
fn mark_ending(locked: &LockedJob) {
    let _ = locked.amend_record(|record| record.state = record.state.ending(None));
}

/// Notes in the record that the job is stuck, and returns the error to show to the admin. A job that
/// has no record gets one for this purpose.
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
