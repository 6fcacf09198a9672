//! A job's record: what we need to know about a job, and can't read back from the kernel.

use std::{collections::BTreeMap, path::PathBuf};

use cpusetctl_linux::sets::{Gpus, Slots};
use cpusetctl_place::Layout;
use serde::{Deserialize, Serialize};

use super::{Description, migration};
use crate::{
    cgroup::{Controller, Limits, MemoryLimit},
    gpus::usage::GpuUsage,
    history::forecast::Forecast,
    machine::gpu::Gpu,
    sys::process::Identity,
};

/// Jobs outlive upgrades. So a new field needs a default, and any other change needs a new version
/// and a step in `migration.rs`.
pub(super) const VERSION: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub(super) version: u32,
    pub run: Run,
    pub placement: Placement,
    pub state: State,
    /// The most bytes that the job was seen to use, without file cache.
    pub memory_sampled: Option<u64>,
    /// The part of those bytes that was on other NUMA nodes than the job's CPUs.
    pub remote_share: Option<f64>,
    pub gpu_usage: Option<GpuUsage>,
}

/// What describes one run of a job, wherever it is placed. A requeued job begins a new run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub user: String,
    pub uid: Option<u32>,
    /// This node's name in the job's `exec_host`.
    pub host: String,
    /// When the run's first record was made, in nanoseconds since boot. This number tells one run of
    /// a job from the next.
    pub began: u64,
    /// When the run began, in seconds since 1970.
    pub started: Option<u64>,
    /// The job was already running when its record was made, as when it began before `setup`.
    pub was_already_running: bool,
    /// The process that runs the job's script. `None` on a sister, under OpenPBS, and for a run that
    /// no prologue has begun.
    pub leader: Option<Identity>,
    /// The home of the mom that started the job. `None` for a job that was made by hand, and in a
    /// record that we have made up for a job without one.
    pub mom: Option<PathBuf>,
    /// The mom has made the job's cpuset, and will remove it.
    pub made_by_mom: bool,
    /// The controllers besides cpuset that we have given the job. Their counters cover the whole run.
    pub controllers: Vec<Controller>,
    /// How many processes the kernel had killed for memory, on the whole host, before this run.
    pub oom_kills_before: Option<u64>,
    /// The setting `job_summary` when the run began, if that is known.
    pub has_summary: Option<bool>,
    /// The most processes and threads that the job may have here. `None` if we have set no limit.
    pub max_processes: Option<u32>,
    pub description: Description,
    /// Only for a run that was started in observe mode.
    pub forecast: Option<Forecast>,
}

/// What the job has been given. A resume, a resize or a move replaces it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// When the job was placed here, in nanoseconds since boot.
    pub since: u64,
    /// The slots that the server has granted. Empty where it grants only a number of CPUs.
    pub slots: Slots,
    /// The server's count of the job's runs, where it keeps one.
    pub run_count: Option<u32>,
    /// The job may use the whole node.
    pub exclusive: bool,
    /// The job has asked for no CPU here, and runs on other jobs' CPUs.
    pub holds_no_cpus: bool,
    /// The mom had the job when it was placed. It is then the server's job, even if an admin has
    /// placed it by hand.
    pub mom_had_it: bool,
    pub layout: Layout,
    /// The server has to show this layout, because it can differ from the job's slots.
    pub published: bool,
    /// The job's cgroup, as `/proc/PID/cgroup` names it. `None` for a job that runs unconfined.
    pub cgroup: Option<PathBuf>,
    /// `None` if we have set no limit.
    pub memory_limit: Option<MemoryLimit>,
    /// `None` if nobody has said which GPUs the job has.
    pub gpus: Option<Gpus>,
    /// What each of those numbers stood for when the job got it, as far as that is known.
    #[serde(default)]
    pub gpu_details: BTreeMap<u32, Gpu>,
    /// The job can open only its own GPUs.
    pub hides_gpus: bool,
    /// For a job that was resized: the CPU seconds that it has held beyond its walltime times its
    /// present CPUs.
    pub extra_held_seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Active,
    /// The server has lent the job's CPUs to other jobs. Only OpenPBS's mom tells us of that.
    Suspended,
    /// The job's processes are being killed.
    Ending {
        was_suspended: bool,
        /// Our child process that is dropping the job's file cache (`memory/cache.rs`).
        cache_reclaimer: Option<Identity>,
    },
    /// The job has ended, but some of its processes, or its cache reclaimer, have not gone in time.
    Stuck { cache_reclaimer: Option<Identity> },
}

impl State {
    pub(crate) fn is_stuck(self) -> bool {
        matches!(self, Self::Stuck { .. })
    }

    /// Whether other jobs may have this job's CPUs. That holds for a suspended job, also while it is
    /// being ended, but no longer once it is stuck.
    pub fn has_lent_its_cpus(self) -> bool {
        matches!(
            self,
            Self::Suspended
                | Self::Ending {
                    was_suspended: true,
                    ..
                }
        )
    }

    pub(crate) fn cache_reclaimer(self) -> Option<Identity> {
        match self {
            Self::Ending {
                cache_reclaimer, ..
            }
            | Self::Stuck { cache_reclaimer } => cache_reclaimer,
            Self::Active | Self::Suspended => None,
        }
    }

    /// The state once the job's end has begun. A job that is stuck stays so.
    pub fn ending(self, new_reclaimer: Option<Identity>) -> Self {
        let cache_reclaimer = new_reclaimer.or(self.cache_reclaimer());
        match self {
            Self::Stuck { .. } => Self::Stuck { cache_reclaimer },
            _ => Self::Ending {
                was_suspended: self.has_lent_its_cpus(),
                cache_reclaimer,
            },
        }
    }

    /// The state once the mom has reported a suspension. A job that is over stays so.
    pub fn suspended(self) -> Self {
        if self == Self::Active {
            Self::Suspended
        } else {
            self
        }
    }
}

impl Record {
    /// A record for a job that holds nothing yet. `now` is in nanoseconds since boot.
    pub fn new(user: &str, uid: Option<u32>, host: &str, now: u64) -> Self {
        let run = Run {
            user: user.to_owned(),
            uid,
            host: host.to_owned(),
            began: now,
            ..Run::default()
        };
        let placement = Placement {
            since: now,
            ..Placement::default()
        };
        Self::of(run, placement)
    }

    pub fn of(run: Run, placement: Placement) -> Self {
        Self {
            version: VERSION,
            run,
            placement,
            state: State::Active,
            memory_sampled: None,
            remote_share: None,
            gpu_usage: None,
        }
    }

    /// `None` for a record that is damaged, or of a version that this release doesn't know.
    pub fn parse(text: &str) -> Option<Self> {
        let current = serde_json::from_str::<Self>(text).ok();
        current
            .filter(|record| record.version == VERSION)
            .or_else(|| migration::record_of_version_1(text))
    }

    /// A copy that leaves out the job's owner, its request and its usage.
    pub(crate) fn for_other_users(&self) -> Self {
        let mut public = self.clone();
        public.run.user.clear();
        (public.run.uid, public.run.forecast) = (None, None);
        public.run.description = Description::default();
        public.placement.memory_limit = None;
        public.placement.layout.memory.clear();
        (public.memory_sampled, public.remote_share, public.gpu_usage) = (None, None, None);
        public
    }

    /// Whether that controller's counters, where the job has any, cover its whole run.
    pub(crate) fn is_counted_by(&self, controller: Controller) -> bool {
        self.run.controllers.contains(&controller) || self.run.made_by_mom
    }

    /// The number of the job's CPUs, as the server counts them. A core with all its threads can
    /// count as one.
    pub fn cpu_count(&self) -> usize {
        let layout = &self.placement.layout;
        match layout.units.len() {
            _ if self.placement.holds_no_cpus => 0,
            0 => layout.cpus.len(),
            units => units,
        }
    }

    /// The number of the CPUs that the job has to itself.
    pub(crate) fn owned_cpus(&self) -> usize {
        match self.placement.holds_no_cpus {
            true => 0,
            false => self.placement.layout.cpus.len(),
        }
    }

    /// The job's GPUs, if all other GPUs are hidden from it.
    pub fn only_gpus(&self) -> Option<&Gpus> {
        let placement = &self.placement;
        placement.gpus.as_ref().filter(|_| placement.hides_gpus)
    }

    /// The UUIDs of the job's GPUs, in the order of their numbers. `None` unless all are known.
    pub fn gpu_uuids(&self) -> Option<Vec<String>> {
        let numbers = self
            .placement
            .gpus
            .as_ref()
            .filter(|gpus| !gpus.is_empty())?;
        let uuid = |number| self.placement.gpu_details.get(&number)?.uuid.clone();
        numbers.iter().map(uuid).collect()
    }

    /// The UUIDs by which CUDA is told the job's GPUs. `None` if it is told numbers. NVIDIA documents
    /// only UUIDs for MIG instances, and `for_whole_gpus` is the setting `cuda_uuids`.
    pub fn uuids_for_cuda(&self, for_whole_gpus: bool) -> Option<Vec<String>> {
        let mut gpus = self.placement.gpu_details.values();
        let wants_uuids =
            gpus.any(|gpu| gpu.instance.is_some() || for_whole_gpus && gpu.is_nvidias());
        self.gpu_uuids()
            .filter(|_| wants_uuids && self.placement.hides_gpus)
    }

    /// What the job has been given, in words for an admin.
    pub fn summary(&self) -> String {
        let Placement {
            layout,
            memory_limit,
            gpus,
            ..
        } = &self.placement;
        let mut text = format!("cpus {} mems {}", layout.cpus, layout.mems);
        text.extend(memory_limit.map(|limit| format!(" memory {limit}")));
        let gpus = gpus.as_ref().filter(|gpus| !gpus.is_empty());
        text.extend(gpus.map(|gpus| format!(" gpus {gpus}")));
        text
    }

    /// What the job's cgroup should have.
    pub fn limits(&self) -> Limits {
        Limits {
            cpus: self.placement.layout.cpus.clone(),
            mems: self.placement.layout.mems.clone(),
            memory: self.placement.memory_limit,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_or_newer_record_counts_as_missing() {
        let record = Record::new("ann", Some(7), "n1", 5);
        let text = serde_json::to_string(&record).unwrap();
        assert_eq!(Record::parse(&text), Some(record));
        assert_eq!(Record::parse(&text[..text.len() / 2]), None);
        assert_eq!(
            Record::parse(&text.replace(r#""version":2"#, r#""version":3"#)),
            None
        );
    }
}
