//! The environment variables that a job's tasks get. The starter sets them under Torque, and the
//! launch hook under OpenPBS.

use std::path::PathBuf;

use super::Ticket;

/// The directory of the store that holds the jobs' socket directories.
pub const SOCKETS: &str = "sockets";
/// The variables that tell tmux and screen where to keep their sockets.
pub const SOCKET_VARIABLES: [&str; 2] = ["TMUX_TMPDIR", "SCREENDIR"];

impl Ticket {
    /// Returns the name and value of each variable for a task of `job`, whose ticket this is.
    pub fn variables(&self, store: &str, job: &str) -> Vec<(&'static str, String)> {
        let mut variables = Vec::new();
        // CUDA numbers only the GPUs that it can open. So a job with GPUs 2 and 5 gets `0,1`.
        //
        // AMD's and Intel's runtimes need no variable, and their variables do harm. Ray and verl
        // refuse to run with `ROCR_VISIBLE_DEVICES`, and `ZE_AFFINITY_MASK` counts tiles, not cards.
        if let Some(count) = self.gpus {
            let numbers: Vec<_> = (0..count).map(|number| number.to_string()).collect();
            let names = self.gpu_uuids.clone().unwrap_or(numbers.join(","));
            variables.push(("CUDA_VISIBLE_DEVICES", names));
        }
        // A job has a socket directory only if its user had another job on the node at its start.
        let sockets = socket_directory(store, job);
        if sockets.exists() {
            let [for_tmux, for_screen] = SOCKET_VARIABLES;
            // tmux makes a private `tmux-UID` inside its directory. screen makes the very directory
            // that it is given.
            variables.push((for_tmux, sockets.display().to_string()));
            variables.push((for_screen, sockets.join("screen").display().to_string()));
        }
        variables
    }
}

/// Returns the place of a job's own directory for the sockets of tmux and screen.
///
/// The directory is named by the FNV-1a hash of the job's id, because a socket's path can have only
/// 107 bytes and an id can have 240.
pub fn socket_directory(store: &str, job: &str) -> PathBuf {
    let hash = job.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    format!("{store}/{SOCKETS}/{hash:016x}").into()
}
