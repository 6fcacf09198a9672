//! `node.json`: what is known about the node as a whole, and can't be found out again.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{FACTS, Store, migration};
use crate::{
    JobId,
    cgroup::ParentAsSeen,
    machine::SlotMap,
    sys::{
        files,
        process::{self, Identity},
    },
};

/// This is twice the time that a mom allows an epilogue by default.
const ENDINGS_KEPT_FOR: Duration = Duration::from_secs(600);
const MOST_ENDINGS: usize = 128;

/// `node.json` outlives upgrades, so a new field needs a default. All times are in nanoseconds
/// since boot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    /// Which CPUs each slot stood for when the running jobs started. hwloc renumbers the cores when
    /// a CPU goes offline, so this map can't be worked out again.
    pub slot_map: Option<SlotMap>,
    /// On v1: the jobs' parent cpuset as we last saw it.
    pub parent: Option<ParentAsSeen>,
    /// The memory limit on the jobs' parent is ours, and not one that the site has set.
    pub joint_limit_is_ours: bool,
    /// How many processes the kernel has killed for memory, in all jobs that have ended since boot.
    pub oom_kills: u64,
    /// The jobs that the mom has no file for, each with the time at which that was first noticed.
    pub missing: BTreeMap<String, u64>,
    /// The jobs whose epilogue has just run, each with the time, the latest first. The server
    /// shows such a job as running until the site's own epilogue is over too. Without this list,
    /// `audit` would report a running job that has no cpuset.
    pub endings: Vec<(u64, String)>,
    /// The moms that have to be restarted to finish `setup --undo`. Until then they go on using our
    /// job starter, though it is no longer in their config.
    pub awaiting_restart: Vec<Identity>,
}

impl Facts {
    pub fn add_ending(&mut self, id: &JobId, now: u64) {
        self.endings.retain(|&(time, _)| is_recent(time, now));
        self.endings.insert(0, (now, id.to_string()));
        self.endings.truncate(MOST_ENDINGS);
    }
}

fn is_recent(time: u64, now: u64) -> bool {
    Duration::from_nanos(now.saturating_sub(time)) <= ENDINGS_KEPT_FOR
}

impl Store {
    /// The node's facts. A damaged file counts as empty. `Gate::amend_facts` changes the facts.
    pub fn facts(&self) -> Facts {
        match files::read(&self.path(FACTS)) {
            Ok(Some(text)) => serde_json::from_str(&text).unwrap_or_default(),
            _ => migration::facts(self),
        }
    }

    /// The jobs whose epilogue has run in the last ten minutes.
    pub fn just_ended(&self) -> Vec<JobId> {
        let now = process::uptime();
        let recent = self
            .facts()
            .endings
            .into_iter()
            .filter(|&(time, _)| is_recent(time, now));
        recent.filter_map(|(_, id)| id.parse().ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::id;

    #[test]
    fn only_the_latest_endings_are_kept_and_only_for_a_while() {
        let mut facts = Facts::default();
        (1..=200).for_each(|number| facts.add_ending(&id(number), 5));
        assert_eq!(
            (facts.endings.len(), &*facts.endings[0].1),
            (MOST_ENDINGS, "200.srv")
        );
        facts.add_ending(&id(1), 601_000_000_000);
        assert_eq!(facts.endings.len(), 1);
    }
}
