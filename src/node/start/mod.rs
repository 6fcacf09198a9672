//! The start of a job. A start takes these steps, in this order:
//!
//! 1. End the job's earlier run, if any of that run is still here.
//! 2. Take the lock, read the node, and choose the job's CPUs (`place.rs`). If other jobs on the
//!    node may be dead, reap them first.
//! 3. Write the job's record, make its cgroup, and release the lock.
//! 4. Set the memory limit on all jobs together (`memory/joint.rs`), and have the server show the
//!    layout.
//! 5. Move the job's leader into the cgroup, if we know of a leader.
//! 6. Issue the ticket, which lets the job's tasks start.
//!
//! If a step fails, the record and the cgroup are removed again, and the job doesn't run. If the
//! call is killed, the job has no ticket and so doesn't run either.
//!
//! A start never changes another running job of the server's. Only a job that was made by hand can
//! be moved out of the way (`by_hand.rs`).

mod by_hand;
mod gpus;
mod place;
mod plan;
mod read;
mod relocate;
mod request;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result};

pub use self::request::{JobRequest, Move, Origin};
use cpusetctl_linux::text;

use self::{place::Decided, request::Purpose};
use crate::{
    JobId, LocalJob, Node, RunId, controllers,
    memory::joint,
    ownership, privacy,
    stop::{Cleanup, Stop},
    store::Record,
    sys::{Deadline, privilege, process::Identity, syslog},
};

/// A function that makes the server show a job's layout. It is called without the lock, since the
/// server can be slow.
pub type Publish<'a> = &'a dyn Fn(&Record) -> Result<()>;

/// Publishes nothing. This is for a caller that publishes the layout by itself, from the record
/// that `start` returns.
pub const NO_PUBLISHING: Publish = &|_| Ok(());

impl Node<'_> {
    /// Begins a new run of a job, and returns its record. `None` is returned only for
    /// `Origin::Checkpoint`, if the job turns out to be here already.
    pub fn start(
        &self,
        request: &JobRequest,
        origin: Origin,
        publish: Publish,
        deadline: Deadline,
    ) -> Result<Option<Record>> {
        // A node without cpusets fails here, before anything is changed.
        self.hierarchy()?;
        let found = self.get(&request.id)?;
        let made_by_mom = read::is_made_by_mom(self, origin, &found);
        match origin {
            _ if found.run == RunId::Absent => {}
            Origin::Mom { leader } => {
                self.end_earlier_run(&found, leader, made_by_mom, deadline)?
            }
            Origin::Checkpoint => return Ok(None),
            Origin::ByHand => {}
        }

        // These steps can wait for a disk, for systemd or for a GPU's driver. So they come before
        // the lock.
        privacy::follow_setting(self);
        controllers::prepare_scope(self, deadline)?;
        let rules = controllers::memory_rules(self, deadline)?;
        self.read_gpus_early(request)?;

        let purpose = Purpose::NewRun {
            origin,
            made_by_mom,
            rules,
        };
        let earlier = found.record.as_ref();
        let decided = place::decide(self, request, &purpose, deadline)
            .inspect_err(|_| self.undo_failed_start(&request.id, origin, [earlier, None]))?;
        let Some(decided) = decided else {
            return Ok(None);
        };

        let record = decided.record.clone();
        self.carry_out(request, origin, decided, publish, deadline)
            .inspect_err(|_| {
                self.undo_failed_start(&request.id, origin, [earlier, Some(&record)])
            })?;
        Ok(Some(record))
    }

    /// The steps of a start that change the node. `decided` holds the lock.
    fn carry_out(
        &self,
        request: &JobRequest,
        origin: Origin,
        decided: Decided,
        publish: Publish,
        deadline: Deadline,
    ) -> Result<()> {
        let Decided {
            gate,
            record,
            why,
            snapshot,
            moves,
        } = decided;

        by_hand::make_way(&gate, moves, &request.id);
        let job = place::write_record_and_cgroup(&gate, &snapshot, &record)?;
        if plan::has_another_job(&snapshot, request.uid) {
            job.make_socket_directory()?;
        }
        drop(gate);

        joint::set_or_lift(self, snapshot.capacity, snapshot.controllers.rules.reserved)?;
        if record.placement.holds_no_cpus
            && let Err(error) = controllers::enable_weights(self, deadline)
        {
            let (id, cause) = (&request.id, text::cause(&error));
            syslog::warning(&format!("job {id}: it won't yield to other jobs: {cause}"));
        }
        // Hiding GPUs needs CAP_SYS_ADMIN, which is dropped once this job's GPUs are hidden. But
        // OpenPBS's periodic hook can have several restarted jobs to confine in one call, and so
        // keeps the capability.
        if origin != Origin::Checkpoint {
            privilege::drop_device_capabilities()?;
        }
        publish(&record)?;
        if let Some(leader) = origin.leader() {
            self.cgroup_for(&request.id, Some(&record))?
                .attach(leader)?;
        }
        // The ticket lets the job's tasks start. It comes last, so that a job with a ticket is
        // known to have passed every other step.
        place::issue_ticket(self, &request.id, &record, deadline)?;

        place::log(request, "started", &record, &why);
        // The mom has started a job, so the node's earlier failures no longer count against its
        // health.
        if origin != Origin::ByHand {
            let _ = self.store.clear_failures();
        }
        Ok(())
    }

    /// Kills and removes what the job's earlier run has left on this node. A job that is requeued
    /// keeps its id, so both runs would have the same cgroup.
    fn end_earlier_run(
        &self,
        earlier: &LocalJob,
        new_leader: Option<Identity>,
        made_by_mom: bool,
        deadline: Deadline,
    ) -> Result<()> {
        ownership::check_sole_mom(self, [earlier])?;
        // The cgroup is removed too, since it has the earlier run's counters and limit. But a
        // cgroup that the mom has made already belongs to the new run.
        let cleanup = match made_by_mom {
            true => Cleanup::ProcessesOnly,
            false => Cleanup::Everything,
        };
        let stop = Stop {
            new_leader,
            has_no_epilogue: true,
            ..Stop::new(self)
        };
        stop.run(earlier, cleanup, deadline)
            .context("its earlier run")?;
        Ok(())
    }

    /// Removes what a failed start has left. `ours` has the record that the start found and the
    /// record that it wrote. If the job has any other record by now, another call has placed the
    /// job, and nothing is removed.
    fn undo_failed_start(&self, id: &JobId, origin: Origin, ours: [Option<&Record>; 2]) {
        let is_ours = |record: &Record| {
            let mut ours = ours.iter().flatten();
            ours.any(|own| own.placement.since == record.placement.since)
        };
        let stop = Stop {
            new_leader: origin.leader(),
            has_no_epilogue: true,
            ..Stop::new(self)
        };
        // The start may have failed because its time was up, so the removal gets a new deadline.
        let deadline = Deadline::after(self.settings.kill_timeout);
        let removed = self
            .get(id)
            .and_then(|job| match job.record.as_ref().is_some_and(is_ours) {
                true => stop.run(&job, Cleanup::FailedStart, deadline).map(drop),
                false => Ok(()),
            });
        if let Err(error) = removed {
            syslog::error(&format!(
                "job {id}: can't take back its failed start: {error:#}"
            ));
        }
    }

    /// Reads the node's GPUs now, so that the driver is not asked under the lock.
    fn read_gpus_early(&self, request: &JobRequest) -> Result<()> {
        if self.settings.hide_gpus {
            self.gpus()?;
        } else if matches!(&request.grant.gpus, crate::GrantedGpus::These(gpus) if !gpus.is_empty())
        {
            // This only costs the job its GPUs' names and figures if it fails.
            let _ = self.gpus();
        }
        Ok(())
    }
}

/// Logs that a job was not started. Admins search their logs for `start-refused`, so that word must
/// not change.
pub fn log_refusal(user: &str, error: &anyhow::Error) {
    syslog::error(&format!(
        "start-refused: user {user:.80}: {}",
        text::message(error)
    ));
}
