//! The mark that a job is ready for its tasks. The starter shares this file.
//!
//! A ticket is a symbolic link that only root can make, and its target is the text. So it is made
//! whole or not at all, is read in one system call, and takes no space on a full `/run`.

mod format;

use std::{fs, path::PathBuf};

pub use self::format::*;

#[derive(Clone, Debug, PartialEq)]
pub struct Ticket {
    /// `None` where an unconfined job's owner is unknown.
    pub uid: Option<u32>,
    /// `None` for a job whose tasks pass unconfined.
    pub cpuset: Option<Address>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    /// As in `/proc/PID/cgroup`: `/torque/113051.server`.
    pub cgroup: PathBuf,
    pub mount: PathBuf,
}

impl Ticket {
    pub fn read(store: &str, job: &str) -> Option<Self> {
        let target =
            is_job_id(job).then(|| fs::read_link(format!("{store}/{TICKETS}/{job}")).ok())??;
        let (uid, address) = fields(target.to_str()?);
        Some(Self {
            uid,
            cpuset: address.map(|(cgroup, mount)| Address {
                cgroup: cgroup.into(),
                mount: mount.into(),
            }),
        })
    }
}
