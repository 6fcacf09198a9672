//! Looks up a user's uid by name.
//!
//! A statically linked glibc can't load NSS modules, such as the one for LDAP. So for a user who
//! isn't in `/etc/passwd`, we run the node's own `getent`.

use std::{path::Path, process::Command};

use anyhow::Result;

use super::{Deadline, child, files};
use crate::problem::ErrorKind;

pub fn uid_of(name: &str, deadline: Deadline) -> Result<u32> {
    let local = files::read(Path::new("/etc/passwd"))?.unwrap_or_default();
    if let Some(entry) = local
        .lines()
        .find(|entry| entry.split(':').next() == Some(name))
        && let Some(uid) = uid_in(entry)
    {
        return Ok(uid);
    }
    let answer = child::run(
        Command::new("getent").args(["passwd", "--", name]),
        deadline,
    )?;
    uid_in(&answer.output).ok_or_else(|| {
        ErrorKind::Input.error(
            format!("this node doesn't know the user \"{name:.80}\""),
            "check the name with getent passwd",
        )
    })
}

fn uid_in(entry: &str) -> Option<u32> {
    entry.split(':').nth(2)?.parse().ok()
}
