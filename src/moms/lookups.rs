//! What commands such as `show`, `metrics` and `doctor` read about a node and its jobs. No start or
//! end of a job needs any of this. Nothing here changes the node.

use anyhow::Result;
use cpusetctl_linux::{
    cgroup::{Cgroup, Controller, JobCgroup, memory},
    machine,
    problem::ErrorKind,
    sets::{Cpus, Gpus},
    sys::{
        privilege,
        process::{self, Pid},
    },
};
use cpusetctl_node::{JobId, LocalJob, RunId, memory::joint, store::Record};
use nix::unistd::getuid;

use crate::PbsNode;

impl PbsNode<'_> {
    /// Finds a job by an id that may lack the server's name, such as `113051`.
    pub fn find(&self, id: &JobId) -> Result<Option<LocalJob>> {
        let exact = self.get(id)?;
        if exact.run != RunId::Absent {
            return Ok(Some(exact));
        }
        let mut alike = self.ids()?.into_iter().filter(|other| other.matches(id));
        match (alike.next(), alike.next()) {
            (None, _) => Ok(None),
            (Some(only), None) => self.get(&only).map(Some),
            (Some(first), Some(second)) => Err(ErrorKind::Input.error(
                format!("{id} can be {first} or {second}"),
                "give the whole id",
            )),
        }
    }

    /// The CPUs that the node's jobs keep from new jobs. Where a slot is a core, a job that uses one
    /// thread of a core keeps the others too.
    pub fn held_cpus(&self) -> Result<Cpus> {
        let holders = self.holders()?;
        let in_use = Cpus::union_of(holders.iter().map(|holder| &holder.layout.cpus));
        Ok(self
            .slot_map(&self.store.machine()?, true)?
            .whole_units(&in_use))
    }

    /// The CPUs that the settings keep from jobs.
    pub fn reserved(&self) -> Result<Cpus> {
        match self.settings.reserves_cpus() {
            false => Ok(Cpus::default()),
            true => Ok(self.settings.reserved_on(&self.store.machine()?)),
        }
    }

    /// The CPUs that are online and not reserved, but that no job can get because the site has left
    /// them out of the jobs' parent cpuset.
    pub fn withheld_cpus(&self) -> Result<Cpus> {
        let reserved = self.reserved()?;
        let Some(hierarchy) = &self.cgroups else {
            return Ok(Cpus::default());
        };
        let parent = hierarchy.parent(&self.settings.cgroup_parent);
        let given = hierarchy.available(&self.settings.cgroup_parent)?;
        if given.is_unset() {
            return Ok(Cpus::default());
        }
        let above = parent.above().effective()?;
        let wanted = match self.store.facts().parent {
            Some(last) if last.inode == parent.inode() => last.with_returned(&given, &above),
            _ => given,
        };
        Ok(machine::online_cpus()?
            .without(&wanted.cpus)
            .without(&reserved))
    }

    /// The GPUs that the job can open. `None` if the job was not started with `hide_gpus`.
    ///
    /// The kernel shows a device rule only to root. Other users get the GPUs in the job's record,
    /// unless they can see that the cgroup with the rule is gone.
    pub fn open_gpus(&self, job: &LocalJob) -> Result<Option<Gpus>> {
        let given = job.record.as_ref().and_then(Record::only_gpus);
        let has_rule = |cgroup: &JobCgroup| cgroup.controllers().contains(&Controller::Devices);
        let is_unreadable =
            || !privilege::has_device_capabilities() && job.cgroup.as_ref().is_none_or(has_rule);
        if given.is_none() || !job.phase().is_settled() || is_unreadable() {
            return Ok(given.cloned());
        }
        let open = self.gpus_by_kernel(job.cgroup.as_ref());
        // A job that is ending can lose its device rule while we read it.
        if self.store.ticket(&job.id).is_none() {
            return Ok(given.cloned());
        }
        Ok(Some(
            open?.unwrap_or(self.gpus()?.gpus.keys().copied().collect()),
        ))
    }

    /// The lowest memory limit that the site has set on the jobs' parent or above it, in bytes, and
    /// the cgroup that has this limit.
    pub fn sites_memory_limit(&self) -> Result<Option<(u64, Cgroup)>> {
        let is_ours = self.store.facts().joint_limit_is_ours;
        let above = |cgroup: &Cgroup| cgroup.name.parent().map(|_| cgroup.above());
        let mut limits = Vec::new();
        for cgroup in std::iter::successors(joint::parent(self), above).skip(is_ours.into()) {
            limits.extend(memory::limit(&cgroup)?.map(|limit| (limit.bytes, cgroup)));
        }
        Ok(limits.into_iter().min_by_key(|&(bytes, _)| bytes))
    }

    /// Whether the caller may be told the job's owner, its request and its usage.
    pub fn may_see(&self, job: &LocalJob) -> bool {
        // If we didn't start the job, only its processes show who owns it.
        let by_processes = || job.read_uid_of_processes().ok()?;
        self.settings.show_other_users
            || privilege::is_root()
            || job.uid().or_else(by_processes) == Some(getuid().as_raw())
    }
}

/// What a job's processes tell about the job.
pub trait JobProcesses {
    /// Whether the job is as an epilogue leaves it. At most an empty cgroup remains, which the mom
    /// will remove.
    fn is_cleared(&self) -> Result<bool>;

    /// The job's processes, without the caller, since a user can run `show` inside the job. `None`
    /// for a job without a cgroup, whose processes are unknown.
    fn read_other_processes(&self) -> Result<Option<Vec<Pid>>>;

    /// The owner of the job's first process that is not root's.
    fn read_uid_of_processes(&self) -> Result<Option<u32>>;

    /// The bytes of huge pages that the job's processes have mapped. The memory controller doesn't
    /// count huge pages. A page that several processes share counts once for each process. `None`
    /// if the caller can see no process.
    fn read_huge_pages(&self) -> Result<Option<u64>>;
}

impl JobProcesses for LocalJob {
    fn is_cleared(&self) -> Result<bool> {
        Ok(self.record.is_none() && self.ticket.is_none() && self.read_processes()?.is_empty())
    }

    fn read_other_processes(&self) -> Result<Option<Vec<Pid>>> {
        let mut pids = self.read_processes()?;
        pids.retain(|&pid| pid != process::own_pid());
        Ok(self.cgroup.is_some().then_some(pids))
    }

    fn read_uid_of_processes(&self) -> Result<Option<u32>> {
        let pids = self.read_processes()?.into_iter();
        Ok(pids.filter_map(process::real_uid).find(|&uid| uid != 0))
    }

    fn read_huge_pages(&self) -> Result<Option<u64>> {
        let pids = self.read_processes()?.into_iter();
        Ok(pids
            .filter_map(process::huge_page_bytes)
            .reduce(u64::saturating_add))
    }
}
