//! Every key of the settings file: how it is read, and how it is shown.

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::{Value, json};
use toml::de::DeValue;

use super::{
    DefaultMemory, Settings,
    values::{
        absolute_path, addresses, cgroup_path, choice, count, cpus, host_name, seconds, size,
        switch,
    },
};

/// Those that concern one job alone, and so can differ from queue to queue.
pub const OF_ONE_JOB: [&str; 5] = [
    "mems",
    "limit_memory",
    "default_memory",
    "hide_gpus",
    "job_summary",
];

impl Settings {
    /// Whether the key is known. An error says what the value should have been.
    pub(super) fn set(&mut self, key: &str, value: &DeValue) -> Result<bool> {
        match key {
            "mode" => self.mode = choice(value)?,
            "slots" => (self.slots, self.states_slots) = (choice(value)?, true),
            "mems" => self.mems = choice(value)?,
            "reserved" => self.reserved = cpus(value).context("a CPU list such as \"0-1\"")?,
            "reserved_cores" => self.reserved_cores = count(value)?,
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
            "show_other_users" => self.show_other_users = switch(value)?,
            "job_summary" => self.job_summary = switch(value)?,
            "accounting" => self.accounting = switch(value)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Each key with its value in force: sizes in bytes, times in seconds.
    pub fn values(&self) -> Vec<(&'static str, Value)> {
        let default_memory = match self.memory.default {
            DefaultMemory::None => json!("none"),
            DefaultMemory::Share => json!("share"),
            DefaultMemory::EachCpu(bytes) => json!(bytes),
        };
        vec![
            ("mode", word(&self.mode)),
            ("slots", word(&self.slots)),
            ("reserved", json!(self.reserved)),
            ("reserved_cores", json!(self.reserved_cores)),
            ("mems", word(&self.mems)),
            ("node_access", word(&self.node_access)),
            ("publish", json!(self.publishes())),
            ("gpus", json!(self.gpus)),
            ("hide_gpus", json!(self.hide_gpus)),
            ("limit_memory", json!(self.memory.limits)),
            ("default_memory", default_memory),
            ("reserved_memory", json!(self.memory.reserved)),
            ("history", json!(self.history)),
            ("show_other_users", json!(self.show_other_users)),
            ("job_summary", json!(self.job_summary)),
            ("accounting", json!(self.accounting)),
            ("node_name", json!(self.node_name)),
            ("pbs_home", json!(self.pbs_home)),
            ("pbs_bin", json!(self.pbs_bin)),
            ("cgroup_parent", json!(self.cgroup_parent)),
            ("start_timeout", time(self.start_timeout)),
            ("client_timeout", time(self.client_timeout)),
            ("kill_timeout", time(self.kill_timeout)),
            ("orphan_grace", time(self.orphan_grace)),
        ]
    }
}

fn word(choice: &impl ValueEnum) -> Value {
    json!(
        choice
            .to_possible_value()
            .as_ref()
            .map(|word| word.get_name())
    )
}

fn time(time: std::time::Duration) -> Value {
    match time.subsec_nanos() {
        0 => json!(time.as_secs()),
        _ => json!(time.as_secs_f64()),
    }
}

/// `None` if no key is much like it.
pub(super) fn nearest(unknown: &str) -> Option<&'static str> {
    const ALIKE: u32 = 730;
    let unknown: String = unknown.chars().take(40).collect();
    let likeness = |key: &&str| (strsim::jaro(key, &unknown) * 1000.0) as u32;
    let keys = Settings::default().values().into_iter().map(|(key, _)| key);
    keys.max_by_key(likeness)
        .filter(|key| likeness(key) >= ALIKE)
}
