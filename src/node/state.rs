//! `/run/cpusetctl`. Anyone may read it; changes to a job need the [`Lock`].

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    os::unix::fs::{OpenOptionsExt, symlink},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::sys::statvfs::{FsFlags, statvfs};

use super::Record;
use crate::{
    machine::{self, Machine, SlotMap},
    pbs::JobId,
    problem::Blame,
    settings::Settings,
    sys::{Deadline, files},
    ticket::{TICKETS, Ticket},
};

const ROOT: &str = "/run/cpusetctl";
const RECORDS: &str = "/run/cpusetctl/jobs";
/// An empty file for each job that the mom was found to have no file for.
const MISSING: &str = "/run/cpusetctl/missing";
const SLOT_MAP: &str = "/run/cpusetctl/slots.json";
/// A link, like a ticket, whose target says what the last failed start ran into.
const FAULT: &str = "/run/cpusetctl/fault";
const MACHINE: &str = "/run/cpusetctl/machine.json";
const SETTINGS: &str = "/run/cpusetctl/settings.toml";
const LOCK: &str = "/run/cpusetctl/lock";

pub fn record(id: &JobId) -> Result<Option<Record>> {
    Ok(files::read(&record_path(id))?.as_deref().and_then(Record::parse))
}

pub fn recorded_ids() -> Result<Vec<JobId>> {
    let names = files::names(Path::new(RECORDS))?;
    Ok(names.iter().filter_map(|name| name.strip_suffix(".json")?.parse().ok()).collect())
}

pub fn kept_slot_map() -> Result<Option<SlotMap>> {
    Ok(files::read(Path::new(SLOT_MAP))?.and_then(|text| serde_json::from_str(&text).ok()))
}

/// hwloc reads hundreds of files, which would be most of a start. So its answer is kept for as long
/// as the hardware stays the same. A copy that is torn or can't be written only costs that time.
pub fn machine() -> Result<Machine> {
    let fingerprint = machine::fingerprint()?;
    let kept = files::read(Path::new(MACHINE)).unwrap_or_default();
    let kept = kept.and_then(|text| serde_json::from_str::<(String, Machine)>(&text).ok());
    if let Some((_, machine)) = kept.filter(|(kept, _)| *kept == fingerprint) {
        return Ok(machine);
    }
    let machine = machine::this_machine()?;
    // A CPU can have gone while hwloc was reading.
    if machine::fingerprint()? == fingerprint {
        let content = serde_json::to_vec(&(fingerprint, &machine))?;
        let _ =
            files::make_directory(Path::new(ROOT)).and_then(|_| files::replace(Path::new(MACHINE), &content));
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
    Ok(files::names(Path::new(MISSING))?.iter().filter_map(|name| name.parse().ok()).collect())
}

/// Without the lock, which can be the very thing that failed.
pub fn note_fault(note: &str) -> Result<()> {
    files::make_directory(Path::new(ROOT))?;
    files::replace_with(Path::new(FAULT), |draft| symlink(note, draft))
}

pub fn noted_fault() -> Option<String> {
    Some(fs::read_link(FAULT).ok()?.to_string_lossy().into_owned())
}

pub fn clear_fault() -> Result<()> {
    files::remove(Path::new(FAULT))
}

pub fn has_room() -> bool {
    // A file system without a limit counts no blocks at all.
    statvfs(ROOT).or_else(|_| statvfs("/run")).is_ok_and(|found| {
        (found.blocks() == 0 || found.blocks_free() > 0) && !found.flags().contains(FsFlags::ST_RDONLY)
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
        let open = || OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(LOCK);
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
                    let cure = format!("find the call that hangs with fuser -v {LOCK}, and kill it");
                    return Err(
                        Blame::Passing.error("another cpusetctl has held the node's lock for too long", cure)
                    );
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
        [RECORDS, TICKETS].into_iter().try_for_each(|directory| {
            let probe = Path::new(directory).join("probe");
            files::make_directory(Path::new(directory))?;
            files::replace(&probe, b"probe").and_then(|()| files::remove(&probe))
        })
    }

    pub fn keep_slot_map(&self, map: &SlotMap) -> Result<()> {
        files::replace(Path::new(SLOT_MAP), &serde_json::to_vec(map)?).map_err(suggest_room)
    }

    pub fn mark_ready(&self, id: &JobId, ticket: &Ticket) -> Result<()> {
        let mut text = ticket.uid.map_or("*".to_owned(), |uid| uid.to_string());
        if let Some(address) = &ticket.cpuset {
            text += &format!(" {} {}", address.cgroup.display(), address.mount.display());
        }
        files::make_directory(Path::new(TICKETS))?;
        files::replace_with(&Path::new(TICKETS).join(id.as_str()), |draft| symlink(&text, draft))
            .map_err(suggest_room)
    }

    pub fn withdraw_ready(&self, id: &JobId) -> Result<()> {
        files::remove(&Path::new(TICKETS).join(id.as_str()))
    }

    /// For how long the mom has been known to have no file for the job, counting from the first call.
    pub fn note_missing(&self, id: &JobId) -> Result<Duration> {
        let path = Path::new(MISSING).join(id.as_str());
        if let Ok(since) = fs::metadata(&path).and_then(|found| found.modified()) {
            return Ok(since.elapsed().unwrap_or_default());
        }
        files::make_directory(Path::new(MISSING))?;
        File::create(&path).with_context(|| format!("can't create {}", path.display()))?;
        Ok(Duration::ZERO)
    }

    pub fn clear_missing(&self, id: &JobId) -> Result<()> {
        files::remove(&Path::new(MISSING).join(id.as_str()))
    }

    /// The record goes last, so that a call that is killed here leaves a job that can still be found.
    pub fn forget(&self, id: &JobId) -> Result<()> {
        self.clear_missing(id)?;
        files::remove(&files::draft_of(&Path::new(TICKETS).join(id.as_str())))?;
        files::remove(&files::draft_of(&record_path(id)))?;
        files::remove(&record_path(id))
    }
}

fn suggest_room(error: anyhow::Error) -> anyhow::Error {
    Blame::Node.error(format!("{error:#}"), "see that /run is writable and has room (df /run)")
}
