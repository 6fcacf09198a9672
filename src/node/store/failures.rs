//! The note that failed starts leave for the health check. Writing it doesn't need the lock,
//! because the lock can be the very thing that has failed.

use std::{fs, path::PathBuf, time::SystemTime};

use anyhow::Result;
use cpusetctl_linux::sets::Slots;
use serde::{Deserialize, Serialize};

use super::{FAILURES, Store, migration, read_link};
use crate::sys::files;

/// The starts that have failed in a row for the node's own reasons.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Failures {
    pub count: u32,
    /// When the last start failed, in nanoseconds since boot.
    pub last: u64,
    /// What the last start ran into. `None` once the health check has let the next start through,
    /// and after a first failure that was the server's.
    pub fault: Option<Fault>,
    /// A retry right after the failure ran into the same fault. So a later retry that works proves
    /// that the fault is mended.
    pub was_reproduced: bool,
}

/// What a start ran into, with the details that the health check needs to try the same thing again.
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
    /// Another mom has jobs on this node. The path is the home of the mom whose start failed.
    SecondMom(PathBuf),
    /// The server offers more memory or GPUs than the node has for jobs.
    Offer,
    /// Anything else: the lock, `/run` or the cgroups.
    Kernel,
}

impl Store {
    pub(crate) fn failures(&self) -> Failures {
        match read_link(&self.path(FAILURES)) {
            Some(text) => {
                serde_json::from_str(&text).unwrap_or_else(|_| migration::failures(self, &text))
            }
            None => Failures::default(),
        }
    }

    pub(crate) fn note_failures(&self, failures: &Failures) -> Result<()> {
        self.write_link(&self.path(FAILURES), &serde_json::to_string(failures)?)
    }

    pub(crate) fn last_failure_time(&self) -> Option<SystemTime> {
        let link = fs::symlink_metadata(self.path(FAILURES)).ok()?;
        link.modified().ok()
    }

    pub(crate) fn clear_failures(&self) -> Result<()> {
        files::remove(&self.path(FAILURES))
    }
}
