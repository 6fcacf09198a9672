//! Repairs what an audit of this node finds.
//!
//! What needs only the records comes first, and is done even when the server is down. A job is
//! reaped only on the server's word about that very job, given after its cpuset was seen.

use anyhow::{Context, Result};
use serde::Serialize;

use super::{
    Node, Resident, allocation, claim, enter,
    fate::Fate,
    health,
    inspect::{self, Inspection},
    ownership,
    reap::Suspect,
    repair::{drift, recover, relocate, renew_ticket, republish, restore},
    stop, unconfined,
};
use crate::{
    audit::{Finding, Kind},
    pbs::{Answer, Host, Job, JobId, MomsJobs, Shown},
    placement::Mode,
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
        if self
            .node
            .hierarchy
            .as_ref()
            .map_or(Ok(false), |hierarchy| hierarchy.has_lost_its_holder())?
        {
            self.act(
                &JobId::none(),
                "revive",
                "the process that keeps cpusetctl.scope",
                |node| health::revive_holder(node).map(drop),
            );
        }
        let residents = self.node.residents()?;
        for resident in &residents {
            if resident.is_stuck() {
                self.act(&resident.id, "reap", "it has ended", |node| {
                    stop::reap(node, resident, "it has ended")
                });
            } else if let Some(wanted) = drift(&self.node, resident, &residents)? {
                let detail = format!("cpus {} mems {}", wanted.cpus, wanted.mems);
                self.act(&resident.id, "restore", detail, |node| {
                    restore(node, resident, &wanted)
                });
            }
        }

        let (residents, mut inspection) = self.inspect()?;
        let before = self.actions.len();
        let moms_jobs = self.node.mom.job_files();
        for resident in residents.iter().filter(|resident| !resident.is_stuck()) {
            self.reap_or_recover(resident, &inspection, moms_jobs.as_ref())?;
        }
        self.readmit(&inspection)?;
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
            if self.dry_run
                || self.actions[done..]
                    .iter()
                    .all(|action| action.error.is_some())
            {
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
        work: impl FnOnce(&Node) -> Result<()>,
    ) {
        self.node.deadline = Deadline::after(self.node.settings.start_timeout);
        let (detail, error) = (
            detail.to_string(),
            if self.dry_run {
                None
            } else {
                work(&self.node).err()
            },
        );
        match &error {
            Some(error) => syslog::error(&format!(
                "job {job}: reconcile can't {action}: {}",
                text::message(error)
            )),
            None if !self.dry_run => {
                syslog::info(&format!("job {job}: reconcile: {action}: {detail}"))
            }
            None => {}
        }
        self.actions.push(Action {
            job: job.clone(),
            action,
            detail,
            error: error.map(|error| text::message(&error).replace("\n  ", "; ")),
        });
    }

    fn reap_or_recover(
        &mut self,
        resident: &Resident,
        inspection: &Inspection,
        moms_jobs: Option<&MomsJobs>,
    ) -> Result<()> {
        let id = &resident.id;
        let suspect = Suspect {
            resident: resident.clone(),
            mom_has_it: moms_jobs.map(|jobs| jobs.include(id)),
            missing_for: None,
        };
        let fate = suspect.judge(
            &self.node,
            inspection.answers.get(id),
            inspection.here.as_ref(),
        )?;
        match (fate, &resident.record) {
            (Fate::Dead(reason), _) => self.act(id, "reap", reason, |node| {
                stop::reap(node, resident, reason)
            }),
            (_, Some(record)) if is_found(inspection, id, &[Kind::Unready]) => {
                self.act(id, "readmit", "its ticket, from its record", |node| {
                    renew_ticket(node, resident, record)
                });
            }
            (_, Some(_)) => {}
            _ if ownership::other_mom(&self.node, resident).is_some() => {}
            _ if !resident.is_ready() && claim::has_only_moms_fork(&self.node, resident) => {}
            (_, None) => {
                if let Some(job) = self.description(inspection, id)? {
                    self.act(
                        id,
                        "rebuild",
                        "its record, from the kernel and the server",
                        |node| recover(node, resident, &job, job.exec_host.host(&inspection.host)?),
                    );
                }
            }
        }
        Ok(())
    }

    /// The fullest that there is of a job that the server has on this node.
    fn description(&self, inspection: &Inspection, id: &JobId) -> Result<Option<Job>> {
        match (inspection.answers.get(id), &inspection.here) {
            (Some(Answer::Refused), Some(here)) => Ok(allocation::as_listed(here, id, "")?
                .map(|listed| self.node.mom.job(id).unwrap_or(listed))),
            _ => Ok(on_this_node(inspection, id).map(|(job, _)| job.clone())),
        }
    }

    /// A job that runs without a cpuset has left no trace if its ticket and its record are lost.
    fn readmit(&mut self, inspection: &Inspection) -> Result<()> {
        let asks_for_tickets = self.node.mom.is_wired()
            && !self.node.mom.is_openpbs()
            && self.node.settings.mode != Mode::Observe;
        if !asks_for_tickets
            || inspection
                .audit
                .findings
                .iter()
                .all(|finding| finding.kind != Kind::Unconfined)
        {
            return Ok(());
        }
        // Only root can list the mom's jobs, and a dry run needn't be root's.
        for job in unconfined::running_before_setup(&self.node).unwrap_or_default() {
            if is_found(inspection, &job.id, &[Kind::Unconfined]) {
                self.act(
                    &job.id,
                    "readmit",
                    "its tasks, which stay unconfined",
                    |node| unconfined::admit_running(node, std::slice::from_ref(&job)),
                );
            }
        }
        Ok(())
    }

    /// Those that are still to be moved hold nothing, or no two could change places.
    fn move_jobs(&mut self, inspection: &Inspection) -> Result<()> {
        let mut movers = Vec::new();
        for (job, host) in inspection
            .answers
            .keys()
            .filter_map(|id| on_this_node(inspection, id))
        {
            let resident = self.node.resident(&job.id)?;
            let record = resident.record.as_ref();
            let is_found = |kinds: &[Kind]| is_found(inspection, &job.id, kinds);
            let is_out_of_line = resident.passes_unconfined()
                || is_found(&[Kind::Unconfined, Kind::Overlap])
                || is_found(&[Kind::Mismatch]) && record.is_none_or(|record| !record.published)
                || self.node.settings.must_be_literal()
                    && !job.is_openpbs
                    && record.is_some_and(|record| {
                        !record.exclusive && record.layout.cpus != host.slots.literally()
                    });
            let is_under_way = record.is_some() && !resident.is_ready();
            if is_out_of_line
                && !is_under_way
                && (job.is_running() || job.state == "S" && !job.is_openpbs)
            {
                movers.push((job, host));
            }
        }
        movers.sort_by_key(|(_, host)| std::cmp::Reverse(host.count));
        for (index, &(job, host)) in movers.iter().enumerate() {
            let waiting: Vec<_> = movers[index + 1..]
                .iter()
                .map(|(job, _)| job.id.clone())
                .collect();
            self.act(
                &job.id,
                "move",
                "to the layout that the settings give it",
                |node| relocate(node, job, host, &waiting),
            );
        }
        Ok(())
    }

    fn repair(
        &mut self,
        finding: &Finding,
        inspection: &Inspection,
        may_publish: bool,
    ) -> Result<()> {
        if finding.job == JobId::none() {
            return Ok(());
        }
        let resident = self.node.resident(&finding.job)?;
        match (
            finding.kind,
            &resident.cpuset,
            &resident.record,
            on_this_node(inspection, &finding.job),
        ) {
            (Kind::Escaped, Some(cpuset), ..) => {
                self.act(&finding.job, "attach", finding.detail(), |_| {
                    let has_exited =
                        |&pid: &_| Process::find(pid).is_none_or(|process| process.is_zombie);
                    finding.pids.iter().try_for_each(|pid| {
                        enter(&finding.job, cpuset, *pid)
                            .or_else(|error| if has_exited(pid) { Ok(()) } else { Err(error) })
                    })
                })
            }
            // OpenPBS's layouts come back with the periodic hook.
            (kind, _, Some(record), Some((job, host))) if may_publish && !job.is_openpbs => {
                let shows_a_layout = matches!(job.shown_on(host), Shown::Published { .. });
                let is_as_promised = record.layout.cpus == finding.kernel;
                let detail = match kind {
                    Kind::Unpublished | Kind::Mismatch
                        if is_as_promised && (record.published || shows_a_layout) =>
                    {
                        format!("cpus {}", record.layout.cpus)
                    }
                    Kind::Unconfined if shows_a_layout && resident.passes_unconfined() => {
                        "that it has no cpuset here".to_owned()
                    }
                    _ => return Ok(()),
                };
                self.act(&job.id, "publish", detail, |node| {
                    republish(node, job, record)
                });
            }
            _ => {}
        }
        Ok(())
    }
}

fn on_this_node<'a>(inspection: &'a Inspection, id: &JobId) -> Option<(&'a Job, &'a Host)> {
    let job = inspection
        .answers
        .get(id)
        .and_then(Answer::found)
        .filter(|job| job.is_on_nodes())?;
    Some((job, job.exec_host.host(&inspection.host).ok()?))
}

fn is_found(inspection: &Inspection, id: &JobId, kinds: &[Kind]) -> bool {
    inspection
        .audit
        .findings
        .iter()
        .any(|finding| finding.job == *id && kinds.contains(&finding.kind))
}
