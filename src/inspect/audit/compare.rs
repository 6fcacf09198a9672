//! The comparison itself. It goes through each job on each of the job's hosts.

use std::collections::{HashMap, HashSet};

use cpusetctl_pbs::{Flavor, ServerNode, report};

use super::{
    Audit, Cpuset, Finding, JobRecord, KernelSide, Kind, Scope, ServerSide, Sighting,
    UncheckedNode,
    cpusets::{Cpusets, Versions},
    hosts::HostNumbers,
    judge::JobOnHost,
    overlap::{self, RunningJob},
    roster::Roster,
};

const NO_COMMENTS: &str = "Some jobs' comments are unknown, so their exec_host is read as literal CPU numbers. Where layouts are published, use qstat -f or -ns, as a user who may see the jobs.";
const REPORT_LAGS: &str = "An OpenPBS node reports every two minutes, so a job that was resumed, resized or rerun since then shows as a mismatch. Confirm it with cpusetctl audit on its node.";

/// Finds where the kernel differs from what the server shows. A job for which either side is
/// unknown, or may have changed between the two readings, is listed as unchecked with the reason.
pub fn compare(shown: ServerSide, kernel: &KernelSide, scope: &Scope) -> Audit {
    let mut audit = Audit::default();
    let roster = Roster::new(shown.jobs, shown.nodes, shown.unknown);
    let mut hosts = HostNumbers::default();
    let nodes = shown
        .nodes
        .iter()
        .map(|node| (hosts.number(&node.name), node))
        .collect();

    let mut cpusets = Cpusets::new(&roster, &nodes);
    cpusets.add_reports(&kernel.reports, &mut hosts, scope, &mut audit);
    cpusets.add_listed(kernel.listed, &mut hosts, &mut audit);

    let only_host = match scope {
        Scope::Node(name) => Some(hosts.number(name)),
        Scope::Files | Scope::Cluster { .. } => None,
    };
    let mut comparison = Comparison {
        scope,
        only_host,
        nodes: &nodes,
        cpusets: &cpusets,
        hosts,
        audit,
        running: Vec::with_capacity(roster.len()),
        hosts_with_known_jobs: HashSet::new(),
        hosts_with_unknown_jobs: HashSet::new(),
    };
    for job_number in 0..roster.len() {
        comparison.check_job(&roster, job_number);
    }
    comparison.list_unchecked_nodes();
    comparison.finish()
}

/// A comparison that is under way. Hosts go by their numbers in `hosts`.
struct Comparison<'a> {
    scope: &'a Scope,
    only_host: Option<usize>,
    nodes: &'a HashMap<usize, &'a ServerNode>,
    cpusets: &'a Cpusets<'a>,
    hosts: HostNumbers,
    audit: Audit,
    /// The jobs that hold CPUs now. They are searched for overlaps at the end.
    running: Vec<RunningJob<'a>>,
    /// The hosts on which the kernel's side is known for at least one job.
    hosts_with_known_jobs: HashSet<usize>,
    /// The hosts on which the kernel's side is unknown for at least one job.
    hosts_with_unknown_jobs: HashSet<usize>,
}

impl<'a> Comparison<'a> {
    fn check_job(&mut self, roster: &'a Roster, job_number: usize) {
        let (versions, id) = (roster.versions(job_number), &roster.first(job_number).id);
        if versions.len() > 1 {
            self.audit.note(&format!(
                "Job {id} is in the input more than once, with different values. All were checked."
            ));
        }
        let mut is_checked = false;
        for job in versions.filter(|job| job.is_on_nodes()) {
            is_checked |= self.check_version(job, job_number);
        }
        if is_checked {
            self.audit.checked.push(id.clone());
        }
    }

    /// Checks one record of a job on all its hosts. Returns whether any host could be checked.
    fn check_version(&mut self, job: &'a JobRecord, job_number: usize) -> bool {
        if job.hosts.is_empty() && job.is_running() {
            self.audit.skip(
                &job.id,
                "the input doesn't show its hosts: use qstat -f or -n",
            );
        }
        let mut is_checked = false;
        for host in &job.hosts {
            let host_number = self.hosts.number(&host.name);
            if self.only_host.is_some_and(|only| only != host_number) {
                continue;
            }
            let here = JobOnHost {
                job,
                job_number,
                host,
                host_number,
                shown: job.shown_on(host),
                node: self.nodes.get(&host_number).copied(),
                sent: self.cpusets.report_of(host_number),
            };
            let cpusets = self.find_cpusets(&here);
            for cpuset in &cpusets {
                is_checked |= self.check_cpus(&here, cpuset);
            }
            for cpuset in &cpusets {
                self.audit.findings.extend(here.judge_gpus(cpuset));
            }
            self.note_doubts(&here, is_checked);
            if job.is_running() && !here.holds_no_cpus(&cpusets) {
                self.running.push(RunningJob::new(&here, cpusets.first()));
            }
        }
        is_checked
    }

    /// The kernel's side of a job on a host. If that is unknown, the list is empty and the job is
    /// listed as unchecked.
    fn find_cpusets(&mut self, here: &JobOnHost) -> Versions {
        let found = self.cpusets.of(here.job_number, here.host_number);
        match here.kernel_side(found, self.scope, &mut self.audit) {
            Ok(cpusets) => {
                self.hosts_with_known_jobs.insert(here.host_number);
                cpusets
            }
            Err(reason) => {
                self.hosts_with_unknown_jobs.insert(here.host_number);
                self.audit.skip(&here.job.id, reason);
                Versions::new()
            }
        }
    }

    /// Checks a job's CPUs and memory nodes on one host. Returns whether that was possible.
    fn check_cpus(&mut self, here: &JobOnHost, cpuset: &Cpuset) -> bool {
        let verdict = here.judge(cpuset);
        let is_checked = verdict.is_ok();
        match verdict {
            Ok(finding) => self.audit.findings.extend(finding),
            Err(reason) => self.audit.skip(&here.job.id, reason),
        }
        if let (Some(now), Some(report)) = (self.scope.now(), here.trusted_report())
            && !cpuset.flags.not_ready
        {
            self.audit.sightings.push(Sighting {
                job: here.job.id.clone(),
                host: here.host.name.to_string(),
                cpuset: cpuset.clone(),
                age: now.saturating_sub(report.time),
                is_checked,
            });
        }
        is_checked
    }

    /// Adds a note where the verdict that was just given may mislead.
    fn note_doubts(&mut self, here: &JobOnHost, is_checked: bool) {
        let job = here.job;
        if is_checked && !job.shows_comment && job.flavor == Flavor::Torque {
            self.audit.note(NO_COMMENTS);
        }
        let is_mismatch =
            |finding: &Finding| finding.kind == Kind::Mismatch && finding.job == job.id;
        if job.flavor == Flavor::OpenPbs
            && !self.scope.is_one_node()
            && here.sent.is_some()
            && self.audit.findings.last().is_some_and(is_mismatch)
        {
            self.audit.note(REPORT_LAGS);
        }
    }

    /// Lists the nodes that have no usable report, unless another source covers all their jobs.
    fn list_unchecked_nodes(&mut self) {
        for (number, node) in self.nodes {
            let has_jobs = self.hosts_with_unknown_jobs.contains(number);
            let is_covered = self.hosts_with_known_jobs.contains(number) && !has_jobs;
            let reason = match self.cpusets.report_of(*number).map(|sent| &sent.report) {
                Some(Ok(_)) => continue,
                _ if is_covered => continue,
                Some(Err(reason)) => reason.clone(),
                None => "it sends no report".to_owned(),
            };
            if node.flavor == Flavor::Torque && reason == report::CUT_SHORT {
                self.audit.note(report::CURE_FOR_CUT);
            }
            let host = node.name.clone();
            self.audit.unchecked_nodes.push(UncheckedNode {
                host,
                reason,
                has_jobs,
            });
        }
        self.audit
            .unchecked_nodes
            .sort_by(|a, b| a.host.cmp(&b.host));
    }

    /// Adds the overlaps, and puts the findings in the order of their jobs.
    fn finish(mut self) -> Audit {
        let findings = &mut self.audit.findings;
        findings.extend(overlap::find(self.running));
        findings.sort_by_cached_key(|finding| {
            (finding.job.sort_key(), finding.host.clone(), finding.kind)
        });
        findings.dedup();
        self.audit
    }
}
