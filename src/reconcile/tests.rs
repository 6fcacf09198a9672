use cpusetctl_inspect::audit::{Finding, Kind};
use cpusetctl_linux::{
    cgroup::{Limits, MemoryLimit},
    sys::process::Identity,
};
use cpusetctl_moms::testing::*;
use cpusetctl_node::{LocalJob, Phase::*, reap::plan::Case, store::Record, testing::*};
use cpusetctl_pbs::{Answer, Job};

use super::{inspect::Inspection, plan::*};

const SHOWN: &str = "cpuset n1:4-5 memset n1:0";

/// A snapshot of these jobs, each with the server's answer about it. Each job's cgroup matches its
/// record, and there are no findings.
fn snapshot(jobs: Vec<(LocalJob, Option<Answer<Job>>)>) -> Snapshot {
    let mut inspection = Inspection {
        host: HOST.into(),
        listing: Some(listing(&[])),
        ..Inspection::default()
    };
    let mut examined = Vec::new();
    for (job, answer) in jobs {
        inspection.jobs.push(job.clone());
        inspection
            .answers
            .extend(answer.clone().map(|answer| (job.id.clone(), answer)));
        let limits = job.record.as_ref().map(Record::limits).unwrap_or_default();
        let case = Case {
            job,
            host: HOST.into(),
            answer: answer.map(|answer| answer.map(|job| job.seen_from(HOST))),
            is_listed: Some(false),
            mom_has_it: None,
            missing_for: None,
            has_processes: true,
            is_another_moms: false,
        };
        examined.push(Examined {
            case,
            limits,
            has_only_moms_fork: false,
            moms_copy: None,
        });
    }
    Snapshot {
        jobs: examined,
        inspection,
        online_cpus: set("0-7"),
        ticketless: Vec::new(),
        fenced: Vec::new(),
        policy: EXACT,
        behaviour: SLOTS,
    }
}

/// A snapshot of one job, which the server runs on slots 0-1 with that `comment`.
fn running(job: LocalJob, comment: &str) -> Snapshot {
    snapshot(vec![(
        job,
        Some(Answer::Found(described(1, "R", "0-1", comment))),
    )])
}

fn finding(mut snapshot: Snapshot, kind: Kind, in_kernel: &str) -> Snapshot {
    snapshot.inspection.audit.findings.push(Finding::new(
        kind,
        &id(1),
        HOST,
        None,
        Some(&set(in_kernel)),
    ));
    snapshot
}

fn repairs(stage: Stage, snapshot: &Snapshot) -> Vec<Repair> {
    plan_repairs(stage, snapshot)
        .into_iter()
        .map(|planned| planned.repair)
        .collect()
}

fn needs(stage: Stage, snapshot: &Snapshot) -> bool {
    !repairs(stage, snapshot).is_empty()
}

#[test]
fn with_a_silent_server_only_drift_and_stuck_jobs_are_mended() {
    for phase in PHASES {
        let mut node = snapshot(vec![(job_in(phase, 1, "0-1"), None)]);
        assert_eq!(needs(Stage::Kernel, &node), phase == Stuck, "{phase:?}");
        node.jobs[0].limits = limits("5");
        let expected = match phase {
            Running | Suspended => vec![Repair::Restore(limits("0-1"))],
            Stuck => vec![Repair::Reap("it has ended")],
            _ => Vec::new(),
        };
        assert_eq!(repairs(Stage::Kernel, &node), expected, "{phase:?}");
        assert!(!needs(Stage::Store, &node) && !needs(Stage::Moves, &node));
    }
}

#[test]
fn a_cgroup_gets_back_only_cpus_that_are_online_and_not_given_away() {
    let restored = |online: &str, job: LocalJob, other: LocalJob| {
        let mut node = snapshot(vec![(job, None), (other, None)]);
        (node.online_cpus, node.jobs[0].limits) = (set(online), Limits::default());
        plan_repairs(Stage::Kernel, &node)
            .into_iter()
            .find(|planned| planned.job.id == id(2))
            .map(|planned| planned.repair)
    };
    let (job, whole) = (
        || job_in(Running, 2, "0-1"),
        Some(Repair::Restore(limits("0-1"))),
    );
    let on_its_cpu = |phase, number| {
        with(job_in(phase, number, "1"), |record| {
            record.placement.slots = set("7")
        })
    };
    let apart = || job_in(Running, 3, "5");
    assert_eq!(
        restored("0,5", job(), apart()),
        Some(Repair::Restore(limits("0")))
    );
    assert_eq!(restored("5", job(), apart()), None);
    assert_eq!(
        restored(
            "0-7",
            with(job(), |record| record.placement.layout.mems = set("")),
            apart()
        ),
        None
    );
    assert_eq!(restored("0-7", job(), on_its_cpu(Running, 3)), None);
    assert_eq!(restored("0-7", job(), on_its_cpu(Running, 1)), whole);
    assert_eq!(
        restored(
            "0-7",
            job(),
            with(on_its_cpu(Running, 3), |record| record.placement.since =
                2_000_000_000)
        ),
        whole
    );
    assert_eq!(restored("0-7", job(), on_its_cpu(Suspended, 3)), whole);
    assert_eq!(restored("0-7", job(), job_in(Running, 3, "1")), whole);
    assert_eq!(
        restored(
            "0-7",
            with(job(), |record| record.placement.exclusive = true),
            on_its_cpu(Running, 3)
        ),
        whole
    );
}

#[test]
fn a_finished_job_is_reaped_and_a_running_one_gets_back_what_it_has_lost() {
    for phase in PHASES {
        let finished = snapshot(vec![(job_in(phase, 1, "0-1"), Some(found(1, "C", "0-1")))]);
        let expected = Vec::from_iter((phase != Stuck).then_some(Repair::Reap("it has finished")));
        assert_eq!(repairs(Stage::Store, &finished), expected, "{phase:?}");

        let node = running(job_in(phase, 1, "0-1"), "");
        assert_eq!(needs(Stage::Store, &node), phase == Unrecorded, "{phase:?}");
        let expected = match phase {
            Starting => vec![Repair::RenewTicket],
            Unrecorded => vec![Repair::RebuildRecord(described(1, "R", "0-1", ""))],
            _ => Vec::new(),
        };
        assert_eq!(
            repairs(Stage::Store, &finding(node, Kind::Unready, "")),
            expected,
            "{phase:?}"
        );
    }
}

#[test]
fn no_record_is_rebuilt_for_another_moms_job_or_one_whose_prologue_runs() {
    for (is_another_moms, has_only_moms_fork, has_ticket, expected) in [
        (true, false, false, false),
        (false, true, false, false),
        (false, true, true, true),
        (false, false, false, true),
    ] {
        let mut node = running(job_in(Unrecorded, 1, "0-1"), "");
        let examined = &mut node.jobs[0];
        (examined.case.is_another_moms, examined.has_only_moms_fork) =
            (is_another_moms, has_only_moms_fork);
        examined.case.job.ticket.take_if(|_| !has_ticket);
        assert_eq!(needs(Stage::Store, &node), expected);
    }
}

#[test]
fn where_qstat_is_refused_a_record_is_rebuilt_only_for_a_listed_job() {
    let mut node = snapshot(vec![(job_in(Unrecorded, 1, "0"), Some(Answer::Refused))]);
    let copy = described(1, "R", "0", "the mom's");
    node.jobs[0].moms_copy = Some(copy.clone());
    assert!(!needs(Stage::Store, &node));
    node.inspection.listing = Some(listing(&[1]));
    assert_eq!(repairs(Stage::Store, &node), [Repair::RebuildRecord(copy)]);
    node.jobs[0].moms_copy = None;
    assert!(needs(Stage::Store, &node));
}

#[test]
fn a_job_without_a_trace_is_let_pass_only_if_the_server_runs_it() {
    let mut node = snapshot(Vec::new());
    node.ticketless = vec![Job::new(id(1)), Job::new(id(2))];
    assert_eq!(
        repairs(Stage::Store, &finding(node, Kind::Unconfined, "")),
        [Repair::LetPass(Job::new(id(1)))]
    );
}

#[test]
fn a_job_is_moved_only_when_it_is_settled_and_nothing_else_mends_it() {
    for phase in PHASES {
        let node = || running(job_in(phase, 1, "0-1"), "");
        assert_eq!(
            needs(Stage::Moves, &node()),
            phase == Unconfined,
            "{phase:?}"
        );
        for kind in [Kind::Unconfined, Kind::Overlap, Kind::Mismatch] {
            let planned = plan_repairs(Stage::Moves, &finding(node(), kind, "4"));
            let expected = phase.is_settled().then(|| job_in(phase, 1, "0-1").run);
            assert_eq!(
                planned.first().map(|planned| planned.job.run),
                expected,
                "{phase:?} {kind:?}"
            );
        }
    }
    let aligned = with(job_in(Running, 1, "4-5"), |record| {
        record.placement.published = true
    });
    assert!(needs(Stage::Moves, &running(aligned.clone(), SHOWN)));
    assert!(!needs(
        Stage::Moves,
        &running(
            with(aligned.clone(), |record| record.placement.exclusive = true),
            SHOWN
        )
    ));
    assert!(!needs(
        Stage::Moves,
        &Snapshot {
            policy: ALIGN,
            ..finding(running(aligned, ""), Kind::Mismatch, "4-5")
        }
    ));
    for (state, behaviour, expected) in [
        ("S", SLOTS, true),
        ("S", COUNTS, false),
        ("E", SLOTS, false),
        ("R", COUNTS, true),
    ] {
        let node = snapshot(vec![(
            job_in(Unconfined, 1, "0"),
            Some(found(1, state, "0")),
        )]);
        assert_eq!(
            needs(Stage::Moves, &Snapshot { behaviour, ..node }),
            expected,
            "{state} {behaviour:?}"
        );
    }
}

#[test]
fn the_largest_job_is_moved_first_and_may_take_the_cpus_of_those_that_follow() {
    let observed = |number, slots| {
        (
            job_in(Unconfined, number, slots),
            Some(found(number, "R", slots)),
        )
    };
    let node = snapshot(vec![
        observed(1, "0"),
        observed(2, "1-3"),
        observed(3, "4-5"),
    ]);
    let moved = |number, slots, later: &[u32]| Repair::Move {
        job: described(number, "R", slots, ""),
        awaiting_move: later.iter().map(|&number| id(number)).collect(),
    };
    assert_eq!(
        repairs(Stage::Moves, &node),
        [
            moved(2, "1-3", &[3, 1]),
            moved(3, "4-5", &[1]),
            moved(1, "0", &[])
        ]
    );
}

#[test]
fn an_escaped_process_is_attached_by_its_identity_in_every_pass() {
    let process = Identity {
        pid: 40,
        started: 7,
    };
    for (phase, kind, is_attached) in [
        (Running, Kind::Escaped, true),
        (Unconfined, Kind::Escaped, false),
        (Running, Kind::Overlap, false),
    ] {
        let mut node = finding(running(job_in(phase, 1, "0-1"), ""), kind, "0-1");
        node.inspection.escaped.insert(id(1), vec![process]);
        for stage in [Stage::AttachAndPublish, Stage::AttachAgain] {
            assert_eq!(
                repairs(stage, &node),
                Vec::from_iter(is_attached.then(|| Repair::Attach(vec![process])))
            );
        }
    }
}

#[test]
fn a_layout_is_published_only_if_the_kernel_has_what_the_record_says() {
    for (phase, is_published, comment, kind, in_kernel, expected) in [
        (Running, true, "", Kind::Unpublished, "0-1", true),
        (Running, true, "", Kind::Unpublished, "2", false),
        (Running, false, SHOWN, Kind::Mismatch, "0-1", true),
        (Running, false, "", Kind::Mismatch, "0-1", false),
        (Running, true, SHOWN, Kind::Overlap, "0-1", false),
        (Unconfined, false, SHOWN, Kind::Unconfined, "", true),
        (Unconfined, false, "", Kind::Unconfined, "", false),
        (Running, false, SHOWN, Kind::Unconfined, "", false),
    ] {
        let job = with(job_in(phase, 1, "0-1"), |record| {
            record.placement.published = is_published
        });
        let node = finding(running(job, comment), kind, in_kernel);
        assert_eq!(
            needs(Stage::AttachAndPublish, &node),
            expected,
            "{phase:?} {comment} {kind:?} {in_kernel}"
        );
        assert!(!needs(Stage::AttachAgain, &node));
        assert!(!needs(
            Stage::AttachAndPublish,
            &Snapshot {
                behaviour: COUNTS,
                ..node
            }
        ));
    }
}

#[test]
fn a_memory_limit_goes_back_to_the_record_and_then_follows_the_request() {
    let [given, asked] = [1, 2].map(|size: u64| MemoryLimit {
        bytes: size << 30,
        swap: Some(0),
    });
    let job = with(job_in(Running, 1, "0-1"), |record| {
        record.placement.memory_limit = Some(given)
    });
    let mut node = running(job, "");
    assert_eq!(repairs(Stage::Kernel, &node), []);
    let wanted = node.jobs[0].limits.clone();
    node.jobs[0].limits.memory = None;
    assert_eq!(repairs(Stage::Kernel, &node), [Repair::Restore(wanted)]);

    let mut node = finding(node, Kind::Limit, "");
    for (request, expected) in [(given, None), (asked, Some(Repair::Limit(asked)))] {
        node.inspection.audit.findings[0].memory = Some((request, None));
        assert_eq!(repairs(Stage::Limits, &node).pop(), expected);
    }

    let mut not_ours = running(job_in(Running, 1, "0-1"), "");
    not_ours.jobs[0].limits.memory = Some(given);
    assert_eq!(repairs(Stage::Kernel, &not_ours), []);
}
