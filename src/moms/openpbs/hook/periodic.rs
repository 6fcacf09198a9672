//! The periodic event: the clean-up, and the node's size, state and report.

use anyhow::Result;
use cpusetctl_linux::{
    sets::{Cpus, Mems},
    sys::{Deadline, syslog},
    text,
};
use cpusetctl_node::{
    health::{self, Health},
    history::share,
    memory::samples,
    privacy, reap,
};
use cpusetctl_pbs::{
    Job, JobId, MomsJobs, ServerNode,
    report::{Flags, Refusal, Report, Reported},
};

use crate::openpbs::{
    grant, ncpus,
    restart::runs_outside,
    service::{self, Change},
    vnodes,
};
use crate::refusals;

use super::{Hook, PATIENCE};

impl Hook<'_> {
    /// Adds the refusal to the report that the server has, since OpenPBS drops whatever a hook sets on
    /// a job that it rejects. A new report would need the mom's list of jobs, which this event lacks.
    /// A hook before release 1.4.0 ignores the line, and the next periodic event then tells.
    pub(super) fn publish_refusal(
        &self,
        error: &anyhow::Error,
        fault: Option<String>,
        answer: &mut String,
    ) {
        let (node, Some(id)) = (self.node, self.job_ids().pop()) else {
            return;
        };
        let deadline = Deadline::after(health::TIME_LIMIT);
        let run = Some(self.vnodes.run_count).filter(|&count| count > 0);
        let refusals = refusals::note(node.settings, &node.mom.server(deadline), (&id, run), error);
        let own = grant::look_up_natural_vnode(node, &node.host, deadline).unwrap_or_default();
        let sent = own.as_ref().and_then(|own| own.status.report.clone()?.ok());
        if let Some(report) = sent.or_else(|| self.report(&[]).ok()) {
            self.publish_report(
                self.with_tail(report, fault, refusals),
                own.as_ref(),
                answer,
            );
        }
    }

    fn with_tail(
        &self,
        mut report: Report,
        fault: Option<String>,
        refusals: Vec<Refusal>,
    ) -> Report {
        *report.tail = (self.describe_host)();
        report.tail.refusals = refusals;
        if let Some(profile) = &mut report.tail.profile {
            profile.fault = fault;
        }
        report
    }

    /// The mom's periodic event, which comes every two minutes.
    pub(super) fn periodic(
        &self,
        are_settings_valid: bool,
        deadline: Deadline,
        answer: &mut String,
    ) -> Result<()> {
        let moms_jobs = self.job_ids();
        let own_vnode = self.refresh_vnode(deadline);
        if let Err(error) = self.publish_size(own_vnode.as_ref(), deadline, answer) {
            syslog::warning(&format!(
                "the node's size is not reported: {}",
                text::message(&error)
            ));
        }
        let report = self.clean_up(&moms_jobs, deadline, answer);
        // This comes before the error is passed on, because a node whose clean-up fails may well have
        // to leave service.
        let fault = self.set_service_state(own_vnode.as_ref(), are_settings_valid, answer);
        let report = report?;
        let _ = samples::take(self.node);
        self.node.survey_gpus_later();
        privacy::follow_setting(self.node);
        share::send_later(self.node);
        self.publish_jobs(&report, &moms_jobs, answer)?;
        let report = self.with_tail(report, fault, refusals::recent(&self.node.store));
        self.publish_report(report, own_vnode.as_ref(), answer);
        Ok(())
    }

    /// Updates what the store knows about this host's vnodes. Returns the natural vnode, which stands
    /// for the whole host, if the server answers.
    fn refresh_vnode(&self, deadline: Deadline) -> Option<ServerNode> {
        let node = self.node;
        let own_vnode = grant::look_up_natural_vnode(node, &node.host, deadline).ok()??;
        ncpus::refresh(node, &node.host, deadline);
        Some(own_vnode)
    }

    /// Reaps the jobs that are over, and confines the jobs that were restarted from a checkpoint.
    /// Returns the node's report as it is after that.
    fn clean_up(
        &self,
        moms_jobs: &[JobId],
        deadline: Deadline,
        answer: &mut String,
    ) -> Result<Report> {
        reap::sweep(self.node, &MomsJobs::listed(moms_jobs), deadline)?;
        let untracked = self.untracked_jobs(moms_jobs, deadline)?;
        // The server must stop showing CPUs for a restarted job that stays unconfined.
        for id in self.restarts(deadline).confine(moms_jobs, &untracked) {
            *answer += &format!("{id} cpuset {{}}\n{id} memset {{}}\n");
        }
        self.report(&untracked)
    }

    /// Takes this host's vnodes offline if the node can't start jobs, and brings them back if it can.
    /// Returns the fault.
    pub(super) fn set_service_state(
        &self,
        own_vnode: Option<&ServerNode>,
        are_settings_valid: bool,
        answer: &mut String,
    ) -> Option<String> {
        let node = self.node;
        let fault = if are_settings_valid {
            Health::within(health::TIME_LIMIT, node).repair_and_find_fault()
        } else {
            Some(health::INVALID_SETTINGS.to_owned())
        };
        let server = node.mom.server(Deadline::after(health::TIME_LIMIT));
        let changes = service::changes(&server, &node.host, own_vnode, fault.as_deref())
            .unwrap_or_else(|error| {
                syslog::warning(&format!(
                    "the node's state stays as it is: {}",
                    text::message(&error)
                ));
                Vec::new()
            });
        for Change {
            vnode,
            is_offline,
            comment,
        } in changes
        {
            let verb = match is_offline {
                Some(true) => "offline",
                Some(false) => "online",
                None => "comment",
            };
            syslog::warning(&format!(
                "vnode {vnode}: {verb}: {}",
                fault.as_deref().unwrap_or("it can start jobs again")
            ));
            *answer += &format!("{verb} {vnode} {}\n", text::printable(&comment));
        }
        fault
    }

    /// Puts the node's report on the vnode that has the mom's name, but only if that vnode exists. The
    /// server would otherwise create a vnode of that name.
    fn publish_report(&self, report: Report, own_vnode: Option<&ServerNode>, answer: &mut String) {
        if own_vnode.is_some_and(|own| self.has_moms_name(own)) {
            *answer += &format!("node cpusets {report}\n");
        }
    }

    fn publish_size(
        &self,
        own_vnode: Option<&ServerNode>,
        deadline: Deadline,
        answer: &mut String,
    ) -> Result<()> {
        if let Some(own) = own_vnode.filter(|own| self.sets_sizes && self.has_moms_name(own)) {
            *answer +=
                &vnodes::lines_for_a_change(self.node, own, &self.node.mom.server(deadline))?;
        }
        Ok(())
    }

    /// Builds the node's report. The report also names the jobs that run without a cpuset.
    /// Otherwise a reader on the head node couldn't tell such a job from a job that began after the
    /// report was made. A job that has ended here, but not yet on the server, is marked as not ready.
    fn report(&self, untracked: &[Job]) -> Result<Report> {
        let mut local = self.node.mom.foreign_jobs(self.node)?;
        local.retain(|foreign| untracked.iter().any(|job| job.id == foreign.id));
        local.extend(self.node.all()?);
        let mut report = self.node.report_on(&local)?;
        let just_ended = self.node.store.just_ended();
        for job in untracked {
            let is_past_begin = job.is_running() && job.session.is_some();
            if is_past_begin && report.jobs.iter().all(|known| known.id != job.id) {
                let has_ended = just_ended.contains(&job.id)
                    && !runs_outside(self.node, job, Deadline::after(PATIENCE));
                let flags = Flags {
                    unconfined: !has_ended,
                    not_ready: has_ended,
                    ..Flags::default()
                };
                report.jobs.push(Reported {
                    id: job.id.clone(),
                    cpus: Cpus::default(),
                    mems: Mems::default(),
                    flags,
                    gpus: None,
                });
            }
        }
        Ok(report)
    }
}
