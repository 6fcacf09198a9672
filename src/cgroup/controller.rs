//! The controllers besides cpuset. On v1 each can have a hierarchy of its own.

use std::path::{Path, PathBuf};

use anyhow::Result;
use cgroups_rs::fs::hierarchies::mountinfo_self;
use serde::{Deserialize, Serialize};

use super::{
    Cgroup, Version, cpu,
    hierarchy::{ROOT_ONLY_FILE, V2_MOUNT},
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
        let own = Cgroup::new(Version::V1, &cgroup.address.mount, path);
        match self {
            Self::Memory => memory::is_under_a_limit(&own),
            Self::Cpuacct => cpu::has_a_quota(&own),
            // A job joins it only where the settings ask for that.
            Self::Devices => Ok(false),
        }
    }

    /// The usual place spares most nodes the reading of their whole mount table.
    pub(super) fn v1_mount(self) -> Option<PathBuf> {
        let is_its_root = |mount: &PathBuf| {
            mount.join(self.v1_file()).exists() && mount.join(ROOT_ONLY_FILE).exists()
        };
        let elsewhere = || {
            let mounts = mountinfo_self().into_iter().map(|mount| mount.mount_point);
            // The task notes separate mounts by blanks.
            mounts
                .filter(|mount| !mount.to_string_lossy().contains(' '))
                .find(is_its_root)
        };
        Some(Path::new(V2_MOUNT).join(self.name()))
            .filter(is_its_root)
            .or_else(elsewhere)
    }
}
