//! What a job's tasks need besides their cpuset. The starter shares this file.
//!
//! It is a link like the ticket, which has no room for more fields. It comes before the ticket and
//! goes before it, so notes without a ticket show that the ticket was lost.

use std::{fs, path::PathBuf};

use crate::ticket::{self, TASK_NOTES};

/// `- SHELL MOUNT… [gpus=COUNT]`, with `-` for a number that is absent. The first word is ignored.
#[derive(Clone, Debug, Default)]
pub struct TaskNotes {
    /// The mom's fork that becomes the job's shell, or 0 if that isn't here. `None` if there was no
    /// telling.
    pub shell: Option<i32>,
    /// On v1, the other hierarchies that a task has to join.
    pub other_mounts: Vec<PathBuf>,
    /// How many GPUs the job has, if the others are hidden.
    pub gpus: Option<usize>,
}

impl TaskNotes {
    /// `job` must be a checked id.
    pub fn read(store: &str, job: &str) -> Option<Self> {
        let target = fs::read_link(format!("{store}/{TASK_NOTES}/{job}")).ok()?;
        let text = target.to_str()?;
        let mut fields = text.split(' ');
        Some(Self {
            shell: fields.nth(1)?.parse().ok(),
            other_mounts: ticket::other_mounts(text).map(PathBuf::from).collect(),
            gpus: fields.find_map(|field| field.strip_prefix("gpus=")?.parse().ok()),
        })
    }

    /// Programs count only the GPUs that they can open, so a job's own are the first ones.
    ///
    /// AMD's and Intel's runtimes need no variable, and theirs do harm. Ray and verl refuse to run
    /// with `ROCR_VISIBLE_DEVICES`, and `ZE_AFFINITY_MASK` counts tiles instead of cards.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        let numbers = |count| Vec::from_iter((0..count).map(|number: usize| number.to_string()));
        let list = self.gpus.map(|count| numbers(count).join(","));
        list.map(|list| ("CUDA_VISIBLE_DEVICES", list)).into_iter()
    }
}
