//! A job's peak without the page cache, which no kernel counts. There is no daemon to watch it, so
//! it is estimated from the samples of calls that come anyway.

use std::time::Duration;

use anyhow::Result;

use crate::{
    cgroup::MemoryUsage,
    lifecycle::{Jobs, Phase},
    store::Record,
    sys::Deadline,
};

/// A smaller part of a job's use is not worth a write.
const NOTABLE_PART: u64 = 32;

/// It waits for nobody: a held lock only costs a sample.
pub fn take(jobs: &Jobs) -> Result<()> {
    for job in jobs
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
            jobs.change(job, Deadline::after(Duration::ZERO), |locked| {
                locked.amend_record(|record| record.memory_sampled = used)
            })?;
        }
    }
    Ok(())
}

/// The cache that a job has filled mostly stays when its processes have gone, so the peak less that
/// is what they had.
pub fn peak_without_cache(record: Option<&Record>, usage: MemoryUsage) -> Option<u64> {
    let by_difference = usage
        .peak
        .zip(usage.cache)
        .map(|(peak, cache)| peak.saturating_sub(cache));
    let sampled = record.and_then(|record| record.memory_sampled);
    by_difference
        .max(sampled)
        .max(usage.used)
        .filter(|&bytes| bytes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_sign_counts_and_without_any_the_peak_is_unknown() {
        for (peak, cache, sampled, expected) in [
            (Some(300), Some(100), None, Some(200)),
            (Some(300), Some(290), Some(150), Some(150)),
            (None, Some(100), Some(150), Some(150)),
            (None, Some(100), None, None),
        ] {
            let record = Record {
                memory_sampled: sampled,
                ..Record::new("", None, "", 0)
            };
            let usage = MemoryUsage {
                peak,
                cache,
                used: Some(0),
                ..MemoryUsage::default()
            };
            assert_eq!(peak_without_cache(Some(&record), usage), expected);
        }
    }
}
