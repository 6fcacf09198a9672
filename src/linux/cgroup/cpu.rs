//! CPU time: v1's cpuacct controller, and on v2 a file that every cgroup has.

use std::time::Duration;

use anyhow::Result;

use super::{Cgroup, Version, directory::counter};

/// Of all the processes that have ever been in it.
pub(super) fn time(cgroup: &Cgroup) -> Result<Option<Duration>> {
    Ok(match cgroup.version {
        Version::V2 => counter(&cgroup.read("cpu.stat")?, "usage_usec").map(Duration::from_micros),
        _ => cgroup
            .read_number("cpuacct.usage")?
            .map(Duration::from_nanos),
    })
}

/// On v1, where cpuacct mostly shares its hierarchy with the controller that sets quotas.
pub(super) fn has_a_quota(cgroup: &Cgroup) -> Result<bool> {
    Ok(!matches!(
        cgroup.read("cpu.cfs_quota_us")?.trim(),
        "" | "-1"
    ))
}
