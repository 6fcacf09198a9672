//! How often alignment splits a job, beside models of other allocators, and how long it takes.
//!
//! Run it with `cargo bench --bench placement`. It fails if a job is split that need not have been.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use cpusetctl_linux::machine::{self, Machine, SlotKind, SlotMap};
use cpusetctl_linux::sets::Cpus;
use cpusetctl_place::{self as placement, Holder, Layout, Mode, Policy, Request};
use fastrand::Rng;

const STARTS: usize = 10_000;
const SEEDS: u64 = 3;

struct Node {
    machine: Machine,
    map: SlotMap,
    width: usize,
}

type Allocator = fn(&Node, &Cpus, usize) -> Cpus;

impl Node {
    fn new(nodes: usize, width: usize) -> Self {
        let machine = machine::from_description(&format!(
            "pack:{nodes} [numa(memory=64GB)] l3:1 core:{width} pu:1"
        ))
        .unwrap();
        Self {
            map: SlotMap::new(&machine, SlotKind::Os, &Cpus::default()),
            machine,
            width,
        }
    }

    /// The free CPUs of each NUMA node, the emptiest first.
    fn holes(&self, held: &Cpus) -> Vec<Cpus> {
        let mut holes: Vec<_> = self
            .machine
            .domains
            .iter()
            .map(|domain| domain.cpus.without(held))
            .collect();
        holes.sort_by_key(|hole| Reverse(hole.len()));
        holes
    }

    fn place(&self, held: &Cpus, request: &Request) -> Cpus {
        let holder = Holder {
            layout: Layout {
                cpus: held.clone(),
                ..Layout::default()
            },
            ..Holder::default()
        };
        let policy = Policy {
            mode: Mode::Align,
            may_deviate: true,
            mems: placement::MemoryNodes::Local,
            threads: cpusetctl_place::ThreadsPerCore::All,
        };
        placement::place(&self.machine, &self.map, policy, request, &[holder])
            .unwrap()
            .layout
            .cpus
    }
}

fn of_size(size: usize) -> Request {
    Request {
        slots: (0..size as u32).collect(),
        ..Request::default()
    }
}

fn align(node: &Node, held: &Cpus, size: usize) -> Cpus {
    node.place(held, &of_size(size))
}

/// A model of how Torque's server picks `exec_host`.
fn lowest_free(node: &Node, held: &Cpus, size: usize) -> Cpus {
    node.machine
        .usable
        .without(held)
        .iter()
        .take(size)
        .collect()
}

/// A model of Slurm's block rule: the fullest node that fits, else the emptiest first.
fn block(node: &Node, held: &Cpus, size: usize) -> Cpus {
    let holes = node.holes(held);
    match holes
        .iter()
        .filter(|hole| hole.len() >= size)
        .min_by_key(|hole| hole.len())
    {
        Some(hole) => hole.iter().take(size).collect(),
        None => holes.iter().flat_map(Cpus::iter).take(size).collect(),
    }
}

/// Jobs on more NUMA nodes than their size needs, and those on more than the free CPUs forced.
/// Before each start, random jobs end until it fits under `limit`, so every allocator sees the same
/// stream.
fn splits(node: &Node, sizes: &[usize], limit: usize, allocate: Allocator) -> (usize, usize) {
    let (mut split, mut avoidable) = (0, 0);
    for seed in 0..SEEDS {
        let (mut random, mut jobs, mut held) =
            (Rng::with_seed(seed), Vec::<Cpus>::new(), Cpus::default());
        for _ in 0..STARTS {
            let size = sizes[random.usize(..sizes.len())];
            while held.len() + size > limit {
                held = held.without(&jobs.swap_remove(random.usize(..jobs.len())));
            }
            let cpus = allocate(node, &held, size);
            assert!(cpus.len() == size && !cpus.intersects(&held));
            let spanned = node.machine.domains_of(&cpus).count();
            split += usize::from(spanned > size.div_ceil(node.width));
            avoidable += usize::from(
                node.holes(&held)[..spanned - 1]
                    .iter()
                    .map(Cpus::len)
                    .sum::<usize>()
                    >= size,
            );
            held = held.union(&cpus);
            jobs.push(cpus);
        }
    }
    (split, avoidable)
}

/// The slowest of many decisions, each timed as the best of three to leave out the machine's noise.
fn slowest_decision() -> Duration {
    let mut node = Node::new(64, 16);
    let mut random = Rng::with_seed(0);
    node.machine.distances = (0..64 * 64)
        .map(|cell: u64| 10 + (cell / 64).abs_diff(cell % 64).min(22))
        .collect();
    let mut decision = |case: u32| {
        let share = random.f32();
        let held: Cpus = (1..1024).filter(|_| random.f32() < share).collect();
        let most = (1024 - held.len()).min(if case.is_multiple_of(2) { 64 } else { 1024 });
        let near = (0..case % 9).map(|_| random.u32(..64)).collect();
        let request = Request {
            memory: random.u64(..1 << 40),
            near,
            ..of_size(random.usize(1..=most))
        };
        let timed = |_| {
            let start = Instant::now();
            std::hint::black_box(node.place(&held, &request));
            start.elapsed()
        };
        (0..3).map(timed).min().unwrap()
    };
    (0..1000).map(&mut decision).max().unwrap()
}

fn main() {
    println!(
        "Split jobs among {} starts. lowest-free and block are models.\n",
        STARTS as u64 * SEEDS
    );
    println!("node  full to  lowest-free  block  align  align/block  avoidable by align");
    let shapes: [(usize, usize, &[usize]); 3] = [
        (2, 8, &[1, 2, 4, 6, 8, 12]),
        (4, 16, &[1, 2, 4, 8, 12, 16, 24, 32]),
        (8, 16, &[1, 2, 4, 8, 12, 16, 24, 32]),
    ];
    for (nodes, width, sizes) in shapes {
        let node = Node::new(nodes, width);
        for sixteenths in [16, 15] {
            let limit = nodes * width * sixteenths / 16;
            let [(lowest, _), (block, _), (ours, avoidable)] =
                [lowest_free, block, align].map(|allocator| splits(&node, sizes, limit, allocator));
            let ratio = ours as f64 / block as f64;
            println!(
                "{nodes}x{width:<3} {limit:>7}  {lowest:>11}  {block:>5}  {ours:>5}  {ratio:>11.2}  {avoidable:>18}"
            );
            assert_eq!(avoidable, 0);
        }
    }
    println!(
        "\nThe slowest of 1,000 decisions on 1,024 CPUs in 64 NUMA nodes: {:.2?}",
        slowest_decision()
    );
}
