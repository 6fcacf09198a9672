//! The files in `/dev/shm`, which include POSIX shared memory and semaphores.
//!
//! Each name is looked up in a directory that is already open, and no symbolic link is followed.

use std::{
    collections::BTreeSet,
    ffi::CStr,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::net::UnixDatagram,
    },
    path::Path,
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use rustix::{
    fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat, fchmod, fstat, openat, statat, unlinkat},
    io::Errno,
};

use super::{Survey, Swept};
use crate::{
    problem::ErrorKind,
    sys::{Deadline, files},
};

pub(super) const DIRECTORY: &str = "/dev/shm";
/// Each level takes two open files, and a process can usually have 1,024. What lies deeper stays.
const MAX_DEPTH: usize = 256;

/// Opens `/dev/shm`, and returns it with its device. `None` if the node has none.
fn open_top() -> Result<Option<(OwnedFd, u64)>> {
    let opened = rustix::fs::open(DIRECTORY, OFlags::DIRECTORY, Mode::empty());
    let Some(top) = files::optional(opened.map_err(io::Error::from), "open", DIRECTORY.as_ref())?
    else {
        return Ok(None);
    };
    let found = fstat(&top)?;
    ensure!(found.st_uid == 0, "{DIRECTORY} is not root's");
    Ok(Some((top, found.st_dev)))
}

/// Opens the very file that `found` describes. `None` if its name has been given to another since.
fn open(directory: BorrowedFd, name: &CStr, found: &Stat, flags: OFlags) -> Option<OwnedFd> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = openat(directory, name, flags, Mode::empty()).ok()?;
    let opened = fstat(&file).ok()?;
    ((opened.st_dev, opened.st_ino) == (found.st_dev, found.st_ino)).then_some(file)
}

/// The entries of a directory that are on `device`. They are read as they are needed, since a
/// directory can have millions.
fn entries(directory: BorrowedFd, device: u64) -> impl Iterator<Item = (std::ffi::CString, Stat)> {
    let listed = Dir::read_from(directory)
        .into_iter()
        .flatten()
        .map_while(Result::ok);
    listed.filter_map(move |entry| {
        let name = Some(entry.file_name()).filter(|&name| name != c"." && name != c"..")?;
        let found = statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        (found.st_dev == device).then(|| (name.to_owned(), found))
    })
}

fn bytes(found: &Stat) -> u64 {
    found.st_blocks as u64 * 512
}

fn kind(found: &Stat) -> FileType {
    FileType::from_raw_mode(found.st_mode)
}

/// Adds each file to its owner's amount.
pub(super) fn count(survey: &mut Survey, deadline: Deadline) -> Result<()> {
    if let Some((top, device)) = open_top()? {
        count_in(top.as_fd(), device, 0, survey, deadline);
    }
    Ok(())
}

fn count_in(
    directory: BorrowedFd,
    device: u64,
    depth: usize,
    survey: &mut Survey,
    deadline: Deadline,
) {
    for (name, found) in entries(directory, device) {
        if deadline.has_passed() {
            survey.is_complete = false;
            return;
        }
        let share = bytes(&found).checked_div(found.st_nlink as _).unwrap_or(0);
        survey.by_uid.entry(found.st_uid).or_default().add(share);
        if kind(&found) == FileType::Directory {
            match open(directory, &name, &found, OFlags::DIRECTORY).filter(|_| depth < MAX_DEPTH) {
                Some(inner) => count_in(inner.as_fd(), device, depth + 1, survey, deadline),
                None => survey.is_complete = false,
            }
        }
    }
}

/// Removes the user's files that nobody uses. The caller runs as that user.
pub(super) fn remove(
    uid: u32,
    ended: Duration,
    held: &BTreeSet<u64>,
    swept: &mut Swept,
) -> Result<()> {
    check_can_tell_open_files()?;
    // The kernel sends this signal if someone opens a file while we have a lease on it.
    SigSet::from(Signal::SIGIO).thread_block()?;
    if let Some((top, device)) = open_top()? {
        Removal {
            uid,
            ended,
            device,
            held,
            unlinked: BTreeSet::new(),
            swept,
        }
        .empty(top.as_fd(), 0);
    }
    Ok(())
}

/// Fails if leases are switched off. Without them we can't tell that nobody has a file open.
pub fn check_can_tell_open_files() -> Result<()> {
    match files::read(Path::new("/proc/sys/fs/leases-enable"))?.as_deref() {
        Some("1\n") => Ok(()),
        _ => Err(ErrorKind::Node.error(
            format!("without file leases, remove_leftovers can't tell which files in {DIRECTORY} are in use"),
            "sysctl -w fs.leases-enable=1",
        )),
    }
}

struct Removal<'a> {
    uid: u32,
    /// When the user's job ended, counted from 1970.
    ended: Duration,
    device: u64,
    /// The inodes that processes had open, or were working in, when the removal began.
    held: &'a BTreeSet<u64>,
    /// The inodes that have lost one of several names to us, which counts as a change.
    unlinked: BTreeSet<u64>,
    swept: &'a mut Swept,
}

impl Removal<'_> {
    /// Other users' directories are not entered, even if they have files of this user's.
    fn empty(&mut self, directory: BorrowedFd, depth: usize) {
        let uid = self.uid;
        for (name, found) in entries(directory, self.device).filter(|(_, it)| it.st_uid == uid) {
            let changed = Duration::new(found.st_ctime as u64, found.st_ctime_nsec as u32);
            let is_removed = (changed <= self.ended || self.unlinked.contains(&found.st_ino))
                && !self.held.contains(&found.st_ino)
                && self.remove(directory, &name, &found, depth);
            let has_other_names = found.st_nlink > 1 && kind(&found) != FileType::Directory;
            if is_removed && has_other_names {
                self.unlinked.insert(found.st_ino);
            }
            self.swept
                .note(is_removed, if has_other_names { 0 } else { bytes(&found) });
        }
    }

    fn remove(&mut self, directory: BorrowedFd, name: &CStr, found: &Stat, depth: usize) -> bool {
        let unlink = || unlinkat(directory, name, AtFlags::empty()).is_ok();
        let open = |flags| open(directory, name, found, flags);
        match kind(found) {
            FileType::Directory => self.remove_directory(directory, name, found, depth),
            FileType::RegularFile => {
                open(OFlags::RDONLY).is_some_and(|file| is_ours_alone(&file) && unlink())
            }
            FileType::Socket => {
                open(OFlags::PATH).is_some_and(|file| is_unbound(&file) && unlink())
            }
            _ => unlink(),
        }
    }

    fn remove_directory(
        &mut self,
        directory: BorrowedFd,
        name: &CStr,
        found: &Stat,
        depth: usize,
    ) -> bool {
        let rmdir = || unlinkat(directory, name, AtFlags::REMOVEDIR);
        // A mount point answers EBUSY, and so is never entered. Its device wouldn't show a bind mount
        // of another part of `/dev/shm`.
        match rmdir() {
            Err(Errno::NOTEMPTY) if depth < MAX_DEPTH => {}
            other => return other.is_ok(),
        }
        let Some(inner) = open(directory, name, found, OFlags::DIRECTORY) else {
            return false;
        };
        // Unpacked archives and caches often have read-only directories.
        let mode = Mode::from_raw_mode(found.st_mode);
        let was_closed = !mode.contains(Mode::RWXU) && fchmod(&inner, mode | Mode::RWXU).is_ok();
        self.empty(inner.as_fd(), depth + 1);
        if was_closed {
            let _ = fchmod(&inner, mode);
        }
        rmdir().is_ok()
    }
}

/// Whether no other process has the file open or mapped, in any namespace. Only then does the kernel
/// grant a write lease. The lease ends when `file` is closed.
#[allow(unsafe_code)]
fn is_ours_alone(file: &OwnedFd) -> bool {
    // SAFETY: `F_SETLEASE` takes no pointer.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) == 0 }
}

/// Whether the socket's server is gone. A living server doesn't notice the question, because a
/// datagram socket sends nothing when it connects.
fn is_unbound(socket: &OwnedFd) -> bool {
    let path = format!("/proc/self/fd/{}", socket.as_raw_fd());
    let connected = UnixDatagram::unbound().and_then(|probe| probe.connect(path));
    connected.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}
