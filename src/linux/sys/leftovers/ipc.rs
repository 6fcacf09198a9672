//! SysV shared memory, semaphores and message queues, as `/proc/sysvipc` lists them.

use std::ptr::null_mut;

use anyhow::Result;
use nix::{errno::Errno, sys::signal, unistd};

use super::Swept;
use crate::sys::{files, process::Pid};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Memory,
    Semaphores,
    Queue,
}

#[derive(Debug, PartialEq)]
pub(super) struct Object {
    kind: Kind,
    id: i32,
    pub uid: u32,
    creator: u32,
    pub bytes: u64,
    /// How often a segment of memory is attached.
    attached: u64,
    semaphores: i32,
    /// The processes that have created the object or used it last, where the list has them.
    pids: Vec<Pid>,
    /// When the object was last used or changed, in seconds since 1970.
    touched: u64,
}

pub(super) fn all() -> Result<Vec<Object>> {
    let mut objects = Vec::new();
    for (kind, name) in [
        (Kind::Memory, "shm"),
        (Kind::Semaphores, "sem"),
        (Kind::Queue, "msg"),
    ] {
        let table = files::read(format!("/proc/sysvipc/{name}").as_ref())?;
        objects.extend(parse(kind, &table.unwrap_or_default()));
    }
    Ok(objects)
}

pub(super) fn has_queue(uid: u32) -> Result<bool> {
    Ok(all()?
        .iter()
        .any(|it| it.kind == Kind::Queue && it.uid == uid))
}

/// The table's first line names its columns. The second column is the id.
fn parse(kind: Kind, table: &str) -> Vec<Object> {
    let mut lines = table
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>());
    let header = lines.next().unwrap_or_default();
    let read = |row: Vec<&str>| {
        let get = |name: &str| {
            row.get(header.iter().position(|&it| it == name)?)?
                .parse::<u64>()
                .ok()
        };
        let each = |names: &'static str| names.split(' ').filter_map(get);
        Some(Object {
            kind,
            id: row.get(1)?.parse().ok()?,
            uid: get("uid")? as u32,
            creator: get("cuid")? as u32,
            bytes: each("rss swap cbytes").sum(),
            attached: if kind == Kind::Memory {
                get("nattch")?
            } else {
                0
            },
            semaphores: get("nsems").unwrap_or(0) as i32,
            pids: each("cpid lpid lspid lrpid")
                .map(|pid| pid as Pid)
                .collect(),
            touched: each("atime dtime otime stime rtime ctime").max()?,
        })
    };
    lines.filter_map(read).collect()
}

/// Removes the user's objects that nobody uses. The caller runs as that user.
pub(super) fn remove(
    uid: u32,
    ended: u64,
    awaited_queues: &[i32],
    swept: &mut Swept,
) -> Result<()> {
    for object in all()?.iter().filter(|object| object.uid == uid) {
        let is_awaited = object.kind == Kind::Queue && awaited_queues.contains(&object.id);
        let is_free =
            !is_awaited && object.looks_abandoned(ended, is_alive) && object.has_idle_semaphores();
        swept.note(is_free && object.remove(), object.bytes);
    }
    Ok(())
}

/// Signal 0 sends nothing. Unlike `/proc` with `hidepid`, it tells a user of other users' processes.
fn is_alive(pid: Pid) -> bool {
    pid > 0 && signal::kill(unistd::Pid::from_raw(pid), None) != Err(Errno::ESRCH)
}

#[allow(unsafe_code)]
impl Object {
    fn looks_abandoned(&self, ended: u64, is_alive: impl Fn(Pid) -> bool) -> bool {
        self.creator == self.uid
            && self.attached == 0
            && self.touched <= ended
            && !self.pids.iter().any(|&pid| is_alive(pid))
    }

    /// Whether no process waits for a semaphore of this set, and no living process has used one last.
    fn has_idle_semaphores(&self) -> bool {
        (0..self.semaphores).all(|number| {
            // SAFETY: these three commands take no pointer. They return -1 if they fail.
            let ask = |command| unsafe { libc::semctl(self.id, number, command) };
            ask(libc::GETNCNT) == 0 && ask(libc::GETZCNT) == 0 && !is_alive(ask(libc::GETPID))
        })
    }

    fn remove(&self) -> bool {
        // SAFETY: `IPC_RMID` uses no pointer.
        let result = unsafe {
            match self.kind {
                Kind::Memory => libc::shmctl(self.id, libc::IPC_RMID, null_mut()),
                Kind::Semaphores => libc::semctl(self.id, 0, libc::IPC_RMID),
                Kind::Queue => libc::msgctl(self.id, libc::IPC_RMID, null_mut()),
            }
        };
        result == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_is_abandoned_only_if_it_is_wholly_the_users_and_nobody_has_it() {
        let table = "\
            key shmid perms size cpid lpid nattch uid gid cuid cgid atime dtime ctime rss swap
            -5 1 600 99999 40 41 0 1000 9 1000 9 100 100 90 4096 8192
            0 2 600 99999 40 41 1 1000 9 1000 9 100 100 90 0 0
            0 3 600 99999 40 77 0 1000 9 1000 9 100 100 90 0 0
            0 4 600 99999 40 41 0 1000 9 0 0 100 100 90 0 0
            0 5 600 99999 40 41 0 1000 9 1000 9 100 101 90 0 0
            0 6 600 99999 40 41";
        let mut segments = parse(Kind::Memory, table);
        assert_eq!(segments.len(), 5);
        segments.retain(|segment| segment.looks_abandoned(100, |pid| pid == 77));
        let found: Vec<_> = segments.iter().map(|it| (it.id, it.bytes)).collect();
        assert_eq!(found, [(1, 12288)]);
    }
}
