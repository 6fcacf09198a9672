//! The setuid helper: `cpusetctl-join JOBID` moves its parent into the caller's own job, and with it
//! the rest of an ssh login that was adopted into another of the caller's jobs.
//!
//! Any user can run it, so it takes a job id and nothing else: no pid, path, settings, environment
//! or name service. It never takes the node's lock, which its user could otherwise hold for ever.
//! Every check that it makes is in this file.

mod log;
#[path = "../src/ticket.rs"]
mod ticket;

use std::{
    fs::{self, OpenOptions},
    io::Write,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    libc,
    sys::signal::SigSet,
    unistd::{Pid, Uid, getppid, getuid, setresuid},
};
use ticket::{Address, TICKETS, Ticket};

/// A login is a few processes deep, and pids that are reused during the walk could make a loop.
const MAX_ANCESTORS: usize = 64;

fn main() -> ExitCode {
    let Err(error) = join() else {
        return ExitCode::SUCCESS;
    };
    // Nothing is left to do if the caller has closed this descriptor.
    let _ = writeln!(std::io::stderr(), "cpusetctl-join: {error:#}");
    ExitCode::FAILURE
}

fn join() -> Result<()> {
    forget_the_caller();
    let caller = getuid();
    // With root's real uid and no signal from a terminal, the caller can't stop us between the checks
    // and the move. It can still slow us down until a pid passes to another process: see `move_in`.
    let root = Uid::from_raw(0);
    SigSet::all().thread_block()?;
    setresuid(root, root, root)
        .context("not setuid root, or on a nosuid mount; ask an admin to run cpusetctl doctor")?;

    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [job] = &arguments[..] else {
        bail!("takes a job id and nothing else")
    };
    let job = job.to_str().unwrap_or("");
    let address = address_of(job, caller)?;
    let movers = movers(caller, &address)?;

    // Root's uid is enough to write the file. Without this capability the kernel moves no process that
    // has any, such as root's, so it is kept only for a login's sshd.
    let kept = (movers.len() > 1)
        .then_some(caps::Capability::CAP_SYS_NICE)
        .into_iter()
        .collect();
    caps::set(None, caps::CapSet::Effective, &kept)?;
    caps::set(None, caps::CapSet::Permitted, &kept)?;
    movers
        .into_iter()
        .try_for_each(|pid| move_in(pid, caller, job, &address))
}

/// The kernel takes only a pid. One that is our ancestor before and after is the process that was checked.
fn move_in(pid: Pid, caller: Uid, job: &str, address: &Address) -> Result<()> {
    let path = address
        .mount
        .join(address.cgroup.strip_prefix("/")?)
        .join("cgroup.procs");
    let mut members = OpenOptions::new()
        .write(true)
        .open(&path)
        .context("the job's cpuset is gone")?;
    let is_ancestor = || ancestors().any(|ancestor| ancestor == pid);
    ensure!(is_ancestor(), "the caller has exited");
    members
        .write_all(pid.to_string().as_bytes())
        .context("the kernel refused the move")?;
    if is_ancestor() {
        return Ok(());
    }
    // A process of the caller's stays, or this would be a way out of a job.
    if !is_owned_by(pid, caller) && cpuset_of(pid).is_ok_and(|cpuset| cpuset == address.cgroup) {
        log::error(
            job,
            &format!(
                "process {pid} took the pid of a task that had exited, and is taken out again"
            ),
        );
        fs::write(address.mount.join("cgroup.procs"), pid.to_string())?;
    }
    bail!("the caller has exited")
}

#[allow(unsafe_code)]
fn forget_the_caller() {
    // SAFETY: there is one thread, and nothing of ours is open yet. Kernels before 5.9 lack
    // close_range; the descriptors then stay open and unused, and no program is started.
    unsafe {
        libc::clearenv();
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
    }
}

/// The job's cpuset, if root has marked the job as ready and as the caller's.
fn address_of(job: &str, caller: Uid) -> Result<Address> {
    for directory in Path::new(TICKETS).ancestors().take(2) {
        let found = fs::symlink_metadata(directory).context("no job is ready on this node")?;
        let trusted = found.is_dir() && found.uid() == 0 && found.mode() & 0o022 == 0;
        ensure!(trusted, "{} is not root's alone", directory.display());
    }
    let ticket = Ticket::read(job).context("no such job is ready on this node")?;
    ensure!(ticket.uid == Some(caller.as_raw()), "that job is not yours");
    ticket.cpuset.context("that job has no cpuset")
}

/// The parent, or all of the login that it is part of.
fn movers(caller: Uid, job: &Address) -> Result<Vec<Pid>> {
    // A task can exec this program, which makes pbs_mom the parent; an orphan's parent is init.
    let parent = getppid();
    ensure!(
        is_owned_by(parent, caller) && parent.as_raw() > 1,
        "the parent process is not yours"
    );
    let current = cpuset_of(parent)?;
    let jobs = job.cgroup.parent().context("the job's ticket is damaged")?;
    if current == jobs || !current.starts_with(jobs) || current.starts_with(&job.cgroup) {
        return Ok(vec![parent]);
    }

    // The login's sshd has to come along, or it would die with the job that it was adopted into.
    let other = current
        .file_name()
        .and_then(|name| Ticket::read(name.to_str()?));
    let login: Vec<_> = ancestors()
        .take_while(|&pid| cpuset_of(pid).is_ok_and(|cpuset| cpuset == current))
        .collect();
    let is_sshd = |pid| {
        is_owned_by(pid, Uid::from_raw(0))
            && status(pid, "Name:").is_some_and(|name| name.starts_with("sshd"))
    };
    let is_login = login.split_last().is_some_and(|(&top, rest)| {
        is_sshd(top) && rest.iter().all(|&pid| is_owned_by(pid, caller))
    });
    ensure!(
        is_login && other.is_some_and(|ticket| ticket.uid == Some(caller.as_raw())),
        "the parent process is in another job"
    );
    Ok(login)
}

fn ancestors() -> impl Iterator<Item = Pid> {
    let parent_of = |&pid: &Pid| {
        status(pid, "PPid:")?
            .parse()
            .ok()
            .filter(|&pid| pid > 1)
            .map(Pid::from_raw)
    };
    std::iter::successors(Some(getppid()), parent_of).take(MAX_ANCESTORS)
}

fn is_owned_by(pid: Pid, user: Uid) -> bool {
    status(pid, "Uid:").is_some_and(|uids| {
        uids.split_whitespace()
            .all(|uid| uid.parse() == Ok(user.as_raw()))
    })
}

fn status(pid: Pid, field: &str) -> Option<String> {
    // The first line is the process's name, in which the kernel escapes newlines.
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    Some(
        String::from_utf8_lossy(&status)
            .lines()
            .find_map(|line| line.strip_prefix(field))?
            .trim()
            .to_owned(),
    )
}

fn cpuset_of(pid: Pid) -> Result<PathBuf> {
    let membership = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
    Ok(ticket::cpuset_cgroup(&membership)
        .context("no cpuset in /proc")?
        .into())
}
