//! Keeps memory nodes from killing a job that stays within its request, and tells a job that was
//! killed.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{Habits, LocalJob, gate::LockedJob};
use crate::{
    machine::{Machine, meminfo},
    placement::Layout,
    sets::Mems,
    store::{Record, Store},
    sys::{oom, syslog},
    text::printable,
};

/// By NUMA node, the bytes that were in use when it last had no job.
const IDLE_USE: &str = "memory.json";

/// By NUMA node, the bytes in use that no job was promised: the kernel's, daemons', and those of
/// jobs that state none. Jobs may not have touched theirs yet, so it is at least what the idle node
/// had.
pub fn held_by_others(
    store: &Store,
    machine: &Machine,
    layouts: &[&Layout],
) -> Result<BTreeMap<u32, u64>> {
    let mut idle: BTreeMap<u32, u64> = store.recall(IDLE_USE).unwrap_or_default();
    let mut held = BTreeMap::new();
    for node in machine
        .nodes
        .iter()
        .filter(|node| node.usable)
        .map(|node| node.id)
    {
        let used = meminfo::unreclaimable(node)?;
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
    store.remember(IDLE_USE, &idle);
    Ok(held)
}

/// Gives a running job more memory nodes, because of one that is starting.
pub(super) fn widen(locked: &LockedJob, mems: &Mems) -> Result<()> {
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

/// Logs that the kernel has killed processes of the job for memory, and returns the line for its
/// owner.
pub fn report_kills(job: &LocalJob, habits: Habits) -> Option<String> {
    let record = job.record.as_ref()?;
    let mut victims = oom::victims_since(record.oom_kills_before?);
    victims.retain(|victim| {
        Some(victim.uid) == record.uid && Some(victim.oom_score_adj) == record.oom_score_adj
    });
    let first = victims.pop()?;
    let others = if victims.is_empty() {
        String::new()
    } else {
        format!(" and {} more", victims.len())
    };
    let line = format!(
        "job {}: the kernel killed its process {} ({}){others} on {} for lack of memory. {}",
        job.id,
        first.pid,
        printable(&first.name),
        record.host,
        advice(record, habits.memory_option),
    );
    syslog::warning(&line);
    Some(format!("cpusetctl: {line}"))
}

fn advice(record: &Record, memory_option: &str) -> String {
    let asked = match record.layout.promised() >> 20 {
        0 => "no memory".to_owned(),
        megabytes => format!("{megabytes}mb"),
    };

    format!(
        "It asked for {asked} there, and had memory nodes {}. Ask for all that it needs with {memory_option}",
        record.layout.mems
    )
}
