//! The hardware as a plain value, and which part of it each slot stands for.

pub mod gpu;
mod hwloc;
mod model;
mod slot_map;

pub use hwloc::{from_description, this_machine};
pub use model::{Domain, Machine, MemoryNode, Thread};
pub use slot_map::{SlotKind, SlotMap};
