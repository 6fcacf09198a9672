//! Audits this node as it is now, whichever manager has made its cgroups. The audit changes
//! nothing, and doesn't need root.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use cpusetctl_inspect::audit::{self, Audit, Finding, KernelSide, Kind, Scope, ServerSide};
use cpusetctl_linux::{
    cgroup::Controller,
    problem::ErrorKind,
    sys::{
        Deadline,
        process::{self, Identity},
    },
};
use cpusetctl_moms::{PbsNode, lookups::JobProcesses, openpbs::restart::runs_outside};
use cpusetctl_node::{LocalJob, Phase, RunId, ownership, strays};
use cpusetctl_pbs::{Answer, Host, Job, JobId, JobState, ServerNode, report::Report, same_host};
use cpusetctl_place::Mode;

use super::{escaped, limits};

const STRAYS_CURE: &str = "they are in the jobs' parent cpuset, and nothing shows whose they are: look at them with ps, and kill them or use cpusetctl attach";

/// The audit of this node, together with what was read for it. `reconcile` and `show` work from
/// this.
#[derive(Default)]
pub struct Inspection {
    pub audit: Audit,
    /// The jobs that were on this node, in the same run, both before and after the server was
    /// asked.
    pub jobs: Vec<LocalJob>,
    /// The jobs that the server lists here and that another manager has confined. A repair must
    /// never use their cgroups.
    pub foreign: Vec<LocalJob>,
    /// What `qstat` says about the jobs above, and about the jobs that the server lists here but
    /// that have left no trace on this node.
    pub answers: BTreeMap<JobId, Answer<Job>>,
    /// The server's name for this node.
    pub host: String,
    /// What `pbsnodes` says about this node.
    pub listing: Option<ServerNode>,
    /// For each job with a finding of the kind `Escaped`, the processes that have escaped.
    pub escaped: BTreeMap<JobId, Vec<Identity>>,
}

impl Inspection {
    /// Compares the server's `answers` and `listing` with the kernel's `report`. This does no I/O.
    pub fn comparing(
        jobs: Vec<LocalJob>,
        answers: BTreeMap<JobId, Answer<Job>>,
        listing: ServerNode,
        report: Report,
    ) -> Self {
        let found = answers.values().filter_map(Answer::found);
        let unknown = answers
            .iter()
            .filter(|(_, answer)| matches!(answer, Answer::Unknown));
        let shown = ServerSide {
            jobs: &mut found.cloned().collect(),
            nodes: std::slice::from_ref(&listing),
            unknown: &Vec::from_iter(unknown.map(|(id, _)| id.clone())),
        };
        let host = listing.name.clone();
        let kernel = KernelSide::of_this_node(&host, &report);
        let audit = audit::compare(shown, &kernel, &Scope::Node(host.clone()));
        Self {
            audit,
            jobs,
            foreign: Vec::new(),
            answers,
            host,
            listing: Some(listing),
            escaped: BTreeMap::new(),
        }
    }

    pub fn has_found(&self, id: &JobId, kind: Kind) -> bool {
        self.audit
            .findings
            .iter()
            .any(|finding| finding.job == *id && finding.kind == kind)
    }

    /// What this node has of a job that is among the `answers`, which may be nothing.
    pub fn local(&self, id: &JobId) -> LocalJob {
        let found = self.jobs.iter().find(|job| job.id == *id);
        found.map_or_else(|| LocalJob::absent(id), LocalJob::clone)
    }

    /// The server's description of the job, and this node's entry in the job's `exec_host`. Returns
    /// `None` unless the server has the job on this node.
    pub fn on_this_node(&self, id: &JobId) -> Option<(&Job, &Host)> {
        let job = self
            .answers
            .get(id)?
            .found()
            .filter(|job| job.is_on_nodes())?;
        Some((job, job.exec_host.host(&self.host).ok()?))
    }

    fn runs_here(&self, id: &JobId) -> bool {
        match self.answers.get(id).and_then(Answer::found) {
            Some(job) => {
                matches!(job.state, JobState::Running | JobState::Suspended)
                    && self.on_this_node(id).is_some()
            }
            None => self
                .listing
                .as_ref()
                .is_some_and(|listing| listing.lists(id)),
        }
    }
}

/// Asks the server and the kernel, and compares them. `before` has this node's jobs, as the caller
/// has read them. Any other job that the server lists on this node is checked too.
pub fn inspect(node: &PbsNode, before: &[LocalJob], deadline: Deadline) -> Result<Inspection> {
    let server = node.mom.server(deadline);
    let mut listing = server.node(&node.host)?;
    check_name(&listing.name, before)?;
    let runs: BTreeMap<_, _> = before.iter().map(|job| (&job.id, job.run)).collect();
    let listed = listing.jobs.iter().map(|(id, _)| id);
    let ids: BTreeSet<_> = runs.keys().copied().chain(listed).collect();
    let mut answers = server.answers(&Vec::from_iter(ids.iter().copied()))?;

    // A job can start or end while the server is being asked, which makes the answer about it
    // stale. So read each job again, and leave out the jobs that have changed.
    let (mut unchanged, just_ended) = (Vec::new(), node.store.just_ended());
    for id in ids {
        let now = node.get(id)?;
        // A job that has just ended is left out too. But if its cgroup is still here after the
        // server has stopped listing the job, that cgroup is an orphan.
        let on_server = answers.get(id).and_then(Answer::found);
        let is_ending = just_ended.contains(id)
            && (now.cgroup.is_none() || listing.lists(id))
            && now.is_cleared()?
            && !on_server.is_some_and(|job| runs_outside(node, job, deadline));
        if is_ending || now.run != runs.get(id).copied().unwrap_or(RunId::Absent) {
            answers.remove(id);
        } else if runs.contains_key(id) {
            unchanged.push(now);
        }
    }
    listing.jobs.retain(|(id, _)| answers.contains_key(id));

    let mut foreign = node.mom.foreign_jobs(node)?;
    foreign.retain(|job| answers.contains_key(&job.id));
    let report = node.report_on(&[&unchanged[..], &foreign].concat())?;
    let mut inspection = Inspection::comparing(unchanged, answers, listing, report);
    inspection.foreign = foreign;

    inspection.escaped = escaped::find(node, &inspection.jobs, &inspection.answers, |name| {
        node.settings.uid_of(name, deadline)
    })?;
    add_escapes(node, &mut inspection)?;
    limits::add_findings(node, &mut inspection)?;
    for job in &inspection.jobs {
        if inspection.runs_here(&job.id) && has_lost_its_ticket(node, job) {
            inspection.audit.findings.push(Finding::new(
                Kind::Unready,
                &job.id,
                &inspection.host,
                None,
                None,
            ));
        }
    }
    Ok(inspection)
}

/// Adds a finding for each job that has processes outside its cgroups. Adds one more for the
/// processes in the jobs' parent cpuset that can't be traced to any job.
fn add_escapes(node: &PbsNode, inspection: &mut Inspection) -> Result<()> {
    let Inspection {
        audit,
        host,
        escaped,
        ..
    } = inspection;
    let mut unowned = strays::all(node)?;
    let has_strays = !unowned.is_empty();
    for job in &inspection.jobs {
        let mut outside = escaped.remove(&job.id).unwrap_or_default();
        if has_strays {
            outside.extend(strays::of(node, job)?);
        }
        if let (Some(cgroup), Some(record)) = (&job.cgroup, &job.record)
            && job.phase().is_settled()
        {
            let limiting = [
                record.placement.memory_limit.map(|_| Controller::Memory),
                record.only_gpus().map(|_| Controller::Devices),
                Some(Controller::Pids).filter(|pids| record.run.controllers.contains(pids)),
            ];
            for controller in limiting.into_iter().flatten() {
                outside.extend(
                    cgroup
                        .processes_missing_from(controller)?
                        .into_iter()
                        .filter_map(Identity::of),
                );
            }
        }
        outside.sort_by_key(|process| process.pid);
        outside.dedup();
        if outside.is_empty() {
            continue;
        }
        let pids: Vec<_> = outside.iter().map(|process| process.pid).collect();
        unowned.retain(|pid| pids.binary_search(pid).is_err());
        let finding = Finding::new(
            Kind::Escaped,
            &job.id,
            host,
            None,
            Some(&job.read_limits()?.cpus),
        );
        audit.findings.push(Finding { pids, ..finding });
        escaped.insert(job.id.clone(), outside);
    }
    if !unowned.is_empty() {
        let finding = Finding::new(Kind::Escaped, &JobId::none(), host, None, None);
        audit.findings.push(Finding {
            pids: unowned,
            cure: STRAYS_CURE,
            ..finding
        });
    }
    Ok(())
}

/// Call this only for a job that the server runs here. A job whose start is under way has no ticket
/// yet. So a recorded job's ticket counts as lost only once any start would have run out of time.
fn has_lost_its_ticket(node: &PbsNode, job: &LocalJob) -> bool {
    if job.ticket.is_some() || ownership::other_mom(node, job).is_some() {
        return false;
    }
    match (job.phase(), &job.record) {
        (Phase::Starting, Some(record)) => {
            let longest_start =
                (node.settings.start_timeout + node.settings.kill_timeout).as_nanos() as u64;
            process::uptime() > record.placement.since + longest_start
        }
        (Phase::Unrecorded, _) => {
            node.mom.is_wired()
                && node.settings.mode != Mode::Observe
                && !ownership::has_only_moms_fork(node.mom.home(), job)
        }
        _ => false,
    }
}

/// Fails if this node's jobs were started under another name than `name`. With a wrong name, every
/// job here would seem to run elsewhere.
pub fn check_name(name: &str, jobs: &[LocalJob]) -> Result<()> {
    let records = jobs.iter().filter_map(|job| job.record.as_ref());
    let started_on: Vec<_> = records
        .filter(|record| record.placement.cgroup.is_some())
        .map(|record| &record.run.host)
        .collect();
    match started_on.first() {
        Some(other) if !started_on.iter().any(|host| same_host(host, name)) => {
            Err(ErrorKind::Input.error(
                format!("this node goes by {name}, but its jobs were started on {other}"),
                "set node_name in the settings to this node's own name, or remove it",
            ))
        }
        _ => Ok(()),
    }
}
