//! Checks that the server's slots fit the node's hardware. Pure.

use anyhow::Result;
use cpusetctl_linux::{
    machine::{Machine, SlotKind, SlotMap},
    sets::Slots,
    text::counted,
};
use cpusetctl_node::health::OR_BY_ITSELF;
use cpusetctl_pbs::{Flavor, ServerNode};
use cpusetctl_place::{Mode, Refusal, renumbering};
use itertools::Itertools;

use super::{Verdict, advice, fault, fine, skipped};

/// Compares the server's number of CPUs for this node with the number that jobs can have.
pub fn np(here: &ServerNode, machine: &Machine, map: &SlotMap, mode: Mode) -> Result<Verdict> {
    let Some(np) = here.np else {
        return skipped("the server gave no number of CPUs for this node");
    };
    let (host, noun) = (&here.name, map.noun());
    let usable: Slots = map.usable_units(machine).map(|(slot, _)| slot).collect();
    let count = usable.len();
    let attribute = if here.flavor == Flavor::OpenPbs {
        "resources_available.ncpus"
    } else {
        "np"
    };
    let set_np = renumbering(host, attribute, here.np, machine, map, |count| {
        set_on_server(here, attribute, count)
    });
    let unusable = (0..np.min(map.units.len()) as u32)
        .collect::<Slots>()
        .without(&usable);
    if mode != Mode::Align && here.flavor == Flavor::Torque && !unusable.is_empty() {
        return Err(Refusal::Unusable(unusable).explain(host, machine, map));
    }
    let [cores, threads] = [SlotKind::Core, SlotKind::Logical].map(|kind| {
        SlotMap::new(machine, kind, &map.reserved)
            .usable_units(machine)
            .count()
    });
    let for_system = machine.system_cpus().without(&map.reserved);
    if np > count {
        let or_threads = if map.kind == SlotKind::Core && np <= threads {
            ", or set slots = \"logical\""
        } else {
            ""
        };
        fault(
            format!(
                "the server has {attribute}={np}, but {host} has {} for jobs",
                counted(count, noun)
            ),
            format!("{set_np}{or_threads}"),
        )
    } else if !for_system.is_empty() {
        advice(
            format!("CPUs {for_system} are meant for the system, and have hardly any memory"),
            set_np,
        )
    } else if np < count && np == cores {
        advice(
            format!(
                "{attribute}={np} is the number of cores, but a slot is one of {count} threads"
            ),
            "set slots = \"core\"",
        )
    } else if np < count {
        advice(
            format!("{attribute}={np}, so only that many of the {count} {noun} are used"),
            set_np,
        )
    } else {
        fine(format!("{attribute}={np}, and there are as many {noun}"))
    }
}

/// Returns the cure that gives the host that value. If the host has several vnodes, the server
/// shows their sum, which no single command sets.
pub fn set_on_server(here: &ServerNode, attribute: &str, value: impl std::fmt::Display) -> String {
    let host = &here.name;
    let command = match here.is_sum {
        Some(true) => format!(
            "qmgr -c 'set node VNODE {attribute}=AMOUNT' for each vnode of {host} in pbsnodes -av, so that they add up to {value}"
        ),
        _ => format!("qmgr -c 'set node {host} {attribute}={value}'"),
    };
    match here.flavor {
        Flavor::Torque => command,
        Flavor::OpenPbs => format!("{command} {OR_BY_ITSELF}"),
    }
}

/// Whether neighbouring slots are far apart, because the kernel numbers its CPUs across NUMA nodes.
pub fn alternates_numa_nodes(machine: &Machine, map: &SlotMap) -> bool {
    let domain = |unit| {
        let mut domains = machine.domains.iter();
        domains.position(|domain| domain.cpus.intersects(unit))
    };
    let domains = map.usable_units(machine).map(|(_, unit)| domain(unit));
    domains.dedup().count() > machine.domains.len()
}

/// Checks that neighbouring slots are close together in the machine, because Torque gives a job
/// neighbouring slots.
pub fn numbering(machine: &Machine, map: &SlotMap, mode: Mode) -> Result<Verdict> {
    let splits_cores = machine
        .threads
        .windows(2)
        .any(|pair| pair[0].core == pair[1].core && pair[0].cpu + 1 != pair[1].cpu);
    match map.kind {
        SlotKind::Os if mode != Mode::Align && splits_cores => advice(
            "the threads of a core have numbers far apart, so jobs share cores",
            "set slots = \"logical\", or \"core\" if np counts cores",
        ),
        SlotKind::Os if mode != Mode::Align && alternates_numa_nodes(machine, map) => advice(
            "CPUs are numbered across NUMA nodes, so neighbouring slots are far apart",
            "set slots = \"logical\"",
        ),
        _ => fine(format!("jobs get neighbouring {}", map.noun())),
    }
}

/// What it costs to give jobs single threads of a core.
pub const HARM_OF_THREADS: &str = "two users' jobs can share a core, and Open MPI's --bind-to core aborts a job that has more ranks than whole cores";

/// On a node with SMT, checks that jobs get whole cores, or that the admin has chosen otherwise.
pub fn smt(machine: &Machine, map: &SlotMap, is_chosen: bool) -> Option<Result<Verdict>> {
    machine.has_smt().then(|| match map.kind {
        SlotKind::Core => fine("jobs get whole cores"),
        _ if is_chosen => fine(format!(
            "the settings give jobs single threads, so {HARM_OF_THREADS}"
        )),
        _ => advice(
            format!("jobs get single threads, so {HARM_OF_THREADS}"),
            "set slots = \"core\" for whole cores, or slots = \"logical\" to keep threads; cpusetctl config --suggest says what each needs",
        ),
    })
}

#[cfg(test)]
mod tests {
    use cpusetctl_linux::{machine::from_description, sets::Cpus, text};

    use super::*;
    use crate::doctor::Status;

    const PLAIN: &str = "pack:2 numa:1 core:8 pu:1";
    const ROUND_ROBIN: &str = "pack:4 numa:1 core:10 pu:1(indexes=10*4:1*10)";
    const SMT: &str = "pack:2 numa:1 core:8 pu:2(indexes=2*16:1*2)";

    fn summary(verdict: Result<Verdict>) -> (Status, String) {
        verdict.map_or_else(
            |error| (Status::Fault, text::cure(&error).unwrap()),
            |verdict| (verdict.status, verdict.cure.unwrap_or_default()),
        )
    }

    #[test]
    fn np_is_held_against_the_hardware_and_the_slots() {
        for (topology, kind, count, status, cure) in [
            (PLAIN, SlotKind::Os, 16, Status::Ok, ""),
            (PLAIN, SlotKind::Os, 20, Status::Fault, "set node n np=16"),
            (PLAIN, SlotKind::Os, 12, Status::Advice, "np=16"),
            (SMT, SlotKind::Os, 16, Status::Advice, "slots = \"core\""),
            (
                SMT,
                SlotKind::Core,
                32,
                Status::Fault,
                "np=16' and pbsnodes -c n, or set slots = \"logical\"",
            ),
            (
                "core:4 pu:1(indexes=0,1,8,9)",
                SlotKind::Os,
                4,
                Status::Fault,
                "logical",
            ),
        ] {
            let machine = from_description(topology).unwrap();
            let here = ServerNode {
                name: "n".into(),
                np: Some(count),
                ..ServerNode::default()
            };
            let found = summary(np(
                &here,
                &machine,
                &SlotMap::new(&machine, kind, &Cpus::default()),
                Mode::Exact,
            ));
            assert!(
                found.0 == status && found.1.contains(cure),
                "{topology} {count}: {found:?}"
            );
        }
    }

    #[test]
    fn a_cure_is_offered_only_where_it_gives_the_right_count() {
        let machine = from_description(SMT).unwrap();
        let map = SlotMap::new(&machine, SlotKind::Core, &"0,16".parse().unwrap());
        let check = |count, is_sum| {
            let here = ServerNode {
                name: "n".into(),
                flavor: Flavor::OpenPbs,
                np: count,
                is_sum,
                ..ServerNode::default()
            };
            summary(np(&here, &machine, &map, Mode::Align))
        };
        assert_eq!(check(None, None).0, Status::Skipped);
        assert!(check(Some(30), None).1.contains("logical"));
        assert!(check(Some(32), None).1.contains("ncpus=15' #"));
        assert!(check(Some(32), Some(true)).1.contains("add up to 15 #"));
    }

    #[test]
    fn only_a_lower_np_on_torque_has_to_wait_for_a_drained_node() {
        let machine = from_description(PLAIN).unwrap();
        let map = SlotMap::new(&machine, SlotKind::Os, &Cpus::default());
        for (flavor, count, start) in [
            (Flavor::Torque, 20, "first drain the node"),
            (Flavor::Torque, 12, "qmgr"),
            (Flavor::OpenPbs, 20, "qmgr"),
        ] {
            let here = ServerNode {
                flavor,
                np: Some(count),
                ..ServerNode::default()
            };
            let (_, cure) = summary(np(&here, &machine, &map, Mode::Exact));
            assert!(cure.starts_with(start), "{cure}");
        }
    }

    #[test]
    fn single_threads_get_advice_however_they_are_numbered_unless_they_were_chosen() {
        for (topology, kind, is_chosen, status) in [
            (PLAIN, SlotKind::Os, false, None),
            (SMT, SlotKind::Os, false, Some(Status::Advice)),
            ("core:4 pu:2", SlotKind::Os, false, Some(Status::Advice)),
            (SMT, SlotKind::Logical, true, Some(Status::Ok)),
            (SMT, SlotKind::Core, false, Some(Status::Ok)),
        ] {
            let machine = from_description(topology).unwrap();
            let map = SlotMap::new(&machine, kind, &Cpus::default());
            let found = smt(&machine, &map, is_chosen).map(|verdict| summary(verdict).0);
            assert_eq!(found, status, "{topology}");
        }
    }

    #[test]
    fn logical_is_advised_where_neighbouring_numbers_are_far_apart() {
        for (topology, kind, mode, status) in [
            (ROUND_ROBIN, SlotKind::Os, Mode::Exact, Status::Advice),
            (SMT, SlotKind::Os, Mode::Exact, Status::Advice),
            (ROUND_ROBIN, SlotKind::Logical, Mode::Exact, Status::Ok),
            (ROUND_ROBIN, SlotKind::Os, Mode::Align, Status::Ok),
            (PLAIN, SlotKind::Os, Mode::Exact, Status::Ok),
        ] {
            let machine = from_description(topology).unwrap();
            let found = summary(numbering(
                &machine,
                &SlotMap::new(&machine, kind, &Cpus::default()),
                mode,
            ));
            assert!(
                found.0 == status && found.1.contains("logical") == (status == Status::Advice),
                "{topology}: {found:?}"
            );
        }
    }
}
