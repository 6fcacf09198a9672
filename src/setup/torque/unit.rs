//! Gives the mom's systemd unit `Delegate=yes`. On cgroup v1, a reload of systemd removes the empty
//! cgroups of each controller that no unit uses, and a job's cgroups are empty until its first task
//! comes. A delegated unit uses every controller, and so keeps that from happening.
//!
//! Torque's own unit lacks the setting, while OpenPBS's has it.

use std::{path::Path, process::Command};

use anyhow::{Result, ensure};
use cpusetctl_linux::sys::{child, files, process};
use cpusetctl_node::{Node, process_limit};

use crate::setup::{Change, Entry};

const UNITS: &str = "/etc/systemd/system";
const NAME: &str = "cpusetctl.conf";
const TEXT: &str = "# Written by cpusetctl setup, and removed by cpusetctl setup --undo.
# It keeps systemd from taking jobs out of their limits.
[Service]
Delegate=yes
";

/// Whether the settings give jobs cgroups that systemd would take them out of.
pub fn needs_delegation(node: &Node) -> bool {
    let settings = node.settings;
    let has_limits = settings
        .of_each_queue()
        .any(|it| it.memory().need_the_controller())
        || settings.may_hide_gpus()
        || process_limit::is_set_for_any_queue(settings);
    has_limits && !node.cgroups.as_ref().is_some_and(|it| it.under_systemd)
}

/// Plans our drop-in for the running mom's unit, if the unit needs one.
pub fn wire(node: &Node) -> Result<Vec<Change>> {
    let Some(unit) = moms_unit(node).filter(|_| needs_delegation(node)) else {
        return Ok(Vec::new());
    };
    if systemctl(node, &["show", "--property=Delegate", &unit])?.trim() != "Delegate=no" {
        return Ok(Vec::new());
    }
    let directory = Path::new(UNITS).join(format!("{unit}.d"));
    let file = Change::to(directory.join(NAME), Entry::file(TEXT, 0o644))?;
    let directory = Change::to(directory, Entry::Directory)?;
    Ok(directory.into_iter().chain(file).collect())
}

/// Plans the removal of our drop-in. If the mom isn't running its unit is unknown, and every unit is
/// looked at.
pub fn unwire(node: &Node) -> Result<Vec<Change>> {
    let mut directories = match moms_unit(node) {
        Some(unit) => vec![format!("{unit}.d")],
        None => files::names(UNITS.as_ref())?,
    };
    directories.retain(|name| name.ends_with(".service.d"));
    let mut changes = Vec::new();
    for directory in directories.iter().map(|name| Path::new(UNITS).join(name)) {
        if files::read(&directory.join(NAME))?.as_deref() == Some(TEXT) {
            changes.extend(Change::to(directory.join(NAME), Entry::Absent)?);
            if files::names(&directory)? == [NAME] {
                changes.extend(Change::to(directory, Entry::Absent)?);
            }
        }
    }
    Ok(changes)
}

/// Makes the changes, and has systemd read them.
pub fn apply(node: &Node, changes: &[Change]) -> Result<()> {
    changes.iter().try_for_each(Change::apply)?;
    if !changes.is_empty() && has_systemd() {
        systemctl(node, &["daemon-reload"])?;
    }
    Ok(())
}

fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

fn moms_unit(node: &Node) -> Option<String> {
    let mut daemons = node.mom.home().running_daemons();
    daemons.find_map(process::service).filter(|_| has_systemd())
}

fn systemctl(node: &Node, arguments: &[&str]) -> Result<String> {
    let deadline = node.settings.start_deadline();
    let ran = child::run(Command::new("systemctl").args(arguments), deadline)?;
    ensure!(
        ran.status == Some(0),
        "systemctl {} failed: {}",
        arguments.join(" "),
        ran.message
    );
    Ok(ran.output)
}
