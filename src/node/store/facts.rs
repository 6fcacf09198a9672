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
    /// On OpenPBS: which run of each job in `endings` has ended. A later run can leave no trace
    /// here, as in observe mode or after a checkpoint, and must not pass for the one that has ended.
    pub ended_runs: BTreeMap<String, u32>,
    /// The moms that have to be restarted to finish `setup --undo`. Until then they go on using our
    /// job starter, though it is no longer in their config.
    pub awaiting_restart: Vec<Identity>,
}

impl Facts {
    pub fn add_ending(&mut self, id: &JobId, run_count: Option<u32>, now: u64) {
        self.endings.retain(|&(time, _)| is_recent(time, now));
        self.endings.insert(0, (now, id.to_string()));
        self.endings.truncate(MOST_ENDINGS);
        (self.ended_runs).extend(run_count.map(|count| (id.to_string(), count)));
        (self.ended_runs).retain(|id, _| self.endings.iter().any(|(_, ended)| ended == id));
    }

    fn just_ended(&self, now: u64) -> JustEnded {
        let recent = (self.endings.iter()).filter(|(time, _)| is_recent(*time, now));
        let with_run = |id: &String| Some((id.parse().ok()?, self.ended_runs.get(id).copied()));
        JustEnded(recent.filter_map(|(_, id)| with_run(id)).collect())
    }
}

/// The jobs whose epilogue has run in the last ten minutes, each with its run count if that is known.
pub struct JustEnded(BTreeMap<JobId, Option<u32>>);

impl JustEnded {
    pub fn ids(self) -> Vec<JobId> {
        self.0.into_keys().collect()
    }

    /// Whether the run that the server counts as `run_count` has just ended here.
    pub fn includes(&self, id: &JobId, run_count: Option<u32>) -> bool {
        let is_that_run = |ended: &Option<u32>| ended.is_none() || *ended >= run_count;
        self.0.get(id).is_some_and(is_that_run)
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

    pub fn just_ended(&self) -> JustEnded {
        self.facts().just_ended(process::uptime())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::id;

    #[test]
    fn only_the_latest_endings_are_kept_and_only_for_a_while() {
        let mut facts = Facts::default();
        (1..=200).for_each(|number| facts.add_ending(&id(number), Some(1), 5));
        assert_eq!(
            (facts.endings.len(), &*facts.endings[0].1),
            (MOST_ENDINGS, "200.srv")
        );
        facts.add_ending(&id(1), Some(1), 601_000_000_000);
        assert_eq!((facts.endings.len(), facts.ended_runs.len()), (1, 1));
    }

    #[test]
    fn an_ending_says_nothing_about_a_later_run() {
        let mut facts = Facts::default();
        facts.add_ending(&id(1), Some(2), 5);
        facts.add_ending(&id(2), None, 5);
        for (number, run_count, expected) in [
            (1, Some(2), true),
            (1, None, true),
            (1, Some(3), false),
            (2, Some(3), true),
            (3, None, false),
        ] {
            let has_ended = facts.just_ended(6).includes(&id(number), run_count);
            assert_eq!(has_ended, expected, "{number} {run_count:?}");
        }
    }
}
