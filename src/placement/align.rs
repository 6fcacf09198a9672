//! Chooses among the free units: first the NUMA nodes, and then the caches and cores within them.

use std::cmp::Reverse;

use super::{
    Request,
    memory::Room,
    node_search::{self, Candidate, Cost},
    packing::{self, Packing, Unit},
};
use crate::{
    machine::Machine,
    sets::{Cpus, Mems},
};

pub struct Wish<'a> {
    /// How many of the free units to choose; never more than there are.
    pub count: usize,
    /// CPUs that the job has anyway. Their NUMA nodes cost nothing more.
    pub settled: &'a Cpus,
    pub request: &'a Request,
    pub room: &'a Room,
}

pub struct Choice<'a> {
    /// By ascending CPU.
    pub units: Vec<&'a Cpus>,
    pub why: String,
}

/// The ranking among sets of equally many NUMA nodes. Lower is better, and an earlier field
/// decides.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    gpu_distance: u64,
    missing_memory: u64,
    distance: u64,
    /// How many of the nodes have no memory of their own.
    without_memory: usize,
    caches: usize,
    cores: usize,
    /// The less is free in the chosen nodes, the larger the holes that are left for later jobs.
    free: usize,
    domains: Vec<usize>,
}

pub fn choose<'a>(machine: &Machine, free: &[&'a Cpus], wish: &Wish) -> Choice<'a> {
    let by_domain = packing::by_domain(machine, free);
    let candidates = candidates(machine, &by_domain, wish);
    let rank = |(domains, cost): (Vec<usize>, Cost)| {
        let packing = fill(&by_domain, &domains, wish.count);
        let Cost {
            gpu_distance,
            missing_memory,
            distance,
            free,
        } = cost;
        (
            Rank {
                gpu_distance,
                missing_memory,
                distance,
                without_memory: domains
                    .iter()
                    .filter(|&&domain| !has_memory(machine, domain, wish))
                    .count(),
                caches: packing.caches,
                cores: packing.cores,
                free,
                domains,
            },
            packing,
        )
    };
    let mut ranked: Vec<_> =
        node_search::best_sets(&candidates, wish.count, wish.request.memory.max(1))
            .into_iter()
            .map(rank)
            .collect();
    ranked.sort_by(|a, b| a.0.cmp(&b.0));
    let why = explain(machine, &ranked[0].0, ranked.get(1).map(|(rank, _)| rank));
    let mut units = ranked.swap_remove(0).1.units;
    units.sort();
    Choice { units, why }
}

fn has_memory(machine: &Machine, domain: usize, wish: &Wish) -> bool {
    machine.domains[domain]
        .nodes
        .iter()
        .any(|node| wish.room.contains_key(&node))
}

fn candidates(machine: &Machine, by_domain: &[Vec<Unit>], wish: &Wish) -> Vec<Candidate> {
    // The first of a domain's nodes is the one with its CPUs; any others are memory alone.
    let homes: Vec<_> = machine
        .domains
        .iter()
        .map(|domain| domain.home().first().unwrap_or(u32::MAX))
        .collect();
    let candidate = |(index, units): (usize, &Vec<Unit>)| Candidate {
        free: units.len(),
        settled: machine.domains[index].cpus.intersects(wish.settled),
        // A job that states no memory still needs some, however much others were promised.
        room: if wish.request.memory == 0 {
            has_memory(machine, index, wish).into()
        } else {
            let rooms = machine.domains[index]
                .nodes
                .iter()
                .filter_map(|node| wish.room.get(&node));
            rooms.fold(0, |sum: u64, room| sum.saturating_add(*room))
        },
        to_gpus: wish
            .request
            .near
            .iter()
            .map(|node| machine.distance(homes[index], node))
            .collect(),
        to_others: homes
            .iter()
            .map(|&other| machine.distance(homes[index], other))
            .collect(),
    };
    by_domain.iter().enumerate().map(candidate).collect()
}

/// Uses up the nodes with most free first, which leaves the remainder on a node that other jobs
/// share anyway.
fn fill<'a>(by_domain: &[Vec<Unit<'a>>], domains: &[usize], count: usize) -> Packing<'a> {
    let mut order = domains.to_vec();
    order.sort_by_key(|&domain| Reverse(by_domain[domain].len()));
    let mut packing = Packing::default();
    for domain in order {
        let wanted = (count - packing.units.len()).min(by_domain[domain].len());
        packing.add(&by_domain[domain], wanted);
    }
    packing
}

/// Names the first point of the ranking on which the runner-up lost.
fn explain(machine: &Machine, best: &Rank, second: Option<&Rank>) -> String {
    let nodes: Mems = best
        .domains
        .iter()
        .filter_map(|&domain| machine.domains[domain].home().first())
        .collect();
    let reason = match second {
        None => "no other has room",
        Some(other) if best.gpu_distance != other.gpu_distance => "nearest to its GPUs or vnodes",
        Some(other) if best.missing_memory != other.missing_memory => "most room for its memory",
        Some(other) if best.distance != other.distance => "nearest to each other",
        Some(other) if best.without_memory != other.without_memory => "most local memory",
        Some(other) if best.caches != other.caches => "fewest L3 caches",
        Some(other) if best.cores != other.cores => "most whole cores",
        Some(other) if best.free != other.free => "the tightest fit",
        Some(_) => "the lowest of equally good choices",
    };
    match (best.domains.len(), second) {
        _ if best
            .domains
            .iter()
            .any(|&domain| machine.domains[domain].nodes.is_empty()) =>
        {
            format!("in or beside NUMA node {nodes}: {reason}")
        }
        (1, _) => format!("fits NUMA node {nodes}: {reason}"),
        (count, None) => format!("needs {count} NUMA nodes, {nodes}"),
        (count, Some(_)) => format!("needs {count} NUMA nodes, {nodes}: {reason}"),
    }
}
