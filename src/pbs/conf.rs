//! Reads OpenPBS's `pbs.conf`, which says where OpenPBS is installed. The file is in `/etc`, unless
//! the variable `PBS_CONF_FILE` names another file. The clients that we run inherit that variable.

use std::{
    env,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anyhow::{Context, Result};
use cpusetctl_linux::sys::{files, privilege};

const USUAL_FILE: &str = "/etc/pbs.conf";

pub fn file() -> PathBuf {
    env::var_os("PBS_CONF_FILE").map_or(USUAL_FILE.into(), PathBuf::from)
}

/// The file decides which programs are run. So root accepts another file than the usual only if no
/// other user can change it.
pub fn check_trusted() -> Result<()> {
    let file = file();
    if file == Path::new(USUAL_FILE) {
        return Ok(());
    }
    privilege::check_trusted(&file).context("PBS_CONF_FILE")
}

/// Reads a value such as `PBS_HOME` or `PBS_EXEC`. Returns `None` if the file can't be trusted.
pub fn path(name: &str) -> Option<PathBuf> {
    static CONF: OnceLock<Option<String>> = OnceLock::new();
    let conf = CONF.get_or_init(|| check_trusted().and_then(|()| files::read(&file())).ok()?);
    let value = conf
        .as_ref()?
        .lines()
        .rev()
        .find_map(|line| line.trim().strip_prefix(name)?.strip_prefix('='))?;
    Some(value.trim())
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}
