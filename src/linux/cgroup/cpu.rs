//! CPU time. On v1 the cpuacct controller counts it. On v2 every cgroup does, in `cpu.stat`.

use std::time::Duration;

use anyhow::Result;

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

/// On v1, whether this cpuacct cgroup has a CPU quota. Quotas belong to the cpu controller, which
/// is usually mounted together with cpuacct.
pub(super) fn has_a_quota(cgroup: &Cgroup) -> Result<bool> {
    Ok(!matches!(
        cgroup.read("cpu.cfs_quota_us")?.trim(),
        "" | "-1"
    ))
}
