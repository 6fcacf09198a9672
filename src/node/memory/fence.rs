//! Finds out how much memory is really free on each NUMA node. With `mems = "local"`, a job's fence
//! has to contain enough free memory for the job's request.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::{
    LocalJob,
    machine::{Machine, meminfo::NodeMemory},
};

/// For each NUMA node, the bytes in use that no neighbour's request accounts for. They belong to
/// the kernel, to daemons, to files in tmpfs, or to jobs that use more than they asked for.
///
/// The neighbours' requests are left out because placement subtracts them itself, whether or not
/// that memory is in use yet. If the kernel doesn't count a neighbour's use, that use is subtracted
/// twice. This error can only make the fence wider.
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
