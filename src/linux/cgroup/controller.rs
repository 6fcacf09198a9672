//! The controllers that we use besides cpuset. On v1, each can be mounted as a separate hierarchy.

use std::{path::Path, sync::Arc};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    Cgroup, cpu,
    hierarchy::{ROOT_ONLY_FILE, V2_MOUNT, v1_mounts},
    memory,
};
use crate::sys::process;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Controller {
    Memory,
    Cpuacct,
    Devices,
    Cpu,
    Pids,
}

impl Controller {
    pub const ALL: [Self; 5] = [
        Self::Memory,
        Self::Cpuacct,
        Self::Devices,
        Self::Cpu,
        Self::Pids,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Cpuacct => "cpuacct",
            Self::Devices => "devices",
            Self::Cpu => "cpu",
            Self::Pids => "pids",
        }
    }

    /// A file that shows that a v1 hierarchy has this controller.
    pub fn v1_file(self) -> &'static str {
        match self {
            Self::Memory => "memory.limit_in_bytes",
            Self::Cpuacct => "cpuacct.usage",
            Self::Devices => "devices.deny",
            Self::Cpu => "cpu.shares",
            Self::Pids => "pids.max",
        }
    }

    /// On v1, whether the site has put a limit of this controller on our own process, for example
    /// through the mom's systemd unit. Jobs inherit that limit, and would escape it if we moved
    /// them to another cgroup. `cgroup` is any cgroup of the controller's hierarchy.
    pub fn limits_this_process(self, cgroup: &Cgroup) -> Result<bool> {
        let path = process::cgroup(process::own_pid(), self.name());
        let Some(path) = path.filter(|path| path.parent().is_some()) else {
            return Ok(false);
        };
        let own = cgroup.named(path);
        match self {
            Self::Memory => memory::is_under_a_limit(&own),
            Self::Cpuacct | Self::Cpu => cpu::has_a_quota(&own),
            // A job gets these cgroups only if the site has asked for that, with `hide_gpus` or
            // `max_processes`.
            Self::Devices | Self::Pids => Ok(false),
        }
    }

    /// Where this controller is mounted on v1. The usual place is tried first, so that most nodes
    /// never read their mount table.
    pub(super) fn v1_mount(self) -> Option<Arc<Path>> {
        let is_its_root = |mount: &&Path| {
            // The pids controller has no file in the root cgroup.
            (self == Self::Pids || mount.join(self.v1_file()).exists())
                && mount.join(ROOT_ONLY_FILE).exists()
        };
        let elsewhere = || {
            // A path with a blank can't be used, because tasks get the mounts as a list that is
            // separated by blanks.
            v1_mounts()
                .filter(|mount| mount.super_options.contains_key(self.name()))
                .map(|mount| mount.mount_point.as_path())
                .filter(|mount| !mount.to_string_lossy().contains(' '))
                .find(is_its_root)
        };
        let usual = Path::new(V2_MOUNT).join(self.name());
        let mount = Some(usual.as_path()).filter(is_its_root).or_else(elsewhere);
        mount.map(Arc::from)
    }
}
