//! What failed starts leave for `health`. None of it needs the lock, which can be the very thing
//! that failed.

use std::{fs, path::PathBuf, time::SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{FAILURES, Store, migration, read_link};
use crate::{sets::Slots, sys::files};

/// The starts that have failed in a row for the node's own reasons.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Failures {
    pub count: u32,
    /// When the last one failed, in nanoseconds since boot.
    pub last: u64,
    /// What it ran into. `None` once `health` has seen that work again.
    pub fault: Option<Fault>,
    /// `health` ran into that fault too, and so can tell when it is mended.
    pub is_understood: bool,
}

/// What a start ran into, with what `health` needs to try the same thing again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// No CPUs were found for a job with those slots.
    Placement { slots: Slots, exclusive: bool },
    /// The server doesn't know the node by that name.
    Name(String),
    /// The server refused to let this node publish a layout.
    Permission,
    /// The clients failed when they were asked about the job with that id.
    Clients(String),
    /// Another mom has jobs here, beside the mom with that home.
    SecondMom(PathBuf),
    /// Anything else: the lock, `/run` or the cgroups.
    Kernel,
}

impl Store {
    pub fn failures(&self) -> Failures {
        match read_link(&self.path(FAILURES)) {
            Some(text) => {
                serde_json::from_str(&text).unwrap_or_else(|_| migration::failures(self, &text))
            }
            None => Failures::default(),
        }
    }

    pub fn note_failures(&self, failures: &Failures) -> Result<()> {
        self.write_link(&self.path(FAILURES), &serde_json::to_string(failures)?)
    }

    pub fn last_failure_time(&self) -> Option<SystemTime> {
        let link = fs::symlink_metadata(self.path(FAILURES)).ok()?;
        link.modified().ok()
    }

    pub fn clear_failures(&self) -> Result<()> {
        files::remove(&self.path(FAILURES))
    }
}
