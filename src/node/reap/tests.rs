use std::time::Duration;

use super::plan::*;
use crate::{
    Answer, JobOnServer, JobState, MomsJobs, Part,
    Phase::{self, *},
    Whereabouts,
    testing::*,
};

const GRACE: Duration = Duration::from_secs(600);

/// Neither `pbsnodes` nor the mom has the job, which has processes.
fn case(phase: Phase, answer: Option<Answer<JobOnServer>>) -> Case {
    Case {
        job: job_in(phase, 1, "0"),
        host: HOST.into(),
        answer,
        is_listed: Some(false),
        mom_has_it: Some(false),
        missing_for: None,
        has_processes: true,
        is_another_moms: false,
    }
}

fn found(state: JobState, whereabouts: Whereabouts) -> Answer<JobOnServer> {
    Answer::Found(JobOnServer { state, whereabouts })
}

fn here() -> Whereabouts {
    Whereabouts::Here(Part::default())
}

fn is_dead(case: Case) -> bool {
    !jobs_to_reap(&[case], GRACE).is_empty()
}

fn unstuck() -> impl Iterator<Item = Phase> {
    PHASES.into_iter().filter(|&phase| phase != Stuck)
}

#[test]
fn a_job_is_dead_when_it_is_unknown_finished_queued_or_rerun_elsewhere() {
    for phase in unstuck() {
        for (answer, reason) in [
            (Answer::Unknown, "the server doesn't know it"),
            (found(JobState::Finished, here()), "it has finished"),
            (
                found(JobState::Queued, Whereabouts::Unstated),
                "it is queued",
            ),
            (
                found(JobState::Running, Whereabouts::Elsewhere),
                "it runs elsewhere",
            ),
        ] {
            assert_eq!(
                judge(&case(phase, Some(answer)), GRACE),
                Verdict::Dead(reason),
                "{phase:?}"
            );
        }
    }
}

#[test]
fn running_suspended_and_exiting_jobs_live_whatever_the_moms_files_say() {
    for phase in unstuck() {
        for state in [
            JobState::Running,
            JobState::Suspended,
            JobState::Exiting,
            JobState::Other,
        ] {
            let case = Case {
                missing_for: Some(GRACE),
                ..case(phase, Some(found(state, here())))
            };
            assert_eq!(judge(&case, GRACE), Verdict::Alive, "{phase:?} {state:?}");
        }
    }
}

#[test]
fn a_wrong_node_name_or_a_partial_answer_kills_nothing() {
    let elsewhere = |phase| Case {
        mom_has_it: None,
        ..case(
            phase,
            Some(found(JobState::Running, Whereabouts::Elsewhere)),
        )
    };
    assert!(!is_dead(elsewhere(Unrecorded)) && is_dead(elsewhere(Running)));
    assert_eq!(
        judge(
            &case(
                Running,
                Some(found(JobState::Running, Whereabouts::Unstated))
            ),
            GRACE
        ),
        Verdict::InDoubt
    );
    assert_eq!(
        judge(
            &case(
                Running,
                Some(found(JobState::Other, Whereabouts::Elsewhere))
            ),
            GRACE
        ),
        Verdict::InDoubt
    );
}

#[test]
fn sources_that_disagree_and_another_moms_jobs_kill_nothing() {
    for answer in [
        Answer::Unknown,
        Answer::Refused,
        found(JobState::Finished, Whereabouts::Unstated),
    ] {
        let long = Case {
            missing_for: Some(GRACE),
            ..case(Running, Some(answer))
        };
        assert!(is_dead(long.clone()));
        assert!(!is_dead(Case {
            is_listed: Some(true),
            ..long.clone()
        }));
        assert!(!is_dead(Case {
            mom_has_it: Some(true),
            ..long.clone()
        }));
        assert!(!is_dead(Case {
            is_another_moms: true,
            ..long
        }));
    }
    let unknown = |is_listed, mom_has_it| {
        is_dead(Case {
            is_listed,
            mom_has_it,
            ..case(Running, Some(Answer::Unknown))
        })
    };
    assert!(!unknown(None, None) && unknown(Some(false), None) && unknown(None, Some(false)));
    assert!(!is_dead(case(Running, Some(Answer::Refused))));
    let failed_start = Case {
        mom_has_it: Some(true),
        has_processes: false,
        ..case(
            Starting,
            Some(found(JobState::Finished, Whereabouts::Unstated)),
        )
    };
    assert!(is_dead(failed_start));
}

#[test]
fn a_silent_server_lets_only_an_empty_cgroup_go_and_only_after_the_grace_period() {
    for phase in unstuck() {
        for answer in [None, Some(Answer::Refused)] {
            for (seconds, has_processes, expected) in [
                (None, false, false),
                (Some(599), false, false),
                (Some(600), true, false),
                (Some(600), false, true),
            ] {
                let missing_for = seconds.map(Duration::from_secs);
                let case = Case {
                    is_listed: None,
                    missing_for,
                    has_processes,
                    ..case(phase, answer.clone())
                };
                assert_eq!(
                    is_dead(case),
                    expected,
                    "{phase:?} {seconds:?} {has_processes}"
                );
            }
        }
    }
}

#[test]
fn a_job_that_was_made_by_hand_is_dead_only_if_the_server_knows_it_or_it_was_never_finished() {
    let is_dead = |phase, answer, has_processes| {
        is_dead(Case {
            job: with(job_in(phase, 1, "0"), |record| {
                record.placement.mom_had_it = false
            }),
            missing_for: Some(GRACE),
            has_processes,
            ..case(phase, answer)
        })
    };
    for answer in [None, Some(Answer::Unknown), Some(Answer::Refused)] {
        assert!(!is_dead(Running, answer.clone(), true));
        assert!(!is_dead(Running, answer.clone(), false));
        assert!(!is_dead(Starting, answer.clone(), true));
        assert!(is_dead(Starting, answer, false));
    }
    assert!(is_dead(Ending, Some(Answer::Unknown), true));
    assert!(is_dead(
        Running,
        Some(found(JobState::Finished, here())),
        true
    ));
}

#[test]
fn a_stuck_job_needs_no_word_from_the_server() {
    assert!(is_dead(Case {
        is_listed: None,
        mom_has_it: Some(true),
        ..case(Stuck, None)
    }));
}

#[test]
fn a_job_is_a_suspect_if_it_is_in_the_way_or_a_sweep_misses_it() {
    let (has_it, lacks_it) = (MomsJobs::listed(&[id(1)]), MomsJobs::listed(&[]));
    for phase in PHASES {
        let job = job_in(phase, 1, "0");
        for (is_in_the_way, moms_jobs, sweeps, is_missing) in [
            (true, Some(&has_it), true, Some(false)),
            (true, Some(&lacks_it), true, Some(true)),
            (true, Some(&lacks_it), false, Some(false)),
            (
                false,
                Some(&lacks_it),
                true,
                (phase != Stuck).then_some(true),
            ),
            (false, Some(&lacks_it), false, None),
            (false, Some(&has_it), true, None),
            (false, None, true, None),
        ] {
            let found = suspects(
                [Candidate {
                    job: &job,
                    is_in_the_way,
                }]
                .into_iter(),
                moms_jobs,
                sweeps,
            );
            assert_eq!(
                found.first().map(|suspect| suspect.is_missing),
                is_missing,
                "{phase:?} {is_in_the_way} {sweeps}"
            );
        }
    }
}
