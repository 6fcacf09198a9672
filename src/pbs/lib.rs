//! Runs the clients of Torque and OpenPBS, such as `qstat` and `pbsnodes`, and reads their answers.
//!
//! Start with `Server`, which asks, and with `Job` and `ServerNode`, which hold the answers. A
//! job's start runs this code as root. The readers of output that people have saved or pasted are
//! in `cpusetctl-inspect`, which a start can't reach.

pub mod access;
mod array_id;
pub mod asked;
mod attributes;
mod clients;
pub mod comment;
pub mod conf;
mod duration;
mod ended_jobs;
pub mod ending;
mod exec_host;
pub mod exec_vnode;
pub mod gpu_use;
mod hold;
pub mod host_usage;
mod job;
pub mod json;
mod memory;
pub mod missing_hosts;
pub mod momctl;
pub mod more_memory;
mod notice;
pub mod outage;
mod preemption;
pub mod report;
pub mod server;
mod server_node;
mod server_view;
pub mod slowness;
pub mod xml;

pub use array_id::ArrayId;
pub use asked::Asked;
pub use attributes::Attributes;
pub use clients::Clients;
pub use cpusetctl_linux::{
    host_name::{is_host_name, same_host, short_name},
    size::parse_size,
};
pub use cpusetctl_node::{Answer, JobId, JobState, MomHome, MomsJobs, Share, UnknownShare};
pub use duration::parse_duration;
pub use exec_host::{ExecHost, Host, find_host};
pub use hold::Hold;
pub use job::example as test_job;
pub use job::{Detail, Job, Shown, is_on_nodes, is_running, parse_state};
pub use server::Server;
pub use server_node::{ServerNode, Status, job_items, why_no_job_fits};

/// Which PBS a record or a client belongs to. One difference matters everywhere: the numbers in
/// Torque's `exec_host` are slots, which stand for CPUs, but those in OpenPBS's don't name CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flavor {
    #[default]
    Torque,
    OpenPbs,
}
