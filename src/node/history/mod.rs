//! The node's history: one line for each run of a job that has ended here.

pub mod file;
pub mod forecast;
pub mod measure;
pub mod readers;
pub mod share;
pub(crate) mod writer;

use compact_str::CompactString;
use cpusetctl_linux::sets::{Cpus, Gpus, Mems, Slots};
use serde::{Deserialize, Serialize};

use self::forecast::Forecast;

/// Lines outlive upgrades. So a new field needs a default, and any other change needs a new version.
pub const VERSION: u32 = 1;

/// One line of the history: one run of a job on one host. A record of the server's accounting log is
/// read into this type too, and then covers all the job's hosts.
///
/// Sizes are bytes and times are seconds. `None` means unknown, or no limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Line {
    #[serde(default)]
    pub version: u32,
    pub id: CompactString,
    pub user: Option<CompactString>,
    pub name: Option<CompactString>,
    pub queue: Option<CompactString>,
    pub group: Option<CompactString>,
    /// The host's name. The server's record has all hosts here, joined by `+`.
    pub host: CompactString,
    /// How many hosts the job had. `None` if this host couldn't tell.
    pub host_count: Option<u32>,
    /// The job's next few hosts after this host. With these we can name a host whose line is missing.
    #[serde(default)]
    pub other_hosts: Vec<CompactString>,
    /// `started` and `ended` are in seconds since 1970.
    pub started: Option<u64>,
    pub ended: u64,
    /// How long the job ran here. A node measures this by its uptime, which setting the date can't change.
    pub walltime: Option<f64>,
    /// `walltime` agrees with the mom's count, which leaves out hooks and any suspension.
    #[serde(default)]
    pub walltime_is_checked: bool,
    /// When the run began, in nanoseconds since boot. This tells apart runs begun in one second.
    pub run: Option<u64>,
    /// No epilogue came for the run, so `ended` is when we noticed that the job was gone.
    #[serde(default)]
    pub reaped: bool,
    /// The job's exit status as PBS shows it, and what that means. Only the job's first host and the
    /// server know them. `ending` doesn't count the kernel's kills for memory, which can be on any host.
    pub exit_status: Option<i32>,
    pub ending: Option<Ending>,
    pub request: Option<String>,
    pub memory_request: Option<u64>,
    /// The job's CPUs as the server counts them, so a core with its threads can be one.
    pub cpu_count: Option<u32>,
    /// For a job that was resized: the CPU time that it held, less its walltime times its CPUs. A
    /// node's line has the job's last CPUs, and the server's has the first. So for a job that has
    /// shrunk, this is positive in the one and negative in the other.
    pub extra_held_seconds: Option<f64>,
    pub cpus: Option<Cpus>,
    pub mems: Option<Mems>,
    pub gpus: Option<Gpus>,
    pub memory_limit: Option<u64>,
    pub cpu_seconds: Option<f64>,
    /// The kernel's peak, with the file cache. In the server's record, the mom's highest sample.
    pub memory_peak: Option<u64>,
    /// A lower bound on what the job's processes held at their peak.
    pub memory_peak_without_cache: Option<u64>,
    pub swap_peak: Option<u64>,
    pub oom_kills: Option<u64>,
    /// The job's limit on processes and threads, and how many new ones that limit has refused.
    pub max_processes: Option<u64>,
    pub refused_processes: Option<u64>,
    /// What the job's files in tmpfs and its shared memory still held once its processes were gone.
    pub memory_left: Option<u64>,
    /// For how long some of the job's threads waited for a CPU, for memory and for a disk.
    pub cpu_stall_seconds: Option<f64>,
    pub memory_stall_seconds: Option<f64>,
    pub io_stall_seconds: Option<f64>,
    /// How often the kernel had to free some of the job's memory to keep it within its limit.
    pub memory_limit_hits: Option<u64>,
    /// The part of the job's memory that was on other NUMA nodes than its CPUs, at its highest sample.
    pub remote_memory_share: Option<f64>,
    /// The UUIDs of `gpus`, in their order.
    pub gpu_uuids: Option<Vec<String>>,
    /// The next three figures are estimates from this many samples.
    pub gpu_samples: Option<u32>,
    /// The part of the time in which the GPUs were busy, as the mean over them.
    pub gpu_utilization: Option<f64>,
    /// The most memory that the GPUs were seen to hold together.
    pub gpu_memory_peak: Option<u64>,
    pub gpu_joules: Option<f64>,
    /// Only for a run that was started in observe mode.
    pub forecast: Option<Box<Forecast>>,
    /// The line is from the server's accounting log. Only such a line uses the fields below.
    #[serde(default)]
    pub from_server: bool,
    /// The numbers in Torque's `exec_host`, for a run on one host. The CPUs can have been others.
    pub slots: Option<Slots>,
    /// The run has released vnodes, and the server's accounting log lacks the entries that say when.
    #[serde(default)]
    pub lacks_phases: bool,
    /// The log has only the run's start, as after a requeue under Torque. What the run used is
    /// unknown, and it was over by `ended`.
    #[serde(default)]
    pub lacks_end: bool,
    /// Where the log gives only bounds on the walltime, this is the lower and `walltime` the upper.
    pub walltime_at_least: Option<f64>,
    /// The job had its hosts to itself, and the log doesn't tell how many CPUs they have.
    #[serde(default)]
    pub cpu_count_is_at_least: bool,
}

/// How a run has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The script has exited with 0.
    Finished,
    /// The script has exited with another status, or PBS couldn't run it.
    Failed,
    /// A program has died of a fault of its own, such as a bad address.
    Crashed,
    /// A signal from outside has ended the script, and nothing tells who sent it.
    Killed,
    Deleted,
    /// The job was at its limit of walltime or CPU time.
    OutOfTime,
    OutOfMemory,
    /// PBS has put the job back into its queue.
    Requeued,
}

impl Line {
    /// How long the run took. Only the server's `started` can stand in for a missing `walltime`,
    /// because a node that has no `walltime` didn't see the job start.
    pub fn seconds(&self) -> Option<f64> {
        let started = self.started.filter(|_| self.from_server && !self.lacks_end);
        let by_the_clock = started.map(|started| self.ended.saturating_sub(started) as f64);
        self.walltime.or(by_the_clock)
    }

    /// How long the run took on this host, given that the whole job took `of_job`. A reaped run's own
    /// figure is left out, since it includes the time until we noticed the job's end.
    pub fn seconds_within(&self, of_job: Option<f64>) -> Option<f64> {
        let own = self.seconds().filter(|_| !self.reaped);
        own.into_iter().chain(of_job).reduce(f64::min)
    }

    pub fn cpus_granted(&self) -> Option<u64> {
        let in_layout = self.cpus.as_ref().map(|cpus| cpus.len() as u64);
        self.cpu_count.map(u64::from).or(in_layout)
    }

    /// The job's hardware threads. The kernel counts CPU time for each thread, while one of the
    /// server's CPUs can be a core with several threads.
    pub fn threads(&self) -> Option<u64> {
        let granted = self.cpus_granted()?;
        let cpuset = self
            .cpus
            .as_ref()
            .filter(|_| !self.from_server && granted > 0);
        Some(cpuset.map_or(granted, |cpus| cpus.len() as u64))
    }

    /// The CPU time that the job could have used: its threads times its walltime.
    pub fn held_seconds(&self) -> Option<f64> {
        self.held_seconds_within(None)
    }

    pub fn held_seconds_within(&self, of_job: Option<f64>) -> Option<f64> {
        let threads = self.threads().filter(|_| !self.lacks_phases)?;
        let extra = self.extra_held_seconds.unwrap_or(0.0);
        let held = self.seconds_within(of_job)? * threads as f64 + extra;
        // A mom counts whole seconds, so a short job can seem to use more CPU time than it held.
        let is_confined = self.cpus.is_some() && !self.from_server && threads > 0;
        Some(held.max(self.cpu_seconds.filter(|_| is_confined).unwrap_or(0.0)))
    }

    /// An upper bound on what the job has held, in memory and swap together.
    pub fn memory_at_most(&self) -> Option<u64> {
        Some(
            self.memory_peak?
                .saturating_add(self.swap_peak.unwrap_or(0)),
        )
    }

    /// Whether a `memory_limit` of `None` means no limit. If we couldn't read the job's memory
    /// cgroup, another manager can have limited the job.
    pub fn is_limit_known(&self) -> bool {
        !self.from_server && self.memory_peak.or(self.oom_kills).is_some()
    }

    /// Whether the job's peak has reached its limit. File cache alone can cause that.
    pub fn has_met_its_limit(&self) -> bool {
        let sizes = self.memory_peak.zip(self.memory_limit);
        sizes.is_some_and(|(peak, limit)| peak >= limit - limit / 64)
    }
}

/// Chooses between a node's own walltime and that of PBS. The node's is the more exact, since PBS
/// counts whole seconds. But if they differ by more than a second, PBS is right: the node has then
/// counted hooks or a suspension, or has missed the job's start.
pub fn best_walltime(own: Option<f64>, by_pbs: Option<f64>) -> Option<f64> {
    let agrees = |own: &f64| by_pbs.is_none_or(|by_pbs| (own - by_pbs).abs() <= 1.0);
    own.filter(agrees).or(by_pbs)
}
