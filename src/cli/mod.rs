//! The command line. One file a command: each parses, calls and prints.

mod adopt;
mod attach;
mod audit;
mod commands;
mod create;
mod destroy;
mod doctor;
mod enter;
mod epilogue;
mod health;
mod history;
mod hook;
mod manuals;
mod metrics;
mod mode;
mod moms;
mod nodes;
mod output;
mod picture;
mod plan;
mod prologue;
mod reconcile;
mod report;
mod setup;
mod show;
mod sources;
mod usage;
mod vet_hook;

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::Result;

use self::commands::{Command, Need};
use crate::{
    placement::Mode,
    problem::ErrorKind,
    settings::Settings,
    sys::{
        kill, oom,
        privilege::{self, Inherited},
        syslog,
    },
    text,
};

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Fine,
    Findings,
}

/// What every command is given.
struct Call {
    config: PathBuf,
    inherited: Inherited,
    changes_the_node: bool,
}

impl Call {
    fn settings(&self) -> Result<Settings> {
        if self.changes_the_node && Path::exists(&self.config) {
            privilege::check_trusted(&self.config)?;
        }
        let settings = Settings::load(&self.config)?;
        if self.changes_the_node && !settings.hide_gpus {
            privilege::give_up_devices()?;
        }
        Ok(settings)
    }

    /// Observe mode is the off switch, so it has to work with a slip elsewhere in the file.
    fn settings_for_a_start(&self) -> Result<Settings> {
        match self.settings() {
            Err(error) if Settings::asks_to_observe(&self.config) => {
                syslog::warning(&format!(
                    "observing with the default settings: {}",
                    text::message(&error)
                ));
                Ok(Settings {
                    mode: Mode::Observe,
                    path: self.config.clone(),
                    ..Settings::default()
                })
            }
            loaded => loaded,
        }
    }
}

/// Returns the exit status.
pub fn main() -> u8 {
    let words: Vec<_> = std::env::args_os().collect();
    let (command, given) = commands::parse(&words).unwrap_or_else(|error| error.exit());
    match run(command, given) {
        Ok(Outcome::Fine) => 0,
        Ok(Outcome::Findings) => 1,
        Err(error) => {
            // The status still has to get out if nobody listens.
            let _ = writeln!(std::io::stderr(), "cpusetctl: {}", text::message(&error));
            ErrorKind::of(&error).exit_status()
        }
    }
}

fn run(command: &Command, mut given: clap::ArgMatches) -> Result<Outcome> {
    let needs = |need| command.needs.contains(&need);
    let call = Call {
        config: given.remove_one("config").expect("it has a default"),
        inherited: needs(Need::Root)
            .then(privilege::start_clean)
            .unwrap_or_default(),
        changes_the_node: needs(Need::Root),
    };
    if !needs(Need::Environment) {
        privilege::pin_hwloc();
    }
    if needs(Need::Priority) {
        kill::outrun_jobs();
    }
    if needs(Need::KernelLog) {
        oom::open_log();
    }
    if needs(Need::Root) && !needs(Need::AllCapabilities) {
        privilege::drop_capabilities(needs(Need::Devices))?;
    }
    (command.run)(&call, &mut given)
}
