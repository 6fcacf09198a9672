//! Matches each cpuset on the kernel's side with a job and a host on the server's side.
//!
//! A cpuset that matches no living job is dealt with here: it is an orphan, or it is unchecked.

use std::collections::{HashMap, HashSet};

use cpusetctl_linux::sets::{Cpus, Gpus, Mems};
use cpusetctl_pbs::{
    Detail, JobId, ServerNode, find_host,
    report::{Flags, Report, Reported},
};

use super::{
    Audit, Finding, JobRecord, Kind, ListedCpuset, Scope, hosts::HostNumbers, roster::Roster,
    sides::NodeReport,
};

/// Each guess at a cpuset's host looks at all of the job's hosts, so wider jobs would be too slow.
const MOST_HOSTS_TO_GUESS: usize = 64;

const NOT_LISTED: &str = "it has a cpuset, but is not among the jobs that the server's side lists";
const TOO_WIDE: &str = "it has too many hosts to guess which a cpuset is from: put HOST: in front of each line, as pdsh does";
const ON_OTHER_HOST: &str = "it has a cpuset on a host that its exec_host doesn't name: an orphan, or another name for one of its hosts";

/// What one report or listing says about one job on one host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cpuset {
    /// Empty if the job has no cpuset.
    pub cpus: Cpus,
    /// Empty if the source doesn't show memory nodes.
    pub mems: Mems,
    pub flags: Flags,
    /// The GPUs that the job can open, if the others are hidden from it.
    pub gpus: Option<Box<Gpus>>,
}

/// The different things that the sources say about one job on one host. They nearly always agree.
pub type Versions = smallvec::SmallVec<[Cpuset; 1]>;

/// The kernel's side, sorted by job and host. Jobs and hosts go by their numbers.
pub struct Cpusets<'a> {
    roster: &'a Roster<'a>,
    nodes: &'a HashMap<usize, &'a ServerNode>,
    reports: HashMap<usize, &'a NodeReport<'a>>,
    /// The key is the job's number and the host's number.
    found: HashMap<(usize, usize), Versions>,
}

impl<'a> Cpusets<'a> {
    pub fn new(roster: &'a Roster<'a>, nodes: &'a HashMap<usize, &'a ServerNode>) -> Self {
        Self {
            roster,
            nodes,
            reports: HashMap::new(),
            found: HashMap::with_capacity(roster.len()),
        }
    }

    pub fn of(&self, job: usize, host: usize) -> Option<&Versions> {
        self.found.get(&(job, host))
    }

    pub fn report_of(&self, host: usize) -> Option<&'a NodeReport<'a>> {
        self.reports.get(&host).copied()
    }

    pub fn add_reports(
        &mut self,
        reports: &'a [NodeReport],
        hosts: &mut HostNumbers,
        scope: &Scope,
        audit: &mut Audit,
    ) {
        for sent in reports {
            let host = hosts.number(sent.host);
            self.reports.insert(host, sent);
            let Ok(report) = sent.report else { continue };
            let moms_jobs: HashSet<_> = sent.moms_jobs.iter().map(JobId::sequence).collect();
            for job in &report.jobs {
                let finding = |kind, cpus| Finding::new(kind, &job.id, sent.host, None, cpus);
                // A job can end or move after the report. The mom still had such a job then.
                let mom_had_it = moms_jobs.contains(job.id.sequence());
                if job.flags.stuck {
                    audit.findings.push(finding(Kind::Stuck, Some(&job.cpus)));
                } else if let Some(job_number) = self.find_on(sent.host, &job.id) {
                    // On the node itself the caller checks the limit, because it has the figures.
                    if job.flags.wrong_limit && !job.flags.not_ready && !scope.is_one_node() {
                        audit.findings.push(finding(Kind::Limit, None));
                    }
                    self.add(job_number, host, Cpuset::from(job));
                } else if job.flags.not_ready && job.cpus.is_empty() {
                    // The job's epilogue has run, and has left nothing behind.
                } else if !mom_had_it && self.had_left(&job.id, report, scope) {
                    audit.findings.push(finding(Kind::Orphan, Some(&job.cpus)));
                } else {
                    audit.skip(&job.id, NOT_LISTED);
                }
            }
        }
    }

    /// The job's number, if the server has the job on that host, or on hosts that it doesn't name.
    fn find_on(&self, host: &str, id: &JobId) -> Option<usize> {
        let is_here = |job: &JobRecord| {
            job.is_on_nodes() && (job.hosts.is_empty() || self.roster.host_in(job, host).is_some())
        };
        self.roster
            .find(id)
            .filter(|&number| self.roster.versions(number).any(is_here))
    }

    /// Whether the server's side proves that a job had left the node by the time of its report. Call
    /// this only for a job that the server doesn't have on that node now.
    fn had_left(&self, id: &JobId, report: &Report, scope: &Scope) -> bool {
        let Some(number) = self.roster.find(id) else {
            // On one node, `qstat` is asked only about some jobs, so a job's absence proves nothing.
            return self.roster.is_unknown(id) || self.roster.has_qstat && !scope.is_one_node();
        };
        let has_restarted = self
            .roster
            .versions(number)
            .any(|job| job.start_time > Some(report.time));
        self.roster.first(number).detail > Detail::NodeList && !has_restarted
    }

    pub fn add_listed(
        &mut self,
        listed: &[ListedCpuset],
        hosts: &mut HostNumbers,
        audit: &mut Audit,
    ) {
        let has_effective: HashSet<_> = listed
            .iter()
            .filter(|line| line.is_effective)
            .map(|line| (&line.job, &line.host, line.listing))
            .collect();
        let is_outranked = |line: &ListedCpuset| {
            !line.is_effective && has_effective.contains(&(&line.job, &line.host, line.listing))
        };
        let only_node = self
            .nodes
            .values()
            .next()
            .filter(|_| self.nodes.len() == 1)
            .map(|node| node.name.as_str());
        for listing in listed.chunk_by(|a, b| a.listing == b.listing) {
            let origin = origin(listing, self.roster).or(only_node);
            for line in listing.iter().filter(|line| !is_outranked(line)) {
                self.add_line(line, origin, hosts, audit);
            }
        }
    }

    /// `origin` is the node on which the line's listing seems to have been made.
    fn add_line(
        &mut self,
        line: &ListedCpuset,
        origin: Option<&str>,
        hosts: &mut HostNumbers,
        audit: &mut Audit,
    ) {
        let roster = self.roster;
        let orphan = |host: Option<&str>| {
            Finding::new(
                Kind::Orphan,
                &line.job,
                host.unwrap_or(""),
                None,
                Some(&line.cpus),
            )
        };
        let Some(job_number) = roster.find(&line.job) else {
            // `qstat` can lack a job because the admin asked only about others. The job is known
            // to be gone only if its node's record in `pbsnodes` lacks it too.
            let host = line.host.as_deref().or(origin);
            let node = host.and_then(|name| self.nodes.get(&hosts.number(name)));
            if roster.has_qstat && node.is_some_and(|node| !node.status.jobs.contains(&line.job)) {
                audit.findings.push(orphan(host));
            } else {
                audit.skip(&line.job, NOT_LISTED);
            }
            return;
        };
        if !roster.versions(job_number).any(JobRecord::is_on_nodes) {
            let last_host = only_host(roster.first(job_number));
            audit
                .findings
                .push(orphan(line.host.as_deref().or(last_host).or(origin)));
        }
        for job in roster.versions(job_number).filter(|job| job.is_on_nodes()) {
            let host = match line.host.as_deref() {
                Some(name) => roster
                    .host_in(job, name)
                    .map(|host| hosts.number(&host.name)),
                None if job.hosts.len() > MOST_HOSTS_TO_GUESS => {
                    audit.skip(&job.id, TOO_WIDE);
                    continue;
                }
                None => self.guess_host(line, origin, job, job_number, hosts, audit),
            };
            match host {
                Some(host) => {
                    let cpus = line.cpus.clone();
                    self.add(
                        job_number,
                        host,
                        Cpuset {
                            cpus,
                            ..Cpuset::default()
                        },
                    );
                }
                None if job.hosts.is_empty() => {}
                // pdsh may know a node by another interface's name, so this need not be an orphan.
                None => audit.skip(&job.id, ON_OTHER_HOST),
            }
        }
    }

    /// Guesses which of the job's hosts a line comes from, for a line that names no host.
    fn guess_host(
        &self,
        line: &ListedCpuset,
        origin: Option<&str>,
        job: &JobRecord,
        job_number: usize,
        hosts: &mut HostNumbers,
        audit: &mut Audit,
    ) -> Option<usize> {
        let all = &job.hosts;
        let in_path = all.iter().find(|host| {
            line.parent
                .strip_suffix(host.name.as_str())
                .is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '_', '.']))
        });
        let known = only_host(job)
            .or(in_path.map(|host| host.name.as_str()))
            .or_else(|| Some(find_host(all, |host| &host.name, origin?)?.name.as_str()));
        if let Some(name) = known {
            return Some(hosts.number(name));
        }
        let numbered: Vec<_> = all
            .iter()
            .map(|host| (hosts.number(&host.name), job.shown_on(host)))
            .collect();
        // Prefer a host for which the server shows these very CPUs. Among equals, prefer a host
        // that has no line yet.
        let guess = numbered.iter().min_by_key(|(host, shown)| {
            (
                shown.cpus() != Some(&line.cpus),
                self.found.contains_key(&(job_number, *host)),
            )
        })?;
        audit.note("The cpuset lines of a job on several hosts name no host, and were matched to the hosts that they fit. Put HOST: in front of them, as pdsh does, to be sure.");
        Some(guess.0)
    }

    fn add(&mut self, job: usize, host: usize, cpuset: Cpuset) {
        let versions = self.found.entry((job, host)).or_default();
        // Three different versions prove a mismatch even if some are forged, so more add nothing.
        if versions.len() < 3 && !versions.contains(&cpuset) {
            versions.push(cpuset);
        }
    }
}

impl From<&Reported> for Cpuset {
    fn from(job: &Reported) -> Self {
        Self {
            cpus: job.cpus.clone(),
            mems: job.mems.clone(),
            flags: job.flags,
            gpus: job.gpus.clone().map(Box::new),
        }
    }
}

fn only_host(job: &JobRecord) -> Option<&str> {
    if let [host] = &job.hosts[..] {
        Some(&host.name)
    } else {
        None
    }
}

/// The node on which a listing was made. It is known if all the listing's single-node jobs run on
/// the same node.
fn origin<'a>(listing: &[ListedCpuset], roster: &'a Roster) -> Option<&'a str> {
    let jobs = listing
        .iter()
        .filter_map(|line| Some(roster.first(roster.find(&line.job)?)));
    let mut hosts = jobs.filter(|job| job.is_on_nodes()).filter_map(only_host);
    let first = hosts.next()?;
    // A job that is listed twice shows that the lines come from several nodes.
    let is_one_node = listing
        .iter()
        .map(|line| (&line.job, line.is_effective))
        .collect::<HashSet<_>>()
        .len()
        == listing.len();
    (is_one_node && hosts.all(|host| host == first)).then_some(first)
}
