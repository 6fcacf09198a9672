//! The fake clock, processes and log. Files are real.

use std::time::Duration;

pub use cpusetctl_linux::sys::{acl, files, input};

use super::with_kernel;
use crate::model::baton;

/// The time that passes in each pause. It is long, so that a wait takes only a few steps.
const PAUSE: Duration = Duration::from_secs(1);

/// A time limit on the fake clock.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    start: Duration,
    end: Duration,
}

fn now() -> Duration {
    Duration::from_nanos(process::uptime())
}

impl Deadline {
    /// The store makes a new deadline just before it tries the node's lock. So handing the baton on
    /// here lets other calls in ahead of every `Node::lock`.
    pub fn after(limit: Duration) -> Self {
        baton::hand_on();
        Self::from_now(limit)
    }

    pub fn from_now(limit: Duration) -> Self {
        let start = now();
        let end = start + limit;
        Self { start, end }
    }

    pub fn at_most(self, limit: Duration) -> Self {
        Self::from_now(limit.min(self.left()))
    }

    pub fn left(self) -> Duration {
        self.end.saturating_sub(now())
    }

    pub fn has_passed(self) -> bool {
        self.left().is_zero()
    }

    pub fn is_half_gone(self) -> bool {
        self.left() <= (self.end - self.start) / 2
    }

    pub fn pause(self) -> bool {
        let left = self.left();
        with_kernel(|kernel| kernel.pass_time(PAUSE.min(left)));
        baton::hand_on();
        !left.is_zero()
    }
}

/// Each fake process is a child of init, belongs to the jobs' user, and sleeps.
pub mod process {
    use std::path::PathBuf;

    pub use cpusetctl_linux::sys::process::{Pid, tick_of};
    use serde::{Deserialize, Serialize};

    use super::with_kernel;
    use crate::testing::UID;

    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
    pub struct Identity {
        pub pid: Pid,
        pub started: u64,
    }

    pub struct Process {
        pub parent: Pid,
        pub is_runnable: bool,
        identity: Identity,
    }

    impl Identity {
        pub fn of(pid: Pid) -> Option<Self> {
            let started = with_kernel(|kernel| Some(kernel.processes.get(&pid)?.started))?;
            Some(Self { pid, started })
        }

        pub fn is_alive(self) -> bool {
            Self::of(self.pid) == Some(self)
        }
    }

    impl Process {
        pub fn find(pid: Pid) -> Option<Self> {
            Some(Self {
                parent: 1,
                is_runnable: false,
                identity: Identity::of(pid)?,
            })
        }

        pub fn identity(self) -> Identity {
            self.identity
        }
    }

    pub fn lineage(pid: Pid) -> impl Iterator<Item = Process> {
        Process::find(pid).into_iter()
    }

    pub fn own_pid() -> Pid {
        2
    }

    pub fn own_lineage() -> Vec<Pid> {
        vec![1, own_pid()]
    }

    pub fn real_uid(pid: Pid) -> Option<u32> {
        Identity::of(pid).map(|_| UID)
    }

    pub fn name(_: Pid) -> Option<String> {
        None
    }

    pub fn executable(_: Pid) -> Option<PathBuf> {
        None
    }

    pub fn variable(_: Pid, _name: &str) -> Option<String> {
        None
    }

    /// As on a real clock, no two readings are the same.
    pub fn uptime() -> u64 {
        with_kernel(|kernel| {
            kernel.uptime += 1;
            kernel.uptime
        })
    }

    /// The fake node was booted at the start of 1970.
    pub fn now() -> u64 {
        super::now().as_secs()
    }
}

pub mod kill {
    pub fn kill(process: super::process::Identity) -> anyhow::Result<()> {
        super::with_kernel(|kernel| kernel.kill(process.pid));
        Ok(())
    }
}

pub mod syslog {
    pub use self::{info as warning, info as error};

    pub fn info(message: &str) {
        super::with_kernel(|kernel| kernel.syslog.push(message.to_owned()));
    }
}

/// The caller is root, and keeps all of root's powers.
pub mod privilege {
    pub use self::is_root as has_device_capabilities;

    pub fn with_users_files<T>(
        _: u32,
        work: impl FnOnce() -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        work()
    }

    pub fn is_root() -> bool {
        true
    }

    pub fn drop_device_capabilities() -> anyhow::Result<()> {
        Ok(())
    }
}

/// The fake kernel kills nothing for memory.
pub mod oom {
    pub use cpusetctl_linux::sys::oom::{Cause, Shortage, Victim};

    pub fn kill_count() -> Option<u64> {
        Some(0)
    }

    pub fn last_victims(_count: u64) -> Vec<Victim> {
        Vec::new()
    }
}

/// The model's settings call for no child process.
pub mod background {
    use std::os::fd::BorrowedFd;

    pub use cpusetctl_linux::sys::background::die_after;

    pub struct Background {
        pub pid: super::process::Pid,
    }

    impl Background {
        pub fn start(_: Option<BorrowedFd>, _work: impl FnOnce()) -> anyhow::Result<Self> {
            panic!("a unit test must not fork")
        }

        pub fn wait(&self, _: super::Deadline) -> bool {
            unreachable!("no child was started")
        }
    }
}

pub mod child {
    pub fn run(command: &mut std::process::Command, _: super::Deadline) -> anyhow::Result<()> {
        panic!("a unit test must not run {command:?}")
    }
}
