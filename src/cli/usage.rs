//! `cpusetctl usage`: shows how many CPUs each user, queue or job holds.

use std::path::PathBuf;

use anyhow::Result;
use cpusetctl_inspect::audit::usage::{self, By, Row, UNKNOWN};
use cpusetctl_linux::problem::ErrorKind;
use cpusetctl_pbs::server::Listing;
use cpusetctl_settings::NodeAccess;
use serde::Serialize;

use super::{
    Call, Outcome,
    output::{self, ALARM, Ink, cell},
    sources,
};

#[derive(clap::Args)]
pub struct Args {
    /// What each row is
    #[arg(long, default_value = "user", ignore_case = true)]
    by: By,
    /// Exit with 1 if a row holds more than N CPUs
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Saved output of qstat and pbsnodes, and accounting logs, in any mix; - is standard input [default: ask the server]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Json<'a> {
    rows: &'a [Row],
    damaged: &'a [String],
    notes: &'a [String],
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let (settings, _) = call.settings_to_look()?;
    let saved = sources::read(&args.files, &settings, Listing::Vnodes)?;
    let (damage, failure) = sources::damage(saved);
    if !args.files.is_empty() && saved.jobs.is_empty() && saved.nodes.is_empty() && !saved.is_idle {
        let cure = "give the output of qstat -f -t, and of pbsnodes -a or on OpenPBS pbsnodes -av";
        return Err(failure.unwrap_or_else(|| sources::lacks(saved, "jobs or nodes", cure)));
    }
    let rows = usage::usage(
        &mut saved.jobs,
        &saved.nodes,
        args.by,
        settings.node_access == NodeAccess::SingleJob,
    );
    let is_over =
        |row: &Row| row.name != UNKNOWN && args.limit.is_some_and(|limit| row.held > limit);

    if args.json {
        output::json(&Json {
            rows: &rows,
            damaged: &damage,
            notes: &saved.notes,
        })?;
    } else {
        let ink = Ink::for_stdout();
        let line = |row: &Row| {
            let over =
                is_over(row).then(|| format!("over the limit of {}", args.limit.unwrap_or(0)));
            let reasons = over
                .into_iter()
                .chain(row.reasons.iter().map(|&reason| reason.to_owned()))
                .collect::<Vec<_>>()
                .join("; ");
            let figure =
                |count, is_at_least| format!("{count}{}", if is_at_least { "+" } else { "" });
            let flagged = if reasons.is_empty() {
                reasons
            } else {
                ink.paint(ALARM, &format!("! {reasons}"))
            };
            vec![
                cell(&row.name),
                cell(&row.jobs),
                figure(row.requested, row.all_are_at_least),
                figure(row.granted, row.all_are_at_least),
                figure(row.held, row.held_is_at_least),
                flagged,
            ]
        };
        let header = format!(
            "{}\tJOBS\tREQUESTED\tGRANTED\tHELD\t",
            format!("{:?}", args.by).to_uppercase()
        );
        let damage = output::damage_lines(&damage) + &sources::note_lines(&saved.notes);
        output::print(&(output::table(&header, rows.iter().map(line))? + &damage))?;
    }
    match failure {
        _ if rows.iter().any(is_over) => Ok(Outcome::Findings),
        Some(failure) => Err(failure),
        None if args.limit.is_some() && rows.iter().any(|row| row.held_is_at_least) => {
            Err(ErrorKind::Input.error(
                "the limit can't be checked: some jobs have figures that are cut short, or hold whole nodes of unknown size", "give the output of qstat -f -t, and of pbsnodes -a or on OpenPBS pbsnodes -av",
            ))
        }
        None if args.limit.is_some() && rows.iter().any(|row| row.name == UNKNOWN) => {
            Err(ErrorKind::Input.error(
                "the limit can't be checked: pbsnodes doesn't say whose its jobs are",
                "add the output of qstat -f",
            ))
        }
        None => Ok(Outcome::Fine),
    }
}
