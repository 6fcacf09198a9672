//! Keeps memory nodes from killing a job that stays within its request.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::{
    lifecycle::{
        Jobs,
        gate::{Gate, LockedJob},
        parent,
    },
    machine::{Machine, meminfo},
    placement::{self, Layout},
    sets::Mems,
    store::Store,
    sys::{Deadline, syslog},
};

/// By NUMA node, the bytes that were in use when it last had no job.
const IDLE_USE: &str = "memory.json";
/// A finer figure would differ at every start.
const STEP: u64 = 1 << 20;

/// By NUMA node, the bytes in use that no job was promised: the kernel's, daemons', and those of
/// jobs that state none. Jobs may not have touched theirs yet, so it is at least what the idle node
/// had.
pub fn held_by_others(
    store: &Store,
    machine: &Machine,
    layouts: &[&Layout],
) -> Result<BTreeMap<u32, u64>> {
    let kept: BTreeMap<u32, u64> = store.recall(IDLE_USE).unwrap_or_default();
    let (mut idle, mut held) = (kept.clone(), BTreeMap::new());
    for node in machine
        .nodes
        .iter()
        .filter(|node| node.usable)
        .map(|node| node.id)
    {
        let used = meminfo::unreclaimable(node)?.next_multiple_of(STEP);
        let here = layouts.iter().filter(|layout| layout.mems.contains(node));
        let promised = here
            .map(|layout| layout.promised())
            .reduce(u64::saturating_add);
        let least = idle.entry(node).or_default();
        *least = if promised.is_none() {
            used
        } else {
            used.min(*least)
        };
        held.insert(node, used.saturating_sub(promised.unwrap_or(0)).max(*least));
    }
    if idle != kept {
        store.remember(IDLE_USE, &idle);
    }
    Ok(held)
}

/// Gives more memory nodes to each job that needs them, now that one has been promised more.
pub(in crate::lifecycle) fn widen_all(jobs: &Jobs, gate: &Gate, deadline: Deadline) -> Result<()> {
    let (mut machine, available) = (
        jobs.store.machine()?,
        parent::prepare(jobs, gate, deadline)?,
    );
    machine.restrict(&available.cpus, &available.mems);
    let holders = jobs.holders()?;
    let layouts: Vec<_> = holders.iter().map(|holder| &holder.layout).collect();
    machine.set_aside(&held_by_others(&jobs.store, &machine, &layouts)?);
    for (index, mems) in placement::widen(&machine, &layouts) {
        widen(&gate.read_locked(&holders[index].name.parse()?)?, &mems)?;
    }
    Ok(())
}

/// Gives a running job more memory nodes, because others can fill its own.
pub(in crate::lifecycle) fn widen(locked: &LockedJob, mems: &Mems) -> Result<()> {
    let job = &locked.job;
    let (Some(cgroup), Some(mut record)) = (&job.cgroup, job.record.clone()) else {
        return Ok(());
    };
    record.layout.mems = mems.clone();
    locked.write_record(&record)?;
    cgroup.add_mems(mems)?;
    syslog::info(&format!(
        "job {}: widened to mems {mems}, since other jobs can fill its own",
        job.id
    ));
    Ok(())
}
