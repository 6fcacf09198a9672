//! Chooses the best of the free units for a job.
//!
//! `node_search` proposes sets of NUMA nodes that are as small as the job allows. `packing` fits the
//! job into the caches and cores of each set. `Rank` then decides between the sets.

use std::cmp::Reverse;

use cpusetctl_linux::{
    machine::Machine,
    sets::{Cpus, Mems},
};

use super::{
    Request,
    memory::Room,
    node_search::{self, Candidate, Cost},
    packing::{self, Packing, Unit},
};

/// What the job needs, and what the other jobs have.
pub struct Needs<'a> {
    /// How many units to choose. The caller has checked that so many are free.
    pub count: usize,
    /// The CPUs that the job's other slots have got. The job is on their NUMA nodes in any case.
    pub already_placed: &'a Cpus,
    /// The CPUs of other jobs. Two jobs on the threads of one core slow each other down.
    pub busy: &'a Cpus,
    pub request: &'a Request,
    /// The memory that is left on each node.
    pub room: &'a Room,
}

pub struct Choice<'a> {
    /// The chosen units, in the order of their CPU numbers.
    pub units: Vec<&'a Cpus>,
    pub why: String,
}

/// How good a set of NUMA nodes is, compared with other sets of the same size. Lower is better. The
/// fields are compared in their order, so a later field only breaks a tie. `Cost` explains the first four.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    gpu_distance: u64,
    on_busy_cores: usize,
    missing_memory: u64,
    distance: u64,
    /// How many of the nodes have no memory of their own.
    without_memory: usize,
    /// How many L3 caches the job would be spread over.
    caches: usize,
    /// How many cores the job would be spread over.
    cores: usize,
    /// How many units are free in these nodes. The tightest fit leaves the emptier nodes to later jobs.
    free: usize,
    /// The set itself. Among equally good sets, the one with the lowest numbers wins.
    domains: Vec<usize>,
}

pub fn choose<'a>(machine: &Machine, free: &[&'a Cpus], needs: &Needs) -> Choice<'a> {
    let by_domain = packing::by_domain(machine, free, needs.busy);
    let candidates = candidates(machine, &by_domain, needs);
    let rank = |(domains, cost): (Vec<usize>, Cost)| {
        let packing = pack(&by_domain, &domains, needs.count);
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
                    .filter(|&&domain| !has_memory(machine, domain, needs))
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
        node_search::best_sets(&candidates, needs.count, needs.request.memory.max(1))
            .into_iter()
            .map(rank)
            .collect();
    ranked.sort_by(|a, b| a.0.cmp(&b.0));
    let why = explain(machine, &ranked[0].0, ranked.get(1).map(|(rank, _)| rank));
    let mut units = ranked.swap_remove(0).1.units;
    units.sort();
    Choice { units, why }
}

fn has_memory(machine: &Machine, domain: usize, needs: &Needs) -> bool {
    machine.domains[domain]
        .nodes
        .iter()
        .any(|node| needs.room.contains_key(&node))
}

/// Describes each domain for `node_search`.
fn candidates(machine: &Machine, by_domain: &[Vec<Unit>], needs: &Needs) -> Vec<Candidate> {
    // Distances are measured from a domain's first node, which has the CPUs. Its other nodes have only memory.
    let homes: Vec<_> = machine
        .domains
        .iter()
        .map(|domain| domain.home().first().unwrap_or(u32::MAX))
        .collect();
    let candidate = |(index, units): (usize, &Vec<Unit>)| Candidate {
        free: units.len(),
        on_idle_cores: units.iter().filter(|unit| !unit.is_on_busy_core).count(),
        already_placed: machine.domains[index].cpus.intersects(needs.already_placed),
        // A job that asks for no memory still needs some. The search takes it to need 1 byte, and any
        // domain with memory has room for that, however much other jobs were promised.
        room: if needs.request.memory == 0 {
            has_memory(machine, index, needs).into()
        } else {
            let rooms = machine.domains[index]
                .nodes
                .iter()
                .filter_map(|node| needs.room.get(&node));
            rooms.fold(0, |sum: u64, room| sum.saturating_add(*room))
        },
        to_gpus: needs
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

/// Picks `count` units from `domains`. Units on idle cores come first. If those are too few, the job
/// gets threads of cores that other jobs use, and first of those under a cache that it already has.
fn pack<'a>(by_domain: &[Vec<Unit<'a>>], domains: &[usize], count: usize) -> Packing<'a> {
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

/// Adds units that pass `is_eligible`, until `packing` has `count` units. The nodes with the most such
/// units are used up first. So the node that the job takes only a part of is one that other jobs use anyway.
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

/// Says which nodes were chosen and why. The reason is the first field of `Rank` in which the best set
/// beats the second best.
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
