//! The store: our files in `/run/cpusetctl`. They describe this node and its jobs, and last until
//! the next boot.
//!
//! | file | holds | who writes it |
//! |---|---|---|
//! | `lock`, `*.lock` | nothing; see [`Lock`] and [`Turn`] | |
//! | `jobs/ID.json` | a job's [`Record`] | the holder of the lock |
//! | `public/ID` | the part of that record which other users may read | the holder of the lock |
//! | `ready/ID` | a job's ticket, which lets its tasks start | the holder of the lock |
//! | `node.json` | the node's [`Facts`] | the holder of the lock |
//! | `sweepers/UID` | the process that was last to remove that user's leftovers | the holder of the lock |
//! | `failures` | the [`Failures`] of the last starts | any start, and the health check |
//! | one for each [`Cache`] | what can be found out again | any call that runs as root |
//!
//! The directories `sockets/` and `discarded/` hold users' own files: see `sockets.rs`. Only root
//! can open the locks. Without `show_other_users`, a record is closed to all but root and the job's
//! owner. Every user may read the rest of the store. Changes to a job go through `gate.rs`.

mod cache;
mod description;
mod facts;
mod failures;
mod lock;
mod migration;
mod record;
mod sockets;
mod sweepers;

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::Result;
use nix::sys::statvfs::{FsFlags, statvfs};

pub use self::{
    description::Description,
    facts::Facts,
    record::{Placement, Record, Run, State},
};
pub(crate) use self::{
    failures::{Failures, Fault},
    lock::Lock,
};
use cpusetctl_linux::ticket::{STORE, TICKETS, Ticket};

use crate::{JobId, sys::files};

const RECORDS: &str = "jobs";
/// For each record that other users can't read, this directory has the part that they may know.
const PUBLIC_RECORDS: &str = "public";
const FACTS: &str = "node.json";
const FAILURES: &str = "failures";
const LOCK: &str = "lock";
/// This directory holds the socket directories of ended jobs, until their contents have been
/// removed.
const DISCARDED: &str = "discarded";
/// A start makes fewer files than this.
const INODES_FOR_A_START: u64 = 16;

/// A kind of work that can hang, and so is done by a child process without the node's lock. Each
/// kind has its own lock file. So the children take turns, and at most one of them hangs.
#[derive(Clone, Copy)]
pub(crate) enum Turn {
    History,
    SharedHistory,
    JointLimit,
    Gpus,
}

/// A stored copy of something that can be found out again. If a copy is damaged or can't be
/// written, the call goes on as if there were no copy.
#[derive(Clone, Copy)]
pub enum Cache {
    /// hwloc's description of the machine.
    Machine,
    /// What `nvidia-smi` has last said about the GPUs and their partitions.
    Gpus,
    /// The last settings file that was valid.
    Settings,
    /// The `ncpus` of each of this host's vnodes, as an OpenPBS server last told them.
    Ncpus,
    /// The name and the `sharing` of the host's own vnode, as an OpenPBS server last told them.
    Vnode,
    /// With `node_resources`: the node's size as an OpenPBS server has last taken it from us.
    Size,
    /// The controllers that the running Torque mom manages by itself.
    MomsControllers,
    /// The inode of the systemd scope that was last found to outlive a kill for memory.
    ScopeSurvivesOom,
    /// The value of `show_other_users` that the files on this node were last made to follow.
    Privacy,
    /// The same for this node's files in `history_dir`, with that directory.
    SharedPrivacy,
    /// The starts that the node has refused lately. The whole causes are in syslog.
    Refusals,
}

impl Turn {
    fn file(self) -> &'static str {
        match self {
            Self::History => "history.lock",
            Self::SharedHistory => "shared-history.lock",
            Self::JointLimit => "joint-limit.lock",
            Self::Gpus => "gpus.lock",
        }
    }
}

impl Cache {
    fn file(self) -> &'static str {
        match self {
            Self::Machine => "machine.json",
            Self::Gpus => "gpus.json",
            Self::Settings => "settings.toml",
            Self::Ncpus => "ncpus.json",
            Self::Vnode => "vnode.json",
            Self::Size => "size.json",
            Self::MomsControllers => "moms-controllers.json",
            Self::ScopeSurvivesOom => "scope.json",
            Self::SharedPrivacy => "shared-history.json",
            Self::Privacy => "show-other-users.json",
            Self::Refusals => "refusals.json",
        }
    }
}

#[derive(Clone)]
pub struct Store {
    root: String,
}

impl Store {
    pub fn at(root: &str) -> Self {
        Self {
            root: root.to_owned(),
        }
    }

    pub fn of_this_node() -> Self {
        Self::at(STORE)
    }

    /// The job's record. A caller that may not read the record gets its public part.
    pub fn record(&self, id: &JobId) -> Result<Option<Record>> {
        let text = match files::read(&self.record_path(id)) {
            Err(error) if files::is_denied(&error) => {
                files::read(&self.path_for(PUBLIC_RECORDS, id))
            }
            read => read,
        };
        Ok(text?.as_deref().and_then(Record::parse))
    }

    pub fn recorded_ids(&self) -> Result<Vec<JobId>> {
        let names = files::names(&self.path(RECORDS))?;
        Ok(names
            .iter()
            .filter_map(|name| name.strip_suffix(".json")?.parse().ok())
            .collect())
    }

    pub fn ticket(&self, id: &JobId) -> Option<Ticket> {
        Ticket::read(&self.root, id.as_str())
    }

    /// Removes the job's ticket, so that no new task can start. This needs no lock, so that a job
    /// can end even while another call holds the lock.
    pub(crate) fn withdraw_ticket(&self, id: &JobId) -> Result<()> {
        files::remove(&self.path_for(TICKETS, id))
    }

    /// Whether the store's file system is writable and has room for a start.
    pub(crate) fn has_room(&self) -> bool {
        let root = Path::new(&self.root);
        let Some(found) = root.ancestors().find_map(|path| statvfs(path).ok()) else {
            return false;
        };
        // A file system without a limit counts no blocks or inodes at all.
        (found.blocks() == 0 || found.blocks_free() > 0)
            && (found.files() == 0 || found.files_free() >= INODES_FOR_A_START)
            && !found.flags().contains(FsFlags::ST_RDONLY)
    }

    fn path(&self, name: &str) -> PathBuf {
        Path::new(&self.root).join(name)
    }

    fn path_for(&self, directory: &str, id: &JobId) -> PathBuf {
        self.path(directory).join(id.as_str())
    }

    fn record_path(&self, id: &JobId) -> PathBuf {
        self.path(RECORDS).join(format!("{id}.json"))
    }

    /// Stores a short text as the target of a symbolic link. Such a link needs no data block, so it
    /// can be made even on a full `/run`.
    fn write_link(&self, path: &Path, text: &str) -> Result<()> {
        // Making a new link is atomic. To replace a link, we make a draft (the new link under a
        // temporary name) and rename it.
        symlink(text, path).or_else(|_| {
            self.in_directory(path, || {
                files::replace_with(path, |draft| symlink(text, draft))
            })
        })
    }

    fn write_file(&self, path: &Path, content: &[u8]) -> Result<()> {
        self.in_directory(path, || files::replace(path, content))
    }

    /// Calls `write`. If that fails, makes the directory of `path` and calls `write` again. Only
    /// the first write after a boot finds the directory missing, so later writes save those system
    /// calls.
    fn in_directory<T>(&self, path: &Path, write: impl Fn() -> Result<T>) -> Result<T> {
        write().or_else(|_| {
            files::make_directory(Path::new(&self.root))?;
            files::make_directory(path.parent().unwrap_or(path))?;
            write()
        })
    }
}

fn read_link(path: &Path) -> Option<String> {
    Some(fs::read_link(path).ok()?.to_string_lossy().into_owned())
}
