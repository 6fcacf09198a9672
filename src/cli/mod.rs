//! The command line. One file a command: each parses, calls and prints.

mod adopt;
mod attach;
mod audit;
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
use clap::{Parser, Subcommand};

use crate::{
    placement::Mode,
    problem::ErrorKind,
    settings::{self, Settings},
    sys::{
        kill, oom,
        privilege::{self, Inherited},
        syslog,
    },
    text,
};

/// A cpuset manager for pbs_mom: qstat and the kernel always agree
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 fine; 1 findings; 2 bad call or input; 3 the node or server failed.\n\n\
                  The manual, with every setting, is in /usr/share/doc/cpusetctl, or under make install's PREFIX."
)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Args)]
struct Global {
    /// The settings file; only the default may be absent
    #[arg(long, global = true, value_name = "FILE", default_value = settings::DEFAULT_PATH)]
    config: PathBuf,
}

// Only the command that is called has its arguments defined.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Wire the hooks into pbs_mom, or take them out again
    Setup(setup::Args),
    /// Show this node's jobs: slots, what the server shows, what the kernel does, and what they use
    Show(show::Args),
    /// Compare the server with the kernel: on this node, on all, or from saved output
    Audit(audit::Args),
    /// Count the CPUs that jobs asked for, were granted, and keep from others
    Usage(usage::Args),
    /// List the runs that have ended, with what they used
    History(history::Args),
    /// Draw the cluster: each node's slots, and where there is room
    Nodes(nodes::Args),
    /// Check this node, and say how to mend each fault
    Doctor(doctor::Args),
    /// Repair what audit finds on this node
    Reconcile(reconcile::Args),
    /// Say in one line whether this node can start jobs, for pbs_mom or NHC
    Health(health::Args),
    /// Print this node's state for Prometheus
    Metrics(metrics::Args),
    /// Place jobs on this or another machine, and change nothing
    Plan(plan::Args),
    /// Make a job's cpuset by hand
    Create(create::Args),
    /// Move processes into a job's cpuset
    Attach(attach::Args),
    /// Run a command in one of your own jobs on this node, and take your ssh login along
    Enter(enter::Args),
    /// Kill a job's processes and remove its cpuset
    Destroy(destroy::Args),
    /// Print the kernel's state as one line, for pbs_mom
    Report,
    /// What pbs_mom calls before a job
    Prologue(prologue::Args),
    /// What pbs_mom calls after a job
    Epilogue(epilogue::Args),
    /// What OpenPBS's hook calls
    Hook(hook::Args),
    /// What pam_exec calls: put an ssh login into the user's job
    ///
    /// In /etc/pam.d/sshd, after any line with pam_systemd: session optional pam_exec.so quiet /usr/bin/cpusetctl adopt
    Adopt(adopt::Args),
    #[command(hide = true)]
    Manuals(manuals::Args),
    #[command(hide = true)]
    VetHook(vet_hook::Args),
    /// What the starter asks before it refuses a task: the mode, as a start would read it
    #[command(hide = true)]
    Mode,
}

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
    match run(Cli::parse()) {
        Ok(Outcome::Fine) => 0,
        Ok(Outcome::Findings) => 1,
        Err(error) => {
            // The status still has to get out if nobody listens.
            let _ = writeln!(std::io::stderr(), "cpusetctl: {}", text::message(&error));
            ErrorKind::of(&error).exit_status()
        }
    }
}

fn run(
    Cli {
        global: Global { config },
        command,
    }: Cli,
) -> Result<Outcome> {
    let changes_the_node = !matches!(
        command,
        Command::Show(_)
            | Command::Metrics(_)
            | Command::Manuals(_)
            | Command::Audit(_)
            | Command::Usage(_)
            | Command::History(_)
            | Command::Nodes(_)
            | Command::Doctor(_)
            | Command::Plan(_)
            | Command::Report
            | Command::Enter(_)
            | Command::Mode
    );
    let inherited = if changes_the_node {
        privilege::start_clean()
    } else {
        Inherited::default()
    };
    // enter passes its environment on.
    if !matches!(command, Command::Enter(_)) {
        privilege::pin_hwloc();
    }
    if matches!(
        command,
        Command::Epilogue(_) | Command::Destroy(_) | Command::Health(_)
    ) {
        kill::outrun_jobs();
    }
    if matches!(
        command,
        Command::Prologue(_)
            | Command::Epilogue(_)
            | Command::Hook(_)
            | Command::Reconcile(_)
            | Command::Destroy(_)
    ) {
        oom::open_log();
    }
    // setup has to keep the owners of a site's files.
    if changes_the_node && !matches!(command, Command::Setup(_)) {
        privilege::drop_capabilities(matches!(
            command,
            Command::Prologue(_) | Command::Hook(_) | Command::Create(_) | Command::Reconcile(_)
        ))?;
    }
    let call = Call {
        config,
        inherited,
        changes_the_node,
    };
    match command {
        Command::Setup(args) => setup::run(&call, args),
        Command::Show(args) => show::run(&call, args),
        Command::Audit(args) => audit::run(&call, args),
        Command::Usage(args) => usage::run(&call, args),
        Command::History(args) => history::run(args),
        Command::Nodes(args) => nodes::run(&call, args),
        Command::Doctor(args) => doctor::run(&call, args),
        Command::Plan(args) => plan::run(&call, args),
        Command::Create(args) => create::run(&call, args),
        Command::Attach(args) => attach::run(&call, args),
        Command::Destroy(args) => destroy::run(&call, args),
        Command::Reconcile(args) => reconcile::run(&call, args),
        Command::Health(args) => health::run(&call, args),
        Command::Metrics(args) => metrics::run(&call, args),
        Command::Hook(args) => hook::run(&call, args),
        Command::Adopt(args) => adopt::run(&call, args),
        Command::Manuals(args) => manuals::run(args),
        Command::Enter(args) => enter::run(&call, args),
        Command::VetHook(args) => vet_hook::run(args),
        Command::Mode => {
            let mode = format!("{:?}\n", call.settings_for_a_start()?.mode);
            output::print(&mode.to_lowercase()).map(|()| Outcome::Fine)
        }
        Command::Report => report::run(&call),
        Command::Prologue(args) => prologue::run(&call, args),
        Command::Epilogue(args) => epilogue::run(&call, args),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        <Cli as clap::CommandFactory>::command().debug_assert();
    }
}
