//! A job's cgroup: all that the life cycle does to the kernel goes through it.
//!
//! On v2 a job has one directory. On v1 it has one for each controller in use, all under the
//! same path.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;

use super::{
    Cgroup, Controller, CpusAndMems, Hierarchy, MemoryLimit, MemoryUsage, cpu, devices,
    members::USUAL_EXIT_TIME, memory,
};
use crate::{
    machine::gpu::Inventory,
    problem::ErrorKind,
    sets::{Cpus, Gpus, Mems},
    sys::{
        Deadline, affinity, kill,
        process::{self, Identity, Pid},
        syslog,
    },
    text,
    ticket::Address,
};

/// What a job may use, over all controllers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    pub cpus: Cpus,
    pub mems: Mems,
    /// `None` leaves whatever limit the cgroup has, which is then not ours.
    pub memory: Option<MemoryLimit>,
}

/// What a job has used so far. `None` is what the kernel doesn't tell.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub cpu_time: Option<Duration>,
    pub memory: MemoryUsage,
}

#[derive(Clone, Debug)]
pub struct JobCgroup {
    cpuset: Cgroup,
    hierarchy: Hierarchy,
}

impl JobCgroup {
    /// `path` is as in `/proc/PID/cgroup`. The cgroup need not exist.
    pub fn at(hierarchy: &Hierarchy, path: impl AsRef<Path>) -> Self {
        Self {
            cpuset: hierarchy.cpuset(path),
            hierarchy: hierarchy.clone(),
        }
    }

    /// As in `/proc/PID/cgroup`.
    pub fn name(&self) -> &Path {
        &self.cpuset.name
    }

    pub fn address(&self) -> Address {
        Address {
            cgroup: self.name().to_owned(),
            mount: self.cpuset.mount.to_path_buf(),
        }
    }

    /// `None` if it doesn't exist. It tells this cgroup from a later one of the same name.
    pub fn inode(&self) -> Option<u64> {
        self.cpuset.inode()
    }

    /// Creates it if it is missing, on v1 for `controllers` too, sets the limits and reads them back.
    /// A memory limit stays as it is if the job already uses more than the new one.
    pub fn apply(&self, limits: &Limits, controllers: &[Controller]) -> Result<()> {
        let is_new = self.cpuset.establish(&CpusAndMems {
            cpus: limits.cpus.clone(),
            mems: limits.mems.clone(),
        })?;
        for cgroup in self.apart(controllers) {
            let Err(error) = cgroup.make_with_parents() else {
                continue;
            };
            if limits.memory.is_some() && memory::is_enabled(&cgroup.root()) {
                return Err(ErrorKind::Node.error(
                    format!("its memory can't be limited: {}", text::cause(&error)),
                    "see that new cgroups can be made there, or switch limit_memory off",
                ));
            }
            // One that only counts is no reason to refuse a job, and `hide_gpus` fails by itself.
            syslog::warning(&format!("{error:#}"));
        }
        if let Some(limit) = limits.memory {
            let cgroup = self
                .of(Controller::Memory)
                .context("no memory controller")?;
            if is_new || memory::unreclaimable(&cgroup)? < limit.bytes {
                memory::set_limit(&cgroup, limit)?;
            }
        }
        Ok(())
    }

    /// On v1: makes its directories for those controllers, and removes them again.
    pub fn try_controllers(&self, controllers: &[Controller]) -> Result<()> {
        let made = self
            .apart(controllers)
            .iter()
            .try_for_each(Cgroup::make_with_parents);
        self.remove_controllers(controllers).and(made)
    }

    fn of(&self, controller: Controller) -> Option<Cgroup> {
        self.hierarchy.beside(&self.cpuset, controller)
    }

    /// The directories of those controllers that have a hierarchy of their own, each once. They
    /// need not exist.
    fn apart(&self, controllers: &[Controller]) -> Vec<Cgroup> {
        let mut cgroups: Vec<Cgroup> = Vec::new();
        for cgroup in controllers.iter().filter_map(|&each| self.of(each)) {
            let is_known = |known: &Cgroup| known.mount == cgroup.mount;
            if !is_known(&self.cpuset) && !cgroups.iter().any(is_known) {
                cgroups.push(cgroup);
            }
        }
        cgroups
    }

    /// Those that a process has to join besides the cpuset, whoever has made them.
    fn others(&self) -> Vec<Cgroup> {
        let mut others = self.apart(&Controller::ALL);
        others.retain(Cgroup::exists);
        others
    }

    pub fn other_mounts(&self) -> Vec<PathBuf> {
        let others = self.others().into_iter();
        others.map(|cgroup| cgroup.mount.to_path_buf()).collect()
    }

    /// Those that it has files of.
    pub fn controllers(&self) -> Vec<Controller> {
        let is_there = |&controller: &Controller| {
            let is_offered = self.hierarchy.offers(&self.cpuset.above(), controller);
            is_offered.unwrap_or(false) && self.of(controller).is_some_and(|cgroup| cgroup.exists())
        };
        Controller::ALL.into_iter().filter(is_there).collect()
    }

    /// What its processes really get. Empty if it is gone.
    pub fn limits(&self) -> Result<Limits> {
        let CpusAndMems { cpus, mems } = self.cpuset.effective()?;
        let memory = self
            .of(Controller::Memory)
            .as_ref()
            .map_or(Ok(None), memory::limit)?;
        Ok(Limits { cpus, mems, memory })
    }

    pub fn memory_usage(&self) -> Result<MemoryUsage> {
        self.of(Controller::Memory)
            .as_ref()
            .map_or(Ok(MemoryUsage::default()), memory::usage)
    }

    pub fn cpu_time(&self) -> Result<Option<Duration>> {
        self.of(Controller::Cpuacct)
            .as_ref()
            .map_or(Ok(None), cpu::time)
    }

    /// How `used` bytes are spread over the memory nodes. Empty if the kernel doesn't tell.
    pub fn memory_by_node(&self, used: u64) -> Result<BTreeMap<u32, u64>> {
        let cgroup = self.of(Controller::Memory);
        cgroup.map_or(Ok(BTreeMap::new()), |cgroup| memory::by_node(&cgroup, used))
    }

    /// The same, for `cache` bytes of file cache.
    pub fn cache_by_node(&self, cache: u64) -> Result<BTreeMap<u32, u64>> {
        let cgroup = self.of(Controller::Memory);
        cgroup.map_or(Ok(BTreeMap::new()), |cgroup| {
            memory::cache_by_node(&cgroup, cache)
        })
    }

    /// Whether its memory cgroup is a directory of its own, as on v1, which can rename that.
    pub fn can_set_memory_aside(&self) -> bool {
        !self.apart(&[Controller::Memory]).is_empty()
    }

    /// The bytes of its files that processes have mapped. Once it has ended, those are others'.
    pub fn mapped_bytes(&self) -> Result<u64> {
        let cgroup = self.of(Controller::Memory);
        cgroup.map_or(Ok(0), |cgroup| memory::mapped(&cgroup))
    }

    /// Drops the file cache of a job that has ended. It can block in the kernel past `deadline`.
    ///
    /// v1 waits for pages that are being written, for ever if their disk hangs. So there the memory
    /// cgroup first gets another name, under which nobody else waits to remove it.
    pub fn drop_cache(&self, deadline: Deadline) -> Result<()> {
        let cgroup = self
            .of(Controller::Memory)
            .context("no memory controller")?;
        ensure!(
            cgroup.processes()?.is_empty(),
            "its memory cgroup still has processes"
        );
        if !self.can_set_memory_aside() {
            return memory::drop_cache(&cgroup, deadline);
        }
        let aside = cgroup.rename(&format!("ended-{}", process::uptime()))?;
        let dropped = memory::drop_cache(&aside, deadline);
        remove_shortly(&aside).and(dropped)
    }

    /// Leaves `own` open to its processes, and no other GPU.
    pub fn hide_gpus(&self, inventory: &Inventory, own: &Gpus) -> Result<()> {
        let cgroup = self
            .of(Controller::Devices)
            .context("no devices controller");
        cgroup
            .and_then(|cgroup| devices::hide(&cgroup, inventory, own))
            .map_err(|error| {
                ErrorKind::Node.error(
                    format!(
                        "other GPUs can't be hidden from it: {}",
                        text::cause(&error)
                    ),
                    "run cpusetctl doctor here, or switch hide_gpus off",
                )
            })
    }

    /// `None` if it has no rule that hides any.
    pub fn open_gpus(&self, inventory: &Inventory) -> Result<Option<Gpus>> {
        let cgroup = self.of(Controller::Devices);
        cgroup.map_or(Ok(None), |cgroup| devices::open_gpus(&cgroup, inventory))
    }

    /// Processes that are in its cpuset, but that v1 has in another cgroup of that controller.
    pub fn outside(&self, controller: Controller) -> Result<Vec<Pid>> {
        let Some(cgroup) = self.apart(&[controller]).pop().filter(Cgroup::exists) else {
            return Ok(Vec::new());
        };
        // A process joins the cpuset last.
        let (mut pids, inside) = (self.processes()?, cgroup.processes()?);
        pids.retain(|pid| inside.binary_search(pid).is_err());
        Ok(pids)
    }

    /// Unlike `limits`, on v2 this includes CPUs that are offline for now.
    pub fn requested_cpus(&self) -> Result<Cpus> {
        self.cpuset.requested_cpus()
    }

    pub fn processes(&self) -> Result<Vec<Pid>> {
        self.cpuset.processes()
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.cpuset.contains(pid)
    }

    /// Moves a process in with all its threads, and lets each use all the CPUs.
    pub fn attach(&self, process: Identity) -> Result<()> {
        let pid = process.pid;
        ensure!(process.is_alive(), "process {pid} has exited");
        // The cpuset comes last, so that whatever is in it is in all.
        for cgroup in self.others().iter().chain([&self.cpuset]) {
            cgroup.move_in(pid)?;
        }
        // The kernel takes only a number, which can have passed to another process since the check.
        if !process.is_alive() {
            if self.contains(pid) {
                self.evict(pid)?;
            }
            bail!("process {pid} has exited");
        }
        ensure!(
            self.contains(pid),
            "process {pid} didn't arrive in {}",
            self.cpuset.path().display()
        );
        for thread in process::threads(pid) {
            match affinity::reset(thread) {
                Ok(()) | Err(Errno::ESRCH) => {}
                Err(error) => {
                    return Err(error)
                        .with_context(|| format!("can't reset the affinity of thread {thread}"));
                }
            }
        }
        Ok(())
    }

    /// Moves a process out, to where no job is.
    pub fn evict(&self, pid: Pid) -> Result<()> {
        let outside = self.hierarchy.outside();
        outside.make()?;
        self.others()
            .iter()
            .try_for_each(|cgroup| cgroup.root().move_in(pid))?;
        outside.move_in(pid)
    }

    /// Kills for a moment, which a forking tree can outlast. Returns the processes that it has
    /// spared, once they are all that is left.
    pub fn kill_except(&self, is_spared: impl Fn(Pid) -> bool) -> Result<Option<Vec<Pid>>> {
        let mut moment = None;
        loop {
            let (spared, doomed): (Vec<_>, Vec<_>) = self
                .processes()?
                .into_iter()
                .partition(|&pid| is_spared(pid));
            if doomed.is_empty() {
                return Ok(Some(spared));
            }
            if moment.is_some_and(|moment: Deadline| !moment.pause()) {
                return Ok(None);
            }
            if moment.is_none() {
                kill::outrun_jobs();
            }
            if !(spared.is_empty() && self.cpuset.kill_all_at_once()?) {
                self.cpuset.kill_members(&doomed)?;
            }
            moment.get_or_insert_with(|| Deadline::after(USUAL_EXIT_TIME));
        }
    }

    /// Removes what v1 has for those controllers. False while that still has processes. Call it when
    /// the cpuset is empty: what is left then has been taken out of the job, and is let go.
    pub fn remove_controllers(&self, controllers: &[Controller]) -> Result<bool> {
        for cgroup in self.apart(controllers) {
            if !remove_shortly(&cgroup)? {
                for pid in cgroup.processes()? {
                    // The next try finds any that didn't go.
                    let _ = cgroup.root().move_in(pid);
                }
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// False while it still has processes. The cpuset goes last, since a job is found by it.
    pub fn remove(&self) -> Result<bool> {
        Ok(self.remove_controllers(&Controller::ALL)? && remove_shortly(&self.cpuset)?)
    }
}

/// A process that is exiting is no longer listed, but still keeps its cgroup busy.
fn remove_shortly(cgroup: &Cgroup) -> Result<bool> {
    let moment = Deadline::after(USUAL_EXIT_TIME);
    while !cgroup.remove()? {
        if !moment.pause() {
            return Ok(false);
        }
    }
    Ok(true)
}
