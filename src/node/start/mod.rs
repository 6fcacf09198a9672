//! The start of a job. It succeeds whole, or it leaves the job with no record, cgroup or ticket.
//!
//! A start never changes another running job of the server's. Only a job that was made by hand gives
//! way to it (`by_hand.rs`).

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
use self::{place::Decided, request::Purpose};
use crate::{
    JobId, LocalJob, Node, RunId, controllers,
    memory::joint,
    ownership, privacy,
    stop::{Cleanup, Stop},
    store::Record,
    sys::{Deadline, privilege, process::Identity, syslog},
    text,
};

/// Makes the server show a job's layout. It is called without the lock, since the server can be slow.
pub type Publish<'a> = &'a dyn Fn(&Record) -> Result<()>;

/// For a caller that publishes the layout by itself, from the record that it gets back.
pub const NO_PUBLISHING: Publish = &|_| Ok(());

impl Node<'_> {
    /// Begins a new run of a job, and returns its record. `None` means that a job which was restarted
    /// from a checkpoint has turned out to be here already.
    pub fn start(
        &self,
        request: &JobRequest,
        origin: Origin,
        publish: Publish,
        deadline: Deadline,
    ) -> Result<Option<Record>> {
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

        // These three can wait for a disk, for systemd or for a driver. So they come before the lock.
        privacy::follow_setting(self);
        controllers::prepare_scope(self, deadline)?;
        let rules = controllers::memory_rules(self, deadline)?;
        self.read_gpus_early()?;

        let purpose = Purpose::NewRun {
            origin,
            made_by_mom,
            rules,
        };
        let earlier = found.record.as_ref();
        let decided = place::decide(self, request, &purpose, deadline)
            .inspect_err(|_| self.take_back(&request.id, origin, [earlier, None]))?;
        let Some(decided) = decided else {
            return Ok(None);
        };

        let record = decided.record.clone();
        self.carry_out(request, origin, decided, publish, deadline)
            .inspect_err(|_| self.take_back(&request.id, origin, [earlier, Some(&record)]))?;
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
        // OpenPBS's clean-up can have several restarted jobs to confine, each with a rule on GPUs.
        if origin != Origin::Checkpoint {
            privilege::drop_device_capabilities()?;
        }
        publish(&record)?;
        if let Some(leader) = origin.leader() {
            self.cgroup_for(&request.id, Some(&record))?
                .attach(leader)?;
        }
        // The ticket lets the job's tasks start. It comes last, so that it proves all the rest.
        place::issue_ticket(self, &request.id, &record, deadline)?;

        place::log(request, "started", &record, &why);
        if origin != Origin::ByHand {
            let _ = self.store.clear_failures();
        }
        Ok(())
    }

    /// A job that is requeued keeps its id, and its last run here may have left processes.
    fn end_earlier_run(
        &self,
        earlier: &LocalJob,
        new_leader: Option<Identity>,
        made_by_mom: bool,
        deadline: Deadline,
    ) -> Result<()> {
        ownership::check_sole_mom(self, [earlier])?;
        // The cgroup goes too, since it has the earlier run's counters and limit. But a cgroup that
        // the mom has made is already the new run's.
        let cleanup = match made_by_mom {
            true => Cleanup::ProcessesOnly,
            false => Cleanup::Everything,
        };
        let stop = Stop {
            new_leader,
            is_reaping: true,
            ..Stop::new(self)
        };
        stop.run(earlier, cleanup, deadline)
            .context("its earlier run")?;
        Ok(())
    }

    /// Removes what a failed start has left. `ours` are the record that the start found and the one
    /// that it wrote. If the job has any other record by now, another call has placed it, and it stays.
    fn take_back(&self, id: &JobId, origin: Origin, ours: [Option<&Record>; 2]) {
        let is_ours = |record: &Record| {
            let mut ours = ours.iter().flatten();
            ours.any(|own| own.placement.since == record.placement.since)
        };
        let stop = Stop {
            new_leader: origin.leader(),
            is_reaping: true,
            ..Stop::new(self)
        };
        // The start's own time can be up.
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

    fn read_gpus_early(&self) -> Result<()> {
        if self.settings.hide_gpus {
            self.gpus()?;
        }
        Ok(())
    }
}

/// Admins search their logs for its first word.
pub fn log_refusal(user: &str, error: &anyhow::Error) {
    syslog::error(&format!(
        "start-refused: user {user:.80}: {}",
        text::message(error)
    ));
}
