//! OpenPBS's `/etc/pbs.conf`, which says where it is installed.

use std::{
    path::{Path, PathBuf},
    sync::OnceLock,
};

use crate::sys::files;

/// `PBS_HOME` or `PBS_EXEC`.
pub fn path(name: &str) -> Option<PathBuf> {
    static CONF: OnceLock<Option<String>> = OnceLock::new();
    let conf = CONF.get_or_init(|| files::read(Path::new("/etc/pbs.conf")).ok()?);
    let value = conf
        .as_ref()?
        .lines()
        .rev()
        .find_map(|line| line.trim().strip_prefix(name)?.strip_prefix('='))?;
    Some(value.trim().into())
}
