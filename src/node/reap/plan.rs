//! Decides which jobs to ask the server about, and which of them are dead. Pure. Nothing is killed
//! on a doubt.

use std::time::Duration;

use crate::{Answer, JobOnServer, JobState, LocalJob, MomsJobs, Phase, Whereabouts};

pub struct Candidate<'a> {
    pub job: &'a LocalJob,
    /// It holds what is needed for another job.
    pub is_in_the_way: bool,
}

/// A job that is worth a question to the server. That alone never kills it.
#[derive(Clone, Debug)]
pub struct Suspect {
    pub job: LocalJob,
    /// `None` if there is no telling.
    pub mom_has_it: Option<bool>,
    /// The mom lacks it, and this call is one that counts the grace period.
    pub is_missing: bool,
}

/// All that is known about one job. `None` is a source that didn't say.
#[derive(Clone, Debug)]
pub struct Case {
    pub job: LocalJob,
    /// The server's name for this node: the one that the job was started under, if it has a record.
    pub host: String,
    /// `qstat`'s.
    pub answer: Option<Answer<JobOnServer>>,
    /// `pbsnodes` lists it on `host`. It doesn't list a suspended job.
    pub is_listed: Option<bool>,
    pub mom_has_it: Option<bool>,
    /// For how long the mom has been known not to have it.
    pub missing_for: Option<Duration>,
    pub has_processes: bool,
    pub is_another_moms: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Alive,
    /// With the reason.
    Dead(&'static str),
    /// It is treated as alive.
    InDoubt,
}

/// Those that are in the way come first, since time can run out. With `looks_for_missing`, those
/// that the mom no longer has follow, and their grace period begins: only a new run and a sweep do
/// that. A stuck job is tried again only when it is in the way.
pub fn suspects<'a>(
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

/// The dead among `cases`, each with the reason. `grace` is the setting `orphan_grace`.
pub fn jobs_to_reap(cases: &[Case], grace: Duration) -> Vec<(&LocalJob, &'static str)> {
    let mut dead = Vec::new();
    for case in cases {
        if let Verdict::Dead(reason) = judge(case, grace) {
            dead.push((&case.job, reason));
        }
    }
    dead
}

pub fn judge(case: &Case, grace: Duration) -> Verdict {
    // A job is marked as stuck only after its end has been decided.
    if case.job.phase() == Phase::Stuck {
        return Verdict::Dead("it has ended");
    }
    if case.is_another_moms || is_none_of_the_servers(case) {
        return Verdict::InDoubt;
    }
    match by_the_servers_word(case, grace) {
        Verdict::Dead(_) if is_vouched_for(case) => Verdict::InDoubt,
        verdict => verdict,
    }
}

/// That the server doesn't know a job which was made by hand is no sign of its end. What a killed
/// `create` has left, with no ticket and no process, can go all the same.
fn is_none_of_the_servers(case: &Case) -> bool {
    case.job.is_made_by_hand()
        && (case.job.ticket.is_some() || case.has_processes)
        && matches!(case.answer, None | Some(Answer::Unknown))
}

/// A mom can keep the files of a start that failed, so its word counts only for a job that has
/// processes.
fn is_vouched_for(case: &Case) -> bool {
    case.is_listed == Some(true) || case.mom_has_it == Some(true) && case.has_processes
}

fn by_the_servers_word(case: &Case, grace: Duration) -> Verdict {
    let is_unlisted = case.is_listed == Some(false);
    let is_long_missing = case.missing_for.is_some_and(|time| time >= grace);
    match &case.answer {
        Some(Answer::Found(job)) => by_its_state(job, case),
        Some(Answer::Unknown) if is_unlisted || case.mom_has_it == Some(false) => {
            Verdict::Dead("the server doesn't know it")
        }
        Some(Answer::Refused) if is_long_missing && is_unlisted => {
            Verdict::Dead("the mom has long had no file for it, and pbsnodes doesn't list it")
        }
        // The only proof that needs no server, and it has nothing to kill.
        None | Some(Answer::Unknown | Answer::Refused)
            if is_long_missing && !case.has_processes =>
        {
            Verdict::Dead("it is empty, and the mom has long had no file for it")
        }
        _ => Verdict::InDoubt,
    }
}

fn by_its_state(job: &JobOnServer, case: &Case) -> Verdict {
    // Without either sign, a mistyped `node_name` would make every job look as if it ran elsewhere.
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
