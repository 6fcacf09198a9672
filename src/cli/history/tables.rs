//! The tables that `history` prints. A figure that ends in `+` is a lower bound, one that starts with
//! `<=` is an upper bound, and `12mb-412mb` lies between those ends.

use anyhow::Result;
use cpusetctl_inspect::history::{
    Line,
    join::{self, InOrder},
    packed::Runs,
    sums::{Key, Sum, Sums},
    totals::{self, Total},
};
use cpusetctl_linux::{
    sys::calendar,
    text::{are_near, between, duration, printable, size},
};
use cpusetctl_pbs::ending;
use itertools::Itertools;

use crate::cli::output::{self, cell, known};

const FIGURES: &str = "WALLTIME\tCPUS\tCPU TIME\tCPU EFF\tMEMORY\tASKED\tMEM EFF\t";
/// A table is aligned and printed this many rows at a time, so that it needn't fit into memory.
const ROWS_AT_ONCE: usize = 20_000;

pub const SAMPLED_MEMORY: &str = "memory from an accounting log is the most that the mom saw at its polls, so the job can have held more; don't size a job by it";

/// Which notes are needed below a table, to explain the figures in it.
#[derive(Default)]
pub struct Notes {
    has_range: bool,
    has_sampled_memory: bool,
    has_part: bool,
}

/// Returns the notes that the caller has to print below the table.
pub fn by_job(runs: &InOrder) -> Result<Notes> {
    let mut notes = Notes::default();
    let rows = runs
        .iter()
        .map(|run| job_row(notes.see(&totals::total(&run))));
    print(
        &format!("JOB\tUSER\tNAME\tHOSTS\tENDED\tHOW\tEXIT\t{FIGURES}"),
        rows,
    )?;
    Ok(notes)
}

pub fn by_host(runs: Runs) -> Result<()> {
    let (runs, mut notes) = (InOrder::of(runs), Notes::default());
    let rows = runs.iter().flat_map(|run| {
        let whole = totals::total(&run);
        let row = |line: &Line| match line.from_server {
            true => host_row(line, notes.see(&whole), &whole),
            false => host_row(line, notes.see(&totals::part(line, &whole)), &whole),
        };
        run.lines.iter().map(row).collect_vec()
    });
    print(
        &format!("JOB\tHOST\tCPUSET\tMEMS\tGPUS\tLIMIT\t{FIGURES}"),
        rows,
    )?;
    notes.print()
}

/// A row for each user, queue or group. `heading` says which.
pub fn by_key(heading: &str, key_of: fn(&Total) -> Option<Key>, runs: Runs) -> Result<()> {
    let (mut sums, mut notes) = (Sums::by(key_of), Notes::default());
    for run in runs.into_batches().flat_map(join::join) {
        sums.add(notes.see(&totals::total(&run)));
    }
    output::print(&of_sums(heading, &sums.finish())?)?;
    notes.print()
}

pub fn of_sums(heading: &str, sums: &[Sum]) -> Result<String> {
    let figures =
        "RUNS\tCPU HOURS HELD\tUSED\tUNUSED\tCPU EFF\tGB HOURS UNUSED\tMEM EFF\tOOM KILLS";
    output::table(&format!("{heading}\t{figures}\t"), sums.iter().map(sum_row))
}

fn print(mut header: &str, rows: impl Iterator<Item = Vec<String>>) -> Result<()> {
    for some in &rows.chunks(ROWS_AT_ONCE) {
        output::print(&output::table(std::mem::take(&mut header), some)?)?;
    }
    Ok(())
}

impl Notes {
    fn see<'a, 'b>(&mut self, total: &'a Total<'b>) -> &'a Total<'b> {
        self.has_range |= total.memory_needed.is_some() && !is_memory_exact(total);
        self.has_sampled_memory |= total.memory_is_sampled;
        self.has_part |= !total.is_whole;
        total
    }

    pub fn print(&self) -> Result<()> {
        let notes = [
            (
                self.has_range,
                "the upper end of memory includes file cache, which the kernel's peak doesn't tell apart; size a job by that end",
            ),
            (self.has_sampled_memory, SAMPLED_MEMORY),
            (
                self.has_part,
                "+ marks a sum that lacks some hosts; for whole jobs, give those hosts' histories or the accounting log",
            ),
        ];
        let wanted = notes.iter().filter(|(is_wanted, _)| *is_wanted);
        output::print(&wanted.map(|(_, note)| format!("note: {note}\n")).join(""))
    }
}

/// Whether the two ends of the job's memory are so close that one figure is enough.
fn is_memory_exact(total: &Total) -> bool {
    let is_near = |most| {
        total
            .memory_needed_at_least
            .is_some_and(|least| are_near(least, most))
    };
    total
        .memory_needed
        .is_some_and(|most| is_near(most) || !total.is_memory_in_doubt)
}

/// The cells under `FIGURES`. `total` is the row's, and `whole` is that of the whole run. They are
/// the same unless the row is for one host.
fn figures(total: &Total, whole: &Total) -> [String; 8] {
    let sum = |figure: Option<String>| known(figure, |text| at_least(text, !total.is_whole));
    let is_exact = is_memory_exact(total);
    let memory = match total.memory_needed {
        Some(sampled) if total.memory_is_sampled => at_least(size(sampled), true),
        Some(most) if is_exact => size(most),
        most => between(total.memory_needed_at_least, most, size),
    };
    let memory_efficiency = match total.memory_efficiency {
        _ if total.memory_request.is_none() => "-".to_owned(),
        Some(sampled) if total.memory_is_sampled => at_least(percent(sampled), true),
        Some(most) if is_exact => percent(most),
        most => between(total.memory_efficiency_at_least, most, percent),
    };
    let threads = total
        .thread_count
        .filter(|_| total.thread_count > total.cpu_count);
    let notes = [
        total.reaped.then(|| "reaped".to_owned()),
        total.lacks_end.then(|| "no end in the log".to_owned()),
        threads.map(|count| format!("{count} threads")),
        (!whole.is_whole).then(|| format!("missing: {}", printable(&whole.missing.in_words()))),
    ];
    let shortest = total.walltime_at_least.or(total.walltime);
    let shortest = shortest.filter(|_| !total.may_have_been_shorter);
    let may_have_more_cpus = !total.is_whole || total.cpu_count_is_at_least;
    [
        between(shortest, total.walltime, duration),
        known(total.cpu_count, |count| {
            at_least(count.to_string(), may_have_more_cpus)
        }),
        sum(total.cpu_seconds.map(duration)),
        known(total.cpu_efficiency, percent),
        memory,
        (total.memory_request).map_or("-".to_owned(), |bytes| sum(Some(size(bytes)))),
        memory_efficiency,
        notes.iter().flatten().join(", "),
    ]
}

fn job_row(total: &Total) -> Vec<String> {
    let hosts = match total.hosts[..] {
        [first, _, _, ..] => format!("{first} and {} more", total.hosts.len() - 1),
        _ => total.hosts.join("+"),
    };
    let about = [
        total.id,
        total.user.unwrap_or(""),
        &format!("{:.20}", total.name.unwrap_or("")),
        &hosts,
        &calendar::spell(total.ended),
        &known(total.ending, |it| ending::in_words(it, total.exit_status)),
        &known(total.exit_status, |status| status.to_string()),
    ]
    .map(|text| cell(&text));
    about.into_iter().chain(figures(total, total)).collect()
}

/// The memory limit of a run on one host.
pub fn limit(line: &Line) -> String {
    let none = if line.is_limit_known() {
        "-"
    } else {
        "unknown"
    };
    line.memory_limit.map_or(none.to_owned(), size)
}

fn host_row(line: &Line, part: &Total, whole: &Total) -> Vec<String> {
    let about = [
        cell(&line.id),
        cell(&format!("{:.40}", line.host)),
        match &line.slots {
            Some(slots) => format!("slots {slots}"),
            None => known(line.cpus.as_ref(), cell),
        },
        known(line.mems.as_ref(), cell),
        known(line.gpus.as_ref(), cell),
        limit(line),
    ];
    about.into_iter().chain(figures(part, whole)).collect()
}

fn sum_row(sum: &Sum) -> Vec<String> {
    let lacks = |runs: usize| runs + sum.runs_in_part > 0;
    let hours = |seconds, lacking| {
        known(seconds, |seconds: f64| {
            at_least(format!("{:.2}", seconds / 3600.0), lacks(lacking))
        })
    };
    let least = sum.memory_efficiency_at_least.or(sum.memory_efficiency);
    let most = sum.memory_efficiency.filter(|_| !sum.memory_is_sampled);
    // A sampled figure is too low, so the memory beyond it is too much.
    let bound = if sum.memory_is_sampled { "<=" } else { "" };
    let unused_memory = known(sum.unused_memory_byte_seconds, |amount| {
        format!("{bound}{:.2}", amount / f64::from(1 << 30) / 3600.0)
    });
    let endings = sum
        .endings
        .iter()
        .filter(|_| matches!(sum.key, Some(Key::Array(_))));
    let mut endings =
        endings.map(|(&how, count)| format!("{count} {}", ending::in_words(how, None)));
    vec![
        cell(&sum.key.as_ref().and_then(Key::name).unwrap_or("?")),
        cell(&sum.runs),
        hours(sum.held_cpu_seconds, sum.runs_without_held_time),
        hours(sum.cpu_seconds, sum.runs_without_cpu_time),
        hours(sum.unused_cpu_seconds, sum.runs_without_cpu_efficiency),
        known(sum.cpu_efficiency, percent),
        unused_memory,
        between(least, most, percent),
        known(sum.oom_kills, |count| {
            at_least(count.to_string(), lacks(sum.runs_without_oom_kills))
        }),
        endings.join(", "),
    ]
}

fn at_least(figure: String, is_bound: bool) -> String {
    if is_bound { figure + "+" } else { figure }
}

pub fn percent(part: f64) -> String {
    format!("{:.0}%", part * 100.0)
}
