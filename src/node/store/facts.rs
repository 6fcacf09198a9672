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

/// Twice the mom's default limit on an epilogue.
const ENDINGS_KEPT_FOR: Duration = Duration::from_secs(600);
const MOST_ENDINGS: usize = 128;

/// A new field needs a default. All times are in nanoseconds since boot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    /// Which CPUs each slot stood for when the running jobs started. hwloc's numbering shifts when a
    /// CPU goes offline, so it can't be worked out again.
    pub slot_map: Option<SlotMap>,
    /// On v1: the jobs' parent cpuset as we last saw it.
    pub parent: Option<ParentAsSeen>,
    /// The memory limit on the jobs' parent is ours, and not one that the site has set.
    pub has_joint_limit: bool,
    /// How many processes the jobs that have ended since boot have lost for lack of memory.
    pub oom_kills: u64,
    /// The jobs that the mom has no file for, each with the time at which that was first noticed.
    pub missing: BTreeMap<String, u64>,
    /// The jobs whose epilogue has just been here, the latest first, each with the time. Torque's
    /// server shows such a job as running until the site's own epilogue is over too. Nothing else
    /// would tell it from a running job that has no cpuset.
    pub endings: Vec<(u64, String)>,
    /// The moms that went on calling our starter after `setup --undo` had taken it out of their config.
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
    /// A file that is torn counts as empty. `Gate::amend_facts` changes them.
    pub fn facts(&self) -> Facts {
        match files::read(&self.path(FACTS)) {
            Ok(Some(text)) => serde_json::from_str(&text).unwrap_or_default(),
            _ => migration::facts(self),
        }
    }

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
