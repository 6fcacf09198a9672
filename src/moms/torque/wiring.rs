//! Checks that the files which `setup` gave a Torque mom are still there, and that the mom still
//! accepts them. `health` asks this. The code that writes the files is in `src/setup/torque`.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use cpusetctl_linux::{
    problem::ErrorKind,
    sys::{files, privilege},
};
use cpusetctl_pbs::MomHome;

use super::restrictions::check_restrictions;
use crate::{
    mom_config,
    programs::{Programs, quoted},
};

/// The script in `mom_priv` that the mom calls as its `$node_check_script`.
pub const HEALTH_NAME: &str = "cpusetctl-health";
/// The directory in the mom's home to which `setup` moves the site's own hooks.
pub const SITE: &str = "cpusetctl-site";
/// The last part of the path that `setup` gives as `$job_starter`.
pub const STARTER_LINK: &str = "cpusetctl-starter";
/// A directory with a link to each wired mom's home, so that removing the package can unwire them all.
pub const WIRED: &str = "/var/lib/cpusetctl";
/// A cure for messages. It mentions the unit because a systemd unit without `KillMode=process`
/// kills the jobs when the mom stops, even with `-p`.
pub const RESTART: &str = "restart pbs_mom with -p, which keeps its jobs running (under systemd, first mend any fault that doctor finds in its unit)";
const PROLOGUES: [&str; 2] = ["prologue", "prologue.parallel"];

/// Checks a hook's owner and mode, as pbs_mom does before it runs the hook. A missing hook passes.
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
                format!("first check that nobody has changed it, since it runs as root, then chown root {0} && chmod 755 {0}", quoted(path)),
            )),
        _ => Ok(()),
    }
}

pub fn is_wired(mom: &MomHome) -> bool {
    mom.private().join(HEALTH_NAME).exists()
}

/// Lists the wired moms on this host, each under the path that `setup` was given.
pub fn wired_moms() -> impl Iterator<Item = MomHome> {
    let names = files::names(Path::new(WIRED)).unwrap_or_default();
    names
        .into_iter()
        .filter_map(|name| Path::new(WIRED).join(name).read_link().ok())
        .map(MomHome::at)
}

/// Says in a few words what keeps a wired mom from starting jobs. `confines` is false in observe
/// mode.
///
/// If `mom` isn't wired, the caller has only guessed the home. Then all wired moms are checked.
pub fn broken_wiring(mom: &MomHome, confines: bool) -> Option<&'static str> {
    if is_wired(mom) {
        return fault_in_wiring(mom, confines);
    }
    wired_moms().find_map(|mom| fault_in_wiring(&mom, confines))
}

fn fault_in_wiring(mom: &MomHome, confines: bool) -> Option<&'static str> {
    let config = mom_config::read(mom);
    let directive = |name| mom_config::directive(&config, name).unwrap_or("");
    if !directive("$job_starter").ends_with(STARTER_LINK) {
        // If the config has none of our lines, `setup` or `setup --undo` is at work. That is no fault.
        let has_our_lines = directive("cpusets").contains("cpusetctl");
        return (confines && has_our_lines)
            .then_some("the job starter that setup wrote has been replaced");
    }
    let prologues = PROLOGUES.map(|name| mom.private().join(name));
    if prologues.iter().any(|path| check_moms_hook(path).is_err()) {
        return Some("a prologue has an owner or mode that pbs_mom refuses");
    }
    // Without our prologue no job gets a ticket. The starter would then refuse every job, and Torque
    // takes a refusal for the job's own end.
    let lacks_our_call = |path: &PathBuf| {
        files::read(path).is_ok_and(|text| !text.unwrap_or_default().contains("cpusetctl"))
    };
    if confines && prologues.iter().any(lacks_our_call) {
        return Some("a prologue that setup wrote has been replaced");
    }
    if confines {
        let Some(programs) = Programs::find().ok().filter(|found| found.check().is_ok()) else {
            return Some("the starter or its helper is missing or has the wrong owner or mode");
        };
        if check_restrictions(mom, &programs).is_err() {
            return Some("pbs_mom runs under a restriction that stops jobs or their tasks");
        }
    }
    let is_refused = |hook: &PathBuf| privilege::check_site_script(hook).is_err();
    sites_hooks(mom)
        .unwrap_or_default()
        .iter()
        .any(is_refused)
        .then_some("a hook of the site has the wrong owner or mode")
}

/// Lists the site's own hooks, which our hooks run as root. The mom no longer sees these scripts,
/// so we have to check who can change them.
pub fn sites_hooks(mom: &MomHome) -> Result<Vec<PathBuf>> {
    let site = mom.path.join(SITE);
    Ok(files::names(&site)?
        .iter()
        .filter(|name| is_hook(name))
        .map(|name| site.join(name))
        .filter(|path| path.exists())
        .collect())
}

/// Whether `setup` wraps the script of that name in `mom_priv`. For example, it wraps `prologue`
/// and `epilogue.parallel`, but not `prologue.user` or `epilogue.precancel`.
pub fn is_hook(name: &str) -> bool {
    let mut parts = name.split('.');
    matches!(parts.next(), Some("prologue" | "epilogue"))
        && !matches!(parts.next(), Some("user" | "precancel"))
}
