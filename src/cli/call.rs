//! What every command is given, and its ways to get the settings.

use std::path::PathBuf;

use anyhow::Result;

use super::output;
use crate::{
    problem::Subject,
    settings::{self, Resolved, Settings},
    sys::{
        privilege::{self, Inherited},
        syslog,
    },
    text,
};

pub struct Call {
    pub config: PathBuf,
    pub inherited: Inherited,
    pub changes_the_node: bool,
}

impl Call {
    pub fn settings(&self) -> Result<Settings> {
        self.load()?.valid()
    }

    /// For a command that only looks, and is most wanted when something is wrong. It goes by the
    /// lines that are valid, and names the fault on standard error.
    pub fn settings_to_look(&self) -> Result<(Settings, Option<anyhow::Error>)> {
        let resolved = self.load()?;
        let fault = resolved.error();
        if let Some(error) = &fault {
            output::complain(&format!("invalid settings: {}", text::message(error)));
        }
        Ok((resolved.settings, fault))
    }

    /// For what has to work whatever state the file is in: its valid lines, or else the defaults.
    pub fn settings_or_defaults(&self) -> (Settings, Option<anyhow::Error>) {
        match self.load() {
            Ok(resolved) => {
                let fault = resolved.error();
                (resolved.settings, fault)
            }
            Err(error) => (self.defaults(), Some(error)),
        }
    }

    /// Observe mode is the off switch, so it has to work with a slip elsewhere in the file.
    pub fn settings_for_a_start(&self) -> Result<Settings> {
        match self.settings_or_defaults() {
            (settings, None) => Ok(settings),
            (settings, Some(error)) if self.asks_to_observe() => {
                syslog::warning(&format!(
                    "observing, in spite of the settings: {}",
                    text::message(&error)
                ));
                Ok(settings.observing())
            }
            (_, Some(error)) => Err(error),
        }
    }

    /// Whatever is wrong with the file, or with its owner.
    pub fn asks_to_observe(&self) -> bool {
        let loaded = settings::this_host().and_then(|host| settings::load(&self.config, &host));
        loaded.is_ok_and(|resolved| resolved.asks_to_observe())
    }

    fn defaults(&self) -> Settings {
        Settings {
            path: self.config.clone(),
            ..Settings::default()
        }
    }

    pub fn load(&self) -> Result<Resolved> {
        if self.changes_the_node && self.config.exists() {
            privilege::check_trusted(&self.config)
                .map_err(|error| Subject::Settings.mark(error))?;
        }
        let resolved = settings::review::load(&self.config, &settings::this_host()?)?;
        if self.changes_the_node && resolved.faults.is_empty() && !resolved.settings.may_hide_gpus()
        {
            privilege::drop_device_capabilities()?;
        }
        Ok(resolved)
    }
}
