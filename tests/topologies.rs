//! `plan` on real machines' topologies, with `hwloc-calc` as an independent oracle.

mod common;

use std::{collections::BTreeSet, process::Command};

use common::{Ran, corpus, run_with};

fn path(machine: &str) -> String {
    corpus("topologies")
        .join(format!("{machine}.xml"))
        .to_str()
        .unwrap()
        .to_owned()
}

/// The path of each topology in the corpus.
fn real_machines() -> Vec<String> {
    let files = std::fs::read_dir(corpus("topologies")).unwrap();
    let paths = files.map(|file| file.unwrap().path().display().to_string());
    let machines: Vec<_> = paths.filter(|path| path.ends_with(".xml")).collect();
    assert!(!machines.is_empty());
    machines
}

/// With the fence, which shows the memory nodes that are local to a job.
fn plan(topology: &str, arguments: &[&str]) -> Ran {
    let arguments = [&["plan", "--json", "--topology", topology], arguments].concat();
    run_with("mems = 'local'", &arguments, b"")
}

fn numbers(list: &str) -> BTreeSet<u32> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        first.parse().unwrap()..=last.parse().unwrap()
    };
    list.trim()
        .split(',')
        .filter(|item| !item.is_empty())
        .flat_map(range)
        .collect()
}

/// The kernel's numbers of the objects of one type that a location touches.
fn oracle(topology: &str, options: &[&str], kind: &str, location: &[String]) -> BTreeSet<u32> {
    let mut command = Command::new("hwloc-calc");
    command
        .args(["-i", topology])
        .args(options)
        .args(["--intersect", kind])
        .args(location);
    let output = command.output().expect("install hwloc's tools");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    numbers(&String::from_utf8_lossy(&output.stdout))
}

/// Fills the machine with jobs of three cores, in hwloc's order and aligned.
fn agrees_with_hwloc_calc(topology: &str) {
    let all = ["all".to_owned()];
    let (usable, allowed_mems) = (
        oracle(topology, &["--po"], "pu", &all),
        oracle(topology, &["--po"], "numa", &all),
    );
    let in_hwlocs_order = [("logical", "pu"), ("core", "core")];
    for (slots, kind) in in_hwlocs_order {
        let count = oracle(topology, &["--disallowed"], kind, &all).len() as u32;
        for first in (0..count).step_by(3) {
            let range = format!("{first}-{}", (first + 2).min(count - 1));
            let location = [format!("{kind}:{range}")];
            let cpus = oracle(topology, &["--disallowed", "--po"], "pu", &location);
            let ran = plan(topology, &["--slots", slots, &format!("n/{range}")]);
            if !cpus.is_subset(&usable) {
                ran.assert_refused(2, &["not allowed"]);
                continue;
            }
            let (placed, mems) = (
                numbers(&ran.rows("jobs", &["cpus"])[0]),
                numbers(&ran.rows("jobs", &["mems"])[0]),
            );
            let local = oracle(topology, &["--disallowed", "--po"], "numa", &location);
            assert_eq!(placed, cpus, "{topology} {slots} {range}");
            assert!(
                (&local & &allowed_mems).is_subset(&mems) && mems.is_subset(&allowed_mems),
                "{topology} {range}: {mems:?}"
            );
            if local.is_subset(&allowed_mems) && !topology.contains("gpu-numa") {
                assert_eq!(mems, local, "{topology} {slots} {range}");
            }
        }
    }

    let jobs: Vec<_> = (0..usable.len() / 2)
        .map(|job| format!("n/{}-{}", 2 * job, 2 * job + 1))
        .collect();
    let jobs: Vec<_> = jobs.iter().map(String::as_str).collect();
    let mut free = usable;
    for cpus in plan(
        topology,
        &[&["--mode", "align", "--slots", "logical"], &jobs[..]].concat(),
    )
    .rows("jobs", &["cpus"])
    {
        let cpus = numbers(&cpus);
        assert!(
            cpus.len() == 2 && cpus.is_subset(&free),
            "{topology}: {cpus:?}"
        );
        let nodes_of = |cpu: &u32| {
            oracle(
                topology,
                &["--disallowed", "--pi", "--po"],
                "numa",
                &[format!("pu:{cpu}")],
            )
        };
        if cpus.iter().map(nodes_of).collect::<BTreeSet<_>>().len() > 1 {
            assert_eq!(
                free.iter().map(nodes_of).collect::<BTreeSet<_>>().len(),
                free.len(),
                "{topology}: {cpus:?} is split needlessly"
            );
        }
        free = &free - &cpus;
    }
}

/// Divides the whole machine among one rank more than it has L3 caches or NUMA nodes, which can't
/// come out even.
fn ranks_agree_with_hwloc_calc(topology: &str) {
    let all = ["all".to_owned()];
    let cpus = oracle(topology, &["--po"], "pu", &all).len();
    let objects = |kind, location: &[String]| oracle(topology, &["--pi"], kind, location);
    let cores = objects("core", &all).len();
    // hwloc-calc prints no number for a machine without L3 caches.
    let has_caches = Command::new("hwloc-calc")
        .args(["-i", topology, "-N", "l3cache", "all"])
        .output();
    let caches = String::from_utf8_lossy(&has_caches.unwrap().stdout)
        .trim()
        .parse()
        .unwrap_or(0);
    let ranks = caches.max(objects("numa", &all).len()) + 1;
    if ranks > cores {
        return;
    }
    let (slots, count) = (format!("n/0*{cpus}"), ranks.to_string());
    let planned = plan(
        topology,
        &["--slots", "logical", "--smt", "--ranks", &count, &slots],
    )
    .json();
    let mut taken = BTreeSet::new();
    for rank in planned["jobs"][0]["ranks"].as_array().unwrap() {
        let share = numbers(rank["cpus"].as_str().unwrap());
        let location: Vec<_> = share.iter().map(|cpu| format!("pu:{cpu}")).collect();
        let own_cores = objects("core", &location);
        assert!(
            !own_cores.is_empty() && own_cores.into_iter().all(|core| taken.insert(core)),
            "{topology}: {rank}"
        );
        assert!(
            caches == 0 || objects("l3cache", &location).len() == 1,
            "{topology}: {rank}"
        );
        assert_eq!(
            objects("numa", &location),
            objects("numa", &location[..1]),
            "{topology}: {rank}"
        );
    }
    assert!(
        3 * taken.len() > cores,
        "{topology}: {} of {cores} cores are used",
        taken.len()
    );
}

#[test]
fn ranks_on_a_synthetic_machine_agree_with_hwloc_calc() {
    ranks_agree_with_hwloc_calc("pack:2 numa:2 l3:2 core:4 pu:2(indexes=2*32:1*2)");
}

#[test]
#[ignore = "needs CPUSETCTL_CORPUS"]
fn ranks_on_every_real_machine_agree_with_hwloc_calc() {
    real_machines()
        .iter()
        .for_each(|machine| ranks_agree_with_hwloc_calc(machine));
}

#[test]
fn synthetic_machines_agree_with_hwloc_calc() {
    agrees_with_hwloc_calc("pack:2 numa:2(indexes=0,5,2,70) l3:2 core:2 pu:2(indexes=2*16:1*2)");
}

#[test]
#[ignore = "needs CPUSETCTL_CORPUS"]
fn every_real_machine_agrees_with_hwloc_calc() {
    real_machines()
        .iter()
        .for_each(|machine| agrees_with_hwloc_calc(machine));
}

#[test]
#[ignore = "needs CPUSETCTL_CORPUS"]
fn real_machines_get_the_layouts_that_sites_expect() {
    for (machine, arguments, expected) in [
        (
            "2s16c-plain",
            "n/0-3 n/4-11 n/12-15",
            "0-3 0; 4-11 0-1; 12-15 1",
        ),
        (
            "2s16c-plain",
            "--mode align n/0-3 n/4-11 n/12-15",
            "0-3 0; 8-15 1; 4-7 0",
        ),
        ("2s16c-plain", "--mem 10tb n/0-3", "0-3 0-1"),
        ("4s40c-roundrobin", "n/0-3", "0-3 0-3"),
        ("4s40c-roundrobin", "--slots logical n/0-3", "0,4,8,12 0"),
        ("2s16c-smt2", "--slots core n/0-3", "0-3,16-19 0"),
        ("4s48c-sparse-numa", "n/18-23", "18-23 33"),
        ("8s15c-disallowed", "n/0-1", "0-1 1"),
        ("4s7c-offline-smt", "n/15", "15 0"),
        (
            "knl-snc4",
            "--slots core n/0-3",
            "0-3,16-19,32-35,48-51 0,7",
        ),
        ("power9-gpu-numa", "n/88", "88 8,250-255"),
        (
            "epyc7451-ccx",
            "--mode align --slots core n/0-1 n/2-4 n/5",
            "0-1,48-49 0; 3-5,51-53 0; 2,50 0",
        ),
        ("hybrid-6p8e", "--mode align n/0-1 n/2", "0-1 0; 12 0"),
    ] {
        let ran = plan(&path(machine), &arguments.split(' ').collect::<Vec<_>>());
        assert_eq!(
            ran.rows("jobs", &["cpus", "mems"]).join("; "),
            expected,
            "{machine} {arguments}"
        );
    }
    plan(&path("4s7c-offline-smt"), &["n/2"]).assert_refused(2, &["offline"]);
    plan(&path("2s16c-plain"), &["n/16-19"]).assert_refused(2, &["16 CPUs"]);
    plan(&path("power8-sparse-cpus-gpu"), &["n/0-3"]).assert_refused(2, &["2-3", "logical"]);
}
