//! `/run/cpusetctl`. Anyone may read it; changes to a job need the [`Lock`].

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    os::unix::fs::{OpenOptionsExt, symlink},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use nix::sys::statvfs::{FsFlags, statvfs};

use serde::{Serialize, de::DeserializeOwned};

use super::Record;
use crate::{
    machine::{self, Machine, SlotMap},
    pbs::JobId,
    problem::Blame,
    settings::Settings,
    sys::{Deadline, files, process},
    task_notes::{TASK_NOTES, TaskNotes},
    ticket::{TICKETS, Ticket},
};

const ROOT: &str = "/run/cpusetctl";
const RECORDS: &str = "/run/cpusetctl/jobs";
/// A link for each job that the mom was found to have no file for. Its target is the uptime then.
const MISSING: &str = "/run/cpusetctl/missing";
const SLOT_MAP: &str = "/run/cpusetctl/slots.json";
/// A link, like a ticket, whose target says what the last failed start ran into.
const FAULT: &str = "/run/cpusetctl/fault";
/// A link too: see [`Failures`].
const FAILURES: &str = "/run/cpusetctl/failures";
/// More than a start makes.
const INODES_FOR_A_START: u64 = 16;
const MACHINE: &str = "machine.json";
const SETTINGS: &str = "/run/cpusetctl/settings.toml";
const LOCK: &str = "/run/cpusetctl/lock";

pub fn record(id: &JobId) -> Result<Option<Record>> {
    Ok(files::read(&record_path(id))?
        .as_deref()
        .and_then(Record::parse))
}

pub fn recorded_ids() -> Result<Vec<JobId>> {
    let names = files::names(Path::new(RECORDS))?;
    Ok(names
        .iter()
        .filter_map(|name| name.strip_suffix(".json")?.parse().ok())
        .collect())
}

pub fn kept_slot_map() -> Result<Option<SlotMap>> {
    Ok(files::read(Path::new(SLOT_MAP))?.and_then(|text| serde_json::from_str(&text).ok()))
}

/// For what can be found out again: a copy that is torn or can't be written is as good as none.
pub fn recall<T: DeserializeOwned>(name: &str) -> Option<T> {
    serde_json::from_str(&files::read(&Path::new(ROOT).join(name)).ok()??).ok()
}

pub fn remember(name: &str, value: &impl Serialize) {
    let content = serde_json::to_vec(value).unwrap_or_default();
    let _ = files::make_directory(Path::new(ROOT))
        .and_then(|_| files::replace(&Path::new(ROOT).join(name), &content));
}

/// hwloc reads hundreds of files, which would be most of a start. So its answer is kept for as long
/// as the hardware stays the same.
pub fn machine() -> Result<Machine> {
    let fingerprint = machine::fingerprint()?;
    let kept = recall::<(String, Machine)>(MACHINE);
    if let Some((_, machine)) = kept.filter(|(kept, _)| *kept == fingerprint) {
        return Ok(machine);
    }
    let machine = machine::this_machine()?;
    // A CPU can have gone while hwloc was reading.
    if machine::fingerprint()? == fingerprint {
        remember(MACHINE, &(fingerprint, &machine));
    }
    Ok(machine)
}

/// Copies a settings file that has just been found good, or its absence. A failure leaves the older copy.
pub fn keep_settings(path: &Path) {
    let content = fs::read(path).unwrap_or_default();
    if fs::read(SETTINGS).unwrap_or_default() != content {
        let _ = files::make_directory(Path::new(ROOT))
            .and_then(|_| files::replace(Path::new(SETTINGS), &content));
    }
}

pub fn kept_settings() -> Settings {
    Settings::load(Path::new(SETTINGS)).unwrap_or_default()
}

pub fn ids_found_missing() -> Result<Vec<JobId>> {
    Ok(files::names(Path::new(MISSING))?
        .iter()
        .filter_map(|name| name.parse().ok())
        .collect())
}

/// Without the lock, which can be the very thing that failed.
pub fn note_fault(note: &str) -> Result<()> {
    write_link(Path::new(FAULT), note)
}

pub fn noted_fault() -> Option<String> {
    read_link(Path::new(FAULT))
}

pub fn clear_fault() -> Result<()> {
    files::remove(Path::new(FAULT))
}

/// The starts that have failed in a row for the node's own reasons.
#[derive(Clone, Copy, Default)]
pub struct Failures {
    pub count: u32,
    /// The uptime at the last one.
    pub last: u64,
    /// `health` ran into the last one's fault too, and so can tell when it is mended.
    pub is_understood: bool,
}

impl Failures {
    pub fn read() -> Self {
        let text = read_link(Path::new(FAILURES)).unwrap_or_default();
        let mut fields = text.split(' ').map(|field| field.parse().unwrap_or(0));
        let mut next = || fields.next().unwrap_or(0);
        Self {
            count: next() as u32,
            last: next(),
            is_understood: next() == 1,
        }
    }

    pub fn write(self) -> Result<()> {
        write_link(
            Path::new(FAILURES),
            &format!(
                "{} {} {}",
                self.count,
                self.last,
                u8::from(self.is_understood)
            ),
        )
    }

    pub fn written_at() -> Option<SystemTime> {
        fs::symlink_metadata(FAILURES)
            .and_then(|found| found.modified())
            .ok()
    }

    pub fn clear() -> Result<()> {
        files::remove(Path::new(FAILURES))
    }
}

/// Stops new tasks. It needs no lock, so that a job can end whoever holds that.
pub fn withdraw_ready(id: &JobId) -> Result<()> {
    [TASK_NOTES, TICKETS]
        .iter()
        .try_for_each(|directory| files::remove(&Path::new(directory).join(id.as_str())))
}

pub fn clear_missing(id: &JobId) -> Result<()> {
    files::remove(&Path::new(MISSING).join(id.as_str()))
}

fn read_link(path: &Path) -> Option<String> {
    Some(fs::read_link(path).ok()?.to_string_lossy().into_owned())
}

fn write_link(path: &Path, text: &str) -> Result<()> {
    let write = || files::replace_with(path, |draft| symlink(text, draft));
    // Only the first write after a boot lacks its directory.
    let directories = [Path::new(ROOT), path.parent().unwrap_or(path)];
    write().or_else(|_| {
        directories
            .into_iter()
            .try_for_each(|path| files::make_directory(path).map(drop))
            .and_then(|()| write())
    })
}

pub fn has_room() -> bool {
    // A file system without a limit counts no blocks or inodes at all.
    statvfs(ROOT)
        .or_else(|_| statvfs("/run"))
        .is_ok_and(|found| {
            (found.blocks() == 0 || found.blocks_free() > 0)
                && (found.files() == 0 || found.files_free() >= INODES_FOR_A_START)
                && !found.flags().contains(FsFlags::ST_RDONLY)
        })
}

fn record_path(id: &JobId) -> PathBuf {
    Path::new(RECORDS).join(format!("{id}.json"))
}

/// The node's lock. The kernel lets go of it if we are killed.
pub struct Lock {
    _file: File,
}

impl Lock {
    pub fn take(deadline: Deadline) -> Result<Self> {
        // A user who could open it could hold it.
        let open = || {
            OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(LOCK)
        };
        let file = match open() {
            Ok(file) => file,
            Err(_) => {
                files::make_directory(Path::new(ROOT))?;
                open().with_context(|| format!("can't open {LOCK}"))?
            }
        };
        let deadline = Deadline::after(deadline.left());
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self { _file: file }),
                Err(TryLockError::WouldBlock) if deadline.pause() => {}
                Err(TryLockError::WouldBlock) => {
                    let cure =
                        format!("find the call that hangs with fuser -v {LOCK}, and kill it");
                    return Err(Blame::Passing.error(
                        "another cpusetctl has held the node's lock for too long",
                        cure,
                    ));
                }
                Err(TryLockError::Error(error)) => {
                    return Err(error).with_context(|| format!("can't lock {LOCK}"));
                }
            }
        }
    }

    pub fn write_record(&self, id: &JobId, record: &Record) -> Result<()> {
        files::make_directory(Path::new(RECORDS))?;
        files::replace(&record_path(id), &serde_json::to_vec(record)?).map_err(suggest_room)
    }

    pub fn check_writable(&self) -> Result<()> {
        [RECORDS, TASK_NOTES, TICKETS]
            .into_iter()
            .try_for_each(|directory| {
                let probe = Path::new(directory).join("probe");
                files::make_directory(Path::new(directory))?;
                files::replace(&probe, b"probe").and_then(|()| files::remove(&probe))
            })
    }

    pub fn keep_slot_map(&self, map: &SlotMap) -> Result<()> {
        files::replace(Path::new(SLOT_MAP), &serde_json::to_vec(map)?).map_err(suggest_room)
    }

    pub fn mark_ready(&self, id: &JobId, ticket: &Ticket, notes: TaskNotes) -> Result<()> {
        let field =
            |number: Option<i32>| number.map_or("-".to_owned(), |number| number.to_string());
        let notes = format!(
            "{} {}",
            field(notes.oom_score_adj.map(i32::from)),
            field(notes.shell)
        );
        let mut text = ticket.uid.map_or("*".to_owned(), |uid| uid.to_string());
        if let Some(address) = &ticket.cpuset {
            text += &format!(" {} {}", address.cgroup.display(), address.mount.display());
        }
        [(TASK_NOTES, notes), (TICKETS, text)]
            .iter()
            .try_for_each(|(directory, text)| {
                write_link(&Path::new(directory).join(id.as_str()), text)
            })
            .map_err(suggest_room)
    }

    /// For how long the mom has been known to have no file for the job, counting from the first call.
    pub fn note_missing(&self, id: &JobId) -> Result<Duration> {
        let (path, now) = (Path::new(MISSING).join(id.as_str()), process::uptime());
        match read_link(&path).and_then(|since| since.parse().ok()) {
            Some(since) => Ok(Duration::from_nanos(now.saturating_sub(since))),
            None => write_link(&path, &now.to_string()).map(|()| Duration::ZERO),
        }
    }

    /// The record goes last, so that a call that is killed here leaves a job that can still be found.
    pub fn forget(&self, id: &JobId) -> Result<()> {
        clear_missing(id)?;
        for directory in [TASK_NOTES, TICKETS] {
            files::remove(&files::draft_of(&Path::new(directory).join(id.as_str())))?;
        }
        files::remove(&files::draft_of(&record_path(id)))?;
        files::remove(&record_path(id))
    }
}

fn suggest_room(error: anyhow::Error) -> anyhow::Error {
    Blame::Node.error(
        format!("{error:#}"),
        "see that /run is writable and has room (df /run; df -i /run)",
    )
}
