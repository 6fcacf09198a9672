//! Divides a job's CPUs among its ranks.
//!
//! All ranks get the same number of cores, because a parallel program runs at the pace of its
//! slowest rank. That number is the largest that keeps every rank within one L3 cache and one NUMA
//! node. So some cores can stay idle: 3 ranks on two nodes of 8 cores get 4 cores each.

use std::mem;

use anyhow::Result;
use cpusetctl_linux::{
    machine::Machine,
    problem::ErrorKind,
    sets::{Cpus, Mems},
    text::counted,
};
use itertools::Itertools;

/// How the user wants the CPUs divided.
#[derive(Clone, Copy, Debug)]
pub struct Division {
    /// The number of ranks on this host. It is at least 1.
    pub ranks: usize,
    /// A rank uses all the threads of its cores, and not only the first of each.
    pub smt: bool,
    /// Each rank gets exactly so many CPUs, and not as many as possible.
    pub threads: Option<usize>,
}

/// The job's part of one core.
struct Core {
    /// The hardware threads that the job has of this core.
    cpus: Vec<u32>,
    cache: u32,
    domain: usize,
    /// The job has a GPU on this core's NUMA node.
    is_near_a_gpu: bool,
}

/// The cores of one rank, in the machine's order.
type Share<'a> = Vec<&'a Core>;

/// How far one share may reach.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Reach {
    OneCache,
    /// Caches that are each too small for a share are joined, within a NUMA node.
    OneNode,
    /// A share is any run of cores in one NUMA node, and can split a cache with its neighbour.
    AnywhereInANode,
    /// Caches and NUMA nodes that are each too small for a share are joined.
    SeveralNodes,
    /// A share is any run of cores.
    Anywhere,
}

/// Returns each rank's CPUs, out of the job's `cpus`. Neighbouring ranks are neighbours in the
/// machine. `gpu_nodes` are the NUMA nodes of the job's GPUs.
pub fn divide(
    machine: &Machine,
    cpus: &Cpus,
    gpu_nodes: &Mems,
    division: Division,
) -> Result<Vec<Cpus>> {
    let cores = cores_of(machine, cpus, gpu_nodes);
    if cores.is_empty() {
        return Err(ErrorKind::Node.error(
            format!("hwloc knows none of the CPUs {cpus}"),
            "compare lstopo with Cpus_allowed_list in /proc/self/status",
        ));
    }
    let mut shares = if division.ranks > cores.len() {
        share_cores(&cores, division)
    } else {
        let shares = match division.threads {
            None => largest_shares(&cores, division.ranks),
            Some(threads) => {
                let size = threads.div_ceil(cpus_used_of_a_core(&cores, division.smt));
                with_shortest_reach(&cores, size, division.ranks, Reach::Anywhere)
                    .ok_or_else(|| too_many_threads(&cores, threads, division))?
            }
        };
        let chosen = choose(shares, division.ranks).into_iter();
        chosen.map(|share| cpus_of(&share, division.smt)).collect()
    };
    if let Some(threads) = division.threads {
        if shares.iter().any(|share| share.len() < threads) {
            return Err(too_many_threads(&cores, threads, division));
        }
        shares.iter_mut().for_each(|share| share.truncate(threads));
    }
    Ok(shares.into_iter().map(Cpus::from_iter).collect())
}

/// How many of the job's cores no share has, and how many cores the job has.
pub fn count_idle_cores(machine: &Machine, cpus: &Cpus, shares: &[&Cpus]) -> (usize, usize) {
    let count = |cpus| machine.cores().filter(|core| core.intersects(cpus)).count();
    let used = Cpus::union_of(shares.iter().copied());
    let of_job = count(cpus);
    (of_job - count(&used), of_job)
}

fn cores_of(machine: &Machine, cpus: &Cpus, gpu_nodes: &Mems) -> Vec<Core> {
    let cores = machine.threads.chunk_by(|one, next| one.core == next.core);
    let of_job = cores.map(|threads| Core {
        cpus: (threads.iter().map(|thread| thread.cpu))
            .filter(|&cpu| cpus.contains(cpu))
            .collect(),
        cache: threads[0].cache,
        domain: threads[0].domain,
        is_near_a_gpu: machine.domains[threads[0].domain]
            .home()
            .intersects(gpu_nodes),
    });
    of_job.filter(|core| !core.cpus.is_empty()).collect()
}

/// Returns at least `ranks` shares, as large as they can be.
///
/// A few ranks on a large machine have to reach further than one cache or node, or they would leave
/// most of it idle. So the reach is widened if some cache or node would have no rank in any case,
/// and half of the cores would idle. Ranks that straddle caches then leave no core idle for the sake of
/// a cache. A single rank has the whole job.
fn largest_shares(cores: &[Core], ranks: usize) -> Vec<Share<'_>> {
    let largest_within = |reach| {
        let mut by_size = (1..=cores.len() / ranks).rev();
        (by_size.find_map(|size| with_shortest_reach(cores, size, ranks, reach)))
            .expect("there is a core for each rank")
    };
    let narrow = [
        (Reach::OneCache, cores.chunk_by(share_a_cache).count()),
        (Reach::AnywhereInANode, cores.chunk_by(share_a_node).count()),
    ];
    for (reach, groups) in narrow.into_iter().filter(|_| ranks > 1) {
        let shares = largest_within(reach);
        if ranks >= groups || 2 * ranks * shares[0].len() > cores.len() {
            return shares;
        }
    }
    largest_within(Reach::SeveralNodes)
}

/// Returns at least `ranks` shares of `size` cores, which reach no further than they have to.
/// Returns `None` if even the reach `widest` doesn't give so many.
fn with_shortest_reach(
    cores: &[Core],
    size: usize,
    ranks: usize,
    widest: Reach,
) -> Option<Vec<Share<'_>>> {
    use Reach::*;
    ([OneCache, OneNode, AnywhereInANode, SeveralNodes, Anywhere].into_iter())
        .take_while(|&reach| reach <= widest)
        .map(|reach| cut(cores, size, reach))
        .find(|shares| shares.len() >= ranks)
}

/// Cuts as many shares of `size` cores as `reach` allows, in the machine's order.
fn cut<'a>(cores: &'a [Core], size: usize, reach: Reach) -> Vec<Share<'a>> {
    let into_runs = |cores: &'a [Core]| cores.chunks_exact(size).map(Vec::from_iter).collect();
    let cut_node = |node: &'a [Core]| {
        let join_to = (reach >= Reach::OneNode).then_some(size);
        cut_each(node.chunk_by(share_a_cache), into_runs, join_to)
    };
    // A node's caches are split only if that gives the node another share.
    let fill_node = |node: &'a [Core]| match cut_node(node) {
        shares if shares.len() == node.len() / size => shares,
        _ => into_runs(node),
    };
    let nodes = cores.chunk_by(share_a_node);
    match reach {
        Reach::OneCache | Reach::OneNode => cut_each(nodes, cut_node, None),
        Reach::AnywhereInANode => cut_each(nodes, fill_node, None),
        Reach::SeveralNodes => cut_each(nodes, cut_node, Some(size)),
        Reach::Anywhere => into_runs(cores),
    }
}

/// Cuts each of `groups` by itself. With `join_to`, the groups that are too small for any share are
/// joined into shares of that size. What such a share leaves of its last group stays idle.
fn cut_each<'a>(
    groups: impl Iterator<Item = &'a [Core]>,
    cut: impl Fn(&'a [Core]) -> Vec<Share<'a>>,
    join_to: Option<usize>,
) -> Vec<Share<'a>> {
    let (mut shares, mut joined, mut place_of_joined) = (Vec::new(), Vec::new(), 0);
    for group in groups {
        match (cut(group), join_to) {
            (none, Some(size)) if none.is_empty() => {
                if joined.is_empty() {
                    place_of_joined = shares.len();
                }
                joined.extend(group.iter().take(size - joined.len()));
                if joined.len() == size {
                    shares.insert(place_of_joined, mem::take(&mut joined));
                }
            }
            (own, _) => shares.extend(own),
        }
    }
    shares
}

fn share_a_node(one: &Core, next: &Core) -> bool {
    one.domain == next.domain
}

/// One cache can serve several NUMA nodes. It then counts as a cache of each.
fn share_a_cache(one: &Core, next: &Core) -> bool {
    share_a_node(one, next) && one.cache == next.cache
}

/// Chooses the `count` best of the shares, and keeps their order. Among equals they are spread evenly,
/// so that each rank has as much cache and memory bandwidth as possible.
///
/// A share is better if it keeps within a node or a cache, and then if the job has more threads of
/// its cores. The other cores are the slow ones of a hybrid processor, or are shared with another job.
/// Last, a share is better near one of the job's GPUs.
fn choose(shares: Vec<Share>, count: usize) -> Vec<Share> {
    let merit = |share: &Share| {
        let (first, last) = (share[0], share[share.len() - 1]);
        let threads = share.iter().map(|core| core.cpus.len()).min();
        (
            share_a_node(first, last),
            share_a_cache(first, last),
            threads,
            first.is_near_a_gpu,
        )
    };
    let equals = (0..shares.len()).into_group_map_by(|&index| merit(&shares[index]));
    let mut chosen = Vec::new();
    for (_, indices) in equals.into_iter().sorted().rev() {
        let wanted = indices.len().min(count - chosen.len());
        chosen.extend(spread(indices, wanted));
    }
    chosen.sort();
    chosen
        .into_iter()
        .map(|index| shares[index].clone())
        .collect()
}

/// Takes `count` of the items, at even distances.
fn spread<T: Clone>(items: Vec<T>, count: usize) -> Vec<T> {
    let take = |index: usize| items[index * items.len() / count].clone();
    (0..count).map(take).collect()
}

/// The CPUs that a rank uses of its cores. The first threads of all cores come first.
fn cpus_of(share: &Share, smt: bool) -> Vec<u32> {
    let deepest = share.iter().map(|core| core.cpus.len()).max().unwrap_or(0);
    let at = |depth| share.iter().filter_map(move |core| core.cpus.get(depth));
    let depths = 0..if smt { deepest } else { 1 };
    depths.flat_map(at).copied().collect()
}

/// For more ranks than cores. Each core gets a rank before any gets a second, and each hardware
/// thread gets a rank before any gets a second.
fn share_cores(cores: &[Core], division: Division) -> Vec<Vec<u32>> {
    let threads: usize = cores.iter().map(|core| core.cpus.len()).sum();
    let (rounds, mut left) = (division.ranks / threads, division.ranks % threads);
    let mut ranks_on = cores
        .iter()
        .map(|core| rounds * core.cpus.len())
        .collect_vec();
    let mut depth = 0;
    while left > 0 {
        let with_room = cores.iter().positions(|core| core.cpus.len() > depth);
        let with_room = with_room.collect_vec();
        let count = left.min(with_room.len());
        for core in spread(with_room, count) {
            ranks_on[core] += 1;
        }
        (left, depth) = (left - count, depth + 1);
    }
    let of_core = |(core, ranks): (&Core, usize)| {
        let size = if division.smt {
            core.cpus.len() / ranks
        } else {
            1
        };
        let first_of = |rank| rank * core.cpus.len() / ranks;
        let cpus = |rank| core.cpus[first_of(rank)..][..size.max(1)].to_vec();
        (0..ranks).map(cpus).collect_vec()
    };
    cores.iter().zip(ranks_on).flat_map(of_core).collect()
}

/// How many CPUs a rank can count on in each of its cores.
fn cpus_used_of_a_core(cores: &[Core], smt: bool) -> usize {
    let fewest = cores.iter().map(|core| core.cpus.len()).min();
    fewest.filter(|_| smt).unwrap_or(1)
}

fn too_many_threads(cores: &[Core], threads: usize, division: Division) -> anyhow::Error {
    let ranks = division.ranks;
    let most = |smt| match ranks > cores.len() {
        true => (share_cores(cores, Division { smt, ..division }).iter())
            .fold(usize::MAX, |fewest, share| fewest.min(share.len())),
        false => cores.len() / ranks * cpus_used_of_a_core(cores, smt),
    };
    let (fitting, cores) = (most(division.smt), cores.len());
    let or_smt = if most(true) >= threads {
        ", or add --smt"
    } else {
        ""
    };
    ErrorKind::Input.error(
        format!("--threads {threads} is more than a rank's share, which is {fitting}: the job has {} on this host for {}", counted(cores, "cores"), counted(ranks, "ranks")),
        format!("give --threads {fitting}{or_smt}, or start fewer ranks on each host, or ask for more CPUs"),
    )
}
