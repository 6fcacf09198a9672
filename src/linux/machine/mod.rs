//! The hardware as a plain value, and which part of it each slot stands for.

pub mod busy;
pub mod gpu;
mod hwloc;
pub mod meminfo;
mod model;
mod slot_map;

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};

pub use hwloc::{from_description, this_machine};
pub use model::{Domain, Machine, MemoryNode, Thread};
pub use slot_map::{SlotKind, SlotMap};

use crate::{sets::Cpus, sys::files};

/// Without the cost of loading the topology.
pub fn online_cpus() -> Result<Cpus> {
    const ONLINE: &str = "/sys/devices/system/cpu/online";
    Ok(files::read(ONLINE.as_ref())?
        .with_context(|| format!("there is no {ONLINE}"))?
        .parse()?)
}

/// Changes when the CPU goes offline and comes back, since the kernel makes that directory anew.
pub fn plug_id(cpu: u32) -> u64 {
    std::fs::metadata(format!("/sys/devices/system/cpu/cpu{cpu}/topology"))
        .map_or(0, |found| found.ino())
}

/// Changes whenever `this_machine` could: with the CPUs and memory that are online, with the pools
/// of huge pages, and with the release.
pub fn fingerprint() -> Result<String> {
    // A kernel without NUMA has no such file.
    let nodes = files::read("/sys/devices/system/node/has_memory".as_ref())?.unwrap_or_default();
    let bytes = nix::sys::sysinfo::sysinfo()?.ram_total();
    Ok(format!(
        "{} {} {} {bytes} {}",
        env!("CARGO_PKG_VERSION"),
        online_cpus()?,
        nodes.trim(),
        meminfo::huge_page_pools()?
    ))
}
