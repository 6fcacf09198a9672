//! Torque's `$job_starter`: it enters the job's cgroups, and then becomes the task.
//!
//! pbs_mom runs the starter as the job's user, in front of the job's script and of every other task
//! that it forks. Entering a cgroup needs root, so the starter has the setuid helper in `join/` do
//! that. The starter is not setuid itself, because the loader would then remove `LD_LIBRARY_PATH` and
//! `TMPDIR` from the job's environment.

// Rust's usual start-up ignores SIGPIPE and reopens closed standard streams. The task would inherit
// both changes.
#![no_main]

#[path = "../src/linux/sys/affinity.rs"]
mod affinity;
mod syslog;
mod ticket;

use std::{
    convert::Infallible,
    env,
    ffi::{CString, OsStr, OsString, c_int},
    fs, io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd;
use ticket::{Address, SOCKET_VARIABLES, SOCKETS, STORE, Ticket};

/// The exit status of pbs_mom's own child when it can't start a task.
const NOT_STARTED: c_int = 254;

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    let job = env::var("PBS_JOBID").unwrap_or_default();
    let options = SiteOptions::beside(Path::new(&env::args_os().next().unwrap_or_default()));

    let Err(error) = start_task(&job, &options);
    eprintln!("cpusetctl: job {}: {error:#}", job.escape_debug());
    NOT_STARTED
}

/// Returns only if the task can't be started.
fn start_task(job: &str, options: &SiteOptions) -> Result<Infallible> {
    let ticket = confine(job, options).inspect_err(|refusal| log_refusal(job, refusal))?;
    set_variables(job, ticket.as_ref());
    become_the_task(options, ticket.and_then(|ticket| ticket.shell))
}

/// Tells the admin. A task's standard error reaches only its user, and often nobody at all on the
/// job's other nodes.
fn log_refusal(job: &str, refusal: &anyhow::Error) {
    let (job, message) = (job.escape_debug().to_string(), refusal.to_string());
    let cause = message.lines().next().unwrap_or("");
    syslog::send(
        libc::LOG_ERR,
        &format!("job {job:.240}: a task was refused: {cause}"),
    );
}

/// Puts this process where the job's ticket says, and returns that ticket.
///
/// A job without a ticket is refused, except in observe mode. The starter has to check this, because
/// pbs_mom goes on with a job whose prologue was killed.
fn confine(job: &str, options: &SiteOptions) -> Result<Option<Ticket>> {
    let Some(ticket) = Ticket::read(STORE, job) else {
        ensure!(
            is_in_observe_mode(options),
            "not started, because the job is not ready on this node: its prologue didn't finish, it has ended, or its ticket is lost\n  \
             mend it with: have an admin run cpusetctl reconcile and cpusetctl doctor here, and submit it again"
        );
        return Ok(None);
    };
    ensure!(
        ticket
            .uid
            .is_none_or(|uid| uid == unistd::getuid().as_raw()),
        "not started: that job is not yours"
    );
    if let Some(address) = &ticket.cpuset {
        enter_cgroups(job, address, ticket.gpus.is_some())?;
        affinity::reset_memory_policy();
        affinity::reset(0).context("can't drop the inherited CPU affinity")?;
    }
    Ok(Some(ticket))
}

/// Has the helper move this process in. The job's script needs no helper, because the prologue has
/// already moved the process that becomes the script.
fn enter_cgroups(job: &str, address: &Address, hides_gpus: bool) -> Result<()> {
    if is_in_all_cgroups(address, hides_gpus)? {
        return Ok(());
    }
    let helper = env::current_exe()?.with_file_name("cpusetctl-join");
    let mut child = Command::new(&helper)
        .arg(job)
        .env_clear()
        .stdin(Stdio::null())
        .spawn()
        .with_context(|| format!("can't run {}", helper.display()))?;
    // The helper's exit status is lost if SIGCHLD is ignored, so ask the kernel whether it worked.
    let _ = child.wait();
    ensure!(
        is_in_all_cgroups(address, hides_gpus)?,
        "not started, because it could not enter its cpuset or another of its cgroups"
    );
    Ok(())
}

/// Whether this process is in the job's cgroup in every hierarchy that the ticket names.
fn is_in_all_cgroups(address: &Address, hides_gpus: bool) -> Result<bool> {
    // This file has a line for each hierarchy, such as `3:cpuset:/torque/7.s`.
    let membership = fs::read_to_string("/proc/self/cgroup")?;
    let is_the_jobs = |cgroup: &str| Path::new(cgroup).starts_with(&address.cgroup);
    let is_in_cpuset = ticket::cgroup_of(&membership, "cpuset").is_some_and(is_the_jobs);
    let joined = membership
        .lines()
        .filter_map(|line| line.splitn(3, ':').nth(2))
        .filter(|cgroup| is_the_jobs(cgroup));

    // On v1, systemd can remove an empty cgroup from a hierarchy other than the cpuset's. The task
    // then starts without that cgroup, and `audit` reports any limit that was lost. But a job with
    // hidden GPUs needs all its cgroups, or the task could open other jobs' GPUs.
    let is_required =
        |mount: &&String| hides_gpus || Path::new(&format!("{mount}{}", address.cgroup)).exists();
    let required_besides_cpuset = address.other_mounts.iter().filter(is_required);
    Ok(is_in_cpuset && joined.count() > required_besides_cpuset.count())
}

/// Asks `cpusetctl mode`. Observe mode must refuse no job, even if no ticket could be written.
fn is_in_observe_mode(options: &SiteOptions) -> bool {
    let starter = env::current_exe().unwrap_or_default();
    // `make install` puts the program in the first place, and `cargo install` in the second.
    let places = [
        starter.with_file_name("../../bin/cpusetctl"),
        starter.with_file_name("cpusetctl"),
    ];
    let Some(program) = places.iter().find(|program| program.exists()) else {
        return false;
    };
    let mut command = Command::new(program);
    if let Some(path) = &options.settings_file {
        command.arg("--config").arg(path);
    }
    command
        .arg("mode")
        .env_clear()
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    // `Command::output` would fail if SIGCHLD is ignored.
    let Ok(mut child) = command.spawn() else {
        return false;
    };
    let answer = child
        .stdout
        .take()
        .and_then(|output| io::read_to_string(output).ok());
    let _ = child.wait();
    answer.is_some_and(|mode| mode == "observe\n")
}

/// Gives the task the job's variables. `set_variables` in `openpbs/hook.py` follows the same rules.
#[allow(unsafe_code)]
fn set_variables(job: &str, ticket: Option<&Ticket>) {
    let given = ticket.map_or(Vec::new(), |ticket| ticket.variables(STORE, job));
    let gets_socket_directory = given
        .iter()
        .any(|(name, _)| SOCKET_VARIABLES.contains(name));

    // `qsub -V` in another job passes on that job's socket directory, which the user hasn't chosen.
    let all_sockets = Path::new(STORE).join(SOCKETS);
    let is_another_jobs = |name: &&str| {
        env::var_os(name).is_some_and(|path| Path::new(&path).starts_with(&all_sockets))
    };
    let mut unwanted: Vec<_> = SOCKET_VARIABLES
        .into_iter()
        .filter(is_another_jobs)
        .collect();
    // TMUX and STY name the session that the job was submitted from. tmux and screen would use that
    // session, whatever the socket directory is.
    if gets_socket_directory || !unwanted.is_empty() {
        unwanted.extend(["TMUX", "STY"]);
    }
    for name in unwanted {
        // SAFETY: the starter has one thread.
        unsafe { env::remove_var(name) };
    }

    for (name, value) in given {
        let is_users_choice = SOCKET_VARIABLES.contains(&name) && env::var_os(name).is_some();
        if !is_users_choice {
            // SAFETY: the starter has one thread.
            unsafe { env::set_var(name, value) };
        }
    }
}

/// Executes the command that pbs_mom has passed, behind the site's own starter if there is one.
/// `shell` is the pid of the job's shell, from the ticket.
fn become_the_task(options: &SiteOptions, shell: Option<i32>) -> Result<Infallible> {
    let mut arguments: Vec<OsString> = options
        .own_starter
        .iter()
        .cloned()
        .chain(env::args_os().skip(1))
        .collect();
    let Some(program) = arguments.first().cloned() else {
        bail!("no command to start")
    };

    // Without any starter, pbs_mom names the job's shell `-bash`, which makes it a login shell. To a
    // starter it passes only `/bin/bash`. So restore the name that the shell had before `setup`.
    let is_interactive =
        env::var_os("PBS_ENVIRONMENT").is_some_and(|kind| kind == "PBS_INTERACTIVE");
    if options.own_starter.is_none() && is_jobs_shell(shell, is_interactive) {
        let is_login_shell = if is_interactive {
            !options.no_interactive_login
        } else {
            !options.no_batch_login
        };
        arguments[0] = OsString::from(if is_login_shell { "-" } else { "" });
        arguments[0].push(Path::new(&program).file_name().unwrap_or_default());
    }
    let arguments: Result<Vec<_>, _> = arguments
        .into_iter()
        .map(|word| CString::new(word.into_vec()))
        .collect();
    unistd::execvp(&CString::new(program.as_bytes())?, &arguments?)
        .with_context(|| PathBuf::from(program).display().to_string())
}

/// Whether this process becomes the job's shell, and not a later task.
///
/// The shell has `PBS_TASKNUM=1`, but a later task can be given a copy of the shell's environment.
/// So the pid has to match too, if the ticket has one. For an interactive job the mom forks once more
/// after the prologue, and the ticket's pid is then our parent's.
fn is_jobs_shell(shell: Option<i32>, is_interactive: bool) -> bool {
    let is_this_process = |pid| {
        pid == unistd::getpid().as_raw() || is_interactive && pid == unistd::getppid().as_raw()
    };
    env::var_os("PBS_TASKNUM").is_some_and(|number| number == "1")
        && shell.is_none_or(is_this_process)
}

/// What the mom's config said before `setup`, and the starter now has to do in the mom's place.
///
/// `$job_starter` takes no arguments. So at a site that needs any of these options, `setup` has the
/// mom call a link to this program, and writes the options to the file `LINK.conf` beside that link.
#[derive(Default)]
struct SiteOptions {
    /// The site's own `$job_starter`.
    own_starter: Option<OsString>,
    /// cpusetctl's settings file, if it isn't in the default place.
    settings_file: Option<OsString>,
    /// The config had `$source_login_batch false`.
    no_batch_login: bool,
    /// The config had `$source_login_interactive false`.
    no_interactive_login: bool,
}

impl SiteOptions {
    fn beside(link: &Path) -> Self {
        let mut options = Self::default();
        for line in fs::read(link.with_extension("conf"))
            .unwrap_or_default()
            .split(|&byte| byte == b'\n')
        {
            if let Some(path) = line.strip_prefix(b"job_starter ") {
                options.own_starter = Some(OsStr::from_bytes(path).to_owned());
            }
            if let Some(path) = line.strip_prefix(b"config ") {
                options.settings_file = Some(OsStr::from_bytes(path).to_owned());
            }
            options.no_batch_login |= line == b"source_login_batch false";
            options.no_interactive_login |= line == b"source_login_interactive false";
        }
        options
    }
}
