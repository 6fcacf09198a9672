//! Checks that the CPUs which the settings keep from jobs suit a machine. Pure.

use anyhow::Result;
use cpusetctl_linux::{
    machine::{Machine, SlotKind},
    sets::Cpus,
};
use cpusetctl_place::ThreadsPerCore;
use cpusetctl_settings::Settings;

use super::{Verdict, advice};

pub fn remarks(settings: &Settings, machine: &Machine) -> Vec<Verdict> {
    let (reserved, online) = (settings.reserved_on(machine), machine.online());
    let absent = reserved.without(&online);
    let is_split = |core: &Cpus| core.intersects(&reserved) && !core.is_subset(&reserved);
    let split: Vec<_> = machine.cores().filter(is_split).collect();
    let siblings = Cpus::union_of(&split).without(&reserved);
    let remarks = [
        online.is_subset(&reserved).then(|| {
            advice(
                format!("all of the CPUs {online} are reserved, so no job can start"),
                "lower reserved_cores or reserved for this node",
            )
        }),
        (!absent.is_empty()).then(|| {
            advice(
                format!("the reserved CPUs {absent} are not online on this node"),
                "check reserved against lscpu, or use reserved_cores",
            )
        }),
        (!siblings.is_empty()).then(|| {
            advice(
                format!("reserved takes only half a core: jobs get its other threads, {siblings}"),
                format!("use reserved_cores, or add {siblings} to reserved"),
            )
        }),
    ];
    remarks.into_iter().flatten().flatten().collect()
}

/// Advice for settings whose `threads_per_core` has no effect, because a slot here is of another `kind`
/// than a core.
pub fn threads_without_cores(
    settings: &Settings,
    machine: &Machine,
    kind: SlotKind,
) -> Option<Result<Verdict>> {
    let mut all = settings.of_each_queue();
    let is_idle = machine.has_smt()
        && kind != SlotKind::Core
        && all.any(|it| it.threads_per_core == ThreadsPerCore::One);
    is_idle.then(|| {
        advice(
            "threads_per_core = 1 has no effect, since each thread counts as a CPU here",
            "set slots = \"core\", and have the server count cores",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_core_a_cpu_that_is_not_there_and_a_node_without_any_get_a_word() {
        let machine = cpusetctl_linux::machine::from_description(
            "pack:1 core:4 pu:2(indexes=0,4,1,5,2,6,3,7)",
        );
        for (text, words) in [
            ("reserved = '0,4'", &[][..]),
            ("reserved_cores = 3", &[]),
            ("reserved = 0\nslots = 'core'", &["other threads, 4"]),
            ("reserved = 0\nslots = 'core'\nthreads_per_core = 1", &[]),
            ("reserved = 4\nslots = 'core'\nnode_resources = 'host'", &[]),
            (
                "reserved = '0,16'",
                &["CPUs 16 are not", "other threads, 4"],
            ),
            ("reserved_cores = 5", &["no job can start"]),
        ] {
            let found = remarks(&Settings::parse(text).unwrap(), machine.as_ref().unwrap());
            assert_eq!(found.len(), words.len(), "{text}");
            for (verdict, word) in found.iter().zip(words) {
                assert!(verdict.detail.contains(word), "{verdict:?}");
            }
        }
    }
}
