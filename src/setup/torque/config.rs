//! The mom's config file, apart from our lines in it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use cpusetctl_moms::mom_config::directive;

use super::{KEPT_CONFIG, mom_config};
use crate::{
    pbs::MomHome,
    problem::ErrorKind,
    setup::{Change, Entry},
    torque::wiring::STARTER_LINK,
};

/// What the starter has to do in the mom's stead; see `SiteOptions` in `hooks/starter.rs`.
pub fn starter_options(config: &str, settings: Option<&Path>) -> Result<String> {
    if mom_config::switch(config, "$job_starter_run_privileged") == Some(true) {
        return Err(ErrorKind::Input.error(
            "the mom's config sets $job_starter_run_privileged, which would run every job as root",
            "remove that line, and move what the site's starter does as root into a prologue",
        ));
    }
    let mut options = settings
        .map(|path| format!("config {}\n", path.display()))
        .unwrap_or_default();
    // The mom ignores a starter that isn't there.
    if let Some(starter) = directive(config, "$job_starter")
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

pub struct Config {
    /// Where a link leads, so that a shared config stays shared.
    pub path: PathBuf,
    entry: Entry,
    /// The config without our lines. One character for each byte, so that any encoding comes
    /// through unchanged.
    pub site: Option<String>,
}

impl Config {
    pub fn read(mom: &MomHome) -> Result<Self> {
        // During a reload, and after one that was killed, the site's file has another name.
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
