//! Gives an ended job's file cache back, where it would crowd a NUMA node.
//!
//! The kernel takes a page from another node before it drops cache from the local one. So the next
//! job on those CPUs would get remote memory for its whole run.

use anyhow::Result;

use crate::{
    Node,
    cgroup::{Controller, JobCgroup, MemoryUsage},
    gate::LockedJob,
    machine::meminfo::NodeMemory,
    settings::Settings,
    store::Record,
    sys::{Deadline, background::Background, process::Identity, syslog},
};

/// Less than this is worth no look at the nodes.
const NOTABLE_BYTES: u64 = 4 << 20;

/// How long an end waits for the cache to go. The rest of its time is for removing the job.
pub fn patience(settings: &Settings, deadline: Deadline) -> Deadline {
    Deadline::after(settings.kill_timeout.min(deadline.left()) / 2)
}

/// Starts a child that gives the cache back until `deadline`, if that is called for. The job's
/// processes are gone. The job ends whether or not this works.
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
    let is_ours = |record: &Record| {
        record.run.controllers.contains(&Controller::Memory)
            && record.state.cache_reclaimer().is_none()
    };
    let cgroup = (job.cgroup.as_ref()).filter(|_| job.record.as_ref().is_some_and(is_ours))?;
    let cache = usage.cache.filter(|&bytes| bytes >= NOTABLE_BYTES)?;
    // The kernel can't be told to spare mapped pages, so a cache that others work in stays whole.
    let is_in_use = cgroup.mapped_bytes().map_err(warn).ok()? > cache / 4;
    if is_in_use || !crowds_any_node(node, cgroup, cache).map_err(warn).ok()? {
        return None;
    }
    let reclaim = || cgroup.drop_cache(deadline).unwrap_or_else(warn);
    let reclaimer = Background::start(None, reclaim).map_err(warn).ok()?;
    let blocking = Identity::of(reclaimer.pid).filter(|_| !cgroup.can_set_memory_aside());
    let _ = locked.amend_record(|record| record.state = record.state.ending(blocking));
    Some(reclaimer)
}

/// Removing a cgroup waits for any write to its files, and holds up every cgroup of the host
/// meanwhile. So the job's cgroup has to stay for as long as that child writes to it.
pub fn blocks_removal(record: &Record) -> bool {
    record
        .state
        .cache_reclaimer()
        .is_some_and(Identity::is_alive)
}

fn crowds_any_node(node: &Node, cgroup: &JobCgroup, cache: u64) -> Result<bool> {
    let mut nodes = node.store.machine()?.nodes;
    nodes.retain(|node| node.usable && !node.is_gpu);
    // With one node, no page is remote.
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

/// A small cache stays, so that an array's members share their input. But many small ones add up, so
/// once cache takes half of the node, only a tiny one stays. All are bytes on one NUMA node.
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
