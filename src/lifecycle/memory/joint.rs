//! The limit on all jobs together, which keeps `reserved_memory` for the system.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::{
    cgroup::{Cgroup, Controller, memory},
    lifecycle::Jobs,
    problem::ErrorKind,
    sys::{Deadline, background::Background, syslog},
    text::size,
};

/// Whether the parent's limit is ours. One that the site has set there stays.
const IS_SET: &str = "joint-limit.json";

const TURN: &str = "joint-limit.lock";
/// How long a start waits for the kernel to take the limit.
const PATIENCE: Duration = Duration::from_secs(2);

/// Sets or lifts the limit. `capacity` is what is left for jobs after `reserved`. The caller must
/// not hold the lock.
pub(in crate::lifecycle) fn keep(jobs: &Jobs, capacity: u64, reserved: u64) -> Result<()> {
    let is_set = jobs.store.recall(IS_SET).unwrap_or(false);
    let Some(parent) = (is_set || reserved > 0).then(|| parent(jobs)).flatten() else {
        return Ok(());
    };
    // Files that ended jobs have left would use the limit up for good, while the node has room.
    let wanted =
        (reserved > 0).then(|| anyhow::Ok(capacity + left_by_ended_jobs(jobs)?.min(reserved / 2)));
    let wanted = wanted.transpose()?;
    if is_set == wanted.is_some() && memory::has_joint_limit(&parent, wanted)? {
        return Ok(());
    }
    let (used, is_lower) = (memory::unreclaimable(&parent)?, |bytes| {
        anyhow::Ok(memory::limit(&parent)?.is_none_or(|limit| bytes < limit.bytes))
    });
    if let Some(bytes) = wanted.filter(|&bytes| bytes <= used)
        && is_lower(bytes)?
    {
        syslog::warning(&format!(
            "reserved_memory is not in force yet, since jobs use {} and would be left {}",
            size(used),
            size(bytes)
        ));
        return Ok(());
    }
    let setter = Background::start(None, || {
        if let Err(error) = set(jobs, &parent, wanted) {
            syslog::warning(&format!("reserved_memory is not in force yet: {error:#}"));
        }
    })?;
    if setter.wait(Deadline::after(PATIENCE))
        && wanted.is_some()
        && memory::limit(&parent)?.is_none()
    {
        return Err(ErrorKind::Node.error(
            format!(
                "reserved_memory can't be set on {}",
                parent.path().display()
            ),
            "see why in journalctl -t cpusetctl, or remove reserved_memory",
        ));
    }
    Ok(())
}

/// The mark comes before our limit and goes after it. A call that is killed in between must not leave
/// a limit that passes for the site's, and so stays for good.
fn set(jobs: &Jobs, parent: &Cgroup, wanted: Option<u64>) -> Result<()> {
    let turn = jobs.store.take_turn(TURN, Deadline::after(2 * PATIENCE))?;
    let _turn = turn.context("the kernel is still busy with an earlier change")?;
    jobs.store.remember(IS_SET, &true);
    ensure!(
        jobs.store.recall(IS_SET) == Some(true),
        "/run is full or read-only"
    );
    memory::set_joint_limit(parent, wanted)?;
    if wanted.is_none() {
        jobs.store.remember(IS_SET, &false);
    }
    Ok(())
}

/// The bytes in tmpfs and shared memory that are charged to the jobs' parent, and to no job in it.
pub fn left_by_ended_jobs(jobs: &Jobs) -> Result<u64> {
    let Some(parent) = parent(jobs) else {
        return Ok(0);
    };
    let shared = |cgroup: &Cgroup| anyhow::Ok(memory::usage(cgroup)?.shared.unwrap_or(0));
    let mut left = shared(&parent)?;
    if left > 0 {
        for name in parent.child_names()? {
            left = left.saturating_sub(shared(&parent.child(name))?);
        }
    }
    Ok(left)
}

/// The lowest limit that the site has set on the jobs' parent or above it, and where.
pub fn sites_limit(jobs: &Jobs) -> Result<Option<(u64, Cgroup)>> {
    let is_ours = jobs.store.recall(IS_SET).unwrap_or(false);
    let above = |cgroup: &Cgroup| cgroup.name.parent().map(|_| cgroup.above());
    let mut limits = Vec::new();
    for cgroup in std::iter::successors(parent(jobs), above).skip(is_ours.into()) {
        limits.extend(memory::limit(&cgroup)?.map(|limit| (limit.bytes, cgroup)));
    }
    Ok(limits.into_iter().min_by_key(|&(bytes, _)| bytes))
}

pub fn parent(jobs: &Jobs) -> Option<Cgroup> {
    jobs.hierarchy
        .as_ref()?
        .beside(&jobs.parent()?, Controller::Memory)
}
