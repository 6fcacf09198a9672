//! Reads and replaces the mom's config file, and works out which of the site's lines the starter
//! has to follow.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use cpusetctl_linux::problem::ErrorKind;
use cpusetctl_moms::{
    mom_config::{directive, switch},
    torque::wiring::STARTER_LINK,
};
use cpusetctl_pbs::MomHome;

use super::{KEPT_CONFIG, mom_config};
use crate::setup::{Change, Entry};

/// Returns the text of the starter's options file. With a `$job_starter`, the mom leaves some of
/// its work to that starter: see `SiteOptions` in `hooks/starter.rs`.
pub fn starter_options(config: &str, settings: Option<&Path>) -> Result<String> {
    if switch(config, "$job_starter_run_privileged") == Some(true) {
        return Err(ErrorKind::Input.error(
            "the mom's config sets $job_starter_run_privileged, which would run every job as root",
            "remove that line, and move what the site's starter does as root into a prologue",
        ));
    }
    let mut options = settings
        .map(|path| format!("config {}\n", path.display()))
        .unwrap_or_default();
    // The mom ignores a starter that doesn't exist, and so do we.
    if let Some(starter) = directive(config, "$job_starter")
        .filter(|path| Path::new(path).exists() && !path.ends_with(STARTER_LINK))
    {
        options += &format!("job_starter {starter}\n");
    }
    for name in ["source_login_batch", "source_login_interactive"] {
        if switch(config, &format!("${name}")) == Some(false) {
            options += &format!("{name} false\n");
        }
    }
    Ok(options)
}

pub struct Config {
    /// The config's path. If the config is a link, this is the link's target, so that a config that
    /// nodes share stays shared.
    pub path: PathBuf,
    entry: Entry,
    /// The config without our lines, or `None` if the site had no config. Each byte is held as one
    /// character, so that any encoding comes through unchanged.
    pub site: Option<String>,
}

impl Config {
    pub fn read(mom: &MomHome) -> Result<Self> {
        // The site's config has another name during a reload, and after a reload that was killed.
        let (usual, kept) = (
            mom.private().join("config"),
            mom.private().join(KEPT_CONFIG),
        );
        let current = if kept.symlink_metadata().is_ok() {
            &kept
        } else {
            &usual
        };
        let path = match current.is_symlink() {
            true => fs::canonicalize(current).map_err(|error| {
                let cause = format!("{} is a link that leads nowhere ({error})", usual.display());
                ErrorKind::Node.error(cause, "mount or restore the file that it points to")
            })?,
            false => current.clone(),
        };
        let entry = Entry::at(&path)?;
        let text = entry
            .content()
            .map(|bytes| bytes.iter().copied().map(char::from).collect::<String>());
        Ok(Self {
            site: text.as_deref().and_then(mom_config::unwire),
            path,
            entry,
        })
    }

    /// Returns the change that gives the config that text and keeps its mode and owner. `None` for
    /// the text removes the file.
    pub fn change_to(&self, text: Option<String>) -> Result<Option<Change>> {
        let after = match (
            text.map(|text| text.chars().map(|byte| byte as u8).collect::<Vec<_>>()),
            &self.entry,
        ) {
            (None, _) => Entry::Absent,
            (Some(content), &Entry::File { mode, owner, .. }) => Entry::File {
                content,
                mode,
                owner,
            },
            (Some(content), _) => Entry::file(content, 0o644),
        };
        Change::to(self.path.clone(), after)
    }
}
