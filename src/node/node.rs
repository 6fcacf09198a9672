//! Reads the jobs that are on this node, from the store and the kernel. `gate.rs` changes them.

use std::{collections::BTreeSet, sync::OnceLock};

use anyhow::{Context, Result};

use crate::{
    JobId, LocalJob, Mom,
    cgroup::{Cgroup, Hierarchy, JobCgroup},
    holding,
    machine::{Machine, SlotKind, SlotMap, gpu::Inventory},
    placement::Holder,
    sets::Gpus,
    settings::Settings,
    store::{Record, Store},
    sys::{privilege, process::Identity},
};

pub struct Node<'a> {
    /// What is kept about the jobs in `/run`.
    pub store: Store,
    /// The mount that has the cpuset controller. `None` if there is none, which is no fault in
    /// observe mode.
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

    /// Where there is none, the error says how to get one.
    pub fn hierarchy(&self) -> Result<Hierarchy> {
        self.cgroups.clone().map_or_else(Hierarchy::find, Ok)
    }

    pub fn parent(&self) -> Option<Cgroup> {
        Some(self.cgroups.as_ref()?.parent(&self.settings.cgroup_parent))
    }

    /// Where the job's cgroup is or would be. Its record knows, should `cgroup_parent` have
    /// changed.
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

    /// A job that isn't here comes back with `RunId::Absent`.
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

    /// What the job keeps from others.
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

    /// A call reads them once. A start does so before it takes the lock, since a driver can hang.
    pub fn gpus(&self) -> Result<&Inventory> {
        if let Some(inventory) = self.inventory.get() {
            return Ok(inventory);
        }
        let inventory = Inventory::read(&self.settings.gpus)?;
        Ok(self.inventory.get_or_init(|| inventory))
    }

    /// The GPUs that the kernel allows to a cgroup. `None` if it hides none, or won't tell us.
    pub fn gpus_by_kernel(&self, cgroup: Option<&JobCgroup>) -> Result<Option<Gpus>> {
        match cgroup.filter(|_| privilege::has_device_capabilities()) {
            Some(cgroup) => cgroup.open_gpus(self.gpus()?),
            None => Ok(None),
        }
    }

    /// An offline CPU shifts hwloc's numbering, so a map is kept for as long as any job lives.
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

    /// Makes a process one of the job's. Like the starter's helper it takes no lock: a job that is
    /// ending kills whatever arrives, until its cgroup is gone.
    pub fn attach(&self, job: &LocalJob, process: Identity) -> Result<()> {
        job.cgroup
            .as_ref()
            .context("its cpuset is gone")?
            .attach(process)
    }
}
