//! Whether a job that has a cpuset here may be killed. Pure. Nothing is killed on a doubt.

use std::time::Duration;

use crate::pbs::{Answer, Job};

#[derive(Debug, PartialEq)]
pub enum Fate {
    Alive,
    /// With the reason.
    Dead(&'static str),
    InDoubt,
}

/// What this node knows by itself.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub host: &'a str,
    /// `host` is the name that the job was started under, or the mom has no file for the job.
    /// Otherwise a mistyped `node_name` would make every job look as if it ran elsewhere.
    pub host_is_certain: bool,
    /// The mom has had no file for it for longer than the grace period.
    pub long_missing: bool,
}

/// `answer` is `None` where the server couldn't be asked.
pub fn judge(answer: Option<&Answer<Job>>, evidence: Evidence) -> Fate {
    match answer {
        Some(Answer::Unknown) => Fate::Dead("the server doesn't know it"),
        Some(Answer::Found(job)) => judge_job(job, evidence),
        Some(Answer::Refused) | None if evidence.long_missing => {
            Fate::Dead("the mom has long had no file for it")
        }
        Some(Answer::Refused) | None => Fate::InDoubt,
    }
}

pub fn judge_job(job: &Job, evidence: Evidence) -> Fate {
    match job.state.as_str() {
        "C" | "F" | "X" => Fate::Dead("it has finished"),
        "Q" | "H" | "W" => Fate::Dead("it is queued"),
        _ if job.exec_host.host(evidence.host).is_ok() => Fate::Alive,
        "R" | "S" | "E" if evidence.host_is_certain && !job.exec_host.0.is_empty() => {
            Fate::Dead("it runs elsewhere")
        }
        _ => Fate::InDoubt,
    }
}

pub fn is_long_missing(missing_for: Option<Duration>, grace: Duration) -> bool {
    missing_for.is_some_and(|time| time >= grace)
}

/// What an epilogue knows about itself, and about the run of the job that is on record.
#[derive(Clone, Copy)]
pub struct Ending {
    /// The mom's argument, which a sister isn't given.
    pub session: Option<i32>,
    /// The recorded run's session leader, if it is still alive.
    pub living_leader: Option<i32>,
    /// Both in clock ticks since boot.
    pub hook_started: u64,
    pub run_started: u64,
}

impl Ending {
    /// The epilogue comes too late: the job has been started again.
    pub fn is_of_earlier_run(self) -> bool {
        let other_session =
            self.session.zip(self.living_leader).is_some_and(|(session, leader)| session != leader);
        self.run_started > self.hook_started || other_session
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pbs::test_job;

    const HERE: Evidence = Evidence { host: "n1", host_is_certain: true, long_missing: false };

    fn fate(state: &str, exec_host: &str, evidence: Evidence) -> Fate {
        judge(Some(&Answer::Found(test_job(&[("job_state", state), ("exec_host", exec_host)]))), evidence)
    }

    #[test]
    fn a_job_is_dead_when_it_is_unknown_finished_queued_or_elsewhere() {
        assert!(matches!(judge(Some(&Answer::Unknown), HERE), Fate::Dead(_)));
        for (state, exec_host) in [("C", "n1/0"), ("Q", ""), ("H", ""), ("R", "n2/0")] {
            assert!(matches!(fate(state, exec_host, HERE), Fate::Dead(_)), "{state} {exec_host}");
        }
    }

    #[test]
    fn running_suspended_and_exiting_jobs_live_whatever_the_moms_files_say() {
        for state in ["R", "S", "E", "T"] {
            assert_eq!(
                fate(state, "n2/0+n1/0", Evidence { long_missing: true, ..HERE }),
                Fate::Alive,
                "{state}"
            );
        }
    }

    #[test]
    fn a_wrong_node_name_or_a_partial_answer_kills_nothing() {
        assert_eq!(fate("R", "n2/0", Evidence { host_is_certain: false, ..HERE }), Fate::InDoubt);
        assert_eq!(fate("R", "", HERE), Fate::InDoubt);
        assert_eq!(fate("", "n2/0", HERE), Fate::InDoubt);
    }

    #[test]
    fn an_epilogue_spares_only_a_run_that_is_not_its_own() {
        for (session, living_leader, hook_started, spared) in [
            (Some(40), None, 900, false),
            (Some(40), Some(40), 900, false),
            (Some(40), None, 500, false),
            (None, Some(40), 900, false),
            (Some(30), Some(40), 900, true),
            (None, None, 499, true),
        ] {
            let ending = Ending { session, living_leader, hook_started, run_started: 500 };
            assert_eq!(ending.is_of_earlier_run(), spared, "{session:?} {living_leader:?} {hook_started}");
        }
    }

    #[test]
    fn without_an_answer_only_the_grace_period_decides() {
        for answer in [None, Some(&Answer::Refused)] {
            assert_eq!(judge(answer, HERE), Fate::InDoubt);
            assert!(matches!(judge(answer, Evidence { long_missing: true, ..HERE }), Fate::Dead(_)));
        }
        let seconds = Duration::from_secs;
        assert!(is_long_missing(Some(seconds(600)), seconds(600)));
        assert!(!is_long_missing(Some(seconds(599)), seconds(600)) && !is_long_missing(None, seconds(0)));
    }
}
