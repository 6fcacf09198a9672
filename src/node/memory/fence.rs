//! The fence of `mems = "local"`: how much memory is really free for one.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::{
    LocalJob,
    machine::{Machine, meminfo::NodeMemory},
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
