//! What failed starts leave for `health`. None of it needs the lock, which can be the very thing
//! that failed.

use std::{fs, time::SystemTime};

use anyhow::Result;

use super::{Store, read_link};
use crate::sys::files;

/// A link whose target says what the last failed start ran into.
const FAULT: &str = "fault";
/// A link whose target has the fields of [`Failures`].
const FAILURES: &str = "failures";

/// The starts that have failed in a row for the node's own reasons.
#[derive(Clone, Copy, Default)]
pub struct Failures {
    pub count: u32,
    /// The uptime at the last one.
    pub last: u64,
    /// `health` ran into the last one's fault too, and so can tell when it is mended.
    pub is_understood: bool,
}

impl Store {
    pub fn note_fault(&self, note: &str) -> Result<()> {
        self.write_link(&self.path(FAULT), note)
    }

    pub fn noted_fault(&self) -> Option<String> {
        read_link(&self.path(FAULT))
    }

    pub fn clear_fault(&self) -> Result<()> {
        files::remove(&self.path(FAULT))
    }

    pub fn failures(&self) -> Failures {
        let text = read_link(&self.path(FAILURES)).unwrap_or_default();
        let mut fields = text.split(' ').map(|field| field.parse().unwrap_or(0));
        let mut next = || fields.next().unwrap_or(0);
        Failures {
            count: next() as u32,
            last: next(),
            is_understood: next() == 1,
        }
    }

    pub fn note_failures(&self, failures: Failures) -> Result<()> {
        let Failures {
            count,
            last,
            is_understood,
        } = failures;
        self.write_link(
            &self.path(FAILURES),
            &format!("{count} {last} {}", u8::from(is_understood)),
        )
    }

    pub fn last_failure_time(&self) -> Option<SystemTime> {
        fs::symlink_metadata(self.path(FAILURES))
            .ok()?
            .modified()
            .ok()
    }

    pub fn clear_failures(&self) -> Result<()> {
        files::remove(&self.path(FAILURES))
    }
}
