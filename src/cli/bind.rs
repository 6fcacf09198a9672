//! `cpusetctl bind`: runs a command on its rank's share of the job. It runs as the job's user.

use std::{
    ffi::OsString,
    io::{self, Write},
    path::Path,
};

use anyhow::{Context, Result};
use cpusetctl_linux::{
    machine::Machine,
    sets::Cpus,
    sys::{own_process, privilege, process},
    text::printable,
};
use cpusetctl_node::store::Store;
use cpusetctl_settings as settings;

use super::{
    Call, Outcome,
    output::{self, cell},
};
use crate::bind::{
    Environment,
    gpus::{self, Offered},
    job::{self, Job},
    rank::{self, Rank},
    shares::{self, Division},
    variables,
};

#[derive(clap::Args)]
#[command(after_help = "Example: mpirun -n 8 cpusetctl bind ./solver")]
pub struct Args {
    /// Use all the hardware threads of the rank's cores, and not one of each
    #[arg(long)]
    smt: bool,
    /// Give each rank exactly so many CPUs [default: as many as possible]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    threads: Option<u16>,
    /// This rank's number on this host, from 0 [default: from the launcher]
    #[arg(long, value_name = "I")]
    rank: Option<usize>,
    /// The number of ranks on this host [default: from the launcher, or else 1]
    #[arg(long, value_name = "N")]
    of: Option<usize>,
    /// Print the rank's host, CPUs, memory nodes and GPUs: on standard error, or without a COMMAND on standard output
    #[arg(long)]
    report: bool,
    /// A program and its arguments
    #[arg(
        value_name = "COMMAND",
        required_unless_present = "report",
        trailing_var_arg = true
    )]
    command: Vec<OsString>,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    // The command gets the caller's variables, but our own hwloc must not go by them.
    let environment = Environment::of_this_process();
    privilege::reset_hwloc_variables();

    let rank = rank::find((args.rank, args.of), &environment)?;
    let store = Store::of_this_node();
    let job = Job::of_this_process(&store);
    // Outside a job and without a launcher, a narrower affinity is the user's own `taskset`.
    if job.id.is_some() || rank::has_mpi_launcher(&environment) {
        own_process::unbind().context("can't take the launcher's binding off")?;
    }
    let cpus = own_process::cpus().context("can't read the CPUs that this process may use")?;
    let machine = job::machine(&store, &cpus)?;

    let division = Division {
        ranks: rank.count,
        smt: args.smt,
        threads: args.threads.map(usize::from),
    };
    let (gpu_nodes, offered) = job.gpus(&environment, || call.settings_or_defaults().0.gpus)?;
    let shares = shares::divide(&machine, &cpus, &gpu_nodes, division)?;
    let own_gpus = gpus::deal(&machine, &shares, &offered).swap_remove(rank.number);
    let own_cpus = &shares[rank.number];
    own_process::bind_to(own_cpus).with_context(|| format!("can't bind to CPUs {own_cpus}"))?;

    if args.report {
        let line = report(rank, &job, machine, own_cpus, &own_gpus)?;
        if args.command.is_empty() {
            return output::print(&line).map(|()| Outcome::Fine);
        }
        // One write keeps the ranks' lines apart.
        let _ = io::stderr().write_all(line.as_bytes());
    }
    let (is_asked_for, asked_openpbs) = (args.threads.is_some(), job.has_asked_for("ompthreads="));
    let mut changes =
        variables::for_threads(&environment, own_cpus.len(), is_asked_for, asked_openpbs);
    changes.extend(gpus::variables(&own_gpus, &environment));
    become_command(&args.command, environment.with(changes))
}

fn report(
    rank: Rank,
    job: &Job,
    mut machine: Machine,
    cpus: &Cpus,
    gpus: &[&Offered],
) -> Result<String> {
    if let Some(allowed) = process::memory_nodes(process::own_pid()) {
        machine.restrict(cpus, &allowed);
    }
    Ok(format!(
        "cpusetctl: rank {} of {} on {}: cpus {cpus} mems {} gpus {}{}\n",
        rank.number,
        rank.count,
        printable(&settings::this_host()?),
        cell(&machine.nearest_memory(cpus).unwrap_or_default()),
        cell(&gpus::label(gpus)),
        if job.id.is_some() { "" } else { " (in no job)" }
    ))
}

/// Exits as a shell does if the command can't be run: with 127 if it isn't there, and else with 126.
fn become_command(command: &[OsString], variables: Vec<(OsString, OsString)>) -> ! {
    let error = own_process::replace_with(command, variables);
    let (status, cure) = match error.kind() {
        io::ErrorKind::NotFound
            if command[0].as_encoded_bytes().contains(&b'/') && Path::new(&command[0]).exists() =>
        {
            (
                127,
                "correct the interpreter in its #! line, and see that its lines don't end as on Windows",
            )
        }
        io::ErrorKind::NotFound => (
            127,
            "give its path, as in ./solver, or add its directory to PATH on every host",
        ),
        _ => (126, "see that it is a program, and that you may execute it"),
    };
    let name = printable(&command[0].to_string_lossy());
    output::complain(&format!(
        "can't run {name}: {error}\n  mend it with: {cure}"
    ));
    std::process::exit(status)
}
