//! Reaping: ends the jobs whose epilogue never came, for example because the mom crashed.
//!
//! Reaping has three steps. `plan::suspects` picks the jobs that may be dead. The server is asked
//! about each suspect, without the lock. `plan::judge` then decides from the answers, and each dead
//! job is ended as in `stop/`. A job that is in doubt lives on, and keeps its CPUs.
//!
//! There is no daemon for this work. Four kinds of call reap as they go:
//!
//! | the call | looks at | through |
//! |---|---|---|
//! | a start or a relocation | the jobs in its way; a mom's start also looks at missing jobs | `reap` |
//! | OpenPBS's periodic hook | missing jobs and stuck jobs | `sweep` |
//! | `cpusetctl reconcile` | all jobs, and it needs the server's word | `open_case`, `end_dead_job` |
//! | `cpusetctl health` | stuck jobs | `end_dead_job` |
//!
//! So on a Torque node where no job starts, only the timer that runs `reconcile` finds dead jobs.
//!
//! A job is *missing* if the mom has no file for it. The first call that notices this leaves a mark
//! with the time in the node's facts. Once the mark is `orphan_grace` old, less proof of the job's
//! death is needed.

pub mod plan;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use cpusetctl_linux::text;

use self::plan::{Candidate, Case, Suspect, Verdict};
use crate::{
    Answer, JobId, LocalJob, MomsJobs, Node, Part, Phase, Whereabouts,
    gate::Gate,
    ownership,
    stop::{Cleanup, Stop},
    strays,
    sys::{Deadline, syslog},
};

/// The suspects that have turned out to be alive, each with what the server shows it to have here.
pub(crate) type Survivors = BTreeMap<JobId, Part>;

/// Asks the server about the suspects, and ends the dead ones. This releases the lock in `gate`.
pub(crate) fn reap(
    node: &Node,
    gate: Gate,
    suspects: Vec<Suspect>,
    deadline: Deadline,
) -> Result<Survivors> {
    let suspects = mark_missing_jobs(&gate, suspects)?;
    // The next two steps can be slow. Opening a case may read a process's environment, which blocks
    // while that process waits for a disk.
    drop(gate);
    let mut cases = open_cases(node, suspects)?;
    ask_server(node, &mut cases, deadline);
    end_dead_jobs(node, &cases, deadline);
    unmark_jobs_that_the_server_has(node, &cases, deadline)?;
    Ok(survivors(cases, node.settings.orphan_grace))
}

/// Reaps without starting a job. A job that has only just started can be absent from `moms_jobs`, so
/// being absent makes a job a suspect and no more.
pub fn sweep(node: &Node, moms_jobs: &MomsJobs, deadline: Deadline) -> Result<()> {
    let mut own = node.all()?;
    own.retain(|job| ownership::other_mom(node, job).is_none());
    if own.is_empty() {
        return Ok(());
    }
    let gate = node.lock(deadline)?;
    unmark_jobs_that_the_mom_has(&gate, Some(moms_jobs))?;
    let candidates = own.iter().map(|job| Candidate {
        job,
        is_in_the_way: job.phase() == Phase::Stuck,
    });
    let suspects = plan::suspects(candidates, Some(moms_jobs), true);
    reap(node, gate, suspects, deadline).map(drop)
}

/// Returns the suspects whose run is still here. Each missing job comes with the age of its mark.
fn mark_missing_jobs(
    gate: &Gate,
    suspects: Vec<Suspect>,
) -> Result<Vec<(Suspect, Option<Duration>)>> {
    let mut still_here = Vec::new();
    for suspect in suspects {
        if let Some(locked) = gate.same_run(&suspect.job)? {
            let missing_for = suspect.is_missing.then(|| locked.note_missing());
            still_here.push((suspect, missing_for));
        }
    }
    Ok(still_here)
}

fn open_cases(node: &Node, suspects: Vec<(Suspect, Option<Duration>)>) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for (suspect, missing_for) in suspects {
        cases.push(Case {
            missing_for,
            ..open_case(node, suspect.job, suspect.mom_has_it)?
        });
    }
    Ok(cases)
}

/// Collects what this node knows about the job. The caller adds the server's answers.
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

/// Adds the server's answers to the cases. The questions stop at the first failure of `qstat`, so
/// that a server that hangs is waited for only once. They also stop when half of the time is gone,
/// since the caller needs the rest.
fn ask_server(node: &Node, cases: &mut [Case], deadline: Deadline) {
    let server = node.mom.server_view(deadline);
    let mut listings = BTreeMap::new();
    // A stuck job is known to have ended.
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
        // `pbsnodes` gives a second opinion: a job that it lists on this node is never reaped. If
        // `pbsnodes` fails, the job is judged by `qstat` and the mom's files alone.
        if plan::judge(case, node.settings.orphan_grace) != Verdict::Alive {
            let listing = listings
                .entry(case.host.clone())
                .or_insert_with_key(|host| server.ask_about_node(host).ok());
            case.is_listed = listing.as_ref().map(|listing| listing.lists(&case.job.id));
        }
    }
}

/// A failure is only logged. A job that can't be ended keeps its CPUs, and a start fails for that
/// only if it needs those CPUs.
fn end_dead_jobs(node: &Node, cases: &[Case], deadline: Deadline) {
    for (job, reason) in plan::jobs_to_reap(cases, node.settings.orphan_grace) {
        if let Err(error) = end_dead_job(node, job, reason, deadline) {
            syslog::error(&text::message(&error.context(format!("job {}", job.id))));
        }
    }
}

/// Ends the job and logs the reason. Returns false if another call has ended the run first, or
/// if the job is made by hand and its `create` has finished after all.
pub fn end_dead_job(node: &Node, job: &LocalJob, reason: &str, deadline: Deadline) -> Result<bool> {
    let may_be_in_the_making = job.is_made_by_hand() && job.ticket.is_none();
    if may_be_in_the_making && !cancel_create(node, job, deadline)? {
        return Ok(false);
    }
    let stop = Stop {
        has_no_epilogue: true,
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

/// A missing job that the server still shows on this node loses its mark, so its grace period
/// starts again.
fn unmark_jobs_that_the_server_has(node: &Node, cases: &[Case], deadline: Deadline) -> Result<()> {
    let is_on_server = |case: &Case| {
        case.is_listed == Some(true)
            || plan::judge(case, node.settings.orphan_grace) == Verdict::Alive
    };
    let ids: Vec<_> = cases
        .iter()
        .filter(|case| case.missing_for.is_some() && is_on_server(case))
        .map(|case| case.job.id.to_string())
        .collect();
    if ids.is_empty() {
        return Ok(());
    }
    let gate = node.lock(deadline)?;
    gate.amend_facts(|facts| facts.missing.retain(|id, _| !ids.contains(id)))
}

/// A job that the mom has again is no longer missing, and loses its mark.
pub(crate) fn unmark_jobs_that_the_mom_has(
    gate: &Gate,
    moms_jobs: Option<&MomsJobs>,
) -> Result<()> {
    let Some(moms_jobs) = moms_jobs else {
        return Ok(());
    };
    let is_missing = |id: &str| id.parse().is_ok_and(|id| !moms_jobs.include(&id));
    gate.amend_facts(|facts| facts.missing.retain(|id, _| is_missing(id)))
}

fn survivors(cases: Vec<Case>, grace: Duration) -> Survivors {
    let mut survivors = Survivors::new();
    for case in cases {
        if plan::judge(&case, grace) == Verdict::Alive
            && let Some(Answer::Found(on_server)) = case.answer
            && let Whereabouts::Here(part) = on_server.whereabouts
        {
            survivors.insert(case.job.id, part);
        }
    }
    survivors
}
