//! Finds the best sets of NUMA nodes for a job, among the sets with the fewest nodes that can hold it.
//!
//! A machine with 64 nodes has too many subsets to try them all, so this is a beam search. Each round
//! adds one node to each set, in every way that still lets the set reach the job's size. Only the best
//! of the resulting sets go on to the next round.
//!
//! The number of nodes is always the least possible. On up to 12 nodes no set is dropped, so the best
//! set is always found. On larger machines the result is close to the best.

use std::cmp::Reverse;

/// About how many sets one search looks at.
const BUDGET: usize = 12_000;
/// On a machine with at most this many nodes, the search ignores `BUDGET` and keeps every set.
const EXACT_UP_TO: usize = 12;

/// One NUMA node that the job could be placed on.
pub struct Candidate {
    /// How many units are free here.
    pub free: usize,
    /// How many of the free units are on cores that no other job uses.
    pub on_idle_cores: usize,
    /// Whether the job already has CPUs here. Such a node is in every set.
    pub already_placed: bool,
    /// The bytes of memory here that no job has asked for.
    pub room: u64,
    /// The distance to each of the nodes that the job should be near, such as those of its GPUs.
    pub to_gpus: Vec<u64>,
    /// The distance to each candidate.
    pub to_others: Vec<u64>,
}

/// How good a set of nodes is. Lower is better. The fields are compared in their order, so a later
/// field only breaks a tie.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    /// The sum of the distances from each GPU to the nearest node of the set.
    pub gpu_distance: u64,
    /// How many of the job's units would share a core with another job.
    pub on_busy_cores: usize,
    /// The bytes of the job's request that the set has no room for.
    pub missing_memory: u64,
    /// The sum of the distances between every two nodes of the set.
    pub distance: u64,
    /// How many units are free in the set.
    pub free: usize,
}

/// A set of nodes that is still growing, with the totals that its cost is worked out from.
#[derive(Clone)]
struct NodeSet {
    is_member: Vec<bool>,
    cost: Cost,
    on_idle_cores: usize,
    room: u64,
    /// The distance from each GPU to the nearest member.
    to_gpus: Vec<u64>,
    /// What each node would add to `cost.distance`.
    to_members: Vec<u64>,
    key: SetKey,
}

/// Identifies a set, whatever the order in which its nodes were added. The first part is the sum of
/// the nodes' indices, which sorts sets of low-numbered nodes first. The second is a hash of the indices.
type SetKey = (usize, u64);

/// The best sets for a job of `count` units and `memory` bytes. Each set is a list of ascending indices
/// into `nodes`. There is at least one set, provided that all nodes together have `count` free units.
pub fn best_sets(nodes: &[Candidate], count: usize, memory: u64) -> Vec<(Vec<usize>, Cost)> {
    let mut start = NodeSet::empty(nodes, memory);
    for index in (0..nodes.len()).filter(|&index| nodes[index].already_placed) {
        start = start.with(nodes, index, count, memory);
    }
    let mut largest_first: Vec<_> = (0..nodes.len())
        .filter(|&index| nodes[index].free > 0)
        .collect();
    largest_first.sort_by_key(|&index| Reverse(nodes[index].free));
    // Taking the largest nodes first tells how few nodes can hold the job. Each round adds one node.
    let mut reached = start.cost.free;
    let is_still_needed = |&index: &usize| {
        let before = reached;
        reached += nodes[index].free;
        before < count
    };
    let rounds = start
        .others(&largest_first)
        .take_while(is_still_needed)
        .count();
    let sets_to_keep = if nodes.len() <= EXACT_UP_TO {
        usize::MAX
    } else {
        (BUDGET / (rounds * nodes.len()).max(1)).max(2)
    };

    let mut sets = vec![start];
    for round in 1..=rounds {
        // A half-grown set has to have room for only half the memory. If it were measured against the
        // whole request, the early rounds would keep the roomiest nodes and drop those near each other.
        let memory = (u128::from(memory) * round as u128 / rounds as u128) as u64;
        let mut steps = Vec::new();
        for (position, set) in sets.iter().enumerate() {
            let least = set.least_useful_size(nodes, &largest_first, rounds - round, count);
            let useful = set
                .others(&largest_first)
                .take_while(|&index| nodes[index].free >= least);
            steps.extend(useful.map(|index| {
                (
                    set.cost_with(nodes, index, count, memory),
                    key_with(set.key, index),
                    position,
                    index,
                )
            }));
        }
        // The same set can be reached from several sets of the last round, but from at most `round` of
        // them. So this many steps lead to at least `sets_to_keep` different sets.
        let enough = sets_to_keep.saturating_mul(round.min(sets.len()));
        if enough < steps.len() {
            steps.select_nth_unstable(enough);
            steps.truncate(enough);
        }
        steps.sort_unstable();
        steps.dedup_by_key(|(_, key, ..)| *key);
        sets = steps
            .into_iter()
            .take(sets_to_keep)
            .map(|(.., position, index)| sets[position].with(nodes, index, count, memory))
            .collect();
    }
    sets.iter()
        .map(|set| {
            (
                (0..nodes.len())
                    .filter(|&index| set.is_member[index])
                    .collect(),
                set.cost,
            )
        })
        .collect()
}

impl NodeSet {
    fn empty(nodes: &[Candidate], memory: u64) -> Self {
        Self {
            is_member: vec![false; nodes.len()],
            cost: Cost {
                missing_memory: memory,
                ..Cost::default()
            },
            on_idle_cores: 0,
            room: 0,
            to_gpus: vec![u64::MAX; nodes.first().map_or(0, |node| node.to_gpus.len())],
            to_members: vec![0; nodes.len()],
            key: (0, 0),
        }
    }

    /// Those of `indices` that are not in this set.
    fn others<'a>(&'a self, indices: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
        indices
            .iter()
            .copied()
            .filter(|&index| !self.is_member[index])
    }

    /// How many free units the next node needs for the set to reach `count`, if the `later` nodes that
    /// are added after it are the largest there are.
    fn least_useful_size(
        &self,
        nodes: &[Candidate],
        largest_first: &[usize],
        later: usize,
        count: usize,
    ) -> usize {
        let from_later: usize = self
            .others(largest_first)
            .take(later)
            .map(|index| nodes[index].free)
            .sum();
        count.saturating_sub(self.cost.free + from_later)
    }

    /// The cost that this set would have with the node `index` added.
    fn cost_with(&self, nodes: &[Candidate], index: usize, count: usize, memory: u64) -> Cost {
        let node = &nodes[index];
        Cost {
            gpu_distance: self
                .to_gpus
                .iter()
                .zip(&node.to_gpus)
                .map(|(old, new)| old.min(new))
                .sum(),
            on_busy_cores: count
                .min(self.cost.free + node.free)
                .saturating_sub(self.on_idle_cores + node.on_idle_cores),
            missing_memory: memory.saturating_sub(self.room.saturating_add(node.room)),
            distance: self.cost.distance + self.to_members[index],
            free: self.cost.free + node.free,
        }
    }

    fn with(&self, nodes: &[Candidate], index: usize, count: usize, memory: u64) -> Self {
        let node = &nodes[index];
        let mut is_member = self.is_member.clone();
        is_member[index] = true;
        let there_and_back = |other: usize| node.to_others[other] + nodes[other].to_others[index];
        Self {
            is_member,
            cost: self.cost_with(nodes, index, count, memory),
            on_idle_cores: self.on_idle_cores + node.on_idle_cores,
            room: self.room.saturating_add(node.room),
            to_gpus: self
                .to_gpus
                .iter()
                .zip(&node.to_gpus)
                .map(|(old, new)| *old.min(new))
                .collect(),
            to_members: (0..nodes.len())
                .map(|other| self.to_members[other] + there_and_back(other))
                .collect(),
            key: key_with(self.key, index),
        }
    }
}

fn key_with((sum, hash): SetKey, index: usize) -> SetKey {
    // Any odd constant with well-mixed bits will do. The second multiplication makes the hash non-linear.
    // Without that, sets with the same sum, such as {0, 3} and {1, 2}, could get the same hash.
    let mixed = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (
        sum + index,
        hash.wrapping_add((mixed ^ (mixed >> 29)).wrapping_mul(mixed | 1)),
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_set_of_an_exact_search_has_its_own_key() {
        let key_of = |bits: usize| {
            let members = (0..EXACT_UP_TO).filter(|index| bits >> index & 1 == 1);
            members.fold((0, 0), key_with)
        };
        let keys: BTreeSet<_> = (0..1 << EXACT_UP_TO).map(key_of).collect();
        assert_eq!(keys.len(), 1 << EXACT_UP_TO);
    }
}
