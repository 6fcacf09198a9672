//! The audit itself: each job on each of its hosts, the server's view against the kernel's.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, HashMap, HashSet},
};

use super::{
    Finding, Kind,
    hosts::Hosts,
    kernel::{Claim, Claims, Kernel},
    overlap::{self, Tenant},
    roster::Roster,
};
use crate::saved::Saved;
use crate::{
    pbs::{Detail, Flavor, Host, Job, JobId, JobState, Shown, short_name},
    sets::{Cpus, Gpus, MAX_NUMBER},
};

/// For so long after its start, a job may still be in its prologue.
const START_SECONDS: u64 = 60;

pub enum Scope {
    Files,
    /// `now` is in seconds since 1970.
    Cluster {
        now: u64,
    },
    /// Only this host, whose report was made just now.
    Node(String),
}

#[derive(Debug, Default)]
pub struct Audit {
    /// The jobs for which both sides were known, on at least one host.
    pub checked: Vec<JobId>,
    pub findings: Vec<Finding>,
    /// By the reason. A job on several hosts can be here for one and checked on another.
    pub unchecked: BTreeMap<&'static str, Vec<JobId>>,
    pub unchecked_nodes: Vec<UncheckedNode>,
    pub notes: Vec<String>,
}

#[derive(Debug, serde::Serialize)]
pub struct UncheckedNode {
    pub host: String,
    pub reason: String,
    pub has_jobs: bool,
}

impl Audit {
    pub(super) fn skip(&mut self, job: &JobId, reason: &'static str) {
        let jobs = self.unchecked.entry(reason).or_default();
        if jobs.last() != Some(job) {
            jobs.push(job.clone());
        }
    }

    pub(super) fn note(&mut self, note: &str) {
        if self.notes.len() < 100 && !self.notes.iter().any(|known| known == note) {
            self.notes.push(note.to_owned());
        }
    }

    /// The findings that name the job, as either of the two in an overlap too.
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

/// What a node's report says of a job whose start there is complete.
pub struct Sighting<'a> {
    pub job: &'a JobId,
    pub host: &'a str,
    pub claim: &'a Claim,
    /// That of the report, in seconds since 1970.
    pub time: u64,
    /// The server's side was known too, so the two were compared.
    pub is_checked: bool,
}

pub fn audit(saved: &mut Saved, scope: &Scope) -> Audit {
    audit_telling(saved, scope, |_| {})
}

/// An audit that also hands `tell` each job of each report that it has relied on.
pub fn audit_telling(saved: &mut Saved, scope: &Scope, mut tell: impl FnMut(Sighting)) -> Audit {
    let mut audit = Audit {
        notes: saved.notes.clone(),
        ..Audit::default()
    };
    let (roster, mut hosts, mut kernel) = (
        Roster::new(&mut saved.jobs, &saved.nodes),
        Hosts::default(),
        Kernel::default(),
    );
    kernel.claims.reserve(roster.len());
    kernel.add_reports(&saved.nodes, &roster, &mut hosts, scope, &mut audit);
    kernel.add_listed(&saved.cpusets, &roster, &mut hosts, &mut audit);
    let only = if let Scope::Node(name) = scope {
        Some(hosts.number(name))
    } else {
        None
    };

    let mut tenants = Vec::with_capacity(roster.len());
    // The hosts on which some job's kernel side is known, and those on which some job's isn't.
    let (mut seen, mut unseen) = (HashSet::new(), HashSet::new());
    for index in 0..roster.len() {
        let (versions, id) = (roster.versions(index), &roster.first(index).id);
        if versions.len() > 1 {
            audit.note(&format!(
                "Job {id} is in the input more than once, with different values. All were checked."
            ));
        }
        let mut is_checked = false;
        for job in versions.filter(|job| job.is_on_nodes()) {
            if job.exec_host.0.is_empty() && job.is_running() {
                audit.skip(
                    &job.id,
                    "the input doesn't show its hosts: use qstat -f or -n",
                );
            }
            let torques: HashMap<_, _> = job
                .torques_choice
                .iter()
                .map(|(name, cpus)| (short_name(name), cpus))
                .collect();
            let gpus = LazyCell::new(|| job.gpus());
            for (position, (host, shown)) in job.exec_host.0.iter().zip(job.shown()).enumerate() {
                let number = hosts.number(&host.name);
                if only.is_some_and(|only| only != number) {
                    continue;
                }
                let torques = if torques.is_empty() {
                    None
                } else {
                    torques.get(&short_name(&host.name)).copied()
                };
                let place = Place {
                    job,
                    host,
                    shown: &shown,
                    number,
                    kernel: &kernel,
                };
                let claims = place.claims(index, torques, scope, &mut audit);
                if claims.is_ok() {
                    seen.insert(number)
                } else {
                    unseen.insert(number)
                };
                if let Err(reason) = claims {
                    audit.skip(&job.id, reason);
                }
                for claim in claims.iter().flatten() {
                    let verdict = place.judge(claim);
                    is_checked |= verdict.is_ok();
                    if let Some(Ok(report)) = kernel.reports.get(&number)
                        && !claim.flags.not_ready
                    {
                        tell(Sighting {
                            job: &job.id,
                            host: &host.name,
                            claim,
                            time: report.time,
                            is_checked: verdict.is_ok(),
                        });
                    }
                    match verdict {
                        Ok(finding) => audit.findings.extend(finding),
                        Err(reason) => audit.skip(&job.id, reason),
                    }
                }
                audit.findings.extend(
                    claims
                        .iter()
                        .flatten()
                        .filter_map(|claim| place.judge_gpus(claim, || gpus[position].clone())),
                );
                if is_checked && job.comment.is_none() && job.flavor == Flavor::Torque {
                    audit.note("The input has no job comments, so exec_host is read as literal CPU numbers. Where layouts are published, use qstat -f or -ns.");
                }
                let is_mismatch =
                    |finding: &Finding| finding.kind == Kind::Mismatch && finding.job == job.id;
                if job.flavor == Flavor::OpenPbs
                    && only.is_none()
                    && kernel.reports.contains_key(&number)
                    && audit.findings.last().is_some_and(is_mismatch)
                {
                    audit.note("An OpenPBS node reports every two minutes, so a job that was resumed, resized or rerun since then shows as a mismatch. Confirm it with cpusetctl audit on its node.");
                }
                // An OpenPBS job without CPUs may use anyone's. `pbsnodes` lists it with one, and
                // then only its node's report tells, by giving it the whole node.
                let has_whole_node = || claims.iter().flatten().any(|claim| claim.flags.exclusive);
                let has_no_cpus = job.flavor == Flavor::OpenPbs
                    && (host.count == 0
                        || job.detail == Detail::NodeList && host.count == 1 && has_whole_node());
                if job.is_running() && !has_no_cpus {
                    let in_kernel = claims
                        .ok()
                        .and_then(|claims| claims.into_iter().next())
                        .map(|claim| claim.cpus);
                    tenants.push(Tenant::new(index, job, host, number, shown, in_kernel));
                }
            }
        }
        audit.checked.extend(is_checked.then(|| id.clone()));
    }
    audit.findings.extend(overlap::find(tenants));
    audit
        .findings
        .sort_by_cached_key(|finding| (finding.job.sort_key(), finding.host.clone(), finding.kind));
    audit.findings.dedup();

    for (&number, node) in &kernel.nodes {
        let reason = match kernel.reports.get(&number) {
            Some(Ok(_)) => continue,
            _ if seen.contains(&number) && !unseen.contains(&number) => continue,
            Some(Err(reason)) => reason.clone(),
            None => "it sends no report".to_owned(),
        };
        audit.unchecked_nodes.push(UncheckedNode {
            host: node.name.clone(),
            reason,
            has_jobs: unseen.contains(&number),
        });
    }
    audit.unchecked_nodes.sort_by(|a, b| a.host.cmp(&b.host));
    audit
}

/// One job on one host.
struct Place<'a> {
    job: &'a Job,
    host: &'a Host,
    shown: &'a Shown,
    number: usize,
    kernel: &'a Kernel<'a>,
}

impl Place<'_> {
    /// The kernel's side, or why it is unknown. A claim without CPUs is a job without a cpuset.
    fn claims(
        &self,
        index: usize,
        torques: Option<&Cpus>,
        scope: &Scope,
        audit: &mut Audit,
    ) -> Result<Claims, &'static str> {
        let (job, is_live) = (self.job, matches!(scope, Scope::Node(_)));
        let report = self.kernel.reports.get(&self.number);
        if let Some(Ok(report)) = report.filter(|_| !is_live)
            && job.start_time >= Some(report.time)
        {
            return Err("it started after its node's last report");
        }
        if let Some(claims) = self.kernel.claims.get(&(index, self.number)) {
            return Ok(claims.clone());
        }
        match (report, torques) {
            (Some(Ok(_)), _) => {
                let moms_jobs = self
                    .kernel
                    .nodes
                    .get(&self.number)
                    .map_or(&[][..], |node| &node.status.jobs);
                // A mom can be done with a job that the server still shows as running.
                let was_there = is_live || moms_jobs.iter().any(|id| id.matches(&job.id));
                // The server notes the start only once the mom has taken the job.
                let is_being_sent = matches!(scope, Scope::Cluster { .. })
                    && job.detail == Detail::Full
                    && (job.start_time, job.session) == (None, None);
                // Its session can be younger than any report but the one that was made just now.
                let is_starting =
                    is_being_sent || self.is_young() && (!is_live || job.session.is_none());
                let is_settled = matches!(
                    job.state,
                    JobState::Running | JobState::Suspended | JobState::Unstated
                ) && was_there
                    && !is_starting;
                if is_settled {
                    Ok(smallvec::smallvec![Claim::default()])
                } else {
                    Err(UNDER_WAY)
                }
            }
            (Some(Err(_)), _) => Err("its node's report is cut short or stale"),
            (None, Some(_)) if !job.published.is_empty() => Err(
                "its layout is published, so cpuset_string is stale; add pbsnodes for the node's report",
            ),
            (None, Some(cpus)) => {
                audit.note("The kernel's side is Torque's cpuset_string or task_usage. On a node that runs cpusetctl that is stale: add pbsnodes, which has its report.");
                Ok(smallvec::smallvec![Claim {
                    cpus: cpus.clone(),
                    ..Claim::default()
                }])
            }
            (None, None) => Err("the kernel's side is missing"),
        }
    }

    /// Whether its prologues can still have been running when this host made its report.
    fn is_young(&self) -> bool {
        let (Some(Ok(report)), Some(start)) =
            (self.kernel.reports.get(&self.number), self.job.start_time)
        else {
            return false;
        };
        start.saturating_add(START_SECONDS) > report.time
    }

    /// Torque's sisters are ready before the first node's prologue writes the layout. Until then
    /// the comment has none, or an earlier run's.
    fn awaits_layout(&self, claim: &Claim) -> bool {
        let is_outdated = match self.shown {
            Shown::Published { cpus, mems } => {
                *cpus != claim.cpus || mems.as_ref().is_some_and(|mems| *mems != claim.mems)
            }
            _ => claim.flags.published,
        };
        is_outdated
            && self.job.flavor == Flavor::Torque
            && self.host.entry > 0
            && self.job.session.is_none()
            && self.is_young()
    }

    /// Only for a job that was started with others hidden.
    fn judge_gpus(&self, claim: &Claim, shown: impl Fn() -> Option<Gpus>) -> Option<Finding> {
        let job = self.job;
        // Without a state, the record has been through grep.
        let is_whole = job.detail == Detail::Full && job.state != JobState::Unstated;
        let open = claim
            .gpus
            .as_deref()
            .filter(|_| is_whole && !claim.flags.not_ready)?;
        let shown = shown().filter(|shown| shown != open)?;
        Some(Finding {
            gpus: Some((shown, open.clone())),
            ..Finding::new(Kind::Gpus, &job.id, &self.host.name, None, None)
        })
    }

    /// An error is the reason why there is no telling.
    fn judge(&self, claim: &Claim) -> Result<Option<Finding>, &'static str> {
        let (job, flags) = (self.job, claim.flags);
        let finding = |kind, server: Option<&Cpus>| {
            Finding::new(kind, &job.id, &self.host.name, server, Some(&claim.cpus))
        };
        let mismatch_with =
            |server: &Cpus| (*server != claim.cpus).then(|| finding(Kind::Mismatch, Some(server)));
        match self.shown {
            _ if flags.not_ready || self.awaits_layout(claim) => Err(UNDER_WAY),
            shown if claim.cpus.is_empty() => Ok(Some(finding(Kind::Unconfined, shown.cpus()))),
            Shown::Published { cpus, mems } => {
                let mems = mems
                    .clone()
                    .filter(|mems| !claim.mems.is_empty() && *mems != claim.mems)
                    .map(|mems| (mems, claim.mems.clone()));
                Ok(if mems.is_some() {
                    Some(Finding {
                        mems,
                        ..finding(Kind::Mismatch, Some(cpus))
                    })
                } else {
                    mismatch_with(cpus)
                })
            }
            _ if job.layout_is_cut => Err("qstat -s has cut its layout short: use qstat -f"),
            _ if job.comment.is_none() && (flags.published || flags.exclusive) => Err(
                "its layout is published or it is exclusive, which only qstat -f shows, to its owner or an operator",
            ),
            // The first node's entry comes with the job's session, and a sister's with its next
            // poll.
            _ if flags.published
                && job.flavor == Flavor::OpenPbs
                && (self.host.entry > 0 || job.session.is_none()) =>
            {
                Err(UNDER_WAY)
            }
            shown if flags.published => Ok(Some(finding(Kind::Unpublished, shown.cpus()))),
            Shown::Literal(cpus) => Ok(mismatch_with(cpus)),
            Shown::WholeNode => match (
                self.kernel.reports.get(&self.number),
                self.kernel.nodes.get(&self.number).and_then(|node| node.np),
            ) {
                (Some(Ok(report)), _) => Ok(mismatch_with(&report.cpus)),
                (_, Some(np)) if claim.cpus.len() >= np => Ok(None),
                (_, Some(np)) => Ok(mismatch_with(
                    &(0..np.min(MAX_NUMBER as usize) as u32).collect(),
                )),
                (_, None) => {
                    Err("it is exclusive, and the size of its node is unknown: add pbsnodes")
                }
            },
            Shown::Nothing if job.flavor == Flavor::OpenPbs => {
                Err("OpenPBS shows no CPUs for it: qstat -f has them once cpusetctl is set up")
            }
            Shown::Nothing => {
                Err("the input shows its hosts without their slots: use qstat -f, or add pbsnodes")
            }
        }
    }
}

const UNDER_WAY: &str = "its start or its end is under way";

#[cfg(test)]
mod tests {
    use super::*;

    /// The findings for a job that started at 1000, whose host `b` reports CPUs 4-5 at `time`.
    fn kinds(hosts: &str, more: &str, time: u64) -> Vec<Kind> {
        let input = format!(
            "<Data><Job><Job_Id>1.s</Job_Id><job_state>R</job_state><exec_host>{hosts}</exec_host>\
             <start_time>1000</start_time>{more}</Job></Data>\n\
             <Data><Node><name>b</name><state>free</state><np>8</np><jobs>0-1/1.s</jobs>\
             <status>rectime={time},gres=cpusets:v1;{time};0-7;@s;1:4-5/1/p;end</status></Node></Data>\n"
        );
        let mut saved = Saved::default();
        saved.read("input", input.as_bytes()).unwrap();
        let findings = audit(&mut saved, &Scope::Cluster { now: time }).findings;
        findings.iter().map(|finding| finding.kind).collect()
    }

    #[test]
    fn a_job_without_a_cpuset_is_no_finding_in_a_report_from_its_prologues_or_epilogues() {
        for (start, hosts, moms_jobs, reported, expected) in [
            (1000, "b/0", "1.s", "", &[Kind::Unconfined][..]),
            (1099, "b/0", "1.s", "", &[]),
            (1099, "b/0", "1.s", "@s;1://u;", &[Kind::Unconfined]),
            (1000, "b/0", "1.s", "@s;1://n;", &[]),
            (1000, "b/0", "", "@s;1://n;2://n;", &[]),
            (1000, "b/0", "", "", &[]),
            (1000, "a/0+b/0", "1.s", "", &[Kind::Unconfined]),
            (1000, "a/0+b/0", "", "", &[]),
        ] {
            let input = format!(
                "<Data><Job><Job_Id>1.s</Job_Id><job_state>R</job_state><exec_host>{hosts}</exec_host>\
                 <start_time>{start}</start_time><session_id>7</session_id></Job></Data>\n\
                 <Data><Node><name>b</name><state>free</state><np>8</np><jobs>0/1.s</jobs>\
                 <status>rectime=1100,jobs={moms_jobs},gres=cpusets:v1;1100;0-7;{reported}end</status></Node></Data>\n"
            );
            let mut saved = Saved::default();
            saved.read("input", input.as_bytes()).unwrap();
            let findings = audit(&mut saved, &Scope::Cluster { now: 1100 }).findings;
            let kinds: Vec<_> = findings.iter().map(|finding| finding.kind).collect();
            assert_eq!(kinds, expected, "{start} {hosts} {moms_jobs} {reported}");
        }
    }

    #[test]
    fn a_job_that_the_server_is_still_sending_to_its_mom_is_no_finding() {
        let input = "<Data><Job><Job_Id>1.s</Job_Id><job_state>R</job_state><exec_host>b/0</exec_host></Job></Data>\n\
             <Data><Node><name>b</name><state>free</state><np>8</np><jobs>0/1.s</jobs>\
             <status>rectime=1100,jobs=1.s,gres=cpusets:v1;1100;0-7;end</status></Node></Data>\n";
        for (scope, findings) in [(Scope::Cluster { now: 1100 }, 0), (Scope::Files, 1)] {
            let mut saved = Saved::default();
            saved.read("input", input.as_bytes()).unwrap();
            assert_eq!(audit(&mut saved, &scope).findings.len(), findings);
        }
    }

    #[test]
    fn a_job_without_cpus_that_only_pbsnodes_lists_overlaps_with_no_other() {
        let input = "b\n     Mom = b\n     state = free\n     jobs = 1.s/0, 2.s/1\n     \
             resources_available.ncpus = 8\n     \
             resources_available.cpusets = v1;1100;0-7;@s;1:0/0/p;2:0-7/0/px;end\n";
        for (flags, findings) in [("px", 0), ("p", 1)] {
            let mut saved = Saved::default();
            let input = input.replace("px", flags);
            saved.read("input", input.as_bytes()).unwrap();
            assert_eq!(audit(&mut saved, &Scope::Files).findings.len(), findings);
        }
    }

    #[test]
    fn a_sister_is_not_judged_before_the_first_node_has_had_time_to_publish() {
        for (comment, kind) in [
            ("", Kind::Unpublished),
            ("cpuset a:0+b:2-3 memset a:0+b:0", Kind::Mismatch),
            ("cpuset a:0+b:4-5 memset a:0+b:0", Kind::Mismatch),
        ] {
            let starting = format!("<comment>{comment}</comment>");
            let started = format!("{starting}<session_id>7</session_id>");
            assert_eq!(kinds("a/0+b/0-1", &starting, 1002), [], "{comment}");
            assert_eq!(kinds("a/0+b/0-1", &starting, 1060), [kind]);
            assert_eq!(kinds("a/0+b/0-1", &started, 1002), [kind]);
            assert_eq!(kinds("b/0-1+a/0", &starting, 1002), [kind]);
        }
    }
}
