//! What the kernel can't hold about a job: `/run/cpusetctl/jobs/JOBID.json`.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    cgroup::Extent,
    machine::SlotMap,
    placement::Layout,
    sets::{Cpus, Slots},
    sys::process::{self, Identity},
};

/// Jobs outlive upgrades: a new field needs a default, and anything else a new version.
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub user: String,
    pub uid: Option<u32>,
    /// This node's name in the job's `exec_host`.
    pub host: String,
    pub slots: Slots,
    pub exclusive: bool,
    pub layout: Layout,
    /// As in `/proc/PID/cgroup`. `None` for a job whose tasks pass unconfined.
    pub cgroup: Option<PathBuf>,
    /// The layout belongs in the job's comment.
    pub published: bool,
    /// The mom made the cpuset, and will remove it.
    pub made_by_mom: bool,
    /// The job has ended, and its processes can't be killed.
    pub stuck: bool,
    /// Nanoseconds since boot. It tells one run of a job from the next.
    pub created: u64,
    /// The leader of the job's session, on its first node.
    pub leader: Option<Identity>,
    /// OpenPBS's `run_count`. Such a job has no slots, and its units are just numbered.
    #[serde(default)]
    pub openpbs_run: Option<u32>,
    /// OpenPBS has given its CPUs away. Torque doesn't tell.
    #[serde(default)]
    pub suspended: bool,
    /// The home of the mom that started it. `None` for one that was made by hand.
    #[serde(default)]
    pub mom: Option<PathBuf>,
    #[serde(default)]
    pub oom_score_adj: Option<u16>,
    /// How many processes the kernel had killed for memory when it started.
    #[serde(default)]
    pub oom_kills_before: Option<u64>,
}

impl Record {
    pub fn new(user: &str, uid: Option<u32>, host: &str, slots: &Slots, exclusive: bool) -> Self {
        Self {
            version: VERSION,
            user: user.to_owned(),
            uid,
            host: host.to_owned(),
            slots: slots.clone(),
            exclusive,
            layout: Layout::default(),
            cgroup: None,
            published: false,
            made_by_mom: false,
            stuck: false,
            created: process::uptime(),
            leader: None,
            openpbs_run: None,
            suspended: false,
            mom: None,
            oom_score_adj: None,
            oom_kills_before: None,
        }
    }

    /// `None` for one that is torn, or of a version that this release doesn't know.
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text)
            .ok()
            .filter(|record: &Self| record.version == VERSION)
    }

    pub fn extent(&self) -> Extent {
        Extent {
            cpus: self.layout.cpus.clone(),
            mems: self.layout.mems.clone(),
        }
    }
}

/// Which slot has which unit, for a job that we didn't place. Any pairing will do, as long as every
/// caller arrives at the same; none does if the CPUs are not one unit for each slot.
pub fn pair_up(slots: &Slots, cpus: &Cpus, map: &SlotMap) -> BTreeMap<u32, Cpus> {
    let units: Vec<_> = map
        .units
        .iter()
        .filter(|unit| unit.is_subset(cpus))
        .cloned()
        .collect();
    if units.len() == slots.len() {
        slots.iter().zip(units).collect()
    } else {
        BTreeMap::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../tests/formats/record-1.json");

    #[test]
    fn a_record_of_version_1_opens_whole() {
        let record = Record::parse(VERSION_1).unwrap();
        assert_eq!(
            (record.slots.to_string(), record.layout.cpus.to_string()),
            ("4-5".into(), "8-9".into())
        );
        let (stored, kept): (serde_json::Value, _) = (
            VERSION_1.parse().unwrap(),
            serde_json::to_value(record).unwrap(),
        );
        for (field, value) in stored.as_object().unwrap() {
            assert_eq!(&kept[field], value, "{field}");
        }
    }

    #[test]
    fn a_torn_or_newer_record_counts_as_missing() {
        assert_eq!(Record::parse(&VERSION_1[..VERSION_1.len() / 2]), None);
        assert_eq!(
            Record::parse(&VERSION_1.replace("\"version\": 1", "\"version\": 2")),
            None
        );
    }
}
