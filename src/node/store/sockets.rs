//! A directory for the sockets of tmux and screen, for a job whose user has another job here.
//!
//! tmux starts new sessions through the server that it finds, so they would run in the other job
//! and die with it. The directory itself is the only record that a job has one.
//!
//! Users write below it. So under the lock it is only made, removed while empty, or renamed, none
//! of which follows a link or depends on what it holds.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result};

use super::{DISCARDED, Store};
use crate::{
    JobId,
    sys::{Deadline, child, files, process},
    ticket,
};

/// As in `/tmp`, tmux and screen each make a private directory inside. Nobody needs to list it.
const MODE: u32 = 0o1733;
const TIME_TO_REMOVE: Duration = Duration::from_secs(1);

impl Store {
    pub(super) fn make_socket_directory(&self, id: &JobId) -> Result<()> {
        let path = ticket::socket_directory(&self.root, id.as_str());
        self.in_directory(&path, || files::make_directory(&path))?;
        fs::set_permissions(&path, Permissions::from_mode(MODE))
            .with_context(|| format!("can't open {} to users", path.display()))
    }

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

    /// Call it without the lock. Whatever is left after a second waits for the next job's end.
    pub fn remove_discarded_sockets(&self) {
        let directory = self.path(DISCARDED);
        let names = files::names(&directory).unwrap_or_default();
        if names.is_empty() {
            return;
        }
        // rm follows no link, and copes with any depth. As a child it can be killed in time.
        let mut remove = Command::new("rm");
        remove.args(["-rf", "--one-file-system"]);
        remove.args(names.iter().map(|name| directory.join(name)));
        let _ = child::run(&mut remove, Deadline::after(TIME_TO_REMOVE));
    }
}
