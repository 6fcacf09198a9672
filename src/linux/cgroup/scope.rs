//! The systemd scope that holds all jobs on cgroup v2.
//!
//! When systemd reloads, it takes controllers away from cgroups that it doesn't know. So the jobs
//! need a unit that systemd has delegated to us. The mom's service won't do, because a delegated
//! service loses its jobs when it restarts. A scope in a slice of its own survives both events.
//!
//! systemd removes a scope that has no process. So a `sleep infinity`, the keep-alive process,
//! stays in the scope between jobs.

use std::{
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};

use super::{Cgroup, Controller};
use crate::{
    problem::ErrorKind,
    sys::{Deadline, child, process},
};

pub const CGROUP: &str = "/cpusetctl.slice/cpusetctl.scope";
const UNIT: &str = "cpusetctl.scope";
/// The child cgroup that the keep-alive process runs in. The process can't stay in the scope's own
/// cgroup, because a cgroup with processes can't enable controllers for its children.
pub const KEEP_ALIVE_CGROUP: &str = "holder";

/// The names of the mom's service in Torque, in Debian's Torque and in OpenPBS.
const MOM_UNITS: &str = "pbs_mom.service torque-mom.service pbs.service";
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

/// Makes sure that the scope exists and has its keep-alive process. If an earlier call was killed
/// halfway, this finishes its work. The caller must hold the node's lock.
pub fn ensure(scope: &Cgroup, deadline: Deadline) -> Result<()> {
    let leaf = scope.child(KEEP_ALIVE_CGROUP);
    if !leaf.own_processes()?.is_empty() {
        return Ok(());
    }
    let deadline = Deadline::after(deadline.left());
    // systemd may be about to remove an empty scope of the same name, and refuses to start a new
    // scope until it has. So retry.
    while scope.processes()?.is_empty() && !start(scope, deadline)? {
        if !deadline.pause() {
            return Err(ErrorKind::Transient.error(
                "systemd didn't start cpusetctl.scope",
                "see systemctl status cpusetctl.scope; delegating cpuset needs systemd 244 or later",
            ));
        }
    }
    leaf.make()?;
    let mut sleepers = scope.own_processes()?;
    if sleepers.is_empty() {
        // The keep-alive process has died, but running jobs have kept the scope alive.
        sleepers.push(detach(Command::new(SLEEP[0]).args(&SLEEP[1..]))?.id() as i32);
    }
    sleepers.into_iter().try_for_each(|pid| leaf.move_in(pid))
}

/// Fails if the scope exists without the memory controller. Releases before 0.4.0 didn't ask
/// systemd for that controller, and their scope lasts until the next boot. `Delegate` can't be
/// changed on a running scope, but `MemoryAccounting` has the same effect.
pub(super) fn check_has_memory(scope: &Cgroup) -> Result<()> {
    if !scope.exists() || scope.lists("cgroup.controllers", "memory")? {
        return Ok(());
    }
    Err(ErrorKind::Node.error(
        format!("the settings limit memory, but systemd has given {UNIT} no memory controller"),
        format!("systemctl set-property --runtime {UNIT} MemoryAccounting=yes"),
    ))
}

/// Has systemd give the running scope the cpu or the pids controller. `Delegate` can't be changed on
/// a running scope, but setting a property that needs the controller has the same effect.
pub(super) fn ask_for(controller: Controller, scope: &Cgroup, deadline: Deadline) -> Result<()> {
    let property = match controller {
        // By default systemd counts every unit's tasks.
        Controller::Pids if scope.lists("cgroup.controllers", "pids")? => return Ok(()),
        Controller::Pids => "TasksAccounting=yes",
        _ => "CPUWeight=100",
    };
    let arguments = ["set-property", "--runtime", UNIT, property];
    let asked = child::run(Command::new("systemctl").args(arguments), deadline)?;
    anyhow::ensure!(
        asked.status == Some(0),
        "systemctl set-property failed: {}",
        asked.message
    );
    Ok(())
}

/// Whether systemd leaves the scope running when the kernel kills a process in it for lack of
/// memory. If not, one job that exceeds its limit would end all jobs.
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
    // An old systemd prints nothing for `OOMPolicy`. Asking for `Id` too, which every systemd has,
    // lets us tell that from an answer that was lost.
    let shown = show(&["--property=Id,OOMPolicy", UNIT])?;
    let policy = shown
        .lines()
        .find_map(|line| line.strip_prefix("OOMPolicy="));
    is_harmless(policy.unwrap_or(""), || {
        show(&["--value", "--property=Version"])
    })
}

/// Decides by the scope's `OOMPolicy`, or by systemd's version if there is no policy. Scopes have
/// had a policy since systemd 252.5. From 252 to 252.4, systemd always killed the whole scope.
/// Before 252 it never did.
fn is_harmless(policy: &str, version: impl FnOnce() -> Result<String>) -> Result<bool> {
    if !policy.is_empty() {
        return Ok(policy == "continue");
    }
    let version = version()?;
    let mut numbers = version.split(|character: char| !character.is_ascii_digit());
    let major = numbers.find_map(|number| number.parse::<u32>().ok());
    Ok(major.is_some_and(|major| major < 252))
}

/// Asks systemd for the scope, and returns whether it came up.
fn start(scope: &Cgroup, deadline: Deadline) -> Result<bool> {
    // systemd stops units in the reverse of their order. With the scope ordered before the mom, the
    // mom stops first at a shutdown, and can end its jobs itself. The mom's service may have
    // another name at this site, so the service that we run in is added.
    let caller = process::service(process::own_pid()).unwrap_or_default();
    let order = format!("--property=Before={MOM_UNITS} {caller}");
    let mut systemd_run = detach(
        Command::new("systemd-run")
            .args(SYSTEMD_RUN)
            .arg(order.trim_end())
            .args(SLEEP),
    )?;
    // systemd-run executes `sleep` once systemd has finished setting up the scope.
    let has_become_sleep = |pid| process::name(pid).is_some_and(|name| name == SLEEP[0]);
    while systemd_run.try_wait()?.is_none() {
        if scope.own_processes()?.into_iter().any(has_become_sleep) {
            return Ok(true);
        }
        if !deadline.pause() {
            systemd_run.kill()?;
            break;
        }
    }
    Ok(false)
}

/// Starts a program in a session of its own. Otherwise pbs_mom would count the program as part of
/// the job whose prologue is running, and would kill it with that job.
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
