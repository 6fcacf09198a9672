//! Checks that the memory limits in the settings can be set, and that no other limit will act
//! before them.

use std::path::Path;

use anyhow::Result;
use cpusetctl_linux::{
    cgroup::{Controller, Version, memory},
    machine,
    sys::files,
    text::size,
};
use cpusetctl_moms::programs::quoted;
use cpusetctl_node::{
    controllers,
    memory::{joint, limit},
};
use cpusetctl_pbs::ServerNode;
use cpusetctl_settings::DefaultMemory;

use super::{Check, Doctor, Verdict, advice, fault, fine, hardware::set_on_server, skipped};

/// A difference of less than one twentieth of the jobs' memory is not worth an admin's time.
pub(super) const NOTABLE_PART: u64 = 20;

pub fn checks(doctor: &Doctor) -> Vec<Check> {
    let mut checks = vec![Check::of("memory limits", limits(doctor))];
    if doctor.node.settings.limit_memory {
        checks.push(Check::of("swap", swap(doctor)));
    }
    checks.extend(killer(doctor).map(|verdict| Check::of("OOM killer", verdict)));
    checks
}

/// On v1 a site can switch the kernel's killer off for a cgroup, and each new cgroup inherits that
/// from its parent. A job that meets a limit then sleeps until memory is freed, which may be never.
fn killer(doctor: &Doctor) -> Option<Result<Verdict>> {
    let parent = joint::parent(doctor.node)?;
    let path = parent.path();
    let mut files = path.ancestors().map(|path| path.join("memory.oom_control"));
    let file = files.find(|file| {
        let text = files::read(file).ok().flatten();
        text.is_some_and(|text| text.contains("oom_kill_disable 1"))
    })?;
    let cause = format!(
        "{} has oom_kill_disable, so a job that meets a memory limit stalls, and is neither killed nor told",
        file.display()
    );
    let cure = format!(
        "find {} -name memory.oom_control -exec sh -c 'echo 0 >\"$0\"' {{}} \\; # and take it out of whatever sets it at boot",
        quoted(file.parent()?)
    );
    Some(match doctor.node.settings.memory().need_the_controller() {
        true => fault(cause, cure),
        false => advice(cause, cure),
    })
}

fn limits(doctor: &Doctor) -> Result<Verdict> {
    let Doctor { node, deadline, .. } = *doctor;
    let rules = doctor.node.settings.memory();
    let Some(hierarchy) = &node.cgroups else {
        return skipped("there is no hierarchy");
    };
    if !controllers::is_systemd_harmless(node, hierarchy, deadline)? {
        return fault(
            controllers::HARMFUL_SYSTEMD,
            "upgrade systemd to 252.5 or later, and remove any OOMPolicy of cpusetctl.scope",
        );
    }
    if rules.need_the_controller() {
        hierarchy.check_has_memory()?;
        hierarchy.check_scope_has_memory()?;
    }
    let capacity = limit::for_all_jobs(&machine::this_machine()?, rules)?;
    if let Some((bytes, cgroup)) = node.sites_memory_limit()?
        && bytes < capacity - capacity / NOTABLE_PART
    {
        return advice(
            format!(
                "{} limits all jobs together to {}, so a job can be killed within its request",
                cgroup.path().display(),
                size(bytes)
            ),
            "lift that limit, or drain the node and raise reserved_memory until jobs are left no more than it",
        );
    }
    let capacity = size(capacity);
    let other = node
        .mom
        .other_manager(Controller::Memory)
        .filter(|_| hierarchy.version != Version::V2);
    match other {
        Some(other) if rules.need_the_controller() => advice(
            format!("they are left to {other}, whatever limit_memory says"),
            "remove limit_memory, or switch those off",
        ),
        Some(other) => fine(format!("they are left to {other}")),
        None if rules.limits => doctor.in_force(format!(
            "with limit_memory a job gets its request, and all together {capacity}"
        )),
        None if rules.default != DefaultMemory::None => advice(
            "default_memory has no effect without limit_memory",
            "set limit_memory = true",
        ),
        None if rules.reserved > 0 => doctor.in_force(format!("all jobs together get {capacity}")),
        None if hierarchy.has_memory()? => fine("none are asked for"),
        None => fine("none are asked for, and there is no memory controller to count with"),
    }
}

/// Compares `listed`, the memory that OpenPBS's scheduler counts on, with the memory that jobs can
/// have.
pub fn on_server(doctor: &Doctor, here: &ServerNode, listed: u64) -> Result<Verdict> {
    let capacity = limit::for_all_jobs(&machine::this_machine()?, doctor.node.settings.memory())?;
    let attribute = "resources_available.mem";
    let detail = format!(
        "the server has {attribute}={}, and jobs can have {}",
        size(listed),
        size(capacity)
    );
    let cure = set_on_server(here, attribute, format!("{}mb", capacity >> 20));
    if listed > capacity + capacity / 100 {
        fault(detail, cure)
    } else if listed < capacity - capacity / NOTABLE_PART
        || listed > capacity && doctor.node.settings.limit_memory
    {
        advice(detail, cure)
    } else {
        fine(detail)
    }
}

fn swap(doctor: &Doctor) -> Result<Verdict> {
    let devices = files::read(Path::new("/proc/swaps"))?.unwrap_or_default();
    if devices.lines().count() < 2 {
        return fine("this node has none");
    }
    let Some(parent) = joint::parent(doctor.node) else {
        return skipped("there is no memory controller");
    };
    // The files for swap show whether the kernel counts swap. On v1 the root cgroup has those
    // files. On v2 only the cgroups below the root have them.
    let is_v2 = doctor.node.hierarchy()?.version == Version::V2;
    if let Some(other) = doctor
        .node
        .mom
        .other_manager(Controller::Memory)
        .filter(|_| !is_v2)
    {
        return fine(format!("it is left to {other}"));
    }
    let cgroup = if is_v2 { parent } else { parent.root() };
    if memory::counts_swap(&cgroup) {
        doctor.in_force(match doctor.node.settings.allow_swap {
            true => "a job with a limit swaps what its vmem adds to its mem, or without bound if it has no vmem",
            false => "a job with a limit swaps only what its vmem adds to its mem",
        })
    } else if !memory::is_enabled(&cgroup) {
        skipped("no job has started yet")
    } else {
        advice(
            "the kernel has no swap accounting, so a job over its limit can swap instead of dying",
            "first drain the node, then boot with swapaccount=1 or run swapoff -a",
        )
    }
}
