//! Joins the lines of one run over its hosts, and sums runs by user. Pure.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use super::Run;
use crate::pbs::short_name;

/// Nodes' clocks differ, and a sister starts before the first node.
const SLACK_SECONDS: u64 = 5;

/// One run on all the hosts that the input has it on. A figure is `None` if any host lacks it.
#[derive(Debug, Serialize)]
pub struct Total<'a> {
    #[serde(skip)]
    pub first: &'a Run,
    pub id: &'a str,
    pub hosts: Vec<&'a str>,
    pub ended: u64,
    pub walltime: Option<f64>,
    pub cpu_count: Option<u64>,
    pub cpu_seconds: Option<f64>,
    pub cpu_efficiency: Option<f64>,
    /// The sum of each host's peak, without cache where that is known.
    pub memory_needed: Option<u64>,
    pub memory_request: Option<u64>,
    pub memory_efficiency: Option<f64>,
    pub oom_kills: Option<u64>,
    pub reaped: bool,
    /// The CPU time that it could have used.
    #[serde(skip)]
    held_seconds: Option<f64>,
}

/// Each efficiency is over the runs for which it is known.
#[derive(Debug, Serialize)]
pub struct UserTotal<'a> {
    pub user: Option<&'a str>,
    pub runs: usize,
    pub held_cpu_seconds: Option<f64>,
    pub cpu_seconds: Option<f64>,
    /// The runs that `cpu_seconds` lacks.
    pub runs_without_cpu_time: usize,
    pub cpu_efficiency: Option<f64>,
    pub memory_efficiency: Option<f64>,
    pub oom_kills: Option<u64>,
}

/// The lines of each run, the run that ended first first. A line that comes twice counts once, and so
/// does a run that both the server and its nodes tell of.
pub fn group(lines: &mut [Run]) -> Vec<Vec<&Run>> {
    // Of a line that a killed call has doubled, the first has the counters.
    lines.sort_by(|a, b| {
        (&a.id, a.started, a.run, a.ended).cmp(&(&b.id, b.started, b.run, b.ended))
    });
    let mut runs: Vec<Vec<&Run>> = Vec::new();
    for of_job in lines.chunk_by(|a, b| a.id == b.id) {
        let (mut seen, mut hosts, mut ended) = (HashSet::new(), HashSet::new(), None);
        for line in of_job {
            let start = line.started.unwrap_or(line.ended);
            if !seen.insert((&line.host, line.run.unwrap_or(start), line.from_server)) {
                continue;
            }
            let host = (
                if line.from_server { "" } else { &line.host },
                line.from_server,
            );
            match runs.last_mut() {
                Some(run)
                    if ended
                        .is_some_and(|ended: u64| start <= ended.saturating_add(SLACK_SECONDS))
                        && hosts.insert(host) =>
                {
                    run.push(line);
                    ended = ended.max(Some(line.ended));
                }
                _ => {
                    runs.push(vec![line]);
                    (hosts, ended) = (HashSet::from([host]), Some(line.ended));
                }
            }
        }
    }
    runs.iter_mut().for_each(keep_one_source);
    runs.sort_by_key(|run| run.iter().map(|line| line.ended).max());
    runs
}

/// The nodes' lines are the more exact, if the input has all of them.
fn keep_one_source(run: &mut Vec<&Run>) {
    let Some(servers) = run.iter().find(|line| line.from_server) else {
        return;
    };
    let of_nodes: HashSet<_> = run
        .iter()
        .filter(|line| !line.from_server)
        .map(|line| short_name(&line.host))
        .collect();
    let has_all = servers
        .host
        .split('+')
        .all(|host| of_nodes.contains(&short_name(host)));
    run.retain(|line| line.from_server != has_all);
}

pub fn total<'a>(run: &[&'a Run]) -> Total<'a> {
    let count = |figure: fn(&Run) -> Option<u64>| {
        run.iter()
            .try_fold(0, |sum: u64, line| Some(sum.saturating_add(figure(line)?)))
    };
    let cpu_seconds = run.iter().map(|line| line.cpu_seconds).sum();
    let held_seconds = run.iter().map(|line| line.held_seconds()).sum();
    let (memory_needed, memory_request) = (
        count(Run::memory_needed),
        count(|line| line.memory_request.or(line.memory_limit)),
    );
    Total {
        first: run[0],
        id: &run[0].id,
        hosts: run.iter().flat_map(|line| line.host.split('+')).collect(),
        ended: run.iter().map(|line| line.ended).max().unwrap_or(0),
        walltime: run
            .iter()
            .filter_map(|line| line.seconds())
            .reduce(f64::max),
        cpu_count: count(Run::cpus_granted),
        cpu_seconds,
        cpu_efficiency: ratio([cpu_seconds.zip(held_seconds)]),
        memory_needed,
        memory_request,
        memory_efficiency: ratio([bytes(memory_needed, memory_request)]),
        oom_kills: count(|line| line.oom_kills),
        reaped: run.iter().any(|line| line.reaped),
        held_seconds,
    }
}

/// The user who held most comes first.
pub fn by_user<'a>(totals: &[Total<'a>]) -> Vec<UserTotal<'a>> {
    let mut users = BTreeMap::<_, Vec<_>>::new();
    for total in totals {
        users
            .entry(total.first.user.as_deref())
            .or_default()
            .push(total);
    }
    let mut sums = Vec::new();
    for (user, runs) in users {
        let sum = |figure: fn(&Total) -> Option<f64>| {
            runs.iter()
                .filter_map(|run| figure(run))
                .reduce(|sum, seconds| sum + seconds)
        };
        // A long run keeps its memory from others for longer.
        let memory_over_time = |run: &&Total| {
            let ((needed, asked), seconds) =
                (bytes(run.memory_needed, run.memory_request)?, run.walltime?);
            Some((needed * seconds, asked * seconds))
        };
        sums.push(UserTotal {
            user,
            runs: runs.len(),
            held_cpu_seconds: sum(|run| run.held_seconds),
            cpu_seconds: sum(|run| run.cpu_seconds),
            runs_without_cpu_time: runs.iter().filter(|run| run.cpu_seconds.is_none()).count(),
            cpu_efficiency: ratio(runs.iter().map(|run| run.cpu_seconds.zip(run.held_seconds))),
            memory_efficiency: ratio(runs.iter().map(memory_over_time)),
            oom_kills: runs
                .iter()
                .filter_map(|run| run.oom_kills)
                .reduce(u64::saturating_add),
        });
    }
    sums.sort_by(|a, b| {
        b.held_cpu_seconds
            .unwrap_or(0.0)
            .total_cmp(&a.held_cpu_seconds.unwrap_or(0.0))
    });
    sums
}

fn bytes(needed: Option<u64>, asked: Option<u64>) -> Option<(f64, f64)> {
    Some((needed? as f64, asked? as f64))
}

/// Of the sums of the pairs that are known, to three places.
fn ratio(pairs: impl IntoIterator<Item = Option<(f64, f64)>>) -> Option<f64> {
    let (used, held) = pairs
        .into_iter()
        .flatten()
        .fold((0.0, 0.0), |sums, pair| (sums.0 + pair.0, sums.1 + pair.1));
    (held > 0.0).then(|| (used / held * 1000.0).round() / 1000.0)
}
