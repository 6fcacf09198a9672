//! Gives a job its own directory for the sockets of tmux and screen, if the job's owner has another
//! job on this node.
//!
//! tmux starts new sessions through any server of the user's that it finds. Without this directory,
//! the second job's sessions would run in the first job, and die with it. Nothing but the directory
//! itself records that a job has one.
//!
//! Users can write below the directory, so its contents can't be trusted. Under the lock, the
//! directory is only made, removed while it is empty, or renamed. None of these steps follows a
//! link, or takes longer if the directory is large.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result};
use cpusetctl_linux::ticket;

use super::{DISCARDED, Store};
use crate::{
    JobId,
    sys::{Deadline, child, files, process},
};

/// Anyone may make files in the directory, as in `/tmp`, but only root may list it. tmux and screen
/// each make a private directory inside.
const MODE: u32 = 0o1733;
const TIME_TO_REMOVE: Duration = Duration::from_secs(1);

impl Store {
    pub(super) fn make_socket_directory(&self, id: &JobId) -> Result<()> {
        let path = ticket::socket_directory(&self.root, id.as_str());
        self.in_directory(&path, || files::make_directory(&path))?;
        fs::set_permissions(&path, Permissions::from_mode(MODE))
            .with_context(|| format!("can't open {} to users", path.display()))
    }

    /// Removes the job's directory if it is empty. Otherwise the directory is moved to
    /// `discarded/`.
    pub(super) fn discard_socket_directory(&self, id: &JobId) -> Result<()> {
        let path = ticket::socket_directory(&self.root, id.as_str());
        if files::optional(fs::remove_dir(&path), "remove", &path).is_ok() {
            return Ok(());
        }
        let target = self.path(DISCARDED).join(process::uptime().to_string());
        self.in_directory(&target, || {
            fs::rename(&path, &target).with_context(|| format!("can't move {}", path.display()))
        })
    }

    /// Empties `discarded/`. The caller must not hold the lock. Whatever is left after a second
    /// stays until the next job's end.
    pub(crate) fn remove_discarded_sockets(&self) {
        let directory = self.path(DISCARDED);
        let names = files::names(&directory).unwrap_or_default();
        if names.is_empty() {
            return;
        }
        // `rm` follows no link, and copes with a tree of any depth. As a child process it can also
        // be killed when the time is up.
        let mut remove = Command::new("rm");
        remove.args(["-rf", "--one-file-system"]);
        remove.args(names.iter().map(|name| directory.join(name)));
        let _ = child::run(&mut remove, Deadline::after(TIME_TO_REMOVE));
    }
}
