//! The setuid helper: `cpusetctl-join JOBID` moves its parent into the caller's own job.
//!
//! Any user can run it, so it takes a job id and nothing else: no pid, path, settings, environment
//! or name service. It never takes the node's lock, which its user could otherwise hold for ever.
//! Every check that it makes is in this file.

#[path = "../src/ticket.rs"]
mod ticket;

use std::{
    fs::{self, OpenOptions},
    io::Write,
    os::unix::fs::MetadataExt,
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    libc,
    sys::signal::SigSet,
    unistd::{Pid, Uid, getppid, getuid, setresuid},
};
use ticket::{Address, TICKETS, Ticket};

fn main() -> ExitCode {
    let Err(error) = join() else { return ExitCode::SUCCESS };
    // Nothing is left to do if the caller has closed this descriptor.
    let _ = writeln!(std::io::stderr(), "cpusetctl-join: {error:#}");
    ExitCode::FAILURE
}

fn join() -> Result<()> {
    forget_the_caller();
    let caller = getuid();
    // With root's real uid and no signal from a terminal, the caller can't stop us between the
    // checks and the move, and so can't wait for the parent's pid to pass to someone else's process.
    let root = Uid::from_raw(0);
    SigSet::all().thread_block()?;
    setresuid(root, root, root)
        .context("not setuid root, or on a nosuid mount; ask an admin to run cpusetctl doctor")?;

    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [job] = &arguments[..] else { bail!("takes a job id and nothing else") };
    let address = address_of(job.to_str().unwrap_or(""), caller)?;
    let parent = getppid();
    check_parent(parent, caller, &address)?;

    // Root's uid is enough to write the file.
    caps::clear(None, caps::CapSet::Permitted)?;
    let path = address.mount.join(address.cgroup.strip_prefix("/")?).join("cgroup.procs");
    let mut members = OpenOptions::new().write(true).open(&path).context("the job's cpuset is gone")?;
    ensure!(getppid() == parent, "the caller has exited");
    members.write_all(parent.to_string().as_bytes()).context("the kernel refused the move")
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

/// A task can exec this program, which makes pbs_mom the parent; an orphan's parent is init.
fn check_parent(parent: Pid, caller: Uid, job: &Address) -> Result<()> {
    // The first line is the process's name, in which the kernel escapes newlines.
    let status = String::from_utf8_lossy(&fs::read(format!("/proc/{parent}/status"))?).into_owned();
    let uids = status.lines().find_map(|line| line.strip_prefix("Uid:")).context("no Uid in /proc")?;
    let is_callers = uids.split_whitespace().all(|uid| uid.parse() == Ok(caller.as_raw()));
    ensure!(is_callers && parent.as_raw() > 1, "the parent process is not yours");

    let membership = fs::read_to_string(format!("/proc/{parent}/cgroup"))?;
    let current = Path::new(ticket::cpuset_cgroup(&membership).context("no cpuset in /proc")?);
    let jobs = job.cgroup.parent().context("the job's ticket is damaged")?;
    let in_another = current != jobs && current.starts_with(jobs) && !current.starts_with(&job.cgroup);
    ensure!(!in_another, "the parent process is in another job");
    Ok(())
}
