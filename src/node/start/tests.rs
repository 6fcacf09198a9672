use anyhow::Result;
use cpusetctl_linux::{problem::NodeFault, text};
use cpusetctl_place::{Policy, Request};
use cpusetctl_settings::{DefaultMemory, MemoryRules};

use super::{JobRequest, Move, Origin, gpus::NodesGpus, plan::*, request::Purpose};
use crate::{
    Basis, Grant, GrantedGpus, LocalJob, MomsJobs,
    Phase::{self, *},
    RunId, Share, UnknownShare,
    cgroup::{Controller, Limits, MemoryLimit},
    controllers::Controllers,
    holding,
    machine::gpu::Inventory,
    store::Record,
    sys::process::Identity,
    testing::*,
};

const NEW_RUN: Purpose = new_run(Origin::Mom { leader: None });
const BY_HAND: Purpose = new_run(Origin::ByHand);
const NOW: u64 = 99_000_000_000;

struct Case {
    request: JobRequest,
    purpose: Purpose,
}

struct Decision {
    record: Record,
}

const fn new_run(origin: Origin) -> Purpose {
    let rules = MemoryRules {
        may_swap: false,
        limits: false,
        default: DefaultMemory::None,
        reserved: 0,
    };
    Purpose::NewRun {
        origin,
        made_by_mom: false,
        rules,
    }
}

fn same(run: RunId, cause: Move) -> Purpose {
    Purpose::SameRun { run, cause }
}

fn request(number: u32, slots: &str, policy: Policy, purpose: Purpose) -> Case {
    let grant = Grant {
        request: Request {
            slots: set(slots),
            ..Request::default()
        },
        policy,
        basis: Basis::Slots,
        share: Ok(Default::default()),
        gpus: GrantedGpus::Count(0),
        holds_no_cpus: false,
    };
    let request = JobRequest {
        id: id(number),
        user: "user".into(),
        uid: UID,
        host: HOST.into(),
        grant,
        description: Default::default(),
    };
    Case { request, purpose }
}

fn plan_start(snapshot: &Snapshot, case: &Case) -> Result<Plan> {
    super::plan::plan_start(snapshot, &case.request, &case.purpose)
}

fn absent() -> LocalJob {
    LocalJob::absent(&id(1))
}

/// The server has been asked already.
fn snapshot(job: LocalJob, neighbours: &[LocalJob]) -> Snapshot {
    let neighbour = |job: &LocalJob| Neighbour {
        holder: holding::holder(
            job,
            job.record
                .as_ref()
                .map(|record| record.placement.layout.cpus.clone()),
        ),
        job: job.clone(),
    };
    Snapshot {
        machine: MACHINE.clone(),
        other_memory: Default::default(),
        map: slot_map(),
        limits: Limits::default(),
        cgroup: cgroup_path(&job.id),
        job,
        controllers: Controllers::default(),
        has_summary: false,
        capacity: 16 << 30,
        neighbours: neighbours.iter().map(neighbour).collect(),
        moms_jobs: None,
        mom_home: "/mom".into(),
        has_reaped: true,
        now: NOW,
        time: 0,
        oom_kills: Some(7),
        gpus: None,
        gpu_details: Default::default(),
    }
}

fn placement(plan: Result<Plan>) -> Decision {
    match plan.unwrap() {
        Plan::Place { record, .. } => Decision { record: *record },
        other => panic!("{other:?}"),
    }
}

fn cpus(snapshot: &Snapshot, request: &Case) -> String {
    placement(plan_start(snapshot, request))
        .record
        .placement
        .layout
        .cpus
        .to_string()
}

fn counted(count: &str, reason: Purpose) -> Case {
    let mut request = request(1, count, ALIGN, reason);
    request.request.grant.basis = Basis::Count { run_count: 2 };
    request
}

fn relocate(job: &LocalJob) -> Purpose {
    same(
        job.run,
        Move::Repair {
            awaiting_move: vec![id(5)],
        },
    )
}

#[test]
fn a_job_that_was_made_by_hand_gives_way_only_where_its_cpus_are_needed() {
    for (slots, policy, busy, placed, moved) in [
        ("4-5", EXACT, "3", "4-5", None),
        ("0-1", ALIGN, "3", "4-5", None),
        ("0-1", EXACT, "3", "0-1", Some("2,6-7")),
        ("0-1", EXACT, "3-7", "0-1", Some("2")),
        ("0-2", EXACT, "3-7", "0-2", None),
        ("0-4", ALIGN, "3", "0,4-7", Some("1-2")),
    ] {
        let by_hand = with(job_in(Running, 2, "0-2"), |record| {
            record.placement.mom_had_it = false
        });
        let busy = with(job_in(Running, 3, busy), |record| {
            record.placement.layout.units.clear()
        });
        let mut snapshot = Snapshot {
            moms_jobs: Some(MomsJobs::listed(&[id(1), id(3)])),
            ..snapshot(absent(), &[by_hand, busy])
        };
        let request = request(1, slots, policy, NEW_RUN);
        let record = placement(super::by_hand::plan_start(
            &mut snapshot,
            &request.request,
            &request.purpose,
        ))
        .record;
        let moves =
            super::by_hand::moves(&snapshot, &request.purpose, &record.placement.layout.cpus);
        assert_eq!(record.placement.layout.cpus, set(placed), "{slots}");
        assert_eq!(moves, Vec::from_iter(moved.map(|cpus| (id(2), set(cpus)))));
    }
}

#[test]
fn a_job_that_the_mom_has_is_not_made_by_hand_whoever_places_it() {
    for (listed, is_by_hand) in [(1, false), (2, true)] {
        let snapshot = Snapshot {
            moms_jobs: Some(MomsJobs::listed(&[id(listed)])),
            ..snapshot(absent(), &[])
        };
        let placed = placement(plan_start(&snapshot, &request(1, "0", EXACT, BY_HAND)));
        let job = LocalJob::new(id(1), Some(placed.record), None, None);
        assert_eq!(job.is_made_by_hand(), is_by_hand);
    }
}

#[test]
fn an_admin_cannot_give_other_slots_to_a_job_that_has_processes() {
    for (phase, slots, has_processes, expected) in [
        (Running, "0", true, Some(true)),
        (Running, "4", true, None),
        (Running, "4", false, Some(true)),
        (Stuck, "0", true, None),
        (Stuck, "0", false, Some(false)),
        (Starting, "0", true, Some(true)),
        (Starting, "0", false, Some(false)),
        (Unrecorded, "4", true, Some(true)),
    ] {
        let request = request(1, slots, EXACT, BY_HAND);
        let plan = is_in_use(&request.request, &job_in(phase, 1, "0"), has_processes);
        assert_eq!(plan.ok(), expected, "{phase:?} {slots} {has_processes}");
    }
}

#[test]
fn a_move_or_a_resume_is_abandoned_if_its_run_is_gone_or_ending() {
    let is_abandoned = |job: &LocalJob, reason| {
        matches!(
            plan_start(&snapshot(job.clone(), &[]), &request(1, "0", EXACT, reason)),
            Ok(Plan::Abandon)
        )
    };
    for phase in PHASES {
        let (job, earlier) = (job_in(phase, 1, "0"), RunId::Recorded(5));
        assert_eq!(
            is_abandoned(&job, relocate(&job)),
            matches!(phase, Starting | Ending | Stuck),
            "{phase:?}"
        );
        assert_eq!(
            is_abandoned(&job, same(job.run, Move::ResumeOrResize)),
            matches!(phase, Ending | Stuck),
            "{phase:?}"
        );
        assert!(is_abandoned(
            &job,
            same(
                earlier,
                Move::Repair {
                    awaiting_move: Vec::new()
                }
            )
        ));
        assert!(is_abandoned(&job, same(earlier, Move::ResumeOrResize)));
        assert!(is_abandoned(&absent(), relocate(&job)));
        assert!(!is_abandoned(&job, NEW_RUN) && !is_abandoned(&job, BY_HAND));
    }
}

#[test]
fn a_move_keeps_the_runs_identity_and_a_rerun_gets_a_new_one() {
    let leader = |pid| Some(Identity { pid, started: 1 });
    let job = with(job_in(Running, 1, "0"), |record| {
        (
            record.run.leader,
            record.run.mom,
            record.placement.run_count,
        ) = (leader(40), Some("/first".into()), Some(3));
        record.run.oom_kills_before = Some(2);
    });
    let summary = |request: &Case| {
        let record = placement(plan_start(&snapshot(job.clone(), &[]), request)).record;
        assert_eq!(
            (record.placement.since, &record.placement.cgroup),
            (NOW, &Some(cgroup_path(&job.id)))
        );
        let run = RunId::Recorded(record.run.began);
        (
            run,
            record.run.leader,
            record.run.mom.unwrap(),
            record.placement.run_count,
            record.run.oom_kills_before,
        )
    };
    assert_eq!(
        summary(&counted("0", relocate(&job))),
        (job.run, leader(40), "/first".into(), Some(3), Some(2))
    );
    let rerun = counted("0", new_run(Origin::Mom { leader: leader(50) }));
    assert_eq!(
        summary(&rerun),
        (
            RunId::Recorded(NOW),
            leader(50),
            "/mom".into(),
            Some(2),
            Some(7)
        )
    );
}

#[test]
fn only_a_move_ignores_other_jobs_and_only_those_that_await_one() {
    let ignored = |purpose: Purpose| [5, 6].map(|number| purpose.will_move(&id(number)));
    assert_eq!(ignored(relocate(&absent())), [true, false]);
    assert_eq!(ignored(NEW_RUN), [false, false]);
}

#[test]
fn the_server_is_asked_once_about_jobs_that_are_in_the_way_or_that_the_mom_lacks() {
    let neighbours = [
        job_in(Running, 2, "0-1"),
        job_in(Running, 3, "2-3"),
        job_in(Running, 4, "4-5"),
    ];
    let asked = |request: &Case| {
        let mut neighbours = neighbours.clone();
        if request.request.grant.basis != Basis::Slots {
            neighbours = neighbours.map(|job| with(job, |record| record.placement.slots = set("")));
        }
        let moms_jobs = Some(MomsJobs::listed(&[id(3), id(4)]));
        match plan_start(
            &Snapshot {
                has_reaped: false,
                moms_jobs,
                ..snapshot(absent(), &neighbours)
            },
            request,
        ) {
            Ok(Plan::Reap(suspects)) => suspects
                .iter()
                .map(|suspect| suspect.job.id.sequence())
                .collect(),
            _ => String::new(),
        }
    };
    assert_eq!(asked(&request(1, "6", EXACT, NEW_RUN)), "2");
    assert_eq!(asked(&request(1, "4", EXACT, NEW_RUN)), "42");
    assert_eq!(asked(&request(1, "4", EXACT, BY_HAND)), "4");
    assert_eq!(asked(&request(1, "6", EXACT, BY_HAND)), "");
    assert_eq!(asked(&counted("0-1", BY_HAND)), "");
    assert_eq!(asked(&counted("0-2", BY_HAND)), "234");
}

#[test]
fn after_a_silent_server_a_neighbour_keeps_cpus_that_it_holds_under_other_slots() {
    for phase in PHASES
        .into_iter()
        .filter(|phase| !matches!(phase, Unrecorded | Suspended))
    {
        let neighbour = with(job_in(phase, 2, "0"), |record| {
            record.placement.layout.units = [(7, set("0"))].into()
        });
        let node = snapshot(absent(), &[neighbour]);
        let refusal = plan_start(&node, &request(1, "0", EXACT, NEW_RUN)).unwrap_err();
        assert_eq!(
            NodeFault::of(&refusal),
            Some(NodeFault::Placement),
            "{phase:?}"
        );
        assert_ne!(
            cpus(
                &node,
                &request(
                    1,
                    "0",
                    Policy {
                        may_deviate: true,
                        ..EXACT
                    },
                    NEW_RUN
                )
            ),
            "0"
        );
    }
}

#[test]
fn a_refusal_names_the_cure_for_what_the_server_grants() {
    let neighbour = with(job_in(Running, 2, "0-5"), |record| {
        record.placement.slots = set("")
    });
    let refusal = |request| {
        plan_start(
            &snapshot(absent(), std::slice::from_ref(&neighbour)),
            &request,
        )
        .unwrap_err()
    };
    assert!(
        text::message(&refusal(counted("0-2", NEW_RUN)))
            .contains("needs 3 CPUs, but only 2 of n1's 8")
    );
    assert!(
        text::message(&refusal(counted("0-8", NEW_RUN))).contains("resources_available.ncpus = 8")
    );
    assert!(text::message(&refusal(request(1, "0-8", ALIGN, NEW_RUN))).contains("np=8"));
    assert_eq!(
        NodeFault::of(&refusal(request(1, "", EXACT, NEW_RUN))),
        Some(NodeFault::NotThisNode)
    );
}

#[test]
fn a_resumed_job_stays_on_its_cpus_while_those_are_free() {
    let job = job_in(Suspended, 1, "6-7");
    let (resume, alone) = (
        same(job.run, Move::ResumeOrResize),
        snapshot(job.clone(), &[]),
    );
    assert_eq!(cpus(&alone, &counted("0-1", resume.clone())), "6-7");
    assert_eq!(
        cpus(
            &snapshot(job.clone(), &[job_in(Running, 2, "7")]),
            &counted("0-1", resume.clone())
        ),
        "4-5"
    );
    assert_eq!(cpus(&alone, &counted("0-1", NEW_RUN)), "0-1");
    assert_eq!(
        cpus(&alone, &request(1, "0-1", ALIGN, relocate(&job))),
        "0-1"
    );
    let mut exclusive = counted("0", resume);
    exclusive.request.grant.request.exclusive = true;
    assert_eq!(cpus(&alone, &exclusive), "0-7");
}

#[test]
fn a_repeated_create_leaves_a_job_where_we_placed_it() {
    let placed = |phase| {
        let mut job = job_in(phase, 1, "6-7");
        job.record
            .iter_mut()
            .for_each(|record| record.placement.slots = set("0-1"));
        job
    };
    let mom_made = LocalJob {
        cgroup: Some(cgroup(&id(1))),
        ..placed(Unconfined)
    };
    for (job, slots, reason, expected) in [
        (placed(Running), "0-1", BY_HAND, "6-7"),
        (placed(Starting), "0-1", BY_HAND, "6-7"),
        (placed(Unrecorded), "0-1", BY_HAND, "6-7"),
        (placed(Unrecorded), "0", BY_HAND, "0"),
        (
            LocalJob {
                ticket: None,
                ..placed(Unrecorded)
            },
            "0-1",
            BY_HAND,
            "0-1",
        ),
        (
            LocalJob {
                cgroup: None,
                ..placed(Running)
            },
            "0-1",
            BY_HAND,
            "0-1",
        ),
        (placed(Running), "2-3", BY_HAND, "2-3"),
        (placed(Stuck), "0-1", BY_HAND, "0-1"),
        (mom_made, "0-1", BY_HAND, "0-1"),
        (placed(Running), "0-1", NEW_RUN, "0-1"),
    ] {
        let node = Snapshot {
            limits: limits("6-7"),
            ..snapshot(job, &[])
        };
        assert_eq!(
            cpus(&node, &request(1, slots, EXACT, reason)),
            expected,
            "{:?}",
            node.job
        );
    }
}

#[test]
fn a_fence_holds_the_request_beside_other_requests_and_what_is_in_use() {
    let neighbour = with(job_in(Running, 2, "1"), |record| {
        record.placement.layout.memory = [(0, 3 << 30)].into()
    });
    let mut large = request(1, "0", EXACT, NEW_RUN);
    large.request.grant.request.memory = 4 << 30;
    let mems = |in_use: u64| {
        let node = Snapshot {
            other_memory: [(0, in_use)].into(),
            ..snapshot(absent(), std::slice::from_ref(&neighbour))
        };
        placement(plan_start(&node, &large))
            .record
            .placement
            .layout
            .mems
    };
    assert_eq!([mems(0), mems(2 << 30)], [set("0"), set("0-1")]);
}

#[test]
fn a_resumed_job_keeps_its_memory_nodes_and_gets_cpus_near_them_if_there_are_any() {
    let job = job_in(Suspended, 1, "0-1");
    let resume = counted("0-1", same(job.run, Move::ResumeOrResize));
    for (taken, cpus) in [("0-1,4-5", "2-3"), ("0-2", "4-5")] {
        let neighbour = with(job_in(Running, 2, taken), |record| {
            record.placement.slots = set("")
        });
        let node = Snapshot {
            limits: limits("0-1"),
            has_reaped: true,
            ..snapshot(job.clone(), &[neighbour])
        };
        let layout = placement(plan_start(&node, &resume))
            .record
            .placement
            .layout;
        assert_eq!((layout.cpus, layout.mems), (set(cpus), set("0")));
    }
}

#[test]
fn a_job_gets_its_ticket_only_if_it_is_still_as_it_was_placed() {
    let starting = job_in(Starting, 1, "0-1");
    let placed: Record = starting.record.clone().unwrap();
    for phase in PHASES {
        assert_eq!(
            may_issue_ticket(&placed, &job_in(phase, 1, "0-1")),
            matches!(phase, Starting | Running | Suspended),
            "{phase:?}"
        );
    }
    assert!(may_issue_ticket(
        &placed,
        &with(starting.clone(), |record| record.placement.layout.mems =
            set("0-1"))
    ));
    assert!(!may_issue_ticket(
        &placed,
        &with(starting.clone(), |record| record.placement.layout.cpus =
            set("2-3"))
    ));
    assert!(!may_issue_ticket(
        &placed,
        &with(starting, |record| record.placement.layout.units.clear())
    ));
}

fn limited(default: DefaultMemory) -> Snapshot {
    let rules = MemoryRules {
        may_swap: false,
        limits: true,
        default,
        reserved: 0,
    };
    Snapshot {
        controllers: Controllers {
            given: vec![Controller::Memory],
            max_processes: Some(64),
            rules,
        },
        ..snapshot(absent(), &[])
    }
}

fn asking(mem: u64, reason: Purpose) -> Case {
    let mut request = request(1, "0-1", EXACT, reason);
    request.request.grant.share = Ok(Share { mem, vmem: 0 });
    request
}

fn limit(node: &Snapshot, request: &Case) -> Option<u64> {
    let limit = placement(plan_start(node, request))
        .record
        .placement
        .memory_limit;
    limit.map(|limit| limit.bytes >> 30)
}

#[test]
fn a_new_run_gets_its_request_or_the_default_on_memory_nodes_that_hold_it() {
    let mut exclusive = asking(0, NEW_RUN);
    exclusive.request.grant.request.exclusive = true;
    let node = limited(DefaultMemory::Share);
    let limits =
        [asking(1 << 30, NEW_RUN), asking(0, NEW_RUN), exclusive].map(|job| limit(&node, &job));
    assert_eq!(limits, [Some(1), Some(4), Some(16)]);

    let record = placement(plan_start(
        &limited(DefaultMemory::EachCpu(5 << 30)),
        &asking(0, NEW_RUN),
    ))
    .record;
    assert_eq!(
        (
            record.placement.layout.promised(),
            record.placement.layout.mems
        ),
        (10 << 30, set("0-1"))
    );
    assert_eq!(record.run.controllers, [Controller::Memory]);
    assert_eq!(record.run.max_processes, Some(64));
}

#[test]
fn an_unknown_share_is_refused_only_where_limits_are_on() {
    let mut hidden = asking(0, NEW_RUN);
    hidden.request.grant.share = Err(UnknownShare::Hidden);
    assert!(plan_start(&limited(DefaultMemory::Share), &hidden).is_err());
    let off = snapshot(absent(), &[]);
    assert_eq!(
        [limit(&off, &hidden), limit(&off, &asking(1 << 30, NEW_RUN))],
        [None; 2]
    );
}

#[test]
fn a_run_that_is_here_gets_no_new_limit_and_changes_its_own_only_when_resized() {
    let unlimited = job_in(Running, 1, "0-1");
    let limited = with(unlimited.clone(), |record| {
        record.placement.memory_limit = Some(MemoryLimit {
            bytes: 3 << 30,
            swap: Some(0),
        });
    });
    let resume = || same(limited.run, Move::ResumeOrResize);
    for (job, request, expected) in [
        (&unlimited, asking(1 << 30, resume()), None),
        (&limited, asking(1 << 30, resume()), Some(1)),
        (&limited, asking(0, resume()), Some(3)),
        (&limited, asking(4 << 30, resume()), Some(3)),
        (&limited, asking(1 << 30, relocate(&limited)), Some(3)),
        (
            &limited,
            asking(1 << 30, same(limited.run, Move::ByHand)),
            Some(3),
        ),
    ] {
        assert_eq!(
            limit(&snapshot(job.clone(), &[]), &request),
            expected,
            "{:?}",
            request.purpose
        );
    }
}

/// GPUs 0 and 1 are on NUMA node 0, and 2 is on node 1.
fn with_gpus(job: LocalJob, neighbours: &[(Phase, &str, &str)]) -> Snapshot {
    let holding = |(&(phase, cpus, gpus), number)| holding_gpus(job_in(phase, number, cpus), gpus);
    let neighbours: Vec<_> = neighbours.iter().zip(2..).map(holding).collect();
    Snapshot {
        gpus: Some(NodesGpus {
            inventory: Inventory::on_nodes(&[0, 0, 1]),
            unrecorded: set(""),
        }),
        ..snapshot(job, &neighbours)
    }
}

fn holding_gpus(mut job: LocalJob, gpus: &str) -> LocalJob {
    job.record.as_mut().unwrap().placement.gpus = Some(set(gpus));
    job
}

/// The CPUs and the GPUs, or the error.
fn given(snapshot: &Snapshot, cpus: &str, gpus: GrantedGpus, reason: Purpose) -> String {
    let mut request = counted(cpus, reason);
    request.request.grant.gpus = gpus;
    match plan_start(snapshot, &request) {
        Ok(Plan::Place { record, .. }) => format!(
            "{} {:?}",
            record.placement.layout.cpus,
            record.only_gpus().map(ToString::to_string)
        ),
        Ok(other) => format!("{other:?}"),
        Err(error) => text::message(&error),
    }
}

#[test]
fn free_gpus_are_picked_together_with_cpus_that_are_near_them() {
    for (neighbours, count, expected) in [
        (&[][..], 0, r#"0-1 Some("")"#),
        (&[], 1, r#"4-5 Some("2")"#),
        (&[], 2, r#"0-1 Some("0-1")"#),
        (&[(Running, "4-7", "")], 1, r#"0-1 Some("0")"#),
        (&[(Running, "2", "2")], 1, r#"0-1 Some("0")"#),
        (&[(Suspended, "4", "0,2")], 1, r#"0-1 Some("1")"#),
        (&[(Suspended, "4", "0,2")], 2, "suspended jobs keep theirs"),
        (
            &[(Stuck, "4", "0,2")],
            2,
            "needs 2 of n1's 3 GPUs, which has 1 free",
        ),
    ] {
        let found = given(
            &with_gpus(absent(), neighbours),
            "0-1",
            GrantedGpus::Count(count),
            NEW_RUN,
        );
        assert!(found.contains(expected), "{neighbours:?} {count}: {found}");
    }
}

#[test]
fn gpus_that_are_held_without_a_record_are_not_free_and_dead_holders_are_reaped_first() {
    let mut node = with_gpus(absent(), &[(Running, "0", "2")]);
    node.gpus.as_mut().unwrap().unrecorded = set("0");
    assert!(given(&node, "0", GrantedGpus::Count(1), NEW_RUN).ends_with(r#"("1")"#));
    node.has_reaped = false;
    assert!(given(&node, "0", GrantedGpus::Count(2), NEW_RUN).starts_with("Reap"));
}

#[test]
fn the_servers_gpus_are_given_if_they_exist_and_a_run_keeps_its_own() {
    use GrantedGpus::{Count, These, Unknown};
    let node = with_gpus(absent(), &[(Running, "0", "2")]);
    assert!(given(&node, "0", These(set("2")), NEW_RUN).ends_with(r#"("2")"#));
    assert!(given(&node, "0", These(set("3")), NEW_RUN).contains("no GPU 3, only 0-2"));
    assert!(given(&node, "0", Unknown, NEW_RUN).contains("query_other_jobs"));
    assert!(
        given(
            &Snapshot { gpus: None, ..node },
            "0",
            These(set("3")),
            NEW_RUN
        )
        .ends_with("None")
    );

    let job = holding_gpus(job_in(Suspended, 1, "0"), "1-2");
    let resume = |count| {
        given(
            &with_gpus(job.clone(), &[]),
            "0",
            Count(count),
            same(job.run, Move::ResumeOrResize),
        )
    };
    assert_eq!(
        [resume(2), resume(1)],
        [r#"0 Some("1-2")"#, r#"0 Some("1")"#]
    );
}

#[test]
fn the_servers_choice_of_numa_node_comes_before_the_gpus_and_only_own_gpus_are_recorded() {
    let mut node = with_gpus(absent(), &[(Running, "2", "0-1")]);
    node.gpu_details = node.gpus.as_ref().unwrap().inventory.gpus.clone();
    let mut case = counted("0-1", NEW_RUN);
    case.request.grant.gpus = GrantedGpus::Count(1);
    assert_eq!(cpus(&node, &case), "4-5");

    case.request.grant.request.near = set("0");
    let placed = placement(plan_start(&node, &case)).record.placement;
    assert_eq!(placed.layout.cpus, set("0-1"));
    assert_eq!(Vec::from_iter(placed.gpu_details.into_keys()), [2]);
}

#[test]
fn only_a_live_job_of_the_same_user_calls_for_a_socket_directory() {
    for phase in PHASES {
        let node = snapshot(absent(), &[job_in(phase, 2, "0")]);
        let is_live = !matches!(phase, Ending | Stuck);
        assert_eq!(has_another_job(&node, UID), is_live, "{phase:?}");
        assert!(!has_another_job(&node, UID + 1), "{phase:?}");
    }
}

#[test]
fn a_restart_from_a_checkpoint_is_placed_only_if_no_other_call_has_done_that() {
    let restart = request(1, "0", EXACT, new_run(Origin::Checkpoint));
    assert_eq!(cpus(&snapshot(absent(), &[]), &restart), "0");
    let plan = plan_start(&snapshot(job_in(Running, 1, "0"), &[]), &restart);
    assert!(matches!(plan, Ok(Plan::Abandon)), "{plan:?}");
}

#[test]
fn a_repair_gives_a_job_new_memory_nodes() {
    let job = job_in(Running, 1, "0-1");
    let repair = request(1, "4-5", EXACT, relocate(&job));
    let node = Snapshot {
        limits: limits("0-1"),
        ..snapshot(job, &[])
    };
    let record = placement(plan_start(&node, &repair)).record;
    assert!(record.placement.layout.mems.contains(1));
}

#[test]
fn a_new_runs_record_says_whose_it_is_and_what_it_was_given() {
    let node = Snapshot {
        time: 1234,
        has_summary: true,
        controllers: Controllers {
            given: vec![Controller::Memory],
            max_processes: Some(30),
            ..Controllers::default()
        },
        ..snapshot(absent(), &[])
    };
    let purpose = Purpose::NewRun {
        origin: Origin::Mom { leader: None },
        made_by_mom: true,
        rules: MemoryRules::default(),
    };
    let mut case = request(1, "0", EXACT, purpose);
    case.request.description.name = "solver".into();

    let run = placement(plan_start(&node, &case)).record.run;

    assert_eq!((&*run.user, run.uid, &*run.host), ("user", Some(UID), HOST));
    assert_eq!((run.began, run.started), (NOW, Some(1234)));
    assert_eq!(run.description, case.request.description);
    assert_eq!((run.has_summary, run.max_processes), (Some(true), Some(30)));
    assert_eq!(run.controllers, [Controller::Memory]);
    assert!(run.made_by_mom);
}

#[test]
fn a_job_that_is_moved_in_gets_its_owner_and_no_made_up_start() {
    let nameless = with(job_in(Running, 1, "0"), |record| {
        record.run = Record::new("", None, "", 5).run
    });
    let repair = request(1, "0", EXACT, relocate(&nameless));
    let run = placement(plan_start(&snapshot(nameless, &[]), &repair))
        .record
        .run;
    assert_eq!((&*run.user, run.uid, &*run.host), ("user", Some(UID), HOST));
    assert_eq!((run.began, run.oom_kills_before), (5, Some(7)));

    let repair = request(1, "0", EXACT, relocate(&absent()));
    let run = placement(plan_start(&snapshot(absent(), &[]), &repair))
        .record
        .run;
    assert_eq!((run.was_already_running, run.started), (true, None));

    let by_hand = request(1, "0", EXACT, same(RunId::Absent, Move::ByHand));
    let run = placement(plan_start(&snapshot(absent(), &[]), &by_hand))
        .record
        .run;
    assert_eq!((run.was_already_running, run.started), (false, Some(0)));
}

#[test]
fn a_resize_adds_the_time_for_which_the_job_has_held_the_cpus_that_it_gives_up() {
    // The job has run for 98 s on four CPUs.
    for (earlier, cpus_now, expected) in [
        (None, "0-3", None),
        (Some(10.0), "0-3", Some(10.0)),
        (None, "0", Some(294.0)),
        (Some(10.0), "0", Some(304.0)),
    ] {
        let job = with(job_in(Running, 1, "0-3"), |record| {
            record.placement.extra_held_seconds = earlier
        });
        let resize = counted(cpus_now, same(job.run, Move::ResumeOrResize));
        let record = placement(plan_start(&snapshot(job, &[]), &resize)).record;
        assert_eq!(record.placement.extra_held_seconds, expected, "{cpus_now}");
        assert!(record.placement.mom_had_it);
    }
}
