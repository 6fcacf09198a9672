//! Answers the Python hook, `hooks/openpbs/hook.py`. Each line of the answer is something for the hook
//! to do, and the top of that file lists the kinds of line.

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::json;

use super::{
    OpenPbs, accounting,
    events::JobEvent,
    grant, ncpus,
    restart::Restarts,
    service::{self, Change},
    stock_jobs,
};
use crate::{
    PbsMom, PbsNode,
    lifecycle::{
        health::{self, Health},
        memory::samples,
        privacy, reap,
    },
    pbs::{
        Answer, Job, JobId, MomsJobs, ServerNode,
        exec_vnode::Vnodes,
        report::{Flags, Report, Reported},
    },
    sets::{Cpus, Gpus, Mems},
    settings::Settings,
    summary,
    sys::{Deadline, privilege, process::Pid, syslog},
    text,
    ticket::STORE,
};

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
}

/// What the hook has told us.
pub struct Hook<'a> {
    pub node: &'a PbsNode<'a>,
    pub mom: &'a OpenPbs<'a>,
    /// The node's, before any queue's section is applied.
    pub settings: &'a Settings,
    pub event: Event,
    /// The event's job; for `Periodic`, all of the mom's.
    pub ids: &'a [String],
    pub user: &'a str,
    pub name: &'a str,
    pub queue: &'a str,
    pub vnodes: Vnodes,
    /// The job's `resources_used.walltime`, at its end.
    pub walltime: Option<&'a str>,
    /// The process to attach.
    pub pid: Pid,
    /// The mom's own name, which is that of the vnode that the hook would put the report on.
    pub moms_name: &'a str,
    /// The mom has a checkpoint of the event's job.
    pub is_checkpointed: bool,
    /// The hook can change a task's environment without the mom logging all of it.
    pub hides_environment: bool,
}

impl Hook<'_> {
    /// `invalid_settings` is why the settings file can't be used. That fails only `Begin`; the
    /// other events go by the last valid copy. Lines can be added to `answer` even if the event
    /// fails.
    pub fn answer(
        &self,
        invalid_settings: Option<anyhow::Error>,
        answer: &mut String,
    ) -> Result<()> {
        let are_settings_valid = invalid_settings.is_none();
        // A new job needs its neighbours' CPUs known. Any other event goes on without.
        match stock_jobs::take_over(self.node, self.mom) {
            Err(error) if self.event == Event::Begin => return Err(error),
            Err(error) => syslog::warning(&text::message(&error)),
            Ok(()) => {}
        }
        let deadline = self.mom.settings.start_deadline();
        if self.is_checkpointed && matches!(self.event, Event::Launch | Event::Attach) {
            let ids = self.listed();
            let traceless = self.traceless(&ids, deadline)?;
            self.restarts(deadline).confine(&ids, &traceless);
        }
        if !matches!(
            self.event,
            Event::Begin | Event::Resume | Event::Resize | Event::Periodic
        ) {
            privilege::drop_device_capabilities()?;
        }
        let result = match (self.event, invalid_settings) {
            (Event::Periodic, _) => return self.periodic(are_settings_valid, deadline, answer),
            (Event::Begin, Some(error)) => {
                Err(error.context(format!("job {}", self.ids.join(" "))))
            }
            _ => self.job_event(deadline, answer),
        };
        if self.event == Event::Begin && result.is_err() {
            self.service_state(None, are_settings_valid, answer);
        }
        result
    }

    fn job_event(&self, deadline: Deadline, answer: &mut String) -> Result<()> {
        let Self {
            node, mom, user, ..
        } = *self;
        let id = &self.ids.first().map_or("", String::as_str).parse()?;
        let event = JobEvent {
            node,
            mom,
            id,
            user,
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
            Event::Resume | Event::Resize => event.resume(),
            // A sister can tell the owner nothing until the output is delivered, so it ends later.
            // The job goes on if it has only released this host, and these figures count towards it.
            Event::Epilogue if !event.is_on_first_node() => {
                let may_be_killed = accounting::enforces_memory(&mom.home);
                self.account(id, may_be_killed, answer).map(|()| None)
            }
            Event::Epilogue | Event::End | Event::Abort => self.end(&event, answer).map(|()| None),
            Event::Periodic => Ok(None),
        };
        if let Some(record) = record.with_context(|| format!("job {id}"))? {
            *answer += &self.layout(
                id,
                &record.placement.layout.cpus,
                &record.placement.layout.mems,
            );
            let chunks = self.vnodes.chunks().unwrap_or_default();
            *answer += &self.gpus(
                id,
                record.only_gpus(),
                chunks.iter().any(|chunk| chunk.ngpus > 0),
            );
            if self.event == Event::Launch {
                *answer += &self.variables(id);
            }
        }
        Ok(())
    }

    /// With the hook of release 1.0.1, any variable gets the task's whole environment logged. So
    /// that hook is given only the variable that a job with hidden GPUs needs.
    fn variables(&self, id: &JobId) -> String {
        let ticket = self.node.store.ticket(id).unwrap_or_default();
        ticket
            .variables(STORE, id.as_str())
            .into_iter()
            .filter(|(name, _)| self.hides_environment || *name == "CUDA_VISIBLE_DEVICES")
            .map(|(name, value)| format!("env {name} {value}\n"))
            .collect()
    }

    fn end(&self, event: &JobEvent, answer: &mut String) -> Result<()> {
        let outcome = event.end(self.walltime)?;
        if self.event == Event::Epilogue && self.mom.settings.accounting {
            *answer += &accounting::lines(event.id, outcome.record.as_ref(), outcome.usage, false);
        }
        let run = outcome.summary.iter().filter(|_| event.is_on_first_node());
        for line in run.flat_map(summary::lines).chain(outcome.notice) {
            *answer += &format!("tell {line}\n");
        }
        Ok(())
    }

    /// What the job has used so far.
    fn account(&self, id: &JobId, may_be_killed: bool, answer: &mut String) -> Result<()> {
        if self.mom.settings.accounting {
            let job = self.node.get(id)?;
            let usage = job.read_usage()?;
            *answer += &accounting::lines(id, job.record.as_ref(), usage, may_be_killed);
        }
        Ok(())
    }

    /// Reaps, confines restarted jobs, takes the node out of service or brings it back, and publishes
    /// what the kernel has.
    fn periodic(
        &self,
        are_settings_valid: bool,
        deadline: Deadline,
        answer: &mut String,
    ) -> Result<()> {
        let Self { node, mom, .. } = *self;
        let listed = self.listed();
        let own_vnode = grant::natural_vnode(mom, &node.host, deadline).unwrap_or_default();
        if own_vnode.is_some() {
            ncpus::refresh(mom, &node.host, deadline);
        }
        let swept = reap::sweep(node, &MomsJobs::listed(&listed), deadline);
        let report = swept.and_then(|()| {
            let traceless = self.traceless(&listed, deadline)?;
            for id in self.restarts(deadline).confine(&listed, &traceless) {
                *answer += &format!("{id} cpuset {{}}\n{id} memset {{}}\n");
            }
            self.report(&traceless)
        });
        // A node whose clean-up fails has to leave service all the more.
        self.service_state(own_vnode.as_ref(), are_settings_valid, answer);
        let report = report?;
        let _ = samples::take(node);
        privacy::follow_setting(node);
        let has_final_figures = mom.settings.accounting && accounting::has_event(&mom.home);
        for Reported {
            id,
            cpus,
            mems,
            flags,
            gpus,
        } in &report.jobs
        {
            if listed.contains(id) && !cpus.is_empty() && !flags.not_ready {
                *answer += &self.layout(id, cpus, mems);
                *answer += &self.gpus(id, gpus.as_ref(), false);
                if has_final_figures {
                    self.account(id, true, answer)?;
                }
            }
        }
        // The server creates any vnode that a hook sets something on.
        if own_vnode.is_some_and(|own| own.vnode.eq_ignore_ascii_case(self.moms_name)) {
            *answer += &format!("node cpusets {report}\n");
        }
        Ok(())
    }

    fn listed(&self) -> Vec<JobId> {
        self.ids.iter().filter_map(|id| id.parse().ok()).collect()
    }

    /// What the server says about those of `ids` that have neither record nor cgroup here.
    fn traceless(&self, ids: &[JobId], deadline: Deadline) -> Result<Vec<Job>> {
        let known = self.node.ids()?;
        let ids: Vec<_> = ids.iter().filter(|id| !known.contains(id)).collect();
        let answers = self.mom.server(deadline).answers(&ids).unwrap_or_default();
        Ok(answers
            .values()
            .filter_map(Answer::found)
            .cloned()
            .collect())
    }

    fn restarts(&self, deadline: Deadline) -> Restarts<'_> {
        Restarts {
            node: self.node,
            mom: self.mom,
            settings: self.settings,
            deadline,
        }
    }

    /// Also names the jobs that run without a cpuset, since OpenPBS tells the head node nothing by
    /// which it could know them from jobs that began after the report.
    fn report(&self, traceless: &[Job]) -> Result<Report> {
        let mut local = self.mom.foreign_jobs(self.node)?;
        local.retain(|foreign| traceless.iter().any(|job| job.id == foreign.id));
        local.extend(self.node.all()?);
        let mut report = self.node.report_on(&local)?;
        for job in traceless {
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

    fn service_state(
        &self,
        own_vnode: Option<&ServerNode>,
        are_settings_valid: bool,
        answer: &mut String,
    ) {
        let Self { node, mom, .. } = *self;
        let fault = if are_settings_valid {
            Health::within(health::TIME_LIMIT, node).fault()
        } else {
            Some(health::INVALID_SETTINGS.to_owned())
        };
        let server = mom.server(Deadline::after(health::TIME_LIMIT));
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
    }

    /// The first node drops its sisters' values of a resource that it hasn't set itself.
    fn gpus(&self, id: &JobId, here: Option<&Gpus>, has_any: bool) -> String {
        match here.filter(|gpus| !gpus.is_empty() || has_any) {
            Some(gpus) => format!("{id} gpuset {}\n", json!({ &self.node.host: gpus })),
            None if has_any => format!("{id} gpuset {{}}\n"),
            None => String::new(),
        }
    }

    /// The job's first node merges the JSON objects of all its hosts. A plain string would vanish.
    fn layout(&self, id: &JobId, cpus: &Cpus, mems: &Mems) -> String {
        let host = &self.node.host;
        format!(
            "{id} cpuset {}\n{id} memset {}\n",
            json!({ host: cpus }),
            json!({ host: mems })
        )
    }
}
