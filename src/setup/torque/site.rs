//! A site's own hooks move to `PBS_HOME/cpusetctl-site`, where ours call them. They keep their
//! names and their depth there, and find links to the rest of `mom_priv` beside them, so that a
//! script that looks at `$0`, and a relative link from one hook to another, work as before.

use std::{
    collections::BTreeSet,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use cpusetctl_moms::programs::word;

use super::{HOOKS, KEPT_CONFIG, SIGNATURE};
use crate::{
    problem::ErrorKind,
    setup::{Change, Entry},
    sys::{files, privilege},
    torque::wiring::{HEALTH_NAME, is_hook},
};

/// `qsub -T TYPE` runs `prologue.TYPE` instead of `prologue`, so those need us too.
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

/// What `files::replace_with` leaves if it is killed.
pub fn is_draft(name: &str) -> bool {
    name.starts_with('.') && name.ends_with(".new")
}

pub fn is_ours(entry: &Entry) -> bool {
    entry
        .content()
        .is_some_and(|content| content.starts_with(SIGNATURE))
}

pub fn keep_sites_hook(path: &Path, kept_at: &Path) -> Result<Vec<Change>> {
    let current = Entry::at(path)?;
    if current == Entry::Absent || is_ours(&current) {
        return Ok(Vec::new());
    }
    // pbs_mom checks who can change a hook, but won't see this one any more.
    if path.exists() {
        privilege::check_site_script(path)?;
    }
    let kept = match &current {
        // Followed as it is, such a link would lead back to one of our hooks.
        Entry::Link(target)
            if target.is_absolute()
                && target.parent() == path.parent()
                && target
                    .file_name()
                    .is_some_and(|name| is_hook(&name.to_string_lossy())) =>
        {
            let cure = format!(
                "ln -sfn {} {}",
                word(Path::new(target.file_name().unwrap_or_default())),
                word(path)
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
    // The site has put a new hook in place of ours, and its older one must not be lost.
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
