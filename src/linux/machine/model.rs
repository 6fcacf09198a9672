//! What placement needs to know about a machine.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::sets::{Cpus, Mems};

/// The kernel's distance from a NUMA node to itself.
pub(super) const LOCAL_DISTANCE: u64 = 10;
/// The kernel's default distance between two different NUMA nodes.
pub(super) const REMOTE_DISTANCE: u64 = 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Machine {
    /// The online hardware threads, in hwloc's order.
    pub threads: Vec<Thread>,
    /// The online CPUs that a job may be given.
    pub usable: Cpus,
    pub offline: Cpus,
    pub domains: Vec<Domain>,
    /// The NUMA nodes, sorted by id.
    pub nodes: Vec<MemoryNode>,
    /// The matrix of distances between the NUMA nodes, row by row in the order of `nodes`. It is
    /// empty if the firmware gives no distances.
    pub distances: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Thread {
    pub cpu: u32,
    /// Identifies the thread's core, by the core's lowest CPU number.
    pub core: u32,
    /// Identifies the thread's L3 cache, by the lowest CPU number that shares it. Without an L3
    /// cache, this is the lowest CPU number of the thread's domain.
    pub cache: u32,
    /// An index into `Machine::domains`.
    pub domain: usize,
}

/// The CPUs that belong to one NUMA node. Several nodes can have the same CPUs, as ordinary memory
/// and high-bandwidth memory do. Such nodes form a single domain.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Domain {
    pub cpus: Cpus,
    /// The NUMA nodes of these CPUs, even nodes without memory. Nodes of GPU memory are left out.
    pub nodes: Mems,
    /// If these CPUs have no NUMA node, the nodes of the nearest CPUs that do, such as the other
    /// CPUs of the same socket.
    #[serde(default)]
    pub neighbours: Mems,
}

impl Domain {
    /// The NUMA nodes from which distances are measured for these CPUs.
    pub fn home(&self) -> &Mems {
        if self.nodes.is_empty() {
            &self.neighbours
        } else {
            &self.nodes
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemoryNode {
    pub id: u32,
    /// The node's size, without its pools of huge pages.
    pub bytes: u64,
    /// The bytes in the node's pools of huge pages.
    #[serde(default)]
    pub huge_bytes: u64,
    /// Whether the node has memory, and jobs may use it.
    pub usable: bool,
    pub is_gpu: bool,
}

impl Machine {
    pub fn online(&self) -> Cpus {
        self.threads.iter().map(|thread| thread.cpu).collect()
    }

    /// The CPUs of each core, in hwloc's order.
    pub fn cores(&self) -> impl Iterator<Item = Cpus> {
        let cores = self.threads.chunk_by(|one, next| one.core == next.core);
        cores.map(|core| core.iter().map(|thread| thread.cpu).collect())
    }

    /// Whether any core has several hardware threads.
    pub fn has_smt(&self) -> bool {
        self.threads.iter().any(|thread| thread.core != thread.cpu)
    }

    /// The NUMA nodes that jobs may use, without those of GPU memory.
    pub fn ordinary_nodes(&self) -> impl Iterator<Item = &MemoryNode> {
        self.nodes.iter().filter(|node| node.usable && !node.is_gpu)
    }

    /// The total bytes of the NUMA nodes that jobs may use, without GPU memory.
    pub fn ordinary_memory(&self) -> u64 {
        self.ordinary_nodes().map(|node| node.bytes).sum()
    }

    /// The cores that the hardware sets aside for the operating system, such as the assistant cores
    /// of an A64FX. Such a core is alone in a NUMA node with less than 1 GiB, on a machine that
    /// also has large nodes.
    pub fn system_cpus(&self) -> Cpus {
        const LITTLE: u64 = 1 << 30;
        let bytes = |domain: &Domain| -> u64 {
            let nodes = self
                .nodes
                .iter()
                .filter(|node| domain.nodes.contains(node.id));
            nodes.map(|node| node.bytes).sum()
        };
        let has_large = self
            .domains
            .iter()
            .any(|domain| domain.cpus.len() > 1 && bytes(domain) >= 4 * LITTLE);
        let small = self.domains.iter().filter(|domain| {
            has_large && domain.cpus.len() == 1 && (1..LITTLE).contains(&bytes(domain))
        });
        Cpus::union_of(small.map(|domain| &domain.cpus))
    }

    /// Marks as unusable all CPUs and memory nodes that the jobs' parent cpuset doesn't have.
    pub fn restrict(&mut self, cpus: &Cpus, mems: &Mems) {
        self.usable = self.usable.intersection(cpus);
        for node in &mut self.nodes {
            node.usable &= mems.contains(node.id);
        }
    }

    /// Reduces each NUMA node's size to what can be promised to jobs. `held` is the memory that the
    /// system uses on each node. Another 5% is taken off for the kernel's reserves and the jobs'
    /// page tables.
    pub fn set_aside(&mut self, held: &BTreeMap<u32, u64>) {
        for node in &mut self.nodes {
            node.bytes = (node.bytes - node.bytes / 20)
                .saturating_sub(held.get(&node.id).copied().unwrap_or(0));
        }
    }

    pub fn domains_of<'a>(&'a self, cpus: &'a Cpus) -> impl Iterator<Item = &'a Domain> {
        self.domains
            .iter()
            .filter(|domain| domain.cpus.intersects(cpus))
    }

    /// The memory nodes from which the kernel serves `cpus` first: the usable nodes of these CPUs,
    /// or the nearest for CPUs that have none. `None` if no node is usable.
    pub fn nearest_memory(&self, cpus: &Cpus) -> Option<Mems> {
        let usable: Mems = self.ordinary_nodes().map(|node| node.id).collect();
        let mut near = Mems::default();
        for domain in self.domains_of(cpus) {
            let mut local = domain.nodes.intersection(&usable);
            if local.is_empty() {
                let distance = |&to: &u32| self.least_distance(domain.home(), to);
                local = Mems::single(usable.iter().min_by_key(distance)?);
            }
            near = near.union(&local);
        }
        Some(near)
    }

    /// The part of a job's memory that is on other NUMA nodes than those of its `cpus`, to two decimal
    /// places. `by_node` has the job's bytes on each NUMA node.
    pub fn remote_share(&self, cpus: &Cpus, by_node: &BTreeMap<u32, u64>) -> Option<f64> {
        let (near, all) = (self.nearest_memory(cpus)?, by_node.values().sum::<u64>());
        let remote = by_node.iter().filter(|(node, _)| !near.contains(**node));
        let remote: u64 = remote.map(|(_, bytes)| bytes).sum();
        (all > 0).then(|| (remote as f64 / all as f64 * 100.0).round() / 100.0)
    }

    /// The distance to a memory node from the nearest of `from`. `None` if `from` is empty.
    pub fn least_distance(&self, from: &Mems, to: u32) -> Option<u64> {
        from.iter().map(|node| self.distance(node, to)).min()
    }

    /// The distance between two memory nodes, by their ids.
    pub fn distance(&self, from: u32, to: u32) -> u64 {
        let index = |id| self.nodes.binary_search_by_key(&id, |node| node.id).ok();
        let cell = index(from)
            .zip(index(to))
            .map(|(row, column)| row * self.nodes.len() + column);
        let known = cell.and_then(|cell| self.distances.get(cell).copied());
        known.unwrap_or(if from == to {
            LOCAL_DISTANCE
        } else {
            REMOTE_DISTANCE
        })
    }
}
