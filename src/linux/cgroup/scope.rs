//! The scope that systemd delegates to us on cgroup v2.
//!
//! systemd takes controllers away from cgroups that it doesn't know when it reloads, and a
//! delegated service loses its jobs when it restarts. A scope in a slice of its own survives both.
//! It lasts while it has a process, so a sleeping holder keeps it between jobs.

use std::{
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};

use super::Cgroup;
use crate::{
    problem::ErrorKind,
    sys::{Deadline, child, process},
};

pub const CGROUP: &str = "/cpusetctl.slice/cpusetctl.scope";
const UNIT: &str = "cpusetctl.scope";
/// A leaf, since a cgroup with processes of its own can't give a controller to its children.
pub const HOLDER: &str = "holder";

/// As Torque, Debian and OpenPBS call them. A hook adds the one that it runs in.
const MOMS_UNITS: &str = "pbs_mom.service torque-mom.service pbs.service";
const SLEEP: [&str; 2] = ["sleep", "infinity"];
const SYSTEMD_RUN: [&str; 7] = [
    "--scope",
    "--quiet",
    "--collect",
    "--unit=cpusetctl.scope",
    "--slice=cpusetctl.slice",
    "--property=Delegate=cpuset memory",
    "--property=TasksMax=infinity",
];

/// Picks up wherever a killed call stopped. Needs the node's lock.
pub fn ensure(scope: &Cgroup, deadline: Deadline) -> Result<()> {
    let leaf = scope.child(HOLDER);
    if !leaf.own_processes()?.is_empty() {
        return Ok(());
    }
    let deadline = Deadline::after(deadline.left());
    // systemd is about to remove a scope that has no process, and refuses its name until then.
    while scope.processes()?.is_empty() && !start(scope, deadline)? {
        if !deadline.pause() {
            return Err(ErrorKind::Transient.error(
                "systemd didn't start cpusetctl.scope",
                "see systemctl status cpusetctl.scope; delegating cpuset needs systemd 244 or later",
            ));
        }
    }
    leaf.make()?;
    let mut holders = scope.own_processes()?;
    if holders.is_empty() {
        // The holder has died, and the jobs have kept the scope alive.
        holders.push(detach(Command::new(SLEEP[0]).args(&SLEEP[1..]))?.id() as i32);
    }
    holders.into_iter().try_for_each(|pid| leaf.move_in(pid))
}

/// Fails if the scope exists without the memory controller. Release 0.2.0 didn't ask systemd for
/// that controller, and its scope lasts until the next boot. `Delegate` can't be changed on a running
/// scope, but `MemoryAccounting` has the same effect.
pub(super) fn check_has_memory(scope: &Cgroup) -> Result<()> {
    if !scope.exists() || scope.lists("cgroup.controllers", "memory")? {
        return Ok(());
    }
    Err(ErrorKind::Node.error(
        format!("the settings limit memory, but systemd has given {UNIT} no memory controller"),
        format!("systemctl set-property --runtime {UNIT} MemoryAccounting=yes"),
    ))
}

/// Whether systemd lets the other jobs live when the kernel kills a process of one for memory.
pub fn outlives_an_oom_kill(deadline: Deadline) -> Result<bool> {
    let show = |arguments: &[&str]| {
        let shown = child::run(
            Command::new("systemctl").arg("show").args(arguments),
            deadline,
        )?;
        anyhow::ensure!(
            shown.status == Some(0) && !shown.output.is_empty(),
            "systemctl show failed: {}",
            shown.message
        );
        Ok(shown.output)
    };
    // Every systemd has `Id`, so an answer that is lost can't pass for one without a policy.
    let shown = show(&["--property=Id,OOMPolicy", UNIT])?;
    let policy = shown
        .lines()
        .find_map(|line| line.strip_prefix("OOMPolicy="));
    is_harmless(policy.unwrap_or(""), || {
        show(&["--value", "--property=Version"])
    })
}

/// Scopes got a policy in 252.5. From 252 until then, systemd killed the whole scope.
fn is_harmless(policy: &str, version: impl FnOnce() -> Result<String>) -> Result<bool> {
    if !policy.is_empty() {
        return Ok(policy == "continue");
    }
    let version = version()?;
    let mut numbers = version.split(|character: char| !character.is_ascii_digit());
    let major = numbers.find_map(|number| number.parse::<u32>().ok());
    Ok(major.is_some_and(|major| major < 252))
}

/// Whether the scope came up.
fn start(scope: &Cgroup, deadline: Deadline) -> Result<bool> {
    // Units stop in the reverse of their order, so at a shutdown the mom gets to end its jobs
    // itself.
    let caller = process::service(process::own_pid()).unwrap_or_default();
    let order = format!("--property=Before={MOMS_UNITS} {caller}");
    let mut holder = detach(
        Command::new("systemd-run")
            .args(SYSTEMD_RUN)
            .arg(order.trim_end())
            .args(SLEEP),
    )?;
    // systemd-run becomes the holder once systemd has finished with the scope.
    let has_become_holder = |pid| process::name(pid).is_some_and(|name| name == SLEEP[0]);
    while holder.try_wait()?.is_none() {
        if scope.own_processes()?.into_iter().any(has_become_holder) {
            return Ok(true);
        }
        if !deadline.pause() {
            holder.kill()?;
            break;
        }
    }
    Ok(false)
}

/// In a session of its own, or pbs_mom would count it as the job's and kill it with the job.
#[allow(unsafe_code)]
fn detach(command: &mut Command) -> Result<std::process::Child> {
    // SAFETY: setsid may be called between fork and exec.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    let spawned = command
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    spawned.with_context(|| format!("can't run {}", command.get_program().display()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_systemd_that_kills_no_scope_for_one_process_is_harmless() {
        for (policy, version, is_harmless) in [
            ("", "245.4-4ubuntu3", true),
            ("", "v251-1.el9", true),
            ("", "252.4-2", false),
            ("", "", false),
            ("continue", "252.39-1~deb12u1", true),
            ("stop", "255", false),
        ] {
            let found = super::is_harmless(policy, || Ok(version.to_owned()));
            assert_eq!(found.unwrap(), is_harmless, "{policy} {version}");
        }
    }
}
