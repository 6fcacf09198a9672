//! The fence of `mems = "local"`: how much memory is really free for one, and which running jobs are
//! still behind one that the settings no longer ask for.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::{
    lifecycle::{Jobs, LocalJob},
    machine::{self, Machine, meminfo::NodeMemory},
    placement::MemoryNodes,
    sets::Mems,
    settings::Settings,
};

/// By NUMA node, the bytes that are in use and that no request of `neighbours` covers. They are the
/// kernel's, daemons', files in tmpfs, and what jobs use beyond their requests.
///
/// Placement takes the requests off by itself, whether or not the jobs have touched that memory
/// yet. The use of a job that the kernel doesn't count is taken off twice, which errs towards a
/// wider fence.
pub fn memory_beyond_requests<'a>(
    machine: &Machine,
    neighbours: impl Iterator<Item = &'a LocalJob>,
) -> Result<BTreeMap<u32, u64>> {
    let mut in_use = BTreeMap::new();
    for node in machine.nodes.iter().filter(|node| node.usable) {
        if let Some(memory) = NodeMemory::read(node.id)? {
            in_use.insert(node.id, node.bytes.saturating_sub(memory.available()));
        }
    }
    for job in neighbours {
        let requested = job
            .record
            .as_ref()
            .map(|record| &record.placement.layout.memory);
        let Some(requested) = requested.filter(|by_node| !by_node.is_empty()) else {
            continue;
        };
        for (node, used) in job.read_memory_by_node(job.read_usage()?)? {
            let covered = used.min(requested.get(&node).copied().unwrap_or(0));
            (in_use.entry(node)).and_modify(|bytes| *bytes = bytes.saturating_sub(covered));
        }
    }
    Ok(in_use)
}

/// The jobs of `local` that have fewer memory nodes than `mems = "all"` would give them, each with
/// those nodes. Jobs that start later can fill such a job's nodes, and the kernel then kills one of
/// them.
pub fn left_over(
    jobs: &Jobs,
    settings: &Settings,
    local: &[LocalJob],
) -> Result<Vec<(LocalJob, Mems)>> {
    let Some(hierarchy) = jobs.hierarchy.as_ref().filter(|_| !local.is_empty()) else {
        return Ok(Vec::new());
    };
    let available = hierarchy.available(&jobs.parent_name)?.mems;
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
                && settings.for_queue(&record.run.description.queue).mems == MemoryNodes::All
        })
    };
    let fenced = local.iter().filter(is_left_over);
    Ok(fenced.map(|job| (job.clone(), all.clone())).collect())
}
