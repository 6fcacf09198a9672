//! The pids controller: a limit on the number of a cgroup's processes and threads.
//!
//! At the limit the kernel refuses to fork, and to start a thread. It kills nothing, and a process
//! can still be moved in.

use anyhow::{Result, ensure};

use super::{Cgroup, directory::counter};

const MAX: &str = "pids.max";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProcessLimit {
    /// The most processes and threads. It is 0 once the job's end has called `stop_forks`.
    pub max: u64,
    /// How many new processes and threads the limit has refused. `None` if the kernel doesn't count.
    pub refused: Option<u64>,
}

/// Sets a job's limit and reads it back.
pub(super) fn set_limit(cgroup: &Cgroup, max: u32) -> Result<()> {
    cgroup.write(MAX, &max.to_string())?;
    ensure!(
        cgroup.read_number(MAX)? == Some(max.into()),
        "{} didn't keep its limit of {max} processes",
        cgroup.path().display()
    );
    Ok(())
}

/// `None` if the cgroup has no limit.
pub(super) fn limit(cgroup: &Cgroup) -> Result<Option<ProcessLimit>> {
    let Some(max) = cgroup.read_number(MAX)?.filter(|&max| max != u64::MAX) else {
        return Ok(None);
    };
    let counted = counter(&cgroup.read("pids.events")?, "max");
    let refused = refused_by_own_limit(counted, cgroup.read_number("pids.peak")?, max);
    Ok(Some(ProcessLimit { max, refused }))
}

/// Many kernels also count the forks that a limit further up has refused. A `peak` below the cgroup's
/// own limit shows that all were of that kind.
fn refused_by_own_limit(counted: Option<u64>, peak: Option<u64>, max: u64) -> Option<u64> {
    counted.map(|count| {
        if peak.is_some_and(|peak| peak < max) {
            0
        } else {
            count
        }
    })
}

/// Lets a job that has met its limit start no more processes. Otherwise a fork bomb would take the
/// place of each process that we kill. Any other job keeps its limit, so that its count of refusals
/// stays 0.
pub(super) fn stop_forks(cgroup: &Cgroup) -> Result<()> {
    match limit(cgroup)? {
        Some(limit) if limit.max > 0 && limit.refused != Some(0) => set_limit(cgroup, 0),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_job_that_never_reached_its_limit_was_refused_by_another() {
        for (counted, peak, expected) in [
            (Some(7), Some(100), Some(7)),
            (Some(7), Some(99), Some(0)),
            (Some(7), None, Some(7)),
            (None, None, None),
        ] {
            assert_eq!(super::refused_by_own_limit(counted, peak, 100), expected);
        }
    }
}
