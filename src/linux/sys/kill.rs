//! SIGKILL, sent so that it can't hit a process that has only taken over a pid.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::{
    errno::Errno,
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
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
    #[allow(unsafe_code)]
    pub fn open(pid: Pid) -> Self {
        // SAFETY: pidfd_open takes no pointer, and nothing else owns the descriptor that it
        // returns.
        let pidfd = unsafe {
            let number = libc::syscall(libc::SYS_pidfd_open, pid, 0);
            (number >= 0).then(|| OwnedFd::from_raw_fd(number as i32))
        };
        Self { pid, pidfd }
    }

    /// Returns at once where there is no pidfd.
    pub fn wait_for_exit(&self, deadline: Deadline) {
        if let (Some(pidfd), Ok(limit)) = (&self.pidfd, PollTimeout::try_from(deadline.left())) {
            let _ = poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], limit);
        }
    }

    /// A process that has gone meanwhile is no error.
    #[allow(unsafe_code)]
    pub fn kill(&self) -> Result<()> {
        // SAFETY: the only pointer, to the signal's details, may be null.
        let result = unsafe {
            match &self.pidfd {
                Some(pidfd) => libc::syscall(
                    libc::SYS_pidfd_send_signal,
                    pidfd.as_raw_fd(),
                    libc::SIGKILL,
                    0usize,
                    0,
                ),
                None => libc::kill(self.pid, libc::SIGKILL).into(),
            }
        };
        match Errno::result(result) {
            Ok(_) | Err(Errno::ESRCH) => Ok(()),
            Err(error) => Err(error).with_context(|| format!("can't kill process {}", self.pid)),
        }
    }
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
    use libc::{PRIO_PROCESS, SCHED_FIFO, SCHED_OTHER, SCHED_RESET_ON_FORK, sched_param};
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
        // SAFETY: it takes no pointer.
        unsafe { libc::setpriority(PRIO_PROCESS, 0, -20) };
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
