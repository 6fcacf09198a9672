//! Finds the best sets of NUMA nodes for a job, among those of the least size that holds it.
//!
//! 64 nodes have too many subsets to try. So sets grow one node at a time, only in ways that can
//! still reach the job's size, and a limited number of the best go on to the next round. The number
//! of nodes is always the least possible; the rest of the ranking is exact on up to 12 nodes, where
//! the limit is never reached, and close to it on more.

use std::cmp::Reverse;

/// About how many sets one search looks at.
const BUDGET: usize = 12_000;
const EXACT_UP_TO: usize = 12;

/// One domain of the machine.
pub struct Candidate {
    pub free: usize,
    /// How many of the free units are on cores that no other job uses.
    pub on_idle_cores: usize,
    /// The job has CPUs here anyway.
    pub settled: bool,
    /// In bytes.
    pub room: u64,
    pub to_gpus: Vec<u64>,
    /// The distance to each candidate.
    pub to_others: Vec<u64>,
}

/// Lower is better, and an earlier field decides.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    /// From each GPU to the nearest node of the set.
    pub gpu_distance: u64,
    /// How many of the job's units would share a core with another job.
    pub on_busy_cores: usize,
    pub missing_memory: u64,
    /// Between each two nodes of the set.
    pub distance: u64,
    pub free: usize,
}

#[derive(Clone)]
struct Partial {
    is_member: Vec<bool>,
    cost: Cost,
    on_idle_cores: usize,
    room: u64,
    to_gpus: Vec<u64>,
    /// What each node would add to `cost.distance`.
    to_members: Vec<u64>,
    name: Name,
}

/// A key that is the same for one set, in whatever order the set grew: the sum of its indices,
/// which puts low numbers first, and a hash of them.
type Name = (usize, u64);

/// Each set's indices ascend. There is at least one set, as long as all nodes together hold
/// `count`.
pub fn best_sets(nodes: &[Candidate], count: usize, memory: u64) -> Vec<(Vec<usize>, Cost)> {
    let mut start = Partial::empty(nodes, memory);
    for index in (0..nodes.len()).filter(|&index| nodes[index].settled) {
        start = start.with(nodes, index, count, memory);
    }
    let mut largest_first: Vec<_> = (0..nodes.len())
        .filter(|&index| nodes[index].free > 0)
        .collect();
    largest_first.sort_by_key(|&index| Reverse(nodes[index].free));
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
    let width = if nodes.len() <= EXACT_UP_TO {
        usize::MAX
    } else {
        (BUDGET / (rounds * nodes.len()).max(1)).max(2)
    };

    let mut sets = vec![start];
    for round in 1..=rounds {
        // A set that is half grown is asked for half the memory, or room would crowd out nearness.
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
                    name_with(set.name, index),
                    position,
                    index,
                )
            }));
        }
        // A set is reached once from each of its subsets, so this many hold `width` different ones.
        let enough = width.saturating_mul(round.min(sets.len()));
        if enough < steps.len() {
            steps.select_nth_unstable(enough);
            steps.truncate(enough);
        }
        steps.sort_unstable();
        steps.dedup_by_key(|(_, name, ..)| *name);
        sets = steps
            .into_iter()
            .take(width)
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

impl Partial {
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
            name: (0, 0),
        }
    }

    fn others<'a>(&'a self, indices: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
        indices
            .iter()
            .copied()
            .filter(|&index| !self.is_member[index])
    }

    /// How much the next node has to have free, if the largest `later` ones are to complete the
    /// set.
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
            name: name_with(self.name, index),
        }
    }
}

fn name_with((sum, hash): Name, index: usize) -> Name {
    // Any odd constant with well-mixed bits will do; squaring keeps sums of different indices
    // apart.
    let mixed = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (
        sum + index,
        hash.wrapping_add((mixed ^ (mixed >> 29)).wrapping_mul(mixed | 1)),
    )
}
