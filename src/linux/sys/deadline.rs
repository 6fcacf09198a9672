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

    /// A deadline for one step of the work. It ends after `limit`, or at this deadline if that is
    /// sooner.
    pub fn at_most(self, limit: Duration) -> Self {
        Self::after(limit.min(self.left()))
    }

    pub fn left(self) -> Duration {
        self.end.saturating_duration_since(Instant::now())
    }

    pub fn has_passed(self) -> bool {
        self.left().is_zero()
    }

    /// Whether half of the time is used up. A start keeps the second half for the steps that it
    /// can't leave out.
    pub fn is_half_gone(self) -> bool {
        self.left() <= (self.end - self.start) / 2
    }

    /// Repeats `attempt` after a transient error, for up to half of the time. Waiting here is
    /// better than failing, because Torque requeues a failed start at once, and does so again and
    /// again.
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

    /// Sleeps between two tries. The pauses get longer as the wait goes on. Returns false if the
    /// time was already up.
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
