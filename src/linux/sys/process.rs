//! Reads facts about processes from `/proc`. A process can exit at any moment, so these functions
//! return `None` or an empty list rather than an error.
//!
//! Each function reads only the file that it needs. [`variable`] and [`arguments`] read the
//! process's own memory, and can block while that process is stuck in the kernel.

use std::{fs, path::PathBuf};

use procfs::{
    FromRead, ProcessCGroups,
    process::{Stat, Status},
};
use serde::{Deserialize, Serialize};

use super::files;
use crate::sets::{Cpus, Mems};

pub type Pid = i32;

/// Ends a walk up the process tree. No real tree is this deep, but a pid that is used again during
/// the walk could form a loop.
const MAX_ANCESTORS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub session: Pid,
    /// When the process started, in clock ticks since boot.
    pub started: u64,
    pub is_zombie: bool,
    /// Whether the process is running on a CPU, or waiting for one.
    pub is_runnable: bool,
}

/// Identifies one process. The kernel uses pids again, so the start time is part of the identity.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: Pid,
    pub started: u64,
}

impl Process {
    pub fn find(pid: Pid) -> Option<Self> {
        let stat: Stat = parse(pid, "stat")?;
        Some(Self {
            pid,
            parent: stat.ppid,
            session: stat.session,
            started: stat.starttime,
            // The kernel also shows a process as a zombie when only its first thread has exited.
            // Such a process is still running.
            is_zombie: matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1,
            is_runnable: stat.state == 'R',
        })
    }

    pub fn identity(self) -> Identity {
        Identity {
            pid: self.pid,
            started: self.started,
        }
    }
}

impl Identity {
    /// The identity of the process that has this pid now. `None` if there is none, or if it is a
    /// zombie.
    pub fn of(pid: Pid) -> Option<Self> {
        Process::find(pid)
            .filter(|process| !process.is_zombie)
            .map(Process::identity)
    }

    pub fn is_alive(self) -> bool {
        Self::of(self.pid) == Some(self)
    }
}

/// The process itself, its parent, and so on up to init.
pub fn lineage(pid: Pid) -> impl Iterator<Item = Process> {
    let parent_of = |process: &Process| {
        Some(process.parent)
            .filter(|&pid| pid > 0)
            .and_then(Process::find)
    };
    std::iter::successors(Process::find(pid), parent_of).take(MAX_ANCESTORS)
}

/// The pids of this process and its ancestors.
pub fn own_lineage() -> Vec<Pid> {
    let parent_of = |&pid: &Pid| {
        Some(pid)
            .filter(|&pid| pid > 1)
            .and_then(Process::find)
            .map(|found| found.parent)
    };
    let ancestors = std::iter::successors(Some(nix::unistd::getppid().as_raw()), parent_of);
    ancestors.take(MAX_ANCESTORS).chain([own_pid()]).collect()
}

pub fn own_pid() -> Pid {
    std::process::id() as Pid
}

/// The user whose login led to this process. sudo and su don't change that uid.
pub fn login_uid() -> Option<u32> {
    let uid = procfs::process::Process::myself().ok()?.loginuid().ok()?;
    Some(uid).filter(|&uid| uid != u32::MAX)
}

pub fn executable(pid: Pid) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/exe")).ok()
}

/// The process's name, as `ps` shows it. The process can choose any name, so it proves nothing.
pub fn name(pid: Pid) -> Option<String> {
    Some(read(pid, "comm")?.trim().to_owned())
}

pub fn real_uid(pid: Pid) -> Option<u32> {
    Some(status(pid)?.ruid)
}

/// Whether the kernel ignores the setuid bit of programs that this process and its children run.
pub fn has_no_new_privs(pid: Pid) -> bool {
    status(pid).is_some_and(|status| status.nonewprivs == Some(1))
}

/// The bytes of hugetlb pages that the process has mapped.
pub fn huge_page_bytes(pid: Pid) -> Option<u64> {
    Some(status(pid)?.hugetlbpages? << 10)
}

/// The memory that this process has allocated.
pub fn own_allocated_kb() -> Option<u64> {
    let status: Status = files::read_procfs("/proc/self/status".as_ref()).ok()??;
    status.vmdata
}

/// The bytes of the process that are in RAM.
pub fn resident_memory(pid: Pid) -> Option<u64> {
    Some(status(pid)?.vmrss? << 10)
}

fn status(pid: Pid) -> Option<Status> {
    parse(pid, "status")
}

/// The process's cpuset, as in `/proc/PID/cgroup`: `/torque/113051.server`.
pub fn cpuset(pid: Pid) -> Option<PathBuf> {
    cgroup(pid, "cpuset")
}

pub fn cgroup(pid: Pid, controller: &str) -> Option<PathBuf> {
    crate::ticket::cgroup_of(&read(pid, "cgroup")?, controller).map(PathBuf::from)
}

pub fn threads(pid: Pid) -> Vec<Pid> {
    numbers_in(&format!("/proc/{pid}/task"))
}

/// How many of the process's threads are running on a CPU, or waiting for one.
pub fn runnable_threads(pid: Pid) -> usize {
    let stats = parse_each_thread::<Stat>(pid, "stat");
    stats.filter(|stat| stat.state == 'R').count()
}

/// The CPUs that each of the process's threads may run on.
pub fn affinities(pid: Pid) -> impl Iterator<Item = Cpus> {
    let statuses = parse_each_thread::<Status>(pid, "status");
    statuses.filter_map(|status| Some(Cpus::from_ranges(status.cpus_allowed_list?.into())))
}

/// The memory nodes of the process's cpuset.
pub fn memory_nodes(pid: Pid) -> Option<Mems> {
    Some(Mems::from_ranges(status(pid)?.mems_allowed_list?.into()))
}

/// Parses `/proc/PID/task/THREAD/FILE` for each thread. Don't use the shorter `/proc/THREAD/stat`:
/// there the kernel adds up all the threads of the process, so reading it for each thread takes
/// quadratic time.
fn parse_each_thread<T: FromRead>(pid: Pid, file: &str) -> impl Iterator<Item = T> {
    let threads = threads(pid).into_iter();
    threads.filter_map(move |thread| parse(pid, &format!("task/{thread}/{file}")))
}

pub fn all() -> impl Iterator<Item = Process> {
    numbers_in("/proc").into_iter().filter_map(Process::find)
}

/// An environment variable, as it was when the process started. Only root and the process's owner
/// can read it.
pub fn variable(pid: Pid, name: &str) -> Option<String> {
    read(pid, "environ")?
        .split('\0')
        .find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
        .map(str::to_owned)
}

pub fn arguments(pid: Pid) -> Vec<String> {
    read(pid, "cmdline")
        .unwrap_or_default()
        .split_terminator('\0')
        .map(str::to_owned)
        .collect()
}

/// The systemd service that the process runs in, such as `pbs_mom.service`.
pub fn service(pid: Pid) -> Option<String> {
    let ProcessCGroups(cgroups) = parse(pid, "cgroup")?;
    let managed_by_systemd = cgroups
        .iter()
        .filter(|cgroup| cgroup.hierarchy == 0 || cgroup.controllers == ["name=systemd"]);
    managed_by_systemd
        .flat_map(|cgroup| cgroup.pathname.rsplit('/'))
        .find(|name| name.ends_with(".service"))
        .map(str::to_owned)
}

fn numbers_in(directory: &str) -> Vec<Pid> {
    let names = files::names(directory.as_ref()).unwrap_or_default();
    names.iter().filter_map(|name| name.parse().ok()).collect()
}

fn read(pid: Pid, file: &str) -> Option<String> {
    files::read(format!("/proc/{pid}/{file}").as_ref()).ok()?
}

fn parse<T: FromRead>(pid: Pid, file: &str) -> Option<T> {
    files::read_procfs(format!("/proc/{pid}/{file}").as_ref()).ok()?
}

/// Seconds since 1970.
pub fn now() -> u64 {
    std::time::SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}

/// Nanoseconds since boot. Unlike [`now`], this clock doesn't jump when the date is set.
pub fn uptime() -> u64 {
    let now = nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME);
    now.map_or(0, |now| std::time::Duration::from(now).as_nanos() as u64)
}

/// The CPU time that this process has used.
pub fn own_cpu_time() -> std::time::Duration {
    let used = nix::time::clock_gettime(nix::time::ClockId::CLOCK_PROCESS_CPUTIME_ID);
    used.map(Into::into).unwrap_or_default()
}

/// Converts an [`uptime`] to clock ticks, the unit of `Process::started`. There are 100 ticks in a
/// second.
pub fn tick_of(uptime: u64) -> u64 {
    uptime / 10_000_000
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_brackets_a_colon_and_bad_utf8_hides_nothing() {
        let checks = || {
            fs::write("/proc/thread-self/comm", b"a: b) Z \xff").unwrap();
            let thread = nix::unistd::gettid().as_raw();
            assert_eq!(name(thread).unwrap(), "a: b) Z \u{fffd}");
            assert_eq!(real_uid(thread), Some(nix::unistd::getuid().as_raw()));
            let found = Process::find(thread).unwrap();
            assert_eq!(found.parent, nix::unistd::getppid().as_raw());
            assert!(found.is_runnable && !found.is_zombie);
        };
        std::thread::spawn(checks).join().unwrap();
    }

    #[test]
    fn this_process_is_alive_and_started_before_now() {
        let this = lineage(own_pid()).next().unwrap();
        assert!(this.identity().is_alive() && this.started <= tick_of(uptime()));
        assert!(
            !Identity {
                started: this.started + 1,
                ..this.identity()
            }
            .is_alive()
        );
    }
}
