//! A job's cgroup. Starting, moving and ending a job all change the kernel through [`JobCgroup`].
//!
//! On v2 a job has one directory. On v1 it has a directory in the hierarchy of each controller that
//! it uses, with the same path in each.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;

use super::{
    Cgroup, Controller, CpusAndMems, Hierarchy, MemoryLimit, MemoryUsage, ProcessLimit, Waits, cpu,
    devices, hierarchy::systemds_mount, members::USUAL_EXIT_TIME, memory, pids, waits,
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

/// The CPUs, memory nodes and memory that a job may use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    pub cpus: Cpus,
    pub mems: Mems,
    /// With `None`, we set no limit. A limit that someone else has put on the cgroup stays.
    pub memory: Option<MemoryLimit>,
}

/// What a job has used so far. A figure is `None` if the kernel doesn't report it.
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
    /// The job's cgroup at `path`, as in `/proc/PID/cgroup`. The cgroup need not exist.
    pub fn at(hierarchy: &Hierarchy, path: impl AsRef<Path>) -> Self {
        Self {
            cpuset: hierarchy.cpuset(path),
            hierarchy: hierarchy.clone(),
        }
    }

    /// The cgroup's path, as in `/proc/PID/cgroup`.
    pub fn name(&self) -> &Path {
        &self.cpuset.name
    }

    pub fn address(&self) -> Address {
        let others = self.other_directories().into_iter();
        Address {
            cgroup: self.name().display().to_string(),
            mount: self.cpuset.mount.display().to_string(),
            other_mounts: others
                .map(|cgroup| cgroup.mount.display().to_string())
                .collect(),
        }
    }

    /// The cpuset's inode number, or `None` if it doesn't exist. A later cgroup with the same name
    /// has a different number.
    pub fn inode(&self) -> Option<u64> {
        self.cpuset.inode()
    }

    /// Creates the cgroup if it is missing, sets its limits, and reads them back. On v1 it also
    /// creates a directory for each of `controllers`.
    ///
    /// If the job already uses more memory than the new limit, the old limit stays.
    pub fn apply(&self, limits: &Limits, controllers: &[Controller]) -> Result<()> {
        let is_new = self.cpuset.establish(&CpusAndMems {
            cpus: limits.cpus.clone(),
            mems: limits.mems.clone(),
        })?;
        for cgroup in self.separate_directories(controllers) {
            let Err(error) = cgroup.make_with_parents() else {
                continue;
            };
            if limits.memory.is_some() && memory::is_enabled(&cgroup.root()) {
                return Err(ErrorKind::Node.error(
                    format!("its memory can't be limited: {}", text::cause(&error)),
                    "see that new cgroups can be made there, or switch limit_memory off",
                ));
            }
            // A controller that only measures usage is no reason to refuse a job. If the devices
            // or pids cgroup is missing, `hide_gpus` or `limit_processes` reports that later.
            syslog::warning(&format!("{error:#}"));
        }
        if let Some(limit) = limits.memory {
            let cgroup = self
                .for_controller(Controller::Memory)
                .context("no memory controller")?;
            if is_new || memory::unreclaimable(&cgroup)? < limit.bytes {
                memory::set_limit(&cgroup, limit)?;
            }
        }
        Ok(())
    }

    /// Sets how much of a CPU the job gets while another job wants that CPU too.
    pub fn set_weight(&self, owned_cpus: usize) -> Result<()> {
        let cgroup = self.for_controller(Controller::Cpu);
        cgroup.map_or(Ok(()), |cgroup| cpu::set_weight(&cgroup, owned_cpus))
    }

    /// Lets the job have at most `max` processes and threads.
    pub fn limit_processes(&self, max: u32) -> Result<()> {
        let cgroup = self
            .for_controller(Controller::Pids)
            .context("no pids controller");
        cgroup
            .and_then(|cgroup| pids::set_limit(&cgroup, max))
            .map_err(|error| {
                ErrorKind::Node.error(
                    format!("its processes can't be limited: {}", text::cause(&error)),
                    "run cpusetctl doctor here, or remove max_processes",
                )
            })
    }

    /// `None` if the job may have any number of processes.
    pub fn process_limit(&self) -> Result<Option<ProcessLimit>> {
        let cgroup = self.for_controller(Controller::Pids);
        cgroup.map_or(Ok(None), |cgroup| pids::limit(&cgroup))
    }

    /// On v1, tests that directories can be made for these controllers, and removes them again.
    pub fn try_controllers(&self, controllers: &[Controller]) -> Result<()> {
        let made = self
            .separate_directories(controllers)
            .iter()
            .try_for_each(Cgroup::make_with_parents);
        self.remove_controllers(controllers).and(made)
    }

    /// The job's cgroup that has this controller's files.
    fn for_controller(&self, controller: Controller) -> Option<Cgroup> {
        self.hierarchy.controller_cgroup(&self.cpuset, controller)
    }

    /// The job's directories for these controllers, without the cpuset's own directory. The list is
    /// empty on v2. Controllers that are mounted together give one directory. The directories need
    /// not exist.
    ///
    /// Under systemd, a job with such directories also has one in systemd's own hierarchy. When
    /// systemd 239 reloads, it moves every process that it finds in a unit there back into that
    /// unit's cgroups, and so out of the job's limits.
    fn separate_directories(&self, controllers: &[Controller]) -> Vec<Cgroup> {
        let mut cgroups: Vec<Cgroup> = Vec::new();
        for cgroup in controllers
            .iter()
            .filter_map(|&each| self.for_controller(each))
        {
            let is_known = |known: &Cgroup| known.shares_hierarchy_with(&cgroup);
            if !is_known(&self.cpuset) && !cgroups.iter().any(is_known) {
                cgroups.push(cgroup);
            }
        }
        // systemd's directory comes first, so that a process has left its unit before it enters a
        // cgroup that systemd could take it out of.
        if !cgroups.is_empty()
            && let Some(mount) = systemds_mount()
        {
            cgroups.insert(0, self.cpuset.in_mount(mount));
        }
        cgroups
    }

    /// The job's existing directories besides the cpuset, even if another program has made them. A
    /// process has to join all of them.
    fn other_directories(&self) -> Vec<Cgroup> {
        let mut cgroups = self.separate_directories(&Controller::ALL);
        cgroups.retain(Cgroup::exists);
        cgroups
    }

    /// The controllers that the job's cgroup has now.
    pub fn controllers(&self) -> Vec<Controller> {
        let is_there = |&controller: &Controller| {
            let is_offered = self.hierarchy.offers(&self.cpuset.above(), controller);
            is_offered.unwrap_or(false)
                && self
                    .for_controller(controller)
                    .is_some_and(|cgroup| cgroup.exists())
        };
        Controller::ALL.into_iter().filter(is_there).collect()
    }

    /// The limits that the kernel really applies to the job. They are empty if the cgroup is gone.
    pub fn limits(&self) -> Result<Limits> {
        let CpusAndMems { cpus, mems } = self.cpuset.effective()?;
        let memory = self
            .for_controller(Controller::Memory)
            .as_ref()
            .map_or(Ok(None), memory::limit)?;
        Ok(Limits { cpus, mems, memory })
    }

    pub fn memory_usage(&self) -> Result<MemoryUsage> {
        self.for_controller(Controller::Memory)
            .as_ref()
            .map_or(Ok(MemoryUsage::default()), memory::usage)
    }

    pub fn cpu_time(&self) -> Result<Option<Duration>> {
        self.for_controller(Controller::Cpuacct)
            .as_ref()
            .map_or(Ok(None), cpu::time)
    }

    pub fn waits(&self) -> Waits {
        let [cpu, memory, io] =
            ["cpu", "memory", "io"].map(|it| waits::stall_seconds(&self.cpuset, it));
        let limit_hits = self
            .for_controller(Controller::Memory)
            .and_then(|it| waits::limit_hits(&it));
        Waits {
            cpu,
            memory,
            io,
            limit_hits,
        }
    }

    /// Divides the job's `used` bytes among the memory nodes that hold them. The map is empty if
    /// the kernel doesn't report that.
    pub fn memory_by_node(&self, used: u64) -> Result<BTreeMap<u32, u64>> {
        let cgroup = self.for_controller(Controller::Memory);
        cgroup.map_or(Ok(BTreeMap::new()), |cgroup| memory::by_node(&cgroup, used))
    }

    /// Like `memory_by_node`, for the job's `cache` bytes of file cache.
    pub fn cache_by_node(&self, cache: u64) -> Result<BTreeMap<u32, u64>> {
        let cgroup = self.for_controller(Controller::Memory);
        cgroup.map_or(Ok(BTreeMap::new()), |cgroup| {
            memory::cache_by_node(&cgroup, cache)
        })
    }

    /// Whether the job's memory cgroup is a separate directory, as on v1. `drop_cache` can then
    /// rename it, and the rest of the job can be removed meanwhile.
    pub fn can_set_memory_aside(&self) -> bool {
        !self.separate_directories(&[Controller::Memory]).is_empty()
    }

    /// How much of the job's file cache some process has mapped. After the job has ended, these
    /// pages are in use by processes outside the job.
    pub fn mapped_bytes(&self) -> Result<u64> {
        let cgroup = self.for_controller(Controller::Memory);
        cgroup.map_or(Ok(0), |cgroup| memory::mapped(&cgroup))
    }

    /// Drops the file cache of a job that has ended. This can block in the kernel past `deadline`.
    ///
    /// v1 waits for pages that are being written to disk, and waits for ever if the disk hangs. So
    /// on v1 the memory cgroup is renamed first. Whoever removes the job's cgroups then doesn't
    /// wait for it.
    pub fn drop_cache(&self, deadline: Deadline) -> Result<()> {
        let cgroup = self
            .for_controller(Controller::Memory)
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
        remove_with_retries(&aside).and(dropped)
    }

    /// Lets the job's processes open the GPUs in `own`, and no others.
    pub fn hide_gpus(&self, inventory: &Inventory, own: &Gpus) -> Result<()> {
        let cgroup = self
            .for_controller(Controller::Devices)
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

    /// The GPUs that the job can open. `None` if the job has no rule that hides GPUs.
    pub fn open_gpus(&self, inventory: &Inventory) -> Result<Option<Gpus>> {
        let cgroup = self.for_controller(Controller::Devices);
        cgroup.map_or(Ok(None), |cgroup| devices::open_gpus(&cgroup, inventory))
    }

    /// On v1, the processes that are in the job's cpuset but not in its cgroup for `controller`.
    pub fn processes_missing_from(&self, controller: Controller) -> Result<Vec<Pid>> {
        let Some(cgroup) = self
            .separate_directories(&[controller])
            .pop()
            .filter(Cgroup::exists)
        else {
            return Ok(Vec::new());
        };
        // List the cpuset first. A process joins the cpuset last, so a process that is joining
        // right now isn't reported.
        let (mut pids, inside) = (self.processes()?, cgroup.processes()?);
        pids.retain(|pid| inside.binary_search(pid).is_err());
        Ok(pids)
    }

    /// The CPUs that were written to the cpuset. Unlike `limits`, on v2 this includes CPUs that are
    /// now offline.
    pub fn requested_cpus(&self) -> Result<Cpus> {
        self.cpuset.requested_cpus()
    }

    pub fn processes(&self) -> Result<Vec<Pid>> {
        self.cpuset.processes()
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.cpuset.contains(pid)
    }

    /// Moves a process and all its threads into the job, and lets each thread use all the job's
    /// CPUs.
    pub fn attach(&self, process: Identity) -> Result<()> {
        let pid = process.pid;
        ensure!(process.is_alive(), "process {pid} has exited");
        // The cpuset comes last, so a process that is in the cpuset is in all the job's cgroups.
        for cgroup in self.other_directories().iter().chain([&self.cpuset]) {
            cgroup.move_in(pid)?;
        }
        // The kernel moves a process by its pid. If our process has exited since the check above,
        // we may have moved another process that got its pid. Move that process out again.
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

    /// Moves a process out of the job, into a cgroup that belongs to no job.
    pub fn evict(&self, pid: Pid) -> Result<()> {
        let outside = self.hierarchy.cgroup_for_evicted();
        outside.make()?;
        self.other_directories()
            .iter()
            .try_for_each(|cgroup| cgroup.root().move_in(pid))?;
        outside.move_in(pid)
    }

    /// Kills the job's processes, except those that `is_spared` names. Returns the spared processes
    /// once no others are left.
    ///
    /// Returns `None` if others are still there after about 20 ms, as when the job keeps forking.
    /// The caller can then call it again.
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
                kill::raise_priority_above_jobs();
            }
            if !(spared.is_empty() && self.cpuset.kill_all_at_once()?) {
                // The killing goes on even if the job can still fork.
                let _ = (self.for_controller(Controller::Pids).as_ref()).map(pids::stop_forks);
                self.cpuset.kill_members(&doomed)?;
            }
            moment.get_or_insert_with(|| Deadline::after(USUAL_EXIT_TIME));
        }
    }

    /// On v1, removes the job's directories for these controllers. Returns false if a directory
    /// still has processes.
    ///
    /// Call this only when the cpuset is empty. A process that is still in another directory has
    /// then been taken out of the job, so it is moved to the root cgroup and not killed.
    pub fn remove_controllers(&self, controllers: &[Controller]) -> Result<bool> {
        for cgroup in self.separate_directories(controllers) {
            if !remove_with_retries(&cgroup)? {
                for pid in cgroup.processes()? {
                    // If the move fails, the next call finds the process again.
                    let _ = cgroup.root().move_in(pid);
                }
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Removes all the job's directories. Returns false if one still has processes. The cpuset goes
    /// last, because we find a job by its cpuset.
    pub fn remove(&self) -> Result<bool> {
        Ok(self.remove_controllers(&Controller::ALL)? && remove_with_retries(&self.cpuset)?)
    }
}

/// Removes a cgroup, and retries for a moment. A process that is exiting is no longer listed in
/// `cgroup.procs`, but it still keeps the cgroup from being removed.
fn remove_with_retries(cgroup: &Cgroup) -> Result<bool> {
    let moment = Deadline::after(USUAL_EXIT_TIME);
    while !cgroup.remove()? {
        if !moment.pause() {
            return Ok(false);
        }
    }
    Ok(true)
}
