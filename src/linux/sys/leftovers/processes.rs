//! Finds out from `/proc` what living processes have. It takes root to see all of them.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use procfs::process::Status;

use crate::sys::{
    files,
    process::{self, Pid},
};

/// Any process that runs as the user, by its real, effective or saved uid.
pub fn process_of(uid: u32) -> Option<Pid> {
    let is_users = |pid: &Pid| {
        let status = files::read_procfs::<Status>(format!("/proc/{pid}/status").as_ref());
        status.is_ok_and(|it| it.is_some_and(|it| [it.ruid, it.euid, it.suid].contains(&uid)))
    };
    living().find(is_users)
}

fn living() -> impl Iterator<Item = Pid> {
    process::all().filter(|it| !it.is_zombie).map(|it| it.pid)
}

/// The inodes below `directory` that some process has open, or has as its working directory or root.
pub(super) fn inodes_held_below(directory: &Path) -> BTreeSet<u64> {
    let directory = fs::canonicalize(directory).unwrap_or(directory.to_owned());
    let links = living().flat_map(|pid| {
        let process = PathBuf::from(format!("/proc/{pid}"));
        let descriptors = fs::read_dir(process.join("fd"))
            .into_iter()
            .flatten()
            .flatten();
        descriptors
            .map(|entry| entry.path())
            .chain([process.join("cwd"), process.join("root")])
    });
    // Reading a link doesn't touch its target, which can be on a mount that hangs.
    links
        .filter(|link| fs::read_link(link).is_ok_and(|target| target.starts_with(&directory)))
        .filter_map(|link| Some(fs::metadata(link).ok()?.ino()))
        .collect()
}

/// The ids of the SysV message queues that some thread is waiting on. The kernel shows that nowhere
/// but in the thread's system call.
pub(super) fn awaited_queues() -> Vec<i32> {
    let calls = living().flat_map(|pid| {
        let read = move |thread| files::read(format!("/proc/{pid}/task/{thread}/syscall").as_ref());
        process::threads(pid)
            .into_iter()
            .filter_map(move |thread| read(thread).ok()?)
    });
    calls.filter_map(|call| queue_in(&call)).collect()
}

/// `call` has a system call's number, and then its arguments in hexadecimal.
fn queue_in(call: &str) -> Option<i32> {
    let mut words = call.split_whitespace();
    let number = words.next()?.parse().ok()?;
    let first = u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
    [libc::SYS_msgrcv, libc::SYS_msgsnd]
        .contains(&number)
        .then_some(first as i32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wait_for_a_queue_names_one() {
        let call = |number| format!("{number} 0x8001 0x7ffc 0x10");
        assert_eq!(queue_in(&call(libc::SYS_msgrcv)), Some(0x8001));
        assert_eq!(queue_in(&call(libc::SYS_read)), None);
        assert_eq!(queue_in("running"), None);
    }
}
