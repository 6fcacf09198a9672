//! The steps that a start and a relocation share.

use anyhow::Result;

use super::{
    JobRequest, by_hand,
    plan::{self, Plan, Snapshot},
    read,
    request::Purpose,
};
use crate::{
    JobId, LocalJob, Node,
    gate::{Gate, LockedJob},
    machine::SlotKind,
    ownership, parent,
    problem::{ErrorKind, NodeFault},
    reap,
    sets::Cpus,
    store::Record,
    sys::{Deadline, syslog},
};

/// Where a job is to go. The node's lock is still held, so the decision is still right.
pub struct Decided<'a> {
    pub gate: Gate<'a>,
    pub snapshot: Snapshot,
    pub record: Record,
    /// The reason for the layout, for the log.
    pub why: String,
    /// New CPUs for the jobs that were made by hand and are in the way.
    pub moves: Vec<(JobId, Cpus)>,
}

/// Takes the lock, reads the node and finds the job a place. `None` means that the run to be placed
/// has gone.
///
/// Some of the other jobs may be dead, if their epilogue never came. The server has to be asked about
/// those, which is done without the lock. So the node is then read for a second and last time.
pub fn decide<'a>(
    node: &'a Node,
    request: &JobRequest,
    purpose: &Purpose,
    deadline: Deadline,
) -> Result<Option<Decided<'a>>> {
    let mut survivors = None;
    loop {
        let gate = node.lock(deadline)?;
        let available = parent::prepare(node, &gate, deadline)?;
        let all = node.all()?;
        if purpose.is_moms_new_run() {
            ownership::check_sole_mom(node, &all)?;
            ownership::mark_parent(node)?;
        }
        let mut snapshot =
            read::snapshot(node, request, purpose, all, &available, survivors.as_ref())?;
        reap::unmark_jobs_that_the_mom_has(&gate, snapshot.moms_jobs.as_ref())?;

        match by_hand::plan_start(&mut snapshot, request, purpose)? {
            Plan::Abandon => return Ok(None),
            Plan::Reap(suspects) => survivors = Some(reap::reap(node, gate, suspects, deadline)?),
            Plan::Place { record, why } => {
                let moves = by_hand::moves(&snapshot, purpose, &record.placement.layout.cpus);
                let record = *record;
                return Ok(Some(Decided {
                    gate,
                    snapshot,
                    record,
                    why,
                    moves,
                }));
            }
        }
    }
}

pub fn write_record_and_cgroup<'a>(
    gate: &'a Gate,
    snapshot: &Snapshot,
    record: &Record,
) -> Result<LockedJob<'a>> {
    let (id, map) = (&snapshot.job.id, &snapshot.map);
    gate.amend_facts(|facts| {
        facts.missing.remove(id.as_str());
        if map.kind != SlotKind::Os {
            facts.slot_map = Some(map.clone());
        }
    })?;
    let job = gate.locked(snapshot.job.clone());
    // The record comes first, so that a cgroup without a record is never one that we have half made.
    job.write_record(record)?;
    job.apply(record, &record.limits())?;
    Ok(job)
}

/// The lock was let go while the layout was published. So this first checks that the job is still
/// where it was `placed`.
pub fn issue_ticket(node: &Node, id: &JobId, placed: &Record, deadline: Deadline) -> Result<()> {
    let seen = LocalJob::new(id.clone(), Some(placed.clone()), None, None);
    let gate = node.lock(deadline)?;
    match gate.same_run(&seen)? {
        Some(locked) if plan::may_admit(placed, &locked.job) => locked.issue_ticket(placed),
        _ => Err(NodeFault::NotThisNode.mark(ErrorKind::Node.error(
            "it was ended or started anew meanwhile",
            "check the job with qstat -f",
        ))),
    }
}

pub fn log(request: &JobRequest, verb: &str, record: &Record, why: &str) {
    let slots = match &record.placement.slots {
        slots if slots.is_empty() => String::new(),
        slots => format!(" on slots {slots}"),
    };
    let (id, user, given) = (&request.id, &request.user, record.summary());
    syslog::info(&format!(
        "job {id}: {verb} for {user}{slots}: {given} ({why})"
    ));
}
