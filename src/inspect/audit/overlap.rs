//! Finds running jobs that share CPUs.

use std::collections::HashSet;

use super::{Finding, Kind};
use crate::{
    pbs::{Flavor, Host, Job, JobId, Shown},
    sets::Cpus,
};

/// A running job on one host.
pub struct Tenant<'a> {
    job: usize,
    id: &'a JobId,
    host: usize,
    host_name: &'a str,
    /// What the server has given it: Torque's slots, or OpenPBS's published CPUs.
    given: Cpus,
    shown: Option<Cpus>,
    in_kernel: Cpus,
}

impl<'a> Tenant<'a> {
    pub fn new(
        index: usize,
        job: &'a Job,
        host: &'a Host,
        number: usize,
        shown: Shown,
        in_kernel: Option<Cpus>,
    ) -> Self {
        let shown = shown.cpus().cloned();
        let given = if job.flavor == Flavor::OpenPbs {
            shown.clone().unwrap_or_default()
        } else {
            host.slots.as_cpus()
        };
        Self {
            job: index,
            id: &job.id,
            host: number,
            host_name: &host.name,
            given,
            shown,
            in_kernel: in_kernel.unwrap_or_default(),
        }
    }
}

/// Kernel is compared with kernel and server with server. One job's cpuset on the CPUs that the
/// server shows for another is only that job's mismatch.
pub fn find(mut tenants: Vec<Tenant>) -> Vec<Finding> {
    tenants.sort_by_cached_key(|tenant| tenant.host);
    let mut findings = Vec::new();
    for neighbours in tenants.chunk_by(|a, b| a.host == b.host) {
        let mut reported = HashSet::new();
        let sides: [for<'t> fn(&'t Tenant) -> &'t Cpus; 2] =
            [|tenant| &tenant.in_kernel, |tenant| &tenant.given];
        for side in sides {
            for (first, second) in pairs(neighbours, side) {
                if first.job != second.job && reported.insert((first.job, second.job)) {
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

/// Finds enough overlapping pairs to name each job that shares a CPU. Listing every pair would take
/// n² for n jobs on one CPU.
fn pairs<'t, 'a>(
    tenants: &'t [Tenant<'a>],
    side: for<'s> fn(&'s Tenant) -> &'s Cpus,
) -> Vec<(&'t Tenant<'a>, &'t Tenant<'a>)> {
    let mut ranges: Vec<_> = tenants
        .iter()
        .enumerate()
        .flat_map(|(index, tenant)| {
            side(tenant)
                .ranges()
                .iter()
                .map(move |&range| (range, index))
        })
        .collect();
    ranges.sort_unstable();
    let mut pairs = Vec::new();
    let mut furthest: Option<(u32, usize)> = None;
    for ((first, last), index) in ranges {
        if let Some((_, other)) = furthest.filter(|&(end, _)| first <= end) {
            pairs.push((&tenants[other.min(index)], &tenants[other.max(index)]));
        }
        if furthest.is_none_or(|(end, _)| last > end) {
            furthest = Some((last, index));
        }
    }
    pairs
}
