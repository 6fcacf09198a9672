//! Checks that `max_processes` can be enforced.

use anyhow::Result;
use cpusetctl_linux::cgroup::Controller;
use cpusetctl_node::process_limit;

use super::{Check, Doctor, Verdict, advice, skipped};

/// There is no check unless the node or a queue has `max_processes`.
pub fn check(doctor: &Doctor) -> Option<Check> {
    process_limit::is_set_for_any_queue(doctor.node.settings)
        .then(|| Check::of("processes", verdict(doctor)))
}

fn verdict(doctor: &Doctor) -> Result<Verdict> {
    let node = doctor.node;
    let Some(hierarchy) = &node.cgroups else {
        return skipped("there is no hierarchy");
    };
    hierarchy.check_has_pids()?;
    let other = node.mom.other_manager(Controller::Pids);
    if let Some(other) = other.filter(|_| hierarchy.has_separate_controllers()) {
        return advice(
            format!("their number is left to {other}, whatever max_processes says"),
            "remove max_processes, or switch pids off there",
        );
    }
    doctor.in_force(match node.settings.max_processes {
        Some(max) => format!(
            "a job gets at most {max} processes and threads, unless its queue has another limit"
        ),
        None => "only the jobs of some queues have a limit".to_owned(),
    })
}
