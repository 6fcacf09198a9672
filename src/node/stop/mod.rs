//! The end of a job. An end takes these steps, in this order:
//!
//! 1. Withdraw the job's ticket, so that no new task can start.
//! 2. Kill the job's processes (`kill.rs`).
//! 3. Report what the job has used, for the history and the job's output (`outcome.rs`).
//! 4. Drop the job's file cache, if it would be in the next job's way (`memory/cache.rs`).
//! 5. Remove the job's cgroup.
//! 6. Remove the job's record.
//!
//! Processes take time to die. So the steps are tried in rounds (`round.rs`), and the lock is
//! released between two rounds. If processes still live after `kill_timeout` and have stopped dying,
//! the job is marked as stuck and the end fails. The same happens if the call's deadline passes
//! first, even if they are still dying.
//!
//! Steps 1 and 2 are taken even if the lock can't be had, so that a call which hangs with the lock
//! can't keep an ended job running. Writing the history and dropping the cache can hang. They are
//! left to child processes, and we wait for those without the lock and only for a while.

mod earlier_run;
mod kill;
mod outcome;
mod plan;
mod round;
#[cfg(test)]
mod tests;

use anyhow::Result;

use self::round::{Next, Rounds};
pub use self::{
    earlier_run::{end_earlier_run, must_spare, withdraw_earlier_ticket},
    outcome::Outcome,
    plan::{Cleanup, EndNotice},
};
use crate::{
    LocalJob, Node, RunId,
    history::{self, measure::MomsAccount},
    sys::{Deadline, process::Identity, syslog},
};

/// The circumstances of one job's end.
pub struct Stop<'a> {
    pub node: &'a Node<'a>,
    /// Set when an earlier run is ended to make way for a new run. This is the new run's leader,
    /// which can already be in the cgroup. The leader and its children are not killed.
    pub new_leader: Option<Identity>,
    /// The job is ended without an epilogue: it is reaped, or is an earlier run, or its start has
    /// failed. If the run gets a line in the history, that line says so.
    pub has_no_epilogue: bool,
    pub moms_account: MomsAccount,
}

impl<'a> Stop<'a> {
    pub fn new(node: &'a Node) -> Self {
        Self {
            node,
            new_leader: None,
            has_no_epilogue: false,
            moms_account: MomsAccount::default(),
        }
    }

    /// Ends a job because the mom's epilogue or an admin says so, and logs the end.
    pub fn end(&self, job: &LocalJob, cleanup: Cleanup, deadline: Deadline) -> Result<Outcome> {
        let outcome = self.run(job, cleanup, deadline)?;
        if outcome.is_some() && job.run != RunId::Absent {
            log_end(job);
        }
        Ok(outcome.unwrap_or_default())
    }

    /// Ends the run in `seen`, which is the job as the caller has read it. Returns `None` if another
    /// call has ended or replaced that run first.
    pub(crate) fn run(
        &self,
        seen: &LocalJob,
        cleanup: Cleanup,
        deadline: Deadline,
    ) -> Result<Option<Outcome>> {
        let mut rounds = Rounds::new(self, seen, cleanup, deadline);
        // Each round takes the lock and releases it. So all waiting here is done without the lock,
        // and a job that is slow to die doesn't hold up the node's other jobs.
        let outcome = loop {
            match rounds.run_one()? {
                Next::Pause => rounds.pause(),
                Next::WaitFor(reclaimer, patience) => _ = reclaimer.wait(patience),
                Next::Finish => break rounds.outcome,
            }
        };
        self.node.store.remove_discarded_sockets();
        if let Some(outcome) = &outcome {
            wait_for_history(seen, outcome, deadline);
        }
        Ok(outcome)
    }
}

fn wait_for_history(job: &LocalJob, outcome: &Outcome, deadline: Deadline) {
    if let Some(writer) = &outcome.history_writer
        && !writer.wait(deadline.at_most(history::writer::PATIENCE))
    {
        syslog::warning(&format!(
            "job {}: its line of the history is late, or lost: the disk doesn't answer",
            job.id
        ));
    }
}

fn log_end(job: &LocalJob) {
    let freed = match job.record.as_ref().map(|record| &record.placement) {
        Some(placed) if placed.cgroup.is_some() => {
            let layout = &placed.layout;
            format!(": cpus {} mems {} are free", layout.cpus, layout.mems)
        }
        _ => String::new(),
    };
    syslog::info(&format!("job {}: ended{freed}", job.id));
}
