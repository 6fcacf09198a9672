//! The list of all commands, with the privileges that each needs, and the parsing of the command line.

use std::ffi::OsString;

use anyhow::Result;
use clap::{Arg, ArgMatches, Args, FromArgMatches, value_parser};
use cpusetctl_settings as settings;

use self::Need::*;
use super::{Call, Outcome};

const ABOUT: &str = "A cpuset manager for pbs_mom: qstat and the kernel always agree";
const AFTER_HELP: &str = "\
Exit status: 0 fine; 1 findings; 2 bad call or input; 3 the node or server failed.

The manual, with every setting, is in /usr/share/doc/cpusetctl, or under make install's PREFIX.";

pub struct Command {
    name: &'static str,
    /// The command's line in `--help`. It is empty for a hidden command, which only our own scripts call.
    about: &'static str,
    pub needs: &'static [Need],
    /// Adds the command's options and arguments to clap's definition.
    define: fn(clap::Command) -> clap::Command,
    pub run: fn(&Call, &mut ArgMatches) -> Result<Outcome>,
}

/// Something that `cli::run` has to arrange or keep before a command runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// The command changes the node, or pbs_mom runs it as root. Such a command discards the
    /// environment that it inherited and drops most capabilities. It refuses a settings file that
    /// anyone but root could have written.
    Root,
    /// The command drops no capability, because it rewrites a site's files and has to keep their owners.
    AllCapabilities,
    /// The command keeps the capability that it takes to hide GPUs from a job, or to read which are hidden.
    Devices,
    /// The command reads the kernel's log, to tell why the kernel killed a process. The log is opened
    /// before the capabilities are dropped.
    KernelLog,
    /// The command runs at a high priority, so that it can kill a job's processes faster than they fork.
    Priority,
    /// The command's errors go into a job's output file, where a write can block.
    JobsOutput,
    /// The command leaves the caller's environment and umask as they are, because it runs a program
    /// of the caller's.
    Environment,
}

/// Makes a `Command` of each row. A row has the module, the name, the needs and the line of help.
/// The module has to define a struct `Args` and a function `run`.
macro_rules! commands {
    ($($module:ident $name:literal $needs:tt $about:literal,)*) => {
        &[$(Command {
            name: $name,
            about: $about,
            needs: &$needs,
            define: super::$module::Args::augment_args,
            run: |call, given| {
                super::$module::run(call, FromArgMatches::from_arg_matches_mut(given)?)
            },
        }),*]
    };
}

const ALL: &[Command] = commands! {
    setup "setup" [Root, AllCapabilities]
        "Wire the hooks into pbs_mom, or take them out again",
    show "show" []
        "Show this node's jobs, or the named ones from any host: where they run, and what they use",
    audit "audit" []
        "Compare the server with the kernel: on this node, on all, or from saved output",
    usage "usage" []
        "Count the CPUs that jobs asked for, were granted, and keep from others",
    history "history" []
        "List the runs that have ended, with what they used",
    nodes "nodes" []
        "Draw the cluster: each node's slots, and where there is room",
    doctor "doctor" []
        "Check this node or all nodes, and say how to mend each fault",
    config "config" []
        "Check a settings file anywhere, and print what is in force and why",
    reconcile "reconcile" [Root, Devices, KernelLog]
        "Repair what audit finds on this node",
    health "health" [Root, Priority]
        "Say in one line whether this node can start jobs, for pbs_mom or NHC",
    metrics "metrics" []
        "Print this node's state for Prometheus",
    plan "plan" []
        "Place jobs on this or another machine, and change nothing",
    bind "bind" [Environment]
        "Run a command on its rank's share of the job's CPUs and GPUs, under any launcher",
    create "create" [Root, Devices]
        "Make a job's cpuset by hand",
    attach "attach" [Root]
        "Move processes into a job's cpuset",
    enter "enter" [Environment]
        "Run a command in one of your own jobs on this node, and take your ssh login along",
    destroy "destroy" [Root, KernelLog, Priority]
        "Kill a job's processes and remove its cpuset",
    report "report" [Root, Devices]
        "Print the kernel's state as one line, for pbs_mom",
    prologue "prologue" [Root, Devices, KernelLog, JobsOutput]
        "What pbs_mom calls before a job",
    epilogue "epilogue" [Root, KernelLog, Priority, JobsOutput]
        "What pbs_mom calls after a job",
    hook "hook" [Root, Devices, KernelLog]
        "What OpenPBS's hook calls",
    adopt "adopt" [Root]
        "What pam_exec calls: put an ssh login into the user's job",
    vet_hook "vet-hook" [Root, JobsOutput] "",
    mode "mode" [] "",
};

/// Returns the command that `words` call for and its arguments, which include `config`.
/// clap returns the text of `--help` and `--version` as an error too.
pub fn parse(words: &[OsString]) -> Result<(&'static Command, ArgMatches), clap::Error> {
    // Defining every command would take a tenth of a call's instructions. So the first try defines only
    // the commands whose names occur in `words`. The second try defines all, for help and for errors.
    let parse_as = |program: clap::Command| program.try_get_matches_from(words);
    let mut matches = parse_as(program(|each| words.iter().any(|word| word == each.name)))
        .or_else(|_| parse_as(program(|_| true)))?;
    let (name, given) = matches.remove_subcommand().expect("one is required");
    let command = ALL.iter().find(|each| each.name == name);
    Ok((command.expect("it was defined from this list"), given))
}

/// The command line without its hidden commands, for the man pages and the completions.
pub fn public_program() -> clap::Command {
    program(|each| !each.about.is_empty())
}

/// clap's definition of the command line, with the commands that pass `is_wanted`.
fn program(is_wanted: impl Fn(&Command) -> bool) -> clap::Command {
    let config = Arg::new("config")
        .long("config")
        .global(true)
        .value_name("FILE")
        .value_parser(value_parser!(std::path::PathBuf))
        .default_value(settings::DEFAULT_PATH)
        .help("The settings file; only the default may be absent");
    let define = |each: &Command| {
        let command = clap::Command::new(each.name).about(each.about);
        (each.define)(command.hide(each.about.is_empty()))
    };
    clap::Command::new("cpusetctl")
        .version(env!("CARGO_PKG_VERSION"))
        .about(ABOUT)
        .after_help(AFTER_HELP)
        .subcommand_required(true)
        .arg_required_else_help(true)
        .arg(config)
        .subcommands(ALL.iter().filter(|each| is_wanted(each)).map(define))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        program(|_| true).debug_assert();
    }

    #[test]
    fn an_argument_that_is_a_commands_name_is_no_command() {
        let line = "cpusetctl --config setup prologue 1.srv show destroy --json";
        let words: Vec<_> = line.split(' ').map(OsString::from).collect();
        let (command, given) = parse(&words).unwrap();
        assert_eq!(command.name, "prologue");
        assert!(given.get_raw("config").unwrap().eq(["setup"]));
        assert_eq!(given.get_raw("arguments").unwrap().len(), 4);
    }
}
