//! What `history --job` prints: the job's runs, each host's figures, and in words why the job died or
//! was slow. An array gets its total in place of the hosts.

use anyhow::Result;
use cpusetctl_inspect::history::{
    Line,
    join::{InOrder, Joined},
    packed::Runs,
    sums::{Key, Sums},
    totals::{self, Total},
};
use cpusetctl_linux::text::{duration, printable, size, size_between};
use cpusetctl_moms::summary;
use cpusetctl_node::process_limit;
use cpusetctl_pbs::{gpu_use, slowness};
use itertools::Itertools;

use super::tables::{self, percent};
use crate::cli::output::{self, cell, known};

/// A run that used less than this part of its CPUs was idle.
const IDLE: f64 = 0.1;
/// No more runs than this get their remarks printed, as in an array whose members all failed alike.
const MOST_REMARKS: usize = 10;

const NO_WAITS: &str =
    "The kernel measures waits only on cgroup v2, and some kernels only if booted with psi=1.\n";

pub fn print(runs: Runs) -> Result<()> {
    let runs = InOrder::of(runs);
    let notes = tables::by_job(&runs)?;
    let (mut arrays, mut hosts, mut said) = (Sums::by(Key::array), Vec::new(), Vec::new());
    let mut gpus = Vec::new();
    let mut lacks_waits = false;
    let is_one_job = runs.iter().map(|run| run.lines[0].id.clone()).all_equal();
    for run in runs.iter() {
        let total = totals::total(&run);
        if is_one_job {
            hosts.extend(run.hosts().map(|line| host_row(line, &total)));
            gpus.extend(run.hosts().flat_map(gpu_rows));
            lacks_waits |= (run.hosts())
                .any(|line| line.cpu_seconds.is_some() && line.cpu_stall_seconds.is_none());
        } else {
            arrays.add(&total);
        }
        let about = |remark: String| format!("job {}: {remark}", total.id);
        said.extend(remarks(&run, &total).into_iter().map(about));
    }
    let mut parts = Vec::new();
    if !hosts.is_empty() {
        let header = "HOST\tCPUSET\tLIMIT\tCPU TIME\tCPU EFF\tMEMORY\tCPU WAIT\tMEM WAIT\tIO WAIT\tLIMIT HITS\tREMOTE\tOOM KILLS";
        let why_unknown = if lacks_waits { NO_WAITS } else { "" };
        parts.push(output::table(header, hosts)? + why_unknown);
    }
    if !gpus.is_empty() {
        parts.push(output::table("HOST\tGPU\tUUID", gpus)?);
    }
    let arrays = arrays.finish();
    if !arrays.is_empty() {
        parts.push(tables::of_sums("ARRAY", &arrays)?);
    }
    if said.len() > MOST_REMARKS {
        let more = said.split_off(MOST_REMARKS).len();
        said.push(format!("and {more} more such remarks, which --json has"));
    }
    parts.extend((!said.is_empty()).then(|| said.iter().map(|it| printable(it) + "\n").join("")));
    output::print(&parts.iter().map(|part| format!("\n{part}")).join(""))?;
    notes.print()
}

/// Why the run died or was slow, where the figures make that plain, and what its GPUs did. Of several
/// hosts with the same trouble, the worst is named.
pub fn remarks(run: &Joined, total: &Total) -> Vec<String> {
    let killed = Vec::from_iter(run.hosts().filter(|line| line.oom_kills > Some(0)));
    let kill = killed.iter().max_by_key(|line| line.oom_kills).map(|line| {
        let others = match killed.len() {
            1 => String::new(),
            count => format!(" and {} more hosts", count - 1),
        };
        let advice = match line.memory_limit.filter(|_| line.has_met_its_limit()) {
            Some(limit) => format!(", where its limit was {}; ask for more", size(limit)),
            None => "; the job's output says why".to_owned(),
        };
        format!(
            "the kernel killed a process for lack of memory on {}{others}{advice}",
            line.host
        )
    });
    let longest_wait = |line: &Line| {
        slowness::shares(line)
            .into_iter()
            .flatten()
            .fold(0.0, f64::max)
    };
    let slow = run
        .hosts()
        .filter_map(|line| Some((line, slowness::why(line)?)));
    let slow = slow.max_by(|one, other| longest_wait(one.0).total_cmp(&longest_wait(other.0)));
    let on_host = |(line, remark): (&Line, String)| match total.hosts.len() {
        1 => remark,
        _ => format!("on {} {remark}", line.host),
    };
    // A job that was killed has been told to ask for more already.
    let slow = slow.filter(|_| kill.is_none()).map(on_host);
    let refusal = run.hosts().find_map(process_limit::explain);
    let left = run
        .hosts()
        .filter(|line| line.memory_left >= Some(summary::NOTABLE_LEFTOVERS));
    let left = left.max_by_key(|line| line.memory_left).and_then(|line| {
        let bytes = size(line.memory_left?);
        Some(on_host((
            line,
            format!("it left {bytes} in /dev/shm, other tmpfs or shared memory"),
        )))
    });
    let idle = || {
        let is_judged = kill.is_none() && total.walltime >= Some(slowness::SHORTEST_JUDGED_SECONDS);
        let used = total
            .cpu_efficiency
            .filter(|&used| is_judged && used < IDLE)?;
        Some(format!(
            "its CPUs were idle {:.0} % of the time: it slept, or waited for the network or a file server",
            (1.0 - used) * 100.0
        ))
    };
    let on_any_host = || {
        let of_host = run
            .hosts()
            .find_map(|line| Some((line, gpu_use::in_words(line)?)));
        of_host.map(on_host)
    };
    let gpus = gpu_use::in_words(&gpus_of_all_hosts(run, total)).or_else(on_any_host);
    // Idle CPUs are no fault of a job that works on its GPUs.
    let slow = slow.or_else(|| idle().filter(|_| total.gpu_utilization < Some(IDLE)));
    kill.into_iter()
        .chain(refusal)
        .chain(slow)
        .chain(gpus)
        .chain(left)
        .collect()
}

/// A line that has only the figures of all the run's GPUs, and the fewest samples behind any host's.
fn gpus_of_all_hosts(run: &Joined, total: &Total) -> Line {
    let count: usize = run
        .lines
        .iter()
        .filter_map(|line| Some(line.gpus.as_ref()?.len()))
        .sum();
    Line {
        gpus: Some((0..count as u32).collect()),
        gpu_samples: run.hosts().filter_map(|line| line.gpu_samples).min(),
        gpu_utilization: total.gpu_utilization,
        gpu_memory_peak: total.gpu_memory_peak,
        gpu_joules: total.gpu_joules,
        ..Line::default()
    }
}

fn gpu_rows(line: &Line) -> impl Iterator<Item = Vec<String>> {
    let numbers = line.gpus.iter().flat_map(|gpus| gpus.iter());
    let gpus = numbers.zip(line.gpu_uuids.iter().flatten());
    gpus.map(|(number, uuid)| vec![cell(&line.host), cell(&number), cell(uuid)])
}

fn host_row(line: &Line, whole: &Total) -> Vec<String> {
    let or_dash = |text: Option<String>| text.unwrap_or("-".to_owned());
    let about = [
        cell(&line.host),
        known(line.cpus.as_ref(), cell),
        tables::limit(line),
        known(line.cpu_seconds, duration),
        known(totals::part(line, whole).cpu_efficiency, percent),
        size_between(line.memory_peak_without_cache, line.memory_at_most()),
    ];
    let waits = slowness::shares(line).map(|share| known(share, percent));
    let rest = [
        or_dash(line.memory_limit_hits.map(|hits| hits.to_string())),
        known(line.remote_memory_share, percent),
        known(line.oom_kills, |count| count.to_string()),
    ];
    about.into_iter().chain(waits).chain(rest).collect()
}
