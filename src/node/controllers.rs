//! Which controllers besides cpuset a new run gets from us, and who limits its memory.

use anyhow::Result;

use super::{Node, parent};
use crate::{
    cgroup::{Controller, Hierarchy, scope},
    problem::ErrorKind,
    settings::MemoryRules,
    store::Cache,
    sys::{Deadline, syslog},
};

pub const HARMFUL_SYSTEMD: &str =
    "this systemd kills all jobs when the kernel kills one for memory, so no limit is set";

#[derive(Clone, Debug, Default)]
pub struct Controllers {
    pub given: Vec<Controller>,
    /// The settings, less what is not ours to do here.
    pub rules: MemoryRules,
}

/// The settings on memory, or none where systemd would kill all jobs for one that goes over. The caller
/// must not hold the lock, since this can have to ask systemd.
pub(super) fn memory_rules(node: &Node, deadline: Deadline) -> Result<MemoryRules> {
    let hierarchy = node.hierarchy()?;
    if !node.settings.memory().need_the_controller() || !hierarchy.under_systemd {
        return Ok(node.settings.memory());
    }
    let parent = hierarchy.parent(&node.settings.cgroup_parent);
    if !hierarchy.offers(&parent, Controller::Memory)? {
        hierarchy.check_has_memory()?;
        // The first start after a boot has to make the scope, before systemd can say anything of it.
        parent::prepare(node, &node.lock(deadline)?, deadline)?;
    }
    if is_systemd_harmless(node, &hierarchy, deadline)? {
        return Ok(node.settings.memory());
    }
    syslog::warning(HARMFUL_SYSTEMD);
    Ok(MemoryRules::default())
}

/// The jobs' parent has been prepared. `rules` are from `memory_rules`. `is_moms_job` is false for a
/// job that is made by hand.
pub(super) fn choose(
    node: &Node,
    mut rules: MemoryRules,
    is_moms_job: bool,
) -> Result<Controllers> {
    let hierarchy = node.hierarchy()?;
    let parent = hierarchy.parent(&node.settings.cgroup_parent);
    let is_separate = hierarchy.has_separate_controllers();
    let is_needed = rules.need_the_controller();
    if is_needed && !hierarchy.offers(&parent, Controller::Memory)? {
        hierarchy.check_has_memory()?;
        hierarchy.check_scope_has_memory()?;
        return Err(ErrorKind::Node.error(
            format!("the memory controller can't be enabled in {}", parent.path().display()),
            "see that each cgroup above it lists memory in cgroup.subtree_control, or switch limit_memory and reserved_memory off",
        ));
    }
    if node.settings.hide_gpus {
        hierarchy.check_has_devices()?;
    }

    let mut controllers = Vec::new();
    let is_wanted = |&each: &Controller| each != Controller::Devices || node.settings.hide_gpus;
    for controller in Controller::ALL.into_iter().filter(is_wanted) {
        let Some(cgroup) = hierarchy.controller_cgroup(&parent, controller) else {
            continue;
        };
        let is_memory = controller == Controller::Memory;
        if is_separate
            && is_moms_job
            && let Some(other) = node.mom.other_manager(controller)
        {
            if is_memory && std::mem::take(&mut rules.limits) {
                syslog::info(&format!("jobs' memory limits are left to {other}"));
            }
        } else if is_separate
            && !(is_memory && is_needed)
            && controller.limits_this_process(&cgroup)?
        {
            // Counting is not worth taking the job out of the site's limit.
        } else if hierarchy.offers(&parent, controller)? {
            controllers.push(controller);
        }
    }
    Ok(Controllers {
        given: controllers,
        rules,
    })
}

pub fn is_systemd_harmless(node: &Node, hierarchy: &Hierarchy, deadline: Deadline) -> Result<bool> {
    let scope = hierarchy
        .under_systemd
        .then(|| hierarchy.base().inode())
        .flatten();
    if scope.is_none() || node.store.recall(Cache::HarmlessScope) == scope {
        return Ok(true);
    }
    let is_harmless = scope::outlives_an_oom_kill(deadline)?;
    if is_harmless {
        node.store.remember(Cache::HarmlessScope, &scope);
    }
    Ok(is_harmless)
}
