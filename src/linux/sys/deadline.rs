//! A time limit. Every wait in the program has one.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::problem::ErrorKind;

const RETRY_PAUSE: Duration = Duration::from_millis(500);
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    start: Instant,
    end: Instant,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        let start = Instant::now();
        Self {
            start,
            end: start + limit,
        }
    }

    /// A deadline for one step: after `limit`, and no later than this one.
    pub fn at_most(self, limit: Duration) -> Self {
        Self::after(limit.min(self.left()))
    }

    pub fn left(self) -> Duration {
        self.end.saturating_duration_since(Instant::now())
    }

    pub fn has_passed(self) -> bool {
        self.left().is_zero()
    }

    /// The second half of a start's time is for the steps that can't be left out.
    pub fn is_half_gone(self) -> bool {
        self.left() <= (self.end - self.start) / 2
    }

    /// Repeats `attempt` after a transient error, for up to half the time. Torque requeues a failed
    /// start at once and without limit, so such a fault is better waited out here.
    pub fn retry<T>(self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Err(error)
                    if ErrorKind::of(&error) == ErrorKind::Transient && !self.is_half_gone() =>
                {
                    thread::sleep(RETRY_PAUSE)
                }
                result => return result,
            }
        }
    }

    /// Sleeps between two tries, longer as the wait goes on. False once the time is up.
    pub fn pause(self) -> bool {
        let left = self.left();
        thread::sleep(
            (self.start.elapsed() / 4)
                .clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
                .min(left),
        );
        !left.is_zero()
    }
}
