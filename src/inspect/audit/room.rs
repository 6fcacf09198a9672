//! Works out where a new job would find room: how many CPUs and GPUs each host has, and how many of
//! them are free.

use std::collections::{HashMap, HashSet};

use compact_str::CompactString;
use cpusetctl_linux::sets::{Gpus, Slots};
use cpusetctl_pbs::{Detail, Flavor, ServerNode, short_name, why_no_job_fits};
use itertools::Itertools;
use serde::Serialize;

use super::{
    JobRecord,
    hosts::{HostNumbers, HostRecords},
};

/// Each job's GPUs, by the job's sequence number and the host's short name.
type GpusOfJobs<'a> = HashMap<(&'a str, CompactString), Option<&'a Gpus>>;

/// The room on one host. A count is `None` if the input doesn't tell it.
#[derive(Debug, PartialEq, Serialize)]
pub struct Room {
    pub name: String,
    pub state: String,
    /// Why the host, or one of its vnodes, is out of service.
    pub reason: Option<String>,
    pub cpus: Option<usize>,
    /// The CPUs that jobs were granted.
    pub used_cpus: Option<usize>,
    /// The CPUs that a new job could get. A host that is offline has none.
    pub free_cpus: Option<usize>,
    pub gpus: usize,
    pub free_gpus: Option<usize>,
}

/// The largest requests that could start now.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Largest {
    pub on_one_node: usize,
    /// `nodes` and `cpus_each` describe the largest request that asks for the same number of CPUs
    /// on each node, such as `nodes=3:ppn=8`.
    pub nodes: usize,
    pub cpus_each: usize,
    /// The free CPUs of some node are unknown, so a larger job may fit.
    pub is_at_least: bool,
}

/// Returns the hosts in the order of the input. `single_job` says that every job has its nodes to
/// itself.
pub fn rooms(jobs: &[JobRecord], nodes: &[ServerNode], single_job: bool) -> Vec<Room> {
    let has_gpus = nodes.iter().any(|node| node.gpus > 0);
    let jobs = gpus_of(if has_gpus { jobs } else { &[] });
    let hosts = HostRecords::by_host(nodes, &mut HostNumbers::default());
    hosts
        .map(|(_, records)| room_of_host(&records.parts(), &jobs, single_job))
        .collect()
}

/// Only Torque's `qstat -f` is of use here. If it has a job twice, the later record counts.
fn gpus_of(jobs: &[JobRecord]) -> GpusOfJobs<'_> {
    let is_whole = |job: &&JobRecord| job.detail == Detail::Full && job.flavor == Flavor::Torque;
    let mut gpus = GpusOfJobs::with_capacity(jobs.len());
    for job in (jobs.iter().rev().filter(is_whole)).unique_by(|job| job.id.sequence()) {
        for host in &job.hosts {
            let key = (job.id.sequence(), short_name(&host.name));
            gpus.insert(key, host.part.gpus.as_ref());
        }
    }
    gpus
}

/// Adds up the vnodes of one host.
fn room_of_host(vnodes: &[&ServerNode], jobs: &GpusOfJobs, single_job: bool) -> Room {
    let has_jobs = |vnode: &&ServerNode| !vnode.jobs.is_empty() || vnode.has_unnamed_jobs;
    let is_taken = single_job && vnodes.iter().any(has_jobs);
    let sum = |count: &dyn Fn(&ServerNode) -> Option<usize>| {
        vnodes.iter().map(|vnode| count(vnode)).sum()
    };
    let free = |vnode: &ServerNode, all: Option<usize>, used: Option<usize>| match all {
        _ if is_taken || takes_jobs(vnode) == Some(false) => Some(0),
        Some(0) => Some(0),
        _ => Some(all?.saturating_sub(used?))
            .filter(|&unused| unused == 0 || takes_jobs(vnode).is_some()),
    };
    // The vnode that stands for the whole host often has no count of its own.
    let cpus = |vnode: &ServerNode| vnode.np.or((vnodes.len() > 1).then_some(0));
    let free_cpus = sum(&|vnode| free(vnode, cpus(vnode), used_cpus(vnode)));
    let with_cpus = vnodes
        .iter()
        .filter(|vnode| cpus(vnode) != Some(0) || vnodes.len() == 1);
    let mut states: Vec<_> = with_cpus.map(|vnode| vnode.state.as_str()).collect();
    states.sort_unstable();
    states.dedup();
    if states.len() > 1 && free_cpus > Some(0) {
        states = vec!["free"];
    }
    Room {
        name: vnodes[0].name.clone(),
        state: if states.is_empty() {
            vnodes[0].state.clone()
        } else {
            states.join(",")
        },
        reason: (vnodes.iter().find_map(|vnode| vnode.why_out()))
            .or_else(|| why_no_job_fits(vnodes).map(str::to_owned)),
        cpus: sum(&cpus),
        used_cpus: sum(&used_cpus),
        free_cpus,
        gpus: vnodes.iter().map(|vnode| vnode.gpus).sum(),
        free_gpus: sum(&|vnode| free(vnode, Some(vnode.gpus), used_gpus(vnode, jobs))),
    }
}

/// Whether the vnode's state lets it take new jobs, or `None` if the state doesn't tell. The state
/// `<various>` belongs to a host whose vnodes differ. Such a host need not have a free vnode: one
/// vnode can be offline while another is offline and busy.
fn takes_jobs(vnode: &ServerNode) -> Option<bool> {
    let is_open = |state: &str| matches!(state.trim(), "free" | "job-sharing" | "time-shared");
    match vnode.state.as_str() {
        _ if vnode.is_asleep => Some(false),
        "" | "<various>" => None,
        states => Some(states.to_ascii_lowercase().split(',').all(is_open)),
    }
}

/// Returns `None` if the record has no count and lists its jobs without slots, as OpenPBS's JSON
/// does.
fn used_cpus(vnode: &ServerNode) -> Option<usize> {
    let slots = || vnode.jobs.iter().map(|(_, slots)| slots);
    let by_slots = slots()
        .all(|slots| !slots.is_empty())
        .then(|| match vnode.flavor {
            Flavor::Torque => Slots::union_of(slots()).len(),
            Flavor::OpenPbs => slots().map(Slots::len).sum(),
        });
    vnode.assigned_cpus.or(by_slots)
}

fn used_gpus(vnode: &ServerNode, jobs: &GpusOfJobs) -> Option<usize> {
    let by_jobs = || {
        let mut used = HashSet::new();
        for (id, _) in vnode.jobs.iter().filter(|_| vnode.gpus > 0) {
            let gpus = jobs.get(&(id.sequence(), short_name(&vnode.name)))?;
            used.extend(gpus.as_ref()?.iter());
        }
        Some(used.len())
    };
    vnode.assigned_gpus.or_else(by_jobs)
}

pub fn largest(rooms: &[Room]) -> Largest {
    let mut free: Vec<_> = rooms
        .iter()
        .filter_map(|room| room.free_cpus)
        .filter(|&free| free > 0)
        .collect();
    free.sort_unstable_by(|a, b| b.cmp(a));
    let shapes = free.iter().copied().zip(1..);
    let (cpus_each, nodes) = shapes
        .max_by_key(|&(each, nodes): &(usize, usize)| (each * nodes, each))
        .unwrap_or_default();
    Largest {
        on_one_node: free.first().copied().unwrap_or(0),
        nodes,
        cpus_each,
        is_at_least: rooms.iter().any(|room| room.free_cpus.is_none()),
    }
}
