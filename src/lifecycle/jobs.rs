//! Reads the jobs that are on this node, from the store and the kernel. `gate.rs` changes them.

use std::{collections::BTreeSet, path::PathBuf, sync::OnceLock};

use anyhow::{Context, Result};

use super::{LocalJob, RunId, holding};
use crate::{
    cgroup::{Cgroup, Controller, Hierarchy, JobCgroup},
    machine::{Machine, SlotKind, SlotMap, gpu::Inventory},
    pbs::{JobId, ServerNode},
    placement::Holder,
    problem::ErrorKind,
    sets::{Cpus, Gpus},
    settings::Settings,
    store::{Record, Store},
    sys::{privilege, process::Identity},
};

pub struct Jobs {
    pub store: Store,
    /// `None` where there is no cpuset controller, which is no fault in observe mode.
    pub hierarchy: Option<Hierarchy>,
    /// The cgroup that the jobs' own are in, as the settings name it.
    pub parent_name: PathBuf,
    /// The server's name for this node.
    pub host: String,
    /// The settings `gpus` and `hide_gpus`.
    pub gpu_addresses: Vec<String>,
    pub hides_gpus: bool,
    /// The setting `show_other_users`.
    pub shows_other_users: bool,
    /// The node's GPUs, once they have been read.
    pub(super) inventory: OnceLock<Inventory>,
}

impl Jobs {
    pub fn on_this_node(settings: &Settings) -> Result<Self> {
        Ok(Self {
            store: Store::of_this_node(),
            hierarchy: Hierarchy::find().ok(),
            parent_name: settings.cgroup_parent.clone(),
            host: settings.node_name()?,
            gpu_addresses: settings.gpus.clone(),
            hides_gpus: settings.hide_gpus,
            shows_other_users: settings.show_other_users,
            inventory: OnceLock::new(),
        })
    }

    /// Where there is none, the error says how to get one.
    pub fn hierarchy(&self) -> Result<Hierarchy> {
        self.hierarchy.clone().map_or_else(Hierarchy::find, Ok)
    }

    pub fn parent(&self) -> Option<Cgroup> {
        Some(self.hierarchy.as_ref()?.parent(&self.parent_name))
    }

    /// Where the job's cgroup is or would be. Its record knows, should `cgroup_parent` have
    /// changed.
    pub fn cgroup_for(&self, id: &JobId, record: Option<&Record>) -> Result<JobCgroup> {
        let hierarchy = self.hierarchy.as_ref().context("no cpuset hierarchy")?;
        Ok(
            match record.and_then(|record| record.placement.cgroup.as_ref()) {
                Some(recorded) => JobCgroup::at(hierarchy, recorded),
                None => JobCgroup::at(
                    hierarchy,
                    hierarchy.parent(&self.parent_name).name.join(id.as_str()),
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

    /// The job that someone means by `113051`, if it is here.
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

    pub fn held_cpus(&self) -> Result<Cpus> {
        Ok(Cpus::union_of(
            self.holders()?.iter().map(|holder| &holder.layout.cpus),
        ))
    }

    /// A call reads them once. A start does so before it takes the lock, since a driver can hang.
    pub fn gpus(&self) -> Result<Inventory> {
        if let Some(inventory) = self.inventory.get() {
            return Ok(inventory.clone());
        }
        let inventory = Inventory::read(&self.gpu_addresses)?;
        Ok(self.inventory.get_or_init(|| inventory).clone())
    }

    /// The GPUs that the kernel allows to a cgroup. `None` if it hides none, or won't tell us.
    pub fn gpus_by_kernel(&self, cgroup: Option<&JobCgroup>) -> Result<Option<Gpus>> {
        match cgroup.filter(|_| privilege::may_touch_devices()) {
            Some(cgroup) => cgroup.open_gpus(&self.gpus()?),
            None => Ok(None),
        }
    }

    /// Those that it can open, if it was started with the others hidden. The kernel tells only root,
    /// so anyone else gets what was read back at the start, unless the cgroup with the rule is gone.
    pub fn open_gpus(&self, job: &LocalJob) -> Result<Option<Gpus>> {
        let given = job.record.as_ref().and_then(Record::only_gpus);
        let has_rule = |cgroup: &JobCgroup| cgroup.controllers().contains(&Controller::Devices);
        let is_unreadable =
            || !privilege::may_touch_devices() && job.cgroup.as_ref().is_none_or(has_rule);
        if given.is_none() || !job.phase().is_settled() || is_unreadable() {
            return Ok(given.cloned());
        }
        let open = self.gpus_by_kernel(job.cgroup.as_ref());
        // Its end takes the rule away under our hands.
        if self.store.ticket(&job.id).is_none() {
            return Ok(given.cloned());
        }
        Ok(Some(
            open?.unwrap_or(self.gpus()?.gpus.into_keys().collect()),
        ))
    }

    /// The CPUs that the settings keep from jobs.
    pub fn reserved(&self, settings: &Settings) -> Result<Cpus> {
        match settings.reserved_cores {
            0 => Ok(settings.reserved.clone()),
            _ => Ok(settings.reserved_on(&self.store.machine()?)),
        }
    }

    /// An offline CPU shifts hwloc's numbering, so a map is kept for as long as any job lives.
    pub fn slot_map(
        &self,
        settings: &Settings,
        machine: &Machine,
        any_job_lives: bool,
    ) -> Result<SlotMap> {
        let ncpus = self.store.kept_ncpus().map(|each| each.values().sum());
        let (kind, reserved) = (
            settings.slots_for(machine, ncpus),
            &settings.reserved_on(machine),
        );
        let kept = if any_job_lives && kind != SlotKind::Os {
            self.store.kept_slot_map()?
        } else {
            None
        };
        let kept = kept.filter(|map| map.kind == kind && map.reserved == *reserved);
        Ok(kept.unwrap_or_else(|| SlotMap::new(machine, kind, reserved)))
    }

    /// The map for the node as the server has just listed it, even before a start has asked.
    pub fn slot_map_as_listed(
        &self,
        settings: &Settings,
        machine: &Machine,
        listing: Option<&ServerNode>,
    ) -> Result<SlotMap> {
        let Some(listing) = listing else {
            return self.slot_map(settings, machine, false);
        };
        let kind = settings.slots_for(machine, listing.ncpus());
        Ok(SlotMap::new(machine, kind, &settings.reserved_on(machine)))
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
