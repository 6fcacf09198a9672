//! `cpusetctl history`

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::Result;
use nix::unistd::getuid;
use serde::Serialize;

use super::{
    Call, Outcome,
    output::{self, cell, known},
    sources,
};
use crate::{
    history::{
        Run, file,
        read::{Filter, History},
        readers,
        totals::{self, Total, UserTotal},
    },
    problem::ErrorKind,
    sys::{calendar, process},
    text::{duration, size},
};

const DAY: u64 = 86_400;

#[derive(clap::Args)]
pub struct Args {
    /// Only this job; 113051 finds 113051.server, and the members of that array
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Only this user's jobs
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only runs that ended at or after WHEN: 2024-03-02, '2024-03-02 08:30', yesterday, 12h, 7d, or seconds since 1970
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Only runs that started at or before WHEN; a day counts to its end
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// What each row is
    #[arg(long, default_value = "job", ignore_case = true)]
    by: By,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Nodes' histories and accounting logs, in any mix, plain or gzipped; - is standard input [default: this node's history]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    Job,
    User,
    /// Each host of each job, with its layout
    Host,
}

#[derive(Serialize)]
struct Json<'a> {
    jobs: Vec<&'a Run>,
    totals: &'a [Total<'a>],
    users: &'a [UserTotal<'a>],
    damaged: &'a [String],
    /// Other users' runs are hidden from the caller.
    only_own: bool,
}

pub fn run(_: &Call, args: Args) -> Result<Outcome> {
    let now = process::now();
    let (since, until) = period(args.since.as_deref(), args.until.as_deref(), now)?;
    let filter = Filter {
        job: args.job.as_deref().map(str::parse).transpose()?,
        user: args.user.clone(),
        since,
        until,
    };
    let own_only = (args.files.is_empty())
        .then(directory_of_own_runs)
        .flatten();
    let paths = match &own_only {
        Some(directory) => file::paths(directory)?,
        None if args.files.is_empty() => file::paths(file::DIRECTORY.as_ref())?,
        None => args.files,
    };
    let mut history = History::default();
    for path in paths {
        let (name, input) = sources::open(&path, "a node's history or an accounting log")?;
        history.read(&name, input, &filter);
    }

    let runs = totals::group(&mut history.runs);
    let lines = runs.iter().flatten().copied();
    let totals: Vec<_> = runs.iter().map(|run| totals::total(run)).collect();
    let users = totals::by_user(&totals);
    if args.json {
        output::json(&Json {
            jobs: lines.collect(),
            totals: &totals,
            users: &users,
            damaged: &history.damage,
            only_own: own_only.is_some(),
        })?;
    } else {
        let mut text = match args.by {
            _ if runs.is_empty() => "no such runs\n".to_owned(),
            By::Job => output::table(
                &format!("JOB\tUSER\tNAME\tHOSTS\tENDED\t{FIGURES}"),
                totals.iter().map(job_row),
            )?,
            By::Host => output::table(
                &format!("JOB\tHOST\tCPUSET\tMEMS\tGPUS\tLIMIT\t{FIGURES}"),
                lines.map(host_row),
            )?,
            By::User => output::table(
                "USER\tRUNS\tCPU HOURS HELD\tUSED\tCPU EFF\tMEM EFF\tOOM KILLS",
                users.iter().map(user_row),
            )?,
        };
        if own_only.is_some() && (runs.is_empty() || args.by == By::User) {
            text += "note: this node shows you only your own runs\n";
        }
        text += &output::damage_lines(&history.damage);
        output::print(&text)?;
    }
    match history.damage.first() {
        Some(first) => Err(ErrorKind::Input.error(
            format!(
                "damaged lines left out: {}; the first: {first}",
                history.damaged
            ),
            "mend or remove them, and give only nodes' histories and accounting logs",
        )),
        None => Ok(Outcome::Fine),
    }
}

/// For a caller who can't read the node's whole history.
fn directory_of_own_runs() -> Option<PathBuf> {
    let directory = Path::new(file::DIRECTORY);
    let can_read = |path: &PathBuf| File::open(path).is_ok();
    if file::paths(directory).is_ok_and(|paths| paths.iter().all(can_read)) {
        return None;
    }
    readers::directory_of_user(directory, getuid().as_raw())
}

const FIGURES: &str = "WALLTIME\tCPUS\tCPU TIME\tCPU EFF\tMEMORY\tASKED\tMEM EFF\t";

fn figures(total: &Total) -> [String; 8] {
    let killed = (total.oom_kills > Some(0)).then_some("killed for memory");
    let notes: Vec<_> = killed
        .into_iter()
        .chain(total.reaped.then_some("reaped"))
        .collect();
    [
        known(total.walltime, duration),
        known(total.cpu_count, |count| count.to_string()),
        known(total.cpu_seconds, duration),
        known(total.cpu_efficiency, percent),
        known(total.memory_needed, size),
        total.memory_request.map_or("-".to_owned(), size),
        total
            .memory_request
            .map_or("-".to_owned(), |_| known(total.memory_efficiency, percent)),
        notes.join(", "),
    ]
}

fn job_row(total: &Total) -> Vec<String> {
    let hosts = match total.hosts[..] {
        [first, _, _, ..] => format!("{first} and {} more", total.hosts.len() - 1),
        _ => total.hosts.join("+"),
    };
    let name = total.first.name.as_deref().unwrap_or("");
    let about = [
        total.id,
        total.first.user.as_deref().unwrap_or(""),
        &format!("{name:.20}"),
        &hosts,
        &calendar::spell(total.ended),
    ]
    .map(|text| cell(&text));
    about.into_iter().chain(figures(total)).collect()
}

fn host_row(line: &Run) -> Vec<String> {
    let about = [
        cell(&line.id),
        cell(&format!("{:.40}", line.host)),
        known(line.cpus.as_ref(), cell),
        known(line.mems.as_ref(), cell),
        known(line.gpus.as_ref(), cell),
        line.memory_limit.map_or("-".to_owned(), size),
    ];
    about
        .into_iter()
        .chain(figures(&totals::total(&[line])))
        .collect()
}

fn user_row(sum: &UserTotal) -> Vec<String> {
    let hours = |seconds: f64| format!("{:.2}", seconds / 3600.0);
    let at_least = if sum.runs_without_cpu_time > 0 {
        "+"
    } else {
        ""
    };
    vec![
        cell(&sum.user.unwrap_or("?")),
        cell(&sum.runs),
        known(sum.held_cpu_seconds, hours),
        known(sum.cpu_seconds, |seconds| hours(seconds) + at_least),
        known(sum.cpu_efficiency, percent),
        known(sum.memory_efficiency, percent),
        known(sum.oom_kills, |count| count.to_string()),
    ]
}

fn percent(part: f64) -> String {
    format!("{:.0}%", part * 100.0)
}

fn period(
    since: Option<&str>,
    until: Option<&str>,
    now: u64,
) -> Result<(Option<u64>, Option<u64>)> {
    let end_of = |text: &str| {
        let word = text.trim().to_ascii_lowercase();
        let is_day =
            word.contains('-') && !word.contains(':') || word == "today" || word == "yesterday";
        parse_time(text, now).map(|time| if is_day { time + DAY - 1 } else { time })
    };
    let since = since.map(|text| parse_time(text, now)).transpose()?;
    match until.map(end_of).transpose()? {
        Some(until) if since > Some(until) => {
            Err(ErrorKind::Input.error("--since is later than --until", "swap them"))
        }
        until => Ok((since, until)),
    }
}

/// In seconds since 1970. A date is in this host's time zone.
fn parse_time(text: &str, now: u64) -> Result<u64> {
    let lower = text.trim().to_ascii_lowercase();
    let midnight = |time| calendar::parse(calendar::spell(time).split(' ').next()?, "%Y-%m-%d");
    let digits = lower
        .find(|character: char| !character.is_ascii_digit())
        .unwrap_or(lower.len());
    let (number, unit) = lower.split_at(digits);
    let ago = |seconds: u64| {
        Some(now.saturating_sub(number.parse::<u64>().ok()?.saturating_mul(seconds)))
    };
    let time = match unit.trim().trim_end_matches(" ago") {
        "now" if number.is_empty() => Some(now),
        "today" if number.is_empty() => midnight(now),
        "yesterday" if number.is_empty() => midnight(now).and_then(|today| midnight(today - 1)),
        // Fewer digits would be a year or a day, such as 20240302.
        "" if number.len() > 8 || number == "0" => number.parse().ok(),
        "s" => ago(1),
        "m" | "min" | "minute" | "minutes" => ago(60),
        "h" | "hour" | "hours" => ago(3600),
        "d" | "day" | "days" => ago(DAY),
        "w" | "week" | "weeks" => ago(7 * DAY),
        _ if number.len() == 4 => ["", " %H:%M", " %H:%M:%S"].iter().find_map(|clock| {
            calendar::parse(&lower.replace('t', " "), &format!("%Y-%m-%d{clock}"))
        }),
        _ => None,
    };
    time.ok_or_else(|| {
        ErrorKind::Input.error(
            format!("\"{text:.40}\" is not a time"),
            "write it as 2024-03-02, '2024-03-02 08:30', yesterday, 12h or 7d",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_of_one_day_has_all_of_it_and_none_runs_backwards() {
        let (since, until) = period(Some("2024-03-01"), Some("2024-03-01"), 0).unwrap();
        assert_eq!(until.unwrap() - since.unwrap(), DAY - 1);
        assert!(period(Some("2024-03-02"), Some("2024-03-01"), 0).is_err());
    }

    #[test]
    fn a_time_is_read_in_each_spelling_and_an_ambiguous_one_is_refused() {
        let now = parse_time("2024-03-02 08:30:05", 0).unwrap();
        for (text, expected) in [
            ("2024-03-01", "2024-03-01 00:00"),
            ("2024-03-01T23:59", "2024-03-01 23:59"),
            (" Yesterday", "2024-03-01 00:00"),
            ("today", "2024-03-02 00:00"),
            ("90m", "2024-03-02 07:00"),
            ("2 days ago", "2024-02-29 08:30"),
            (&now.to_string(), "2024-03-02 08:30"),
        ] {
            assert_eq!(
                calendar::spell(parse_time(text, now).unwrap()),
                expected,
                "{text}"
            );
        }
        for text in [
            "",
            "03/02/2024",
            "24-03-02",
            "2024-02-30",
            "20240302",
            "7",
            "d",
            "2024-03-02 8",
        ] {
            assert!(parse_time(text, now).is_err(), "{text}");
        }
    }
}
