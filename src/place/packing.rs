//! Chooses among some units of one NUMA node: the fewest L3 caches, whole cores, the tightest fit,
//! the lowest numbers.

use std::{cmp::Reverse, collections::BTreeSet};

use crate::{machine::Machine, sets::Cpus};

/// A free unit, and where its first CPU sits.
#[derive(Clone, Copy)]
pub struct Unit<'a> {
    cpus: &'a Cpus,
    pub cache: u32,
    core: u32,
    /// Another job has a thread of its core.
    pub is_on_busy_core: bool,
}

#[derive(Default)]
pub struct Packing<'a> {
    pub units: Vec<&'a Cpus>,
    /// The caches that the units touch.
    pub caches: BTreeSet<u32>,
    /// How many cores they touch.
    pub cores: usize,
}

/// In the order of `Machine::domains`. The units of one cache, and of one core, are side by side.
/// `busy` are the CPUs of other jobs.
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

/// An odd thread goes to the core with fewest free threads, which keeps whole ones whole.
fn best_cores<'s, 'a>(cache: &'s [Unit<'a>], count: usize) -> Vec<(&'s [Unit<'a>], usize)> {
    fewest_groups(cache.chunk_by(|a, b| a.core == b.core), count, |_, _| 0)
}

/// Takes the largest groups whole, until one can hold the rest. Of those that can, that is the one
/// with the least `cost`, then the smallest, then the first. Returns each with how much it gives.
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
