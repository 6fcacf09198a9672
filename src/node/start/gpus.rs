//! Decides which GPUs a job can get. This file does no I/O.

use anyhow::Result;
use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    sets::{Cpus, Gpus},
};

use super::{
    JobRequest,
    plan::{Snapshot, record_being_replaced},
    request::Purpose,
};
use crate::{
    GrantedGpus, Phase, SHOW_ALL_JOBS,
    machine::{Machine, gpu::Inventory},
};

/// The node's GPUs. They are read only for a job with `hide_gpus`.
pub struct NodesGpus {
    pub inventory: Inventory,
    /// The GPUs that jobs without a record can open, according to the kernel.
    pub unrecorded: Gpus,
}

/// The sets of GPUs that the job could have. There is exactly one set, unless the server has
/// granted only a count and we choose. A set is `None` if nobody has said which GPUs the job has
/// and none are to be hidden.
pub fn choices(
    snapshot: &Snapshot,
    request: &JobRequest,
    purpose: &Purpose,
) -> Result<Vec<Option<Gpus>>> {
    let own =
        record_being_replaced(snapshot, purpose).and_then(|record| record.placement.gpus.clone());
    let inventory = snapshot.gpus.as_ref().map(|node| &node.inventory);
    let pick = |inventory, from: &Gpus, count| {
        let sets = nearest_sets(&snapshot.machine, inventory, from, count);
        Ok(sets.into_iter().map(Some).collect())
    };
    // `own` is the GPUs that a running job already has. `inventory` is known only with `hide_gpus`.
    let only = match (&request.grant.gpus, own, inventory) {
        (GrantedGpus::These(given), Some(own), _)
            if purpose.is_by_hand() && !given.is_empty() && *given != own =>
        {
            return Err(ErrorKind::Input.error(
                format!("it is here already, with the GPUs \"{own}\""),
                "give those, or destroy it first, which kills its processes",
            ));
        }
        // A job that has been made smaller keeps some of its own GPUs.
        (&GrantedGpus::Count(count), Some(own), Some(inventory)) if count < own.len() => {
            return pick(inventory, &own, count);
        }
        (_, Some(own), _) => Some(own),
        (GrantedGpus::These(given), None, _) => {
            let check =
                |inventory: &Inventory| given.iter().try_for_each(|number| inventory.check(number));
            inventory.map_or(Ok(()), check)?;
            Some(given.clone())
        }
        (GrantedGpus::Count(0), None, _) => Some(Gpus::default()),
        (_, None, None) => None,
        (&GrantedGpus::Count(count), None, Some(inventory)) => {
            return pick(
                inventory,
                &free_gpus(snapshot, inventory, count, &request.host)?,
                count,
            );
        }
        (GrantedGpus::Unknown, None, Some(inventory)) if inventory.gpus.is_empty() => {
            Some(Gpus::default())
        }
        (GrantedGpus::Unknown, None, Some(_)) => {
            return Err(NodeFault::NotThisNode.mark(ErrorKind::Node.error(
                "its GPUs are unknown, since qstat won't show it to this node",
                SHOW_ALL_JOBS,
            )));
        }
    };
    Ok(vec![only])
}

/// The GPUs that no neighbour has. Fails if there are fewer than `count`. A suspended job keeps its
/// GPUs, because its data is still in their memory.
fn free_gpus(snapshot: &Snapshot, inventory: &Inventory, count: usize, host: &str) -> Result<Gpus> {
    let held = |is_suspended: bool| {
        let jobs = snapshot.neighbours.iter().map(|other| &other.job);
        let jobs = jobs.filter(|job| (job.phase() == Phase::Suspended) == is_suspended);
        Gpus::union_of(jobs.filter_map(|job| job.record.as_ref()?.placement.gpus.as_ref()))
    };
    let unrecorded = Gpus::union_of(snapshot.gpus.iter().map(|node| &node.unrecorded));
    let usable = inventory.usable();
    let idle = usable.without(&held(false)).without(&unrecorded);
    let free = idle.without(&held(true));
    if free.len() >= count {
        return Ok(free);
    }
    let (all, left) = (usable.len(), free.len());
    let cause = format!("it needs {count} of {host}'s {all} GPUs, which has {left} free");
    if idle.len() >= count {
        return Err(NodeFault::NotThisNode.mark(ErrorKind::Node.error(
            format!("{cause}, since suspended jobs keep theirs"),
            "have the scheduler count those, with qmgr -c 'set server restrict_res_to_release_on_suspend += ncpus', and take ngpus off that list if it is there",
        )));
    }
    inventory
        .gpus
        .keys()
        .try_for_each(|&number| inventory.check(number))?;
    Err(NodeFault::NotThisNode.mark(ErrorKind::Node.error(
        cause,
        format!("see that ngpus is on the resources line of sched_config, and run cpusetctl doctor on {host}, which checks the server's count and the resource's flags"),
    )))
}

/// For each NUMA node, the `count` GPUs of `from` that are nearest to that node. The node with the
/// fewest near GPUs comes first, so that larger groups stay whole for larger jobs.
fn nearest_sets(machine: &Machine, inventory: &Inventory, from: &Gpus, count: usize) -> Vec<Gpus> {
    let mut sets = Vec::new();
    for domain in &machine.domains {
        let mut gpus: Vec<_> = from.iter().collect();
        let away = |number| distance(machine, inventory, &Gpus::single(number), &domain.cpus);
        gpus.sort_by_key(|&number| away(number));
        let equally_near = gpus
            .iter()
            .filter(|&&number| away(number) == away(gpus[0]))
            .count();
        sets.push((equally_near, gpus.into_iter().take(count).collect()));
    }
    sets.sort();
    sets.dedup();
    sets.into_iter().map(|(_, gpus)| gpus).collect()
}

/// How far a set of GPUs is from a set of CPUs: the sum of each GPU's NUMA distance to the nearest
/// of the CPUs.
pub fn distance(machine: &Machine, inventory: &Inventory, gpus: &Gpus, cpus: &Cpus) -> u64 {
    let to_nearest = |number| {
        let node = inventory.gpus.get(&number)?.node?;
        let homes = machine
            .domains_of(cpus)
            .filter_map(|domain| domain.home().first());
        homes.map(|home| machine.distance(home, node)).min()
    };
    gpus.iter()
        .map(|number| to_nearest(number).unwrap_or(u32::MAX.into()))
        .sum()
}
