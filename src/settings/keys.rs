//! The table of all keys of the settings file. `docs/settings.md` explains each key to admins.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::ValueEnum;
use cpusetctl_linux::{machine::SlotKind, sets::Cpus};
use cpusetctl_place::{MemoryNodes, Mode, ThreadsPerCore};
use serde::Serialize;
use serde_json::{Value, json};
use toml::de::DeValue;

use super::{
    DEFAULT_PATH, DefaultMemory, NodeAccess, NodeResources,
    values::{
        absolute_path, addresses, cgroup_path, choice, count, cpus, default_memory, host_name,
        optional, seconds, size, switch, threads_per_core,
    },
};

/// Defines `Settings` and `KEYS` from a table, so that each key is listed once. A row has the key,
/// its type, its default, the function that reads its value from the file, and the function that
/// turns the value into JSON.
macro_rules! settings {
    ($($(#[$doc:meta])* $key:ident: $type:ty = $default:expr, $read:expr, $show:expr;)*) => {
        /// The settings that are in force on one host.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $($(#[$doc])* pub $key: $type,)*
            /// The file that the settings were read from.
            pub path: PathBuf,
            /// Whether the file has the key `slots`. If it hasn't, `slots_for` may choose the kind.
            pub states_slots: bool,
            /// Whether one reserved thread reserves its whole core: see `reserved_on`.
            pub reserves_whole_cores: bool,
            /// Each queue that has a section, with all the settings of that queue's jobs.
            pub queues: Vec<(String, Settings)>,
        }

        /// All keys, in the order in which `config` prints them.
        pub const KEYS: &[&str] = &[$(stringify!($key)),*];

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($key: $default,)*
                    path: DEFAULT_PATH.into(),
                    states_slots: false,
                    reserves_whole_cores: false,
                    queues: Vec::new(),
                }
            }
        }

        impl Settings {
            /// Gives `key` a value from the file, and returns false if there is no such key.
            /// An error says what the value should have been.
            pub fn set(&mut self, key: &str, value: &DeValue) -> Result<bool> {
                match key {
                    $(stringify!($key) => self.$key = $read(value)?,)*
                    _ => return Ok(false),
                }
                self.states_slots |= key == "slots";
                Ok(true)
            }

            /// Each key with its value. Sizes are in bytes, and times in seconds.
            pub fn values(&self) -> Vec<(&'static str, Value)> {
                vec![$((stringify!($key), $show(&self.$key))),*]
            }
        }
    };
}

settings! {
    mode: Mode = Mode::Exact, choice, as_word;
    /// What a slot's number stands for. Under OpenPBS, ask `slots_for` instead.
    slots: SlotKind = SlotKind::Os, choice, as_word;
    /// Where a slot is a core, how many of that core's threads a job may use.
    threads_per_core: ThreadsPerCore = ThreadsPerCore::All, threads_per_core, as_word_or_one;
    /// CPUs that no job gets. `reserved_on` adds the CPUs of `reserved_cores` to them.
    reserved: Cpus = Cpus::default(), cpus, as_is;
    /// How many cores no job gets, counted from the first in hwloc's order.
    reserved_cores: usize = 0, count, as_is;
    mems: MemoryNodes = MemoryNodes::All, choice, as_word;
    node_access: NodeAccess = NodeAccess::Shared, choice, as_word;
    /// Who tells an OpenPBS server how large the node is.
    node_resources: NodeResources = NodeResources::Server, choice, as_word;
    /// Whether a job's layout is written to the server. If the file doesn't say, `publishes` decides.
    publish: Option<bool> = None, optional(switch), as_is;
    /// The GPUs' PCI addresses, in the order of the numbers in `exec_gpus`.
    gpus: Vec<String> = Vec::new(), addresses, as_is;
    /// Whether a job is kept from opening the GPUs that it wasn't given.
    hide_gpus: bool = false, switch, as_is;

    /// Whether `CUDA_VISIBLE_DEVICES` names whole GPUs by their UUIDs, as it does MIG instances.
    cuda_uuids: bool = false, switch, as_is;

    /// Whether what each job's GPUs do is sampled.
    gpu_usage: bool = false, switch, as_is;

    /// Whether a job's request for memory is also its limit.
    limit_memory: bool = false, switch, as_is;
    default_memory: DefaultMemory = DefaultMemory::None, default_memory, as_word_or_bytes;
    /// Whether a limited job that states no `vmem` may swap.
    allow_swap: bool = false, switch, as_is;
    /// The bytes that are kept from all jobs together, for the system.
    reserved_memory: u64 = 0, size, as_is;

    /// Whether each run that ends is added to the history file.
    history: bool = true, switch, as_is;
    /// A directory that all nodes share. Each node also writes its history there.
    history_dir: Option<PathBuf> = None, optional(absolute_path), as_is;
    /// Whether users can read the owners, requests and usage of other users' jobs.
    show_other_users: bool = false, switch, as_is;
    /// Whether a job's output ends with what the job asked for, got and used.
    job_summary: bool = false, switch, as_is;
    /// Whether OpenPBS's `resources_used` comes from the cgroups.
    accounting: bool = false, switch, as_is;

    /// The server's name for this node, if that isn't the host name.
    node_name: Option<String> = None, optional(host_name), as_is;
    /// The directory that holds `mom_priv`.
    pbs_home: Option<PathBuf> = None, optional(absolute_path), as_is;
    /// The directory that holds `qstat`.
    pbs_bin: Option<PathBuf> = None, optional(absolute_path), as_is;
    /// The jobs' parent cgroup, relative to the mount or to the systemd scope.
    cgroup_parent: PathBuf = "torque".into(), cgroup_path, as_is;

    /// How long all the waits of one start may take together.
    start_timeout: Duration = Duration::from_secs(40), seconds, as_seconds;
    /// How long one call of a PBS client, such as `qstat`, may take.
    client_timeout: Duration = Duration::from_secs(10), seconds, as_seconds;
    /// How long a job's processes get to die before the job counts as stuck.
    kill_timeout: Duration = Duration::from_secs(10), seconds, as_seconds;
    /// How long the mom must have had no file for a job before the job is reaped without the
    /// server's confirmation.
    orphan_grace: Duration = Duration::from_secs(600), seconds, as_seconds;
}

/// The keys that a queue's section can have. Each affects only the job that it applies to.
pub const QUEUE_KEYS: [&str; 7] = [
    "threads_per_core",
    "mems",
    "limit_memory",
    "default_memory",
    "allow_swap",
    "hide_gpus",
    "job_summary",
];

fn as_is(value: &impl Serialize) -> Value {
    json!(value)
}

fn as_word(choice: &impl ValueEnum) -> Value {
    let word = choice.to_possible_value();
    json!(word.as_ref().map(|word| word.get_name()))
}

fn as_word_or_bytes(default: &DefaultMemory) -> Value {
    match default {
        DefaultMemory::None => json!("none"),
        DefaultMemory::Share => json!("share"),
        DefaultMemory::EachCpu(bytes) => json!(bytes),
    }
}

fn as_word_or_one(threads: &ThreadsPerCore) -> Value {
    match threads {
        ThreadsPerCore::All => json!("all"),
        ThreadsPerCore::One => json!(1),
    }
}

fn as_seconds(time: &Duration) -> Value {
    match time.subsec_nanos() {
        0 => json!(time.as_secs()),
        _ => json!(time.as_secs_f64()),
    }
}
