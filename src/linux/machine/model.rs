//! What placement needs to know about a machine.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::sets::{Cpus, Mems};

/// The kernel's distances for a node to itself, and its default between two nodes.
pub(super) const LOCAL_DISTANCE: u64 = 10;
pub(super) const REMOTE_DISTANCE: u64 = 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Machine {
    /// The online hardware threads, in hwloc's order.
    pub threads: Vec<Thread>,
    /// The online CPUs that a job may be given.
    pub usable: Cpus,
    pub offline: Cpus,
    pub domains: Vec<Domain>,
    /// By ascending id.
    pub nodes: Vec<MemoryNode>,
    /// Row by row in the order of `nodes`. Empty if the firmware gives none.
    pub distances: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Thread {
    pub cpu: u32,
    /// The lowest CPU of its core.
    pub core: u32,
    /// The lowest CPU of its L3 cache, or of its domain where there is none.
    pub cache: u32,
    /// An index into `Machine::domains`.
    pub domain: usize,
}

/// The CPUs of one NUMA node. Nodes with the same CPUs, such as DDR and its HBM, are one domain.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Domain {
    pub cpus: Cpus,
    /// The NUMA nodes of these CPUs, with or without memory. GPUs' nodes are left out.
    pub nodes: Mems,
    /// For CPUs that have no node: those of the CPUs that they share most with.
    #[serde(default)]
    pub neighbours: Mems,
}

impl Domain {
    /// What distances from its CPUs are measured from.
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
    /// Without its pools of huge pages.
    pub bytes: u64,
    /// It has memory, and a job may be given it.
    pub usable: bool,
    pub is_gpu: bool,
}

impl Machine {
    pub fn online(&self) -> Cpus {
        self.threads.iter().map(|thread| thread.cpu).collect()
    }

    /// Each with its threads, in hwloc's order.
    pub fn cores(&self) -> impl Iterator<Item = Cpus> {
        let cores = self.threads.chunk_by(|one, next| one.core == next.core);
        cores.map(|core| core.iter().map(|thread| thread.cpu).collect())
    }

    /// In bytes, on the nodes that jobs may use, less those of GPUs.
    pub fn ordinary_memory(&self) -> u64 {
        let ordinary = self.nodes.iter().filter(|node| node.usable && !node.is_gpu);
        ordinary.map(|node| node.bytes).sum()
    }

    /// Cores that are meant for the system, as A64FX's assistant cores: each is alone in a NUMA node
    /// with hardly any memory, beside larger ones.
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

    /// Leaves only what the jobs' parent cpuset has to give.
    pub fn restrict(&mut self, cpus: &Cpus, mems: &Mems) {
        self.usable = self.usable.intersection(cpus);
        for node in &mut self.nodes {
            node.usable &= mems.contains(node.id);
        }
    }

    /// Leaves the memory that jobs can be promised. `held` is what the system has taken on each
    /// node. A twentieth more goes to the kernel's watermarks, and to the jobs' page tables.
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
