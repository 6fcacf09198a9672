//! Prepares the parent: the cpuset that contains all jobs' cpusets.

use anyhow::Result;

use crate::{
    Node,
    cgroup::{Cgroup, CpusAndMems, ParentAsSeen},
    gate::Gate,
    sys::Deadline,
};

/// Makes the parent if it is missing, and returns the CPUs and memory nodes that jobs may use.
pub fn prepare(node: &Node, gate: &Gate, deadline: Deadline) -> Result<CpusAndMems> {
    let (hierarchy, name) = (node.hierarchy()?, &node.settings.cgroup_parent);
    let given = hierarchy.prepare(name, deadline)?;
    if !hierarchy.loses_offline_cpus() {
        return Ok(given);
    }
    restore_returned_cpus(node, gate, &hierarchy.parent(name), given)
}

/// Cgroup v1 takes a CPU that goes offline out of the parent for good. This puts such a CPU back
/// once it is online again. `given` is what the parent has now.
fn restore_returned_cpus(
    node: &Node,
    gate: &Gate,
    parent: &Cgroup,
    given: CpusAndMems,
) -> Result<CpusAndMems> {
    let above = parent.above().effective()?;
    let last = node.store.facts().parent;
    let last = last.filter(|last| last.inode == parent.inode());
    let wanted = match &last {
        Some(last) => last.with_returned(&given, &above),
        // A parent that we see for the first time is taken to be as the site wants it.
        None => given.clone(),
    };
    let is_as_noted = |last: &ParentAsSeen| last.is_current(&given, &above);
    if wanted != given || !last.as_ref().is_some_and(is_as_noted) {
        parent.set(&wanted)?;
        let seen = ParentAsSeen::new(parent.inode(), &wanted.cpus, &above, last.as_ref());
        // Without this note a start still works, but a CPU that comes back is not noticed.
        let _ = gate.amend_facts(|facts| facts.parent = Some(seen));
    }
    Ok(wanted)
}
