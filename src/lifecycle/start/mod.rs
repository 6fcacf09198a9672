//! The start of a job. It succeeds whole, or leaves the job with no record, cgroup or ticket.
//!
//! 1. Kill what an earlier run of the job has left.
//! 2. Under the lock: read the node, decide, and write the record and the cgroup. If neighbours may
//!    be dead, let go of the lock, reap them, and do this step again.
//! 3. Without the lock: publish the layout, unless the mom's hook does that from our answer.
//! 4. Move the mom's fork in, and under the lock issue the ticket. Only now can a task start.
//!
//! A resume or a move is a start too, of a run that is already here, and its failure leaves that
//! run in place. No failure erases a published layout. A start never changes another running job of
//! the server's; one that was made by hand gives way (`by_hand.rs`).

mod by_hand;
mod gpus;
pub(super) mod plan;
mod read;
mod request;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result};

pub use self::request::{Reason, StartRequest};
use self::{
    plan::{Decision, Existing, Plan},
    read::Reader,
};
use super::{
    Jobs, LocalJob, Mom, controllers,
    gate::Gate,
    memory::joint,
    ownership, privacy, reap,
    stop::{Cleanup, Stop},
};
use crate::{
    machine::{SlotKind, SlotMap},
    problem::{ErrorKind, NodeFault},
    settings::{MemoryRules, Settings},
    store::Record,
    sys::{Deadline, privilege, syslog},
    text,
};

/// Returns the job's record, or `None` if a resume or a move found its run gone. `publish` is step
/// 3.
pub fn start(
    jobs: &Jobs,
    mom: &dyn Mom,
    settings: &Settings,
    request: &StartRequest,
    deadline: Deadline,
    publish: impl FnOnce(&Record) -> Result<()>,
) -> Result<Option<Record>> {
    jobs.hierarchy()?;
    let machine = jobs.store.machine()?;
    let found = jobs.get(&request.id)?;
    let existing = plan::plan_for_existing(request, &found, !found.read_processes()?.is_empty())?;
    let made_by_mom = read::is_made_by_mom(jobs, mom, request, &found);
    let stop = Stop {
        new_leader: request.leader(),
        is_reaping: true,
        ..Stop::new(jobs, mom, settings)
    };
    if existing == Existing::KillFirst {
        ownership::check_sole_mom(jobs, mom.home(), [&found])?;
        // A cgroup that stayed would bring the earlier run's counters and limit along.
        let cleanup = if made_by_mom {
            Cleanup::ProcessesOnly
        } else {
            Cleanup::Everything
        };
        stop.run(&found, cleanup, deadline)
            .context("its earlier run")?;
    }

    // Whatever asks a daemon or a driver comes before the lock.
    privacy::follow_setting(jobs, settings);
    let is_fresh = existing != Existing::Keep;
    let rules = match is_fresh {
        true => controllers::memory_rules(jobs, settings, deadline)?,
        false => MemoryRules::default(),
    };
    if settings.hide_gpus {
        jobs.gpus()?;
    }
    let reader = Reader {
        jobs,
        mom,
        settings,
        request,
        machine,
        made_by_mom,
        rules,
        is_fresh,
    };
    // Until this start has written its own record, a failure takes away the one that was found.
    let mut record_to_take_back = found.record;
    let started = place(&reader, deadline, &mut record_to_take_back).and_then(|placement| {
        let Some(placement) = placement else {
            return Ok(None);
        };
        // `reconcile` and OpenPBS's clean-up may have to set the next job's GPU rule too.
        if !matches!(request.reason, Reason::Relocate { .. } | Reason::Restart) {
            privilege::give_up_devices()?;
        }
        publish(&placement.record)?;
        admit(&reader, &placement.record, deadline)?;
        log(request, existing, &placement.record, &placement.why);
        Ok(Some(placement.record))
    });

    if started.is_ok() && request.is_new_run() {
        let _ = jobs.store.clear_failures();
    }
    if started.is_err()
        && existing != Existing::Keep
        && let Some(record) = record_to_take_back
        && let Err(error) = take_back(&stop, request, &record)
    {
        syslog::error(&format!(
            "job {}: can't take back its failed start: {error:#}",
            request.id
        ));
    }
    started
}

/// Step 2. It sets `written` as soon as it has written a record.
fn place(
    reader: &Reader,
    deadline: Deadline,
    written: &mut Option<Record>,
) -> Result<Option<Decision>> {
    let Reader {
        jobs,
        mom,
        settings,
        request,
        ..
    } = *reader;
    let mut survivors = None;
    // This goes round twice at most: once the server has been asked, no plan is `Reap`.
    loop {
        let gate = jobs.lock(deadline)?;
        let locked = gate.read_locked(&request.id)?;
        let mut snapshot = reader.snapshot(&gate, &locked.job, survivors.as_ref(), deadline)?;
        reap::clear_stale_marks(jobs, snapshot.moms_jobs.as_ref())?;
        match by_hand::plan_start(&mut snapshot, request)? {
            Plan::Abandon => return Ok(None),
            Plan::Reap(suspects) => {
                survivors = Some(reap::reap(jobs, mom, settings, gate, suspects, deadline)?)
            }
            Plan::Place(placement) => {
                keep_slot_map(jobs, &gate, &snapshot.map)?;
                let moves =
                    by_hand::moves(&snapshot, request, &placement.record.placement.layout.cpus);
                by_hand::make_way(&gate, moves, &request.id);
                // The record comes first, so that a cgroup without one is never ours and half made.
                locked.write_record(&placement.record)?;
                *written = Some(placement.record.clone());
                jobs.store.clear_missing(&request.id)?;
                locked.apply(&placement.record, &placement.record.limits())?;
                if reader.is_fresh && plan::has_another_job(&snapshot, request.uid) {
                    locked.make_socket_directory()?;
                }
                drop(gate);
                if let Some(offer) = &snapshot.offer {
                    joint::keep(jobs, snapshot.capacity, offer.rules.reserved)?;
                }
                return Ok(Some(*placement));
            }
        }
    }
}

fn keep_slot_map(jobs: &Jobs, gate: &Gate, map: &SlotMap) -> Result<()> {
    if map.kind != SlotKind::Os && jobs.store.kept_slot_map()?.as_ref() != Some(map) {
        gate.keep_slot_map(map)?;
    }
    Ok(())
}

/// Step 4. The ticket is the last thing written, so its presence proves all the rest.
fn admit(reader: &Reader, placed: &Record, deadline: Deadline) -> Result<()> {
    let Reader {
        jobs, mom, request, ..
    } = *reader;
    if let Some(leader) = request.leader() {
        jobs.cgroup_for(&request.id, Some(placed))?.attach(leader)?;
    }
    let seen = LocalJob::new(request.id.clone(), Some(placed.clone()), None, None);
    let admitted = jobs.change(&seen, deadline, |locked| {
        plan::may_admit(placed, &locked.job)
            .then(|| locked.issue_ticket(placed, mom.home()))
            .transpose()
    })?;
    admitted.flatten().ok_or_else(|| {
        let error = ErrorKind::Node.error(
            "it was ended or started anew meanwhile",
            "check the job with qstat -f",
        );
        NodeFault::NotThisNode.mark(error)
    })
}

/// Undoes a failed start, unless another call has placed the job since.
fn take_back(stop: &Stop, request: &StartRequest, written: &Record) -> Result<()> {
    let job = stop.jobs.get(&request.id)?;
    if job
        .record
        .as_ref()
        .is_some_and(|record| record.placement.since == written.placement.since)
    {
        // The start's own time can be up.
        stop.run(
            &job,
            Cleanup::FailedStart,
            Deadline::after(stop.settings.kill_timeout),
        )?;
    }
    Ok(())
}

/// Admins search their logs for its first word.
pub fn log_refusal(user: &str, error: &anyhow::Error) {
    syslog::error(&format!(
        "start-refused: user {user:.80}: {}",
        text::message(error)
    ));
}

fn log(request: &StartRequest, existing: Existing, record: &Record, why: &str) {
    let verb = if existing == Existing::Keep {
        "placed again"
    } else {
        "started"
    };
    let slots = if record.placement.slots.is_empty() {
        String::new()
    } else {
        format!(" on slots {}", record.placement.slots)
    };
    let (id, user, given) = (&request.id, &request.user, record.summary());
    syslog::info(&format!(
        "job {id}: {verb} for {user}{slots}: {given} ({why})"
    ));
}
