//! `/run/cpusetctl`: what is kept about this node's jobs until the next boot. Anyone may read
//! all but the records. Changes to a job need the [`Lock`], and go through `lifecycle/gate.rs`.

mod cache;
mod description;
mod endings;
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
    failures::Failures,
    lock::Lock,
    record::{Placement, Record, Run, State},
};
use crate::{
    machine::SlotMap,
    pbs::JobId,
    sys::files,
    task_notes::TaskNotes,
    ticket::{STORE, TASK_NOTES, TICKETS, Ticket},
};

const RECORDS: &str = "jobs";
/// For each record that other users can't read, the part that they may know.
const PUBLIC_RECORDS: &str = "public";
/// A link for each job that the mom was found to have no file for. Its target is the uptime then.
const MISSING: &str = "missing";
const SLOT_MAP: &str = "slots.json";
/// A link whose target is the number of processes that ended jobs have lost for lack of memory.
const OOM_KILLS: &str = "oom-kills";
/// More than a start makes.
const INODES_FOR_A_START: u64 = 16;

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

    pub fn task_notes(&self, id: &JobId) -> Option<TaskNotes> {
        TaskNotes::read(&self.root, id.as_str())
    }

    /// Stops new tasks. It needs no lock, so that a job can end whoever holds that.
    pub fn withdraw_ticket(&self, id: &JobId) -> Result<()> {
        files::remove(&self.path_for(TASK_NOTES, id))?;
        files::remove(&self.path_for(TICKETS, id))
    }

    pub fn kept_slot_map(&self) -> Result<Option<SlotMap>> {
        Ok(files::read(&self.path(SLOT_MAP))?.and_then(|text| serde_json::from_str(&text).ok()))
    }

    pub fn ids_found_missing(&self) -> Result<Vec<JobId>> {
        let names = files::names(&self.path(MISSING))?;
        Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
    }

    /// It needs no lock, since it can only put a reaping off.
    pub fn clear_missing(&self, id: &JobId) -> Result<()> {
        files::remove(&self.path_for(MISSING, id))
    }

    /// Since boot, in the jobs that have ended.
    pub fn oom_kills(&self) -> u64 {
        let count = read_link(&self.path(OOM_KILLS));
        count.and_then(|count| count.parse().ok()).unwrap_or(0)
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
