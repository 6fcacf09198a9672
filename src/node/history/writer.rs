//! Every write to the history is made by a child process, because `/var/log` can hang.
//!
//! The children take turns. So on a frozen file system only one of them hangs, and the others give
//! up after a while.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::{
    Node,
    history::{Line, file, readers::HistoryFiles, share},
    store::Turn,
    sys::{Deadline, background::Background, syslog},
};

/// How long a prologue or an epilogue waits for the child.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// How long a child waits for its turn. After that its line is lost.
const LONGEST_QUEUE: Duration = Duration::from_secs(60);

/// Starts a child that adds the run to the history. `uid` is the uid of the run's owner.
pub fn append(node: &Node, run: &Line, uid: Option<u32>) -> Result<Background> {
    Background::start(None, || {
        let written = in_turn(node, LONGEST_QUEUE, |history| history.append(run, uid));
        let is_shared = node.settings.history_dir.is_some();
        let queued = if is_shared {
            share::queue(run, uid)
        } else {
            Ok(())
        };
        if let Err(error) = written.and(queued) {
            syslog::warning(&format!("job {}: {error:#}", run.id));
        }
        share::send_later(node);
    })
}

/// Starts a child that opens or closes the history as `show_other_users` says. The child calls
/// `when_done` if it succeeds.
pub fn arrange(node: &Node, when_done: impl FnOnce()) -> Result<Background> {
    Background::start(None, || {
        match in_turn(node, Duration::ZERO, |history| history.arrange()) {
            Ok(()) => when_done(),
            Err(error) => syslog::warning(&format!("show_other_users has to wait: {error:#}")),
        }
    })
}

fn in_turn(
    node: &Node,
    patience: Duration,
    write: impl FnOnce(&HistoryFiles) -> Result<()>,
) -> Result<()> {
    let turn = node
        .store
        .take_turn(Turn::History, Deadline::after(patience))?;
    let _turn = turn.with_context(|| {
        format!(
            "can't write to {}, where an earlier write is still under way",
            file::DIRECTORY
        )
    })?;
    write(&HistoryFiles {
        directory: file::DIRECTORY.as_ref(),
        is_public: node.settings.show_other_users,
        uid_of: &|name| {
            node.settings
                .uid_of(name, node.settings.start_deadline())
                .ok()
        },
    })
}
