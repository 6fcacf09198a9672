//! Everything that cpusetctl asks of the operating system, except cgroups.

pub mod acl;
pub mod affinity;
pub mod background;
pub mod bpf;
pub mod calendar;
pub mod child;
mod deadline;
pub mod files;
pub mod input;
pub mod kill;
pub mod leftovers;
pub mod oom;
pub mod own_process;
pub mod privilege;
pub mod process;
pub mod syslog;
#[cfg(target_feature = "crt-static")]
mod udev_stubs;
pub mod user;

pub use deadline::Deadline;
