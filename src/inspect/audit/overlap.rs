//! Finds running jobs that share CPUs.

use std::collections::HashSet;

use cpusetctl_linux::sets::Cpus;
use cpusetctl_pbs::{Flavor, JobId};

use super::{Cpuset, Finding, Kind, judge::JobOnHost};

/// A running job on one host.
pub struct RunningJob<'a> {
    number: usize,
    id: &'a JobId,
    host: usize,
    host_name: &'a str,
    /// What the server has given the job: its slots on Torque, or its published CPUs on OpenPBS.
    given: Cpus,
    shown: Option<Cpus>,
    in_kernel: Cpus,
}

impl<'a> RunningJob<'a> {
    pub fn new(here: &JobOnHost<'a>, cpuset: Option<&Cpuset>) -> Self {
        let JobOnHost { job, host, .. } = *here;
        let shown = here.shown.cpus().cloned();
        let given = if job.flavor == Flavor::OpenPbs {
            shown.clone().unwrap_or_default()
        } else {
            host.slots.as_cpus()
        };
        Self {
            number: here.job_number,
            id: &job.id,
            host: here.host_number,
            host_name: &host.name,
            given,
            shown,
            in_kernel: cpuset.map(|cpuset| cpuset.cpus.clone()).unwrap_or_default(),
        }
    }
}

/// Two jobs overlap if their cpusets share a CPU, or if the server has given both the same CPU. The
/// sides are never mixed. If one job's cpuset has CPUs that the server shows for another job, that
/// is only a mismatch of the first job.
pub fn find(mut jobs: Vec<RunningJob>) -> Vec<Finding> {
    jobs.sort_by_cached_key(|job| job.host);
    let mut findings = Vec::new();
    for neighbours in jobs.chunk_by(|a, b| a.host == b.host) {
        let mut reported = HashSet::new();
        let sides: [for<'t> fn(&'t RunningJob) -> &'t Cpus; 2] =
            [|job| &job.in_kernel, |job| &job.given];
        for side in sides {
            for (first, second) in pairs(neighbours, side) {
                if first.number != second.number && reported.insert((first.number, second.number)) {
                    findings.push(Finding {
                        other: Some(first.id.clone()),
                        shared: Some(side(first).intersection(side(second))),
                        ..Finding::new(
                            Kind::Overlap,
                            second.id,
                            second.host_name,
                            second.shown.as_ref(),
                            Some(&second.in_kernel),
                        )
                    });
                }
            }
        }
    }
    findings
}

/// Finds enough overlapping pairs to name each job that shares a CPU. It doesn't list every pair,
/// because n jobs on one CPU would make about n² pairs.
fn pairs<'t, 'a>(
    jobs: &'t [RunningJob<'a>],
    side: for<'s> fn(&'s RunningJob) -> &'s Cpus,
) -> Vec<(&'t RunningJob<'a>, &'t RunningJob<'a>)> {
    let mut ranges: Vec<_> = jobs
        .iter()
        .enumerate()
        .flat_map(|(index, job)| side(job).ranges().iter().map(move |&range| (range, index)))
        .collect();
    ranges.sort_unstable();
    let mut pairs = Vec::new();
    // This is the highest CPU in the ranges so far, and the job that has it.
    let mut furthest: Option<(u32, usize)> = None;
    for ((first, last), index) in ranges {
        if let Some((_, other)) = furthest.filter(|&(end, _)| first <= end) {
            pairs.push((&jobs[other.min(index)], &jobs[other.max(index)]));
        }
        if furthest.is_none_or(|(end, _)| last > end) {
            furthest = Some((last, index));
        }
    }
    pairs
}
