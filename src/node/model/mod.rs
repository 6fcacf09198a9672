//! Runs random events through the real `Node`, and checks the promises after each step.
//!
//! | file | holds |
//! |---|---|
//! | `events.rs` | what happens to jobs, and how the mom reacts to a call's result |
//! | `calls.rs` | the calls of `Node`, with the real store in a temporary directory |
//! | `baton.rs` | lets the calls take turns, one step at a time, and kills them |
//! | `promises.rs` | the checks |
//! | `server.rs` | the server and the mom |
//! | `linux/` | the fake cgroups, processes and clock |
//!
//! A call's step ends before it takes the lock, when it waits, when it talks to the server, and when
//! it changes a cgroup. Any event can come between two steps.
//!
//! `MODEL_EVENTS` and `MODEL_SEED` make a longer or another run. A failing test prints its last
//! world's seed and events.

mod baton;
mod calls;
mod events;
pub mod linux;
mod promises;
mod server;

use std::{collections::BTreeMap, env};

use self::events::World;

const DEFAULT_EVENTS: u64 = 24_000;
/// After this many events, the model begins again with an empty node and the next seed.
const EVENTS_IN_A_WORLD: u64 = 1_000;
/// The server's jobs have the numbers from 1 to this. They are few, so that calls often collide.
const JOBS: u32 = 4;
const JOB_BY_HAND: u32 = JOBS + 1;

/// Promises that are kept by doing nothing prove nothing. So each of these has to occur.
const OUTCOMES: [&str; 16] = [
    "started",
    "started with GPUs and a limit",
    "refused",
    "ended",
    "spared",
    "reaped",
    "stuck",
    "suspended",
    "resumed",
    "moved",
    "abandoned",
    "overtaken",
    "created",
    "pushed aside",
    "locked out",
    "killed",
];

fn number_from_environment(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap())
}

#[test]
fn the_promises_hold_after_each_of_many_random_events() {
    let events = number_from_environment("MODEL_EVENTS", DEFAULT_EVENTS);
    let first_seed = number_from_environment("MODEL_SEED", 1);
    let mut counts = BTreeMap::<_, usize>::new();
    for seed in first_seed..first_seed + events.div_ceil(EVENTS_IN_A_WORLD) {
        let mut world = World::new(seed);
        for _ in 0..EVENTS_IN_A_WORLD {
            world.next_event();
        }
        for &outcome in &world.outcomes {
            *counts.entry(outcome).or_default() += 1;
        }
    }
    println!("{counts:?}");
    for outcome in OUTCOMES {
        let is_too_short_to_tell = events < DEFAULT_EVENTS;
        assert!(
            counts.contains_key(outcome) || is_too_short_to_tell,
            "no job or call was {outcome}"
        );
    }
}
