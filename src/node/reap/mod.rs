//! Ends jobs whose epilogue never came. There is no daemon for it. Four calls reap:
//!
//! - a start: the jobs in its way, and for a new run also those that the mom no longer has;
//! - OpenPBS's periodic hook, through `sweep`: those that the mom no longer has, and stuck ones;
//! - `reconcile`: any job, but only on the server's word. An idle Torque node has only this, by its
//!   timer;
//! - `health`: stuck jobs only.
//!
//! `plan.rs` picks the suspects. The server is then asked about each, without the lock, and
//! `plan.rs` judges from the answers. `docs/killing.md` has the same rules as a table.

pub mod plan;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;

use self::plan::{Candidate, Case, Suspect, Verdict};
use super::{
    LocalJob, Node, Phase,
    gate::Gate,
    ownership,
    stop::{Cleanup, Stop},
    strays,
};
use crate::{
    Answer, JobId, JobOnServer, MomsJobs, Part, ServerView, Whereabouts,
    sys::{Deadline, syslog},
    text,
};

/// What the server says that each suspect which is alive has on this node.
pub type Survivors = BTreeMap<JobId, Part>;

/// Reaps outside any start. `moms_jobs` can be older than a job that has just started, so a job
/// that it lacks is only a suspect.
pub fn sweep(node: &Node, moms_jobs: &MomsJobs, deadline: Deadline) -> Result<()> {
    let mut own = node.all()?;
    own.retain(|job| ownership::other_mom(node, job).is_none());
    if own.is_empty() {
        return Ok(());
    }
    let gate = node.lock(deadline)?;
    clear_stale_marks(&gate, Some(moms_jobs))?;
    let candidates = own.iter().map(|job| Candidate {
        job,
        is_in_the_way: job.phase() == Phase::Stuck,
    });
    let suspects = plan::suspects(candidates, Some(moms_jobs), true);
    reap(node, gate, suspects, deadline).map(drop)
}

/// A job that the mom has again is no longer missing, and its grace period starts anew the next
/// time.
pub(super) fn clear_stale_marks(gate: &Gate, moms_jobs: Option<&MomsJobs>) -> Result<()> {
    let Some(moms_jobs) = moms_jobs else {
        return Ok(());
    };
    let is_missing = |id: &str| id.parse().is_ok_and(|id| !moms_jobs.include(&id));
    gate.amend_facts(|facts| facts.missing.retain(|id, _| is_missing(id)))
}

/// Lets go of `gate` before it asks the server. Returns what that said about the suspects that
/// live.
pub(super) fn reap(
    node: &Node,
    gate: Gate,
    suspects: Vec<Suspect>,
    deadline: Deadline,
) -> Result<Survivors> {
    let grace = node.settings.orphan_grace;
    let mut noted = Vec::new();
    for suspect in suspects {
        if let Some(locked) = gate.same_run(&suspect.job)? {
            let missing_for = suspect.is_missing.then(|| locked.note_missing());
            noted.push((suspect, missing_for));
        }
    }
    // A case may read a process's environment, which waits while that process waits for a disk.
    drop(gate);
    let mut cases = Vec::new();
    for (suspect, missing_for) in noted {
        cases.push(Case {
            missing_for,
            ..open_case(node, suspect.job, suspect.mom_has_it)?
        });
    }
    ask_server(
        &*node.mom.server_view(deadline),
        &mut cases,
        grace,
        deadline,
    );

    for (job, reason) in plan::jobs_to_reap(&cases, grace) {
        // A job that can't be ended keeps its CPUs, and fails a start only if it is in the way.
        if let Err(error) = end_dead_job(node, job, reason, deadline) {
            syslog::error(&text::message(&error.context(format!("job {}", job.id))));
        }
    }
    let (mut survivors, mut vouched_for) = (Survivors::new(), Vec::new());
    for case in cases {
        let is_alive = plan::judge(&case, grace) == Verdict::Alive;
        if case.missing_for.is_some() && (is_alive || case.is_listed == Some(true)) {
            vouched_for.push(case.job.id.to_string());
        }
        if let Some(Answer::Found(JobOnServer {
            whereabouts: Whereabouts::Here(part),
            ..
        })) = case.answer
            && is_alive
        {
            survivors.insert(case.job.id, part);
        }
    }
    // The server still has these jobs here, so their grace period starts anew.
    if !vouched_for.is_empty() {
        let gate = node.lock(deadline)?;
        gate.amend_facts(|facts| facts.missing.retain(|id, _| !vouched_for.contains(id)))?;
    }
    Ok(survivors)
}

/// With what this node knows of the job, and nothing yet from the server.
pub fn open_case(node: &Node, job: LocalJob, mom_has_it: Option<bool>) -> Result<Case> {
    Ok(Case {
        host: job
            .record
            .as_ref()
            .map_or(&node.host, |record| &record.run.host)
            .clone(),
        answer: None,
        is_listed: None,
        mom_has_it,
        missing_for: None,
        has_processes: !job.read_processes()?.is_empty() || !strays::of(node, &job)?.is_empty(),
        is_another_moms: ownership::other_mom(node, &job).is_some(),
        job,
    })
}

/// Stops at the first question that fails, so that a server that hangs is waited for once.
fn ask_server(server: &dyn ServerView, cases: &mut [Case], grace: Duration, deadline: Deadline) {
    let mut listings = BTreeMap::new();
    for case in cases
        .iter_mut()
        .filter(|case| case.job.phase() != Phase::Stuck)
    {
        if !server.has_clients() || deadline.is_half_gone() {
            return;
        }
        let Ok(answer) = server.ask_about_job(&case.job.id, &case.host) else {
            return;
        };
        case.answer = Some(answer);
        // A job that pbsnodes lists is never reaped. If pbsnodes fails, qstat's word and the mom's
        // decide.
        if plan::judge(case, grace) != Verdict::Alive {
            let listing = listings
                .entry(case.host.clone())
                .or_insert_with_key(|host| server.ask_about_node(host).ok());
            case.is_listed = listing.as_ref().map(|listing| listing.lists(&case.job.id));
        }
    }
}

/// False if that run has gone by other means.
pub fn end_dead_job(node: &Node, job: &LocalJob, reason: &str, deadline: Deadline) -> Result<bool> {
    let may_be_in_the_making = job.is_made_by_hand() && job.ticket.is_none();
    if may_be_in_the_making && !cancel_create(node, job, deadline)? {
        return Ok(false);
    }
    let stop = Stop {
        is_reaping: true,
        ..Stop::new(node)
    };
    let is_ended = stop.run(job, Cleanup::Everything, deadline)?.is_some();
    if is_ended {
        syslog::warning(&format!("job {}: reaped, since {reason}", job.id));
    }
    Ok(is_ended)
}

/// A job that was made by hand and has no ticket is taken for the remains of a killed `create`. But
/// that `create` may only have been slow. Returns false if it has finished since `seen` was read.
/// Otherwise the job is marked as ending, so that `create` can no longer issue its ticket.
fn cancel_create(node: &Node, seen: &LocalJob, deadline: Deadline) -> Result<bool> {
    let is_cancelled = node.change(seen, deadline, |locked| {
        let is_unfinished = locked.job.ticket.is_none();
        if is_unfinished {
            // On a full `/run` the mark is lost, and the job has to go all the same.
            let _ = locked.amend_record(|record| record.state = record.state.ending(None));
        }
        Ok(is_unfinished)
    })?;
    Ok(is_cancelled == Some(true))
}
