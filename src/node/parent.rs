//! What the jobs' parent has to give. A site can narrow it on purpose, as Torque does beside a boot
//! cpuset. But v1 also takes a CPU that goes offline from it for good, and that one has to be put back.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    Node,
    state::{self, Lock},
};
use crate::{
    cgroup::{Cpuset, Extent, Version},
    machine,
    placement::Mode,
    problem::Blame,
    sets::{Cpus, Mems},
};

const LAST_LOOK: &str = "parent.json";

#[derive(PartialEq, Serialize, Deserialize)]
struct LastLook {
    inode: Option<u64>,
    /// The CPUs that the site keeps from the parent.
    withheld: Cpus,
    /// The `plug_id` of each CPU that the parent had.
    plugged: BTreeMap<u32, u64>,
    mems_above: Mems,
}

/// Makes or mends it.
pub fn prepare(node: &Node, _: &Lock) -> Result<Extent> {
    let hierarchy = node.hierarchy()?;
    let given = hierarchy.prepare(&node.settings.cgroup_parent, node.deadline)?;
    if hierarchy.version == Version::V2 {
        return Ok(given);
    }
    let parent = hierarchy.parent(&node.settings.cgroup_parent);
    let (above, last) = (parent.above().effective()?, last_look(&parent));
    let wanted = due(&given, &above, last.as_ref());
    let known = last
        .as_ref()
        .map(|last| last.withheld.clone())
        .unwrap_or_default();
    let withheld = above.cpus.union(&known).without(&wanted.cpus);
    let is_as_before = |last: &LastLook| {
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
        state::remember(
            LAST_LOOK,
            &LastLook {
                inode: parent.inode(),
                withheld,
                plugged,
                mems_above: above.mems,
            },
        );
    }
    Ok(wanted)
}

/// Refuses a parent that lacks CPUs which jobs' slots stand for. It changes nothing.
pub fn check_against_reserved(node: &Node) -> Result<()> {
    let withheld = withheld(node)?;
    if withheld.is_empty() || node.settings.mode != Mode::Exact || node.mom.is_openpbs() {
        return Ok(());
    }
    // Slots past np are never given out.
    let np = node
        .server()
        .node(&node.settings.node_name()?)
        .ok()
        .and_then(|here| here.np);
    let map = node.slot_map(&machine::this_machine()?, false)?;
    if map
        .units
        .iter()
        .take(np.unwrap_or(usize::MAX))
        .all(|unit| !unit.intersects(&withheld))
    {
        return Ok(());
    }
    let (reserved, settings) = (
        withheld.union(&node.settings.reserved),
        node.settings.path.display(),
    );
    let parent = node.hierarchy()?.parent(&node.settings.cgroup_parent);
    let cause = format!(
        "the jobs' parent cpuset lacks CPUs {withheld}, so jobs on their slots can't start"
    );
    let cure = format!(
        "set reserved = \"{reserved}\" in {settings}, and lower np to match; \
         or, if it lost them by their going offline, add them to the CPUs of {}",
        parent.path().display()
    );
    Err(Blame::Node.error(cause, cure))
}

/// The CPUs that are online and not reserved, and that `prepare` wouldn't give.
pub fn withheld(node: &Node) -> Result<Cpus> {
    let Some(hierarchy) = &node.hierarchy else {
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
        last_look(&parent).as_ref(),
    );
    Ok(machine::online_cpus()?
        .without(&wanted.cpus)
        .without(&node.settings.reserved))
}

fn last_look(parent: &Cpuset) -> Option<LastLook> {
    state::recall(LAST_LOOK).filter(|last: &LastLook| last.inode == parent.inode())
}

/// What it has, and what has come online since the last look. At the first, it is as the site wants it.
fn due(given: &Extent, above: &Extent, last: Option<&LastLook>) -> Extent {
    let Some(last) = last else {
        return given.clone();
    };
    let missing = above.cpus.without(&given.cpus).without(&last.withheld);
    let was_offline = |cpu: &u32| last.plugged.get(cpu) != Some(&machine::plug_id(*cpu));
    Extent {
        cpus: given
            .cpus
            .iter()
            .chain(missing.iter().filter(was_offline))
            .collect(),
        mems: given.mems.union(&above.mems.without(&last.mems_above)),
    }
}
