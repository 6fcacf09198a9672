//! Answers the Python hook, `hooks/openpbs/hook.py`. Each line of the answer is something for the hook
//! to do, and the top of that file lists the kinds of line.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use cpusetctl_linux::{
    sets::{Cpus, Gpus, Mems},
    sys::{Deadline, privilege, process::Pid, syslog},
    text,
    ticket::STORE,
};
use cpusetctl_node::{
    health::{self, Health},
    history::{
        Line,
        measure::{self, MomsAccount},
        share,
    },
    memory::samples,
    privacy, reap,
    store::Record,
};
use cpusetctl_pbs::{
    Answer, Flavor, Job, JobId, MomsJobs, ServerNode, ending,
    exec_vnode::Vnodes,
    parse_size,
    report::{Flags, Refusal, Report, Reported, Tail},
};
use cpusetctl_settings::Settings;
use serde_json::json;

use super::{
    accounting, ended,
    events::JobEvent,
    gpu_figures, grant, ncpus,
    restart::Restarts,
    service::{self, Change},
    stock_jobs, vnodes,
};
use crate::{
    PbsNode, mom_config, refusals,
    summary::{self, MomsFacts},
};

/// How long a job's summary or the mom's start waits for the server. The mom does nothing else
/// meanwhile.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Event {
    Begin,
    Launch,
    Attach,
    Suspend,
    Resume,
    Resize,
    Epilogue,
    End,
    Abort,
    Periodic,
    Startup,
}

/// One call from the Python hook, with what the hook has passed.
pub struct Hook<'a> {
    pub node: &'a PbsNode<'a>,
    /// The settings before any queue's section is applied. `node.settings` has the section of this
    /// job's queue applied.
    pub node_wide_settings: &'a Settings,
    /// Gives the node's release and settings, for its report.
    pub describe_host: &'a dyn Fn() -> Tail,
    pub event: Event,
    /// The id of the event's job. For `Periodic`, the ids of all the mom's jobs.
    pub ids: &'a [String],
    pub user: &'a str,
    pub name: &'a str,
    pub queue: &'a str,
    pub group: Option<&'a str>,
    pub vnodes: Vnodes,
    /// The job's `resources_used.walltime`, at its end.
    pub walltime: Option<&'a str>,
    /// The job's `Exit_status`, at its end. The hooks of 1.0.1 and 1.1.0 don't pass it.
    pub exit_status: Option<i32>,
    /// The process to attach.
    pub pid: Pid,
    /// The mom's name for itself. The hook puts the node's report on the vnode of that name.
    pub moms_name: &'a str,
    /// The mom has a checkpoint of the event's job.
    pub is_checkpointed: bool,
    /// The hook can change a task's environment without the mom logging all of it.
    pub hides_environment: bool,
    /// The hook knows the lines `size` and `rlimit`, and its server has the resources of `ended.rs`. The hooks before release 1.4.0 don't.
    pub sets_sizes: bool,
    /// The job's `pvmem`, at a launch.
    pub pvmem: Option<&'a str>,
}

impl Hook<'_> {
    /// Handles the event, and adds lines to `answer`. The hook acts on those lines even if the event
    /// fails.
    ///
    /// `invalid_settings` is why the settings file can't be used. That fails only `Begin`. The other
    /// events go by the last valid copy of the file.
    pub fn answer(
        &self,
        invalid_settings: Option<anyhow::Error>,
        answer: &mut String,
    ) -> Result<()> {
        if self.event == Event::Startup {
            return self.startup(answer);
        }
        self.take_over_stock_jobs()?;
        let deadline = self.node.settings.start_deadline();
        self.confine_job_from_checkpoint(deadline)?;
        self.drop_unneeded_capabilities()?;
        match self.event {
            Event::Begin => self.begin(invalid_settings, deadline, answer),
            Event::Periodic => self.periodic(invalid_settings.is_none(), deadline, answer),
            _ => self.job_event(deadline, answer),
        }
    }

    /// Reports the host's size. The server need not be up for that. But if the server has another name
    /// for this host, the report would make a second node with the same CPUs.
    fn startup(&self, answer: &mut String) -> Result<()> {
        let (node, deadline) = (self.node, Deadline::after(PATIENCE));
        let lines = vnodes::lines_at_startup(node, self.moms_name)?;
        let own = || grant::look_up_natural_vnode(node, &node.host, deadline).ok()?;
        if !lines.is_empty() && own().is_none_or(|own| self.has_moms_name(&own)) {
            *answer += &lines;
        }
        Ok(())
    }

    /// A new job can't be placed until its neighbours' CPUs are known, so a failure here fails
    /// `Begin`. Any other event goes on.
    fn take_over_stock_jobs(&self) -> Result<()> {
        match stock_jobs::take_over(self.node) {
            Err(error) if self.event == Event::Begin => return Err(error),
            Err(error) => syslog::warning(&text::message(&error)),
            Ok(()) => {}
        }
        Ok(())
    }

    /// A job that was restarted from a checkpoint may have no cpuset yet for its new task to join.
    fn confine_job_from_checkpoint(&self, deadline: Deadline) -> Result<()> {
        if self.is_checkpointed && matches!(self.event, Event::Launch | Event::Attach) {
            let ids = self.job_ids();
            let untracked = self.untracked_jobs(&ids, deadline)?;
            self.restarts(deadline).confine(&ids, &untracked);
        }
        Ok(())
    }

    /// Only an event that can place a job, or that reports on jobs, needs the capabilities for GPUs.
    fn drop_unneeded_capabilities(&self) -> Result<()> {
        match self.event {
            Event::Begin | Event::Resume | Event::Resize | Event::Periodic => Ok(()),
            _ => privilege::drop_device_capabilities(),
        }
    }

    /// If the start fails for a fault of the node, the node leaves service at once. Otherwise the
    /// scheduler would send the job straight back.
    fn begin(
        &self,
        invalid_settings: Option<anyhow::Error>,
        deadline: Deadline,
        answer: &mut String,
    ) -> Result<()> {
        let are_settings_valid = invalid_settings.is_none();
        let result = match invalid_settings {
            Some(error) => Err(error.context(format!("job {}", self.ids.join(" ")))),
            None => self.job_event(deadline, answer),
        };
        if let Err(error) = &result {
            let fault = self.set_service_state(None, are_settings_valid, answer);
            self.publish_refusal(error, fault, answer);
        }
        result
    }

    /// Adds the refusal to the report that the server has, since OpenPBS drops whatever a hook sets on
    /// a job that it rejects. A new report would need the mom's list of jobs, which this event lacks.
    /// A hook before release 1.4.0 ignores the line, and the next periodic event then tells.
    fn publish_refusal(&self, error: &anyhow::Error, fault: Option<String>, answer: &mut String) {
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

    fn job_event(&self, deadline: Deadline, answer: &mut String) -> Result<()> {
        let id = &self.ids.first().map_or("", String::as_str).parse()?;
        let event = JobEvent {
            node: self.node,
            id,
            user: self.user,
            vnodes: &self.vnodes,
            name: self.name,
            queue: self.queue,
            deadline,
        };
        let record = match self.event {
            Event::Begin => event.begin(),
            Event::Launch => event.attach(self.pid, false),
            Event::Attach => event.attach(self.pid, true).map(|_| None),
            Event::Suspend => event.suspend().map(|()| None),
            Event::Resume => event.resume(),
            // OpenPBS lets no hook set anything at a resize, and would requeue a job that is starting.
            // So the next clean-up publishes the new layout.
            Event::Resize => event.resume().map(|_| None),
            Event::Epilogue if !event.is_on_first_node() => {
                self.epilogue_on_sister(id, answer).map(|()| None)
            }
            Event::Epilogue | Event::End | Event::Abort => self.end(&event, answer).map(|()| None),
            Event::Periodic | Event::Startup => Ok(None),
        };
        if let Some(record) = record.with_context(|| format!("job {id}"))? {
            self.publish_record(id, &record, answer);
            self.replace_moms_measure(id, &record, answer)?;
        }
        Ok(())
    }

    /// The mom takes `vmem` for address space, which for many programs is far more than they use.
    /// It sets `RLIMIT_AS` to a job's `vmem`, and kills a job whose `resources_used.vmem` is above it.
    /// With `limit_memory` and `accounting`, the cgroup's limit and figures replace both.
    fn replace_moms_measure(&self, id: &JobId, record: &Record, answer: &mut String) -> Result<()> {
        let has_vmem = self.vnodes.exec_vnode.contains(":vmem=");
        if !(has_vmem && record.placement.memory_limit.is_some() && self.gives_final_figures()) {
            return Ok(());
        }
        if self.event == Event::Begin {
            self.publish_usage(id, true, answer)?;
        } else if self.event == Event::Launch && self.sets_sizes {
            let pvmem = self.pvmem.map(parse_size).transpose()?;
            *answer += &format!("rlimit as {}\n", pvmem.map_or(-1, i128::from));
        }
        Ok(())
    }

    fn gives_final_figures(&self) -> bool {
        self.node.settings.accounting && accounting::has_event(self.node.mom.home())
    }

    /// A sister is any of a job's nodes but the first. It can tell the job's owner nothing until the
    /// job's output is delivered, so it leaves the job's end to a later event and only gives figures.
    ///
    /// The job may have merely released this host. It then goes on, and the mom can still kill it for
    /// these figures.
    fn epilogue_on_sister(&self, id: &JobId, answer: &mut String) -> Result<()> {
        let may_be_killed = accounting::enforces_memory(&mom_config::read(self.node.mom.home()));
        let job = self.node.get(id)?;
        if job.record.is_some() {
            let run = measure::line(self.node, &job, job.read_usage()?, &self.account(false));
            self.publish_run(id, &run, job.record.as_ref(), answer);
        }
        self.publish_usage(id, may_be_killed, answer)
    }

    /// Only the epilogue event comes in time for a run's figures to reach the server with the job.
    fn publish_run(&self, id: &JobId, run: &Line, record: Option<&Record>, answer: &mut String) {
        if self.event == Event::Epilogue && self.sets_sizes {
            *answer += &ended::lines(id, run, self.node.settings.history);
            if self.gives_gpu_figures() {
                *answer += &gpu_figures::lines(run, record);
            }
        }
    }

    fn gives_gpu_figures(&self) -> bool {
        self.node.settings.gpu_usage
            && self.sets_sizes
            && gpu_figures::are_defined(self.node.mom.home())
    }

    /// Only the mom of the job's first node counts its walltime, and knows its exit status.
    fn account(&self, is_on_first_node: bool) -> MomsAccount {
        let (walltime, status) = match is_on_first_node {
            true => (self.walltime, self.exit_status),
            false => (None, None),
        };
        MomsAccount {
            walltime: walltime.and_then(|used| self.node.real_walltime(used)),
            exit: status.map(|status| (status, ending::of_status(status, Flavor::OpenPbs, false))),
            group: self.group.map(Into::into),
        }
    }

    /// Ends the job, gives its final figures, and tells its owner what it used.
    fn end(&self, event: &JobEvent, answer: &mut String) -> Result<()> {
        let outcome = event.end(self.account(event.is_on_first_node()))?;
        if let Some(run) = &outcome.line {
            self.publish_run(event.id, run, outcome.record.as_ref(), answer);
        }
        if self.event == Event::Epilogue && self.node.settings.accounting {
            *answer += &accounting::lines(event.id, outcome.record.as_ref(), outcome.usage, false);
        }
        let run = outcome.summary().filter(|_| event.is_on_first_node());
        let summary = |run| summary::lines(run, outcome.record.as_ref(), self.facts(event.id));
        let summary = run.map(summary).unwrap_or_default();
        for line in summary.into_iter().chain(outcome.notice) {
            *answer += &format!("tell {line}\n");
        }
        Ok(())
    }

    /// The mom limits a job by `pvmem`; by `vmem` if the scheduler counts it, which puts it into
    /// `exec_vnode`; and by `mem` if its config has `$enforce mem`.
    fn facts(&self, id: &JobId) -> MomsFacts {
        let would_limit_mem = accounting::enforces_memory(&mom_config::read(self.node.mom.home()));
        let granted = &self.vnodes.exec_vnode;
        let is_limited = granted.contains(":vmem=") || would_limit_mem && granted.contains(":mem=");
        // `pvmem` is not among the job's chunks, so the server has to be asked.
        let has_pvmem = || {
            let server = self.node.mom.server(Deadline::after(PATIENCE));
            let answers = server.answers(&[id]).ok()?;
            Some(answers.get(id)?.found()?.memory.states_pvmem())
        };
        MomsFacts {
            exit_status: self.exit_status,
            has_own_limit: is_limited.then_some(true).or_else(has_pvmem),
            would_limit_mem,
        }
    }

    /// The mom's periodic event, which comes every two minutes.
    fn periodic(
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
    fn set_service_state(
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

    /// Publishes the layout that an event has left in a job's record. A task that is being launched
    /// also gets the job's variables.
    fn publish_record(&self, id: &JobId, record: &Record, answer: &mut String) {
        let layout = &record.placement.layout;
        let chunks = self.vnodes.chunks().unwrap_or_default();
        let job_has_gpus = chunks.iter().any(|chunk| chunk.ngpus > 0);
        *answer += &self.layout_lines(id, &layout.cpus, &layout.mems);
        *answer += &self.gpu_line(id, record.only_gpus(), job_has_gpus);
        if self.event == Event::Launch {
            *answer += &self.variable_lines(id);
        }
    }

    /// Publishes what the kernel gives each of the mom's jobs, and what each has used so far.
    fn publish_jobs(
        &self,
        report: &Report,
        moms_jobs: &[JobId],
        answer: &mut String,
    ) -> Result<()> {
        let (will_get_final_figures, gives_gpu_figures) =
            (self.gives_final_figures(), self.gives_gpu_figures());
        for job in &report.jobs {
            if moms_jobs.contains(&job.id) && !job.cpus.is_empty() && !job.flags.not_ready {
                *answer += &self.layout_lines(&job.id, &job.cpus, &job.mems);
                *answer += &self.gpu_line(&job.id, job.gpus.as_ref(), false);
                if will_get_final_figures {
                    self.publish_usage(&job.id, true, answer)?;
                }
                if gives_gpu_figures && job.gpus > Some(Gpus::default()) {
                    let job = self.node.get(&job.id)?;
                    let so_far = measure::so_far(self.node, &job, Default::default());
                    *answer += &gpu_figures::lines(&so_far, job.record.as_ref());
                }
            }
        }
        Ok(())
    }

    /// With the setting `accounting`, publishes what the job has used so far.
    fn publish_usage(&self, id: &JobId, may_be_killed: bool, answer: &mut String) -> Result<()> {
        if self.node.settings.accounting {
            let job = self.node.get(id)?;
            let usage = job.read_usage()?;
            *answer += &accounting::lines(id, job.record.as_ref(), usage, may_be_killed);
        }
        Ok(())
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

    fn has_moms_name(&self, vnode: &ServerNode) -> bool {
        vnode.vnode.eq_ignore_ascii_case(self.moms_name)
    }

    fn job_ids(&self) -> Vec<JobId> {
        self.ids.iter().filter_map(|id| id.parse().ok()).collect()
    }

    /// Asks the server about the jobs in `ids` that have neither a record nor a cgroup here.
    fn untracked_jobs(&self, ids: &[JobId], deadline: Deadline) -> Result<Vec<Job>> {
        let known = self.node.ids()?;
        let ids: Vec<_> = ids.iter().filter(|id| !known.contains(id)).collect();
        let answers = self
            .node
            .mom
            .server(deadline)
            .answers(&ids)
            .unwrap_or_default();
        Ok(answers
            .values()
            .filter_map(Answer::found)
            .cloned()
            .collect())
    }

    fn restarts(&self, deadline: Deadline) -> Restarts<'_> {
        Restarts {
            node: self.node,
            node_wide_settings: self.node_wide_settings,
            deadline,
        }
    }

    /// Builds the node's report. The report also names the jobs that run without a cpuset.
    /// Otherwise a reader on the head node couldn't tell such a job from a job that began after the
    /// report was made.
    fn report(&self, untracked: &[Job]) -> Result<Report> {
        let mut local = self.node.mom.foreign_jobs(self.node)?;
        local.retain(|foreign| untracked.iter().any(|job| job.id == foreign.id));
        local.extend(self.node.all()?);
        let mut report = self.node.report_on(&local)?;
        for job in untracked {
            let is_past_begin = job.is_running() && job.session.is_some();
            if is_past_begin && report.jobs.iter().all(|known| known.id != job.id) {
                let flags = Flags {
                    unconfined: true,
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

    /// The lines that set the job's variables for a task. With the hook of release 1.0.1, setting
    /// any variable makes the mom log the task's whole environment. So that hook is given only the
    /// variable that a job with hidden GPUs needs.
    fn variable_lines(&self, id: &JobId) -> String {
        let ticket = self.node.store.ticket(id).unwrap_or_default();
        ticket
            .variables(STORE, id.as_str())
            .into_iter()
            .filter(|(name, _)| self.hides_environment || *name == "CUDA_VISIBLE_DEVICES")
            .map(|(name, value)| format!("env {name} {value}\n"))
            .collect()
    }

    /// The line that sets the job's `gpuset`. If the job has GPUs on any host, every host sets the
    /// resource, even to nothing. The reason is that the job's first node drops its sisters' values
    /// of a resource that it hasn't set itself.
    fn gpu_line(&self, id: &JobId, here: Option<&Gpus>, job_has_gpus: bool) -> String {
        match here.filter(|gpus| !gpus.is_empty() || job_has_gpus) {
            Some(gpus) => format!("{id} gpuset {}\n", json!({ &self.node.host: gpus })),
            None if job_has_gpus => format!("{id} gpuset {{}}\n"),
            None => String::new(),
        }
    }

    /// The lines that set the job's `cpuset` and `memset`. Each value is a JSON object such as
    /// `{"n1":"0-3"}`, because the job's first node merges such objects from all the job's hosts. A
    /// plain string would be lost.
    fn layout_lines(&self, id: &JobId, cpus: &Cpus, mems: &Mems) -> String {
        let host = &self.node.host;
        format!(
            "{id} cpuset {}\n{id} memset {}\n",
            json!({ host: cpus }),
            json!({ host: mems })
        )
    }
}
