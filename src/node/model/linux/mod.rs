//! A fake Linux. In unit tests, the node's code gets these modules in place of the real ones.
//!
//! The modules pass on only those parts of `cpusetctl-linux` that they name. So a new use of Linux
//! in the node's code doesn't compile until it has been added here.

pub mod cgroup;
pub mod sys;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use cpusetctl_linux::sets::Gpus;

use self::{
    cgroup::Limits,
    sys::process::{Identity, Pid, tick_of},
};

/// No real process can have a pid this high.
const FIRST_PID: Pid = 5_000_000;

#[derive(Default)]
pub struct Kernel {
    /// Nanoseconds since boot.
    pub uptime: u64,
    /// The jobs' cgroups, by their paths as in `/proc/PID/cgroup`.
    pub cgroups: BTreeMap<PathBuf, CgroupState>,
    pub processes: BTreeMap<Pid, ProcessState>,
    pub syslog: Vec<String>,
    forks: Pid,
}

#[derive(Clone, Debug)]
pub struct CgroupState {
    pub inode: u64,
    pub limits: Limits,
    /// `None` until a rule hides the other GPUs.
    pub open_gpus: Option<Gpus>,
}

#[derive(Clone, Debug)]
pub struct ProcessState {
    pub started: u64,
    /// `None` for a process that is in no job.
    pub cgroup: Option<PathBuf>,
    pub was_sent_sigkill: bool,
    /// How many rounds of killing the process outlives. `u32::MAX` stands for a hung mount.
    pub survives: u32,
}

thread_local! {
    static KERNEL: RefCell<Arc<Mutex<Kernel>>> = RefCell::default();
}

/// Each thread has a kernel of its own, unless it is given another thread's with `use_kernel`.
pub fn with_kernel<T>(work: impl FnOnce(&mut Kernel) -> T) -> T {
    work(&mut shared_kernel().lock().unwrap())
}

pub fn shared_kernel() -> Arc<Mutex<Kernel>> {
    KERNEL.with_borrow(Arc::clone)
}

pub fn use_kernel(kernel: Arc<Mutex<Kernel>>) {
    KERNEL.set(kernel);
}

impl Kernel {
    pub fn pass_time(&mut self, time: Duration) {
        self.uptime += time.as_nanos() as u64;
    }

    pub fn fork(&mut self, survives: u32) -> Identity {
        self.forks += 1;
        let (pid, started) = (FIRST_PID + self.forks, tick_of(self.uptime));
        let process = ProcessState {
            started,
            cgroup: None,
            was_sent_sigkill: false,
            survives,
        };
        self.processes.insert(pid, process);
        Identity { pid, started }
    }

    fn kill(&mut self, pid: Pid) {
        match self.processes.get_mut(&pid) {
            Some(process) if process.survives > 0 => {
                process.was_sent_sigkill = true;
                process.survives -= 1;
            }
            _ => _ = self.processes.remove(&pid),
        }
    }

    /// The hung mount is back, so each process that was sent SIGKILL dies at last.
    pub fn free_hung_processes(&mut self) {
        self.processes
            .retain(|_, process| !process.was_sent_sigkill);
    }
}

pub mod machine {
    use anyhow::Result;
    pub use cpusetctl_linux::machine::{
        Machine, SlotKind, SlotMap, from_description, gpu, meminfo,
    };

    use crate::testing::MACHINE;

    pub fn this_machine() -> Result<Machine> {
        Ok(MACHINE.clone())
    }

    /// The hardware never changes.
    pub fn fingerprint() -> Result<String> {
        Ok(String::new())
    }
}
