//! Every wait has one of these.

use std::{
    thread,
    time::{Duration, Instant},
};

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
