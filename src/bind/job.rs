//! Reads what the calling process has to divide. This asks no server, and takes no lock.

use anyhow::Result;
use cpusetctl_linux::{
    machine::{
        Machine,
        gpu::{Cards, Inventory},
        this_machine,
    },
    sets::{Cpus, Gpus, Mems},
    sys::process,
};
use cpusetctl_node::{
    JobId,
    store::{Description, Record, Store},
};

use super::{
    Environment,
    gpus::{self, Offered},
};

/// The job that the calling process is in, if any.
pub struct Job {
    pub id: Option<JobId>,
    record: Option<Record>,
}

impl Job {
    /// Finds the job by the process's cgroup, and not by `PBS_JOBID`. A rank that came by ssh has no
    /// such variable, or a copy that says nothing about where the rank is.
    pub fn of_this_process(store: &Store) -> Self {
        let cgroup = process::cpuset(process::own_pid()).unwrap_or_default();
        // A task can be in a cgroup below the job's.
        let mut names = cgroup.iter().filter_map(|name| name.to_str()?.parse().ok());
        let id = names.find(|id| store.ticket(id).is_some());
        let record = id.as_ref().and_then(|id| store.record(id).ok()?);
        Self { id, record }
    }

    /// Whether the job's request has `text`, such as `ompthreads=`.
    pub fn has_asked_for(&self, text: &str) -> bool {
        (self.description()).is_some_and(|description| description.request.contains(text))
    }

    fn description(&self) -> Option<&Description> {
        Some(&self.record.as_ref()?.run.description)
    }

    /// Returns the NUMA nodes of the job's GPUs, and the GPUs to deal out. Only the latter depend on
    /// the environment, which can differ between ranks. `addresses` reads the setting `gpus`.
    pub fn gpus(
        &self,
        environment: &Environment,
        addresses: impl FnOnce() -> Vec<String>,
    ) -> Result<(Mems, Vec<Offered>)> {
        let placement = self.record.as_ref().map(|record| &record.placement);
        let granted = placement.and_then(|placement| placement.gpus.clone());
        if granted.as_ref().is_some_and(Gpus::is_empty) {
            return Ok(Default::default());
        }
        let (inventory, for_jobs) =
            match placement.filter(|it| it.hides_gpus && !it.gpu_details.is_empty()) {
                Some(placement) => {
                    let inventory = Inventory {
                        gpus: placement.gpu_details.clone(),
                        ..Inventory::default()
                    };
                    (inventory, granted.clone().unwrap_or_default())
                }
                None => whole_gpus(addresses)?,
            };
        let all: Gpus = inventory.gpus.keys().copied().collect();
        // Without `hide_gpus`, nobody chooses the GPUs of an OpenPBS job. They are still known if
        // the job has them all. Outside a job, the process has them all too.
        let request = self.description().and_then(Description::whole_request);
        let has_all = self.id.is_none()
            || placement.is_some_and(|placement| placement.exclusive)
            || request.and_then(gpus::fewest_in_a_chunk) >= Some(for_jobs.len());
        let of_job = granted.or(has_all.then_some(for_jobs));
        let is_hiding = placement.is_some_and(|placement| placement.hides_gpus);
        let open = of_job.as_ref().filter(|_| is_hiding).unwrap_or(&all);
        let open = gpus::as_cuda_counts(&inventory, open);
        let of_job = of_job.as_ref().filter(|_| !open.is_empty());
        let nodes = of_job
            .map(|gpus| inventory.nodes_of(gpus))
            .unwrap_or_default();
        Ok((nodes, gpus::to_deal(&open, of_job, environment)))
    }
}

/// The node's GPUs as CUDA finds them when none are hidden, and those of them that jobs can be given.
fn whole_gpus(addresses: impl FnOnce() -> Vec<String>) -> Result<(Inventory, Gpus)> {
    let mut cards = Cards::read(&[])?;
    let addresses = if cards.by_number.is_empty() {
        Vec::new()
    } else {
        addresses()
    };
    let listed = addresses.len() as u32;
    if listed > 0 {
        // CUDA also counts the GPUs that the setting leaves out, so those are numbered last.
        let found = cards.by_number.into_values().map(|card| card.whole.address);
        let left_out: Vec<_> = found.filter(|found| !addresses.contains(found)).collect();
        cards = Cards::read(&[addresses, left_out].concat())?;
    }
    cards.by_number.retain(|_, card| !card.is_excluded);
    // The user can name a split GPU's instances, whose UUIDs we don't know here.
    for card in cards.by_number.values_mut() {
        card.whole.uuid.take_if(|_| !card.instances.is_empty());
    }
    let numbers = cards.by_number.keys().copied();
    let for_jobs = numbers
        .filter(|&number| listed == 0 || number < listed)
        .collect();
    Ok((Inventory::of_whole(cards), for_jobs))
}

/// The machine's description. hwloc is asked only if no start has left a description that covers
/// `cpus`, since hundreds of ranks can start at once.
pub fn machine(store: &Store, cpus: &Cpus) -> Result<Machine> {
    match store
        .last_machine()
        .filter(|machine| cpus.is_subset(&machine.online()))
    {
        Some(machine) => Ok(machine),
        None => this_machine(),
    }
}
