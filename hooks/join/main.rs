//! The setuid helper: `cpusetctl-join JOBID` moves its parent into the caller's own job, and with
//! it the rest of an ssh login that was adopted into another of the caller's jobs.
//!
//! Any user can run it, so it takes a job id and nothing else: no pid, path, settings, environment
//! or name service. It never takes the node's lock, which its user could otherwise hold for ever.
//! Every check that it makes is in this file, and every system call in `sys.rs`.

// The standard library would add its start-up, its backtraces and their readers of debug
// information. Builds that unwind, as for tests, can't do without it.
#![cfg_attr(panic = "abort", no_std)]
#![no_main]

extern crate alloc;

#[allow(unsafe_code)]
mod sys;
#[path = "../ticket/format.rs"]
mod ticket;

use alloc::{
    borrow::ToOwned,
    format,
    string::{String, ToString},
    vec,
    vec::Vec,
};

use libc::{pid_t as Pid, uid_t as Uid};
use sys::File;
use ticket::{STORE, TASK_NOTES, TICKETS};

type Result<T> = core::result::Result<T, String>;

const ROOT: Uid = 0;
/// A login is a few processes deep, and pids that are reused during the walk could make a loop.
const MAX_ANCESTORS: usize = 64;

struct Job<'a> {
    id: &'a str,
    /// As in `/proc/PID/cgroup`.
    cgroup: String,
    /// Each hierarchy that has the cgroup. The cpuset's is last, so that what is in it is in all.
    mounts: Vec<String>,
}

/// `sys::main` calls it, with the arguments after the program's name.
fn join(arguments: &[&str]) -> Result<()> {
    sys::forget_the_caller();
    let caller = sys::real_uid();
    // With root's real uid and no signal from a terminal, the caller can't stop us between the
    // checks and the move. It can still slow us down until a pid passes to another process: see
    // `move_in`.
    sys::block_signals()?;
    sys::become_root().map_err(because(
        "not setuid root, or on a nosuid mount; ask an admin to run cpusetctl doctor",
    ))?;

    let [id] = arguments else {
        return Err("takes a job id and nothing else".into());
    };
    let job = callers_job(id, caller)?;
    let movers = movers(caller, &job)?;

    // Root's uid is enough to write the file. Without this capability the kernel moves no process
    // that has any, such as root's, so it is kept only for a login's sshd.
    sys::keep_capabilities(if movers.len() > 1 {
        sys::CAP_SYS_NICE
    } else {
        0
    })?;
    movers
        .into_iter()
        .try_for_each(|pid| move_in(pid, caller, &job))
}

/// Only if root has marked the job as ready and as the caller's.
fn callers_job(id: &str, caller: Uid) -> Result<Job<'_>> {
    check_is_roots(STORE)?;
    check_is_roots(&format!("{STORE}/{TICKETS}"))?;
    let text = read_ticket(id).ok_or("no such job is ready on this node")?;
    let (owner, address) = ticket::fields(&text);
    if owner != Some(caller) {
        return Err("that job is not yours".into());
    }
    let (cgroup, mount) = address.ok_or("that job has no cpuset")?;
    let mut mounts = Vec::new();
    // A job that release 0.2.0 has started has no notes.
    if let Ok(notes) = sys::read_link(&format!("{STORE}/{TASK_NOTES}/{id}")) {
        check_is_roots(&format!("{STORE}/{TASK_NOTES}"))?;
        let has_cgroup = |mount: &&str| sys::owner_and_mode(&format!("{mount}{cgroup}")).is_ok();
        mounts.extend(
            ticket::other_mounts(&notes)
                .filter(has_cgroup)
                .map(str::to_owned),
        );
    }
    mounts.push(mount.to_owned());
    Ok(Job {
        id,
        cgroup: cgroup.to_owned(),
        mounts,
    })
}

fn check_is_roots(directory: &str) -> Result<()> {
    let (owner, mode) =
        sys::owner_and_mode(directory).map_err(because("no job is ready on this node"))?;
    if mode & libc::S_IFMT != libc::S_IFDIR || owner != ROOT || mode & 0o022 != 0 {
        return Err(format!("{directory} is not root's alone"));
    }
    Ok(())
}

/// The parent, or all of the login that it is part of.
fn movers(caller: Uid, job: &Job) -> Result<Vec<Pid>> {
    // A task can exec this program, which makes pbs_mom the parent; an orphan's parent is init.
    let parent = sys::parent();
    if !is_owned_by(parent, caller) || parent <= 1 {
        return Err("the parent process is not yours".into());
    }
    let current = cpuset_of(parent).ok_or("no cpuset in /proc")?;
    let (all_jobs, _) = job
        .cgroup
        .rsplit_once('/')
        .ok_or("the job's ticket is damaged")?;
    let is_in_a_job = current != all_jobs && is_within(&current, all_jobs);
    let is_in_this_job = is_within(&current, &job.cgroup);
    if !is_in_a_job || is_in_this_job {
        return Ok(vec![parent]);
    }

    // The login's sshd has to come along, or it would die with the job that it was adopted into.
    let login: Vec<_> = ancestors()
        .take_while(|&pid| cpuset_of(pid).as_ref() == Some(&current))
        .collect();
    let is_login = login.split_last().is_some_and(|(&top, rest)| {
        is_sshd(top) && rest.iter().all(|&pid| is_owned_by(pid, caller))
    });
    let other_ticket = current.rsplit('/').next().and_then(read_ticket);
    if is_login && other_ticket.is_some_and(|text| ticket::fields(&text).0 == Some(caller)) {
        return Ok(login);
    }
    Err("the parent process is in another job".into())
}

/// The kernel takes only a pid. One that is our ancestor before and after is the process that was
/// checked.
fn move_in(pid: Pid, caller: Uid, job: &Job) -> Result<()> {
    let Job { id, cgroup, mounts } = job;
    let open = |cgroup: &str| -> Result<Vec<File>> {
        let members = |mount| File::for_writing(&format!("{mount}{cgroup}/cgroup.procs"));
        mounts.iter().map(members).collect()
    };
    let write = |files: Vec<File>| {
        files
            .iter()
            .try_for_each(|file| file.write(&pid.to_string()))
    };
    let members = open(cgroup).map_err(because("the job's cpuset is gone"))?;
    let is_ancestor = || ancestors().any(|ancestor| ancestor == pid);
    if !is_ancestor() {
        return Err("the caller has exited".into());
    }
    write(members).map_err(because("the kernel refused the move"))?;
    if is_ancestor() {
        return Ok(());
    }
    // A process of the caller's stays, or this would be a way out of a job.
    if !is_owned_by(pid, caller) && cpuset_of(pid).as_ref() == Some(cgroup) {
        sys::log_error(&format!(
            "job {id}: process {pid} took the pid of a task that had exited, and is taken out again"
        ));
        write(open("")?)?;
    }
    Err("the caller has exited".into())
}

fn read_ticket(id: &str) -> Option<String> {
    if !ticket::is_job_id(id) {
        return None;
    }
    sys::read_link(&format!("{STORE}/{TICKETS}/{id}")).ok()
}

fn ancestors() -> impl Iterator<Item = Pid> {
    let parent_of = |&pid: &Pid| status(pid, "PPid:")?.parse().ok().filter(|&pid| pid > 1);
    core::iter::successors(Some(sys::parent()), parent_of).take(MAX_ANCESTORS)
}

/// By its program. A caller can choose the name of a process that is setuid root.
fn is_sshd(pid: Pid) -> bool {
    let program = sys::read_link(&format!("/proc/{pid}/exe")).unwrap_or_default();
    is_owned_by(pid, ROOT)
        && program
            .rsplit('/')
            .next()
            .is_some_and(|name| name.starts_with("sshd"))
}

fn is_owned_by(pid: Pid, user: Uid) -> bool {
    status(pid, "Uid:").is_some_and(|uids| {
        uids.split_ascii_whitespace()
            .all(|uid| uid.parse() == Ok(user))
    })
}

fn status(pid: Pid, field: &str) -> Option<String> {
    // The first line is the process's name, in which the kernel escapes newlines.
    let status = sys::read(&format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.trim_ascii().to_owned())
}

fn cpuset_of(pid: Pid) -> Option<String> {
    let membership = sys::read(&format!("/proc/{pid}/cgroup")).ok()?;
    ticket::cgroup_of(&membership, "cpuset").map(str::to_owned)
}

fn is_within(cgroup: &str, outer: &str) -> bool {
    cgroup
        .strip_prefix(outer)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn because(context: &str) -> impl Fn(String) -> String {
    move |cause| format!("{context}: {cause}")
}
