//! Finds running jobs that share CPUs.

use std::collections::HashSet;

use cpusetctl_linux::sets::Cpus;
use cpusetctl_pbs::Flavor;

use super::{Cpuset, Finding, JobRecord, Kind, job_record::OnHost, judge::JobOnHost};

/// A running job on one host.
pub struct RunningJob<'a> {
    number: usize,
    job: &'a JobRecord,
    host_number: usize,
    host: &'a OnHost,
    in_kernel: Cpus,
}

impl<'a> RunningJob<'a> {
    pub fn new(here: &JobOnHost<'a>, cpuset: Option<&Cpuset>) -> Self {
        Self {
            number: here.job_number,
            job: here.job,
            host_number: here.host_number,
            host: here.host,
            in_kernel: cpuset.map(|cpuset| cpuset.cpus.clone()).unwrap_or_default(),
        }
    }

    fn shown(&self) -> Option<Cpus> {
        self.job.shown_on(self.host).cpus().cloned()
    }

    /// What the server has given the job: its slots on Torque, or its published CPUs on OpenPBS.
    fn given(&self) -> Cpus {
        match self.job.flavor {
            Flavor::Torque => self.host.part.slots.as_cpus(),
            Flavor::OpenPbs => self.shown().unwrap_or_default(),
        }
    }
}

/// Two jobs overlap if their cpusets share a CPU, or if the server has given both the same CPU. The
/// sides are never mixed. If one job's cpuset has CPUs that the server shows for another job, that
/// is only a mismatch of the first job.
pub fn find(mut jobs: Vec<RunningJob>) -> Vec<Finding> {
    jobs.sort_by_cached_key(|job| job.host_number);
    let mut findings = Vec::new();
    for neighbours in jobs.chunk_by(|a, b| a.host_number == b.host_number) {
        let mut reported = HashSet::new();
        let sides: [fn(&RunningJob) -> Cpus; 2] = [|job| job.in_kernel.clone(), |job| job.given()];
        for side in sides {
            for (first, second) in pairs(neighbours, side) {
                if first.number != second.number && reported.insert((first.number, second.number)) {
                    findings.push(Finding {
                        other: Some(first.job.id.clone()),
                        shared: Some(side(first).intersection(&side(second))),
                        ..Finding::new(
                            Kind::Overlap,
                            &second.job.id,
                            &second.host.name,
                            second.shown().as_ref(),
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
    side: fn(&RunningJob) -> Cpus,
) -> Vec<(&'t RunningJob<'a>, &'t RunningJob<'a>)> {
    let mut ranges = Vec::new();
    for (index, job) in jobs.iter().enumerate() {
        ranges.extend(side(job).ranges().iter().map(|&range| (range, index)));
    }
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
