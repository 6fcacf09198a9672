//! What outlives a user's processes and still takes memory: files in `/dev/shm`, and SysV IPC objects.
//! `survey` counts them, and `remove_as_user` removes them.
//!
//! Root only reads here. Everything is removed with the user's own rights, so no trick with names or
//! links can remove more than the user could.

mod ipc;
mod processes;
mod shm;

use std::{
    collections::BTreeMap,
    fmt,
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::Result;

pub use self::{processes::process_of, shm::check_can_tell_open_files};
use super::{Deadline, background, files, privilege};
use crate::text::{counted, size};

/// Ends a removal that hangs, for example on a mount below `/dev/shm` whose server is gone.
const TIME_LIMIT: Duration = Duration::from_secs(3600);
const USUAL_FIRST_UID: u32 = 1000;
/// Services that have no account of their own run as `nobody`, or under one of systemd's dynamic uids.
const SHARED_UIDS: std::ops::RangeInclusive<u32> = 61184..=65535;

/// A number of files, directories and IPC objects, and the memory that they take.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Amount {
    pub count: u64,
    pub bytes: u64,
}

/// What each user has.
pub struct Survey {
    pub by_uid: BTreeMap<u32, Amount>,
    /// False if the time ran out, or a directory was closed to the caller.
    pub is_complete: bool,
}

/// What became of a user's leftovers.
#[derive(Default)]
pub struct Swept {
    removed: Amount,
    kept: u64,
}

/// Whether the uid is a person's, and not root's or a service's.
pub fn is_ordinary_user(uid: u32) -> bool {
    let definitions = files::read(Path::new("/etc/login.defs")).ok().flatten();
    is_ordinary(uid, &definitions.unwrap_or_default())
}

fn is_ordinary(uid: u32, login_defs: &str) -> bool {
    let first = login_defs.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == "UID_MIN").then(|| words.next()?.parse().ok())?
    });
    uid >= first.unwrap_or(USUAL_FIRST_UID).max(1) && !SHARED_UIDS.contains(&uid)
}

/// Gives this process the lowest priority. A job's end runs at the highest.
pub fn yield_to_jobs() {
    let _ = rustix::process::setpriority_process(None, 19);
}

pub fn survey(deadline: Deadline) -> Result<Survey> {
    let mut survey = Survey {
        by_uid: BTreeMap::new(),
        is_complete: true,
    };
    for object in ipc::all()? {
        survey
            .by_uid
            .entry(object.uid)
            .or_default()
            .add(object.bytes);
    }
    shm::count(&mut survey, deadline)?;
    Ok(survey)
}

/// Gives up root for good, and removes what the user has left. Whatever is in use, or has changed
/// since the user's job `ended`, stays. Only a child process calls this.
pub fn remove_as_user(uid: u32, ended: SystemTime) -> Result<Swept> {
    background::die_after(TIME_LIMIT);
    let ended = ended.duration_since(SystemTime::UNIX_EPOCH)?;
    // Only root can see what other users' processes have.
    let held_inodes = processes::inodes_held_below(shm::DIRECTORY.as_ref());
    let awaited_queues = match ipc::has_queue(uid)? {
        true => processes::awaited_queues(),
        false => Vec::new(),
    };
    privilege::become_user(uid)?;

    let mut swept = Swept::default();
    ipc::remove(uid, ended.as_secs(), &awaited_queues, &mut swept)?;
    shm::remove(uid, ended, &held_inodes, &mut swept)?;
    Ok(swept)
}

impl Amount {
    fn add(&mut self, bytes: u64) {
        self.count += 1;
        self.bytes += bytes;
    }
}

impl Swept {
    pub fn is_empty(&self) -> bool {
        self.removed.count + self.kept == 0
    }

    fn note(&mut self, is_removed: bool, bytes: u64) {
        match is_removed {
            true => self.removed.add(bytes),
            false => self.kept += 1,
        }
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items = counted(self.count, "items");
        write!(out, "{} in {items}", size(self.bytes))
    }
}

impl fmt::Display for Swept {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "removed {}", self.removed)?;
        match self.kept {
            0 => Ok(()),
            count => write!(out, ", and kept {count} that may be in use"),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn root_and_services_are_no_ordinary_users() {
        let old_site = "#UID_MIN 2000\nSYS_UID_MIN 100\nUID_MIN\t\t 500\n";
        for (uid, login_defs, expected) in [
            (0, "UID_MIN 0", false),
            (999, "", false),
            (1000, "UID_MIN many", true),
            (499, old_site, false),
            (500, old_site, true),
            (65534, "", false),
            (1_200_345, "", true),
        ] {
            assert_eq!(
                super::is_ordinary(uid, login_defs),
                expected,
                "{uid} {login_defs}"
            );
        }
    }
}
