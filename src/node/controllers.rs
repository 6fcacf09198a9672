//! Chooses the cgroup controllers that a new run gets besides cpuset. `memory` limits and counts a
//! job's memory, `cpuacct` counts its CPU time, and `devices` hides other jobs' GPUs from it. `cpu`
//! makes a job that owns no CPU yield to the jobs that do, and `pids` limits the number of a job's
//! processes.

use anyhow::Result;
use cpusetctl_linux::problem::ErrorKind;
use cpusetctl_settings::MemoryRules;

use crate::{
    Node,
    cgroup::{Cgroup, Controller, Hierarchy, scope},
    parent,
    store::Cache,
    sys::{Deadline, syslog},
};

pub const HARMFUL_SYSTEMD: &str =
    "this systemd kills all jobs when the kernel kills one for memory, so no limit is set";

#[derive(Clone, Debug, Default)]
pub(crate) struct Controllers {
    /// The controllers in which we make a cgroup for the job.
    pub given: Vec<Controller>,
    /// The settings on memory. Limits are switched off here if another program sets them.
    pub rules: MemoryRules,
    /// The setting `max_processes`, unless another program has the pids controller.
    pub max_processes: Option<u32>,
}

/// Makes our systemd scope, if `memory_rules` is going to ask systemd about it. Only the first start
/// after a boot finds no scope. This takes the lock for a moment.
pub(crate) fn prepare_scope(node: &Node, deadline: Deadline) -> Result<()> {
    if !limits_memory_under_systemd(node)? {
        return Ok(());
    }
    let hierarchy = node.hierarchy()?;
    let parent = hierarchy.parent(&node.settings.cgroup_parent);
    if !hierarchy.offers(&parent, Controller::Memory)? {
        hierarchy.check_has_memory()?;
        parent::prepare(node, &node.lock(deadline)?, deadline)?;
    }
    Ok(())
}

/// The settings on memory. They are all switched off under a systemd that would kill every job when
/// one job goes over its limit. The caller must not hold the lock, since systemd can be slow to answer.
pub(crate) fn memory_rules(node: &Node, deadline: Deadline) -> Result<MemoryRules> {
    if limits_memory_under_systemd(node)?
        && !is_systemd_harmless(node, &node.hierarchy()?, deadline)?
    {
        syslog::warning(HARMFUL_SYSTEMD);
        return Ok(MemoryRules::default());
    }
    Ok(node.settings.memory())
}

fn limits_memory_under_systemd(node: &Node) -> Result<bool> {
    Ok(node.hierarchy()?.under_systemd && node.settings.memory().need_the_controller())
}

/// Whether our scope survives when the kernel kills one of its processes for memory. Some releases
/// of systemd stop the whole scope then, with all jobs in it. A good answer is cached.
pub fn is_systemd_harmless(node: &Node, hierarchy: &Hierarchy, deadline: Deadline) -> Result<bool> {
    let scope = hierarchy
        .under_systemd
        .then(|| hierarchy.base().inode())
        .flatten();
    if scope.is_none() || node.store.recall(Cache::ScopeSurvivesOom) == scope {
        return Ok(true);
    }
    let is_harmless = scope::outlives_an_oom_kill(deadline)?;
    if is_harmless {
        node.store.remember(Cache::ScopeSurvivesOom, &scope);
    }
    Ok(is_harmless)
}

/// A job gets `memory` and `cpuacct` if the node offers them, `devices` only with `hide_gpus`, `pids`
/// only with `max_processes`, and `cpu` only under a mom that can have jobs without CPUs. There are
/// two exceptions on v1 (see below). The caller has prepared the parent, and `rules` are
/// from `memory_rules`. `is_moms_job` is false for a job that is made by hand.
pub(crate) fn choose(
    node: &Node,
    mut rules: MemoryRules,
    is_moms_job: bool,
) -> Result<Controllers> {
    let (hierarchy, settings) = (node.hierarchy()?, node.settings);
    let parent = hierarchy.parent(&settings.cgroup_parent);
    let needs_memory = rules.need_the_controller();
    if needs_memory {
        check_offers_memory(&hierarchy, &parent)?;
    }
    if settings.hide_gpus {
        hierarchy.check_has_devices()?;
    }

    let is_separate = hierarchy.has_separate_controllers();
    let (mut given, mut max_processes) = (Vec::new(), settings.max_processes);
    let is_wanted = |each: &Controller| match each {
        Controller::Memory | Controller::Cpuacct => true,
        Controller::Devices => settings.hide_gpus,
        Controller::Cpu => !node.mom.behaviour().grants_slots,
        Controller::Pids => settings.max_processes.is_some(),
    };
    for controller in Controller::ALL.into_iter().filter(is_wanted) {
        let Some(cgroup) = hierarchy.controller_cgroup(&parent, controller) else {
            continue;
        };
        let is_memory = controller == Controller::Memory;
        // A process is in only one cgroup of each controller. So if the mom or a site's hook puts
        // jobs into its own cgroups of this controller, we leave the controller to that program.
        // cpu usually shares its cgroups with cpuacct.
        let twin = (controller == Controller::Cpu).then_some(Controller::Cpuacct);
        let mut alike = [controller].into_iter().chain(twin);
        if is_separate
            && is_moms_job
            && let Some(other) = alike.find_map(|each| node.mom.other_manager(each))
        {
            if is_memory && rules.limits {
                rules.limits = false;
                syslog::info(&format!("jobs' memory limits are left to {other}"));
            }
            if controller == Controller::Pids {
                max_processes = None;
                syslog::info(&format!("jobs' limits on processes are left to {other}"));
            }
            continue;
        }
        // A limit that the site has set on the mom covers the mom's jobs too. Our cgroup would take
        // the job out of that limit. Only a memory limit of our own is worth that.
        if is_separate && !(is_memory && needs_memory) && controller.limits_this_process(&cgroup)? {
            continue;
        }
        if hierarchy.offers(&parent, controller)? {
            given.push(controller);
        }
    }
    Ok(Controllers {
        given,
        rules,
        max_processes,
    })
}

/// Makes the weights count, for a job that owns no CPU. v2 gets the cpu controller only now, because
/// the controller slows the scheduler a little, and keeps some kernels from running real-time
/// threads. The caller must not hold the lock.
pub(crate) fn enable_weights(node: &Node, deadline: Deadline) -> Result<()> {
    let parent = &node.settings.cgroup_parent;
    if node
        .hierarchy()?
        .enable_on_demand(Controller::Cpu, parent, deadline)?
    {
        let gate = node.lock(deadline)?;
        for job in node.all()? {
            gate.locked(job).set_weight()?;
        }
    }
    Ok(())
}

/// Fails with the most precise reason if the jobs in `parent` can't have the memory controller.
fn check_offers_memory(hierarchy: &Hierarchy, parent: &Cgroup) -> Result<()> {
    if hierarchy.offers(parent, Controller::Memory)? {
        return Ok(());
    }
    hierarchy.check_has_memory()?;
    hierarchy.check_scope_has_memory()?;
    Err(ErrorKind::Node.error(
        format!("the memory controller can't be enabled in {}", parent.path().display()),
        "see that each cgroup above it lists memory in cgroup.subtree_control, or switch limit_memory and reserved_memory off",
    ))
}
