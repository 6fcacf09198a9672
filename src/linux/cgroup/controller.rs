//! The controllers besides cpuset. On v1 each can have a hierarchy of its own.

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
}

impl Controller {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Cpuacct, Self::Devices];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Cpuacct => "cpuacct",
            Self::Devices => "devices",
        }
    }

    /// A file that only this controller has, on v1.
    pub fn v1_file(self) -> &'static str {
        match self {
            Self::Memory => "memory.limit_in_bytes",
            Self::Cpuacct => "cpuacct.usage",
            Self::Devices => "devices.deny",
        }
    }

    /// On v1: whether the site has limited this process in the hierarchy of `cgroup`, as by the mom's
    /// unit. A job that we put into `cgroup` would leave that limit.
    pub fn limits_this_process(self, cgroup: &Cgroup) -> Result<bool> {
        let path = process::cgroup(process::own_pid(), self.name());
        let Some(path) = path.filter(|path| path.parent().is_some()) else {
            return Ok(false);
        };
        let own = cgroup.named(path);
        match self {
            Self::Memory => memory::is_under_a_limit(&own),
            Self::Cpuacct => cpu::has_a_quota(&own),
            // A job joins it only where the settings ask for that.
            Self::Devices => Ok(false),
        }
    }

    /// The usual place spares most nodes the reading of their whole mount table.
    pub(super) fn v1_mount(self) -> Option<Arc<Path>> {
        let is_its_root = |mount: &&Path| {
            mount.join(self.v1_file()).exists() && mount.join(ROOT_ONLY_FILE).exists()
        };
        let elsewhere = || {
            // The task notes separate mounts by blanks.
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
