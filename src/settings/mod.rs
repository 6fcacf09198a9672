//! The settings file.

mod memory;
mod values;

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use toml::{Table, Value};

pub use self::memory::{DefaultMemory, MemoryRules};
use self::values::{
    absolute_path, addresses, cgroup_path, choice, cpus, host_name, seconds, size, switch,
};
use crate::{
    machine::SlotKind,
    placement::{MemoryNodes, Mode, Policy},
    problem::ErrorKind,
    sets::Cpus,
    sys::{Deadline, user},
    text,
};

pub const DEFAULT_PATH: &str = "/etc/cpusetctl.toml";
const MAX_BYTES: u64 = 1 << 20;
const KEYS: &str = "mode, slots, mems, reserved, publish, node_name, node_access, pbs_home, pbs_bin, \
                    cgroup_parent, gpus, start_timeout, client_timeout, kill_timeout, orphan_grace, \
                    limit_memory, default_memory, reserved_memory, history, job_summary, accounting, \
                    hide_gpus";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum NodeAccess {
    Shared,
    SingleJob,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub path: PathBuf,
    pub mode: Mode,
    pub slots: SlotKind,
    pub mems: MemoryNodes,
    pub reserved: Cpus,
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
    pub job_summary: bool,
    pub accounting: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            path: DEFAULT_PATH.into(),
            mode: Mode::Exact,
            slots: SlotKind::Os,
            mems: MemoryNodes::Local,
            reserved: Cpus::default(),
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
            job_summary: false,
            accounting: false,
        }
    }
}

impl Settings {
    /// Only the default file may be absent: a mistyped `--config` must not mean "all defaults".
    pub fn load(path: &Path) -> Result<Self> {
        let mut content = String::new();
        let read = File::open(path).and_then(|file| {
            text::decode(file)
                .take(MAX_BYTES + 1)
                .read_to_string(&mut content)
        });
        let settings = match read {
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && path == Path::new(DEFAULT_PATH) =>
            {
                Ok(Self::default())
            }
            Err(error) => Err(ErrorKind::Input.error(
                error,
                "see that the file exists and that all may read it (chmod a+r)",
            )),
            Ok(size) if size as u64 > MAX_BYTES => {
                Err(ErrorKind::Input.error("larger than 1 MiB", "give --config the settings file"))
            }
            Ok(_) => Self::parse(&content),
        };
        let settings = settings.with_context(|| path.display().to_string())?;
        Ok(Self {
            path: path.to_owned(),
            ..settings
        })
    }

    /// Whether a file that is invalid as a whole has a line that asks for observe mode.
    pub fn asks_to_observe(path: &Path) -> bool {
        let mut content = String::new();
        let _ = File::open(path).and_then(|file| {
            text::decode(file)
                .take(MAX_BYTES)
                .read_to_string(&mut content)
        });
        let lines = content
            .lines()
            .filter(|line| line.trim_start().to_ascii_lowercase().starts_with("mode"));
        let modes: Vec<_> = lines
            .map(|line| Self::parse(line).ok().map(|settings| settings.mode))
            .collect();
        modes == [Some(Mode::Observe)]
    }

    pub fn parse(content: &str) -> Result<Self> {
        let table: Table = content.parse().map_err(|error: toml::de::Error| {
            let before = content
                .get(..error.span().map_or(0, |span| span.start))
                .unwrap_or("");
            let index = before.matches('\n').count();
            let line = content.lines().nth(index).unwrap_or("");
            ErrorKind::Input.error(
                format!(
                    "line {} ({:.60}): {}",
                    index + 1,
                    line.trim(),
                    error.message()
                ),
                "write each setting once, as key = \"value\", and start other lines with #",
            )
        })?;
        let mut settings = Self::default();
        let mut seen = Vec::new();
        for (key, value) in &table {
            let name = key.to_ascii_lowercase();
            if seen.contains(&name) {
                return Err(ErrorKind::Input.error(format!("{name} is set twice"), "remove one"));
            }
            let known = settings.set(&name, value).map_err(|wanted| {
                ErrorKind::Input.error(
                    format!("bad value for {name}"),
                    format!("give it {wanted:#}"),
                )
            })?;
            if !known {
                let cure = format!("remove it, or spell it as one of {KEYS}");
                return Err(ErrorKind::Input.error(format!("unknown setting \"{key}\""), cure));
            }
            seen.push(name);
        }
        settings.check()?;
        Ok(settings)
    }

    /// Whether the key is known. An error says what the value should have been.
    fn set(&mut self, key: &str, value: &Value) -> Result<bool> {
        match key {
            "mode" => self.mode = choice(value)?,
            "slots" => self.slots = choice(value)?,
            "mems" => self.mems = choice(value)?,
            "reserved" => self.reserved = cpus(value).context("a CPU list such as \"0-1\"")?,
            "publish" => self.publish = Some(switch(value)?),
            "node_name" => self.node_name = Some(host_name(value)?),
            "node_access" => self.node_access = choice(value)?,
            "pbs_home" => self.pbs_home = Some(absolute_path(value)?),
            "pbs_bin" => self.pbs_bin = Some(absolute_path(value)?),
            "cgroup_parent" => self.cgroup_parent = cgroup_path(value)?,
            "gpus" => self.gpus = addresses(value).context("a list such as [\"0000:3b:00.0\"]")?,
            "start_timeout" => self.start_timeout = seconds(value)?,
            "client_timeout" => self.client_timeout = seconds(value)?,
            "kill_timeout" => self.kill_timeout = seconds(value)?,
            "orphan_grace" => self.orphan_grace = seconds(value)?,
            "limit_memory" => self.memory.limits = switch(value)?,
            "default_memory" => self.memory.default = DefaultMemory::read(value)?,
            "reserved_memory" => self.memory.reserved = size(value)?,
            "hide_gpus" => self.hide_gpus = switch(value)?,
            "history" => self.history = switch(value)?,
            "job_summary" => self.job_summary = switch(value)?,
            "accounting" => self.accounting = switch(value)?,
            _ => return Ok(false),
        }
        Ok(true)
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
            (!self.reserved.is_empty(), "reserved CPUs"),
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
        match &self.node_name {
            Some(name) => Ok(name.clone()),
            None => Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spacing_case_and_line_ends_change_nothing() {
        let clean = Settings::parse("mode = \"align\"\nreserved = \"0-1\"\n").unwrap();
        let typed = Settings::parse("# ours\r\n\r\n  Mode='ALIGN '\r\nRESERVED = [0, 1]").unwrap();
        assert_eq!(clean, typed);
        assert_eq!(
            (clean.mode, clean.reserved.to_string()),
            (Mode::Align, "0-1".into())
        );
    }

    #[test]
    fn memory_is_left_alone_unless_the_file_says_otherwise() {
        let rules = |content| Settings::parse(content).unwrap().memory;
        let off = "limit_memory = false\ndefault_memory = 'None'\nreserved_memory = 0";
        assert_eq!(
            [rules(""), rules(off), rules("default_memory = '0'")],
            [MemoryRules::default(); 3]
        );
        let on = rules("limit_memory = true\ndefault_memory = ' 1.5 GiB'\nreserved_memory = '2GB'");
        assert_eq!(
            (on.limits, on.default, on.reserved),
            (true, DefaultMemory::EachCpu(3 << 29), 2 << 30)
        );
    }

    #[test]
    fn publishing_is_on_unless_layouts_are_literal() {
        for (content, publishes) in [
            ("", false),
            ("mems = 'all'", false),
            ("publish = true", true),
            ("mode = 'align'", true),
            ("slots = 'core'", true),
            ("reserved = '0'", true),
            ("node_access = 'single-job'", true),
            ("mode = 'observe'\nslots = 'core'", false),
        ] {
            assert_eq!(
                Settings::parse(content).unwrap().publishes(),
                publishes,
                "{content}"
            );
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause() {
        for (content, cause) in [
            ("mdoe = 'exact'", "unknown setting \"mdoe\""),
            ("mode = 'fast'", "\"exact\", \"align\", \"observe\""),
            ("\nmode = exact", "line 2"),
            ("mode = 'exact'\nMODE = 'align'", "twice"),
            ("cgroup_parent = '../x'", "no .."),
            ("cgroup_parent = '/x'", "no leading /"),
            ("kill_timeout = 0", "seconds"),
            ("kill_timeout = nan", "seconds"),
            ("pbs_bin = 'bin'", "absolute"),
            ("node_name = '-x'", "pbsnodes"),
            ("gpus = ['../..']", "0000:3b:00.0"),
            ("limit_memory = 'yes'", "true or false"),
            ("reserved_memory = 4096", "with its unit"),
            ("reserved_memory = '4096'", "with its unit"),
            ("reserved_memory = '5%'", "with its unit"),
            ("default_memory = 'fair'", "\"share\""),
            ("mode = 'align'\npublish = false", "remove publish = false"),
        ] {
            let error = Settings::parse(content).unwrap_err();
            assert_eq!(ErrorKind::of(&error), ErrorKind::Input);
            assert!(error.to_string().contains(cause), "{content}: {error}");
        }
    }
}
