//! The command line. Each command has a file that parses its arguments, calls the other crates, and
//! prints. `commands.rs` lists the commands.

mod adopt;
mod attach;
mod audit;
mod bind;
mod call;
mod commands;
mod config;
mod config_suggest;
mod create;
mod destroy;
mod doctor;
mod doctor_cluster;
mod enter;
mod epilogue;
mod health;
mod history;
mod hook;
mod host_list;
mod metrics;
mod mode;
mod moms;
mod nodes;
mod output;
mod picture;
mod plan;
mod plan_ranks;
mod prologue;
mod reconcile;
mod report;
mod setup;
mod show;
mod sources;
mod usage;
mod vet_hook;

use std::time::Duration;

use anyhow::Result;

pub use self::commands::public_program;
use cpusetctl_linux::{
    problem::{ErrorKind, Subject},
    sys::{kill, oom, privilege},
    text,
};

use self::{
    call::Call,
    commands::{Command, Need},
};

/// A hook kills itself this long after its last deadline. Only a wait that no deadline can end
/// takes so long, such as starting a `qstat` whose file server is down.
const OVERTIME: Duration = Duration::from_secs(10);

/// How a command has ended, if it has not failed.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    /// Exit status 0.
    Fine,
    /// Exit status 1: the command has found something that needs attention.
    Findings,
}

/// Runs the command that the program's arguments name, and returns the exit status.
pub fn main() -> u8 {
    let words: Vec<_> = std::env::args_os().collect();
    let (command, given) = commands::parse(&words).unwrap_or_else(|error| {
        if error.use_stderr() && words.iter().any(|word| word == "--json") {
            let said = error.to_string();
            let cause = said.split("\n\n").next().unwrap_or("").replace("\n ", "");
            let failure = ErrorKind::Input.error(cause.trim_start_matches("error: "), "see --help");
            let _ = output::finish_json(Some(&Subject::Usage.mark(failure)));
        }
        error.exit()
    });
    let wants_json = matches!(given.try_get_one("json"), Ok(Some(true)));
    let mut result = run(command, given);
    if wants_json {
        let printed = output::finish_json(result.as_ref().err());
        result = result.and_then(|outcome| printed.map(|()| outcome));
    }
    match result {
        Ok(Outcome::Fine) => 0,
        Ok(Outcome::Findings) => 1,
        Err(error) => {
            match command.needs.contains(&Need::JobsOutput) {
                true => output::complain_to_owner(&text::message(&error)),
                false => output::complain(&text::message(&error)),
            }
            ErrorKind::of(&error).exit_status()
        }
    }
}

/// Gives up the powers that the command doesn't need, and then runs the command.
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
        privilege::reset_hwloc_variables();
        privilege::let_users_read();
    }
    if needs(Need::Priority) {
        kill::raise_priority_above_jobs();
    }
    if needs(Need::KernelLog) {
        oom::open_log();
    }
    if needs(Need::Root) && !needs(Need::AllCapabilities) {
        privilege::drop_capabilities(needs(Need::Devices))?;
    }
    (command.run)(&call, &mut given)
}
