//! What a job's tasks need besides their cpuset. The starter shares this file.
//!
//! It is a link like the ticket, which has no room for more fields. It comes before the ticket and
//! goes before it, so notes without a ticket show that the ticket was lost.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::ticket::{self, TASK_NOTES};

/// The directory in the store that holds the jobs' socket directories.
pub const SOCKETS: &str = "sockets";
/// Where tmux and screen keep their sockets. A value that the user has set for either stays.
pub const SOCKET_VARIABLES: [&str; 2] = ["TMUX_TMPDIR", "SCREENDIR"];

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
    /// The job's own directory for tmux and screen. The link doesn't name it: a job has one if
    /// `socket_directory` exists.
    pub sockets: Option<PathBuf>,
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
            sockets: Some(socket_directory(store, job)).filter(|path| path.exists()),
        })
    }

    /// Programs count only the GPUs that they can open, so a job's own are the first ones.
    ///
    /// AMD's and Intel's runtimes need no variable, and theirs do harm. Ray and verl refuse to run
    /// with `ROCR_VISIBLE_DEVICES`, and `ZE_AFFINITY_MASK` counts tiles instead of cards.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        let numbers = |count| Vec::from_iter((0..count).map(|number: usize| number.to_string()));
        let list = self.gpus.map(|count| numbers(count).join(","));
        // tmux adds `tmux-UID` by itself. screen makes the very directory that it is given.
        let sockets = self.sockets.as_deref().map(Path::display);
        let values = sockets.map(|path| [path.to_string(), format!("{path}/screen")]);
        let for_gpus = list.map(|list| ("CUDA_VISIBLE_DEVICES", list));
        let for_sockets = SOCKET_VARIABLES
            .into_iter()
            .zip(values.into_iter().flatten());
        for_gpus.into_iter().chain(for_sockets)
    }
}

/// A socket's path can have only 107 bytes, and a job's id 240. So the name is the id's FNV-1a hash.
pub fn socket_directory(store: &str, job: &str) -> PathBuf {
    let hash = job.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    format!("{store}/{SOCKETS}/{hash:016x}").into()
}
