//! The least that a job has held at its peak.
//!
//! The kernel's own peak includes the file cache, so it is only an upper bound. No kernel counts a
//! peak without the cache, and there is no daemon to watch one. So the lower bound comes from
//! samples, which are taken by calls that come anyway.

use std::time::Duration;

use anyhow::Result;

use crate::{Node, Phase, cgroup::MemoryUsage, store::Record, sys::Deadline};

/// A smaller part of a job's use is not worth a write.
const NOTABLE_PART: u64 = 32;
/// A job that has run for this long has been sampled a few times.
const SAMPLED_AFTER: Duration = Duration::from_secs(300);

/// It waits for nobody: a held lock only costs a sample.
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
        let used = job.read_usage()?.memory.used;
        if used > Some(highest + highest / NOTABLE_PART) {
            node.change(job, Deadline::after(Duration::ZERO), |locked| {
                locked.amend_record(|record| record.memory_sampled = used)
            })?;
        }
    }
    Ok(())
}

/// The most that the job has been seen to hold, now or earlier.
pub fn highest(record: Option<&Record>, usage: MemoryUsage) -> Option<u64> {
    let sampled = record.and_then(|record| record.memory_sampled);
    sampled.max(usage.used).filter(|&bytes| bytes > 0)
}

/// `now` is in nanoseconds since boot.
///
/// A short job has too few samples, so the kernel's counters are used for it too. They are not used
/// for a long job, which can have made and deleted large files without leaving a sign in them.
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
