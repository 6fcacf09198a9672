//! The text of a ticket: how it is written, and how it is read.
//!
//! The setuid helper compiles this file too. The helper has no standard library, so this file uses
//! only `core` and `alloc`.

extern crate alloc;

use alloc::{format, string::String, vec::Vec};
use core::fmt;

pub const STORE: &str = "/run/cpusetctl";
/// The directory of the store that holds the tickets.
pub const TICKETS: &str = "ready";
/// The directory of the store in which releases 1.0.1 and 1.1.0 kept a second link for each job.
/// Nothing is written there now. See `Ticket::from_version_1`.
pub const OLD_TASK_NOTES: &str = "tasks";

/// The first word of a ticket. A ticket of version 1 starts with a uid or with `*`.
const VERSION_2: &str = "v2";

/// A ticket is written as one line of `NAME=VALUE` words. What a job lacks is left out:
///
/// ```text
/// v2 uid=2001 shell=4711 gpus=2 cgroup=/torque/7.s also=/sys/fs/cgroup/memory mount=/sys/fs/cgroup/cpuset
/// ```
///
/// `mount` comes last and takes the rest of the line, since that path alone can contain blanks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ticket {
    /// The job's owner. Only an unconfined job can have an unknown owner.
    pub uid: Option<u32>,
    /// The pid of the mom's child that becomes the job's shell. It is 0 if the shell runs on another
    /// node, and `None` if the prologue couldn't tell.
    pub shell: Option<i32>,
    /// The number of the job's GPUs, if the node's other GPUs are hidden from the job.
    pub gpus: Option<usize>,
    /// The UUIDs of those GPUs with commas between them, if CUDA is to be told these and not numbers.
    pub gpu_uuids: Option<String>,
    /// Where the job's tasks belong. It is `None` for a job whose tasks run unconfined.
    pub cpuset: Option<Address>,
}

/// Where a job's cgroup is. The cgroup has the same path in every hierarchy.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    /// The cgroup's path as `/proc/PID/cgroup` shows it, such as `/torque/113051.server`.
    pub cgroup: String,
    /// Where the hierarchy with the cpuset controller is mounted.
    pub mount: String,
    /// Where the other hierarchies that a task has to join are mounted. Only cgroup v1 has any.
    pub other_mounts: Vec<String>,
}

impl fmt::Display for Ticket {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{VERSION_2}")?;
        if let Some(uid) = self.uid {
            write!(out, " uid={uid}")?;
        }
        if let Some(shell) = self.shell {
            write!(out, " shell={shell}")?;
        }
        if let Some(gpus) = self.gpus {
            write!(out, " gpus={gpus}")?;
        }
        if let Some(uuids) = &self.gpu_uuids {
            write!(out, " uuids={uuids}")?;
        }
        if let Some(address) = &self.cpuset {
            write!(out, " cgroup={}", address.cgroup)?;
            for mount in &address.other_mounts {
                write!(out, " also={mount}")?;
            }
            write!(out, " mount={}", address.mount)?;
        }
        Ok(())
    }
}

impl Ticket {
    /// Reads a job's ticket, whichever release wrote it. `read_link` returns the target of the link
    /// at a path, and is passed in because the helper has its own system calls.
    pub fn read_with(
        store: &str,
        job: &str,
        read_link: impl Fn(&str) -> Option<String>,
    ) -> Option<Self> {
        if !is_job_id(job) {
            return None;
        }
        let text = read_link(&format!("{store}/{TICKETS}/{job}"))?;
        if text.starts_with(VERSION_2) {
            return Some(Self::from_version_2(&text));
        }
        let notes = read_link(&format!("{store}/{OLD_TASK_NOTES}/{job}"));
        Some(Self::from_version_1(&text, &notes.unwrap_or_default()))
    }

    fn from_version_2(text: &str) -> Self {
        let (words, mount) = text.split_once(" mount=").unzip();
        let words = words.unwrap_or(text);
        let value = |name| values(words, name).next();
        Self {
            uid: value("uid=").and_then(|uid| uid.parse().ok()),
            shell: value("shell=").and_then(|pid| pid.parse().ok()),
            gpus: value("gpus=").and_then(|count| count.parse().ok()),
            gpu_uuids: value("uuids=").map(String::from),
            cpuset: value("cgroup=").zip(mount).map(|(cgroup, mount)| Address {
                cgroup: cgroup.into(),
                mount: mount.into(),
                other_mounts: values(words, "also=").map(String::from).collect(),
            }),
        }
    }

    /// The migration for jobs that release 0.2.0, 1.0.1 or 1.1.0 started. It happens at each reading
    /// and rewrites nothing, because such a job can start a task as soon as the programs are replaced.
    ///
    /// - The `ticket` was `UID CGROUP MOUNT`, or `UID` alone for an unconfined job.
    /// - The task `notes` were `SCORE SHELL MOUNT… [gpus=COUNT]`. `SCORE` is no longer used. Release
    ///   0.2.0 wrote no notes.
    ///
    /// An unknown uid was `*`, and any other unknown number was `-`.
    fn from_version_1(ticket: &str, notes: &str) -> Self {
        let mut fields = ticket.splitn(3, ' ');
        let (uid, cgroup, mount) = (fields.next(), fields.next(), fields.next());
        let shell = notes.split(' ').nth(1);
        let gpus = values(notes, "gpus=").next();
        let other_mounts = notes.split(' ').filter(|word| word.starts_with('/'));
        Self {
            uid: uid.and_then(|uid| uid.parse().ok()),
            shell: shell.and_then(|pid| pid.parse().ok()),
            gpus: gpus.and_then(|count| count.parse().ok()),
            gpu_uuids: None,
            cpuset: cgroup.zip(mount).map(|(cgroup, mount)| Address {
                cgroup: cgroup.into(),
                mount: mount.into(),
                other_mounts: other_mounts.map(String::from).collect(),
            }),
        }
    }
}

/// Returns the rest of each word that starts with `prefix`.
fn values<'a>(words: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    words
        .split(' ')
        .filter_map(move |word| word.strip_prefix(prefix))
}

/// Whether `text` can be a job id. A job id is safe as a file name. It starts with a digit, so it is
/// never `..` or the name of a cgroup's control file.
pub fn is_job_id(text: &str) -> bool {
    text.len() <= 240
        && text.starts_with(|first: char| first.is_ascii_digit())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-[]:@".contains(&byte))
}

/// Returns a process's cgroup for `controller`. `membership` is the text of `/proc/PID/cgroup`.
///
/// A v1 line such as `3:cpuset:/torque/7.s` counts first. If no line names the controller, the v2
/// line counts, which looks like `0::/torque/7.s`.
pub fn cgroup_of<'a>(membership: &'a str, controller: &str) -> Option<&'a str> {
    let names_the_controller = |line: &&str| {
        line.split(':')
            .nth(1)
            .is_some_and(|list| list.split(',').any(|name| name == controller))
    };
    let line = membership
        .lines()
        .find(names_the_controller)
        .or(membership.lines().find(|line| line.starts_with("0::")))?;
    line.splitn(3, ':').nth(2)
}
