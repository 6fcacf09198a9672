//! CPUs that running jobs asked for, were granted, and keep from others.

use std::collections::{BTreeMap, HashMap};

use clap::ValueEnum;
use serde::Serialize;

use super::roster::{Hosts, Roster};
use crate::pbs::{Job, asked::Way};
use crate::saved::Saved;

/// The row of all jobs whose user or queue the input doesn't give.
pub const UNKNOWN: &str = "?";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum By {
    User,
    Queue,
    Job,
}

#[derive(Debug, Default, Serialize)]
pub struct Row {
    pub name: String,
    pub jobs: usize,
    pub requested: usize,
    pub granted: usize,
    pub held: usize,
    /// The input lacks something that would make `held` larger.
    pub held_is_at_least: bool,
    /// Why the three differ.
    pub reasons: Vec<&'static str>,
}

/// The largest `held` comes first. `single_job` says that every job has its nodes to itself.
pub fn usage(saved: &mut Saved, by: By, single_job: bool) -> Vec<Row> {
    let (roster, mut hosts) = (Roster::new(&mut saved.jobs, &saved.nodes), Hosts::default());
    // Of a job's versions the largest counts, so that a forged one hides nothing.
    let holds_cpus = |job: &&Job| job.is_running() || job.state == "E" && !job.id.is_array_parent();
    let jobs: Vec<_> = (0..roster.len())
        .filter_map(|job| {
            roster
                .versions(job)
                .filter(holds_cpus)
                .max_by_key(|job| granted(job))
        })
        .collect();

    // What no job was granted on each host whose size is known.
    let mut spare: HashMap<usize, usize> = HashMap::new();
    for node in &saved.nodes {
        if let Some(np) = node.np {
            let size = spare.entry(hosts.number(&node.name)).or_default();
            // OpenPBS lists a host's vnodes one by one.
            *size = if node.is_numa_vnode {
                *size + np
            } else {
                np.max(*size)
            };
        }
    }
    for host in jobs.iter().flat_map(|job| &job.exec_host.0) {
        spare
            .entry(hosts.number(&host.name))
            .and_modify(|left| *left = left.saturating_sub(host.count));
    }

    let mut rows: BTreeMap<&str, Row> = BTreeMap::new();
    for job in jobs {
        let name = match by {
            By::User => job.user.as_str(),
            By::Queue => job.queue.as_str(),
            By::Job => job.id.as_str(),
        };
        let name = if name.is_empty() { UNKNOWN } else { name };
        let row = rows.entry(name).or_insert_with(|| Row {
            name: name.to_owned(),
            ..Row::default()
        });
        let mut reasons = Vec::new();
        let counted = granted(job);
        let requested = job
            .asked
            .as_ref()
            .map(|asked| asked.cpus)
            .or(counted)
            .unwrap_or(0);
        let granted = counted.unwrap_or(requested);
        if counted.is_none() {
            reasons.push(
                "the input doesn't show the allocation, so the request stands in: use qstat -f",
            );
        }
        reasons.extend(why_not_as_asked(job, requested, granted));

        let mut held = granted;
        if job.exclusive || single_job {
            let spares: Vec<_> = job
                .exec_host
                .0
                .iter()
                .map(|host| spare.get_mut(&hosts.number(&host.name)).map(std::mem::take))
                .collect();
            let idle: usize = spares.iter().flatten().sum();
            // Hosts without slots were not charged above, so their spare is the whole node.
            held = if counted.is_some() {
                granted + idle
            } else {
                granted.max(idle)
            };
            if held > granted {
                reasons.push(if job.exclusive {
                    "an exclusive job holds whole nodes"
                } else {
                    "node_access is single-job, so each job holds whole nodes"
                });
            }
            if spares.is_empty() || spares.contains(&None) {
                row.held_is_at_least = true;
                reasons.push("it holds whole nodes of unknown size: add pbsnodes");
            }
        }
        row.jobs += 1;
        row.requested = row.requested.saturating_add(requested);
        row.granted = row.granted.saturating_add(granted);
        row.held = row.held.saturating_add(held);
        reasons.retain(|reason| !row.reasons.contains(reason));
        row.reasons.extend(reasons);
    }
    let mut rows: Vec<_> = rows.into_values().collect();
    rows.sort_by_key(|row| std::cmp::Reverse(row.held));
    rows
}

/// Counted from the allocation; `None` if the input doesn't show that.
fn granted(job: &Job) -> Option<usize> {
    let has_slots = job
        .exec_host
        .0
        .first()
        .is_some_and(|host| !host.slots.is_empty());
    job.vnode_cpus
        .or(has_slots.then(|| job.exec_host.total_slots()))
}

fn why_not_as_asked(job: &Job, requested: usize, granted: usize) -> Option<&'static str> {
    match job.asked.as_ref()?.way {
        _ if requested == granted => None,
        _ if requested < granted => Some("the scheduler granted more than was asked for"),
        Way::Ncpus => Some("Torque grants one CPU for ncpus; nodes=1:ppn=N works"),
        Way::Procs => Some("the scheduler didn't grant all of procs; nodes=N:ppn=M works"),
        Way::Nodes | Way::Other => Some("the scheduler granted less than was asked for"),
    }
}
