//! Finds the CPUs that v1 has taken from the jobs' parent cpuset.
//!
//! When a CPU goes offline, v1 takes it out of every cpuset, and doesn't put it back when the CPU
//! returns. But a site can also narrow the parent on purpose, as Torque does beside a boot cpuset.
//! The two cases look alike, so they are told apart by a note of what the parent had before.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::CpusAndMems;
use crate::{
    machine,
    sets::{Cpus, Mems},
};

/// The jobs' parent cpuset as we last saw it. In the methods, `given` is what the parent has now,
/// and `above` is what the cpuset above the parent has now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParentAsSeen {
    /// The inode tells this cpuset from a later cpuset of the same name.
    pub inode: Option<u64>,
    /// The CPUs that the site keeps from the parent.
    withheld: Cpus,
    /// The `plug_id` of each CPU that the parent had. It changes when the CPU goes offline.
    plugged: BTreeMap<u32, u64>,
    /// The memory nodes of the cpuset above the parent.
    mems_above: Mems,
}

impl ParentAsSeen {
    /// A new note for a parent that has `cpus`. Whatever else `above` has counts as withheld.
    pub fn new(inode: Option<u64>, cpus: &Cpus, above: &CpusAndMems, last: Option<&Self>) -> Self {
        let withheld_before = last.map(|last| last.withheld.clone()).unwrap_or_default();
        Self {
            inode,
            withheld: above.cpus.union(&withheld_before).without(cpus),
            plugged: cpus
                .iter()
                .map(|cpu| (cpu, machine::plug_id(cpu)))
                .collect(),
            mems_above: above.mems.clone(),
        }
    }

    /// Whether this note still describes the parent.
    pub fn is_current(&self, given: &CpusAndMems, above: &CpusAndMems) -> bool {
        self.mems_above == above.mems
            && self.withheld == above.cpus.union(&self.withheld).without(&given.cpus)
            && self.plugged.keys().copied().eq(given.cpus.iter())
    }

    /// What the parent should have: `given`, and whatever has come online since this note was made.
    pub fn with_returned(&self, given: &CpusAndMems, above: &CpusAndMems) -> CpusAndMems {
        let missing = above.cpus.without(&given.cpus).without(&self.withheld);
        let was_offline = |cpu: &u32| self.plugged.get(cpu) != Some(&machine::plug_id(*cpu));
        let returned = missing.iter().filter(was_offline);
        CpusAndMems {
            cpus: given.cpus.iter().chain(returned).collect(),
            mems: given.mems.union(&above.mems.without(&self.mems_above)),
        }
    }
}
