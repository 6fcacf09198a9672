//! Finds the instances that NVIDIA's MIG has split a GPU into.
//!
//! A GPU is split into *GPU instances*, which each have their own memory, and each of those into
//! *compute instances*. A program runs on one compute instance. For that it opens the GPU's own device,
//! and a device in `/dev/nvidia-caps` for each of the two instances.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Devices, Gpu, NVIDIA, cards::NVIDIA_DRIVER};
use crate::sys::files;

/// This has a line such as `gpu0/gi1/ci0/access 13` for each instance that could ever exist.
const MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";

/// The driver's ids of a GPU instance, and of a compute instance within it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Instance {
    pub gpu: u32,
    pub compute: u32,
}

/// The compute instances of the GPU with this `minor`. If it has any, the devices of all its possible
/// instances are returned too.
pub(super) fn instances(whole: &Gpu, minor: u32) -> Result<(Vec<Gpu>, Devices)> {
    let directory = Path::new(NVIDIA_DRIVER).join(format!("capabilities/gpu{minor}/mig"));
    let mut found = Vec::new();
    for gpu in ids(&directory, "gi")? {
        let computes = ids(&directory.join(format!("gi{gpu}")), "ci")?;
        found.extend(
            computes
                .into_iter()
                .map(|compute| Instance { gpu, compute }),
        );
    }
    if found.is_empty() {
        return Ok(Default::default());
    }
    found.sort();
    let (major, table) = (major()?, files::read(MINORS.as_ref())?.unwrap_or_default());
    let prefix = format!("gpu{minor}/");
    let entry = |line| {
        let (name, minor) = str::strip_prefix(line, &prefix)?.split_once("/access ")?;
        Some((name, minor.parse::<u32>().ok()?))
    };
    let minors: HashMap<_, _> = table.lines().filter_map(entry).collect();
    let device = |name: String| {
        let minor = minors.get(name.as_str());
        anyhow::Ok((
            major,
            *minor.with_context(|| format!("{MINORS} lacks {prefix}{name}"))?,
        ))
    };
    let as_gpu = |instance @ Instance { gpu, compute }| {
        let of_instances = [
            device(format!("gi{gpu}/ci{compute}"))?,
            device(format!("gi{gpu}"))?,
        ];
        Ok(Gpu {
            devices: [&of_instances[..], &[(NVIDIA, minor)]].concat(),
            uuid: None,
            instance: Some(instance),
            ..whole.clone()
        })
    };
    let instances = found.into_iter().map(as_gpu).collect::<Result<_>>()?;
    Ok((
        instances,
        [(major, minors.values().copied().collect())].into(),
    ))
}

/// The numbers in those of the directory's names that start with `prefix`.
fn ids(directory: &Path, prefix: &str) -> Result<Vec<u32>> {
    let id = |name: &String| name.strip_prefix(prefix)?.parse().ok();
    Ok(files::names(directory)?.iter().filter_map(id).collect())
}

/// The major number of `/dev/nvidia-caps`, which the kernel chooses when the driver is loaded.
fn major() -> Result<u32> {
    let devices = files::read("/proc/devices".as_ref())?.unwrap_or_default();
    let major = |line: &str| line.strip_suffix(" nvidia-caps")?.trim().parse().ok();
    (devices.lines().find_map(major)).context("/proc/devices lacks nvidia-caps, which MIG needs")
}
