//! Finds a lower bound on a job's peak of memory.
//!
//! The kernel's own peak includes the file cache, so it is only an upper bound. No kernel counts a
//! peak without the cache, and we have no daemon to watch for it. So the job's use is sampled
//! whenever the mom calls us anyway, for a health check or a periodic hook. A sample also tells
//! where the job's pages are, which can't be seen any more once its processes have exited.

use std::time::Duration;

use anyhow::Result;

use crate::{
    LocalJob, Node, Phase,
    cgroup::{MemoryUsage, Usage},
    store::Record,
    sys::Deadline,
};

/// A sample is stored only if it exceeds the highest so far by more than 1/32.
const NOTABLE_PART: u64 = 32;
/// A job that has run for this long has been sampled a few times.
const SAMPLED_AFTER: Duration = Duration::from_secs(300);

/// Samples every running job, and stores each new high in the job's record. This never waits for
/// the lock. If the lock is busy, this fails, and the remaining jobs are not sampled.
pub fn take(node: &Node) -> Result<()> {
    for job in node
        .all()?
        .iter()
        .filter(|job| job.phase() == Phase::Running)
    {
        let highest = job
            .record
            .as_ref()
            .and_then(|record| record.memory_sampled)
            .unwrap_or(0);
        let usage = job.read_usage()?;
        if usage.memory.used > Some(highest + highest / NOTABLE_PART) {
            let sample = (usage.memory.used, remote_share(node, job, usage));
            node.change(job, Deadline::after(Duration::ZERO), |locked| {
                locked.amend_record(|record| (record.memory_sampled, record.remote_share) = sample)
            })?;
        }
    }
    Ok(())
}

/// The part of the job's memory that is now on other NUMA nodes than its CPUs.
pub fn remote_share(node: &Node, job: &LocalJob, usage: Usage) -> Option<f64> {
    let cpus = &job.record.as_ref()?.placement.layout.cpus;
    let by_node = job.read_memory_by_node(usage).ok()?;
    node.store.last_machine()?.remote_share(cpus, &by_node)
}

/// The most memory that the job has been seen to use, now or in an earlier sample.
pub fn highest(record: Option<&Record>, usage: MemoryUsage) -> Option<u64> {
    let sampled = record.and_then(|record| record.memory_sampled);
    sampled.max(usage.used).filter(|&bytes| bytes > 0)
}

/// A lower bound on the job's peak, in bytes. `now` is in nanoseconds since boot.
///
/// A short job has too few samples. So the kernel's peak less the job's file cache is used for it
/// too. That figure is not used for a long job. Such a job can have written and deleted large
/// files, whose cache would then be mistaken for its own memory.
pub fn peak_without_cache(record: Option<&Record>, usage: MemoryUsage, now: u64) -> Option<u64> {
    let is_well_sampled = record.is_some_and(|record| {
        let age = Duration::from_nanos(now.saturating_sub(record.run.began));
        record.memory_sampled.is_some() && age > SAMPLED_AFTER
    });
    let by_counters = usage.peak_less_cache.filter(|_| !is_well_sampled);
    highest(record, usage)
        .max(by_counters)
        .filter(|&bytes| bytes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counters_count_until_there_are_samples_enough_and_without_either_it_is_unknown() {
        for (by_counters, sampled, seconds, expected) in [
            (Some(200), None, 1000, Some(200)),
            (Some(200), Some(150), 10, Some(200)),
            (Some(200), Some(150), 1000, Some(150)),
            (Some(10), Some(150), 10, Some(150)),
            (None, Some(150), 10, Some(150)),
            (Some(0), None, 10, None),
        ] {
            let mut record = Record::new("", None, "", 0);
            record.memory_sampled = sampled;
            let usage = MemoryUsage {
                peak_less_cache: by_counters,
                used: Some(0),
                ..MemoryUsage::default()
            };
            let now = seconds * 1_000_000_000;
            assert_eq!(peak_without_cache(Some(&record), usage, now), expected);
        }
    }
}
