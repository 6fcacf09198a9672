//! Finds a job its place and writes that down. A start and a relocation share these steps.

use anyhow::Result;
use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    sets::Cpus,
};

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
    ownership, parent, reap,
    store::Record,
    sys::{Deadline, syslog},
};

/// Where a job is to go. `gate` still holds the node's lock, so no other call can take those CPUs
/// meanwhile.
pub struct Decided<'a> {
    pub gate: Gate<'a>,
    pub snapshot: Snapshot,
    pub record: Record,
    /// The reason for the layout, for the log.
    pub why: String,
    /// New CPUs for the jobs that were made by hand and are in the way.
    pub moves: Vec<(JobId, Cpus)>,
}

/// Takes the lock, reads the node and finds the job a place. `None` means that there is nothing
/// left to do: see `Plan::Abandon`.
///
/// The loop runs at most twice. Some of the other jobs may be dead, if their epilogue never came.
/// The first pass then releases the lock and reaps them. The second pass reads the node again and
/// places the job.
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
    // The record is written before the cgroup is made. If the call is killed in between, the record
    // shows later calls that the start is ours and unfinished.
    job.write_record(record)?;
    job.apply(record, &record.limits())?;
    Ok(job)
}

/// Takes the lock again and issues the job's ticket. The lock was released while the layout was
/// published. So this first checks that the job is still as the record `placed` describes it.
pub fn issue_ticket(node: &Node, id: &JobId, placed: &Record, deadline: Deadline) -> Result<()> {
    let seen = LocalJob::new(id.clone(), Some(placed.clone()), None, None);
    let gate = node.lock(deadline)?;
    match gate.same_run(&seen)? {
        Some(locked) if plan::may_issue_ticket(placed, &locked.job) => locked.issue_ticket(placed),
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
