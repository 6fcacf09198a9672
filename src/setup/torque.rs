//! The changes that wire a Torque mom, and those that take them back.
//!
//! A site's own hooks move to `PBS_HOME/cpusetctl-site`, where ours call them. They keep their names
//! and their depth there, and find links to the rest of `mom_priv` beside them, so that a script that
//! looks at `$0`, and a relative link from one hook to another, work as before.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::{Change, Programs, change::Entry, programs::word};
use crate::{
    pbs::{Mom, mom_config},
    problem::Blame,
    settings,
    sys::{files, privilege},
};

pub const HOOKS: [&str; 4] = ["epilogue", "epilogue.parallel", "prologue", "prologue.parallel"];
const PROLOGUE: &str = include_str!("../../hooks/torque/prologue");
const EPILOGUE: &str = include_str!("../../hooks/torque/epilogue");
const HEALTH: &str = include_str!("../../hooks/torque/health");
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

fn unused_name(path: &Path) -> PathBuf {
    let mut names = (1..).map(|number| PathBuf::from(format!("{}.~{number}~", path.display())));
    names.find(|path| path.symlink_metadata().is_err()).unwrap_or_default()
}

fn registered(mom: &Mom) -> PathBuf {
    Path::new(WIRED).join(mom.home.to_string_lossy().trim_matches('/').replace('/', "-"))
}

/// Root runs them, and the mom no longer checks who can change them.
pub fn sites_hooks(mom: &Mom) -> Result<Vec<PathBuf>> {
    let site = mom.home.join(SITE);
    Ok(files::names(&site)?
        .iter()
        .filter(|name| is_hook(name))
        .map(|name| site.join(name))
        .filter(|path| path.exists())
        .collect())
}

/// `qsub -T TYPE` runs `prologue.TYPE` instead of `prologue`, so those need us too.
fn hook_names(private: &Path) -> Result<BTreeSet<String>> {
    let is_runnable = |name: &String| {
        private.join(name).metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o100 != 0)
    };
    let typed = files::names(private)?.into_iter().filter(|name| is_hook(name) && is_runnable(name));
    Ok(typed.chain(HOOKS.map(String::from)).collect())
}

fn is_hook(name: &str) -> bool {
    let mut parts = name.split('.');
    matches!(parts.next(), Some("prologue" | "epilogue"))
        && !matches!(parts.next(), Some("user" | "precancel"))
}

fn is_ours(entry: &Entry) -> bool {
    entry.content().is_some_and(|content| content.starts_with(SIGNATURE))
}

fn keep_sites_hook(path: &Path, kept_at: &Path) -> Result<Vec<Change>> {
    let current = Entry::at(path)?;
    if current == Entry::Absent || is_ours(&current) {
        return Ok(Vec::new());
    }
    // pbs_mom checks who can change a hook, but won't see this one any more.
    if path.exists() {
        privilege::check_trusted(path)?;
    }
    let kept = match &current {
        // Followed as it is, such a link would lead back to one of our hooks.
        Entry::Link(target)
            if target.is_absolute()
                && target.parent() == path.parent()
                && target.file_name().is_some_and(|name| is_hook(&name.to_string_lossy())) =>
        {
            let cure =
                format!("ln -sfn {} {}", word(Path::new(target.file_name().unwrap_or_default())), word(path));
            return Err(Blame::Input.error(
                format!("{} is an absolute link to another hook, and would call itself", path.display()),
                cure,
            ));
        }
        _ => current,
    };
    // The site has put a new hook in place of ours, and its older one must not be lost.
    let older = Entry::at(kept_at)?;
    let mut changes = Vec::new();
    if older != Entry::Absent && older != kept {
        changes.extend(
            Change::to(unused_name(kept_at), older)?.map(|change| change.noted("the site's older hook")),
        );
    }
    changes.extend(
        Change::to(kept_at.to_owned(), kept)?
            .map(|change| change.noted(format!("the site's own {}, which keeps running", path.display()))),
    );
    Ok(changes)
}

fn links_to_neighbours(private: &Path, site: &Path, hooks: &BTreeSet<String>) -> Result<Vec<Change>> {
    let is_moms = |name: &str| matches!(name, "jobs" | "config" | HEALTH_NAME) || name.ends_with(".lock");
    let mut names = files::names(private)?;
    names.retain(|name| {
        !is_moms(name) && !hooks.contains(name) && site.join(name).symlink_metadata().is_err()
    });
    names.iter().filter_map(|name| Change::to(site.join(name), neighbour_link(name)).transpose()).collect()
}

fn neighbour_link(name: &str) -> Entry {
    Entry::Link(Path::new("../mom_priv").join(name))
}

/// What the starter has to do in the mom's stead; see `Site` in `hooks/starter.rs`.
fn starter_options(config: &str) -> Result<String> {
    if mom_config::switch(config, "$job_starter_run_privileged") == Some(true) {
        return Err(Blame::Input.error(
            "the mom's config sets $job_starter_run_privileged, which would run every job as root",
            "remove that line, and move what the site's starter does as root into a prologue",
        ));
    }
    let mut options = String::new();
    // The mom ignores a starter that isn't there.
    if let Some(starter) = mom_config::directive(config, "$job_starter")
        .filter(|path| Path::new(path).exists() && !path.ends_with(STARTER_LINK))
    {
        options += &format!("job_starter {starter}\n");
    }
    for name in ["source_login_batch", "source_login_interactive"] {
        if mom_config::switch(config, &format!("${name}")) == Some(false) {
            options += &format!("{name} false\n");
        }
    }
    Ok(options)
}

struct Config {
    /// Where a link leads, so that a shared config stays shared.
    path: PathBuf,
    entry: Entry,
    /// Without our lines. One character for each byte, so that any encoding comes through unchanged.
    site: Option<String>,
}

impl Config {
    fn read(mom: &Mom) -> Result<Self> {
        let path = mom.private().join("config");
        let path = fs::canonicalize(&path).unwrap_or(path);
        let entry = Entry::at(&path)?;
        let text = entry.content().map(|bytes| bytes.iter().copied().map(char::from).collect::<String>());
        Ok(Self { site: text.as_deref().and_then(mom_config::unwire), path, entry })
    }

    fn change_to(&self, text: Option<String>) -> Result<Option<Change>> {
        let after =
            match (text.map(|text| text.chars().map(|byte| byte as u8).collect::<Vec<_>>()), &self.entry) {
                (None, _) => Entry::Absent,
                (Some(content), &Entry::File { mode, owner, .. }) => Entry::File { content, mode, owner },
                (Some(content), _) => Entry::file(content, 0o644),
            };
        Change::to(self.path.clone(), after)
    }
}
