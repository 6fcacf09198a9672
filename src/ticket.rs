//! The mark that a job is ready for its tasks. The starter and its setuid helper share this file.
//!
//! A ticket is a symbolic link that only root can make, and its target is the text. So it is made
//! whole or not at all, is read in one system call, and takes no space on a full `/run`.

use std::{fs, path::PathBuf};

pub const TICKETS: &str = "/run/cpusetctl/ready";

/// `UID CGROUP MOUNT`, or `UID` alone for a job whose tasks pass unconfined.
#[derive(Clone, Debug, PartialEq)]
pub struct Ticket {
    /// `*` where an unconfined job's owner is unknown.
    pub uid: Option<u32>,
    pub cpuset: Option<Address>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    /// As in `/proc/PID/cgroup`: `/torque/113051.server`.
    pub cgroup: PathBuf,
    pub mount: PathBuf,
}

impl Ticket {
    pub fn read(job: &str) -> Option<Self> {
        let target = is_job_id(job).then(|| fs::read_link(format!("{TICKETS}/{job}")).ok())??;
        let mut fields = target.to_str()?.splitn(3, ' ');
        let uid = fields.next()?.parse().ok();
        let address = fields.next().zip(fields.next());
        Some(Self {
            uid,
            cpuset: address.map(|(cgroup, mount)| Address {
                cgroup: cgroup.into(),
                mount: mount.into(),
            }),
        })
    }
}

/// Safe as a file name, and never the name of a cgroup's control file.
pub fn is_job_id(text: &str) -> bool {
    text.len() <= 240
        && text.starts_with(|first: char| first.is_ascii_digit())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-[]:@".contains(&byte))
}

/// A process's cpuset, from the text of `/proc/PID/cgroup`: v1's if there is one, else v2's.
pub fn cpuset_cgroup(membership: &str) -> Option<&str> {
    let is_v1_cpuset = |line: &&str| {
        line.split(':')
            .nth(1)
            .is_some_and(|list| list.split(',').any(|name| name == "cpuset"))
    };
    let line = membership
        .lines()
        .find(is_v1_cpuset)
        .or(membership.lines().find(|line| line.starts_with("0::")))?;
    line.splitn(3, ':').nth(2)
}
