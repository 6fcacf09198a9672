//! SIGKILL, sent so that it can't hit a process that has only taken over a pid.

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

/// The process that had a pid when this was opened. Check that it is the one to kill after opening,
/// and not before.
pub struct Target {
    pub pid: Pid,
    /// `None` before Linux 5.3, or for a process that has gone. The signal then goes by number, so
    /// it has to follow the check at once.
    pidfd: Option<OwnedFd>,
}

impl Target {
    pub fn open(pid: Pid) -> Self {
        let pidfd = positive(pid)
            .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()))
            .ok();
        Self { pid, pidfd }
    }

    /// Returns at once where there is no pidfd.
    pub fn wait_for_exit(&self, deadline: Deadline) {
        if let (Some(pidfd), Ok(limit)) = (&self.pidfd, PollTimeout::try_from(deadline.left())) {
            let _ = poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], limit);
        }
    }

    /// A process that has gone meanwhile is no error.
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

pub fn kill(process: Identity) -> Result<()> {
    let target = Target::open(process.pid);
    if process.is_alive() {
        target.kill()
    } else {
        Ok(())
    }
}

/// Puts this process, but not its children, ahead of all ordinary ones: a job that keeps forking
/// would otherwise leave it too little time to kill them. Real time can be closed to our cgroup.
#[allow(unsafe_code)]
pub fn outrun_jobs() {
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
