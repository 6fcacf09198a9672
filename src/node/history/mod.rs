//! The node's history: one line for each run of a job that has ended here.

pub mod file;
pub mod readers;
pub(crate) mod writer;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use crate::sets::{Cpus, Gpus, Mems, Slots};

/// Lines outlive upgrades: a new field needs a default, and anything else a new version.
pub const VERSION: u32 = 1;

/// One run of a job on one host; or on all its hosts, if it is from an accounting log. Sizes are
/// bytes, times are seconds, and `None` is unknown or no limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    #[serde(default)]
    pub version: u32,
    pub id: CompactString,
    pub user: Option<CompactString>,
    pub name: Option<CompactString>,
    pub queue: Option<CompactString>,
    /// Several are joined by `+`.
    pub host: CompactString,
    /// How many hosts the job had. `None` if this one couldn't tell.
    pub host_count: Option<u32>,
    /// The next few of those after this one, so that a host whose line is missing can be named.
    #[serde(default)]
    pub other_hosts: Vec<CompactString>,
    /// Since 1970.
    pub started: Option<u64>,
    pub ended: u64,
    /// How long the job ran here, by a clock that nobody can set.
    pub walltime: Option<f64>,
    /// `walltime` agrees with the mom's count, which leaves out hooks and any suspension.
    #[serde(default)]
    pub walltime_is_checked: bool,
    /// Tells two runs apart that started in one second.
    pub run: Option<u64>,
    /// No epilogue came, so `ended` is when that was noticed.
    #[serde(default)]
    pub reaped: bool,
    pub request: Option<String>,
    pub memory_request: Option<u64>,
    /// As the server counts them.
    pub cpu_count: Option<u32>,
    /// For a job that was resized: the CPU time that it held beyond that of its last CPUs. The
    /// server's record of a job that has released vnodes has its first CPUs, and so less than 0 here.
    pub extra_held_seconds: Option<f64>,
    pub cpus: Option<Cpus>,
    pub mems: Option<Mems>,
    pub gpus: Option<Gpus>,
    pub memory_limit: Option<u64>,
    pub cpu_seconds: Option<f64>,
    /// With the page cache.
    pub memory_peak: Option<u64>,
    /// The least that the job has held at its peak.
    pub memory_peak_without_cache: Option<u64>,
    pub swap_peak: Option<u64>,
    pub oom_kills: Option<u64>,
    /// It is from the server's accounting log.
    #[serde(default)]
    pub from_server: bool,
    /// The numbers in Torque's `exec_host`, for a run on one host. The CPUs can have been others.
    pub slots: Option<Slots>,
    /// The run has released vnodes, and the input lacks the records that say when.
    #[serde(default)]
    pub lacks_phases: bool,
}

impl Run {
    /// A node that has no `walltime` didn't see the job start, so its `started` tells nothing.
    pub fn seconds(&self) -> Option<f64> {
        let started = self.started.filter(|_| self.from_server);
        let by_the_clock = started.map(|started| self.ended.saturating_sub(started) as f64);
        self.walltime.or(by_the_clock)
    }

    /// How long it ran on this host, given that the whole job ran for `of_job`. A reaped run ended at
    /// some time before that was noticed, so its own count is too high.
    pub fn seconds_within(&self, of_job: Option<f64>) -> Option<f64> {
        let own = self.seconds().filter(|_| !self.reaped);
        own.into_iter().chain(of_job).reduce(f64::min)
    }

    pub fn cpus_granted(&self) -> Option<u64> {
        let in_layout = self.cpus.as_ref().map(|cpus| cpus.len() as u64);
        self.cpu_count.map(u64::from).or(in_layout)
    }

    /// The kernel counts CPU time for each hardware thread, and a CPU of the server's can be a core
    /// with several.
    pub fn threads(&self) -> Option<u64> {
        let granted = self.cpus_granted()?;
        let cpuset = self
            .cpus
            .as_ref()
            .filter(|_| !self.from_server && granted > 0);
        Some(cpuset.map_or(granted, |cpus| cpus.len() as u64))
    }

    /// The CPU time that it could have used.
    pub fn held_seconds(&self) -> Option<f64> {
        self.held_seconds_within(None)
    }

    pub fn held_seconds_within(&self, of_job: Option<f64>) -> Option<f64> {
        let threads = self.threads().filter(|_| !self.lacks_phases)?;
        let extra = self.extra_held_seconds.unwrap_or(0.0);
        let held = self.seconds_within(of_job)? * threads as f64 + extra;
        // A mom counts whole seconds, by which a short job can seem to use more than its cpuset has.
        let is_confined = self.cpus.is_some() && !self.from_server && threads > 0;
        Some(held.max(self.cpu_seconds.filter(|_| is_confined).unwrap_or(0.0)))
    }

    /// The job has never held more, in memory and swap together.
    pub fn memory_at_most(&self) -> Option<u64> {
        Some(
            self.memory_peak?
                .saturating_add(self.swap_peak.unwrap_or(0)),
        )
    }

    /// File cache alone can have taken it there.
    pub fn has_met_its_limit(&self) -> bool {
        let sizes = self.memory_peak.zip(self.memory_limit);
        sizes.is_some_and(|(peak, limit)| peak >= limit - limit / 64)
    }
}

/// A node's own clock is the more exact. But where PBS, which counts whole seconds, disagrees with
/// it, the node has counted hooks or a suspension, or has missed the job's start.
pub fn best_walltime(own: Option<f64>, by_pbs: Option<f64>) -> Option<f64> {
    let agrees = |own: &f64| by_pbs.is_none_or(|by_pbs| (own - by_pbs).abs() <= 1.0);
    own.filter(agrees).or(by_pbs)
}
