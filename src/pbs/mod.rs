//! What Torque and OpenPBS have in common: their spellings, their live answers and their clients.

pub mod access;
pub mod asked;
mod attributes;
mod clients;
pub mod comment;
pub mod conf;
mod duration;
mod exec_host;
pub mod exec_vnode;
mod hold;
mod job;
mod job_id;
pub mod json;
mod memory;
mod mom_home;
mod more_memory;
pub mod report;
pub mod server;
mod server_node;
mod size;
pub mod xml;

pub use asked::Asked;
pub use attributes::Attributes;
pub use clients::Clients;
pub use duration::parse_duration;
pub use exec_host::{ExecHost, Host, find_host, is_host_name, same_host, short_name};
pub use hold::Hold;
#[cfg(test)]
pub use job::tests::job as test_job;
pub use job::{Detail, Job, Shown};
pub use job_id::JobId;
pub use memory::{Share, UnknownShare};
pub use mom_home::{MomHome, MomsJobs};
pub use more_memory::MoreMemory;
pub use server::{Answer, Server};
pub use server_node::{ServerNode, Status};
pub use size::parse_size;

/// Which PBS a record or a client belongs to. In OpenPBS's `exec_host` the numbers are no cores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flavor {
    #[default]
    Torque,
    OpenPbs,
}
