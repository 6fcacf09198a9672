//! Describes the node's hardware as plain values, and says which CPUs each of the server's slots
//! stands for.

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

/// The CPUs that are online. This is much quicker than loading the topology.
pub fn online_cpus() -> Result<Cpus> {
    const ONLINE: &str = "/sys/devices/system/cpu/online";
    Ok(files::read(ONLINE.as_ref())?
        .with_context(|| format!("there is no {ONLINE}"))?
        .parse()?)
}

/// A number that changes when the CPU goes offline and comes back. It is the inode of a sysfs
/// directory that the kernel makes again each time.
pub fn plug_id(cpu: u32) -> u64 {
    std::fs::metadata(format!("/sys/devices/system/cpu/cpu{cpu}/topology"))
        .map_or(0, |found| found.ino())
}

/// A text that changes whenever the result of `this_machine` may have changed, so that the result
/// can be cached. It covers the online CPUs and memory, the pools of huge pages, and our release.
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
