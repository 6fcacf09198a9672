//! The joint limit: a memory limit on the parent, and so on all jobs together. It keeps
//! `reserved_memory` free for the system.

use std::time::Duration;

use anyhow::{Context, Result};
use cpusetctl_linux::{problem::ErrorKind, text::size};

use crate::{
    Node,
    cgroup::{Cgroup, Controller, memory},
    store::Turn,
    sys::{Deadline, background::Background, syslog},
};

/// How long a start waits for the kernel to accept the limit.
const PATIENCE: Duration = Duration::from_secs(2);

/// Sets the joint limit, or lifts it if `reserved` is now 0. `capacity` is the node's memory less
/// `reserved`. The caller must not hold the lock.
pub(crate) fn set_or_lift(node: &Node, capacity: u64, reserved: u64) -> Result<()> {
    let is_set = node.store.facts().joint_limit_is_ours;
    let Some(parent) = (is_set || reserved > 0).then(|| parent(node)).flatten() else {
        return Ok(());
    };
    // Files that ended jobs have left in tmpfs still count against the limit. They would take that
    // memory from all later jobs, so the limit is raised by their size. At least half of the
    // reserve is always kept.
    let wanted =
        (reserved > 0).then(|| anyhow::Ok(capacity + left_by_ended_jobs(node)?.min(reserved / 2)));
    let wanted = wanted.transpose()?;
    if is_set == wanted.is_some() && memory::has_joint_limit(&parent, wanted)? {
        return Ok(());
    }
    let (used, is_lower) = (memory::unreclaimable(&parent)?, |bytes| {
        anyhow::Ok(memory::limit(&parent)?.is_none_or(|limit| bytes < limit.bytes))
    });
    // Lowering the limit below what jobs use now would make the kernel kill one of them. A later
    // start tries again.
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
    // The kernel frees memory before it accepts a lower limit, which can hang. So a child process
    // writes the limit.
    let setter = Background::start(None, || {
        if let Err(error) = write_limit(node, &parent, wanted) {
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

/// Writes the limit, and keeps the fact `has_joint_limit` in step.
///
/// That fact is set before the limit is written, and cleared after the limit is lifted. Otherwise a
/// call that is killed in between could leave a limit that looks like the site's own, and we would
/// never lift it.
fn write_limit(node: &Node, parent: &Cgroup, wanted: Option<u64>) -> Result<()> {
    let turn = node
        .store
        .take_turn(Turn::JointLimit, Deadline::after(2 * PATIENCE))?;
    let _turn = turn.context("the kernel is still busy with an earlier change")?;
    let mark = |is_ours| {
        let gate = node.lock(Deadline::after(PATIENCE))?;
        gate.amend_facts(|facts| facts.joint_limit_is_ours = is_ours)
    };
    mark(true)?;
    memory::set_joint_limit(parent, wanted)?;
    if wanted.is_none() {
        mark(false)?;
    }
    Ok(())
}

/// The bytes that ended jobs have left in tmpfs and shared memory. The kernel charges them to the
/// parent, but to no job in it.
pub fn left_by_ended_jobs(node: &Node) -> Result<u64> {
    let Some(parent) = parent(node) else {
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

/// The parent's memory cgroup.
pub fn parent(node: &Node) -> Option<Cgroup> {
    node.cgroups
        .as_ref()?
        .controller_cgroup(&node.parent()?, Controller::Memory)
}
