//! `/run/cpusetctl`: what is kept about this node and its jobs until the next boot.
//!
//! | file | holds | who writes it |
//! |---|---|---|
//! | `lock`, `*.lock` | nothing; see [`Lock`] and [`Turn`] | |
//! | `jobs/ID.json`, `public/ID` | a job's [`Record`], and the part that other users may read | the holder of the lock |
//! | `ready/ID` | a job's ticket, which lets its tasks start | the holder of the lock |
//! | `node.json` | the node's [`Facts`] | the holder of the lock |
//! | `failures` | the last starts' [`Failures`] | any start, and `health` |
//! | one for each [`Cache`] | what can be found out again | anyone who is root |
//!
//! Below `sockets/` and `discarded/` are users' own files: see `sockets.rs`. Anyone may read all but
//! the records. Changes to a job go through `gate.rs`.

mod cache;
mod description;
mod facts;
mod failures;
mod lock;
mod migration;
mod record;
mod sockets;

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
    failures::{Failures, Fault},
    lock::Lock,
    record::{Placement, Record, Run, State},
};
use crate::{
    JobId,
    sys::files,
    ticket::{STORE, TICKETS, Ticket},
};

const RECORDS: &str = "jobs";
/// For each record that other users can't read, the part that they may know.
const PUBLIC_RECORDS: &str = "public";
const FACTS: &str = "node.json";
const FAILURES: &str = "failures";
const LOCK: &str = "lock";
/// Holds the socket directories of ended jobs, until what is in them has been removed.
const DISCARDED: &str = "discarded";
/// More than a start makes.
const INODES_FOR_A_START: u64 = 16;

/// Work that can hang, and so is done by a child process and without the node's lock. Each kind has a
/// lock of its own, so that only one process hangs in it.
#[derive(Clone, Copy)]
pub enum Turn {
    History,
    JointLimit,
}

/// Copies of what can be found out again. A copy that is torn or can't be written is as good as none.
#[derive(Clone, Copy)]
pub enum Cache {
    /// hwloc's description of the machine.
    Machine,
    /// The last settings file that was valid.
    Settings,
    /// The `ncpus` of each of this host's vnodes, as an OpenPBS server last told them.
    Ncpus,
    /// The name and the `sharing` of the host's own vnode, as an OpenPBS server last told them.
    Vnode,
    /// The controllers that the running Torque mom manages by itself.
    MomsControllers,
    /// The inode of the systemd scope that was last found to outlive a kill for memory.
    HarmlessScope,
    /// The value of `show_other_users` that the files on this node were last made to follow.
    Privacy,
}

impl Turn {
    fn file(self) -> &'static str {
        match self {
            Self::History => "history.lock",
            Self::JointLimit => "joint-limit.lock",
        }
    }
}

impl Cache {
    fn file(self) -> &'static str {
        match self {
            Self::Machine => "machine.json",
            Self::Settings => "settings.toml",
            Self::Ncpus => "ncpus.json",
            Self::Vnode => "vnode.json",
            Self::MomsControllers => "moms-controllers.json",
            Self::HarmlessScope => "scope.json",
            Self::Privacy => "show-other-users.json",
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

    /// As much of it as the caller may read.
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

    /// Stops new tasks. It needs no lock, so that a job can end whoever holds that.
    pub fn withdraw_ticket(&self, id: &JobId) -> Result<()> {
        files::remove(&self.path_for(TICKETS, id))
    }

    pub fn has_room(&self) -> bool {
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

    /// Keeps a short text as the target of a symbolic link, which takes no space on a full `/run`.
    fn write_link(&self, path: &Path, text: &str) -> Result<()> {
        // A link that is new comes whole by itself.
        symlink(text, path).or_else(|_| {
            self.in_directory(path, || {
                files::replace_with(path, |draft| symlink(text, draft))
            })
        })
    }

    fn write_file(&self, path: &Path, content: &[u8]) -> Result<()> {
        self.in_directory(path, || files::replace(path, content))
    }

    /// Only the first `write` to `path` after a boot lacks its directory.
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
