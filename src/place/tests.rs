//! Tests of placement on made-up machines. `tests/plan.rs` tests it on topologies that hwloc reads.

use cpusetctl_linux::machine::{Domain, MemoryNode, SlotKind, Thread};
use fastrand::Rng;

use super::*;

const GIB: u64 = 1 << 30;
const EXACT: Policy = Policy {
    mode: Mode::Exact,
    may_deviate: false,
    mems: MemoryNodes::Local,
    threads: ThreadsPerCore::All,
};
const PUBLISHED: Policy = Policy {
    may_deviate: true,
    ..EXACT
};
const ALIGN: Policy = Policy {
    mode: Mode::Align,
    ..PUBLISHED
};

/// A machine with so many NUMA nodes, caches in each node, cores under each cache and threads in each
/// core. The threads of a core have consecutive CPU numbers, and each node has 1 GiB.
fn machine(nodes: u32, caches: u32, cores: u32, threads: u32) -> Machine {
    let (per_cache, per_node) = (cores * threads, caches * cores * threads);
    let thread = |cpu| Thread {
        cpu,
        core: cpu - cpu % threads,
        cache: cpu - cpu % per_cache,
        domain: (cpu / per_node) as usize,
    };
    let domain = |node| Domain {
        neighbours: Default::default(),
        cpus: (node * per_node..(node + 1) * per_node).collect(),
        nodes: Mems::single(node),
    };
    Machine {
        threads: (0..nodes * per_node).map(thread).collect(),
        usable: (0..nodes * per_node).collect(),
        domains: (0..nodes).map(domain).collect(),
        nodes: (0..nodes)
            .map(|id| MemoryNode {
                id,
                bytes: GIB,
                huge_bytes: 0,
                usable: true,
                is_gpu: false,
            })
            .collect(),
        ..Machine::default()
    }
}

fn with_distances(mut machine: Machine, distance: impl Fn(u32, u32) -> u64) -> Machine {
    let ids = 0..machine.nodes.len() as u32;
    let cells = ids
        .clone()
        .flat_map(|from| ids.clone().map(move |to| (from, to)));
    machine.distances = cells
        .map(|(from, to)| if from == to { 10 } else { distance(from, to) })
        .collect();
    machine
}

fn slots(list: &str) -> Request {
    Request {
        slots: list.parse().unwrap(),
        ..Request::default()
    }
}

fn busy(list: &str) -> Holder {
    Holder {
        name: "busy".into(),
        layout: Layout {
            cpus: list.parse().unwrap(),
            ..Layout::default()
        },
        ..Holder::default()
    }
}

fn try_place(
    machine: &Machine,
    policy: Policy,
    request: &Request,
    holders: &[Holder],
) -> Result<Placed, Refusal> {
    place(
        machine,
        &SlotMap::new(machine, SlotKind::Os, &Cpus::default()),
        policy,
        request,
        holders,
    )
}

fn job(machine: &Machine, policy: Policy, request: &Request, holders: &[Holder]) -> Holder {
    let layout = try_place(machine, policy, request, holders).unwrap().layout;
    Holder {
        name: "job".into(),
        layout,
        exclusive: request.exclusive,
        stuck: false,
    }
}

fn spelled(holder: &Holder) -> String {
    format!("{} / {}", holder.layout.cpus, holder.layout.mems)
}

#[track_caller]
fn assert_aligned(machine: &Machine, request: &Request, holders: &[Holder], cpus: &str, why: &str) {
    let placed = try_place(machine, ALIGN, request, holders).unwrap();
    assert_eq!(placed.layout.cpus.to_string(), cpus, "{}", placed.why);
    assert!(placed.why.contains(why), "{}", placed.why);
}

#[test]
fn a_job_with_one_thread_of_each_core_keeps_the_other_threads_from_later_jobs() {
    let smt = machine(1, 1, 3, 2);
    let one = |policy| Policy {
        threads: ThreadsPerCore::One,
        ..policy
    };
    let cpus = |kind, policy, request: &Request, holders: &[Holder]| {
        let map = SlotMap::new(&smt, kind, &Cpus::default());
        place(&smt, &map, policy, request, holders).map(|placed| placed.layout.cpus.to_string())
    };
    let whole = Request {
        exclusive: true,
        ..slots("0")
    };
    for (kind, policy, request, holders, expected) in [
        (SlotKind::Core, one(PUBLISHED), slots("1-2"), vec![], "2,4"),
        (SlotKind::Core, one(ALIGN), whole, vec![], "0,2,4"),
        (SlotKind::Core, ALIGN, slots("0"), vec![busy("0,2")], "4-5"),
        (
            SlotKind::Logical,
            one(PUBLISHED),
            slots("0-1"),
            vec![],
            "0-1",
        ),
    ] {
        assert_eq!(
            cpus(kind, policy, &request, &holders).as_deref(),
            Ok(expected)
        );
    }
    assert!(cpus(SlotKind::Core, one(ALIGN), &slots("0-1"), &[busy("0,2")]).is_err());
}

#[test]
fn each_numa_vnode_gives_its_own_count_unless_its_node_is_full() {
    let two = machine(2, 1, 4, 1);
    let request = Request {
        in_domains: [(0, 1), (1, 2)].into(),
        ..slots("0-2")
    };
    assert_aligned(&two, &request, &[], "0,4-5", "of its vnodes");
    assert_aligned(&two, &request, &[busy("4-5")], "0,6-7", "of its vnodes");
    assert_aligned(&two, &request, &[busy("4-6")], "0-2", "of its vnodes");
    let refusal = try_place(&two, ALIGN, &request, &[busy("1-6")]);
    assert_eq!(refusal, Err(Refusal::TooFew { wanted: 3, free: 2 }));
}

#[test]
fn each_point_of_the_ranking_decides_and_outranks_the_next() {
    let two = machine(2, 1, 8, 1);
    let near_gpu = |list| Request {
        near: Mems::single(1),
        ..slots(list)
    };
    assert_aligned(
        &two,
        &near_gpu("0-3"),
        &[busy("8-13")],
        "0-3",
        "no other has room",
    );
    let mut hungry = busy("8");
    hungry.layout.memory = [(1, GIB)].into();
    assert_aligned(
        &two,
        &Request {
            memory: GIB,
            ..near_gpu("0-3")
        },
        &[hungry.clone()],
        "9-12",
        "GPUs",
    );
    assert_aligned(
        &two,
        &Request {
            memory: GIB,
            ..slots("0-3")
        },
        &[hungry],
        "0-3",
        "memory",
    );

    let paired = with_distances(machine(4, 1, 4, 1), |from, to| {
        if from / 2 == to / 2 { 12 } else { 32 }
    });
    assert_aligned(
        &paired,
        &slots("0-5"),
        &[busy("0-1,4-5")],
        "8-13",
        "nearest to each other",
    );
    assert_aligned(
        &machine(2, 2, 4, 1),
        &slots("0-3"),
        &[busy("0-1,4-5")],
        "8-11",
        "L3",
    );
    assert_aligned(
        &machine(2, 1, 4, 2),
        &slots("0-1"),
        &[busy("0,2,4,6")],
        "8-9",
        "idle cores",
    );
    let half_usable = Machine {
        usable: "0,2,4,6,8-15".parse().unwrap(),
        ..machine(2, 1, 4, 2)
    };
    assert_aligned(&half_usable, &slots("0-1"), &[], "8-9", "whole cores");
    assert_aligned(&two, &slots("0-1"), &[busy("8-12")], "13-14", "tightest");
    assert_aligned(&two, &slots("8-9"), &[], "0-1", "lowest");
}

#[test]
fn nodes_without_memory_are_taken_last() {
    let mut three = machine(3, 1, 2, 1);
    three.nodes[0].usable = false;
    assert_aligned(&three, &slots("0"), &[], "2", "lowest");
    assert_aligned(&three, &slots("0-3"), &[], "2-5", "most local memory");

    three.domains[0].nodes = Mems::default();
    three.domains[0].neighbours = Mems::single(1);
    let why = "in or beside NUMA node 1";
    assert_aligned(&three, &slots("0"), &[busy("2-5")], "0", why);
}

#[test]
fn of_two_caches_that_a_job_would_fill_it_takes_the_one_with_whole_cores() {
    let machine = Machine {
        usable: "0,2,4-5".parse().unwrap(),
        ..machine(1, 2, 2, 2)
    };
    assert_aligned(&machine, &slots("0-1"), &[], "4-5", "");
}

#[test]
fn a_slot_without_a_usable_cpu_is_explained_and_the_cure_closes_the_gap() {
    let explained = |machine: &Machine| {
        let map = SlotMap::new(machine, SlotKind::Os, &Cpus::default());
        let refusal = try_place(machine, EXACT, &slots("1"), &[]).unwrap_err();
        cpusetctl_linux::text::message(&refusal.explain("n1", machine, &map))
    };
    let withheld = Machine {
        usable: "0,2-3".parse().unwrap(),
        ..machine(1, 1, 4, 1)
    };
    let mut absent = withheld.clone();
    absent.threads.remove(1);
    for (machine, state, setting) in [
        (withheld, "not allowed in the parent", r#"reserved = "1""#),
        (absent, "absent", r#"slots = "logical""#),
    ] {
        let message = explained(&machine);
        let cure = format!("set {setting} and run qmgr -c 'set node n1 np=3'");
        assert!(
            message.contains(state) && message.contains(&cure),
            "{message}"
        );
    }
}

#[test]
fn only_a_torque_node_whose_np_falls_has_to_be_drained() {
    let whole = machine(1, 1, 4, 1);
    let map = SlotMap::new(&whole, SlotKind::Os, &Cpus::default());
    let cure = |attribute, listed| {
        let command = |count| format!("make it {count}");
        renumbering("n1", attribute, Some(listed), &whole, &map, command)
    };
    assert_eq!([cure("np", 4), cure("ncpus", 5)], ["make it 4"; 2]);
    assert!(cure("np", 5).starts_with("first drain"));
}

#[test]
fn only_an_exact_layout_that_isnt_published_must_be_literal() {
    let unpublished = Policy {
        may_deviate: false,
        ..ALIGN
    };
    let literal = [EXACT, PUBLISHED, ALIGN, unpublished].map(Policy::must_be_literal);
    assert_eq!(literal, [true, false, false, false]);
}

#[test]
fn a_layout_promises_the_whole_request_however_it_is_spread() {
    let request = Request {
        memory: GIB,
        ..slots("0-3")
    };
    let layout = job(&machine(2, 1, 2, 1), EXACT, &request, &[]).layout;
    assert_eq!((layout.memory.len(), layout.promised()), (2, GIB));
}

#[test]
fn within_a_node_a_job_takes_idle_cores_and_the_tightest_cache() {
    assert_aligned(
        &machine(1, 3, 4, 1),
        &slots("0-1"),
        &[busy("4,8-9")],
        "10-11",
        "",
    );
    assert_aligned(
        &machine(1, 3, 4, 1),
        &slots("0-5"),
        &[busy("0,4-5")],
        "6-11",
        "",
    );
    assert_aligned(&machine(1, 1, 4, 2), &slots("0-2"), &[busy("6")], "0-2", "");
    assert_aligned(
        &machine(1, 2, 3, 2),
        &slots("0-1"),
        &[busy("0,2,4")],
        "6-7",
        "",
    );
    assert_aligned(
        &machine(1, 2, 2, 2),
        &slots("0-1"),
        &[busy("1,3,6-7")],
        "4-5",
        "",
    );
}

#[test]
fn a_job_shares_a_core_only_when_its_numa_nodes_have_no_idle_one() {
    let machine = machine(2, 1, 2, 2);
    let mut holders = Vec::new();
    for slot in 0..6 {
        holders.push(job(&machine, ALIGN, &slots(&slot.to_string()), &holders));
    }
    let cpus = holders.iter().map(|holder| holder.layout.cpus.to_string());
    assert!(cpus.eq(["0", "2", "4", "6", "1", "3"]));

    // The job could have two idle cores only by spreading over two NUMA nodes, which is worse.
    assert_aligned(&machine, &slots("0-2"), &[busy("0,4")], "1-3", "fits");
    let near_gpu = Request {
        near: Mems::single(0),
        ..slots("0")
    };
    assert_aligned(&machine, &near_gpu, &[busy("0,2")], "1", "GPUs");
    // The last thread comes from the cache that has the job's idle core.
    let two_caches = self::machine(1, 2, 2, 2);
    assert_aligned(&two_caches, &slots("0-2"), &[busy("0,2,4")], "5-7", "");
}

#[test]
fn no_set_of_as_few_nodes_has_fewer_threads_on_other_jobs_cores() {
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let machine = machine(6, 2, 2, 2);
        let held: Cpus = (1..48).filter(|_| random.u8(..3) == 0).collect();
        let count = random.usize(1..=48 - held.len());
        let on_busy_cores = |cpus: &Cpus| cpus.iter().filter(|cpu| held.contains(cpu ^ 1)).count();
        let best = (1..64u32).filter_map(|bits| {
            let cpus: Cpus = (0..48).filter(|cpu| bits >> (cpu / 8) & 1 == 1).collect();
            let free = cpus.without(&held);
            let shared = count.saturating_sub(free.len() - on_busy_cores(&free));
            (free.len() >= count).then_some((bits.count_ones() as usize, shared))
        });
        let request = Request {
            slots: (0..count as u32).collect(),
            ..Request::default()
        };
        let placed = job(&machine, ALIGN, &request, &[busy(&held.to_string())]);
        let cpus = placed.layout.cpus;
        let found = (machine.domains_of(&cpus).count(), on_busy_cores(&cpus));
        assert_eq!(Some(found), best.min(), "seed {seed}");
    }
}

#[test]
fn a_split_job_takes_the_nodes_that_together_have_room_for_its_memory() {
    let mut hungry = busy("0");
    hungry.layout.memory = [(0, GIB / 2), (1, GIB / 2), (2, GIB / 4)].into();
    let request = Request {
        memory: GIB + GIB * 3 / 4,
        ..slots("0-5")
    };
    assert_aligned(&machine(4, 1, 4, 1), &request, &[hungry], "8-13", "memory");
}

#[test]
fn a_split_job_uses_up_the_node_with_most_free() {
    assert_aligned(
        &machine(2, 1, 8, 1),
        &slots("0-9"),
        &[busy("0-2")],
        "3-4,8-15",
        "needs 2 NUMA nodes, 0-1",
    );
}

#[test]
fn a_fence_takes_nodes_by_distance_until_the_request_fits_beside_the_others() {
    let machine = with_distances(
        machine(4, 1, 2, 1),
        |from, to| if from + to == 3 { 12 } else { 32 },
    );
    let wanting = |list, memory| Request {
        memory,
        ..slots(list)
    };
    let first = job(&machine, EXACT, &wanting("0", GIB), &[]);
    assert_eq!(spelled(&first), "0 / 0");
    let second = job(
        &machine,
        EXACT,
        &wanting("1", GIB / 2),
        std::slice::from_ref(&first),
    );
    assert_eq!(
        (spelled(&second), &second.layout.memory),
        ("1 / 0,3".into(), &[(3, GIB / 2)].into())
    );
    let both = [first.clone(), second.clone()];
    assert_eq!(
        spelled(&job(&machine, EXACT, &wanting("6", GIB / 2), &both)),
        "6 / 3"
    );
    assert_eq!(
        spelled(&job(&machine, EXACT, &wanting("6", GIB), &[first, second])),
        "6 / 0-1,3"
    );
    let full = job(&machine, EXACT, &wanting("2", GIB), &[]);
    assert_eq!(
        spelled(&job(&machine, EXACT, &wanting("0", 3 * GIB), &[full])),
        "0 / 0,2-3"
    );
    assert_eq!(
        spelled(&job(&machine, EXACT, &wanting("0", 9 * GIB), &[])),
        "0 / 0-3"
    );
    assert_eq!(
        spelled(&job(
            &machine,
            Policy {
                mems: MemoryNodes::All,
                ..EXACT
            },
            &slots("0"),
            &[]
        )),
        "0 / 0-3"
    );
    assert_eq!(
        job(&machine, EXACT, &wanting("1-2", GIB), &[])
            .layout
            .memory,
        [(0, GIB / 2), (1, GIB / 2)].into()
    );
}

#[test]
fn cpus_without_memory_get_the_nearest_and_gpu_memory_is_usable_but_no_room() {
    let mut machine = with_distances(
        machine(4, 1, 2, 1),
        |from, to| if from + to == 2 { 12 } else { 32 },
    );
    machine.nodes[0].usable = false;
    let placed = try_place(&machine, EXACT, &slots("0"), &[]).unwrap();
    assert_eq!(
        (
            placed.layout.mems.to_string(),
            placed.why.ends_with("the nearest: 2")
        ),
        ("2".into(), true)
    );
    machine.nodes[1].is_gpu = true;
    assert_eq!(spelled(&job(&machine, EXACT, &slots("6"), &[])), "6 / 1,3");
    let placed = try_place(
        &machine,
        EXACT,
        &Request {
            memory: 2 * GIB,
            ..slots("6")
        },
        &[],
    )
    .unwrap();
    assert_eq!(placed.layout.mems.to_string(), "1-3");
    assert!(
        placed
            .why
            .ends_with("memory nodes 2 added to fit its memory"),
        "{}",
        placed.why
    );
    machine.restrict(&machine.usable.clone(), &Mems::default());
    assert_eq!(
        try_place(&machine, EXACT, &slots("0"), &[]),
        Err(Refusal::NoMemory)
    );
}

#[test]
fn a_slot_that_a_suspended_job_holds_keeps_its_unit_and_the_rest_join_it() {
    let machine = machine(2, 1, 8, 1);
    let suspended = job(&machine, ALIGN, &slots("0-3"), &[busy("0-7")]);
    assert_eq!(
        spelled(&job(
            &machine,
            ALIGN,
            &slots("2-5"),
            &[suspended.clone(), busy("0-5")]
        )),
        "10-13 / 1"
    );
    assert_eq!(
        spelled(&job(
            &machine,
            PUBLISHED,
            &slots("3-4"),
            std::slice::from_ref(&suspended)
        )),
        "4,11 / 0-1"
    );
    // Without publishing, the server would show 3-4.
    assert_eq!(
        spelled(&job(&machine, EXACT, &slots("3-4"), &[suspended])),
        "3-4 / 0"
    );
    let literal = job(&machine, EXACT, &slots("0-3"), &[]);
    assert_eq!(
        spelled(&job(&machine, EXACT, &slots("3-4"), &[literal])),
        "3-4 / 0"
    );
}

#[test]
fn an_exact_unit_that_is_held_under_another_slot_is_replaced_only_if_that_is_published() {
    let machine = machine(2, 1, 8, 1);
    let aligned = [
        job(&machine, ALIGN, &slots("4-11"), &[busy("0-3")]),
        busy("0-3"),
    ];
    assert_eq!(
        spelled(&job(&machine, PUBLISHED, &slots("12-15"), &aligned)),
        "4-7 / 0"
    );
    let refusal = Refusal::Held {
        cpus: "12-15".parse().unwrap(),
        by: "job".into(),
        stuck: false,
    };
    assert_eq!(
        try_place(&machine, EXACT, &slots("12-15"), &aligned),
        Err(refusal)
    );
}

#[test]
fn a_stuck_jobs_cpus_go_to_no_one() {
    let machine = machine(1, 1, 4, 1);
    let stuck = [Holder {
        stuck: true,
        ..job(&machine, EXACT, &slots("0-1"), &[])
    }];
    assert!(matches!(
        try_place(&machine, EXACT, &slots("0"), &stuck),
        Err(Refusal::Held { stuck: true, .. })
    ));
    assert!(
        try_place(
            &machine,
            EXACT,
            &Request {
                exclusive: true,
                ..slots("3")
            },
            &stuck
        )
        .is_err()
    );
    assert_eq!(
        spelled(&job(&machine, PUBLISHED, &slots("0-1"), &stuck)),
        "2-3 / 0"
    );
    assert_eq!(
        try_place(&machine, ALIGN, &slots("0-2"), &stuck),
        Err(Refusal::TooFew { wanted: 3, free: 2 })
    );
}

#[test]
fn an_exclusive_job_gets_the_node_and_shares_it_when_suspended() {
    let machine = machine(2, 1, 2, 1);
    let whole = job(
        &machine,
        EXACT,
        &Request {
            exclusive: true,
            ..slots("0")
        },
        &[busy("1")],
    );
    assert_eq!(spelled(&whole), "0-3 / 0-1");
    assert_eq!(
        spelled(&job(&machine, EXACT, &slots("2"), &[whole])),
        "2 / 1"
    );
}

#[test]
fn only_a_holder_of_the_new_jobs_slots_or_cpus_competes_with_it() {
    let machine = machine(2, 1, 8, 1);
    let map = SlotMap::new(&machine, SlotKind::Os, &Cpus::default());
    let on_8_to_11 = job(&machine, ALIGN, &slots("0-3"), &[busy("0-7")]);
    for (holder, request, mode, competes) in [
        (&on_8_to_11, slots("3-4"), Mode::Align, true),
        (&on_8_to_11, slots("8"), Mode::Align, false),
        (&on_8_to_11, slots("8"), Mode::Exact, true),
        (&on_8_to_11, slots("4"), Mode::Exact, false),
        (
            &on_8_to_11,
            Request {
                exclusive: true,
                ..slots("4")
            },
            Mode::Exact,
            true,
        ),
        (&busy("8"), slots("8"), Mode::Align, true),
        (
            &Holder {
                exclusive: true,
                ..busy("8")
            },
            slots("4"),
            Mode::Align,
            true,
        ),
    ] {
        assert_eq!(
            holder.competes_with(&request, &map, mode),
            competes,
            "{request:?} {mode:?}"
        );
    }
}

#[test]
fn the_reason_names_the_units_and_any_slots_that_are_shared() {
    let machine = machine(1, 1, 2, 2);
    let why = |kind, holders: &[Holder]| {
        place(
            &machine,
            &SlotMap::new(&machine, kind, &Cpus::default()),
            EXACT,
            &slots("0-1"),
            holders,
        )
        .unwrap()
        .why
    };
    assert_eq!(why(SlotKind::Core, &[]), "the cores of its slots");
    let suspended = job(&machine, EXACT, &slots("1"), &[]);
    assert_eq!(
        why(SlotKind::Os, &[suspended]),
        "the CPUs of its slots; slots 1 keep the CPUs of the job that also holds them"
    );
}

fn fewest_domains(machine: &Machine, free: &[&Cpus], count: usize) -> usize {
    let mut sizes: Vec<_> = machine
        .domains
        .iter()
        .map(|domain| {
            free.iter()
                .filter(|unit| unit.is_subset(&domain.cpus))
                .count()
        })
        .collect();
    sizes.sort_by(|a, b| b.cmp(a));
    (1..=sizes.len())
        .find(|&taken| sizes[..taken].iter().sum::<usize>() >= count)
        .unwrap()
}

#[test]
fn streams_of_jobs_get_the_right_size_on_usable_cpus_without_overlap_and_on_the_fewest_nodes() {
    for seed in 0..150 {
        let mut random = Rng::with_seed(seed);
        let nodes = [1, 2, 3, 8, 20][random.usize(..5)];
        let mut machine = machine(nodes, random.u32(1..3), random.u32(1..4), random.u32(1..3));
        machine.usable = machine
            .usable
            .iter()
            .filter(|&cpu| cpu < 2 || random.u8(..20) > 0)
            .collect();
        let kind = [SlotKind::Os, SlotKind::Logical, SlotKind::Core][random.usize(..3)];
        let map = SlotMap::new(&machine, kind, &(2..random.u32(2..5)).collect());
        let mut unused: Vec<u32> = map.usable_units(&machine).map(|(slot, _)| slot).collect();
        let mut holders: Vec<Holder> = Vec::new();
        for _ in 0..40 {
            if unused.is_empty() || !holders.is_empty() && random.u8(..3) == 0 {
                unused.extend(
                    holders
                        .swap_remove(random.usize(..holders.len()))
                        .layout
                        .units
                        .keys(),
                );
                continue;
            }
            random.shuffle(&mut unused);
            let count = random.usize(1..=unused.len().min(24));
            let request = Request {
                slots: unused.drain(..count).collect(),
                memory: random.u64(..GIB),
                ..Request::default()
            };
            // The mode changes at random while jobs are running.
            let policy = if random.u8(..4) == 0 {
                PUBLISHED
            } else {
                ALIGN
            };
            let placed = place(&machine, &map, policy, &request, &holders).unwrap();
            assert_eq!(
                place(&machine, &map, policy, &request, &holders).as_ref(),
                Ok(&placed),
                "seed {seed}"
            );

            let (layout, held) = (
                placed.layout,
                Cpus::union_of(holders.iter().map(|holder| &holder.layout.cpus)),
            );
            let free: Vec<_> = map
                .usable_units(&machine)
                .map(|(_, unit)| unit)
                .filter(|unit| !unit.intersects(&held))
                .collect();
            assert_eq!(
                layout.units.keys().copied().collect::<Slots>(),
                request.slots,
                "seed {seed}"
            );
            assert!(
                layout.units.values().all(|unit| free.contains(&unit)),
                "seed {seed}"
            );
            assert_eq!(
                layout.units.values().map(Cpus::len).sum::<usize>(),
                layout.cpus.len(),
                "seed {seed}"
            );
            assert!(
                machine
                    .domains_of(&layout.cpus)
                    .all(|domain| domain.nodes.is_subset(&layout.mems)),
                "seed {seed}"
            );
            if policy.mode == Mode::Align {
                assert_eq!(
                    machine.domains_of(&layout.cpus).count(),
                    fewest_domains(&machine, &free, count),
                    "seed {seed}"
                );
            }
            holders.push(Holder {
                layout,
                ..Holder::default()
            });
        }
    }
}

#[test]
fn the_chosen_nodes_are_those_that_trying_every_subset_finds() {
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let table: Vec<u64> = (0..64).map(|_| [12, 20, 32][random.usize(..3)]).collect();
        let distance = |from: u32, to: u32| table[(from.min(to) * 8 + from.max(to)) as usize];
        let machine = with_distances(machine(8, 1, 6, 1), distance);
        let held: Cpus = (1..48).filter(|_| random.bool()).collect();
        let count = random.u32(1..=48 - held.len() as u32);
        let free = |node: u32| machine.domains[node as usize].cpus.without(&held).len() as u32;
        let subsets = (1..256u32).map(|bits| {
            (0..8)
                .filter(|node| bits >> node & 1 == 1)
                .collect::<Vec<u32>>()
        });
        let rank = |set: &Vec<u32>| {
            let pairs = set.iter().flat_map(|&from| {
                set.iter()
                    .filter(move |&&to| to > from)
                    .map(move |&to| distance(from, to))
            });
            (
                set.len(),
                pairs.sum::<u64>(),
                set.iter().map(|&node| free(node)).sum::<u32>(),
                set.clone(),
            )
        };
        let best = subsets
            .filter(|set| rank(set).2 >= count)
            .min_by_key(rank)
            .unwrap();
        let request = Request {
            slots: (0..count).collect(),
            ..Request::default()
        };
        let placed = job(&machine, ALIGN, &request, &[busy(&held.to_string())]);
        assert_eq!(
            placed.layout.mems,
            best.into_iter().collect(),
            "seed {seed}"
        );
    }
}

#[test]
fn on_64_nodes_a_large_job_stays_within_one_group_of_near_nodes() {
    let machine = with_distances(machine(64, 1, 16, 1), |from, to| {
        if from / 4 == to / 4 { 12 } else { 32 }
    });
    let gpus = Request {
        near: Mems::single(42),
        ..slots("0-63")
    };
    assert_eq!(
        spelled(&job(&machine, ALIGN, &slots("0-63"), &[busy("0,64")])),
        "128-191 / 8-11"
    );
    assert_eq!(
        spelled(&job(&machine, ALIGN, &gpus, &[])),
        "640-703 / 40-43"
    );
}
