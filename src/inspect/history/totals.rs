//! The figures of one run, over all its hosts. Pure.

use std::collections::HashMap;

use cpusetctl_pbs::missing_hosts::MissingHosts;
use serde::Serialize;

use super::{
    Ending, Line,
    join::{Joined, seconds_before_start},
};

/// The figures of one run. A figure is `None` if any host lacks it.
///
/// If `is_whole` is false, the input lacks some of the run's hosts. The sums are then those of
/// `hosts`, and so less than the job's. The efficiencies and `memory_needed` would mislead, so they
/// are `None`.
#[derive(Debug, Serialize)]
pub struct Total<'a> {
    pub id: &'a str,
    #[serde(skip)]
    pub user: Option<&'a str>,
    #[serde(skip)]
    pub name: Option<&'a str>,
    #[serde(skip)]
    pub queue: Option<&'a str>,
    #[serde(skip)]
    pub group: Option<&'a str>,
    pub hosts: Vec<&'a str>,
    pub is_whole: bool,
    #[serde(flatten)]
    pub missing: MissingHosts<'a>,
    pub ended: u64,
    pub exit_status: Option<i32>,
    /// A kill for memory on any host makes this `OutOfMemory`, whatever the exit status is.
    pub ending: Option<Ending>,
    pub walltime: Option<f64>,
    /// If `walltime` is only an upper bound and a lower bound is known, this is the lower bound.
    pub walltime_at_least: Option<f64>,
    /// The run was reaped, so it ended at some time before `walltime` was over.
    #[serde(skip)]
    pub may_have_been_shorter: bool,
    pub cpu_count: Option<u64>,
    /// The job had its hosts to itself, and the log doesn't tell how many CPUs they have.
    pub cpu_count_is_at_least: bool,
    /// The job's hardware threads, which are more than `cpu_count` where a CPU is a core.
    pub thread_count: Option<u64>,
    pub cpu_seconds: Option<f64>,
    /// The CPU time that the job could have used.
    #[serde(skip)]
    pub held_seconds: Option<f64>,
    #[serde(skip)]
    pub held_is_at_least: bool,
    pub cpu_efficiency: Option<f64>,
    /// The sum of each host's peak. This is never less than what the job held, unless
    /// `memory_is_sampled`.
    pub memory_needed: Option<u64>,
    /// The lower end, where that differs from `memory_needed`.
    pub memory_needed_at_least: Option<u64>,
    pub memory_request: Option<u64>,
    pub memory_efficiency: Option<f64>,
    pub memory_efficiency_at_least: Option<f64>,
    /// `memory_needed` and `memory_efficiency` are from an accounting log. The log has the mom's
    /// highest sample, so the job can have held more.
    pub memory_is_sampled: bool,
    /// The job may have held less than `memory_needed`.
    #[serde(skip)]
    pub is_memory_in_doubt: bool,
    pub oom_kills: Option<u64>,
    /// `oom_kills` is known for only some of the job's hosts.
    pub oom_kills_is_at_least: bool,
    /// The longest time that any one host waited, since a job goes at the pace of its slowest host.
    pub cpu_stall_seconds: Option<f64>,
    pub memory_stall_seconds: Option<f64>,
    pub io_stall_seconds: Option<f64>,
    pub memory_limit_hits: Option<u64>,
    /// The highest share on any one host.
    pub remote_memory_share: Option<f64>,
    /// The GPUs' figures are estimates from samples. They are `None` if a host with GPUs lacks them.
    pub gpu_utilization: Option<f64>,
    pub gpu_memory_peak: Option<u64>,
    pub gpu_joules: Option<f64>,
    pub reaped: bool,
    /// The input has only the run's start, so what the run used is unknown.
    pub lacks_end: bool,
}

/// The bounds on a run's walltime. `least` is `None` where `most` is exact.
#[derive(Clone, Copy)]
struct Walltime {
    least: Option<f64>,
    most: Option<f64>,
}

/// The figures of the whole run.
pub fn total(run: &Joined) -> Total<'_> {
    let missing = match run.servers {
        Some(_) => MissingHosts::none(),
        None => MissingHosts::among(&run.lines),
    };
    let servers = run.servers.as_deref();
    sum_up(&run.lines, servers, &run.parts, walltime(run), missing)
}

/// The figures of one node's line. `whole` is the run's `total`.
pub fn part<'a>(line: &'a Line, whole: &Total) -> Total<'a> {
    let of_job = whole.walltime.filter(|_| !whole.may_have_been_shorter);
    let walltime = Walltime {
        least: None,
        most: line.seconds_within(of_job),
    };
    let lines = std::slice::from_ref(line);
    sum_up(lines, None, &[], walltime, MissingHosts::none())
}

/// The server and the first host's mom know how long the job ran. A sister only knows how long it
/// kept the job's CPUs, which includes hooks and any suspension.
fn walltime(run: &Joined) -> Walltime {
    let exact = |most| Walltime { least: None, most };
    let is_checked = |line: &&Line| line.walltime_is_checked;
    // After a release of nodes the log has only bounds, while the first host has the true figure.
    let mut all = run.lines.iter().chain(run.servers.as_deref());
    if let Some(bounded) = all.find(|line| line.walltime_at_least.is_some()) {
        return match run.lines.iter().chain(&run.parts).find(is_checked) {
            Some(first_host) => exact(first_host.walltime),
            None => Walltime {
                least: bounded.walltime_at_least,
                most: bounded.walltime,
            },
        };
    }
    let each = run.lines.iter().map(|line| line.seconds_within(None));
    let nodes = match run.lines.iter().find(is_checked) {
        Some(first_host) => first_host.walltime,
        None => each.reduce(|one, other| Some(one?.max(other?))).flatten(),
    };
    // After a restart from a checkpoint, the server's walltime includes runs that the nodes' lines don't.
    let servers = (run.servers.as_deref()).filter(|line| seconds_before_start(line) == 0);
    exact(super::best_walltime(nodes, servers.and_then(Line::seconds)))
}

/// The first three arguments are the fields of `Joined`.
fn sum_up<'a>(
    lines: &'a [Line],
    servers: Option<&'a Line>,
    parts: &'a [Line],
    walltime: Walltime,
    missing: MissingHosts<'a>,
) -> Total<'a> {
    let sum = |figure: fn(&Line) -> Option<u64>| {
        let add = |sum: u64, line| Some(sum.saturating_add(figure(line)?));
        lines.iter().try_fold(0, add)
    };
    let text = |field: fn(&Line) -> Option<&str>| lines.iter().chain(servers).find_map(field);
    let is_whole = missing.count == Some(0);
    let reaped = lines.iter().any(|line| line.reaped);

    let cpu_seconds = lines.iter().map(|line| line.cpu_seconds).sum::<Option<_>>();
    let cpu_seconds = cpu_seconds.or_else(|| servers?.cpu_seconds);
    // The mom misses the CPU time of processes that leave the job's sessions, and a node doesn't.
    let of_parts: f64 = parts.iter().filter_map(|line| line.cpu_seconds).sum();
    let cpu_seconds = cpu_seconds.map(|seconds| seconds.max(of_parts));

    // The server's line has its own walltime. Only a node's time is cut to the job's.
    let of_job = walltime.most.filter(|_| !lines[0].from_server);
    let held = lines.iter().map(|line| line.held_seconds_within(of_job));
    let (held_seconds, held_by) = match held.sum::<Option<_>>() {
        Some(seconds) => (Some(seconds), Some(&lines[0])),
        None => (servers.and_then(Line::held_seconds), servers),
    };
    let held_is_at_least =
        held_by.is_some_and(|line| line.cpu_count_is_at_least || line.walltime_at_least.is_some());

    let nodes_most = sum(Line::memory_at_most).filter(|_| !lines[0].from_server);
    let least = memory_at_least(lines.iter().chain(parts));
    let sampled = (lines.iter().chain(servers).find(|line| line.from_server))
        .and_then(Line::memory_at_most)
        .filter(|&sampled| nodes_most.is_none() && Some(sampled) >= least);
    let most = nodes_most.or(sampled);
    let memory_needed = most.filter(|_| is_whole);
    let memory_needed_at_least = least.filter(|&least| Some(least) != memory_needed);
    let memory_request = sum(|line| line.memory_request).or_else(|| servers?.memory_request);
    let of_request = |bytes: Option<u64>| {
        let (bytes, request) = bytes.zip(memory_request).filter(|_| is_whole)?;
        ratio(bytes as f64, request as f64)
    };

    let all_kills = sum(|line| line.oom_kills);
    let known_kills = lines.iter().chain(parts).filter_map(|line| line.oom_kills);
    let some_kills = Some(known_kills.fold(0, u64::saturating_add)).filter(|&kills| kills > 0);

    // The server knows of a deletion that the script has hidden from its first host.
    let all = || servers.into_iter().chain(lines).chain(parts);
    let ending = some_kills
        .map(|_| Ending::OutOfMemory)
        .or_else(|| all().find_map(|line| line.ending));
    let highest = |figure: fn(&Line) -> Option<f64>| all().filter_map(figure).reduce(f64::max);

    let gpu_count = |line: &Line| line.gpus.as_ref().map_or(0, |gpus| gpus.len()) as f64;
    let of_gpus = |figure: &dyn Fn(&Line) -> Option<f64>| {
        let with_gpus = lines
            .iter()
            .filter(|line| is_whole && gpu_count(line) > 0.0);
        with_gpus
            .map(figure)
            .reduce(|one, other| Some(one? + other?))?
    };
    let busy_gpus = of_gpus(&|line| Some(line.gpu_utilization? * gpu_count(line)));

    let longest = lines.iter().filter_map(Line::seconds).reduce(f64::max);
    Total {
        id: &lines[0].id,
        user: text(|line| line.user.as_deref()),
        name: text(|line| line.name.as_deref()),
        queue: text(|line| line.queue.as_deref()),
        group: text(|line| line.group.as_deref()),
        exit_status: all().find_map(|line| line.exit_status),
        ending,
        hosts: lines.iter().flat_map(|line| line.host.split('+')).collect(),
        is_whole,
        missing,
        ended: lines.iter().map(|line| line.ended).max().unwrap_or(0),
        walltime: walltime.most.or(longest.filter(|_| reaped)),
        walltime_at_least: walltime.least,
        may_have_been_shorter: reaped && walltime.most.is_none(),
        cpu_count: sum(Line::cpus_granted).or_else(|| servers?.cpus_granted()),
        cpu_count_is_at_least: lines[0].cpu_count_is_at_least,
        thread_count: sum(Line::threads),
        cpu_seconds,
        held_seconds,
        held_is_at_least,
        cpu_efficiency: (cpu_seconds.zip(held_seconds))
            .filter(|_| is_whole && !held_is_at_least && walltime.most != Some(0.0))
            .and_then(|(used, held)| ratio(used, held)),
        memory_needed,
        memory_needed_at_least,
        memory_request,
        memory_efficiency: of_request(memory_needed),
        memory_efficiency_at_least: of_request(memory_needed_at_least),
        memory_is_sampled: sampled.is_some(),
        is_memory_in_doubt: least != most && most != Some(0) && sampled.is_none(),
        oom_kills: all_kills.or(some_kills),
        oom_kills_is_at_least: all_kills.is_none() && some_kills.is_some(),
        cpu_stall_seconds: highest(|line| line.cpu_stall_seconds),
        memory_stall_seconds: highest(|line| line.memory_stall_seconds),
        io_stall_seconds: highest(|line| line.io_stall_seconds),
        memory_limit_hits: all()
            .filter_map(|line| line.memory_limit_hits)
            .reduce(u64::saturating_add),
        remote_memory_share: highest(|line| line.remote_memory_share),
        gpu_utilization: busy_gpus.and_then(|busy| ratio(busy, lines.iter().map(gpu_count).sum())),
        gpu_memory_peak: of_gpus(&|line| Some(line.gpu_memory_peak? as f64))
            .map(|bytes| bytes as u64),
        gpu_joules: of_gpus(&|line| line.gpu_joules),
        reaped,
        lacks_end: lines[0].lacks_end,
    }
}

/// A lower bound on the job's memory, to which a host without a figure adds nothing. A host has
/// several lines if the job was restarted from a checkpoint, and its highest then counts.
fn memory_at_least<'a>(lines: impl Iterator<Item = &'a Line>) -> Option<u64> {
    let mut by_host = HashMap::new();
    for line in lines.filter(|line| !line.from_server) {
        let highest: &mut Option<u64> = by_host.entry(&line.host).or_default();
        *highest = line.memory_peak_without_cache.max(*highest);
    }
    by_host.into_values().flatten().reduce(u64::saturating_add)
}

/// `used` as a part of `held`, rounded to three decimal places.
pub(super) fn ratio(used: f64, held: f64) -> Option<f64> {
    (held > 0.0).then(|| (used / held * 1000.0).round() / 1000.0)
}
