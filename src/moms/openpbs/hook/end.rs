//! The end of a job: its last figures, and the lines for its owner.

use anyhow::Result;
use cpusetctl_linux::sys::{Deadline, syslog};
use cpusetctl_node::{
    history::{
        Line,
        measure::{self, MomsAccount},
    },
    store::Record,
};
use cpusetctl_pbs::{Flavor, JobId, ending};

use crate::openpbs::{accounting, ended, events::JobEvent, gpu_figures};
use crate::{
    mom_config,
    summary::{self, MomsFacts},
};

use super::{Event, Hook, PATIENCE};

impl Hook<'_> {
    /// A sister is any of a job's nodes but the first. It can tell the job's owner nothing until the
    /// job's output is delivered, so it leaves the job's end to a later event and only gives figures.
    ///
    /// The job may have merely released this host. It then goes on, and the mom can still kill it for
    /// these figures.
    pub(super) fn epilogue_on_sister(&self, id: &JobId, answer: &mut String) -> Result<()> {
        let may_be_killed = accounting::enforces_memory(&mom_config::read(self.node.mom.home()));
        let job = self.node.get(id)?;
        if job.record.is_some() {
            let run = measure::line(self.node, &job, job.read_usage()?, &self.account(false));
            self.publish_run(id, &run, job.record.as_ref(), answer);
        }
        self.publish_usage(id, may_be_killed, answer)
    }

    /// A failure here is only logged, so that the rest of the epilogue event is handled.
    pub(super) fn end_observed(&self, event: &JobEvent) {
        let account = MomsAccount {
            used: self.node.moms_usage(self.cput, self.mem),
            ..self.account(event.is_on_first_node())
        };
        if let Err(error) = event.end_observed(&account) {
            syslog::warning(&format!("job {}: {error:#}", event.id));
        }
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
            ..MomsAccount::default()
        }
    }

    /// Ends the job, gives its final figures, and tells its owner what it used.
    pub(super) fn end(&self, event: &JobEvent, answer: &mut String) -> Result<()> {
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
}
