//! The result of a comparison.

use std::collections::{BTreeMap, HashSet};

use cpusetctl_pbs::JobId;

use super::{Cpuset, Finding};

const MAX_NOTES: usize = 100;

#[derive(Debug, Default)]
pub struct Audit {
    /// The jobs for which both sides were known, on at least one host.
    pub checked: Vec<JobId>,
    pub findings: Vec<Finding>,
    /// The jobs that couldn't be checked, by the reason. A job on several hosts can be checked on
    /// one host and unchecked on another.
    pub unchecked: BTreeMap<&'static str, Vec<JobId>>,
    pub unchecked_nodes: Vec<UncheckedNode>,
    pub notes: Vec<String>,
    /// What the nodes have reported about the jobs, which `show` prints. Only a comparison with
    /// `Scope::Cluster` has these, because no other knows the reports' ages.
    pub sightings: Vec<Sighting>,
}

/// A node on which the kernel's side is unknown.
#[derive(Debug, serde::Serialize)]
pub struct UncheckedNode {
    pub host: String,
    pub reason: String,
    pub has_jobs: bool,
}

/// What a node's report says about a job whose start on that node is complete.
#[derive(Debug)]
pub struct Sighting {
    pub job: JobId,
    pub host: String,
    pub cpuset: Cpuset,
    /// The age of the report, in seconds.
    pub age: u64,
    /// The server's side was known too, so the two were compared.
    pub is_checked: bool,
}

impl Audit {
    pub(super) fn skip(&mut self, job: &JobId, reason: &'static str) {
        let jobs = self.unchecked.entry(reason).or_default();
        if jobs.last() != Some(job) {
            jobs.push(job.clone());
        }
    }

    pub(super) fn note(&mut self, note: &str) {
        if self.notes.len() < MAX_NOTES && !self.notes.iter().any(|known| known == note) {
            self.notes.push(note.to_owned());
        }
    }

    /// The findings that name the job. An overlap names two jobs, and is a finding about both.
    pub fn findings_about<'a>(&'a self, id: &'a JobId) -> impl Iterator<Item = &'a Finding> {
        self.findings.iter().filter(move |finding| {
            let mut named = [&finding.job].into_iter().chain(&finding.other);
            named.any(|job| job.matches(id))
        })
    }

    pub fn unchecked_jobs(&self) -> usize {
        self.unchecked
            .values()
            .flatten()
            .collect::<HashSet<_>>()
            .len()
    }
}
