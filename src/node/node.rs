//! The node, and how its jobs are read from the store and the kernel. Changes to a job are in
//! `gate.rs`.

use std::{collections::BTreeSet, sync::OnceLock};

use anyhow::{Context, Result};
use cpusetctl_place::Holder;
use cpusetctl_settings::Settings;

use crate::{
    JobId, LocalJob, Mom,
    cgroup::{Cgroup, Hierarchy, JobCgroup},
    holding,
    machine::{Machine, SlotKind, SlotMap, gpu::Inventory},
    store::{Record, Store},
    sys::process::Identity,
};

/// All that one call of cpusetctl works with.
pub struct Node<'a> {
    /// Our files in `/run/cpusetctl`.
    pub store: Store,
    /// The cgroup mount that has the cpuset controller. `None` if there is no such mount. Observe
    /// mode works without one.
    pub cgroups: Option<Hierarchy>,
    pub mom: &'a dyn Mom,
    pub settings: &'a Settings,
    /// The server's name for this node.
    pub host: String,
    /// The node's GPUs, once they have been read.
    pub(crate) inventory: OnceLock<Inventory>,
}

impl<'a> Node<'a> {
    /// The node that this program runs on.
    pub fn of(mom: &'a dyn Mom, settings: &'a Settings) -> Result<Self> {
        Ok(Self {
            store: Store::of_this_node(),
            cgroups: Hierarchy::find().ok(),
            mom,
            settings,
            host: settings.node_name()?,
            inventory: OnceLock::new(),
        })
    }

    /// The cgroup mount, for work that can't do without it. The error tells the admin what to
    /// mount.
    pub fn hierarchy(&self) -> Result<Hierarchy> {
        self.cgroups.clone().map_or_else(Hierarchy::find, Ok)
    }

    /// The cpuset that contains all jobs' cpusets. It need not exist yet.
    pub fn parent(&self) -> Option<Cgroup> {
        Some(self.cgroups.as_ref()?.parent(&self.settings.cgroup_parent))
    }

    /// The job's cgroup, which need not exist. The path in the job's record comes first, because
    /// the setting `cgroup_parent` can have changed since the job started.
    pub fn cgroup_for(&self, id: &JobId, record: Option<&Record>) -> Result<JobCgroup> {
        let hierarchy = self.cgroups.as_ref().context("no cpuset hierarchy")?;
        Ok(
            match record.and_then(|record| record.placement.cgroup.as_ref()) {
                Some(recorded) => JobCgroup::at(hierarchy, recorded),
                None => JobCgroup::at(
                    hierarchy,
                    hierarchy
                        .parent(&self.settings.cgroup_parent)
                        .name
                        .join(id.as_str()),
                ),
            },
        )
    }

    /// Reads one job. A job that isn't on this node is returned with `RunId::Absent`.
    pub fn get(&self, id: &JobId) -> Result<LocalJob> {
        let record = self.store.record(id)?;
        let cgroup = self.cgroup_for(id, record.as_ref()).ok();
        let inode = cgroup.as_ref().and_then(JobCgroup::inode);
        Ok(LocalJob::new(
            id.clone(),
            record,
            self.store.ticket(id),
            cgroup.zip(inode),
        ))
    }

    /// The ids of all jobs that have a cpuset or a record here.
    pub fn ids(&self) -> Result<BTreeSet<JobId>> {
        let names = self
            .parent()
            .map_or(Ok(Vec::new()), |parent| parent.child_names())?;
        let in_kernel = names.iter().filter_map(|name| name.parse().ok());
        Ok(in_kernel.chain(self.store.recorded_ids()?).collect())
    }

    pub fn all(&self) -> Result<Vec<LocalJob>> {
        self.ids()?.iter().map(|id| self.get(id)).collect()
    }

    /// The CPUs and memory that the job keeps from new jobs.
    pub fn holder(&self, job: &LocalJob) -> Result<Holder> {
        let in_kernel = job
            .cgroup
            .as_ref()
            .map(JobCgroup::requested_cpus)
            .transpose()?;
        Ok(holding::holder(job, in_kernel))
    }

    pub fn holders(&self) -> Result<Vec<Holder>> {
        self.all()?.iter().map(|job| self.holder(job)).collect()
    }

    /// Which CPUs each slot stands for.
    ///
    /// hwloc renumbers the cores when a CPU goes offline, so a slot could come to mean a core that
    /// a running job has. Therefore the stored map stays in use while any job is on the node,
    /// unless the kind of slot or the reserved CPUs have changed. With `SlotKind::Os` the map is
    /// always made afresh.
    pub fn slot_map(&self, machine: &Machine, any_job_lives: bool) -> Result<SlotMap> {
        let ncpus = self.store.total_ncpus();
        let (kind, reserved) = (
            self.settings.slots_for(machine, ncpus),
            &self.settings.reserved_on(machine),
        );
        let kept = if any_job_lives && kind != SlotKind::Os {
            self.store.facts().slot_map
        } else {
            None
        };
        let kept = kept.filter(|map| map.kind == kind && map.reserved == *reserved);
        Ok(kept.unwrap_or_else(|| SlotMap::new(machine, kind, reserved)))
    }

    /// Moves a process into the job's cgroup. This needs no lock: if the job is ending, the end
    /// kills every process that arrives until the cgroup is gone.
    pub fn attach(&self, job: &LocalJob, process: Identity) -> Result<()> {
        job.cgroup
            .as_ref()
            .context("its cpuset is gone")?
            .attach(process)
    }
}
