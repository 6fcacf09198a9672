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

/// What is known besides qstat's answer. `None` is a source that didn't say.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub host: &'a str,
    /// `host` is the name that the job was started under, or the mom has no file for the job.
    /// Otherwise a mistyped `node_name` would make every job look as if it ran elsewhere.
    pub host_is_certain: bool,
    /// `pbsnodes` lists it on `host`. It doesn't list a suspended job.
    pub is_listed: Option<bool>,
    pub mom_has_it: Option<bool>,
    /// The mom has had no file for it for longer than the grace period.
    pub long_missing: bool,
    pub has_processes: bool,
}

/// `answer` is `None` where the server couldn't be asked.
pub fn judge(answer: Option<&Answer<Job>>, evidence: Evidence) -> Fate {
    let Evidence {
        is_listed,
        mom_has_it,
        long_missing,
        has_processes,
        ..
    } = evidence;
    let fate = match answer {
        Some(Answer::Found(job)) => judge_job(job, evidence),
        Some(Answer::Unknown) if is_listed == Some(false) || mom_has_it == Some(false) => {
            Fate::Dead("the server doesn't know it")
        }
        Some(Answer::Refused) if long_missing && is_listed == Some(false) => {
            Fate::Dead("the mom has long had no file for it, and pbsnodes doesn't list it")
        }
        _ if long_missing && !has_processes => {
            Fate::Dead("it is empty, and the mom has long had no file for it")
        }
        _ => Fate::InDoubt,
    };
    // A mom can keep the files of a start that failed, but such a job has nothing to kill.
    let is_contradicted = is_listed == Some(true) || mom_has_it == Some(true) && has_processes;
    if matches!(fate, Fate::Dead(_)) && is_contradicted {
        Fate::InDoubt
    } else {
        fate
    }
}

fn judge_job(job: &Job, evidence: Evidence) -> Fate {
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
        let other_session = self
            .session
            .zip(self.living_leader)
            .is_some_and(|(session, leader)| session != leader);
        self.run_started > self.hook_started || other_session
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pbs::test_job;

    const HERE: Evidence = Evidence {
        host: "n1",
        host_is_certain: true,
        is_listed: Some(false),
        mom_has_it: Some(false),
        long_missing: false,
        has_processes: true,
    };

    fn fate(state: &str, exec_host: &str, evidence: Evidence) -> Fate {
        judge(
            Some(&Answer::Found(test_job(&[
                ("job_state", state),
                ("exec_host", exec_host),
            ]))),
            evidence,
        )
    }

    #[test]
    fn a_job_is_dead_when_it_is_unknown_finished_queued_or_elsewhere() {
        assert!(matches!(judge(Some(&Answer::Unknown), HERE), Fate::Dead(_)));
        for (state, exec_host) in [("C", "n1/0"), ("Q", ""), ("H", ""), ("R", "n2/0")] {
            assert!(
                matches!(fate(state, exec_host, HERE), Fate::Dead(_)),
                "{state} {exec_host}"
            );
        }
    }

    #[test]
    fn running_suspended_and_exiting_jobs_live_whatever_the_moms_files_say() {
        for state in ["R", "S", "E", "T"] {
            assert_eq!(
                fate(
                    state,
                    "n2/0+n1/0",
                    Evidence {
                        long_missing: true,
                        ..HERE
                    }
                ),
                Fate::Alive,
                "{state}"
            );
        }
    }

    #[test]
    fn a_wrong_node_name_or_a_partial_answer_kills_nothing() {
        assert_eq!(
            fate(
                "R",
                "n2/0",
                Evidence {
                    host_is_certain: false,
                    ..HERE
                }
            ),
            Fate::InDoubt
        );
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
            let ending = Ending {
                session,
                living_leader,
                hook_started,
                run_started: 500,
            };
            assert_eq!(
                ending.is_of_earlier_run(),
                spared,
                "{session:?} {living_leader:?} {hook_started}"
            );
        }
    }

    #[test]
    fn sources_that_disagree_kill_nothing() {
        let finished = Answer::Found(test_job(&[("job_state", "C")]));
        for answer in [&Answer::Unknown, &Answer::Refused, &finished] {
            let long = Evidence {
                long_missing: true,
                ..HERE
            };
            assert!(matches!(judge(Some(answer), long), Fate::Dead(_)));
            assert_eq!(
                judge(
                    Some(answer),
                    Evidence {
                        is_listed: Some(true),
                        ..long
                    }
                ),
                Fate::InDoubt
            );
            assert_eq!(
                judge(
                    Some(answer),
                    Evidence {
                        mom_has_it: Some(true),
                        ..HERE
                    }
                ),
                Fate::InDoubt
            );
        }
        let alone = Evidence {
            is_listed: None,
            mom_has_it: None,
            ..HERE
        };
        assert_eq!(judge(Some(&Answer::Unknown), alone), Fate::InDoubt);
        let failed_start = Evidence {
            mom_has_it: Some(true),
            has_processes: false,
            ..HERE
        };
        assert!(matches!(
            judge(Some(&finished), failed_start),
            Fate::Dead(_)
        ));
    }

    #[test]
    fn a_silent_server_lets_only_an_empty_cpuset_go_and_only_after_the_grace_period() {
        let silent = Evidence {
            is_listed: None,
            long_missing: true,
            ..HERE
        };
        for answer in [None, Some(&Answer::Refused)] {
            assert_eq!(
                judge(
                    answer,
                    Evidence {
                        has_processes: false,
                        ..HERE
                    }
                ),
                Fate::InDoubt
            );
            assert_eq!(judge(answer, silent), Fate::InDoubt);
            assert!(matches!(
                judge(
                    answer,
                    Evidence {
                        has_processes: false,
                        ..silent
                    }
                ),
                Fate::Dead(_)
            ));
        }
        let seconds = Duration::from_secs;
        assert!(is_long_missing(Some(seconds(600)), seconds(600)));
        assert!(
            !is_long_missing(Some(seconds(599)), seconds(600))
                && !is_long_missing(None, seconds(0))
        );
    }
}
