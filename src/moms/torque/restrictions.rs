//! Finds restrictions on the running pbs_mom that would break our hooks or the jobs' tasks, which
//! inherit them. A hardened systemd unit sets such restrictions, so an admin's own shell doesn't
//! show them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use cpusetctl_linux::{
    cgroup::Hierarchy,
    problem::ErrorKind,
    sys::process::{self, Pid},
    ticket::STORE,
};
use cpusetctl_pbs::MomHome;
use nix::{
    errno::Errno,
    sys::statvfs::{FsFlags, statvfs},
};

use super::wiring::RESTART;
use crate::programs::Programs;

/// The check passes if the mom isn't running. It also passes whatever the caller may not look at.
pub fn check_restrictions(mom: &MomHome, programs: &Programs) -> Result<()> {
    match mom
        .running_daemons()
        .find_map(|pid| restriction(pid, programs))
    {
        None => Ok(()),
        Some((cause, settings)) => Err(ErrorKind::Node.error(
            cause,
            format!("take {settings} out of its unit, or of whatever starts it, and {RESTART}"),
        )),
    }
}

/// Returns what is wrong, and the settings of a systemd unit that cause that.
fn restriction(mom: Pid, programs: &Programs) -> Option<(String, &'static str)> {
    let helper = programs.helper.display();
    let disabled = |why| {
        format!(
            "{why}, which disables the setuid bit of {helper}, so tasks can't enter their cpusets"
        )
    };
    if process::has_no_new_privs(mom) {
        return Some((
            disabled("pbs_mom runs with NoNewPrivileges"),
            "NoNewPrivileges",
        ));
    }
    // The mom can have a mount namespace of its own, so each path is looked up under the mom's
    // root.
    let flags = |path: &Path| {
        let seen = PathBuf::from(format!("/proc/{mom}/root{}", path.display()));
        statvfs(&seen).map(|found| found.flags())
    };
    let has = |path: &Path, flag| flags(path).is_ok_and(|flags| flags.contains(flag));
    // If even `/` is missing, the mom has just exited, and that is no restriction.
    let is_missing =
        |path: &Path| flags(path) == Err(Errno::ENOENT) && flags(Path::new("/")).is_ok();
    for program in [&programs.main, &programs.starter, &programs.helper] {
        if is_missing(program) || has(program, FsFlags::ST_NOEXEC) {
            let cause = format!("pbs_mom can't run {}, as its mounts are", program.display());
            return Some((cause, "InaccessiblePaths, NoExecPaths or ProtectHome"));
        }
    }
    if has(&programs.helper, FsFlags::ST_NOSUID) {
        return Some((disabled("pbs_mom has a nosuid mount"), "that mount"));
    }
    let cgroups = Hierarchy::find().ok().map(|hierarchy| hierarchy.mount);
    let store = Path::new(STORE).ancestors().find(|path| path.exists());
    let mut written = cgroups.as_deref().into_iter().chain(store);
    // A path that is read-only for every process is no restriction on the mom. Another check
    // reports such a path.
    let is_writable_here =
        |path| statvfs(path).is_ok_and(|found| !found.flags().contains(FsFlags::ST_RDONLY));
    let read_only =
        written.find(|&path| has(path, FsFlags::ST_RDONLY) && is_writable_here(path))?;
    Some((
        format!(
            "{} is read-only for pbs_mom, so no prologue can start a job",
            read_only.display()
        ),
        "ProtectControlGroups, ProtectSystem=strict or ReadOnlyPaths",
    ))
}
