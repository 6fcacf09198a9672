//! What the jobs' parent has to give. A site can narrow it on purpose, as Torque does beside a boot
//! cpuset. But v1 also takes a CPU that goes offline from it for good, and that one has to be put
//! back.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Jobs, Mom, gate::Gate};
use crate::{
    cgroup::{Cgroup, CpusAndMems, Version},
    machine,
    placement::Mode,
    problem::ErrorKind,
    sets::{Cpus, Mems},
    settings::Settings,
    store::Store,
    sys::Deadline,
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

/// Makes or mends the parent, and returns what jobs may use. It needs the lock.
pub(super) fn prepare(jobs: &Jobs, _: &Gate, deadline: Deadline) -> Result<CpusAndMems> {
    let hierarchy = jobs.hierarchy()?;
    let given = hierarchy.prepare(&jobs.parent_name, deadline)?;
    if hierarchy.version == Version::V2 {
        return Ok(given);
    }
    let parent = hierarchy.parent(&jobs.parent_name);
    let (above, last) = (parent.above().effective()?, last_look(&jobs.store, &parent));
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
        jobs.store.remember(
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
pub fn check_against_reserved(
    jobs: &Jobs,
    mom: &dyn Mom,
    settings: &Settings,
    deadline: Deadline,
) -> Result<()> {
    let withheld = withheld(jobs, &jobs.reserved(settings)?)?;
    if withheld.is_empty() || mom.policy().mode != Mode::Exact {
        return Ok(());
    }
    // Slots past np are never given out.
    let np = mom
        .server(deadline)
        .node(&jobs.host)
        .ok()
        .and_then(|here| here.np);
    let map = jobs.slot_map(settings, &machine::this_machine()?, false)?;
    if map
        .units
        .iter()
        .take(np.unwrap_or(usize::MAX))
        .all(|unit| !unit.intersects(&withheld))
    {
        return Ok(());
    }
    let (reserved, file) = (withheld.union(&settings.reserved), settings.path.display());
    let parent = jobs.hierarchy()?.parent(&jobs.parent_name);
    let cause = format!(
        "the jobs' parent cpuset lacks CPUs {withheld}, so jobs on their slots can't start"
    );
    let cure = format!(
        "drain the node, set reserved = \"{reserved}\" in {file}, and lower np to match; \
         or, if it lost them by their going offline, add them to the CPUs of {}",
        parent.path().display()
    );
    Err(ErrorKind::Node.error(cause, cure))
}

/// The CPUs that are online and not reserved, and that `prepare` wouldn't give.
pub fn withheld(jobs: &Jobs, reserved: &Cpus) -> Result<Cpus> {
    let Some(hierarchy) = &jobs.hierarchy else {
        return Ok(Cpus::default());
    };
    let parent = hierarchy.parent(&jobs.parent_name);
    let given = hierarchy.available(&jobs.parent_name)?;
    if given.is_unset() {
        return Ok(Cpus::default());
    }
    let wanted = due(
        &given,
        &parent.above().effective()?,
        last_look(&jobs.store, &parent).as_ref(),
    );
    Ok(machine::online_cpus()?
        .without(&wanted.cpus)
        .without(reserved))
}

fn last_look(store: &Store, parent: &Cgroup) -> Option<LastLook> {
    store
        .recall(LAST_LOOK)
        .filter(|last: &LastLook| last.inode == parent.inode())
}

/// What the parent should have: what it has, and what has come online since the last look. At the
/// first look it is taken to be as the site wants it.
fn due(given: &CpusAndMems, above: &CpusAndMems, last: Option<&LastLook>) -> CpusAndMems {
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
