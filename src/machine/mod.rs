//! The hardware as a plain value, and which part of it each slot stands for.

pub mod gpu;
mod hwloc;
mod model;
mod slot_map;

pub use hwloc::{from_description, this_machine};
pub use model::{Domain, Machine, MemoryNode, Thread};
pub use slot_map::{SlotKind, SlotMap};

/// Without the cost of loading the topology.
pub fn online_cpus() -> anyhow::Result<crate::sets::Cpus> {
    Ok(std::fs::read_to_string("/sys/devices/system/cpu/online")?.parse()?)
}

/// Changes whenever `this_machine` could: with the CPUs and memory that are online, and with the release.
pub fn fingerprint() -> anyhow::Result<String> {
    // A kernel without NUMA has no such file.
    let nodes = std::fs::read_to_string("/sys/devices/system/node/has_memory").unwrap_or_default();
    let bytes = nix::sys::sysinfo::sysinfo()?.ram_total();
    Ok(format!("{} {} {} {bytes}", env!("CARGO_PKG_VERSION"), online_cpus()?, nodes.trim()))
}
