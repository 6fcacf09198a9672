//! Sends SIGKILL without hitting an unrelated process that has since been given the same pid.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use nix::{
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};
use rustix::{
    io::Errno,
    process::{
        PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal, setpriority_process,
    },
};

use super::{
    Deadline,
    process::{Identity, Pid},
};

/// A handle on one process, which stays with that process even if its pid is used again. Open the
/// handle first, and then check that the process is the one to kill. In the other order, the pid
/// could pass to another process between the check and the opening.
pub struct Target {
    pub pid: Pid,
    /// `None` before Linux 5.3, or if the process had already exited. The signal is then sent by
    /// pid, so send it right after the check.
    pidfd: Option<OwnedFd>,
}

impl Target {
    pub fn open(pid: Pid) -> Self {
        let pidfd = positive(pid)
            .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()))
            .ok();
        Self { pid, pidfd }
    }

    /// Waits until the process exits or the deadline passes. Without a pidfd it returns at once.
    pub fn wait_for_exit(&self, deadline: Deadline) {
        if let (Some(pidfd), Ok(limit)) = (&self.pidfd, PollTimeout::try_from(deadline.left())) {
            let _ = poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], limit);
        }
    }

    /// Sends SIGKILL. A process that has already exited is not an error.
    pub fn kill(&self) -> Result<()> {
        let sent = match &self.pidfd {
            Some(pidfd) => pidfd_send_signal(pidfd, Signal::KILL),
            None => positive(self.pid).and_then(|pid| kill_process(pid, Signal::KILL)),
        };
        match sent {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(error) => Err(error).with_context(|| format!("can't kill process {}", self.pid)),
        }
    }
}

/// Refuses 0 and negative numbers, which kill(2) takes for whole groups of processes.
fn positive(pid: Pid) -> Result<rustix::process::Pid, Errno> {
    rustix::process::Pid::from_raw(pid.max(0)).ok_or(Errno::INVAL)
}

/// Kills the process if it is still running.
pub fn kill(process: Identity) -> Result<()> {
    let target = Target::open(process.pid);
    if process.is_alive() {
        target.kill()
    } else {
        Ok(())
    }
}

/// Raises this process's priority above that of all jobs. Without that, a job that keeps forking
/// could leave us too little CPU time to kill it. Our children keep the normal priority.
///
/// The kernel can refuse real-time scheduling to our cgroup. The best nice value is then used
/// instead.
#[allow(unsafe_code)]
pub fn raise_priority_above_jobs() {
    use libc::{SCHED_FIFO, SCHED_OTHER, SCHED_RESET_ON_FORK, sched_param};
    // SAFETY: the kernel only reads the parameter.
    let set_policy = |policy, sched_priority| unsafe {
        libc::sched_setscheduler(
            0,
            policy | SCHED_RESET_ON_FORK,
            &sched_param { sched_priority },
        ) == 0
    };
    if !set_policy(SCHED_FIFO, 1) {
        set_policy(SCHED_OTHER, 0);
        let _ = setpriority_process(None, -20);
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Write,
        os::unix::process::ExitStatusExt,
        process::{Command, Stdio},
    };

    use super::*;

    #[test]
    fn a_process_is_killed_only_under_its_own_start_time() {
        for (shift, signal) in [(0, Some(libc::SIGKILL)), (1, None)] {
            let mut child = Command::new("head")
                .arg("-c1")
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .spawn()
                .unwrap();
            let process = Identity::of(child.id() as Pid).unwrap();
            kill(Identity {
                started: process.started + shift,
                ..process
            })
            .unwrap();
            let _ = child.stdin.take().unwrap().write_all(b"x");
            assert_eq!(child.wait().unwrap().signal(), signal);
        }
    }
}
