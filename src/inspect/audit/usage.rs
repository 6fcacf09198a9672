//! Counts the CPUs that running jobs asked for, were granted, and keep from other jobs.

use std::collections::{BTreeMap, HashSet};

use clap::ValueEnum;
use cpusetctl_pbs::{ArrayId, Flavor, JobState, ServerNode, asked::Way};
use serde::Serialize;

use super::{JobRecord, JobRecords, held::SpareCpus, roster::Roster};

/// The name of the row for all jobs whose user or queue isn't in the input.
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
    /// `held` is only a lower bound, because the input lacks something.
    pub held_is_at_least: bool,
    /// `requested` and `granted` are only lower bounds too.
    pub all_are_at_least: bool,
    /// Why `requested`, `granted` and `held` differ, or why they are uncertain.
    pub reasons: Vec<&'static str>,
}

/// Returns the rows, with the row that holds most CPUs first. `single_job` says that every job has
/// its nodes to itself.
pub fn usage(jobs: &mut JobRecords, nodes: &[ServerNode], by: By, single_job: bool) -> Vec<Row> {
    let roster = Roster::new(jobs, nodes, &[]);
    let with_members: HashSet<_> = (0..roster.len())
        .flat_map(|number| roster.versions(number))
        .filter(|job| !job.id.is_array_parent())
        .filter_map(|job| job.id.array())
        .collect();
    // An array's parent stands in for its members only if the input has none of them.
    let holds_cpus = |job: &&JobRecord| match job.id.array().filter(|_| job.id.is_array_parent()) {
        Some(array) => job.state == JobState::Running && !with_members.contains(array),
        None => job.is_running() || job.state == JobState::Exiting,
    };
    // The largest version of a job counts, so that a forged record can't hide any CPUs.
    let jobs: Vec<_> = (0..roster.len())
        .filter_map(|number| {
            let versions = roster.versions(number).filter(holds_cpus);
            Some((number, versions.max_by_key(|job| granted(job))?))
        })
        .collect();
    let mut spare = SpareCpus::new(nodes, &roster, jobs.iter().map(|(_, job)| *job));

    let mut rows: BTreeMap<&str, Row> = BTreeMap::new();
    for (number, job) in jobs {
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
        let stated = job.asked.as_ref().filter(|asked| asked.way != Way::AtLeast);
        let is_bound = stated.is_none() && counted.is_none() || job.id.is_array_parent();
        let least = job
            .asked
            .as_ref()
            .map_or(1, |asked| asked.cpus)
            .max(job.hosts.len());
        let requested = stated.map(|asked| asked.cpus).or(counted).unwrap_or(least);
        let granted = counted.unwrap_or(requested);
        if job.id.is_array_parent() {
            reasons.push("an array that has begun counts as one of its members: add -t to qstat");
        } else if is_bound {
            reasons.push("the input has cut its CPUs short or lacks them: use qstat -f");
        } else if counted.is_none() {
            reasons.push(
                "the input doesn't show the allocation, so the request stands in: use qstat -f",
            );
        }
        reasons.extend(why_not_as_asked(job, requested, granted));
        if by != By::Job && name.ends_with('*') {
            reasons.push("the name is cut short, and can be several: use qstat -f");
        }

        let idle = spare.take(job, number, single_job);
        // The idle CPUs are what is left after those in `exec_host`, so add them to that count.
        let held = granted.max(job.total_slots().min(granted) + idle.cpus);
        let held = if counted.is_some() && job.hosts.is_empty() {
            granted + idle.cpus
        } else {
            held
        };
        if held > granted {
            reasons.push(match (single_job && !job.exclusive, idle.has_hosts) {
                (true, _) => "node_access is single-job, so each job holds whole nodes",
                (_, true) => "an exclusive job holds whole nodes",
                (_, false) => "an exclusive job holds whole vnodes",
            });
        }
        if idle.is_at_least {
            reasons.push(
                "it holds whole nodes of unknown size: add pbsnodes -a, or on OpenPBS pbsnodes -av",
            );
        }
        row.held_is_at_least |= is_bound || idle.is_at_least;
        row.all_are_at_least |= is_bound;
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

/// The number of CPUs in the job's allocation, or `None` if the input doesn't show it.
fn granted(job: &JobRecord) -> Option<usize> {
    let counted = job
        .vnode_cpus
        .or(job.has_slots().then(|| job.total_slots()))?;
    match &job.asked {
        // OpenPBS always grants the whole request, but its `exec_host` says 0 for a chunk that
        // spans vnodes. So without `exec_vnode`, the request is the better count.
        Some(asked)
            if job.flavor == Flavor::OpenPbs && job.vnodes.is_none() && asked.cpus > counted =>
        {
            Some(asked.cpus).filter(|_| asked.way != Way::AtLeast)
        }
        _ => Some(counted),
    }
}

fn why_not_as_asked(job: &JobRecord, requested: usize, granted: usize) -> Option<&'static str> {
    match job.asked.as_ref()?.way {
        Way::NodesNotTyped if requested == granted => Some(
            "nodes isn't on qsub's command line: unless the script sets it, it is the queue's resources_max or resources_default",
        ),
        _ if requested == granted => None,
        _ if requested < granted => Some("the scheduler granted more than was asked for"),
        Way::Ncpus => Some("Torque grants one CPU for ncpus; nodes=1:ppn=N works"),
        Way::Procs => Some("the scheduler didn't grant all of procs; nodes=N:ppn=M works"),
        Way::Nodes | Way::NodesNotTyped | Way::Other | Way::AtLeast => {
            Some("the scheduler granted less than was asked for")
        }
    }
}
