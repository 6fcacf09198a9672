//! Notes which process removes a user's leftovers (`leftovers.rs`), so that the user's next job can
//! stop that process. The note outlives the process, which can't remove it once it has given up root.

use std::path::PathBuf;

use anyhow::Result;

use super::{Store, read_link};
use crate::sys::{files, kill, process::Identity, syslog};

const SWEEPERS: &str = "sweepers";

impl Store {
    /// Makes `sweeper` the user's only sweeper. The caller holds the lock.
    pub(crate) fn note_sweeper(&self, uid: u32, sweeper: Identity) -> Result<()> {
        self.stop_sweeper(uid)?;
        self.write_link(&self.sweeper_path(uid), &serde_json::to_string(&sweeper)?)
    }

    /// Kills the user's sweeper, if there is one. There is no need to wait for its exit, because a
    /// process that was sent SIGKILL begins no further system call. The caller holds the lock.
    pub(crate) fn stop_sweeper(&self, uid: u32) -> Result<()> {
        let path = self.sweeper_path(uid);
        let Some(note) = read_link(&path) else {
            return Ok(());
        };
        let noted = serde_json::from_str::<Identity>(&note).ok();
        if let Some(sweeper) = noted.filter(|sweeper| sweeper.is_alive()) {
            kill::kill(sweeper)?;
            syslog::info(&format!(
                "the removal of uid {uid}'s leftovers is put off for a later job"
            ));
        }
        files::remove(&path)
    }

    fn sweeper_path(&self, uid: u32) -> PathBuf {
        self.path(SWEEPERS).join(uid.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::linux::with_kernel;

    #[test]
    fn only_the_noted_process_of_that_user_is_killed() {
        let directory = temp_dir::TempDir::new().unwrap();
        let store = Store::at(directory.path().join("store").to_str().unwrap());
        let [first, second, others, stranger] = [0; 4].map(|_| with_kernel(|it| it.fork(0)));
        let dead_with_strangers_pid = Identity {
            started: stranger.started + 1,
            ..stranger
        };
        for (uid, sweeper) in [
            (7, first),
            (7, second),
            (8, others),
            (9, dead_with_strangers_pid),
        ] {
            store.note_sweeper(uid, sweeper).unwrap();
        }
        assert!(!first.is_alive() && second.is_alive());

        store.stop_sweeper(7).and(store.stop_sweeper(9)).unwrap();
        assert!(!second.is_alive() && others.is_alive() && stranger.is_alive());
    }
}
