//! The figures of one run, over all its hosts. Pure.

use serde::Serialize;

use super::{Run, join::Joined};
use crate::pbs::missing_hosts::MissingHosts;

/// A figure is `None` if any host lacks it.
///
/// If `is_whole` is false, the input lacks some of the run's hosts. The sums are then those of
/// `hosts`, and so less than the job's. What would mislead as a part is `None`.
#[derive(Debug, Serialize)]
pub struct Total<'a> {
    pub id: &'a str,
    #[serde(skip)]
    pub user: Option<&'a str>,
    #[serde(skip)]
    pub name: Option<&'a str>,
    pub hosts: Vec<&'a str>,
    pub is_whole: bool,
    #[serde(flatten)]
    pub missing: MissingHosts<'a>,
    pub ended: u64,
    pub walltime: Option<f64>,
    /// The run was reaped, so it ended at some time before `walltime` was over.
    #[serde(skip)]
    pub may_have_been_shorter: bool,
    pub cpu_count: Option<u64>,
    /// The hardware threads of its CPUs, which are more than `cpu_count` where a CPU is a core.
    pub thread_count: Option<u64>,
    pub cpu_seconds: Option<f64>,
    /// The CPU time that it could have used.
    #[serde(skip)]
    pub held_seconds: Option<f64>,
    pub cpu_efficiency: Option<f64>,
    /// Never less than what the job held. It is the sum of each host's peak.
    pub memory_needed: Option<u64>,
    /// The lower end, where that differs from `memory_needed`.
    pub memory_needed_at_least: Option<u64>,
    pub memory_request: Option<u64>,
    pub memory_efficiency: Option<f64>,
    pub memory_efficiency_at_least: Option<f64>,
    /// The memory is from an accounting log, and so it is what the mom has seen.
    #[serde(skip)]
    pub is_memory_the_moms: bool,
    /// The job may have held less than `memory_needed`.
    #[serde(skip)]
    pub is_memory_in_doubt: bool,
    pub oom_kills: Option<u64>,
    pub reaped: bool,
}

/// For the whole job.
pub fn total(run: &Joined) -> Total<'_> {
    let missing = match run.servers {
        Some(_) => MissingHosts::none(),
        None => MissingHosts::among(&run.lines),
    };
    sum_up(&run.lines, run.servers.as_deref(), walltime(run), missing)
}

/// For one of a run's lines alone. `whole` is the run's `total`.
pub fn part<'a>(line: &'a Run, whole: &Total) -> Total<'a> {
    let of_job = whole.walltime.filter(|_| !whole.may_have_been_shorter);
    let lines = std::slice::from_ref(line);
    sum_up(
        lines,
        None,
        line.seconds_within(of_job),
        MissingHosts::none(),
    )
}

/// The server and the first host's mom know how long the job ran. A sister only knows how long it
/// kept the job's CPUs, which includes hooks and any suspension.
fn walltime(run: &Joined) -> Option<f64> {
    let servers = run.servers.as_ref().and_then(|line| line.seconds());
    let checked = run.lines.iter().find(|line| line.walltime_is_checked);
    let each = run.lines.iter().map(|line| line.seconds_within(None));
    let nodes = match checked {
        Some(line) => line.walltime,
        None => each.reduce(|one, other| Some(one?.max(other?))).flatten(),
    };
    super::best_walltime(nodes, servers)
}

fn sum_up<'a>(
    lines: &'a [Run],
    servers: Option<&'a Run>,
    walltime: Option<f64>,
    missing: MissingHosts<'a>,
) -> Total<'a> {
    let sum = |figure: fn(&Run) -> Option<u64>| {
        let add = |sum: u64, line| Some(sum.saturating_add(figure(line)?));
        lines.iter().try_fold(0, add)
    };
    let text = |field: fn(&Run) -> Option<&str>| lines.iter().chain(servers).find_map(field);
    let is_whole = missing.count == Some(0);
    let reaped = lines.iter().any(|line| line.reaped);

    let cpu_seconds = lines.iter().map(|line| line.cpu_seconds).sum::<Option<_>>();
    let cpu_seconds = cpu_seconds.or_else(|| servers?.cpu_seconds);
    let held = lines.iter().map(|line| line.held_seconds_within(walltime));
    let held_seconds = held.sum::<Option<_>>().or_else(|| servers?.held_seconds());

    let (nodes_most, least) = (sum(Run::memory_at_most), memory_at_least(lines));
    let moms = servers.and_then(Run::memory_at_most);
    let most = nodes_most.or(moms.filter(|&moms| Some(moms) >= least));
    let is_memory_the_moms = most.is_some() && (lines[0].from_server || nodes_most.is_none());
    let memory_needed = most.filter(|_| is_whole);
    let memory_needed_at_least = least.filter(|&least| Some(least) != memory_needed);
    let memory_request = sum(|line| line.memory_request).or_else(|| servers?.memory_request);
    let of_request = |bytes: Option<u64>| {
        let (bytes, request) = bytes.zip(memory_request).filter(|_| is_whole)?;
        ratio(bytes as f64, request as f64)
    };

    let longest = lines.iter().filter_map(Run::seconds).reduce(f64::max);
    Total {
        id: &lines[0].id,
        user: text(|line| line.user.as_deref()),
        name: text(|line| line.name.as_deref()),
        hosts: lines.iter().flat_map(|line| line.host.split('+')).collect(),
        is_whole,
        missing,
        ended: lines.iter().map(|line| line.ended).max().unwrap_or(0),
        walltime: walltime.or(longest.filter(|_| reaped)),
        may_have_been_shorter: reaped && walltime.is_none(),
        cpu_count: sum(Run::cpus_granted).or_else(|| servers?.cpus_granted()),
        thread_count: sum(Run::threads),
        cpu_seconds,
        held_seconds,
        cpu_efficiency: (cpu_seconds.zip(held_seconds).filter(|_| is_whole))
            .and_then(|(used, held)| ratio(used, held)),
        memory_needed,
        memory_needed_at_least,
        memory_request,
        memory_efficiency: of_request(memory_needed),
        memory_efficiency_at_least: of_request(memory_needed_at_least),
        is_memory_the_moms,
        is_memory_in_doubt: least != most && (least.is_some() || !is_memory_the_moms),
        oom_kills: sum(|line| line.oom_kills),
        reaped,
    }
}

/// A host whose figure is unknown adds nothing, which leaves the sum a lower bound.
fn memory_at_least(lines: &[Run]) -> Option<u64> {
    let known = lines
        .iter()
        .filter_map(|line| line.memory_peak_without_cache);
    known.reduce(u64::saturating_add)
}

/// To three places.
pub(super) fn ratio(used: f64, held: f64) -> Option<f64> {
    (held > 0.0).then(|| (used / held * 1000.0).round() / 1000.0)
}
