//! Work that can hang, such as a write to a frozen file system, is done in a child process.
//!
//! No signal ends such a write, and a process can't exit while one of its threads is in it. A child
//! process can be left behind, so that pbs_mom never waits for it.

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
    /// The child has the other end. It sends one byte when it has detached, and closes when it exits.
    pipe: PipeReader,
}

impl Background {
    /// Starts `work`. The child has none of the caller's open files, so it holds neither the node's
    /// lock nor a pipe that the mom reads to its end. Only `output` stays, as its standard output.
    #[allow(unsafe_code)]
    pub fn start(output: Option<BorrowedFd>, work: impl FnOnce()) -> Result<Self> {
        let (mut pipe, childs_end) = io::pipe()?;
        // SAFETY: the program's only other threads, which ask sisters, end before their caller goes on.
        match unsafe { unistd::fork() }.context("can't fork")? {
            ForkResult::Parent { child } => {
                // Until it has detached, a kill of our process group would take the child too.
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
                // SAFETY: it takes no pointer.
                unsafe { libc::_exit(0) }
            }
        }
    }

    /// Whether the work is done by `deadline`. If not, it goes on by itself.
    pub fn wait(&self, deadline: Deadline) -> bool {
        let limit = PollTimeout::try_from(deadline.left()).unwrap_or(PollTimeout::MAX);
        poll(
            &mut [PollFd::new(self.pipe.as_fd(), PollFlags::POLLIN)],
            limit,
        ) == Ok(1)
    }
}

/// The child gets a session of its own, because OpenPBS kills a hook's process group when the hook
/// returns. `kept` takes the place of its standard input, so that it stays open.
fn detach(kept: BorrowedFd, output: Option<BorrowedFd>) -> io::Result<()> {
    let null = File::options().write(true).open("/dev/null")?;
    unistd::setsid()?;
    unistd::write(kept, &[0])?;
    unistd::dup2_stdin(kept)?;
    unistd::dup2_stdout(output.unwrap_or(null.as_fd()))?;
    Ok(unistd::dup2_stderr(null)?)
}

/// Has the kernel kill this process after `limit`. That ends any wait that a signal can end, such as
/// one for a full pipe or for a program on an NFS server that is down.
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
