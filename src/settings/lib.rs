//! Reads `/etc/cpusetctl.toml`, and gives the settings that are in force on one host.
//!
//! `keys.rs` lists the keys. `file.rs` splits the text into sections, and `resolve.rs` applies the
//! sections that fit the host. Those files are the loader. `review/` only explains a file to an admin.

pub mod digest;
pub mod file;
mod host_pattern;
mod keys;
pub mod resolve;
pub mod review;
#[cfg(test)]
mod tests;
pub mod values;

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use anyhow::Result;
use clap::ValueEnum;

pub use self::{
    file::{File, MAX_SECTIONS},
    host_pattern::{HostPattern, MAX_PATTERN_LENGTH},
    keys::{KEYS, Settings},
    resolve::{BadLine, MAX_FAULTS, Resolved},
};
use cpusetctl_linux::{
    machine::{Machine, SlotKind, SlotMap},
    problem::{ErrorKind, Subject},
    sets::Cpus,
    sys::{Deadline, user},
};
use cpusetctl_place::{Mode, Policy};

pub const DEFAULT_PATH: &str = "/etc/cpusetctl.toml";
const MAX_BYTES: u64 = 1 << 20;
const PUBLISH_CURE: &str = "remove publish = false";

/// Whether the scheduler gives each job whole nodes without telling the server (`SingleJob`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum NodeAccess {
    Shared,
    SingleJob,
}

/// Who tells an OpenPBS server the node's `ncpus`, `mem` and `ngpus`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum NodeResources {
    /// The admin or the mom does.
    Server,
    /// We do, for the host as one vnode.
    Host,
    /// We do, with a vnode for each NUMA node.
    Numa,
}

/// The settings about memory limits, for code that needs no others.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemoryRules {
    /// The setting `limit_memory`.
    pub limits: bool,
    /// The setting `default_memory`.
    pub default: DefaultMemory,
    /// The setting `allow_swap`.
    pub may_swap: bool,
    /// The setting `reserved_memory`, in bytes.
    pub reserved: u64,
}

impl MemoryRules {
    /// Whether these rules can only be enforced with the kernel's memory controller.
    pub fn need_the_controller(self) -> bool {
        self.limits || self.reserved > 0
    }
}

/// The memory limit of a job that asks for no memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DefaultMemory {
    #[default]
    None,
    /// A job with a quarter of the CPUs gets a quarter of the memory that is there for jobs.
    Share,
    /// The job gets this many bytes for each of its CPUs.
    EachCpu(u64),
}

/// Returns the text of the file. Only the file at the default path may be absent, because a mistyped
/// `--config` must not be taken for "all defaults".
pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::with_capacity(4096);
    let read =
        fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    let error = match read {
        Err(error)
            if error.kind() == io::ErrorKind::NotFound && path == Path::new(DEFAULT_PATH) =>
        {
            return Ok(String::new());
        }
        Err(error) => ErrorKind::Input.error(
            error,
            "see that the file exists and that all may read it (chmod a+r)",
        ),
        Ok(size) if size as u64 > MAX_BYTES => {
            ErrorKind::Input.error("larger than 1 MiB", "give --config the settings file")
        }
        Ok(_) => {
            return Ok(io::read_to_string(cpusetctl_linux::text::decode(
                &bytes[..],
            ))?);
        }
    };
    Err(Subject::Settings.mark(error.context(path.display().to_string())))
}

/// Reads the file at `path`, and works out what it means on `host`. This fails only if the file can't
/// be read. Invalid lines are in the result's `faults`.
pub fn load(path: &Path, host: &str) -> Result<Resolved> {
    let mut resolved = File::parse(&read(path)?).on_host(host);
    resolved.settings.path = path.to_owned();
    Ok(resolved)
}

/// The kernel's host name, which node sections are matched against. They can't be matched against
/// `node_name`, because a section can set that.
pub fn this_host() -> Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned())
}

impl Settings {
    /// The settings that `content` gives a host whose name no section mentions.
    pub fn parse(content: &str) -> Result<Self> {
        File::parse(content).on_host("").valid()
    }

    pub fn memory(&self) -> MemoryRules {
        MemoryRules {
            limits: self.limit_memory,
            default: self.default_memory,
            may_swap: self.allow_swap,
            reserved: self.reserved_memory,
        }
    }

    /// The settings of the jobs in `queue`.
    pub fn for_queue(&self, queue: &str) -> Self {
        let mut queues = self.queues.iter();
        match queues.find(|(name, _)| name.eq_ignore_ascii_case(queue)) {
            None => self.clone(),
            Some((_, of_queue)) => Self {
                path: self.path.clone(),
                ..of_queue.clone()
            },
        }
    }

    /// The settings of each queue that has a section, and then those of all other queues.
    pub fn of_each_queue(&self) -> impl Iterator<Item = &Self> + Clone {
        self.queues.iter().map(|(_, queue)| queue).chain([self])
    }

    /// Whether the node tells an OpenPBS server how large it is.
    pub fn reports_size(&self) -> bool {
        self.node_resources != NodeResources::Server
    }

    /// Turns `hide_gpus` and `limit_memory` on if any queue has them on. The result says what the node
    /// has to be ready for, whichever queue the next job comes from.
    pub fn for_any_queue(mut self) -> Self {
        self.hide_gpus = self.may_hide_gpus();
        let limits_any = self.of_each_queue().any(|queue| queue.limit_memory);
        self.limit_memory = limits_any;
        self
    }

    /// These settings with the mode changed to `observe`, for every queue.
    pub fn observing(self) -> Self {
        Self {
            mode: Mode::Observe,
            queues: Vec::new(),
            ..self
        }
    }

    /// Whether `hide_gpus` is on for the node or for any queue.
    pub fn may_hide_gpus(&self) -> bool {
        self.of_each_queue().any(|queue| queue.hide_gpus)
    }

    pub fn reserves_cpus(&self) -> bool {
        !self.reserved.is_empty() || self.reserved_cores > 0
    }

    /// All the CPUs that are kept from jobs: those of `reserved`, and those of `reserved_cores`.
    ///
    /// Where a slot is a core, the rest of a half-reserved core would be a slot of its own. So with
    /// `threads_per_core = 1` or `node_resources`, that rest is reserved too. Without either it
    /// stays a slot, because the number of slots on the server includes it.
    pub fn reserved_on(&self, machine: &Machine) -> Cpus {
        let takes_siblings = self.reserves_whole_cores && self.slots == SlotKind::Core;
        let is_reserved = |(index, core): &(usize, Cpus)| {
            *index < self.reserved_cores || takes_siblings && core.intersects(&self.reserved)
        };
        let cores = machine.cores().enumerate().filter(is_reserved);
        let cores: Vec<_> = cores.map(|(_, core)| core).collect();
        Cpus::union_of(cores.iter().chain([&self.reserved]))
    }

    /// What OpenPBS means by one CPU, on a host for which the server has that `ncpus`.
    ///
    /// If the file has the key `slots`, that decides. Otherwise a CPU is a whole core if cores have
    /// several threads and `ncpus` is at most the number of cores. For example, on 16 cores with 32
    /// threads, `ncpus=16` counts cores and `ncpus=32` counts threads. A node that reports its own
    /// size has no `ncpus` to go by.
    pub fn slots_for(&self, machine: &Machine, ncpus: Option<usize>) -> SlotKind {
        let is_open = !self.states_slots && !self.reports_size();
        let Some(ncpus) = ncpus.filter(|_| is_open) else {
            return self.slots;
        };
        let reserved = self.reserved_on(machine);
        let count = |kind| {
            SlotMap::new(machine, kind, &reserved)
                .usable_units(machine)
                .count()
        };
        let cores = count(SlotKind::Core);
        if (1..=cores).contains(&ncpus) && cores < count(SlotKind::Logical) {
            SlotKind::Core
        } else {
            self.slots
        }
    }

    /// Refuses settings under which qstat would show other CPUs than the kernel.
    pub fn check(&self) -> Result<()> {
        match self.why_publishing_is_needed() {
            Some(cause) => Err(ErrorKind::Input.error(cause, PUBLISH_CURE)),
            None => Ok(()),
        }
    }

    /// What is wrong with `publish = false` beside the other settings, if anything is.
    fn why_publishing_is_needed(&self) -> Option<String> {
        if self.publish != Some(false) || self.mode == Mode::Observe {
            return None;
        }
        let setting = self.deviation()?;
        Some(format!(
            "with {setting}, jobs leave their exec_host numbers, but publish = false hides that"
        ))
    }

    /// Names the first setting, if any, under which a job's CPUs can differ from the numbers in its
    /// `exec_host`.
    fn deviation(&self) -> Option<&'static str> {
        [
            (self.mode == Mode::Align, "mode = \"align\""),
            (self.slots != SlotKind::Os, "slots other than \"os\""),
            (
                self.node_access == NodeAccess::SingleJob,
                "node_access = \"single-job\"",
            ),
            (self.reserves_cpus(), "reserved CPUs"),
        ]
        .into_iter()
        .find_map(|(applies, setting)| applies.then_some(setting))
    }

    /// Whether each job's layout is written to the server. By default it is written only if
    /// `exec_host` might not tell the job's CPUs.
    pub fn publishes(&self) -> bool {
        self.mode != Mode::Observe && self.publishes_once_confining()
    }

    /// Like `publishes`, but for observe mode it tells what will hold once that mode is left.
    pub fn publishes_once_confining(&self) -> bool {
        self.publish.unwrap_or(self.deviation().is_some())
    }

    /// The deadline for a start that begins now. Any other step that changes a job has the same limit.
    pub fn start_deadline(&self) -> Deadline {
        Deadline::after(self.start_timeout)
    }

    pub fn policy(&self) -> Policy {
        Policy {
            mode: self.mode,
            may_deviate: self.publishes(),
            mems: self.mems,
            threads: self.threads_per_core,
        }
    }

    /// Looks up a user's id. A name service such as LDAP can hang, so it gets at most `client_timeout`.
    pub fn uid_of(&self, name: &str, deadline: Deadline) -> Result<u32> {
        user::uid_of(name, deadline.at_most(self.client_timeout))
    }

    /// The server's name for this node.
    pub fn node_name(&self) -> Result<String> {
        self.node_name.clone().map_or_else(this_host, Ok)
    }
}
