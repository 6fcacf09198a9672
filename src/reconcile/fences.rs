//! Finds running jobs that are still fenced, although the settings no longer ask for that. A fenced
//! job may use only some of the memory nodes.

use anyhow::Result;
use cpusetctl_linux::{machine, sets::Mems};
use cpusetctl_moms::PbsNode;
use cpusetctl_node::LocalJob;
use cpusetctl_place::MemoryNodes;

/// Lists the jobs in `local` that have fewer memory nodes than `mems = "all"` would give them. Each
/// job comes with the nodes that it would get. Later jobs can fill a fenced job's nodes, and the
/// kernel then kills one of the jobs.
pub fn left_over(node: &PbsNode, local: &[LocalJob]) -> Result<Vec<(LocalJob, Mems)>> {
    let Some(hierarchy) = node.cgroups.as_ref().filter(|_| !local.is_empty()) else {
        return Ok(Vec::new());
    };
    let available = hierarchy.available(&node.settings.cgroup_parent)?.mems;
    let all: Mems = (machine::this_machine()?.nodes.iter())
        .filter(|node| node.usable && available.contains(node.id))
        .map(|node| node.id)
        .collect();
    let is_left_over = |job: &&LocalJob| {
        let is_confined = job.cgroup.is_some() && job.phase().is_settled();
        job.record.as_ref().is_some_and(|record| {
            is_confined
                && record.placement.cgroup.is_some()
                && !all.is_subset(&record.placement.layout.mems)
                && node.settings.for_queue(&record.run.description.queue).mems == MemoryNodes::All
        })
    };
    let fenced = local.iter().filter(is_left_over);
    Ok(fenced.map(|job| (job.clone(), all.clone())).collect())
}
