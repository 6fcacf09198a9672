//! Whether what `setup` has written is still there, and still acceptable to the mom.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::restrictions::check_restrictions;
use crate::{
    mom_config,
    pbs::MomHome,
    problem::ErrorKind,
    programs::{Programs, word},
    sys::{files, privilege},
};

/// The script in `mom_priv` that the mom calls as its `$node_check_script`.
pub const HEALTH_NAME: &str = "cpusetctl-health";
/// The directory in the mom's home to which `setup` moves the site's own hooks.
pub const SITE: &str = "cpusetctl-site";
/// The last part of the path that `setup` gives as `$job_starter`.
pub const STARTER_LINK: &str = "cpusetctl-starter";
/// A directory with a link to each wired mom's home, so that removing the package can unwire them all.
pub const WIRED: &str = "/var/lib/cpusetctl";
/// A systemd unit without `KillMode=process` kills the jobs when the mom stops, whatever `-p` says.
pub const RESTART: &str = "restart pbs_mom with -p, which keeps its jobs running (under systemd, first mend any fault that doctor finds in its unit)";
const PROLOGUES: [&str; 2] = ["prologue", "prologue.parallel"];

/// As pbs_mom does before it runs one. One that is missing passes.
pub fn check_moms_hook(path: &Path) -> Result<()> {
    match path.metadata() {
        Ok(found) if found.uid() != 0 || found.mode() & 0o522 != 0o500 => Err(ErrorKind::Node
            .error(
                format!(
                    "pbs_mom refuses {}, which has owner {} and mode {:o}",
                    path.display(),
                    found.uid(),
                    found.mode() & 0o7777
                ),
                format!("first check that nobody has changed it, since it runs as root, then chown root {0} && chmod 755 {0}", word(path)),
            )),
        _ => Ok(()),
    }
}

pub fn is_wired(mom: &MomHome) -> bool {
    mom.private().join(HEALTH_NAME).exists()
}

/// All on this host, each under the path that `setup` was given.
pub fn wired_moms() -> impl Iterator<Item = MomHome> {
    let names = files::names(Path::new(WIRED)).unwrap_or_default();
    names
        .into_iter()
        .filter_map(|name| Path::new(WIRED).join(name).read_link().ok())
        .map(MomHome::at)
}

/// What keeps a wired mom from starting jobs, in a few words. A caller that doesn't know which mom
/// it is about gets the answer for all.
pub fn broken_wiring(mom: &MomHome, confines: bool) -> Option<&'static str> {
    let moms = if is_wired(mom) {
        vec![mom.clone()]
    } else {
        wired_moms().collect()
    };
    moms.iter().find_map(|mom| {
        let read = |name| files::read(&mom.private().join(name)).map(Option::unwrap_or_default);
        let lacks_us = |hook| read(hook).is_ok_and(|text| !text.contains("cpusetctl"));
        let config = read("config").unwrap_or_default();
        let directive = |name| mom_config::directive(&config, name).unwrap_or("");
        if !directive("$job_starter").ends_with(STARTER_LINK) {
            // A mom without any line of ours is being set up, or undone.
            let has_our_lines = directive("cpusets").contains("cpusetctl");
            return (confines && has_our_lines)
                .then_some("the job starter that setup wrote has been replaced");
        }
        let is_refused = |hook| check_moms_hook(&mom.private().join(hook)).is_err();
        if PROLOGUES.into_iter().any(is_refused) {
            return Some("a prologue has an owner or mode that pbs_mom refuses");
        }
        // The starter would refuse every job, and Torque takes that for the job's own end.
        if confines && PROLOGUES.into_iter().any(lacks_us) {
            return Some("a prologue that setup wrote has been replaced");
        }
        if confines
            && Programs::find()
                .and_then(|programs| programs.check())
                .is_err()
        {
            return Some("the starter or its helper is missing or has the wrong owner or mode");
        }
        let is_restricted = |programs| check_restrictions(mom, &programs).is_err();
        if confines && Programs::find().is_ok_and(is_restricted) {
            return Some("pbs_mom runs under a restriction that stops jobs or their tasks");
        }
        let is_refused = |hook: &PathBuf| privilege::check_site_script(hook).is_err();
        sites_hooks(mom)
            .unwrap_or_default()
            .iter()
            .any(is_refused)
            .then_some("a hook of the site has the wrong owner or mode")
    })
}

/// Root runs them, and the mom no longer checks who can change them.
pub fn sites_hooks(mom: &MomHome) -> Result<Vec<PathBuf>> {
    let site = mom.path.join(SITE);
    Ok(files::names(&site)?
        .iter()
        .filter(|name| is_hook(name))
        .map(|name| site.join(name))
        .filter(|path| path.exists())
        .collect())
}

pub fn is_hook(name: &str) -> bool {
    let mut parts = name.split('.');
    matches!(parts.next(), Some("prologue" | "epilogue"))
        && !matches!(parts.next(), Some("user" | "precancel"))
}
