//! pbs_mom's `$job_starter`: enters the job's cpuset, then becomes the task.
//!
//! It runs as the user, before the job's script and before every task that the daemon forks. It is
//! not setuid itself, because the loader would then take `LD_LIBRARY_PATH` and `TMPDIR` from the
//! job.

// Rust's own start-up would leave SIGPIPE ignored and reopen closed descriptors for the task.
#![no_main]

#[path = "../src/linux/sys/affinity.rs"]
mod affinity;
#[path = "ticket/task_notes.rs"]
mod task_notes;
mod ticket;

use std::{
    convert::Infallible,
    env,
    ffi::{CString, OsStr, OsString, c_int},
    fs, io,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        net::UnixDatagram,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{libc, unistd};
use task_notes::{SOCKET_VARIABLES, SOCKETS, TaskNotes};
use ticket::{Address, STORE, Ticket};

/// What pbs_mom's own child exits with when it can't start a task.
const NOT_STARTED: c_int = 254;

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    let job = env::var("PBS_JOBID").unwrap_or_default();
    let site = Site::beside(Path::new(&env::args_os().next().unwrap_or_default()));

    let Err(error) = confine(&job, &site)
        .inspect_err(|refusal| log(&job, refusal))
        .and_then(|notes| become_the_task(&site, notes));
    eprintln!("cpusetctl: job {}: {error:#}", job.escape_debug());
    NOT_STARTED
}

/// A task's standard error reaches only its user, and on a sister often no one.
fn log(job: &str, refusal: &anyhow::Error) {
    let (job, message) = (job.escape_debug().to_string(), refusal.to_string());
    let cause = message.lines().next().unwrap_or("");
    let line = format!("<27>cpusetctl: job {job:.240}: a task was refused: {cause}");
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.send_to(line.as_bytes(), "/dev/log")
    });
}

fn confine(job: &str, site: &Site) -> Result<TaskNotes> {
    // pbs_mom takes a prologue that was killed for one that succeeded.
    let Some(ticket) = Ticket::read(STORE, job) else {
        ensure!(
            is_observing(site),
            "not started, because the job is not ready on this node: its prologue didn't finish, it has ended, or its ticket is lost\n  \
             mend it with: have an admin run cpusetctl reconcile and cpusetctl doctor here, and submit it again"
        );
        return Ok(TaskNotes::default());
    };
    ensure!(
        ticket
            .uid
            .is_none_or(|uid| uid == unistd::getuid().as_raw()),
        "not started: that job is not yours"
    );
    let notes = TaskNotes::read(STORE, job).unwrap_or_default();
    let Some(address) = ticket.cpuset else {
        return Ok(notes);
    };
    // The prologue has already moved the job's script.
    if !is_inside(&address, &notes)? {
        let helper = env::current_exe()?.with_file_name("cpusetctl-join");
        let mut child = Command::new(&helper)
            .arg(job)
            .env_clear()
            .stdin(Stdio::null())
            .spawn()
            .with_context(|| format!("can't run {}", helper.display()))?;
        // The kernel is asked instead of the exit status, which is lost if SIGCHLD is ignored.
        let _ = child.wait();
        ensure!(
            is_inside(&address, &notes)?,
            "not started, because it could not enter its cpuset or another of its cgroups"
        );
    }
    reset_memory_policy();
    affinity::reset(0).context("can't drop the inherited CPU affinity")?;
    Ok(notes)
}

/// Observe mode refuses no job, even where no ticket can be written.
fn is_observing(site: &Site) -> bool {
    let here = env::current_exe().unwrap_or_default();
    let places = [
        here.with_file_name("../../bin/cpusetctl"),
        here.with_file_name("cpusetctl"),
    ];
    places
        .iter()
        .find(|program| program.exists())
        .is_some_and(|program| {
            let config = site
                .settings
                .iter()
                .flat_map(|path| [OsStr::new("--config"), path]);
            let Ok(mut child) = Command::new(program)
                .args(config)
                .arg("mode")
                .env_clear()
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
            else {
                return false;
            };
            let answer = child
                .stdout
                .take()
                .and_then(|output| io::read_to_string(output).ok());
            let _ = child.wait();
            answer.is_some_and(|mode| mode == "observe\n")
        })
}

/// A task can be given the script's environment, `PBS_TASKNUM` and all, but not its pid. The mom
/// forks once more for an interactive job.
fn is_jobs_shell(notes: &TaskNotes, is_interactive: bool) -> bool {
    let is_noted = |shell| {
        shell == unistd::getpid().as_raw() || is_interactive && shell == unistd::getppid().as_raw()
    };
    env::var_os("PBS_TASKNUM").is_some_and(|number| number == "1")
        && notes.shell.is_none_or(is_noted)
}

/// Each hierarchy is a line of `/proc/self/cgroup`, and the job has the same path in all.
fn is_inside(job: &Address, notes: &TaskNotes) -> Result<bool> {
    let membership = fs::read_to_string("/proc/self/cgroup")?;
    let is_the_jobs = |cgroup: &str| Path::new(cgroup).starts_with(&job.cgroup);
    let cgroups = membership
        .lines()
        .filter_map(|line| line.splitn(3, ':').nth(2));
    let joined = cgroups.filter(|cgroup| is_the_jobs(cgroup)).count();
    // systemd can remove an empty cgroup of v1. An audit finds that, where it has cost a limit.
    // No task starts with GPUs left open.
    let path = job.cgroup.strip_prefix("/")?;
    let others = notes
        .other_mounts
        .iter()
        .filter(|mount| notes.gpus.is_some() || mount.join(path).exists());
    Ok(
        ticket::cgroup_of(&membership, "cpuset").is_some_and(is_the_jobs)
            && joined > others.count(),
    )
}

/// A mom that is bound to one memory node would pass that on.
#[allow(unsafe_code)]
fn reset_memory_policy() {
    // SAFETY: the default policy takes no node mask. It fails only on a kernel without NUMA.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_DEFAULT, 0usize, 0usize) };
}

#[allow(unsafe_code)]
fn set_variables(notes: &TaskNotes) {
    // `qsub -V` in another job passes on that job's socket directory, which the user hasn't chosen.
    let ours = Path::new(STORE).join(SOCKETS);
    let is_ours = |name| env::var_os(name).is_some_and(|path| Path::new(&path).starts_with(&ours));
    // These name the session that the job was submitted from, and outrank any directory.
    let is_in_other_session = notes.sockets.is_some() || SOCKET_VARIABLES.into_iter().any(is_ours);
    let sessions = ["TMUX", "STY"].into_iter().filter(|_| is_in_other_session);
    let inherited = SOCKET_VARIABLES.into_iter().filter(|name| is_ours(name));
    for name in sessions.chain(inherited) {
        // SAFETY: there is one thread.
        unsafe { env::remove_var(name) };
    }
    for (name, value) in notes.variables() {
        if !SOCKET_VARIABLES.contains(&name) || env::var_os(name).is_none() {
            // SAFETY: there is one thread.
            unsafe { env::set_var(name, value) };
        }
    }
}

fn become_the_task(site: &Site, notes: TaskNotes) -> Result<Infallible> {
    set_variables(&notes);
    let mut arguments: Vec<OsString> = site
        .starter
        .iter()
        .cloned()
        .chain(env::args_os().skip(1))
        .collect();
    let Some(program) = arguments.first().cloned() else {
        bail!("no command to start")
    };

    // Without a starter, pbs_mom runs the job's shell as `-bash`; with one, it passes the path.
    let interactive = env::var_os("PBS_ENVIRONMENT").is_some_and(|kind| kind == "PBS_INTERACTIVE");
    if site.starter.is_none() && is_jobs_shell(&notes, interactive) {
        let plain = if interactive {
            site.no_interactive_login
        } else {
            site.no_batch_login
        };
        arguments[0] = OsString::from(if plain { "" } else { "-" });
        arguments[0].push(Path::new(&program).file_name().unwrap_or_default());
    }
    let arguments: Result<Vec<_>, _> = arguments
        .into_iter()
        .map(|word| CString::new(word.into_vec()))
        .collect();
    unistd::execvp(&CString::new(program.as_bytes())?, &arguments?)
        .with_context(|| PathBuf::from(program).display().to_string())
}

/// What the mom's config said before `setup`. `$job_starter` takes no arguments, so a site that
/// needs any of this has the mom call a link to this program, with the file `LINK.conf` beside it.
#[derive(Default)]
struct Site {
    starter: Option<OsString>,
    /// Our settings file, if it isn't the default.
    settings: Option<OsString>,
    no_batch_login: bool,
    no_interactive_login: bool,
}

impl Site {
    fn beside(link: &Path) -> Self {
        let mut site = Self::default();
        for line in fs::read(link.with_extension("conf"))
            .unwrap_or_default()
            .split(|&byte| byte == b'\n')
        {
            if let Some(path) = line.strip_prefix(b"job_starter ") {
                site.starter = Some(OsStr::from_bytes(path).to_owned());
            }
            if let Some(path) = line.strip_prefix(b"config ") {
                site.settings = Some(OsStr::from_bytes(path).to_owned());
            }
            site.no_batch_login |= line == b"source_login_batch false";
            site.no_interactive_login |= line == b"source_login_interactive false";
        }
        site
    }
}
