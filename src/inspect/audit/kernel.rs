//! The kernel's side of an audit: which cpuset is whose, and on which host.

use std::collections::{HashMap, HashSet};

use super::{Audit, Finding, Kind, Scope, hosts::Hosts, roster::Roster};
use crate::saved::ListedCpuset;
use crate::{
    pbs::{
        Detail, Job, JobId, ServerNode,
        report::{Flags, Report},
    },
    sets::{Cpus, Gpus, Mems},
};

/// A mom sends its status every 45 s by default.
const MAX_REPORT_AGE: u64 = 300;
/// Each guess looks at all of a job's hosts.
const MOST_HOSTS_TO_GUESS: usize = 64;

/// What one source says about one job on one host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claim {
    pub cpus: Cpus,
    pub mems: Mems,
    pub flags: Flags,
    pub gpus: Option<Box<Gpus>>,
}

pub type Claims = smallvec::SmallVec<[Claim; 1]>;

#[derive(Default)]
pub struct Kernel<'a> {
    /// By the numbers of job and host.
    pub claims: HashMap<(usize, usize), Claims>,
    pub nodes: HashMap<usize, &'a ServerNode>,
    /// Reports that can be trusted, or why a host's can't.
    pub reports: HashMap<usize, Result<&'a Report, String>>,
}

impl<'a> Kernel<'a> {
    pub fn add_reports(
        &mut self,
        nodes: &'a [ServerNode],
        roster: &Roster,
        hosts: &mut Hosts,
        scope: &Scope,
        audit: &mut Audit,
    ) {
        for node in nodes {
            let host = hosts.number(&node.name);
            self.nodes.insert(host, node);
            let Some(report) = trusted_report(node, scope) else {
                continue;
            };
            self.reports.insert(host, report.clone());
            let Ok(report) = report else { continue };
            let moms_jobs: HashSet<_> = node.status.jobs.iter().map(JobId::sequence).collect();
            for job in &report.jobs {
                let index = roster.find(&job.id);
                let versions = index.into_iter().flat_map(|index| roster.versions(index));
                let is_here = |known: &Job| {
                    known.is_on_nodes()
                        && (known.exec_host.0.is_empty()
                            || roster.host_in(known, &node.name).is_some())
                };
                // The job may have ended or moved since the report, in which case the mom still had
                // it then.
                let was_here = moms_jobs.contains(job.id.sequence())
                    || versions
                        .clone()
                        .any(|known| known.start_time > Some(report.time));
                let is_gone = match index {
                    Some(index) => roster.first(index).detail > Detail::NodeList,
                    None => roster.has_qstat && !matches!(scope, Scope::Node(_)),
                };
                if job.flags.stuck {
                    audit.findings.push(Finding::new(
                        Kind::Stuck,
                        &job.id,
                        &node.name,
                        None,
                        Some(&job.cpus),
                    ));
                } else if let Some(index) = index.filter(|_| versions.clone().any(is_here)) {
                    // The node's own audit has the figures, and compares them with the request.
                    if job.flags.wrong_limit
                        && !job.flags.not_ready
                        && !matches!(scope, Scope::Node(_))
                    {
                        audit.findings.push(Finding::new(
                            Kind::Limit,
                            &job.id,
                            &node.name,
                            None,
                            None,
                        ));
                    }
                    self.claim(
                        index,
                        host,
                        Claim {
                            cpus: job.cpus.clone(),
                            mems: job.mems.clone(),
                            flags: job.flags,
                            gpus: job.gpus.clone().map(Box::new),
                        },
                    );
                } else if job.flags.not_ready && job.cpus.is_empty() {
                    // Its epilogue has been, and has left nothing.
                } else if is_gone && !was_here {
                    audit.findings.push(Finding::new(
                        Kind::Orphan,
                        &job.id,
                        &node.name,
                        None,
                        Some(&job.cpus),
                    ));
                } else {
                    audit.skip(&job.id, NOT_LISTED);
                }
            }
        }
    }

    pub fn add_listed(
        &mut self,
        listed: &[ListedCpuset],
        roster: &Roster,
        hosts: &mut Hosts,
        audit: &mut Audit,
    ) {
        let has_effective: HashSet<_> = listed
            .iter()
            .filter(|line| line.is_effective)
            .map(|line| (&line.job, &line.host, line.listing))
            .collect();
        for listing in listed.chunk_by(|a, b| a.listing == b.listing) {
            let origin = origin(listing, roster).or_else(|| {
                self.nodes
                    .values()
                    .next()
                    .filter(|_| self.nodes.len() == 1)
                    .map(|node| node.name.as_str())
            });
            for line in listing.iter().filter(|line| {
                line.is_effective || !has_effective.contains(&(&line.job, &line.host, line.listing))
            }) {
                let named = line.host.as_deref().or(origin);
                let index = roster.find(&line.job);
                let mut alive = index
                    .iter()
                    .flat_map(|&index| roster.versions(index))
                    .filter(|job| job.is_on_nodes())
                    .peekable();
                // A job can be absent because it wasn't asked for. Absent from its node's pbsnodes
                // too, it is gone.
                let is_gone = index.is_some()
                    || roster.has_qstat
                        && named.is_some_and(|name| {
                            self.nodes
                                .get(&hosts.number(name))
                                .is_some_and(|node| !node.status.jobs.contains(&line.job))
                        });
                if alive.peek().is_none() && !is_gone {
                    audit.skip(&line.job, NOT_LISTED);
                    continue;
                }
                let is_over = alive.peek().is_none();
                for job in alive {
                    let host = match line.host.as_deref() {
                        Some(name) => roster
                            .host_in(job, name)
                            .map(|host| hosts.number(&host.name)),
                        None if job.exec_host.0.len() > MOST_HOSTS_TO_GUESS => {
                            audit.skip(&job.id, "it has too many hosts to guess which a cpuset is from: put HOST: in front of each line, as pdsh does");
                            continue;
                        }
                        None => {
                            self.guess_host(line, origin, job, index.unwrap_or(0), hosts, audit)
                        }
                    };
                    let Some(host) = host else {
                        // pdsh may know the node by the name of another interface, so this proves
                        // no orphan.
                        if !job.exec_host.0.is_empty() {
                            audit.skip(&job.id, "it has a cpuset on a host that its exec_host doesn't name: an orphan, or another name for one of its hosts");
                        }
                        continue;
                    };
                    self.claim(
                        index.unwrap_or(0),
                        host,
                        Claim {
                            cpus: line.cpus.clone(),
                            ..Claim::default()
                        },
                    );
                }
                if is_over {
                    let last_host = index.and_then(|index| only_host(roster.first(index)));
                    audit.findings.push(Finding::new(
                        Kind::Orphan,
                        &line.job,
                        line.host.as_deref().or(last_host).or(origin).unwrap_or(""),
                        None,
                        Some(&line.cpus),
                    ));
                }
            }
        }
    }

    /// Which of the job's hosts a line is from that names none.
    fn guess_host(
        &self,
        line: &ListedCpuset,
        origin: Option<&str>,
        job: &Job,
        index: usize,
        hosts: &mut Hosts,
        audit: &mut Audit,
    ) -> Option<usize> {
        let all = &job.exec_host.0;
        let in_path = all.iter().find(|host| {
            line.parent
                .strip_suffix(&host.name)
                .is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '_', '.']))
        });
        let known = only_host(job)
            .or(in_path.map(|host| host.name.as_str()))
            .or_else(|| Some(job.exec_host.host(origin?).ok()?.name.as_str()));
        if let Some(name) = known {
            return Some(hosts.number(name));
        }
        let numbered: Vec<_> = all
            .iter()
            .map(|host| hosts.number(&host.name))
            .zip(job.shown())
            .collect();
        // The best guess is a host that fits and has no line yet, and the worst a host that doesn't
        // fit.
        let guess = numbered.iter().min_by_key(|(host, shown)| {
            (
                shown.cpus() != Some(&line.cpus),
                self.claims.contains_key(&(index, *host)),
            )
        })?;
        audit.note("The cpuset lines of a job on several hosts name no host, and were matched to the hosts that they fit. Put HOST: in front of them, as pdsh does, to be sure.");
        Some(guess.0)
    }

    fn claim(&mut self, job: usize, host: usize, claim: Claim) {
        let claims = self.claims.entry((job, host)).or_default();
        // Three different ones prove a mismatch, whichever are forged.
        if claims.len() < 3 && !claims.contains(&claim) {
            claims.push(claim);
        }
    }
}

const NOT_LISTED: &str = "it has a cpuset, but is not among the jobs that the server's side lists";

/// `None` if the node sends none.
fn trusted_report<'a>(node: &'a ServerNode, scope: &Scope) -> Option<Result<&'a Report, String>> {
    let now = if let Scope::Cluster { now } = scope {
        Some(*now)
    } else {
        None
    }
    .max(node.status.time);
    Some(match node.status.report.as_ref()? {
        Err(cause) => Err(cause.clone()),
        Ok(report) if now.is_some_and(|now| now.saturating_sub(report.time) > MAX_REPORT_AGE) => {
            Err("the report is stale".to_owned())
        }
        Ok(_) if node.state.contains("down") && !matches!(scope, Scope::Node(_)) => {
            Err("the node is down, so its report may be stale".to_owned())
        }
        Ok(report) => Ok(report),
    })
}

fn only_host(job: &Job) -> Option<&str> {
    if let [host] = &job.exec_host.0[..] {
        Some(&host.name)
    } else {
        None
    }
}

/// The node that a listing was made on, if all its one-node jobs agree on that.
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
