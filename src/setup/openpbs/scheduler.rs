//! Has OpenPBS's scheduler count GPUs. It counts only the resources in the `resources` line of its
//! config. Without `ngpus` there, it would send a node more jobs than the node has GPUs for.
//!
//! `--undo` leaves the line as it is, as it leaves the resource `ngpus`.

use anyhow::{Context, Result};
use cpusetctl_linux::sys::{files, process};
use cpusetctl_pbs::MomHome;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::setup::{Change, Entry};

/// Changes the default scheduler's config in the server's `home`, and has the scheduler read it.
/// Returns `None` if there is nothing to change.
pub fn count_gpus(home: &MomHome, dry_run: bool) -> Result<Option<Change>> {
    let private = home.path.join("sched_priv");
    let path = private.join("sched_config");
    let Some(path) = files::optional(path.canonicalize(), "find", &path)? else {
        return Ok(None);
    };
    let mut entry = Entry::at(&path)?;
    if let Entry::File { content, .. } = &mut entry {
        *content = with_ngpus(content);
    }
    let change = Change::to(path, entry)?;
    if let Some(change) = change.as_ref().filter(|_| !dry_run) {
        change.apply()?;
        // The lock file outlives the scheduler, so its pid can be another program's by now.
        let lock = files::read(&private.join("sched.lock"))?.unwrap_or_default();
        let is_scheduler = |&pid: &i32| {
            let name = process::executable(pid).and_then(|path| Some(path.file_stem()?.to_owned()));
            name.is_some_and(|name| name == "pbs_sched")
        };
        if let Some(pid) = lock.trim().parse().ok().filter(is_scheduler) {
            kill(Pid::from_raw(pid), Signal::SIGHUP).context("can't send SIGHUP to pbs_sched")?;
        }
    }
    Ok(change)
}

/// Adds `ngpus` to a line such as `resources: "ncpus, mem, host"`.
pub fn with_ngpus(config: &[u8]) -> Vec<u8> {
    let amended = |line: &[u8]| {
        let (key, value) = str::from_utf8(line).ok()?.split_once(':')?;
        let (before, rest) = value
            .split_once('"')
            .filter(|_| key.trim() == "resources")?;
        let (names, after) = rest.split_once('"')?;
        let lacks_it = !names.split(',').any(|name| name.trim() == "ngpus");
        lacks_it.then(|| format!("{key}:{before}\"{names}, ngpus\"{after}").into_bytes())
    };
    let lines = config.split_inclusive(|&byte| byte == b'\n');
    lines
        .flat_map(|line| amended(line).unwrap_or_else(|| line.to_vec()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ngpus_is_added_once_and_only_to_the_line_in_force() {
        let before = b"# \xe9\n#resources: \"ncpus\"\nresources: \"ncpus, mem\"\r\nsort: \"a\"";
        let after =
            b"# \xe9\n#resources: \"ncpus\"\nresources: \"ncpus, mem, ngpus\"\r\nsort: \"a\"";
        assert_eq!(with_ngpus(before), after);
        assert_eq!(with_ngpus(after), after);
    }
}
