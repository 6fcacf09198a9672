//! Runs work that can hang, such as a write to a frozen file system, in a child process.
//!
//! A thread wouldn't do: no signal interrupts such a write, and a process can't exit while one of
//! its threads is stuck in it. A child process can be left behind, so pbs_mom never has to wait for
//! it.

use std::{
    fs::File,
    io::{self, PipeReader, Read},
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigEvent, SigevNotify, Signal},
        timer::{Expiration, Timer, TimerSetTimeFlags},
    },
    time::ClockId,
    unistd::{self, ForkResult},
};

use super::{Deadline, privilege, process::Pid};

pub struct Background {
    pub pid: Pid,
    /// The child holds the other end of this pipe. The child sends one byte once it has detached,
    /// and the pipe closes when the child exits.
    pipe: PipeReader,
}

impl Background {
    /// Starts `work` in a child process. The child closes all of the caller's files, so it holds
    /// neither the node's lock nor a pipe that the mom is waiting on. `output` becomes the child's
    /// standard output.
    #[allow(unsafe_code)]
    pub fn start(output: Option<BorrowedFd>, work: impl FnOnce()) -> Result<Self> {
        let (mut pipe, childs_end) = io::pipe()?;
        // SAFETY: no other thread is running. The program starts threads only to query the job's
        // other nodes, and joins them before it goes on.
        match unsafe { unistd::fork() }.context("can't fork")? {
            ForkResult::Parent { child } => {
                // Wait until the child has detached. Until then, a signal to our process group
                // would kill the child too.
                drop(childs_end);
                pipe.read_exact(&mut [0]).context("the child has died")?;
                let pid = child.as_raw();
                Ok(Self { pid, pipe })
            }
            ForkResult::Child => {
                if detach(childs_end.as_fd(), output).is_ok() {
                    // SAFETY: `work` opens its own files, and `_exit` drops none of the caller's.
                    unsafe { privilege::close_all_but_standard_streams() };
                    work();
                }
                // SAFETY: `_exit` takes no pointer.
                unsafe { libc::_exit(0) }
            }
        }
    }

    /// Waits for the work, and returns whether it finished by `deadline`. If it didn't, the child
    /// keeps running.
    pub fn wait(&self, deadline: Deadline) -> bool {
        let limit = PollTimeout::try_from(deadline.left()).unwrap_or(PollTimeout::MAX);
        poll(
            &mut [PollFd::new(self.pipe.as_fd(), PollFlags::POLLIN)],
            limit,
        ) == Ok(1)
    }
}

/// Gives the child a session of its own, because OpenPBS kills a hook's process group when the hook
/// returns. The pipe `kept` becomes standard input, so that it stays open when the other files are
/// closed.
fn detach(kept: BorrowedFd, output: Option<BorrowedFd>) -> io::Result<()> {
    let null = File::options().write(true).open("/dev/null")?;
    unistd::setsid()?;
    unistd::write(kept, &[0])?;
    unistd::dup2_stdin(kept)?;
    unistd::dup2_stdout(output.unwrap_or(null.as_fd()))?;
    Ok(unistd::dup2_stderr(null)?)
}

/// Asks the kernel to kill this process after `limit`. That ends any wait that a signal can
/// interrupt, such as a write to a full pipe, or loading a program from an NFS server that is down.
pub fn die_after(limit: Duration) {
    let event = SigEvent::new(SigevNotify::SigevSignal {
        signal: Signal::SIGKILL,
        si_value: 0,
    });
    if let Ok(mut timer) = Timer::new(ClockId::CLOCK_MONOTONIC, event) {
        let _ = timer.set(
            Expiration::OneShot(limit.into()),
            TimerSetTimeFlags::empty(),
        );
        // Dropping the timer would delete it.
        std::mem::forget(timer);
    }
}
