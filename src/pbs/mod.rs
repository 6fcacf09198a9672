//! Everything that is PBS's: its spellings, its formats, its clients and the mom's files.

pub mod access;
pub mod asked;
mod attributes;
mod clients;
pub mod comment;
pub mod conf;
mod exec_host;
pub mod exec_vnode;
#[cfg(test)]
mod fuzz;
mod job;
mod job_id;
mod memory;
mod mom;
pub mod mom_config;
pub mod report;
pub mod saved;
pub mod server;
mod server_node;
mod size;
pub mod xml;

pub use asked::Asked;
pub use attributes::Attributes;
pub use exec_host::{ExecHost, Host, find_host, is_host_name, same_host, short_name};
#[cfg(test)]
pub use job::tests::job as test_job;
pub use job::{Detail, Job, Shown};
pub use job_id::JobId;
pub use mom::{Mom, MomsJobs};
pub use server::{Answer, Server};
pub use server_node::{ServerNode, Status};
pub use size::parse_size;
