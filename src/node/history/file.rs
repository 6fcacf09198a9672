//! This node's history file.

use std::{
    fs::{File, OpenOptions},
    io::{self, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use cpusetctl_linux::text;
use nix::libc::O_NOFOLLOW;

use super::Line;
use crate::sys::files;

pub const DIRECTORY: &str = "/var/log/cpusetctl";
pub(super) const NAME: &str = "history.jsonl";

/// The history file, and the older files that logrotate has made of it.
pub fn paths(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut names = files::names(directory)?;
    names.retain(|name| name.starts_with(NAME));
    names.sort();
    Ok(names.iter().map(|name| directory.join(name)).collect())
}

/// Adds the run to the history file in `directory`.
pub fn append(directory: &Path, run: &Line, mode: u32) -> Result<()> {
    append_line(&directory.join(NAME), &(text::json(run)? + "\n"), mode).map(drop)
}

/// Adds one line. If the write fails, the partial line is removed again. Only one caller at a time may
/// write. `mode` is used if the file has to be made. The file is returned for the caller to flush.
pub(super) fn append_line(path: &Path, line: &str, mode: u32) -> Result<File> {
    let write = || -> io::Result<File> {
        let mut options = OpenOptions::new();
        options
            .read(true)
            .append(true)
            .create(true)
            .mode(mode)
            .custom_flags(O_NOFOLLOW);
        let mut file = options.open(path)?;
        // If the node has crashed in the middle of a line, the new line must not be joined to that
        // rest.
        let (length, mut last) = (file.metadata()?.len(), *b"\n");
        if length > 0 {
            file.read_exact_at(&mut last, length - 1)?;
        }
        let start = if last == *b"\n" { "" } else { "\n" };
        file.write_all(format!("{start}{line}").as_bytes())
            .inspect_err(|_| drop(file.set_len(length)))?;
        Ok(file)
    };
    write().with_context(|| format!("can't add it to {}", path.display()))
}
