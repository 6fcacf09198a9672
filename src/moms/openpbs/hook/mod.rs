//! Answers the Python hook, `hooks/openpbs/hook.py`. Each line of the answer is something for the hook
//! to do, and the top of that file lists the kinds of line.

mod end;
mod figures;
mod periodic;

use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use cpusetctl_linux::{
    sys::{Deadline, privilege, process::Pid, syslog},
    text,
};
use cpusetctl_pbs::{Answer, Job, JobId, ServerNode, exec_vnode::Vnodes, report::Tail};
use cpusetctl_place::Mode;
use cpusetctl_settings::Settings;

use crate::PbsNode;
use crate::openpbs::{events::JobEvent, grant, restart::Restarts, stock_jobs, vnodes};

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
    /// The job's `resources_used.cput` and `resources_used.mem` on this host, at its epilogue.
    pub cput: &'a str,
    pub mem: &'a str,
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
    /// The hook knows the lines `size` and `rlimit`, and its server has the resources of `ended.rs`.
    /// The hooks before release 1.4.0 don't.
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
        if self.event == Event::Epilogue && self.node.settings.mode == Mode::Observe {
            self.end_observed(&event);
        }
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
}
