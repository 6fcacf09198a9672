//! The node's lock, and the writes that need it.

use std::{
    fs::{File, OpenOptions, TryLockError},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use anyhow::{Context, Result};
use cpusetctl_linux::{
    problem::ErrorKind,
    ticket::{OLD_TASK_NOTES, TICKETS, Ticket},
};

use super::{FACTS, Facts, LOCK, PUBLIC_RECORDS, RECORDS, Record, Store, Turn, migration};
use crate::{
    JobId,
    sys::{Deadline, acl, files, syslog},
};

/// The node's lock, which is an flock on a file. The kernel releases it if we are killed.
pub struct Lock<'a> {
    store: &'a Store,
    file: File,
}

impl Store {
    /// Waits until no other process is doing that kind of work. The turn lasts as long as the
    /// returned file is open. `None` if `deadline` passes first.
    pub(crate) fn take_turn(&self, turn: Turn, deadline: Deadline) -> Result<Option<File>> {
        self.lock_file(turn.file(), deadline)
    }

    fn lock_file(&self, name: &str, deadline: Deadline) -> Result<Option<File>> {
        let path = self.path(name);
        let name = path.display();
        // Only root may open the file. A user who could open it could hold the lock, and keep all
        // jobs from starting.
        let file = self.in_directory(&path, || {
            OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(&path)
                .with_context(|| format!("can't open {name}"))
        })?;
        // A deadline's pauses grow with its age. This copy ends at the same time, but starts with
        // short pauses.
        let deadline = Deadline::after(deadline.left());
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Some(file)),
                Err(TryLockError::WouldBlock) if deadline.pause() => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => {
                    return Err(error).with_context(|| format!("can't lock {name}"));
                }
            }
        }
    }
}

impl Drop for Lock<'_> {
    /// Closing the file would not release the lock while a child that we have just forked still has
    /// the file open.
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

impl<'a> Lock<'a> {
    /// Waits for the lock. If another call still holds it at `deadline`, the error is
    /// `ErrorKind::Transient`.
    pub fn take(store: &'a Store, deadline: Deadline) -> Result<Self> {
        let file = store.lock_file(LOCK, deadline)?.ok_or_else(|| {
            let path = store.path(LOCK);
            ErrorKind::Transient.error(
                "another cpusetctl has held the node's lock for too long",
                format!(
                    "find the call that hangs with fuser -v {}, and kill it",
                    path.display()
                ),
            )
        })?;
        Ok(Self { store, file })
    }

    /// Replaces the job's record in one step. Unless `is_public`, only root and the job's owner can
    /// read the record. Other users then get a copy that shows only the job's place on the node.
    pub fn write_record(&self, id: &JobId, record: &Record, is_public: bool) -> Result<()> {
        let (store, content) = (self.store, serde_json::to_vec(record)?);
        let path = store.record_path(id);
        if is_public {
            return store.write_file(&path, &content).map_err(suggest_room);
        }
        let write = |draft: &Path| {
            let mut file = files::create(draft, 0o600)?;
            // If `/run` has no ACLs, this fails, and the owner reads the public copy like other
            // users.
            let _ = record
                .run
                .uid
                .map(|uid| acl::open_to_one_user(&file, uid, acl::READ));
            file.write_all(&content)
        };
        store
            .in_directory(&path, || files::replace_with(&path, write))
            .map_err(suggest_room)?;
        let copy = serde_json::to_vec(&record.for_other_users())?;
        // The job can run without the copy, so a failure is only logged.
        if let Err(error) = store.write_file(&store.path_for(PUBLIC_RECORDS, id), &copy) {
            syslog::warning(&format!("job {id}: {error:#}"));
        }
        Ok(())
    }

    /// Makes and removes a file in each directory that a start writes to.
    pub(crate) fn check_writable(&self) -> Result<()> {
        for name in [RECORDS, TICKETS] {
            let directory = self.store.path(name);
            files::make_directory(&directory)?;
            files::replace(&directory.join("probe"), b"probe")?;
            files::remove(&directory.join("probe"))?;
        }
        Ok(())
    }

    /// The file is written only if `amend` changes something.
    pub fn amend_facts(&self, amend: impl FnOnce(&mut Facts)) -> Result<()> {
        let (store, before) = (self.store, self.store.facts());
        let mut facts = before.clone();
        amend(&mut facts);
        if facts == before {
            return Ok(());
        }
        let path = store.path(FACTS);
        let is_first = !path.exists();
        store
            .write_file(&path, &serde_json::to_vec(&facts)?)
            .map_err(suggest_room)?;
        if is_first {
            migration::remove_files_of_facts(store);
        }
        Ok(())
    }

    pub(crate) fn write_ticket(&self, id: &JobId, ticket: &Ticket) -> Result<()> {
        let (path, text) = (self.store.path_for(TICKETS, id), ticket.to_string());
        self.store.write_link(&path, &text).map_err(suggest_room)
    }

    pub(crate) fn make_socket_directory(&self, id: &JobId) -> Result<()> {
        self.store.make_socket_directory(id).map_err(suggest_room)
    }

    /// Removes the job's files, and any drafts that a killed call has left. The record goes last.
    /// So if this call is killed too, a later call still finds the job and finishes the work.
    pub(crate) fn forget(&self, id: &JobId) -> Result<()> {
        // These two steps can fail on a full `/run`. The job has to end anyway.
        let _ = self.amend_facts(|facts| _ = facts.missing.remove(id.as_str()));
        let _ = self.store.discard_socket_directory(id);
        files::remove(&self.store.path_for(PUBLIC_RECORDS, id))?;
        files::remove(&self.store.path_for(OLD_TASK_NOTES, id))?;
        for directory in [PUBLIC_RECORDS, TICKETS] {
            files::remove(&files::draft_of(&self.store.path_for(directory, id)))?;
        }
        let record = self.store.record_path(id);
        files::remove(&files::draft_of(&record))?;
        files::remove(&record)
    }
}

fn suggest_room(error: anyhow::Error) -> anyhow::Error {
    ErrorKind::Node.error(
        format!("{error:#}"),
        "see that /run is writable and has room (df /run; df -i /run)",
    )
}
