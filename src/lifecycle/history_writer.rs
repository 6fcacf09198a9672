//! Every write to the history is made by a child process, because `/var/log` can hang.
//!
//! The children take turns. So on a frozen file system only one of them hangs, and the others give
//! up after a while.

use std::time::Duration;

use anyhow::{Context, Result};

use super::Jobs;
use crate::{
    history::{Run, file, readers::Readers},
    settings::Settings,
    sys::{Deadline, background::Background, syslog},
};

const TURN: &str = "history.lock";
/// How long a hook waits for the child.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// How long a line waits for a disk that is slow.
const LONGEST_QUEUE: Duration = Duration::from_secs(60);

/// `uid` is that of the run's owner.
pub fn append(jobs: &Jobs, settings: &Settings, run: &Run, uid: Option<u32>) -> Result<Background> {
    Background::start(None, || {
        let written = in_turn(jobs, settings, LONGEST_QUEUE, |readers| {
            readers.append(run, uid)
        });
        if let Err(error) = written {
            syslog::warning(&format!("job {}: {error:#}", run.id));
        }
    })
}

/// Has the files' permissions follow `show_other_users`, and calls `when_done` if that works.
pub fn arrange(jobs: &Jobs, settings: &Settings, when_done: impl FnOnce()) -> Result<Background> {
    Background::start(None, || {
        match in_turn(jobs, settings, Duration::ZERO, |readers| readers.arrange()) {
            Ok(()) => when_done(),
            Err(error) => syslog::warning(&format!("show_other_users has to wait: {error:#}")),
        }
    })
}

fn in_turn(
    jobs: &Jobs,
    settings: &Settings,
    patience: Duration,
    write: impl FnOnce(&Readers) -> Result<()>,
) -> Result<()> {
    let turn = jobs.store.take_turn(TURN, Deadline::after(patience))?;
    let _turn = turn.with_context(|| {
        format!(
            "can't write to {}, where an earlier write is still under way",
            file::DIRECTORY
        )
    })?;
    write(&Readers {
        directory: file::DIRECTORY.as_ref(),
        is_public: settings.show_other_users,
        uid_of: &|name| settings.uid_of(name, settings.start_deadline()).ok(),
    })
}
