//! Where a new job would find room: each host's CPUs and GPUs, and how many of them are free.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Serialize;

use super::roster::Hosts;
use crate::{
    pbs::{Detail, Flavor, Job, ServerNode},
    saved::Saved,
    sets::Slots,
};

/// `None` is what the input doesn't tell.
#[derive(Debug, PartialEq, Serialize)]
pub struct Room {
    pub name: String,
    pub state: String,
    pub cpus: Option<usize>,
    /// What jobs were granted.
    pub used_cpus: Option<usize>,
    /// What a new job could get.
    pub free_cpus: Option<usize>,
    pub gpus: usize,
    pub free_gpus: Option<usize>,
}

/// The largest requests that could start now.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Largest {
    pub on_one_node: usize,
    /// Of the requests for the same number of CPUs on each node, that with most CPUs.
    pub nodes: usize,
    pub cpus_each: usize,
}

/// In the order of the input. `single_job` says that every job has its nodes to itself.
pub fn rooms(saved: &Saved, single_job: bool) -> Vec<Room> {
    let jobs: HashMap<_, _> = saved
        .jobs
        .iter()
        .map(|job| (job.id.sequence(), job))
        .collect();
    let (mut hosts, mut records) = (Hosts::default(), BTreeMap::<_, Vec<_>>::new());
    for node in &saved.nodes {
        records
            .entry(hosts.number(&node.name))
            .or_default()
            .push(node);
    }
    let room = |records: Vec<_>| fold(&distinct_vnodes(&records), &jobs, single_job);
    records.into_values().map(room).collect()
}

/// A vnode can be pasted twice, and `pbsnodes -a` gives the sum of a host's vnodes under the name of
/// the first.
fn distinct_vnodes<'a>(records: &[&'a ServerNode]) -> Vec<&'a ServerNode> {
    let mut names = HashSet::new();
    let mut vnodes: Vec<_> = records.iter().rev().copied().collect();
    if vnodes[0].flavor == Flavor::Torque {
        vnodes.truncate(1);
    } else if vnodes.iter().any(|other| other.vnode != vnodes[0].vnode) {
        vnodes.sort_by_key(|vnode| vnode.np);
    }
    vnodes.retain(|vnode| names.insert(&vnode.vnode));
    let total: usize = vnodes.iter().filter_map(|vnode| vnode.np).sum();
    let is_sum = |vnode: &&ServerNode| {
        vnode.vnode == vnode.name && total > 0 && vnode.np.map(|np| 2 * np) == Some(total)
    };
    if vnodes.len() > 2 {
        vnodes.retain(|vnode| !is_sum(vnode));
    }
    vnodes
}

fn fold(vnodes: &[&ServerNode], jobs: &HashMap<&str, &Job>, single_job: bool) -> Room {
    let is_taken = single_job && vnodes.iter().any(|vnode| !vnode.jobs.is_empty());
    let sum = |count: &dyn Fn(&ServerNode) -> Option<usize>| {
        vnodes.iter().map(|vnode| count(vnode)).sum()
    };
    let free = |vnode: &ServerNode, all: Option<usize>, used: Option<usize>| match all {
        _ if is_taken || !takes_jobs(vnode) => Some(0),
        Some(0) => Some(0),
        _ => Some(all?.saturating_sub(used?)),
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
        cpus: sum(&cpus),
        used_cpus: sum(&used_cpus),
        free_cpus,
        gpus: vnodes.iter().map(|vnode| vnode.gpus).sum(),
        free_gpus: sum(&|vnode| free(vnode, Some(vnode.gpus), used_gpus(vnode, jobs))),
    }
}

/// `<various>` is a host whose vnodes differ.
fn takes_jobs(vnode: &ServerNode) -> bool {
    let is_open = |state: &str| {
        matches!(
            state.trim(),
            "" | "free" | "job-sharing" | "time-shared" | "<various>"
        )
    };
    !vnode.is_asleep && vnode.state.to_ascii_lowercase().split(',').all(is_open)
}

/// OpenPBS's JSON lists a node's jobs without their slots.
fn used_cpus(vnode: &ServerNode) -> Option<usize> {
    let slots = || vnode.jobs.iter().map(|(_, slots)| slots);
    let by_slots = slots()
        .all(|slots| !slots.is_empty())
        .then(|| Slots::union_of(slots()).len());
    vnode.assigned_cpus.or(by_slots)
}

fn used_gpus(vnode: &ServerNode, jobs: &HashMap<&str, &Job>) -> Option<usize> {
    let by_jobs = || {
        let mut used = HashSet::new();
        for (id, _) in vnode.jobs.iter().filter(|_| vnode.gpus > 0) {
            let job = jobs
                .get(id.sequence())
                .filter(|job| job.detail == Detail::Full && job.flavor == Flavor::Torque)?;
            used.extend(job.gpus_on(job.exec_host.host(&vnode.name).ok()?)?.iter());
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
    }
}
