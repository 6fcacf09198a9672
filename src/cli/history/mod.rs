//! `cpusetctl history`

mod period;
mod tables;

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::Result;
use cpusetctl_inspect::history::{
    file,
    join::InOrder,
    read::{Filter, History},
    readers, totals,
    users::{UserTotal, Users},
};
use cpusetctl_linux::{
    problem::ErrorKind,
    sys::{input, process},
    text,
};
use nix::unistd::getuid;
use serde::Serialize;

use self::period::period;
use super::{
    Call, Outcome,
    output::{self, LongJson},
    sources,
};

const NO_HISTORY: &str =
    "this host has no history: each node keeps its own, from the first job that ends there
  run this on one of the job's nodes, or give nodes' histories or accounting logs as files\n";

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
    /// Nodes' histories and accounting logs, in any mix, plain or packed with gzip, bzip2 or xz; - is standard input [default: this node's history]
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

/// The fields of the JSON that follow the lists `jobs` and `totals`.
#[derive(Serialize)]
struct RestOfJson<'a> {
    users: Vec<UserTotal>,
    damaged: &'a [String],
    notes: &'a [String],
    /// Other users' runs are hidden from the caller.
    only_own: bool,
    /// No files were given, and this host has no history of its own.
    no_history: bool,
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
    let has_files = !args.files.is_empty();
    let paths = match &own_only {
        Some(directory) => file::paths(directory)?,
        None if args.files.is_empty() => file::paths(file::DIRECTORY.as_ref())?,
        None => args.files,
    };
    let no_history = paths.is_empty() && own_only.is_none();
    let mut history = History::default();
    for path in paths {
        let (name, input) = input::open(&path, "a node's history or an accounting log")?;
        history.read(&name, input, &filter)?;
    }
    history.finish(&filter);
    // The node's own file is empty after each rotation, which is not worth a note.
    let mut notes = if has_files { history.notes } else { Vec::new() };

    if args.json {
        let (runs, mut users) = (InOrder::of(history.runs), Users::default());
        let mut json = LongJson::start();
        let lines = runs.iter().flat_map(|run| run.lines);
        json.list("jobs", lines.map(|line| text::json(&line)))?;
        let mut has_sampled_memory = false;
        let totals = runs.iter().map(|run| {
            let total = totals::total(&run);
            users.add(&total);
            has_sampled_memory |= total.memory_is_sampled;
            text::json(&total)
        });
        json.list("totals", totals)?;
        notes.extend(has_sampled_memory.then(|| tables::SAMPLED_MEMORY.to_owned()));
        json.finish(&RestOfJson {
            users: users.finish(),
            damaged: &history.damage,
            notes: &notes,
            only_own: own_only.is_some(),
            no_history,
        })?;
    } else {
        let is_empty = history.runs.is_empty();
        match args.by {
            _ if no_history => output::print(NO_HISTORY)?,
            _ if is_empty => output::print("no such runs\n")?,
            By::Job => tables::by_job(history.runs)?,
            By::Host => tables::by_host(history.runs)?,
            By::User => tables::by_user(history.runs)?,
        }
        if own_only.is_some() && (is_empty || args.by == By::User) {
            output::print("note: this node shows you only your own runs\n")?;
        }
        output::print(&output::damage_lines(&history.damage))?;
        output::print(&sources::note_lines(&notes))?;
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

/// The directory with the caller's own runs. `None` if the caller can read the node's whole history.
fn directory_of_own_runs() -> Option<PathBuf> {
    let directory = Path::new(file::DIRECTORY);
    let can_read = |path: &PathBuf| File::open(path).is_ok();
    if file::paths(directory).is_ok_and(|paths| paths.iter().all(can_read)) {
        return None;
    }
    readers::directory_of_user(directory, getuid().as_raw())
}
