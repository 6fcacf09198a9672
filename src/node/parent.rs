//! What the jobs' parent has to give. A site can narrow it on purpose, as Torque does beside a boot
//! cpuset. But v1 also takes a CPU that goes offline from it for good, and that one has to be put
//! back.

use anyhow::Result;

use super::{Node, gate::Gate};
use crate::{
    cgroup::{Cgroup, CpusAndMems},
    machine,
    sets::Cpus,
    store::{ParentAsSeen, Store},
    sys::Deadline,
};

/// Makes or mends the parent, and returns what jobs may use. It needs the lock.
pub fn prepare(node: &Node, gate: &Gate, deadline: Deadline) -> Result<CpusAndMems> {
    let hierarchy = node.hierarchy()?;
    let given = hierarchy.prepare(&node.settings.cgroup_parent, deadline)?;
    if !hierarchy.loses_offline_cpus() {
        return Ok(given);
    }
    let parent = hierarchy.parent(&node.settings.cgroup_parent);
    let (above, last) = (parent.above().effective()?, last_look(&node.store, &parent));
    let wanted = due(&given, &above, last.as_ref());
    let known = last
        .as_ref()
        .map(|last| last.withheld.clone())
        .unwrap_or_default();
    let withheld = above.cpus.union(&known).without(&wanted.cpus);
    let is_as_before = |last: &ParentAsSeen| {
        last.mems_above == above.mems
            && last.withheld == withheld
            && last.plugged.keys().copied().eq(given.cpus.iter())
    };
    if wanted != given || !last.as_ref().is_some_and(is_as_before) {
        parent.set(&wanted)?;
        let plugged = wanted
            .cpus
            .iter()
            .map(|cpu| (cpu, machine::plug_id(cpu)))
            .collect();
        let seen = ParentAsSeen {
            inode: parent.inode(),
            withheld,
            plugged,
            mems_above: above.mems,
        };
        // Without this note a start still works, but a CPU that comes back is not noticed.
        let _ = gate.amend_facts(|facts| facts.parent = Some(seen));
    }
    Ok(wanted)
}

/// The CPUs that are online and not reserved, and that `prepare` wouldn't give.
pub fn withheld(node: &Node, reserved: &Cpus) -> Result<Cpus> {
    let Some(hierarchy) = &node.cgroups else {
        return Ok(Cpus::default());
    };
    let parent = hierarchy.parent(&node.settings.cgroup_parent);
    let given = hierarchy.available(&node.settings.cgroup_parent)?;
    if given.is_unset() {
        return Ok(Cpus::default());
    }
    let wanted = due(
        &given,
        &parent.above().effective()?,
        last_look(&node.store, &parent).as_ref(),
    );
    Ok(machine::online_cpus()?
        .without(&wanted.cpus)
        .without(reserved))
}

fn last_look(store: &Store, parent: &Cgroup) -> Option<ParentAsSeen> {
    store
        .facts()
        .parent
        .filter(|last: &ParentAsSeen| last.inode == parent.inode())
}

/// What the parent should have: what it has, and what has come online since the last look. At the
/// first look it is taken to be as the site wants it.
fn due(given: &CpusAndMems, above: &CpusAndMems, last: Option<&ParentAsSeen>) -> CpusAndMems {
    let Some(last) = last else {
        return given.clone();
    };
    let missing = above.cpus.without(&given.cpus).without(&last.withheld);
    let was_offline = |cpu: &u32| last.plugged.get(cpu) != Some(&machine::plug_id(*cpu));
    CpusAndMems {
        cpus: given
            .cpus
            .iter()
            .chain(missing.iter().filter(was_offline))
            .collect(),
        mems: given.mems.union(&above.mems.without(&last.mems_above)),
    }
}
