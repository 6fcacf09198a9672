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
    /// The CPUs of other jobs. Two jobs on the threads of one core slow each other down.
    pub busy: &'a Cpus,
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
    on_busy_cores: usize,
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
    let by_domain = packing::by_domain(machine, free, wish.busy);
    let candidates = candidates(machine, &by_domain, wish);
    let rank = |(domains, cost): (Vec<usize>, Cost)| {
        let packing = fill(&by_domain, &domains, wish.count);
        let Cost {
            gpu_distance,
            on_busy_cores,
            missing_memory,
            distance,
            free,
        } = cost;
        (
            Rank {
                gpu_distance,
                on_busy_cores,
                missing_memory,
                distance,
                without_memory: domains
                    .iter()
                    .filter(|&&domain| !has_memory(machine, domain, wish))
                    .count(),
                caches: packing.caches.len(),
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
        on_idle_cores: units.iter().filter(|unit| !unit.is_on_busy_core).count(),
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

/// Takes idle cores first. Threads of other jobs' cores follow, and of those first the ones under
/// a cache that the job has by then.
fn fill<'a>(by_domain: &[Vec<Unit<'a>>], domains: &[usize], count: usize) -> Packing<'a> {
    let mut packing = Packing::default();
    let nodes = || domains.iter().map(|&domain| &by_domain[domain][..]);
    take(&mut packing, nodes(), count, |unit| !unit.is_on_busy_core);
    let own_caches = packing.caches.clone();
    for is_own in [true, false] {
        take(&mut packing, nodes(), count, |unit| {
            unit.is_on_busy_core && own_caches.contains(&unit.cache) == is_own
        });
    }
    packing
}

/// Adds units that pass `is_eligible`, until `packing` has `count`. It uses up the nodes with most of
/// them first, which leaves the remainder on a node that other jobs share anyway.
fn take<'n, 'a: 'n>(
    packing: &mut Packing<'a>,
    nodes: impl Iterator<Item = &'n [Unit<'a>]>,
    count: usize,
    is_eligible: impl Fn(&Unit) -> bool,
) {
    if packing.units.len() == count {
        return;
    }
    let eligible = |units: &[Unit<'a>]| Vec::from_iter(units.iter().copied().filter(&is_eligible));
    let mut nodes: Vec<_> = nodes.map(eligible).collect();
    nodes.sort_by_key(|units| Reverse(units.len()));
    for units in nodes {
        packing.add(&units, (count - packing.units.len()).min(units.len()));
    }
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
        Some(other) if best.on_busy_cores != other.on_busy_cores => "most idle cores",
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
