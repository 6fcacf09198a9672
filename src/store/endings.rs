//! The jobs whose epilogue has just been here. Torque's server goes on showing a job as running until
//! the site's own epilogue is over too, and nothing else would tell that from a job without a cpuset.

use anyhow::Result;

use super::{Store, read_link};
use crate::{pbs::JobId, sys::process};

/// A link whose target has `UPTIME=JOBID` for each, the latest first.
const ENDINGS: &str = "endings";
/// Twice the mom's default limit on an epilogue, in nanoseconds.
const KEPT_FOR: u64 = 600_000_000_000;
/// No link's target is longer.
const MAX_BYTES: usize = 4095;

impl Store {
    pub fn just_ended(&self) -> Vec<JobId> {
        let text = read_link(&self.path(ENDINGS)).unwrap_or_default();
        recent(&text, process::uptime())
            .filter_map(|word| word.split_once('=')?.1.parse().ok())
            .collect()
    }

    /// It needs the lock.
    pub(super) fn note_ending(&self, id: &JobId) -> Result<()> {
        let path = self.path(ENDINGS);
        let earlier = read_link(&path).unwrap_or_default();
        self.write_link(&path, &with_ending(&earlier, id, process::uptime()))
    }
}

fn with_ending(earlier: &str, id: &JobId, now: u64) -> String {
    let mut text = format!("{now}={id}");
    for word in recent(earlier, now) {
        if text.len() + word.len() < MAX_BYTES {
            text.extend([" ", word]);
        }
    }
    text
}

fn recent(text: &str, now: u64) -> impl Iterator<Item = &str> {
    let time = |word: &str| word.split_once('=')?.0.parse().ok();
    text.split(' ')
        .filter(move |word| time(word) >= Some(now.saturating_sub(KEPT_FOR)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_and_torn_endings_are_dropped() {
        let (id, now) = ("3.s".parse().unwrap(), KEPT_FOR + 10);
        assert_eq!(
            with_ending("10=2.s torn 9=1.s", &id, now),
            format!("{now}=3.s 10=2.s")
        );
        assert_eq!(with_ending("", &id, 5), "5=3.s");
    }

    #[test]
    fn a_full_link_loses_the_earliest() {
        let add = |text: String, number: u64| {
            let text = with_ending(&text, &format!("{number}.s").parse().unwrap(), number);
            assert!(text.len() <= MAX_BYTES);
            text
        };
        let text = (1000..2000).fold(String::new(), add);
        assert!(text.starts_with("1999=1999.s 1998=1998.s ") && text.ends_with(" 1659=1659.s"));
    }
}
