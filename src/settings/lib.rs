//! The settings that are in force on one host, and the file that they come from.

// ALIASES
#[allow(unused_imports)]
use cpusetctl_linux::{cgroup, host_name, machine, problem, sets, size, sys, text, ticket};
#[allow(unused_imports)]
use cpusetctl_place as placement;
#[allow(unused_imports)]
extern crate self as settings;
// END

mod cures;
mod file;
mod host_list;
mod keys;
mod memory;
mod misread;
mod pattern;
mod resolve;
#[cfg(test)]
mod tests;
mod values;

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use clap::ValueEnum;

pub use self::{
    file::{File, MAX_SECTIONS},
    memory::{DefaultMemory, MemoryRules},
    pattern::Pattern,
    resolve::{BadLine, MAX_FAULTS, Resolved},
};
use crate::{
    machine::{Machine, SlotKind, SlotMap},
    placement::{MemoryNodes, Mode, Policy},
    problem::{ErrorKind, Subject},
    sets::Cpus,
    sys::{Deadline, user},
};

pub const DEFAULT_PATH: &str = "/etc/cpusetctl.toml";
const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum NodeAccess {
    Shared,
    SingleJob,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub path: PathBuf,
    pub mode: Mode,
    /// Under OpenPBS, see `slots_for`.
    pub slots: SlotKind,
    /// The file has the key `slots`.
    pub states_slots: bool,
    pub mems: MemoryNodes,
    /// See `reserved_on` for all that are kept from jobs.
    pub reserved: Cpus,
    pub reserved_cores: usize,
    pub publish: Option<bool>,
    pub node_name: Option<String>,
    pub node_access: NodeAccess,
    pub pbs_home: Option<PathBuf>,
    pub pbs_bin: Option<PathBuf>,
    pub cgroup_parent: PathBuf,
    /// PCI addresses in the order of `exec_gpus`.
    pub gpus: Vec<String>,
    pub hide_gpus: bool,
    pub start_timeout: Duration,
    pub client_timeout: Duration,
    pub kill_timeout: Duration,
    pub orphan_grace: Duration,
    pub memory: MemoryRules,
    pub history: bool,
    pub show_other_users: bool,
    pub job_summary: bool,
    pub accounting: bool,
    /// For the jobs of each queue that has a section.
    pub queues: Vec<(String, Settings)>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            path: DEFAULT_PATH.into(),
            mode: Mode::Exact,
            slots: SlotKind::Os,
            states_slots: false,
            mems: MemoryNodes::All,
            reserved: Cpus::default(),
            reserved_cores: 0,
            publish: None,
            node_name: None,
            node_access: NodeAccess::Shared,
            pbs_home: None,
            pbs_bin: None,
            cgroup_parent: "torque".into(),
            gpus: Vec::new(),
            hide_gpus: false,
            start_timeout: Duration::from_secs(40),
            client_timeout: Duration::from_secs(10),
            kill_timeout: Duration::from_secs(10),
            orphan_grace: Duration::from_secs(600),
            memory: MemoryRules::default(),
            history: true,
            show_other_users: false,
            job_summary: false,
            accounting: false,
            queues: Vec::new(),
        }
    }
}

/// Only the default file may be absent: a mistyped `--config` must not mean "all defaults".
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
        Ok(_) => return Ok(io::read_to_string(crate::text::decode(&bytes[..]))?),
    };
    Err(Subject::Settings.mark(error.context(path.display().to_string())))
}

/// What the file at `path` says for `host`.
pub fn load(path: &Path, host: &str) -> Result<Resolved> {
    let mut resolved = File::parse(&read(path)?).on_host(host);
    resolved.settings.path = path.to_owned();
    Ok(resolved)
}

/// The name that node sections are matched against. It can't be `node_name`, which they can set.
pub fn this_host() -> Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned())
}

impl Settings {
    /// For a host that no section names.
    pub fn parse(content: &str) -> Result<Self> {
        File::parse(content).on_host("").valid()
    }

    pub fn for_queue(&self, queue: &str) -> Self {
        let mut queues = self.queues.iter();
        match queues.find(|(name, _)| name.eq_ignore_ascii_case(queue)) {
            None => self.clone(),
            Some((_, its)) => Self {
                path: self.path.clone(),
                ..its.clone()
            },
        }
    }

    /// What the node has to be able to do, for the jobs of whichever queue.
    pub fn for_any_queue(mut self) -> Self {
        self.hide_gpus = self.may_hide_gpus();
        self.memory.limits |= self.queues.iter().any(|(_, its)| its.memory.limits);
        self
    }

    pub fn observing(self) -> Self {
        Self {
            mode: Mode::Observe,
            queues: Vec::new(),
            ..self
        }
    }

    pub fn may_hide_gpus(&self) -> bool {
        self.hide_gpus || self.queues.iter().any(|(_, its)| its.hide_gpus)
    }

    pub fn reserves_cpus(&self) -> bool {
        !self.reserved.is_empty() || self.reserved_cores > 0
    }

    /// All the CPUs that are kept from jobs.
    pub fn reserved_on(&self, machine: &Machine) -> Cpus {
        let cores: Vec<_> = machine.cores().take(self.reserved_cores).collect();
        Cpus::union_of(cores.iter().chain([&self.reserved]))
    }

    /// What one of OpenPBS's CPUs is, on a host with that `ncpus`. Unless the file says otherwise, it
    /// is a core where cores have several threads and the server counts no more than the cores.
    pub fn slots_for(&self, machine: &Machine, ncpus: Option<usize>) -> SlotKind {
        let Some(ncpus) = ncpus.filter(|_| !self.states_slots) else {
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
        match self.deviation() {
            Some(setting) if self.publish == Some(false) && self.mode != Mode::Observe => {
                Err(ErrorKind::Input.error(
                    format!(
                        "with {setting}, jobs leave their exec_host numbers, but publish = false hides that"
                    ),
                    "remove publish = false",
                ))
            }
            _ => Ok(()),
        }
    }

    /// The setting, if any, that takes jobs off their literal layout.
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

    pub fn publishes(&self) -> bool {
        self.mode != Mode::Observe && self.publish.unwrap_or(self.deviation().is_some())
    }

    /// The time limit of a start, and of any other step that changes a job.
    pub fn start_deadline(&self) -> Deadline {
        Deadline::after(self.start_timeout)
    }

    pub fn policy(&self) -> Policy {
        Policy {
            mode: self.mode,
            may_deviate: self.publishes(),
            mems: self.mems,
        }
    }

    /// The name service gets no more time than a client does.
    pub fn uid_of(&self, name: &str, deadline: Deadline) -> Result<u32> {
        user::uid_of(name, deadline.at_most(self.client_timeout))
    }

    /// The server's name for this node.
    pub fn node_name(&self) -> Result<String> {
        self.node_name.clone().map_or_else(this_host, Ok)
    }
}
