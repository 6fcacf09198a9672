//! Decides which jobs to ask the server about (`suspects`), and which of those are dead (`judge`).
//! No job is killed on a doubt. This file does no I/O.

use std::time::Duration;

use crate::{Answer, JobOnServer, JobState, LocalJob, MomsJobs, Phase, Whereabouts};

/// A job that may become a suspect.
pub struct Candidate<'a> {
    pub job: &'a LocalJob,
    /// The job may hold CPUs that another job needs. `sweep` sets this for every stuck job.
    pub is_in_the_way: bool,
}

/// A job that the server is to be asked about. Being a suspect is never enough to be killed.
#[derive(Clone, Debug)]
pub struct Suspect {
    pub job: LocalJob,
    /// Whether the mom has the job. `None` if the mom's jobs are unknown.
    pub mom_has_it: Option<bool>,
    /// The mom doesn't have the job, and this call is to mark the job as missing.
    pub is_missing: bool,
}

/// All the evidence about one job. A field is `None` if its source wasn't asked or didn't answer.
#[derive(Clone, Debug)]
pub struct Case {
    pub job: LocalJob,
    /// The server's name for this node. If the job has a record, this is the name under which the
    /// job was started.
    pub host: String,
    /// What `qstat` says about the job.
    pub answer: Option<Answer<JobOnServer>>,
    /// Whether `pbsnodes` lists the job on `host`. It doesn't list a suspended job.
    pub is_listed: Option<bool>,
    pub mom_has_it: Option<bool>,
    /// How long ago the job was marked as missing.
    pub missing_for: Option<Duration>,
    pub has_processes: bool,
    pub is_another_moms: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Alive,
    /// The text is the reason, for the log.
    Dead(&'static str),
    /// The evidence is too weak or contradicts itself. The job is left alone.
    InDoubt,
}

/// Picks the suspects. Jobs that are in the way come first, since time can run out before all are
/// asked about.
///
/// With `looks_for_missing`, the jobs that the mom no longer has are suspects too. Only a mom's
/// start and a sweep ask for that. A stuck job is a suspect only when it is in the way.
pub(crate) fn suspects<'a>(
    candidates: impl Iterator<Item = Candidate<'a>>,
    moms_jobs: Option<&MomsJobs>,
    looks_for_missing: bool,
) -> Vec<Suspect> {
    let (mut in_the_way, mut missing) = (Vec::new(), Vec::new());
    for Candidate { job, is_in_the_way } in candidates {
        let mom_has_it = moms_jobs.map(|moms_jobs| moms_jobs.include(&job.id));
        let is_missing = looks_for_missing && mom_has_it == Some(false);
        let suspect = || Suspect {
            job: job.clone(),
            mom_has_it,
            is_missing,
        };
        if is_in_the_way {
            in_the_way.push(suspect());
        } else if is_missing && job.phase() != Phase::Stuck {
            missing.push(suspect());
        }
    }
    in_the_way.extend(missing);
    in_the_way
}

/// The dead jobs among `cases`, each with the reason. `grace` is the setting `orphan_grace`.
pub(crate) fn jobs_to_reap(cases: &[Case], grace: Duration) -> Vec<(&LocalJob, &'static str)> {
    let mut dead = Vec::new();
    for case in cases {
        if let Verdict::Dead(reason) = judge(case, grace) {
            dead.push((&case.job, reason));
        }
    }
    dead
}

/// Decides whether a job is dead. The server's word is the main evidence, but `pbsnodes` or the mom
/// can overrule it and keep the job alive.
pub fn judge(case: &Case, grace: Duration) -> Verdict {
    // A job is marked as stuck only after its end has been decided.
    if case.job.phase() == Phase::Stuck {
        return Verdict::Dead("it has ended");
    }
    if case.is_another_moms || is_by_hand_and_unknown_to_server(case) {
        return Verdict::InDoubt;
    }
    match judge_by_server(case, grace) {
        Verdict::Dead(_) if is_vouched_for(case) => Verdict::InDoubt,
        verdict => verdict,
    }
}

/// Whether the job was made by hand and the server doesn't show it. The server never knew such a job,
/// so its answer is no sign that the job has ended. But a `create` that was killed leaves a job
/// without a ticket or a process, and that job may be reaped.
fn is_by_hand_and_unknown_to_server(case: &Case) -> bool {
    case.job.is_made_by_hand()
        && (case.job.ticket.is_some() || case.has_processes)
        && !matches!(case.answer, Some(Answer::Found(_)))
}

/// Whether `pbsnodes` or the mom says that the job is here. A mom can keep the files of a start
/// that has failed, so the mom's word counts only for a job that has processes.
fn is_vouched_for(case: &Case) -> bool {
    case.is_listed == Some(true) || case.mom_has_it == Some(true) && case.has_processes
}

fn judge_by_server(case: &Case, grace: Duration) -> Verdict {
    let is_unlisted = case.is_listed == Some(false);
    let is_long_missing = case.missing_for.is_some_and(|time| time >= grace);
    match &case.answer {
        Some(Answer::Found(job)) => judge_by_state(job, case),
        Some(Answer::Unknown) if is_unlisted || case.mom_has_it == Some(false) => {
            Verdict::Dead("the server doesn't know it")
        }
        Some(Answer::Refused) if is_long_missing && is_unlisted => {
            Verdict::Dead("the mom has long had no file for it, and pbsnodes doesn't list it")
        }
        // This is the only proof that needs no answer from the server. It is safe because the job
        // has no process to kill.
        None | Some(Answer::Unknown | Answer::Refused)
            if is_long_missing && !case.has_processes =>
        {
            Verdict::Dead("it is empty, and the mom has long had no file for it")
        }
        _ => Verdict::InDoubt,
    }
}

fn judge_by_state(job: &JobOnServer, case: &Case) -> Verdict {
    // With a mistyped `node_name`, every job would seem to run elsewhere. So that answer counts
    // only if the name comes from the job's record, or if the mom doesn't have the job either.
    let is_host_certain = case.job.record.is_some() || case.mom_has_it == Some(false);

    match (job.state, &job.whereabouts) {
        (JobState::Finished, _) => Verdict::Dead("it has finished"),
        (JobState::Queued | JobState::Held, _) => Verdict::Dead("it is queued"),
        (_, Whereabouts::Here(_)) => Verdict::Alive,
        (JobState::Running | JobState::Suspended | JobState::Exiting, Whereabouts::Elsewhere)
            if is_host_certain =>
        {
            Verdict::Dead("it runs elsewhere")
        }
        _ => Verdict::InDoubt,
    }
}
