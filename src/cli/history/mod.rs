//! `cpusetctl history`

mod harm;
mod one_job;
mod period;
mod places;
mod tables;

use std::path::PathBuf;

use anyhow::Result;
use cpusetctl_inspect::history::{
    join::InOrder,
    packed::Runs,
    read::{Filter, History},
    sums::{Key, Sum, Sums},
    totals,
};
use cpusetctl_linux::{problem::ErrorKind, sys::process, text};
use serde::Serialize;

use self::{period::period, places::Looked};
use super::{
    Call, Outcome,
    output::{self, LongJson},
    sources,
};

const NO_HISTORY: &str = "this host has no history: each node keeps its own, unless the setting history_dir names a shared directory
  --job ID also asks the server; or run this on one of the job's nodes, or give nodes' histories or accounting logs as files\n";

#[derive(clap::Args)]
pub struct Args {
    /// Only this job; 113051 finds 113051.server, and the members of that array. It is shown host by host, with why it was slow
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
    /// The jobs of observe mode that would have been shrunk, refused or killed
    #[arg(long, conflicts_with = "by")]
    harm: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Nodes' histories and accounting logs, in any mix, plain or packed with gzip, bzip2 or xz; - is standard input [default: this node's history, history_dir, and for --job the server]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    Job,
    /// Each user, with those first who held the most CPU time and didn't use it
    User,
    /// The same for each queue
    Queue,
    /// The same for each group
    Group,
    /// Each host of each job, with its layout
    Host,
}

#[derive(Serialize)]
struct TotalWithRemarks<'a> {
    #[serde(flatten)]
    total: totals::Total<'a>,
    remarks: Vec<String>,
}

/// The fields of the JSON that follow the lists `jobs` and `totals`.
#[derive(Serialize)]
struct RestOfJson<'a> {
    users: Vec<Sum>,
    queues: Vec<Sum>,
    groups: Vec<Sum>,
    arrays: Vec<Sum>,
    damaged: &'a [String],
    notes: &'a [String],
    /// Other users' runs are hidden from the caller.
    only_own: bool,
    /// No files were given, and this host has no history of its own.
    no_history: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let now = process::now();
    let (since, until) = period(args.since.as_deref(), args.until.as_deref(), now)?;
    let filter = Filter {
        job: args.job.as_deref().map(str::parse).transpose()?,
        user: args.user.clone(),
        since,
        until,
    };
    let mut history = History::default();
    let mut looked = match args.files.is_empty() {
        true => {
            let settings = call.settings_or_defaults().0;
            if args.harm {
                harm::add_running(&settings, &filter, &mut history)?;
            }
            places::read(&settings, &filter, &mut history)?
        }
        false => {
            places::read_files(&args.files, &filter, &mut history).map(|()| Looked::default())?
        }
    };
    history.finish(&filter);
    // The node's own file is empty after each rotation, which is not worth a note.
    if !args.files.is_empty() {
        looked.notes = history.notes;
    }

    if args.json && args.harm {
        harm::print(history.runs, true)?;
    } else if args.json {
        print_json(history.runs, &history.damage, looked)?;
    } else {
        let is_empty = history.runs.is_empty();
        match args.by {
            _ if args.harm => harm::print(history.runs, false)?,
            _ if looked.no_history && looked.notes.is_empty() => output::print(NO_HISTORY)?,
            _ if is_empty => output::print("no such runs\n")?,
            By::Job if filter.job.is_some() => one_job::print(history.runs)?,
            By::Job => tables::by_job(&InOrder::of(history.runs))?.print()?,
            By::Host => tables::by_host(history.runs)?,
            By::User => tables::by_key("USER", Key::user, history.runs)?,
            By::Queue => tables::by_key("QUEUE", Key::queue, history.runs)?,
            By::Group => tables::by_key("GROUP", Key::group, history.runs)?,
        }
        if looked.only_own
            && (args.harm
                || is_empty && looked.notes.is_empty()
                || !matches!(args.by, By::Job | By::Host))
        {
            output::print("note: this node shows you only your own runs\n")?;
        }
        output::print(&output::damage_lines(&history.damage))?;
        output::print(&sources::note_lines(&looked.notes))?;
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

fn print_json(runs: Runs, damaged: &[String], mut looked: Looked) -> Result<()> {
    let (runs, mut json) = (InOrder::of(runs), LongJson::start());
    let mut sums = [Key::user, Key::queue, Key::group, Key::array].map(Sums::by);
    let lines = runs.iter().flat_map(|run| run.lines);
    json.list("jobs", lines.map(|line| text::json(&line)))?;
    let mut has_sampled_memory = false;
    let totals = runs.iter().map(|run| {
        let total = totals::total(&run);
        sums.iter_mut().for_each(|sums| sums.add(&total));
        has_sampled_memory |= total.memory_is_sampled;
        let remarks = one_job::remarks(&run, &total);
        text::json(&TotalWithRemarks { total, remarks })
    });
    json.list("totals", totals)?;
    looked
        .notes
        .extend(has_sampled_memory.then(|| tables::SAMPLED_MEMORY.to_owned()));
    let [users, queues, groups, arrays] = sums.map(Sums::finish);
    json.finish(&RestOfJson {
        users,
        queues,
        groups,
        arrays,
        damaged,
        notes: &looked.notes,
        only_own: looked.only_own,
        no_history: looked.no_history,
    })
}
