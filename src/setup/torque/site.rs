//! Moves a site's own hooks to `PBS_HOME/cpusetctl-site`, from where our hooks call them.
//!
//! A moved hook has to work as before, even if it looks at `$0` or is a relative link to another
//! hook. So it keeps its name and its depth below the mom's home, and finds links to the rest of
//! `mom_priv` beside it.

use std::{
    collections::BTreeSet,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use cpusetctl_linux::{
    problem::ErrorKind,
    sys::{files, privilege},
};
use cpusetctl_moms::{
    programs::quoted,
    torque::wiring::{HEALTH_NAME, is_hook},
};

use super::{HOOKS, KEPT_CONFIG, SIGNATURE};
use crate::setup::{Change, Entry};

/// Lists the hooks that `setup` has to write: the usual four, and the site's typed hooks. `qsub -T
/// TYPE` runs `prologue.TYPE` instead of `prologue`, so such a hook has to call us too.
pub fn hook_names(private: &Path) -> Result<BTreeSet<String>> {
    let is_runnable = |name: &String| {
        private
            .join(name)
            .metadata()
            .is_ok_and(|found| found.is_file() && found.mode() & 0o100 != 0)
    };
    let typed = files::names(private)?
        .into_iter()
        .filter(|name| is_hook(name) && is_runnable(name));
    Ok(typed.chain(HOOKS.map(String::from)).collect())
}

/// Whether that is the name of a draft, which `files::replace_with` leaves behind if it is killed.
pub fn is_draft(name: &str) -> bool {
    name.starts_with('.') && name.ends_with(".new")
}

pub fn is_ours(entry: &Entry) -> bool {
    entry
        .content()
        .is_some_and(|content| content.starts_with(SIGNATURE))
}

/// Returns the changes that copy the site's hook from `path` to `kept_at`. There are none if the
/// hook at `path` is ours or missing.
pub fn keep_sites_hook(path: &Path, kept_at: &Path) -> Result<Vec<Change>> {
    let current = Entry::at(path)?;
    if current == Entry::Absent || is_ours(&current) {
        return Ok(Vec::new());
    }
    // pbs_mom checks who can change a hook, but will no longer see this hook. So we check in its
    // place.
    if path.exists() {
        privilege::check_site_script(path)?;
    }
    let kept = match &current {
        // After the move, such a link would still point into `mom_priv`, where our hook now is.
        Entry::Link(target)
            if target.is_absolute()
                && target.parent() == path.parent()
                && target
                    .file_name()
                    .is_some_and(|name| is_hook(&name.to_string_lossy())) =>
        {
            let cure = format!(
                "ln -sfn {} {}",
                quoted(Path::new(target.file_name().unwrap_or_default())),
                quoted(path)
            );
            return Err(ErrorKind::Input.error(
                format!(
                    "{} is an absolute link to another hook, and would call itself",
                    path.display()
                ),
                cure,
            ));
        }
        _ => current,
    };
    // If the site has put a new hook in place of ours, the site's older hook must not be lost.
    let older = Entry::at(kept_at)?;
    let mut changes = Vec::new();
    if older != Entry::Absent && older != kept && !has_copy(kept_at, &older)? {
        changes.extend(
            Change::to(unused_name(kept_at), older)?
                .map(|change| change.noted("the site's older hook")),
        );
    }
    changes.extend(Change::to(kept_at.to_owned(), kept)?.map(|change| {
        change.noted(format!(
            "the site's own {}, which keeps running",
            path.display()
        ))
    }));
    Ok(changes)
}

/// Returns the changes that make a link in `site` to each of the site's other files in `mom_priv`.
pub fn links_to_neighbours(
    private: &Path,
    site: &Path,
    hooks: &BTreeSet<String>,
) -> Result<Vec<Change>> {
    let is_moms = |name: &str| {
        matches!(name, "jobs" | "config" | HEALTH_NAME)
            || name.ends_with(".lock")
            || is_draft(name)
            || name == KEPT_CONFIG
    };
    let mut names = files::names(private)?;
    names.retain(|name| {
        !is_moms(name) && !hooks.contains(name) && site.join(name).symlink_metadata().is_err()
    });
    names
        .iter()
        .filter_map(|name| Change::to(site.join(name), neighbour_link(name)).transpose())
        .collect()
}

pub fn neighbour_link(name: &str) -> Entry {
    Entry::Link(Path::new("../mom_priv").join(name))
}

/// Returns the first free name of `PATH.~1~`, `PATH.~2~` and so on.
pub fn unused_name(path: &Path) -> PathBuf {
    let unused = numbered(path).find(|path| path.symlink_metadata().is_err());
    unused.unwrap_or_default()
}

fn has_copy(path: &Path, entry: &Entry) -> Result<bool> {
    for copy in numbered(path).take_while(|copy| copy.symlink_metadata().is_ok()) {
        if Entry::at(&copy)? == *entry {
            return Ok(true);
        }
    }
    Ok(false)
}

fn numbered(path: &Path) -> impl Iterator<Item = PathBuf> {
    (1..).map(|number: u32| PathBuf::from(format!("{}.~{number}~", path.display())))
}
