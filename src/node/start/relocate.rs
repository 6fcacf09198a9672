//! Gives new CPUs to a run that is already on this node. That happens when a job is resumed or
//! resized, or when an admin asks for it.
//!
//! Unlike a start, a relocation kills none of the job's processes. If it fails, the job goes on
//! running.

use anyhow::Result;

use super::{
    JobRequest, Move, Origin, Publish, by_hand,
    place::{self, Decided},
    plan,
    request::Purpose,
};
use crate::{
    Node, RunId, privacy,
    store::Record,
    sys::{Deadline, privilege},
};

impl Node<'_> {
    /// Returns the job's new record. `None` if `run` has gone meanwhile, or is in a phase in which
    /// `cause` may not move it.
    pub fn relocate(
        &self,
        request: &JobRequest,
        run: RunId,
        cause: Move,
        publish: Publish,
        deadline: Deadline,
    ) -> Result<Option<Record>> {
        self.hierarchy()?;
        // These steps can wait for a disk or for a GPU's driver. So they come before the lock.
        privacy::follow_setting(self);
        self.read_gpus_early(request)?;

        let is_repair = matches!(cause, Move::Repair { .. });
        let purpose = Purpose::SameRun { run, cause };
        let Some(decided) = place::decide(self, request, &purpose, deadline)? else {
            return Ok(None);
        };
        let Decided {
            gate,
            record,
            why,
            snapshot,
            moves,
        } = decided;

        by_hand::make_way(&gate, moves, &request.id);
        place::write_record_and_cgroup(&gate, &snapshot, &record)?;
        drop(gate);

        // `reconcile` keeps CAP_SYS_ADMIN, because it may have to set the next job's GPU rule too.
        if !is_repair {
            privilege::drop_device_capabilities()?;
        }
        publish(&record)?;
        place::issue_ticket(self, &request.id, &record, deadline)?;

        place::log(request, "placed again", &record, &why);
        Ok(Some(record))
    }

    /// Does `cpusetctl create`. If an admin repeats that command for a job that is running, the job
    /// is relocated, since a start would kill it on failure.
    pub fn create(
        &self,
        request: &JobRequest,
        publish: Publish,
        deadline: Deadline,
    ) -> Result<Option<Record>> {
        let found = self.get(&request.id)?;
        if plan::is_in_use(request, &found, !found.read_processes()?.is_empty())? {
            self.relocate(request, found.run, Move::ByHand, publish, deadline)
        } else {
            self.start(request, Origin::ByHand, publish, deadline)
        }
    }
}
