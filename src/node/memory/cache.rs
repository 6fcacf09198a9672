//! Drops an ended job's file cache, if that cache fills too much of a NUMA node.
//!
//! When a NUMA node is full of cache, the kernel gives a process memory from another node rather
//! than drop the cache. So the next job on those CPUs would have slow, remote memory for its whole
//! run.

use anyhow::Result;
use cpusetctl_settings::Settings;

use crate::{
    Node,
    cgroup::{Controller, JobCgroup, MemoryUsage},
    gate::LockedJob,
    machine::meminfo::NodeMemory,
    store::Record,
    sys::{Deadline, background::Background, process::Identity, syslog},
};

/// A smaller cache always stays.
const NOTABLE_BYTES: u64 = 4 << 20;

/// How long an end waits for the cache to be dropped. The end needs the rest of its time to remove
/// the job.
pub fn patience(settings: &Settings, deadline: Deadline) -> Deadline {
    Deadline::after(settings.kill_timeout.min(deadline.left()) / 2)
}

/// Starts the *reclaimer*, a child process that drops the job's cache until `deadline`. Returns
/// `None` if the cache may stay. The caller has killed the job's processes. A failure is only
/// logged, since the job has to end anyway.
pub fn start_dropping(
    node: &Node,
    locked: &LockedJob,
    usage: MemoryUsage,
    deadline: Deadline,
) -> Option<Background> {
    let job = &locked.job;
    let warn = |error: anyhow::Error| {
        syslog::warning(&format!("job {}: its file cache stays: {error:#}", job.id));
    };
    // The memory cgroup has to be ours, and an earlier attempt must not have left its reclaimer in
    // the record.
    let is_ours = |record: &Record| {
        record.run.controllers.contains(&Controller::Memory)
            && record.state.cache_reclaimer().is_none()
    };
    let cgroup = (job.cgroup.as_ref()).filter(|_| job.record.as_ref().is_some_and(is_ours))?;
    let cache = usage.cache.filter(|&bytes| bytes >= NOTABLE_BYTES)?;
    // The job is empty, so any pages that are still mapped are used by other processes. The kernel
    // can't be told to spare only those pages. So if they are many, the whole cache stays.
    let is_in_use = cgroup.mapped_bytes().map_err(warn).ok()? > cache / 4;
    if is_in_use || !crowds_any_node(node, cgroup, cache).map_err(warn).ok()? {
        return None;
    }
    let reclaim = || cgroup.drop_cache(deadline).unwrap_or_else(warn);
    let reclaimer = Background::start(None, reclaim).map_err(warn).ok()?;
    // On v1 the reclaimer renames the memory cgroup, and so is not in the way of the job's removal.
    let blocking = Identity::of(reclaimer.pid).filter(|_| !cgroup.can_set_memory_aside());
    let _ = locked.amend_record(|record| record.state = record.state.ending(blocking));
    Some(reclaimer)
}

/// Whether the job's cgroup has to stay because the reclaimer is still writing to it. Removing the
/// cgroup would wait for that write, and would block changes to every other cgroup on the host
/// meanwhile.
pub fn blocks_removal(record: &Record) -> bool {
    record
        .state
        .cache_reclaimer()
        .is_some_and(Identity::is_alive)
}

fn crowds_any_node(node: &Node, cgroup: &JobCgroup, cache: u64) -> Result<bool> {
    let machine = node.store.machine()?;
    let nodes: Vec<_> = machine.ordinary_nodes().collect();
    // On a machine with one NUMA node, no memory is remote.
    if nodes.len() < 2 {
        return Ok(false);
    }
    let by_node = cgroup.cache_by_node(cache)?;
    for node in nodes {
        if let Some(&jobs_cache) = by_node.get(&node.id)
            && let Some(memory) = NodeMemory::read(node.id)?
            && crowds(jobs_cache, memory.file_cache, node.bytes)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether the job's cache takes too much of a NUMA node. All three figures are bytes on that node.
///
/// Up to a tenth of the node may stay, so that the members of a job array can share their input
/// files. But many small caches add up. So once all cache together takes half of the node, only a
/// two-hundredth may stay.
fn crowds(jobs_cache: u64, all_cache: u64, size: u64) -> bool {
    let part_that_may_stay = if all_cache > size / 2 { 200 } else { 10 };
    jobs_cache > size / part_that_may_stay
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_small_cache_stays_unless_the_node_is_full_of_cache_already() {
        for (jobs_cache, all_cache, crowds) in [
            (90, 400, false),
            (110, 110, true),
            (90, 600, true),
            (4, 900, false),
        ] {
            assert_eq!(super::crowds(jobs_cache, all_cache, 1000), crowds);
        }
    }
}
