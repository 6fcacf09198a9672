//! The setuid helper. `cpusetctl-join JOBID` moves its parent process into the cgroups of that job,
//! provided that the job and the parent both belong to the caller.
//!
//! The parent is usually the starter. It can also be part of an ssh login that was adopted into
//! another job of the caller's. In that case the whole login moves.
//!
//! Any user can run the helper, so it takes a job id and nothing else: no pid, path, settings,
//! environment or name service. It never takes the node's lock, which a user could otherwise hold for
//! ever. All its checks are in this file. Its system calls are in `sys.rs` and `../syslog.rs`.

// The standard library would bring its start-up code, its backtraces and their parsers of debug
// information into a setuid program. Only builds that unwind on a panic, as for tests, need it.
#![cfg_attr(panic = "abort", no_std)]
#![no_main]

extern crate alloc;

#[allow(unsafe_code)]
mod sys;
#[path = "../syslog.rs"]
mod syslog;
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
use ticket::{OLD_TASK_NOTES, STORE, TICKETS, Ticket};

type Result<T> = core::result::Result<T, String>;

const ROOT: Uid = 0;
/// Ends the walk from parent to parent, which could loop if pids are reused meanwhile. A login is only
/// a few processes deep.
const MAX_ANCESTORS: usize = 64;

struct Job<'a> {
    id: &'a str,
    /// The path of the job's cgroup, as `/proc/PID/cgroup` shows it.
    cgroup: String,
    /// The hierarchies to join. The cpuset's comes last, so that a process which is in the job's
    /// cpuset is in all the job's cgroups.
    mounts: Vec<String>,
}

/// The whole program. `sys::main` calls this function with the arguments after the program's name.
fn join(arguments: &[&str]) -> Result<()> {
    sys::drop_environment_and_descriptors();
    let caller = sys::real_uid();
    // The caller must not be able to stop the helper between its checks and the move. Blocking
    // signals keeps out the terminal's, and taking root's real uid keeps out `kill`. The caller can
    // still slow the helper down: see `move_in`.
    sys::block_signals()?;
    sys::become_root().map_err(because(
        "not setuid root, or on a nosuid mount; ask an admin to run cpusetctl doctor",
    ))?;

    let [id] = arguments else {
        return Err("takes a job id and nothing else".into());
    };
    let job = callers_job(id, caller)?;
    let pids = processes_to_move(caller, &job)?;

    // Root's uid is enough to write `cgroup.procs`. Without CAP_SYS_NICE, the kernel refuses to move
    // a process that has capabilities, such as one of root's. That is a safeguard, so the capability
    // is kept only to move a login's sshd.
    let is_login = pids.len() > 1;
    sys::keep_only_capabilities(if is_login { sys::CAP_SYS_NICE } else { 0 })?;
    pids.into_iter()
        .try_for_each(|pid| move_in(pid, caller, &job))
}

/// Returns the job, if root has given it a ticket that names the caller as its owner.
fn callers_job(id: &str, caller: Uid) -> Result<Job<'_>> {
    check_is_roots(STORE)?;
    check_is_roots(&format!("{STORE}/{TICKETS}"))?;
    let old_notes = format!("{STORE}/{OLD_TASK_NOTES}");
    if exists(&old_notes) {
        check_is_roots(&old_notes)?;
    }
    let ticket = read_ticket(id).ok_or("no such job is ready on this node")?;
    if ticket.uid != Some(caller) {
        return Err("that job is not yours".into());
    }
    let address = ticket.cpuset.ok_or("that job has no cpuset")?;
    let (cgroup, mut mounts) = (address.cgroup, address.other_mounts);
    // On v1, systemd can remove an empty cgroup. The starter decides whether a task may do without.
    mounts.retain(|mount| exists(&format!("{mount}{cgroup}")));
    mounts.push(address.mount);
    Ok(Job { id, cgroup, mounts })
}

fn read_ticket(id: &str) -> Option<Ticket> {
    Ticket::read_with(STORE, id, |path| sys::read_link(path).ok())
}

fn exists(path: &str) -> bool {
    sys::owner_and_mode(path).is_ok()
}

/// Refuses a directory in which anyone but root could have put a ticket.
fn check_is_roots(directory: &str) -> Result<()> {
    let (owner, mode) =
        sys::owner_and_mode(directory).map_err(because("no job is ready on this node"))?;
    if mode & libc::S_IFMT != libc::S_IFDIR || owner != ROOT || mode & 0o022 != 0 {
        return Err(format!("{directory} is not root's alone"));
    }
    Ok(())
}

/// Returns the helper's parent, or all processes of the ssh login that the parent is part of.
fn processes_to_move(caller: Uid, job: &Job) -> Result<Vec<Pid>> {
    // The parent need not be the caller's. It is pbs_mom if a task has executed the helper directly,
    // and init if the helper is an orphan.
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

    // The parent is in another job. Only an ssh login may leave a job, and only a job of the same user.
    // The login's sshd has to move too, or it would be killed when that other job ends.
    let login: Vec<_> = ancestors()
        .take_while(|&pid| cpuset_of(pid).as_ref() == Some(&current))
        .collect();
    let is_login = login.split_last().is_some_and(|(&top, rest)| {
        is_sshd(top) && rest.iter().all(|&pid| is_owned_by(pid, caller))
    });
    let other_ticket = current.rsplit('/').next().and_then(read_ticket);
    if is_login && other_ticket.is_some_and(|ticket| ticket.uid == Some(caller)) {
        return Ok(login);
    }
    Err("the parent process is in another job".into())
}

/// Moves one of the helper's ancestors into the job.
///
/// The kernel takes only a pid. The process that was checked could exit just before the move, and its
/// pid could pass to a stranger's process. A new process can't become the helper's ancestor. So if the
/// pid is an ancestor's both before and after the move, the right process has moved.
fn move_in(pid: Pid, caller: Uid, job: &Job) -> Result<()> {
    let Job { id, cgroup, mounts } = job;
    // A mom with cgroups can give a task its own cgroups below the job's, which have the same name in
    // each hierarchy. The task keeps those, and joins the job's cgroup only where it has none.
    let cpuset_in_job = || cpuset_of(pid).filter(|cpuset| is_within(cpuset, cgroup));
    let tasks_own = cpuset_in_job().unwrap_or_else(|| cgroup.clone());
    let open = |first: &str, second: &str| -> Result<Vec<File>> {
        let members = |mount, cgroup| File::for_writing(&format!("{mount}{cgroup}/cgroup.procs"));
        let either = |mount| members(mount, first).or_else(|_| members(mount, second));
        mounts.iter().map(either).collect()
    };
    let write = |files: Vec<File>| {
        files
            .iter()
            .try_for_each(|file| file.write(&pid.to_string()))
    };
    let members = open(&tasks_own, cgroup).map_err(because("the job's cpuset is gone"))?;
    let is_ancestor = || ancestors().any(|ancestor| ancestor == pid);
    if !is_ancestor() {
        return Err("the caller has exited".into());
    }
    write(members).map_err(because("the kernel refused the move"))?;
    if is_ancestor() {
        return Ok(());
    }
    // The wrong process may have moved, so take it out into the root cgroup. A process of the caller's
    // own stays in, or users would have a way out of their jobs.
    if !is_owned_by(pid, caller) && cpuset_in_job().is_some() {
        let taken_out = open("", "").and_then(write);
        syslog::send(
            libc::LOG_ERR,
            &format!(
                "job {id}: process {pid} took the pid of a task that had exited, and is taken out again"
            ),
        );
        taken_out?;
    }
    Err("the caller has exited".into())
}

/// Returns the helper's parent, then that process's parent, and so on, short of init.
fn ancestors() -> impl Iterator<Item = Pid> {
    let parent_of = |&pid: &Pid| {
        status_field(pid, "PPid:")?
            .parse()
            .ok()
            .filter(|&pid| pid > 1)
    };
    core::iter::successors(Some(sys::parent()), parent_of).take(MAX_ANCESTORS)
}

/// Goes by the process's program file. Its name proves nothing, since a user can start a setuid
/// program under any name.
fn is_sshd(pid: Pid) -> bool {
    let program = sys::read_link(&format!("/proc/{pid}/exe")).unwrap_or_default();
    is_owned_by(pid, ROOT)
        && program
            .rsplit('/')
            .next()
            .is_some_and(|name| name.starts_with("sshd"))
}

/// Whether the real, effective, saved and file system uids of the process are all `user`.
fn is_owned_by(pid: Pid, user: Uid) -> bool {
    status_field(pid, "Uid:").is_some_and(|uids| {
        uids.split_ascii_whitespace()
            .all(|uid| uid.parse() == Ok(user))
    })
}

fn status_field(pid: Pid, field: &str) -> Option<String> {
    // A user chooses the process's name in the first line. The kernel escapes newlines there, so the
    // name can't pass for another field.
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

/// Returns a function for `map_err` that puts `context` in front of an error.
fn because(context: &str) -> impl Fn(String) -> String {
    move |cause| format!("{context}: {cause}")
}
