//! All that cpusetctl asks of Linux: cgroups, processes, privileges, hwloc and GPUs.
//!
//! This crate also has the small types that every other crate needs: errors with cures, sets of
//! numbers, sizes and safe text.

pub mod cgroup;
pub mod host_name;
pub mod machine;
pub mod problem;
pub mod sets;
pub mod size;
pub mod sys;
pub mod text;
#[path = "../../hooks/ticket/mod.rs"]
pub mod ticket;
