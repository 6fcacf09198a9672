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
        self.endings().into_iter().map(|(_, id)| id).collect()
    }

    /// It needs the lock.
    pub(super) fn note_ending(&self, id: &JobId) -> Result<()> {
        let mut text = format!("{}={id}", process::uptime());
        for (time, id) in self.endings() {
            let word = format!(" {time}={id}");
            if text.len() + word.len() <= MAX_BYTES {
                text += &word;
            }
        }
        self.write_link(&self.path(ENDINGS), &text)
    }

    fn endings(&self) -> Vec<(u64, JobId)> {
        let text = read_link(&self.path(ENDINGS)).unwrap_or_default();
        let since = process::uptime().saturating_sub(KEPT_FOR);
        let entries = text.split(' ').filter_map(|word| {
            let (time, id) = word.split_once('=')?;
            Some((time.parse().ok()?, id.parse().ok()?))
        });
        entries.filter(|&(time, _)| time >= since).collect()
    }
}
