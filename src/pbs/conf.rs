//! OpenPBS's `pbs.conf`, which says where it is installed. The file is in `/etc`, unless the variable
//! `PBS_CONF_FILE` names another. The clients that we run inherit that variable.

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

/// The file decides which programs are run, so root takes another one only if it is root's alone.
pub fn check_trusted() -> Result<()> {
    let file = file();
    if file == Path::new(USUAL_FILE) {
        return Ok(());
    }
    privilege::check_trusted(&file).context("PBS_CONF_FILE")
}

/// A value such as `PBS_HOME` or `PBS_EXEC`. A file that can't be trusted has none.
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
