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
