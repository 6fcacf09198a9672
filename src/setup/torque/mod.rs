//! Plans the changes to files that wire a Torque mom, and the changes that undo that. `steps.rs`
//! makes them.

mod config;
mod daemon;
pub mod mom_config;
mod server;
mod site;
mod steps;
pub mod support;
pub mod unit;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::Result;
use cpusetctl_moms::{
    mom_config::directive,
    programs::{Programs, quoted},
};

use self::{
    config::{Config, starter_options},
    site::{
        hook_names, is_draft, is_ours, keep_sites_hook, links_to_neighbours, neighbour_link,
        unused_name,
    },
};
pub use self::{
    daemon::Daemon,
    steps::{Done, set_up, undo},
};
use cpusetctl_linux::{
    cgroup::Controller,
    problem::ErrorKind,
    sys::{files, privilege},
};
use cpusetctl_moms::torque::wiring::{HEALTH_NAME, SITE, STARTER_LINK, WIRED, is_hook};
use cpusetctl_node::Node;
use cpusetctl_pbs::MomHome;
use cpusetctl_place::Mode;
use cpusetctl_settings as settings;

use crate::setup::{Change, Entry};

pub const HOOKS: [&str; 4] = [
    "epilogue",
    "epilogue.parallel",
    "prologue",
    "prologue.parallel",
];

const PROLOGUE: &str = include_str!("../../../hooks/torque/prologue");
const EPILOGUE: &str = include_str!("../../../hooks/torque/epilogue");
const HEALTH: &str = include_str!("../../../hooks/torque/health");
/// The start of every hook that we write, by which we know a hook as ours.
const SIGNATURE: &[u8] = b"#!/bin/sh\n# Written by cpusetctl setup.";
/// The name of the site's config while the mom is being reloaded from a copy.
const KEPT_CONFIG: &str = ".config.kept";
const STARTER_OPTIONS: &str = "cpusetctl-starter.conf";

/// The hooks and the config are planned apart, because pbs_mom runs a new hook at once, but reads
/// its config only when it is told to.
pub struct Plan {
    pub hooks: Vec<Change>,
    pub config: Option<Change>,
    /// The lines that we add to the config.
    pub lines: Vec<String>,
}

/// Whether the mom's own memory limits have to go, because ours replace them. They stay if only
/// some queues have `limit_memory`, since the other queues' jobs would then have no limit at all.
pub fn replaces_moms_limits(node: &Node) -> bool {
    node.settings.limit_memory
        && node.settings.mode != Mode::Observe
        && node.mom.other_manager(Controller::Memory).is_none()
}

/// Plans the changes that wire the mom. A mom that is wired already needs none.
pub fn wire(
    mom: &MomHome,
    programs: &Programs,
    settings_path: &Path,
    replaces_moms_limits: bool,
) -> Result<Plan> {
    let (private, site) = (mom.private(), mom.path.join(SITE));
    let mut command = quoted(&programs.main);
    let is_default = settings_path == Path::new(settings::DEFAULT_PATH);
    let settings_path = (!is_default)
        .then(|| std::path::absolute(settings_path))
        .transpose()?;
    command.extend(
        settings_path
            .iter()
            .map(|path| format!(" --config {}", quoted(path))),
    );
    let config = Config::read(mom)?;

    // The site's hooks move aside, and our hooks, which call them, take their places.
    let (mut kept, mut wrappers) = (Vec::new(), Vec::new());
    let hooks = hook_names(&private)?;
    for name in &hooks {
        let path = private.join(name);
        kept.extend(keep_sites_hook(&path, &site.join(name))?);
        wrappers.extend(keep_edits(mom, name)?);
        let script = template_of(name)
            .replace("@CPUSETCTL@", &command)
            .replace("@SITE@", &quoted(&site.join(name)));
        wrappers.extend(
            Change::to(path, Entry::file(script, 0o755))?
                .map(|change| change.noted(format!("runs cpusetctl {}", &name[..8]))),
        );
    }
    if !kept.is_empty() {
        kept.extend(links_to_neighbours(&private, &site, &hooks)?);
    }

    // The starter looks for its options beside the path that it is called by. So if there are
    // options, the mom calls the starter through a link.
    let options = starter_options(
        config.site.as_deref().unwrap_or(""),
        settings_path.as_deref(),
    )?;
    let starter = if options.is_empty() {
        programs.starter.clone()
    } else {
        site.join(STARTER_LINK)
    };
    if !options.is_empty() {
        kept.extend(Change::to(
            site.join(STARTER_OPTIONS),
            Entry::file(options, 0o644),
        )?);
        kept.extend(Change::to(
            starter.clone(),
            Entry::Link(programs.starter.clone()),
        )?);
    }

    // Our health script also calls the site's own.
    let site_config = config.site.as_deref().unwrap_or("");
    let health = private.join(HEALTH_NAME);
    let sites_check =
        directive(site_config, "$node_check_script").filter(|path| !path.ends_with(HEALTH_NAME));
    sites_check
        .map(Path::new)
        .iter()
        .filter(|path| path.exists())
        .try_for_each(|path| privilege::check_trusted(path))?;
    let script = HEALTH
        .replace("@CPUSETCTL@", &command)
        .replace("@SITE@", &quoted(Path::new(sites_check.unwrap_or(""))));
    wrappers.extend(
        Change::to(health.clone(), Entry::file(script, 0o755))?
            .map(|change| change.noted("runs cpusetctl health")),
    );
    let mut lines = config_lines(site_config, &starter, &health, &command)?;
    if replaces_moms_limits {
        lines.extend(mom_config::lines_to_ignore_memory(site_config));
    }

    let registry = [
        Change::to(WIRED.into(), Entry::Directory)?,
        Change::to(registry_link(mom), Entry::Link(mom.path.clone()))?,
    ];
    let directory = if kept.is_empty() {
        None
    } else {
        Change::to(site, Entry::Directory)?
    };
    Ok(Plan {
        hooks: registry
            .into_iter()
            .flatten()
            .chain(directory)
            .chain(kept)
            .chain(wrappers)
            .collect(),
        config: config.change_to(Some(mom_config::wire(config.site.as_deref(), &lines)))?,
        lines,
    })
}

/// Returns the lines that we add to the mom's config. `command` is how a script calls cpusetctl.
fn config_lines(
    site_config: &str,
    starter: &Path,
    health: &Path,
    command: &str,
) -> Result<Vec<String>> {
    let mut lines = vec![
        format!("$job_starter {}", starter.display()),
        format!("$node_check_script {}", health.display()),
        format!("cpusets !{command} report"),
    ];
    // The mom cuts `cpusets` short in its status, but not `varattr`. Our line would hide the site's
    // own values in that field.
    let is_unused = |name| directive(site_config, name).is_none();
    if is_unused("$varattr") && is_unused("varattr") {
        lines.insert(2, format!("varattr !{command} report --varattr"));
    }
    if let Some(line) = lines.iter().find(|line| {
        line.len() > mom_config::MAX_LINE || line.contains(['#', '%', '\n']) || !line.is_ascii()
    }) {
        let cause = format!(
            "a line of the mom's config has to be ASCII without # or %, and at most {} characters: {line}",
            mom_config::MAX_LINE
        );
        return Err(ErrorKind::Input.error(
            cause,
            "use shorter, plainer paths for cpusetctl and its settings",
        ));
    }
    lines.insert(2, mom_config::check_interval(site_config));
    Ok(lines)
}

/// Plans the changes that put the mom's files back as they were before `wire`.
pub fn unwire(mom: &MomHome) -> Result<Plan> {
    let (private, site) = (mom.private(), mom.path.join(SITE));
    let config = Config::read(mom)?;
    let (mut hooks, mut no_longer_needed) = (
        drafts(mom, &config)?,
        BTreeSet::from([STARTER_LINK.to_owned(), STARTER_OPTIONS.to_owned()]),
    );
    // The reverse order of names puts the prologues first, so that we start no job whose epilogue
    // is already gone.
    for name in files::names(&private)?
        .into_iter()
        .collect::<BTreeSet<_>>()
        .into_iter()
        .rev()
        .filter(|name| is_hook(name))
    {
        let (current, original) = (
            Entry::at(&private.join(&name))?,
            Entry::at(&site.join(&name))?,
        );
        if is_ours(&current) || current == original {
            hooks.extend(keep_edits(mom, &name)?);
            let note = if original == Entry::Absent {
                "ours"
            } else {
                "with the site's own"
            };
            hooks.extend(
                Change::to(private.join(&name), original)?.map(|change| change.noted(note)),
            );
            no_longer_needed.insert(name);
        }
    }
    hooks.extend(Change::to(private.join(HEALTH_NAME), Entry::Absent)?);
    let mut emptied = true;
    for name in files::names(&site)?
        .into_iter()
        .filter(|name| !is_draft(name))
    {
        if no_longer_needed.contains(&name)
            || Entry::at(&site.join(&name))? == neighbour_link(&name)
        {
            hooks.extend(Change::to(site.join(name), Entry::Absent)?);
        } else {
            emptied = false;
        }
    }
    if emptied {
        hooks.extend(Change::to(site, Entry::Absent)?);
    }
    hooks.extend(Change::to(registry_link(mom), Entry::Absent)?);
    if files::names(Path::new(WIRED))?.iter().all(|name| {
        registry_link(mom).ends_with(name) || files::draft_of(&registry_link(mom)).ends_with(name)
    }) {
        hooks.extend(Change::to(WIRED.into(), Entry::Absent)?);
    }
    Ok(Plan {
        hooks,
        config: config.change_to(config.site.clone())?,
        lines: Vec::new(),
    })
}

/// Returns the changes that remove the drafts which a killed `setup` has left.
fn drafts(mom: &MomHome, config: &Config) -> Result<Vec<Change>> {
    let mut paths = BTreeSet::from([
        files::draft_of(&config.path),
        files::draft_of(&registry_link(mom)),
    ]);
    for directory in [mom.private(), mom.path.join(SITE), mom.path.clone()] {
        let is_ours = |name: &str| {
            directory.ends_with(SITE) || is_hook(name) || [HEALTH_NAME, "config"].contains(&name)
        };
        let mut names = files::names(&directory)?;
        names.retain(|name| {
            name.strip_prefix('.')
                .and_then(|name| name.strip_suffix(".new"))
                .is_some_and(is_ours)
        });
        paths.extend(names.iter().map(|name| directory.join(name)));
    }
    paths
        .into_iter()
        .filter_map(|path| Change::to(path, Entry::Absent).transpose())
        .collect()
}

/// If someone has edited one of our hooks, returns the change that saves a copy before the hook is
/// replaced or removed.
fn keep_edits(mom: &MomHome, name: &str) -> Result<Option<Change>> {
    let current = Entry::at(&mom.private().join(name))?;
    let text = String::from_utf8_lossy(current.content().unwrap_or_default()).into_owned();
    let fits =
        |ours: &str, line: &str| match ours.split_once("@CPUSETCTL@").or(ours.split_once("@SITE@"))
        {
            Some((before, after)) => line.starts_with(before) && line.ends_with(after),
            None => ours == line,
        };
    let is_as_written = |line| template_of(name).lines().any(|ours| fits(ours, line));
    if !is_ours(&current) || text.lines().all(is_as_written) {
        return Ok(None);
    }
    let note = format!(
        "it was edited, and the edits no longer run: put them in {}",
        mom.path.join(SITE).join(name).display()
    );
    Ok(Change::to(
        unused_name(&mom.path.join(format!("{name}.edited"))),
        current,
    )?
    .map(|change| change.noted(note)))
}

fn template_of(hook: &str) -> &'static str {
    if hook.starts_with("prologue") {
        PROLOGUE
    } else {
        EPILOGUE
    }
}

/// The path of the mom's link in `WIRED`, such as `/var/lib/cpusetctl/var-spool-torque`.
fn registry_link(mom: &MomHome) -> PathBuf {
    Path::new(WIRED).join(
        mom.path
            .to_string_lossy()
            .trim_matches('/')
            .replace('/', "-"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_report_goes_into_varattr_unless_the_site_uses_that_field() {
        for (site, is_added) in [
            ("$logevent 255\n# $varattr 60 /old\n", true),
            ("$VarAttr 60 /site/licences\n", false),
            ("varattr matlab=7.1\n", false),
        ] {
            let lines = config_lines(site, Path::new("/s"), Path::new("/h"), "cpusetctl").unwrap();
            let ours = "varattr !cpusetctl report --varattr".to_owned();
            assert_eq!(lines.contains(&ours), is_added, "{site}");
        }
    }
}
