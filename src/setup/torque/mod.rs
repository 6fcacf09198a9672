//! The changes that wire a Torque mom, and those that take them back.

mod config;
mod site;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::Result;

pub use self::site::sites_hooks;
use self::{
    config::{Config, starter_options},
    site::{hook_names, is_hook, is_ours, keep_sites_hook, links_to_neighbours, neighbour_link, unused_name},
};
use super::{Change, Programs, change::Entry, programs::word};
use crate::{
    pbs::{Mom, mom_config},
    problem::Blame,
    settings,
    sys::files,
};

pub const HOOKS: [&str; 4] = ["epilogue", "epilogue.parallel", "prologue", "prologue.parallel"];
const PROLOGUE: &str = include_str!("../../../hooks/torque/prologue");
const EPILOGUE: &str = include_str!("../../../hooks/torque/epilogue");
const HEALTH: &str = include_str!("../../../hooks/torque/health");
const HEALTH_NAME: &str = "cpusetctl-health";
const SIGNATURE: &[u8] = b"#!/bin/sh\n# Written by cpusetctl setup.";
const SITE: &str = "cpusetctl-site";
/// A link to each wired mom's home, so that removing the package can unwire them all.
const WIRED: &str = "/var/lib/cpusetctl";
const STARTER_LINK: &str = "cpusetctl-starter";
const STARTER_OPTIONS: &str = "cpusetctl-starter.conf";

/// pbs_mom runs a new hook at once, but reads its config only when it is told to.
pub struct Plan {
    pub hooks: Vec<Change>,
    pub config: Option<Change>,
    /// Ours in the config.
    pub lines: Vec<String>,
}

pub fn wire(mom: &Mom, programs: &Programs, settings_path: &Path) -> Result<Plan> {
    let (private, site) = (mom.private(), mom.home.join(SITE));
    let mut command = word(&programs.main);
    if settings_path != Path::new(settings::DEFAULT_PATH) {
        command += &format!(" --config {}", word(&std::path::absolute(settings_path)?));
    }
    let config = Config::read(mom)?;
    let (mut kept, mut wrappers) = (Vec::new(), Vec::new());
    let hooks = hook_names(&private)?;
    for name in &hooks {
        let path = private.join(name);
        kept.extend(keep_sites_hook(&path, &site.join(name))?);
        wrappers.extend(keep_edits(mom, name)?);
        let script =
            template_of(name).replace("@CPUSETCTL@", &command).replace("@SITE@", &word(&site.join(name)));
        wrappers.extend(
            Change::to(path, Entry::file(script, 0o755))?
                .map(|change| change.noted(format!("runs cpusetctl {}", &name[..8]))),
        );
    }
    if !kept.is_empty() {
        kept.extend(links_to_neighbours(&private, &site, &hooks)?);
    }

    let options = starter_options(config.site.as_deref().unwrap_or(""))?;
    let starter = if options.is_empty() { programs.starter.clone() } else { site.join(STARTER_LINK) };
    if !options.is_empty() {
        kept.extend(Change::to(site.join(STARTER_OPTIONS), Entry::file(options, 0o644))?);
        kept.extend(Change::to(starter.clone(), Entry::Link(programs.starter.clone()))?);
    }
    let site_config = config.site.as_deref().unwrap_or("");
    let health = private.join(HEALTH_NAME);
    let sites_check =
        mom_config::directive(site_config, "$node_check_script").filter(|path| !path.ends_with(HEALTH_NAME));
    let script = HEALTH
        .replace("@CPUSETCTL@", &command)
        .replace("@SITE@", &word(Path::new(sites_check.unwrap_or(""))));
    wrappers.extend(
        Change::to(health.clone(), Entry::file(script, 0o755))?
            .map(|change| change.noted("runs cpusetctl health")),
    );
    let mut lines = vec![
        format!("$job_starter {}", starter.display()),
        format!("$node_check_script {}", health.display()),
        format!("cpusets !{command} report"),
    ];
    if let Some(line) = lines
        .iter()
        .find(|line| line.len() > mom_config::MAX_LINE || line.contains(['#', '%', '\n']) || !line.is_ascii())
    {
        let cause = format!(
            "a line of the mom's config has to be ASCII without # or %, and at most {} characters: {line}",
            mom_config::MAX_LINE
        );
        return Err(Blame::Input.error(cause, "use shorter, plainer paths for cpusetctl and its settings"));
    }
    lines.insert(2, mom_config::check_interval(site_config));
    let registry = [
        Change::to(WIRED.into(), Entry::Directory)?,
        Change::to(registered(mom), Entry::Link(mom.home.clone()))?,
    ];
    let directory = if kept.is_empty() { None } else { Change::to(site, Entry::Directory)? };
    Ok(Plan {
        hooks: registry.into_iter().flatten().chain(directory).chain(kept).chain(wrappers).collect(),
        config: config.change_to(Some(mom_config::wire(config.site.as_deref(), &lines)))?,
        lines,
    })
}

pub fn unwire(mom: &Mom) -> Result<Plan> {
    let (private, site) = (mom.private(), mom.home.join(SITE));
    let (mut hooks, mut spent) =
        (Vec::new(), BTreeSet::from([STARTER_LINK.to_owned(), STARTER_OPTIONS.to_owned()]));
    // Prologues first, so that no job is started whose epilogue is gone.
    for name in files::names(&private)?
        .into_iter()
        .collect::<BTreeSet<_>>()
        .into_iter()
        .rev()
        .filter(|name| is_hook(name))
    {
        let (current, original) = (Entry::at(&private.join(&name))?, Entry::at(&site.join(&name))?);
        if is_ours(&current) || current == original {
            hooks.extend(keep_edits(mom, &name)?);
            let note = if original == Entry::Absent { "ours" } else { "with the site's own" };
            hooks.extend(Change::to(private.join(&name), original)?.map(|change| change.noted(note)));
            spent.insert(name);
        }
    }
    hooks.extend(Change::to(private.join(HEALTH_NAME), Entry::Absent)?);
    let mut emptied = true;
    for name in files::names(&site)? {
        if spent.contains(&name) || Entry::at(&site.join(&name))? == neighbour_link(&name) {
            hooks.extend(Change::to(site.join(name), Entry::Absent)?);
        } else {
            emptied = false;
        }
    }
    if emptied {
        hooks.extend(Change::to(site, Entry::Absent)?);
    }
    hooks.extend(Change::to(registered(mom), Entry::Absent)?);
    if files::names(Path::new(WIRED))?.iter().all(|name| registered(mom).ends_with(name)) {
        hooks.extend(Change::to(WIRED.into(), Entry::Absent)?);
    }
    let config = Config::read(mom)?;
    Ok(Plan { hooks, config: config.change_to(config.site.clone())?, lines: Vec::new() })
}

/// Whether a mom that was wired still has our starter, but has lost a prologue of ours. The starter
/// would then refuse every job, and Torque takes that for the job's own end.
pub fn has_lost_a_prologue() -> bool {
    let lacks = |path: PathBuf, word: &str| {
        files::read(&path).is_ok_and(|text| !text.unwrap_or_default().contains(word))
    };
    files::names(Path::new(WIRED)).unwrap_or_default().iter().any(|name| {
        let private = Path::new(WIRED).join(name).join("mom_priv");
        let config = files::read(&private.join("config")).unwrap_or_default().unwrap_or_default();
        mom_config::directive(&config, "$job_starter").is_some_and(|starter| starter.ends_with(STARTER_LINK))
            && ["prologue", "prologue.parallel"].iter().any(|hook| lacks(private.join(hook), "cpusetctl"))
    })
}

/// A copy of a hook of ours that someone has added to, before it is replaced or removed.
fn keep_edits(mom: &Mom, name: &str) -> Result<Option<Change>> {
    let current = Entry::at(&mom.private().join(name))?;
    let text = String::from_utf8_lossy(current.content().unwrap_or_default()).into_owned();
    let is_as_written = |(ours, theirs): (&str, &str)| ours == theirs || ours.contains('@');
    let template = template_of(name);
    if !is_ours(&current)
        || template.lines().count() == text.lines().count()
            && template.lines().zip(text.lines()).all(is_as_written)
    {
        return Ok(None);
    }
    let note = format!(
        "it was edited, and the edits no longer run: put them in {}",
        mom.home.join(SITE).join(name).display()
    );
    Ok(Change::to(unused_name(&mom.home.join(format!("{name}.edited"))), current)?
        .map(|change| change.noted(note)))
}

fn template_of(hook: &str) -> &'static str {
    if hook.starts_with("prologue") { PROLOGUE } else { EPILOGUE }
}

fn registered(mom: &Mom) -> PathBuf {
    Path::new(WIRED).join(mom.home.to_string_lossy().trim_matches('/').replace('/', "-"))
}
