//! Tests of the pure parts of `bind`. `tests/bind.rs` runs the program.

use std::collections::BTreeSet;

use cpusetctl_linux::{
    machine::{
        self, Domain, Machine, Thread,
        gpu::{Gpu, Instance, Inventory},
    },
    sets::{Cpus, Mems},
};
use fastrand::Rng;
use itertools::Itertools;

use super::{
    Environment,
    gpus::{self, Offered},
    rank,
    shares::{Division, divide},
    variables,
};

const TWO_BY_EIGHT: &str = "pack:2 numa:1 l3:1 core:8 pu:1";
const SMT: &str = "pack:2 numa:1 l3:1 core:4 pu:2";
const CHIPLETS: &str = "pack:2 numa:1 l3:4 core:4 pu:1";
const LARGE: &str = "pack:2 numa:1 l3:8 core:8 pu:1";

fn environment(assignments: &str) -> Environment {
    let pairs = assignments
        .split_whitespace()
        .filter_map(|word| word.split_once('='));
    Environment(
        pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
    )
}

fn division(ranks: usize, smt: bool, threads: Option<usize>) -> Division {
    Division {
        ranks,
        smt,
        threads,
    }
}

fn shares(topology: &str, cpus: &str, division: Division) -> String {
    let machine = machine::from_description(topology).unwrap();
    match divide(&machine, &cpus.parse().unwrap(), &Mems::default(), division) {
        Ok(shares) => shares.iter().join(" "),
        Err(error) => error.to_string(),
    }
}

#[test]
fn ranks_get_equal_shares_within_nodes_and_caches() {
    for (topology, cpus, ranks, expected) in [
        (TWO_BY_EIGHT, "0-15", 1, "0-15"),
        (TWO_BY_EIGHT, "0-15", 4, "0-3 4-7 8-11 12-15"),
        (TWO_BY_EIGHT, "0-15", 3, "0-3 4-7 8-11"),
        (TWO_BY_EIGHT, "0-15", 6, "0-1 2-3 4-5 8-9 10-11 12-13"),
        (TWO_BY_EIGHT, "5-12", 2, "5-7 8-10"),
        (TWO_BY_EIGHT, "7-14", 2, "8-10 11-13"),
        (TWO_BY_EIGHT, "1,3-4,6,9,11,14-15", 4, "1,3 4,6 9,11 14-15"),
        (CHIPLETS, "0-31", 2, "0-15 16-31"),
        (CHIPLETS, "0-31", 4, "0-7 8-15 16-23 24-31"),
        (CHIPLETS, "0-31", 6, "0-3 4-7 8-11 16-19 20-23 24-27"),
        (CHIPLETS, "0-8", 2, "0-3 4-7"),
        // Ranks that need several caches in any case may split one, but only to get more cores.
        (LARGE, "0-127", 6, "0-20 21-41 42-62 64-84 85-105 106-126"),
        (LARGE, "2-113", 3, "2-32 33-63 64-94"),
        (LARGE, "0-47,64-98", 4, "0-16 24-40 64-80 81-97"),
        ("pack:4 numa:1 core:2 pu:1", "0-7", 2, "0-3 4-7"),
        (SMT, "0-15", 2, "0,2,4,6 8,10,12,14"),
        (SMT, "1-6", 2, "1-2 4,6"),
        // The cores that the job has whole come first.
        (SMT, "1-5", 2, "2 4"),
        // More ranks than cores.
        (SMT, "0-3", 3, "0 1 2"),
        (SMT, "0-3", 6, "0 0 1 2 2 3"),
    ] {
        let found = shares(topology, cpus, division(ranks, false, None));
        assert_eq!(found, expected, "{ranks} ranks on {cpus} of {topology}");
    }
}

#[test]
fn smt_gives_all_threads_and_a_number_of_threads_is_exact() {
    for (topology, cpus, ranks, smt, threads, expected) in [
        (SMT, "0-15", 2, true, None, "0-7 8-15"),
        (SMT, "0-15", 2, true, Some(4), "0-3 8-11"),
        (SMT, "0-15", 2, false, Some(1), "0 8"),
        ("core:1 pu:8", "0-7", 2, true, None, "0-3 4-7"),
        (TWO_BY_EIGHT, "6-15", 1, false, Some(4), "8-11"),
        // Splitting a cache is better than straddling a node.
        (
            CHIPLETS,
            "0-10,16-26",
            4,
            false,
            Some(5),
            "0-4 5-9 16-20 21-25",
        ),
        // So many threads leave no choice but to straddle.
        (TWO_BY_EIGHT, "2-9", 2, false, Some(4), "2-5 6-9"),
    ] {
        assert_eq!(
            shares(topology, cpus, division(ranks, smt, threads)),
            expected
        );
    }
    let refusal = shares(SMT, "0-15", division(2, false, Some(5)));
    assert!(
        refusal.contains("give --threads 4, or add --smt"),
        "{refusal}"
    );
    let refusal = shares(SMT, "0-3", division(3, false, Some(2)));
    assert!(refusal.contains("give --threads 1, or start"), "{refusal}");
}

/// Uneven NUMA nodes and caches, cores of 1, 2 or 4 threads, and CPU numbers in any order.
fn random_machine(random: &mut Rng) -> Machine {
    let mut numbers = (0..2000).collect_vec();
    random.shuffle(&mut numbers);
    let mut machine = Machine::default();
    let is_hybrid = random.bool();
    let most_threads = [1, 2, 4][random.usize(..3)];
    for domain in 0..random.usize(1..=4) {
        let first = machine.threads.len();
        for _ in 0..random.usize(1..=3) {
            let cache = numbers[machine.threads.len()];
            for _ in 0..random.usize(1..=8) {
                let core = numbers[machine.threads.len()];
                for _ in 0..if is_hybrid && random.bool() {
                    1
                } else {
                    most_threads
                } {
                    let cpu = numbers[machine.threads.len()];
                    machine.threads.push(Thread {
                        cpu,
                        core,
                        cache,
                        domain,
                    });
                }
            }
        }
        machine.domains.push(Domain {
            cpus: machine.threads[first..]
                .iter()
                .map(|thread| thread.cpu)
                .collect(),
            nodes: Mems::single(domain as u32),
            neighbours: Mems::default(),
        });
    }
    machine
}

#[test]
fn the_shares_keep_their_promises_on_random_machines_and_fragmented_jobs() {
    let mut random = Rng::with_seed(29);
    for round in 0..3000 {
        let machine = random_machine(&mut random);
        let density = [0.2, 0.7, 1.0][round % 3];
        let all = machine.threads.iter().map(|thread| thread.cpu);
        let cpus: Cpus = all.filter(|_| random.f64() < density).collect();
        let threads_in = |cpus: &Cpus| {
            let inside = machine
                .threads
                .iter()
                .filter(|thread| cpus.contains(thread.cpu));
            inside.collect_vec()
        };
        let touched = |cpus: &Cpus, key: fn(&Thread) -> u32| -> BTreeSet<u32> {
            threads_in(cpus).into_iter().map(key).collect()
        };
        let cores = touched(&cpus, |thread| thread.core).len();
        if cores == 0 {
            continue;
        }
        let most = [4, cores, 3 * cpus.len()][random.usize(..3)];
        let (ranks, smt) = (random.usize(1..=most), random.bool());
        let shares = divide(
            &machine,
            &cpus,
            &Mems::default(),
            division(ranks, smt, None),
        )
        .unwrap();
        let case = format!("round {round}: {ranks} ranks on {cpus}: {shares:?}");

        assert_eq!(shares.len(), ranks, "{case}");
        assert!(
            shares
                .iter()
                .all(|share| !share.is_empty() && share.is_subset(&cpus)),
            "{case}"
        );
        let place = |share: &Cpus| {
            machine
                .threads
                .iter()
                .position(|thread| share.contains(thread.cpu))
        };
        assert!(shares.iter().map(place).is_sorted(), "{case}");

        let cores_of = shares
            .iter()
            .map(|share| touched(share, |thread| thread.core));
        let cores_of = cores_of.collect_vec();
        let size = cores_of[0].len();
        assert!(cores_of.iter().all(|cores| cores.len() == size), "{case}");
        assert!(
            smt || shares.iter().all(|share| share.len() == size),
            "{case}"
        );
        if ranks > cores {
            let load = shares.iter().flat_map(Cpus::iter).counts();
            assert_eq!(cores_of.iter().flatten().unique().count(), cores, "{case}");
            let most = ranks.div_ceil(cpus.len());
            assert!(load.values().all(|&count| count <= most), "{case}");
            continue;
        }
        assert!(cores_of.iter().flatten().all_unique(), "{case}");
        assert!(ranks > 1 || size == cores, "{case}");

        let keys: [fn(&Thread) -> u32; 2] = [|thread| thread.domain as u32, |thread| thread.cache];
        for key in keys {
            let groups = threads_in(&cpus)
                .into_iter()
                .unique_by(|thread| thread.core);
            let groups = groups.counts_by(key);
            let fitting = |size| groups.values().map(|cores| cores / size).sum::<usize>();
            let within = (1..=cores)
                .rev()
                .find(|&size| fitting(size) >= ranks)
                .unwrap();
            let straddles = shares.iter().any(|share| touched(share, key).len() > 1);
            let would_idle_half = ranks < groups.len() && 2 * within * ranks <= cores;
            assert!(
                !straddles || ranks == 1 || would_idle_half && size > within,
                "{case}"
            );
            // No core idles for the sake of caches once the ranks straddle them.
            let straddles_caches = |share| touched(share, keys[1]).len() > 1;
            assert!(
                !shares.iter().any(straddles_caches) || size >= within,
                "{case}"
            );
            // With a rank for each cache, no larger share could keep within the caches.
            let caches = touched(&cpus, |thread| thread.cache).len();
            assert!(
                ranks < caches || groups.len() < caches || size == within,
                "{case}"
            );
        }
    }
}

fn gpus_on(nodes: &[u32]) -> Vec<Offered> {
    let offer = |(number, &node): (u32, &u32)| Offered {
        number: Some(number),
        name: number.to_string(),
        uuid: None,
        node: Some(node),
    };
    (0..).zip(nodes).map(offer).collect()
}

#[test]
fn gpus_are_dealt_evenly_and_to_the_nearest_ranks() {
    let machine = machine::from_description(TWO_BY_EIGHT).unwrap();
    for (ranks_cpus, nodes, expected) in [
        ("0 1 8 9", &[1, 1, 0, 0][..], "2 3 0 1"),
        ("0 1 8 9", &[1, 0], "1 1 0 0"),
        ("0 8", &[0, 1, 0, 1], "0,2 1,3"),
        ("0 1 8 9", &[0, 0, 0, 1], "0 1 3 2"),
        ("0 1 8 9 10 11", &[0, 0, 1, 1], "0 1 2 3 2 3"),
        ("0-15", &[0, 1, 1], "0-2"),
        ("0 8", &[1], "0 0"),
        ("0 7-8 9", &[0, 0, 1], "0 1 2"),
    ] {
        let shares = ranks_cpus.split(' ').map(|list| list.parse().unwrap());
        let gpus = gpus_on(nodes);
        let dealt = gpus::deal(&machine, &shares.collect_vec(), &gpus);
        assert_eq!(dealt.iter().map(|own| gpus::label(own)).join(" "), expected);
    }
}

#[test]
fn cuda_counts_the_open_gpus_by_address_and_its_variable_can_only_narrow_the_jobs() {
    let gpu = |address: &str| Gpu {
        address: address.into(),
        ..Gpu::default()
    };
    let inventory = Inventory {
        gpus: (0..).zip(["d", "c", "b", "a"].map(gpu)).collect(),
        ..Inventory::default()
    };
    for (open, of_job, variable, expected) in [
        ("0-3", Some("0,2"), "", "2=1 0=3"),
        ("0,2", Some("0,2"), "", "2=0 0=1"),
        ("0-3", Some("0,2"), "CUDA_VISIBLE_DEVICES=3", "0=3"),
        ("0-3", Some("0,2"), "CUDA_VISIBLE_DEVICES=0,1", "2=1 0=3"),
        ("0,2", Some("0,2"), "CUDA_VISIBLE_DEVICES=0,1,2", "2=0 0=1"),
        ("0-3", Some("0,2"), "CUDA_VISIBLE_DEVICES=", ""),
        ("0-3", Some("0,2"), "CUDA_VISIBLE_DEVICES=-1", ""),
        (
            "0-3",
            None,
            "CUDA_VISIBLE_DEVICES=GPU-5e,0",
            "GPU-5e=GPU-5e 3=0",
        ),
        ("0-3", None, "", ""),
    ] {
        let open = gpus::as_cuda_counts(&inventory, &open.parse().unwrap());
        let of_job = of_job.map(|list| list.parse().unwrap());
        let offered = gpus::to_deal(&open, of_job.as_ref(), &environment(variable));
        let spell = |gpu| format!("{}={}", gpus::label(&[gpu]), gpu.name);
        assert_eq!(offered.iter().map(spell).join(" "), expected, "{variable}");
    }
}

#[test]
fn a_uuid_names_one_of_the_jobs_gpus_or_is_a_copy_from_another_host() {
    let gpu = |(uuid, instance): (&str, Option<u32>)| Gpu {
        uuid: Some(uuid.into()),
        instance: instance.map(|gpu| Instance { gpu, compute: 0 }),
        ..Gpu::default()
    };
    let inventory = Inventory {
        gpus: (0..)
            .zip([("GPU-a1", None), ("GPU-b2", None), ("MIG-c3", Some(1))].map(gpu))
            .collect(),
        ..Inventory::default()
    };
    for (own, variable, expected) in [
        (
            "0-1",
            "CUDA_VISIBLE_DEVICES=GPU-b2,GPU-a",
            "1=GPU-b2 0=GPU-a",
        ),
        ("0-1", "CUDA_VISIBLE_DEVICES=GPU-x,GPU-y", "0=0 1=1"),
        ("2", "CUDA_VISIBLE_DEVICES=MIG-x", "2=MIG-c3"),
        ("2", "CUDA_VISIBLE_DEVICES=0", "2=MIG-c3"),
    ] {
        let own = own.parse().unwrap();
        let offered = gpus::to_deal(
            &gpus::as_cuda_counts(&inventory, &own),
            Some(&own),
            &environment(variable),
        );
        let spell = |gpu| format!("{}={}", gpus::label(&[gpu]), gpu.name);
        assert_eq!(offered.iter().map(spell).join(" "), expected, "{variable}");
    }
}

#[test]
fn a_host_is_sure_only_of_the_gpus_of_the_smallest_chunk() {
    for (request, expected) in [
        ("select=2:ncpus=4:ngpus=16", Some(16)),
        ("select=1:ngpus=4+1:ngpus=1:mem=1gb+1:ngpus=0", Some(1)),
        ("select=1:ncpus=4", None),
    ] {
        assert_eq!(gpus::fewest_in_a_chunk(request), expected, "{request}");
    }
}

#[test]
fn the_rank_comes_from_the_flags_or_from_launchers_that_agree() {
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4";
    for (flags, variables, expected) in [
        ((None, None), "", "0 of 1"),
        ((None, None), OPEN_MPI, "1 of 4"),
        ((Some(0), Some(2)), OPEN_MPI, "0 of 2"),
        ((None, None), &format!("{OPEN_MPI} LOCAL_RANK=1"), "1 of 4"),
        (
            (None, None),
            "MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1 LOCAL_RANK=2 LOCAL_WORLD_SIZE=8",
            "2 of 8",
        ),
        (
            (None, None),
            &format!("{OPEN_MPI} LOCAL_RANK=2 LOCAL_WORLD_SIZE=4"),
            "is 1, but LOCAL_RANK is 2",
        ),
        (
            (None, None),
            &format!("{OPEN_MPI} MPI_LOCALNRANKS=2"),
            "is 4, but MPI_LOCALNRANKS is 2",
        ),
        ((None, None), "PALS_LOCAL_RANKID=3", "nothing says how many"),
        (
            (Some(1), None),
            OPEN_MPI,
            "--rank is 1, but nothing says how many",
        ),
        ((None, Some(2)), "", "nothing says which"),
        ((None, None), "PMIX_RANK=0", "has set PMIX_RANK, but"),
        ((Some(1), Some(2)), "PMI_RANK=5", "1 of 2"),
        ((Some(2), Some(2)), "", "ranks are 0 to 1"),
        ((Some(0), Some(0)), "", "can have 1 to"),
        ((None, None), "LOCAL_RANK=-1", "no number"),
    ] {
        let found = match rank::find(flags, &environment(variables)) {
            Ok(rank) => format!("{} of {}", rank.number, rank.count),
            Err(error) => error.to_string(),
        };
        assert!(found.contains(expected), "{variables}: {found}");
    }
}

#[test]
fn what_the_user_has_set_stays_but_openpbs_and_an_outer_bind_are_not_the_user() {
    const ALL: &str = "OMP_NUM_THREADS PYTHON_CPU_COUNT OMP_PROC_BIND OMP_PLACES";
    const OPENPBS: &str = "PBS_JOBDIR=/h NCPUS=8 OMP_NUM_THREADS=8";
    const NOT_THE_NUMBER: &str = "PYTHON_CPU_COUNT OMP_PROC_BIND OMP_PLACES";
    for (given, is_asked_for, asked_openpbs, expected) in [
        ("", false, false, ALL),
        ("OMP_NUM_THREADS=3", false, false, NOT_THE_NUMBER),
        ("OMP_NUM_THREADS=3", true, false, ALL),
        ("OMP_NUM_THREADS=1", false, false, "PYTHON_CPU_COUNT"),
        (
            "OMP_NUM_THREADS=1 TORCHELASTIC_RUN_ID=none",
            true,
            false,
            "OMP_NUM_THREADS PYTHON_CPU_COUNT",
        ),
        ("PBS_JOBDIR=/h NCPUS=1 OMP_NUM_THREADS=1", false, false, ALL),
        (OPENPBS, false, false, ALL),
        (OPENPBS, false, true, NOT_THE_NUMBER),
        (
            "PBS_JOBDIR=/h NCPUS=8 OMP_NUM_THREADS=3",
            false,
            false,
            NOT_THE_NUMBER,
        ),
        ("NCPUS=8 OMP_NUM_THREADS=8", false, false, NOT_THE_NUMBER),
        (
            "CPUSETCTL_THREADS=8 OMP_NUM_THREADS=8 PYTHON_CPU_COUNT=8",
            false,
            false,
            ALL,
        ),
        (
            "OMP_PROC_BIND=close PYTHON_CPU_COUNT=1",
            false,
            false,
            "OMP_NUM_THREADS OMP_PLACES",
        ),
        (
            "OMP_PROC_BIND=FALSE",
            false,
            false,
            "OMP_NUM_THREADS PYTHON_CPU_COUNT",
        ),
        (
            "KMP_AFFINITY=compact",
            false,
            false,
            "OMP_NUM_THREADS PYTHON_CPU_COUNT",
        ),
    ] {
        let set = variables::for_threads(&environment(given), 4, is_asked_for, asked_openpbs);
        let mut names = set
            .iter()
            .map(|(name, _)| name)
            .filter(|name| !name.starts_with("CPUSETCTL"));
        assert_eq!(names.join(" "), expected, "{given}");
    }
}
