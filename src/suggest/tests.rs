use cpusetctl_linux::machine::from_description;
use cpusetctl_settings::Settings;

use super::*;

const PLAIN: &str = "pack:2 numa:1(memory=8GB) core:8 pu:1";
const ROUND_ROBIN: &str = "pack:2 numa:1(memory=8GB) core:8 pu:1(indexes=8*2:1*8)";
const SMT: &str = "pack:2 numa:1(memory=8GB) core:8 pu:2";

/// The settings that are switched on. Each offer in a comment has to be valid too.
fn suggested(topology: &str, np: usize, gpus: usize, change: impl Fn(&mut Facts)) -> Settings {
    let listing = ServerNode {
        np: Some(np),
        gpus,
        ..ServerNode::default()
    };
    let mut facts = Facts {
        machine: &from_description(topology).unwrap(),
        flavor: Flavor::Torque,
        listing: Some(&listing),
        access: Access::Operator,
        operator_command: String::new(),
        gpus: 0,
        swap: 0,
        suspends: false,
        obstacle_to_limits: None,
        obstacle_to_hiding: None,
    };
    change(&mut facts);
    let all = suggest(&facts);
    for offer in &all {
        Settings::parse(&offer.lines.join("\n")).unwrap();
    }
    let in_force = all
        .into_iter()
        .filter(|it| it.is_on)
        .flat_map(|it| it.lines);
    Settings::parse(&Vec::from_iter(in_force).join("\n")).unwrap()
}

#[test]
fn a_slot_is_what_the_server_counts() {
    for (topology, np, slots) in [
        (PLAIN, 16, SlotKind::Os),
        (ROUND_ROBIN, 16, SlotKind::Logical),
        (
            "numa:1(memory=8GB) core:4 pu:1(indexes=0,1,8,9)",
            4,
            SlotKind::Logical,
        ),
        (SMT, 16, SlotKind::Core),
        (SMT, 32, SlotKind::Logical),
    ] {
        assert_eq!(
            suggested(topology, np, 0, |_| ()).slots,
            slots,
            "{topology} {np}"
        );
    }
}

#[test]
fn a_node_that_may_not_publish_gets_no_setting_that_needs_it() {
    for (topology, np) in [(ROUND_ROBIN, 16), (SMT, 16), (SMT, 32)] {
        let settings = suggested(topology, np, 0, |facts| facts.access = Access::Reader);
        assert!(!settings.publishes() && settings.limit_memory, "{topology}");
    }
}

#[test]
fn gpus_are_hidden_only_where_jobs_can_ask_for_them() {
    for (found, listed, access, is_hidden) in [
        (0, 0, Access::Operator, false),
        (2, 0, Access::Operator, false),
        (2, 2, Access::Neither, false),
        (2, 2, Access::Reader, true),
    ] {
        let settings = suggested(PLAIN, 16, listed, |facts| {
            (facts.gpus, facts.access) = (found, access)
        });
        assert_eq!([settings.hide_gpus, settings.gpu_usage], [is_hidden; 2]);
    }
}

#[test]
fn memory_follows_the_kernel_the_swap_and_the_scheduler() {
    let openpbs = |swap, obstacle: Option<&str>| {
        let settings = suggested(PLAIN, 16, 0, |facts| {
            (facts.flavor, facts.suspends, facts.swap) = (Flavor::OpenPbs, true, swap);
            facts.obstacle_to_limits = obstacle.map(str::to_owned);
        });
        [
            settings.limit_memory,
            settings.allow_swap,
            settings.accounting,
        ]
    };
    assert_eq!(openpbs(1 << 30, None), [true, true, true]);
    assert_eq!(openpbs(0, None), [true, false, true]);
    assert_eq!(openpbs(1 << 30, Some("no controller")), [false; 3]);
}
