//! `Call`, which every command is given, and its ways to read the settings. They differ in what
//! they do about an invalid file.

use std::path::PathBuf;

use anyhow::Result;
use cpusetctl_linux::{
    problem::Subject,
    sys::{
        privilege::{self, Inherited},
        syslog,
    },
    text,
};
use cpusetctl_pbs::report::{Profile, Tail};
use cpusetctl_settings as settings;
use cpusetctl_settings::{Resolved, Settings, digest};

use super::output;

pub struct Call {
    /// The path of the settings file.
    pub config: PathBuf,
    /// The variables that were saved before the environment was cleared.
    pub inherited: Inherited,
    /// The command has `Need::Root`, so it trusts only a settings file that root alone can change.
    pub changes_the_node: bool,
}

impl Call {
    /// Fails if the file is invalid.
    pub fn settings(&self) -> Result<Settings> {
        self.load()?.valid()
    }

    /// For a command that only looks at the node. Such a command is most needed when something is
    /// wrong, so it goes by the file's valid lines. The fault is printed on standard error, and
    /// also returned.
    pub fn settings_to_look(&self) -> Result<(Settings, Option<anyhow::Error>)> {
        let resolved = self.load()?;
        let fault = resolved.error();
        if let Some(error) = &fault {
            output::complain(&format!("invalid settings: {}", text::message(error)));
        }
        Ok((resolved.settings, fault))
    }

    /// For a command that has to work whatever state the file is in. Returns the file's valid
    /// lines, or the defaults if the file can't be read or trusted, together with the fault.
    pub fn settings_or_defaults(&self) -> (Settings, Option<anyhow::Error>) {
        match self.load() {
            Ok(resolved) => {
                let fault = resolved.error();
                (resolved.settings, fault)
            }
            Err(error) => (self.defaults(), Some(error)),
        }
    }

    /// Fails if the file is invalid, unless the file asks for observe mode. Observe mode is the off
    /// switch, so it has to work despite a mistake elsewhere in the file.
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

    /// Whether the file sets `mode = "observe"`. This counts even if the file is invalid or has the
    /// wrong owner.
    pub fn asks_to_observe(&self) -> bool {
        let loaded = settings::this_host().and_then(|host| settings::load(&self.config, &host));
        loaded.is_ok_and(|resolved| resolved.asks_to_observe())
    }

    /// This host's release and settings, and whether those are valid, as its report gives them.
    pub fn describe_host(&self) -> Tail {
        let (profile, is_valid) = self.profile();
        Tail {
            has_invalid_settings: !is_valid,
            profile: Some(profile),
            ..Tail::default()
        }
    }

    /// This host's release and settings. The flag says whether the settings are valid.
    pub fn profile(&self) -> (Profile, bool) {
        let (settings, text, is_valid) = match self.load() {
            Ok(found) => (found.settings, found.text, found.faults.is_empty()),
            Err(_) => (self.defaults(), String::new(), false),
        };
        let profile = Profile {
            release: env!("CARGO_PKG_VERSION").to_owned(),
            mode: format!("{:?}", settings.mode).to_lowercase(),
            settings: digest::in_force(&settings),
            file: digest::of_file(&text),
            fault: None,
        };
        (profile, is_valid)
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
        settings::review::load(&self.config, &settings::this_host()?)
    }
}

/// Drops the capabilities for hiding GPUs, unless the settings hide GPUs in some queue. A command with
/// `Need::Devices` calls this as soon as it has read the settings.
pub fn drop_capabilities_unless_hiding_gpus(settings: &Settings) -> Result<()> {
    if !settings.may_hide_gpus() {
        privilege::drop_device_capabilities()?;
    }
    Ok(())
}
