//! CPU time: how much a job has used, and who gets it when two jobs want one CPU. On v1 the cpuacct
//! controller counts it. On v2 every cgroup does, in `cpu.stat`.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Cgroup, Version, directory::counter};

/// The CPU time that processes have used in this cgroup, including processes that have exited.
pub(super) fn time(cgroup: &Cgroup) -> Result<Option<Duration>> {
    Ok(match cgroup.version {
        Version::V2 => counter(&cgroup.read("cpu.stat")?, "usage_usec").map(Duration::from_micros),
        _ => cgroup
            .read_number("cpuacct.usage")?
            .map(Duration::from_nanos),
    })
}

/// Gives a job the kernel's usual weight for each CPU that it owns, or the lowest weight if it owns
/// none. The kernel spreads a weight over all the CPUs that the job is busy on, so a job of 200 CPUs
/// with the usual weight would hardly outweigh the lowest.
///
/// Nothing happens while the cgroup lacks the cpu controller.
pub(super) fn set_weight(cgroup: &Cgroup, owned_cpus: usize) -> Result<()> {
    let (file, usual, lowest, highest) = match cgroup.version {
        Version::V2 => ("cpu.weight", 100, 1, 10_000),
        _ => ("cpu.shares", 1024, 2, 1 << 18),
    };
    let weight = (owned_cpus * usual).clamp(lowest, highest);
    cgroup.write_if_exists(file, &weight.to_string())?;
    let kept = cgroup.read_number(file)?;
    ensure!(
        kept.is_none_or(|kept| kept == weight as u64),
        "{} didn't keep its weight of {weight}",
        cgroup.path().display()
    );
    Ok(())
}

/// On v1, whether this cgroup has a CPU quota. Quotas belong to the cpu controller, which is usually
/// mounted together with cpuacct.
pub(super) fn has_a_quota(cgroup: &Cgroup) -> Result<bool> {
    Ok(!matches!(
        cgroup.read("cpu.cfs_quota_us")?.trim(),
        "" | "-1"
    ))
}
