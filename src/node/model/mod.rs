//! Runs random events through the life cycle's decisions, and checks the promises after each.
//!
//! `server.rs` plays the server and the mom. `node.rs` plays the store and the kernel, and
//! `calls.rs` applies the real plans to them. A call is cut into steps wherever the real one lets
//! go of the lock, and any event can come between two steps. `MODEL_EVENTS` and `MODEL_SEED` make a
//! longer or another run.

mod calls;
mod node;
mod server;

use std::collections::BTreeMap;

use fastrand::Rng;

use self::{
    calls::Call,
    node::Node,
    server::{Server, State},
};
use super::{Phase, testing::*};
use crate::{placement::Policy, sets::Cpus};

/// In each world, before a new one is begun.
const EVENTS_IN_A_WORLD: usize = 500;
const JOBS: u32 = 6;

struct World {
    random: Rng,
    server: Server,
    node: Node,
    /// Those that have begun, or that the mom has yet to make.
    calls: Vec<Call>,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let deviating = Policy {
            may_deviate: true,
            ..EXACT
        };
        let (policy, habits) = random
            .choice([
                (EXACT, SLOTS),
                (deviating, SLOTS),
                (ALIGN, SLOTS),
                (ALIGN, COUNTS),
            ])
            .unwrap();
        Self {
            random,
            server: Server::default(),
            node: Node::new(policy, habits),
            calls: Vec::new(),
        }
    }

    fn next_event(&mut self) {
        let Self {
            random,
            server,
            node,
            calls,
        } = self;
        let number = random.u32(1..=JOBS);
        node.tick(random.choice([1, 1, 1, 20_000]).unwrap());
        match random.u8(..100) {
            0..25 => {
                let begins = server.run(number, random.usize(1..4));
                calls.extend(begins.then(|| node.prologue(server, number)));
            }
            25..34 => {
                let epilogue = server
                    .end(number, random.bool())
                    .map(|run| node.epilogue(number, run));
                calls.extend(epilogue.filter(|_| random.u8(..4) > 0));
            }
            34..36 => server.is_silent = random.u8(..3) == 0,
            36 => server.refuses = random.u8(..3) == 0,
            37..41 => calls.extend(node.plan_reconcile(server)),
            41 => node.observes = random.u8(..3) == 0,
            42 => node.lose_ticket(number),
            43 => node.toggle_unkillable(number),
            44..47 => {
                if let Some(state) = server.toggle_suspension(number, node.habits) {
                    node.note_suspension(server, number, state);
                }
            }
            47 if !calls.is_empty() => calls
                .swap_remove(random.usize(..calls.len()))
                .abandon(server),
            _ if !calls.is_empty() => {
                let call = calls.swap_remove(random.usize(..calls.len()));
                calls.extend(node.step(server, call));
            }
            _ => {}
        }
    }

    /// That nothing is killed on a doubt is checked in `Node::kill`.
    fn check_promises(&self) {
        let mut confined: Vec<(u32, &Cpus)> = Vec::new();
        for (&number, job) in &self.server.jobs {
            let local = self.node.get(number);
            if job.state != State::Running || self.node.processes_of(number) != Some(job.run) {
                continue;
            }
            let cpus = &self
                .node
                .limits(number)
                .expect("its processes are in a cgroup")
                .cpus;
            assert_eq!(
                cpus.len(),
                job.slots.len(),
                "job {number} has as many CPUs as it was granted"
            );
            assert_eq!(
                Some(cpus),
                job.shown(self.node.habits).as_ref(),
                "job {number} runs where the server shows it"
            );
            assert!(
                !local.phase().is_over(),
                "job {number} isn't taken for ended"
            );
            for (other, others) in &confined {
                assert!(
                    !cpus.intersects(others),
                    "jobs {number} and {other} share no CPU"
                );
            }
            confined.push((number, cpus));
        }
        for local in self.node.all() {
            let is_whole = local.cgroup.is_some() || local.is_recorded_as_unconfined();
            assert!(
                local.phase() != Phase::Unrecorded && is_whole,
                "nothing is half made: {local:?}"
            );
            assert!(
                !(local.phase().is_over() && local.ticket.is_some()),
                "an ended job starts no task"
            );
        }
    }
}

#[test]
fn the_promises_hold_after_each_of_many_random_events() {
    let number =
        |name, default: usize| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (events, first_seed) = (number("MODEL_EVENTS", 100_000), number("MODEL_SEED", 1));
    let mut outcomes = BTreeMap::<_, usize>::new();
    for seed in (first_seed..).take(events.div_ceil(EVENTS_IN_A_WORLD)) {
        println!("MODEL_SEED={seed}");
        let mut world = World::new(seed as u64);
        for _ in 0..EVENTS_IN_A_WORLD {
            world.next_event();
            world.check_promises();
        }
        for outcome in world.node.outcomes {
            *outcomes.entry(outcome).or_default() += 1;
        }
    }
    println!("{outcomes:?}");
    // Promises that are kept by doing nothing prove nothing.
    for outcome in [
        "started",
        "refused",
        "ended",
        "spared",
        "reaped",
        "stuck",
        "moved",
        "abandoned",
        "renewed",
        "resumed",
    ] {
        assert!(
            events < 100_000 || outcomes.contains_key(outcome),
            "no job was {outcome}"
        );
    }
}
