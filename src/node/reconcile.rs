//! Repairs what an audit of this node finds.
//!
//! What needs only the records comes first, and is done even when the server is down. A job is
//! reaped only on the server's word about that very job, given after its cpuset was seen.

use anyhow::{Context, Result};
use serde::Serialize;

use super::{
    Node, Resident, claim,
    fate::{self, Evidence, Fate},
    inspect::{self, Inspection},
    repair::{drift, recover, relocate, republish, restore},
    stop,
};
use crate::{
    audit::{Finding, Kind},
    pbs::{Answer, Host, Job, JobId},
    sys::{Deadline, process::Process, syslog},
    text,
};

/// A process that is moved can have forked meanwhile, and gives away its session's others.
const ATTACH_PASSES: usize = 5;

#[derive(Debug, Serialize)]
pub struct Action {
    pub job: JobId,
    pub action: &'static str,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

pub struct Reconciler {
    pub node: Node,
    pub dry_run: bool,
    pub may_move: bool,
    pub actions: Vec<Action>,
}

impl Reconciler {
    /// Returns what an audit finds afterwards.
    pub fn run(&mut self) -> Result<Vec<Finding>> {
        let residents = self.node.residents()?;
        for resident in &residents {
            if resident.is_stuck() {
                self.act(&resident.id, "reap", "it has ended", |node| {
                    stop::reap(node, resident, "it has ended")
                });
            } else if let Some(wanted) = drift(&self.node, resident, &residents)? {
                let detail = format!("cpus {} mems {}", wanted.cpus, wanted.mems);
                self.act(&resident.id, "restore", detail, |node| restore(node, resident, &wanted));
            }
        }

        let (residents, mut inspection) = self.inspect()?;
        let before = self.actions.len();
        for resident in &residents {
            self.reap_or_recover(resident, &inspection);
        }
        if self.may_move {
            self.move_jobs(&inspection)?;
        }
        for pass in 0..ATTACH_PASSES {
            if (pass > 0 || self.actions.len() > before) && !self.dry_run {
                inspection = self.inspect()?.1;
            }
            let done = self.actions.len();
            for finding in &inspection.audit.findings {
                self.repair(finding, &inspection, pass == 0)?;
            }
            if self.dry_run || self.actions[done..].iter().all(|action| action.error.is_some()) {
                return Ok(inspection.audit.findings);
            }
        }
        Ok(self.inspect()?.1.audit.findings)
    }

    fn inspect(&mut self) -> Result<(Vec<Resident>, Inspection)> {
        self.node.deadline = Deadline::after(self.node.settings.start_timeout);
        let residents = self.node.residents()?;
        let inspection = inspect::inspect(&self.node, &residents, true)
            .context("no job was judged, since the server can't be asked")?;
        Ok((residents, inspection))
    }

    /// One job's trouble doesn't keep the others from being mended.
    fn act(
        &mut self,
        job: &JobId,
        action: &'static str,
        detail: impl ToString,
        work: impl FnOnce(&mut Node) -> Result<()>,
    ) {
        self.node.deadline = Deadline::after(self.node.settings.start_timeout);
        let (detail, error) =
            (detail.to_string(), if self.dry_run { None } else { work(&mut self.node).err() });
        match &error {
            Some(error) => {
                syslog::error(&format!("job {job}: reconcile can't {action}: {}", text::message(error)))
            }
            None if !self.dry_run => syslog::info(&format!("job {job}: reconcile: {action}: {detail}")),
            None => {}
        }
        self.actions.push(Action {
            job: job.clone(),
            action,
            detail,
            error: error.map(|error| text::message(&error).replace("\n  ", "; ")),
        });
    }

    fn reap_or_recover(&mut self, resident: &Resident, inspection: &Inspection) {
        let answer = inspection.answers.get(&resident.id).filter(|_| !resident.is_stuck());
        let host = resident.record.as_ref().map_or(&inspection.host, |record| &record.host);
        let host_is_certain = resident.record.is_some()
            || self.node.mom.job_files().is_some_and(|files| !files.include(&resident.id));
        match fate::judge(answer, Evidence { host, host_is_certain, long_missing: false }) {
            Fate::Dead(reason) => {
                self.act(&resident.id, "reap", reason, |node| stop::reap(node, resident, reason))
            }
            Fate::Alive
                if resident.record.is_none()
                    && (resident.is_ready() || !claim::has_yet_to_start(&self.node, resident)) =>
            {
                if let Some((job, host)) = on_this_node(inspection, &resident.id) {
                    self.act(&resident.id, "rebuild", "its record, from the kernel and the server", |node| {
                        recover(node, resident, job, host)
                    });
                }
            }
            _ => {}
        }
    }

    /// Those that are still to be moved hold nothing, or no two could change places.
    fn move_jobs(&mut self, inspection: &Inspection) -> Result<()> {
        let mut movers = Vec::new();
        for (job, host) in inspection.answers.keys().filter_map(|id| on_this_node(inspection, id)) {
            let resident = self.node.resident(&job.id)?;
            let record = resident.record.as_ref();
            let is_found = |kinds: &[Kind]| {
                inspection
                    .audit
                    .findings
                    .iter()
                    .any(|finding| finding.job == job.id && kinds.contains(&finding.kind))
            };
            let is_out_of_line = resident.passes_unconfined()
                || is_found(&[Kind::Unconfined, Kind::Overlap])
                || is_found(&[Kind::Mismatch]) && record.is_none_or(|record| !record.published)
                || self.node.settings.must_be_literal()
                    && !job.is_openpbs
                    && record.is_some_and(|record| {
                        !record.exclusive && record.layout.cpus != host.slots.literally()
                    });
            let is_under_way = record.is_some() && !resident.is_ready();
            if is_out_of_line && !is_under_way && (job.is_running() || job.state == "S" && !job.is_openpbs) {
                movers.push((job, host));
            }
        }
        movers.sort_by_key(|(_, host)| std::cmp::Reverse(host.count));
        for (index, &(job, host)) in movers.iter().enumerate() {
            let waiting: Vec<_> = movers[index + 1..].iter().map(|(job, _)| job.id.clone()).collect();
            self.act(&job.id, "move", "to the layout that the settings give it", |node| {
                relocate(node, job, host, &waiting)
            });
        }
        Ok(())
    }

    fn repair(&mut self, finding: &Finding, inspection: &Inspection, may_publish: bool) -> Result<()> {
        let resident = self.node.resident(&finding.job)?;
        match (finding.kind, &resident.cpuset, &resident.record, on_this_node(inspection, &finding.job)) {
            (Kind::Escaped, Some(cpuset), ..) => self.act(&finding.job, "attach", finding.detail(), |_| {
                let has_exited = |&pid: &_| Process::find(pid).is_none_or(|process| process.is_zombie);
                finding.pids.iter().try_for_each(|pid| {
                    cpuset.attach(*pid).or_else(|error| if has_exited(pid) { Ok(()) } else { Err(error) })
                })
            }),
            // OpenPBS's layouts come back with the periodic hook. A sister leaves a comment that is
            // lost altogether to the first node, so that they don't all write at once.
            (Kind::Unpublished | Kind::Mismatch, _, Some(record), Some((job, host)))
                if may_publish
                    && record.published
                    && record.layout.cpus == finding.kernel
                    && !job.is_openpbs
                    && (host.entry == 0 || !job.published.is_empty()) =>
            {
                self.act(&job.id, "publish", format!("cpus {}", record.layout.cpus), |node| {
                    republish(node, job, record)
                });
            }
            _ => {}
        }
        Ok(())
    }
}

fn on_this_node<'a>(inspection: &'a Inspection, id: &JobId) -> Option<(&'a Job, &'a Host)> {
    let job = inspection.answers.get(id).and_then(Answer::found).filter(|job| job.is_on_nodes())?;
    Some((job, job.exec_host.host(&inspection.host).ok()?))
}
