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

pub(super) mod plan;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;

use self::plan::{Candidate, Case, Suspect, Verdict};
use super::{
    Jobs, LocalJob, Mom, Phase,
    gate::Gate,
    ownership,
    stop::{Cleanup, Stop},
    strays,
};
use crate::{
    pbs::{Answer, Job, JobId, MomsJobs, Server},
    settings::Settings,
    sys::{Deadline, syslog},
    text,
};

/// Reaps outside any start. `moms_jobs` can be older than a job that has just started, so a job
/// that it lacks is only a suspect.
pub fn sweep(
    jobs: &Jobs,
    mom: &dyn Mom,
    settings: &Settings,
    moms_jobs: &MomsJobs,
    deadline: Deadline,
) -> Result<()> {
    let mut own = jobs.all()?;
    own.retain(|job| ownership::other_mom(jobs, mom.home(), job).is_none());
    if own.is_empty() {
        return Ok(());
    }
    clear_stale_marks(jobs, Some(moms_jobs))?;
    let candidates = own.iter().map(|job| Candidate {
        job,
        is_in_the_way: job.phase() == Phase::Stuck,
    });
    let suspects = plan::suspects(candidates, Some(moms_jobs), true);
    reap(
        jobs,
        mom,
        settings,
        jobs.lock(deadline)?,
        suspects,
        deadline,
    )
    .map(drop)
}

/// A job that the mom has again is no longer missing, and its grace period starts anew the next
/// time.
pub(super) fn clear_stale_marks(jobs: &Jobs, moms_jobs: Option<&MomsJobs>) -> Result<()> {
    let Some(moms_jobs) = moms_jobs else {
        return Ok(());
    };
    for id in jobs.store.ids_found_missing()? {
        if moms_jobs.include(&id) {
            jobs.store.clear_missing(&id)?;
        }
    }
    Ok(())
}

/// Lets go of `gate` before it asks the server. Returns what that said about the suspects that
/// live.
pub(super) fn reap(
    jobs: &Jobs,
    mom: &dyn Mom,
    settings: &Settings,
    gate: Gate,
    suspects: Vec<Suspect>,
    deadline: Deadline,
) -> Result<BTreeMap<JobId, Job>> {
    let grace = settings.orphan_grace;
    let mut noted = Vec::new();
    for suspect in suspects {
        if let Some(locked) = gate.same_run(&suspect.job)? {
            let missing_for = suspect.is_missing.then(|| locked.note_missing());
            noted.push((suspect, missing_for.transpose()?));
        }
    }
    // A case may read a process's environment, which waits while that process waits for a disk.
    drop(gate);
    let mut cases = Vec::new();
    for (suspect, missing_for) in noted {
        cases.push(Case {
            missing_for,
            ..open_case(jobs, mom, suspect.job, suspect.mom_has_it)?
        });
    }
    ask_server(&mom.server(deadline), &mut cases, grace, deadline);

    for (job, reason) in plan::jobs_to_reap(&cases, grace) {
        // A job that can't be ended keeps its CPUs, and fails a start only if it is in the way.
        if let Err(error) = end_dead_job(jobs, mom, settings, job, reason, deadline) {
            syslog::error(&text::message(&error.context(format!("job {}", job.id))));
        }
    }
    let mut survivors = BTreeMap::new();
    for case in cases {
        let is_alive = plan::judge(&case, grace) == Verdict::Alive;
        if is_alive || case.is_listed == Some(true) {
            jobs.store.clear_missing(&case.job.id)?;
        }
        if is_alive && let Some(Answer::Found(job)) = case.answer {
            survivors.insert(case.job.id, job);
        }
    }
    Ok(survivors)
}

/// With what this node knows of the job, and nothing yet from the server.
pub(super) fn open_case(
    jobs: &Jobs,
    mom: &dyn Mom,
    job: LocalJob,
    mom_has_it: Option<bool>,
) -> Result<Case> {
    Ok(Case {
        host: job
            .record
            .as_ref()
            .map_or(&jobs.host, |record| &record.run.host)
            .clone(),
        answer: None,
        is_listed: None,
        mom_has_it,
        missing_for: None,
        has_processes: !job.read_processes()?.is_empty() || !strays::of(jobs, &job)?.is_empty(),
        is_another_moms: ownership::other_mom(jobs, mom.home(), &job).is_some(),
        job,
    })
}

/// Stops at the first question that fails, so that a server that hangs is waited for once.
fn ask_server(server: &Server, cases: &mut [Case], grace: Duration, deadline: Deadline) {
    let mut listings = BTreeMap::new();
    for case in cases
        .iter_mut()
        .filter(|case| case.job.phase() != Phase::Stuck)
    {
        if !server.is_installed() || deadline.is_half_gone() {
            return;
        }
        let Ok(answer) = server.job(&case.job.id) else {
            return;
        };
        case.answer = Some(answer);
        // A job that pbsnodes lists is never reaped. If pbsnodes fails, qstat's word and the mom's
        // decide.
        if plan::judge(case, grace) != Verdict::Alive {
            let listing = listings
                .entry(case.host.clone())
                .or_insert_with_key(|host| server.node(host).ok());
            case.is_listed = listing.as_ref().map(|listing| listing.lists(&case.job.id));
        }
    }
}

/// False if that run has gone by other means.
pub(super) fn end_dead_job(
    jobs: &Jobs,
    mom: &dyn Mom,
    settings: &Settings,
    job: &LocalJob,
    reason: &str,
    deadline: Deadline,
) -> Result<bool> {
    let stop = Stop {
        is_reaping: true,
        ..Stop::new(jobs, mom, settings)
    };
    let is_ended = stop.run(job, Cleanup::Everything, deadline)?.is_some();
    if is_ended {
        syslog::warning(&format!("job {}: reaped, since {reason}", job.id));
    }
    Ok(is_ended)
}
