//! Checks that the CPUs which the settings reserve suit a machine. Pure.

use cpusetctl_linux::{machine::Machine, sets::Cpus};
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
