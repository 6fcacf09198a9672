//! Chooses units within one NUMA node. In this order, it prefers the fewest L3 caches, whole cores,
//! the tightest fit and the lowest CPU numbers.

use std::{cmp::Reverse, collections::BTreeSet};

use cpusetctl_linux::{machine::Machine, sets::Cpus};

/// A free unit, with the L3 cache and the core of its first CPU.
#[derive(Clone, Copy)]
pub struct Unit<'a> {
    cpus: &'a Cpus,
    pub cache: u32,
    core: u32,
    /// Whether another job has a thread of the same core.
    pub is_on_busy_core: bool,
}

/// The units that have been chosen for a job so far.
#[derive(Default)]
pub struct Packing<'a> {
    pub units: Vec<&'a Cpus>,
    /// The L3 caches that the units are under.
    pub caches: BTreeSet<u32>,
    /// How many cores the units are on.
    pub cores: usize,
}

/// Sorts the free units into a list for each of `Machine::domains`. Within a list, the units of one
/// cache are side by side, and so are the units of one core. `busy` has the CPUs of other jobs.
pub fn by_domain<'a>(machine: &Machine, free: &[&'a Cpus], busy: &Cpus) -> Vec<Vec<Unit<'a>>> {
    let in_use = machine
        .threads
        .iter()
        .filter(|thread| busy.contains(thread.cpu));
    let busy_cores: Cpus = in_use.map(|thread| thread.core).collect();
    let mut threads: Vec<_> = machine.threads.iter().collect();
    threads.sort_by_key(|thread| thread.cpu);
    let mut domains = vec![Vec::new(); machine.domains.len()];
    for &cpus in free {
        if let Ok(found) = threads.binary_search_by_key(&cpus.first(), |thread| Some(thread.cpu)) {
            let thread = threads[found];
            domains[thread.domain].push(Unit {
                cpus,
                cache: thread.cache,
                core: thread.core,
                is_on_busy_core: busy_cores.contains(thread.core),
            });
        }
    }
    for units in &mut domains {
        units.sort_by_key(|unit| (unit.cache, unit.core, unit.cpus.first()));
    }
    domains
}

impl<'a> Packing<'a> {
    /// Adds the best `count` of one domain's free units.
    pub fn add(&mut self, free: &[Unit<'a>], count: usize) {
        let cores_touched = |cache: &[Unit], count| best_cores(cache, count).len();
        for (cache, count) in fewest_groups(
            free.chunk_by(|a, b| a.cache == b.cache),
            count,
            cores_touched,
        ) {
            self.caches.insert(cache[0].cache);
            for (core, count) in best_cores(cache, count) {
                self.cores += 1;
                self.units
                    .extend(core[..count].iter().map(|unit| unit.cpus));
            }
        }
    }
}

/// The fewest cores under one cache that have `count` free units, each with the number to take from it.
/// A last single thread comes from the core with the fewest free threads, which leaves idle cores whole.
fn best_cores<'s, 'a>(cache: &'s [Unit<'a>], count: usize) -> Vec<(&'s [Unit<'a>], usize)> {
    fewest_groups(cache.chunk_by(|a, b| a.core == b.core), count, |_, _| 0)
}

/// Takes `count` units from as few groups as possible, where a group is a cache or a core. Returns each
/// group that is used, with the number of units to take from it.
///
/// The largest groups are taken whole, until a single group can hold the rest. Among the groups that
/// can, the lowest `cost` wins, then the smallest group, and then the first. For example, 6 units out of
/// groups of 4, 3 and 2 come from the groups of 4 and 2.
fn fewest_groups<'s, 'a>(
    groups: impl Iterator<Item = &'s [Unit<'a>]>,
    mut count: usize,
    cost: impl Fn(&[Unit], usize) -> usize,
) -> Vec<(&'s [Unit<'a>], usize)> {
    let mut groups: Vec<_> = groups.collect();
    groups.sort_by_key(|group| Reverse(group.len()));
    let mut taken = Vec::new();
    while let Some(&largest) = groups
        .get(taken.len())
        .filter(|largest| largest.len() < count)
    {
        taken.push((largest, largest.len()));
        count -= largest.len();
    }
    let large_enough = groups[taken.len()..]
        .iter()
        .filter(|group| count > 0 && group.len() >= count);
    let last = large_enough.min_by_key(|group| (cost(group, count), group.len()));
    taken.extend(last.map(|&group| (group, count)));
    taken
}
