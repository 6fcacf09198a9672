//! Runs that have ended: a line for each in a file on its node, and what can be told from those.

mod accounting;
pub mod file;
pub mod read;
pub mod readers;
pub mod summary;
#[cfg(test)]
mod tests;
pub mod totals;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use crate::sets::{Cpus, Gpus, Mems};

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
    /// Since 1970.
    pub started: Option<u64>,
    pub ended: u64,
    /// By a clock that nobody can set. It includes any suspension.
    pub walltime: Option<f64>,
    /// Tells two runs apart that started in one second.
    pub run: Option<u64>,
    /// No epilogue came, so `ended` is when that was noticed.
    #[serde(default)]
    pub reaped: bool,
    pub request: Option<String>,
    pub memory_request: Option<u64>,
    /// As the server counts them.
    pub cpu_count: Option<u32>,
    pub cpus: Option<Cpus>,
    pub mems: Option<Mems>,
    pub gpus: Option<Gpus>,
    pub memory_limit: Option<u64>,
    pub cpu_seconds: Option<f64>,
    /// With the page cache.
    pub memory_peak: Option<u64>,
    /// An estimate.
    pub memory_peak_without_cache: Option<u64>,
    pub oom_kills: Option<u64>,
    /// It is from the server's accounting log.
    #[serde(default)]
    pub from_server: bool,
}

impl Run {
    pub fn seconds(&self) -> Option<f64> {
        let by_the_clock = self
            .started
            .map(|started| self.ended.saturating_sub(started) as f64);
        self.walltime.or(by_the_clock)
    }

    pub fn cpus_granted(&self) -> Option<u64> {
        let in_layout = self.cpus.as_ref().map(|cpus| cpus.len() as u64);
        self.cpu_count.map(u64::from).or(in_layout)
    }

    /// The CPU time that it could have used.
    pub fn held_seconds(&self) -> Option<f64> {
        Some(self.seconds()? * self.cpus_granted()? as f64)
    }

    /// What it needed, as nearly as is known.
    pub fn memory_needed(&self) -> Option<u64> {
        self.memory_peak_without_cache.or(self.memory_peak)
    }
}
