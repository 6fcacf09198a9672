//! A fake cgroup v2.
//!
//! The jobs' parent is a plain directory with a few files, which the real `Cgroup` reads. A job's
//! cgroup is an empty directory in it, and the fake kernel has that cgroup's limits and processes.
//!
//! Each change to a job's cgroup hands the baton on. So a call can be overtaken or killed between
//! two changes, even while it holds the node's lock.

use std::{
    collections::BTreeMap,
    fs,
    ops::Deref,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use cpusetctl_linux::cgroup as real;
pub use cpusetctl_linux::cgroup::{
    Cgroup, Controller, CpusAndMems, Limits, MemoryLimit, MemoryUsage, ParentAsSeen, Usage,
    Version, Waits, memory,
};

use cpusetctl_linux::{
    sets::{Cpus, Gpus},
    ticket::Address,
};

use super::{
    CgroupState,
    machine::gpu::Inventory,
    sys::{
        Deadline,
        process::{self, Identity, Pid},
    },
    with_kernel,
};
use crate::model::baton;

#[derive(Clone, Debug)]
pub struct Hierarchy(real::Hierarchy);

impl Deref for Hierarchy {
    type Target = real::Hierarchy;

    fn deref(&self) -> &real::Hierarchy {
        &self.0
    }
}

impl Hierarchy {
    pub fn new(version: Version, mount: impl Into<PathBuf>) -> Self {
        Self(real::Hierarchy::new(version, mount))
    }

    /// Makes a hierarchy in the plain directory `mount`, for the machine of `testing.rs`.
    pub fn make(mount: &Path, parent: &Path) -> Self {
        let parent = mount.join(parent);
        fs::create_dir_all(&parent).unwrap();
        for (file, content) in [
            ("cgroup.subtree_control", "cpuset memory"),
            ("cpuset.cpus.effective", "0-7"),
            ("cpuset.mems.effective", "0-1"),
        ] {
            fs::write(parent.join(file), content).unwrap();
        }
        Self::new(Version::V2, mount)
    }

    pub fn find() -> Result<Self> {
        bail!("a unit test has no cgroups but those that it makes")
    }

    /// The fake kernel runs nothing, so it has no use for weights.
    pub fn enable_weights(&self, _: &Path, _: Deadline) -> Result<bool> {
        Ok(false)
    }

    pub fn prepare(&self, parent: &Path, _: Deadline) -> Result<CpusAndMems> {
        self.available(parent)
    }
}

pub mod scope {
    pub fn outlives_an_oom_kill(_: super::Deadline) -> anyhow::Result<bool> {
        unreachable!("the fake node has no systemd")
    }
}

#[derive(Clone, Debug)]
pub struct JobCgroup {
    directory: Cgroup,
    mount: PathBuf,
}

impl JobCgroup {
    pub fn at(hierarchy: &Hierarchy, path: impl AsRef<Path>) -> Self {
        Self {
            directory: hierarchy.cpuset(path),
            mount: hierarchy.mount.to_path_buf(),
        }
    }

    pub fn name(&self) -> &Path {
        &self.directory.name
    }

    pub fn address(&self) -> Address {
        Address {
            cgroup: self.name().display().to_string(),
            mount: self.mount.display().to_string(),
            other_mounts: Vec::new(),
        }
    }

    fn state(&self) -> Option<CgroupState> {
        with_kernel(|kernel| kernel.cgroups.get(self.name()).cloned())
    }

    fn set_state(&self, state: CgroupState) {
        with_kernel(|kernel| kernel.cgroups.insert(self.name().to_owned(), state));
    }

    pub fn inode(&self) -> Option<u64> {
        Some(self.state()?.inode)
    }

    pub fn limits(&self) -> Result<Limits> {
        Ok(self.state().map(|state| state.limits).unwrap_or_default())
    }

    pub fn requested_cpus(&self) -> Result<Cpus> {
        Ok(self.limits()?.cpus)
    }

    pub fn open_gpus(&self, _: &Inventory) -> Result<Option<Gpus>> {
        Ok(self.state().and_then(|state| state.open_gpus))
    }

    pub fn processes(&self) -> Result<Vec<Pid>> {
        let mut all = with_kernel(|kernel| kernel.processes.clone());
        all.retain(|_, process| process.cgroup.as_deref() == Some(self.name()));
        Ok(all.into_keys().collect())
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.processes().is_ok_and(|pids| pids.contains(&pid))
    }

    pub fn apply(&self, limits: &Limits, _: &[Controller]) -> Result<()> {
        baton::hand_on();
        self.directory.make()?;
        let mut state = self.state().unwrap_or_else(|| CgroupState {
            inode: process::uptime(),
            limits: Limits::default(),
            open_gpus: None,
        });
        state.limits = Limits {
            memory: limits.memory.or(state.limits.memory),
            ..limits.clone()
        };
        self.set_state(state);
        Ok(())
    }

    pub fn waits(&self) -> Waits {
        Waits::default()
    }

    pub fn set_weight(&self, _: usize) -> Result<()> {
        Ok(())
    }

    pub fn hide_gpus(&self, _: &Inventory, own: &Gpus) -> Result<()> {
        baton::hand_on();
        self.set_state(CgroupState {
            open_gpus: Some(own.clone()),
            ..self.state().context("no such cgroup")?
        });
        Ok(())
    }

    pub fn attach(&self, process: Identity) -> Result<()> {
        ensure!(self.state().is_some(), "no such cgroup");
        move_process(process.pid, Some(self.name()))
    }

    pub fn evict(&self, pid: Pid) -> Result<()> {
        move_process(pid, None)
    }

    pub fn kill_except(&self, is_spared: impl Fn(Pid) -> bool) -> Result<Option<Vec<Pid>>> {
        let pids = self.processes()?.into_iter();
        let (spared, doomed): (Vec<_>, Vec<_>) = pids.partition(|&pid| is_spared(pid));
        with_kernel(|kernel| doomed.iter().for_each(|&pid| kernel.kill(pid)));
        let is_done = self.processes()? == spared;
        baton::hand_on();
        Ok(is_done.then_some(spared))
    }

    pub fn remove(&self) -> Result<bool> {
        if !self.processes()?.is_empty() {
            return Ok(false);
        }
        self.directory.remove()?;
        with_kernel(|kernel| kernel.cgroups.remove(self.name()));
        baton::hand_on();
        Ok(true)
    }
}

fn move_process(pid: Pid, cgroup: Option<&Path>) -> Result<()> {
    with_kernel(|kernel| {
        let process = kernel.processes.get_mut(&pid).context("no such process")?;
        process.cgroup = cgroup.map(Path::to_owned);
        Ok(())
    })
}

/// On v2, a job has all controllers in its one directory.
impl JobCgroup {
    pub fn controllers(&self) -> Vec<Controller> {
        Controller::ALL.into()
    }

    pub fn try_controllers(&self, _: &[Controller]) -> Result<()> {
        Ok(())
    }

    pub fn remove_controllers(&self, _: &[Controller]) -> Result<bool> {
        Ok(true)
    }

    pub fn can_set_memory_aside(&self) -> bool {
        false
    }
}

/// The fake processes use no CPU time and no memory.
impl JobCgroup {
    pub fn cpu_time(&self) -> Result<Option<Duration>> {
        Ok(None)
    }

    pub fn memory_usage(&self) -> Result<MemoryUsage> {
        Ok(MemoryUsage::default())
    }

    pub fn memory_by_node(&self, _used: u64) -> Result<BTreeMap<u32, u64>> {
        Ok(BTreeMap::new())
    }

    pub fn cache_by_node(&self, _cache: u64) -> Result<BTreeMap<u32, u64>> {
        Ok(BTreeMap::new())
    }

    pub fn mapped_bytes(&self) -> Result<u64> {
        Ok(0)
    }

    pub fn drop_cache(&self, _: Deadline) -> Result<()> {
        Ok(())
    }
}
