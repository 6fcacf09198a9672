//! Everything that is PBS's: its spellings, its formats, its clients and the mom's files.

pub mod comment;
mod exec_host;
mod job;
mod job_id;
mod mom;
pub mod mom_config;
pub mod report;
pub mod server;
mod server_node;
mod size;
pub mod xml;

pub use exec_host::{ExecHost, Host, find_host, is_host_name, same_host};
#[cfg(test)]
pub use job::tests::job as test_job;
pub use job::{Job, Shown};
pub use job_id::JobId;
pub use mom::Mom;
pub use server::{Answer, Server};
pub use server_node::ServerNode;
pub use size::parse_size;
