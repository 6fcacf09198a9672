//! What the kernel can't hold about a job: `/run/cpusetctl/jobs/JOBID.json`.

use std::path::PathBuf;

use compact_str::CompactString;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    cgroup::{Controller, Limits, MemoryLimit},
    pbs::same_host,
    placement::Layout,
    sets::{Gpus, Slots},
    sys::process::Identity,
};

/// Jobs outlive upgrades: a new field needs a default, and anything else a new version.
const VERSION: u32 = 1;
/// Each start reads every record, and a request can name thousands of hosts.
const LONGEST_TEXT: usize = 256;
const MOST_OTHER_HOSTS: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub user: String,
    pub uid: Option<u32>,
    /// This node's name in the job's `exec_host`.
    pub host: String,
    /// Empty where the server grants only a number of CPUs. The layout's units are then just
    /// numbered.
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
    /// When the job got this layout, in nanoseconds since boot. A move renews it.
    pub created: u64,
    /// The leader of the job's session, on its first node.
    pub leader: Option<Identity>,
    /// The server's count of the job's runs, where it keeps one, as OpenPBS does.
    #[serde(default, rename = "openpbs_run")]
    pub run_count: Option<u32>,
    /// OpenPBS has given its CPUs away. Torque doesn't tell.
    #[serde(default)]
    pub suspended: bool,
    /// The home of the mom that started it. `None` for one that was made by hand.
    #[serde(default)]
    pub mom: Option<PathBuf>,
    /// The mom had the job when it was placed, so it is the server's job whoever placed it.
    #[serde(default)]
    pub mom_had_it: bool,
    /// How many processes the kernel had killed for memory when it started.
    #[serde(default)]
    pub oom_kills_before: Option<u64>,
    /// The `created` of the run's first record, if the job has been placed again since.
    #[serde(default)]
    pub first_created: Option<u64>,
    /// Its processes are being killed.
    #[serde(default)]
    pub ending: bool,
    /// Those besides cpuset that we have given it from its start, so that their counters are whole.
    #[serde(default)]
    pub controllers: Vec<Controller>,
    /// `None` if we have set none.
    #[serde(default)]
    pub memory_limit: Option<MemoryLimit>,
    #[serde(default)]
    pub description: Description,
    /// When its run began, in seconds since 1970.
    #[serde(default)]
    pub started: Option<u64>,
    /// The record was made while the job was running.
    #[serde(default)]
    pub is_late: bool,
    /// The most bytes that it was seen to use, without page cache.
    #[serde(default)]
    pub memory_sampled: Option<u64>,
    /// `None` where nobody has said which it has.
    #[serde(default)]
    pub gpus: Option<Gpus>,
    /// It can open those and no others.
    #[serde(default)]
    pub hides_gpus: bool,
    /// The setting `job_summary` that it started with, where that is known.
    #[serde(default)]
    pub has_summary: Option<bool>,
    /// It has asked for no CPU here, and runs on other jobs' CPUs.
    #[serde(default)]
    pub holds_no_cpus: bool,
    /// The process that gives the job's file cache back, once the job has ended.
    #[serde(default)]
    pub cache_reclaimer: Option<Identity>,
    /// For a job that was resized: the CPU time that it has held beyond that of its present CPUs.
    #[serde(default)]
    pub extra_held_seconds: Option<f64>,
}

/// What only the history needs. The texts are the user's, and empty where they are unknown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub name: String,
    pub queue: String,
    /// As the mom spells it, such as `nodes=2:ppn=4,mem=1gb`.
    pub request: String,
    /// This host's share, in bytes.
    pub memory_request: Option<u64>,
    /// How many hosts the job has. `None` if this host can't tell.
    pub host_count: Option<u32>,
    /// The next few of those after this host.
    pub other_hosts: Vec<CompactString>,
}

impl Description {
    pub fn new(name: &str, queue: &str, request: &str, memory: u64) -> Self {
        let cut = |text: &str| text.chars().take(LONGEST_TEXT).collect();
        Self {
            name: cut(name),
            queue: cut(queue),
            request: cut(request),
            memory_request: (memory > 0).then_some(memory),
            ..Self::default()
        }
    }

    /// Adds the job's hosts, which can name one several times. Each host notes those that follow it,
    /// and the last goes on with the first. So every host is named by others, however many there are.
    pub fn on_hosts<'a>(self, own: &str, all: impl IntoIterator<Item = &'a str>) -> Self {
        let all: Vec<_> = all.into_iter().unique().collect();
        let exact = all.iter().position(|host| *host == own);
        let Some(index) = exact.or_else(|| all.iter().position(|host| same_host(host, own))) else {
            return self;
        };
        let others = all[index + 1..].iter().chain(&all[..index]);
        Self {
            host_count: u32::try_from(all.len()).ok(),
            other_hosts: others
                .take(MOST_OTHER_HOSTS)
                .map(|&host| host.into())
                .collect(),
            ..self
        }
    }

    pub fn is_request_cut(&self) -> bool {
        self.request.chars().count() >= LONGEST_TEXT
    }

    /// Whether it is certain that the job has stated no memory, for any of its hosts.
    pub fn states_no_memory(&self) -> bool {
        let is_known = !self.request.is_empty() && !self.is_request_cut();
        is_known && self.memory_request.is_none() && !self.request.contains("mem=")
    }
}

impl Record {
    /// For a job that holds nothing yet.
    pub fn new(user: &str, uid: Option<u32>, host: &str, now: u64) -> Self {
        Self {
            version: VERSION,
            user: user.to_owned(),
            uid,
            host: host.to_owned(),
            slots: Slots::default(),
            exclusive: false,
            layout: Layout::default(),
            cgroup: None,
            published: false,
            made_by_mom: false,
            stuck: false,
            created: now,
            leader: None,
            run_count: None,
            suspended: false,
            mom: None,
            mom_had_it: false,
            oom_kills_before: None,
            first_created: None,
            ending: false,
            controllers: Vec::new(),
            memory_limit: None,
            description: Description::default(),
            started: None,
            is_late: false,
            memory_sampled: None,
            gpus: None,
            hides_gpus: false,
            has_summary: None,
            holds_no_cpus: false,
            cache_reclaimer: None,
            extra_held_seconds: None,
        }
    }

    /// `None` for one that is torn, or of a version that this release doesn't know.
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text)
            .ok()
            .filter(|record: &Self| record.version == VERSION)
    }

    /// Without whose job it is, what it has asked for, and what it has used.
    pub fn for_other_users(&self) -> Self {
        let mut public = Self {
            user: String::new(),
            uid: None,
            description: Description::default(),
            memory_limit: None,
            memory_sampled: None,
            ..self.clone()
        };
        public.layout.memory.clear();
        public
    }

    /// In nanoseconds since boot. It tells one run of a job from the next.
    pub fn run_started(&self) -> u64 {
        self.first_created.unwrap_or(self.created)
    }

    /// Whether that controller's counters, where the job has any, cover its whole run.
    pub fn is_counted_by(&self, controller: Controller) -> bool {
        self.controllers.contains(&controller) || self.made_by_mom
    }

    /// As the server counts them, so a core with its threads can be one.
    pub fn cpu_count(&self) -> usize {
        match self.layout.units.len() {
            _ if self.holds_no_cpus => 0,
            0 => self.layout.cpus.len(),
            units => units,
        }
    }

    /// Its GPUs, if all others are hidden from it.
    pub fn only_gpus(&self) -> Option<&Gpus> {
        self.gpus.as_ref().filter(|_| self.hides_gpus)
    }

    /// What it has been given, for an admin.
    pub fn summary(&self) -> String {
        let mut text = format!("cpus {} mems {}", self.layout.cpus, self.layout.mems);
        text.extend(self.memory_limit.map(|limit| format!(" memory {limit}")));
        let gpus = self.gpus.as_ref().filter(|gpus| !gpus.is_empty());
        text.extend(gpus.map(|gpus| format!(" gpus {gpus}")));
        text
    }

    pub fn limits(&self) -> Limits {
        Limits {
            cpus: self.layout.cpus.clone(),
            mems: self.layout.mems.clone(),
            memory: self.memory_limit,
        }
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
    fn a_host_notes_how_many_hosts_its_job_has_and_the_next_few() {
        let names: Vec<_> = (0..100).map(|number| format!("n{}", number / 2)).collect();
        let noted = Description::default().on_hosts("n48.site", names.iter().map(String::as_str));
        assert_eq!(noted.host_count, Some(50));
        assert_eq!(noted.other_hosts[..3], ["n49", "n0", "n1"]);
        assert_eq!(noted.other_hosts.len(), MOST_OTHER_HOSTS);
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
