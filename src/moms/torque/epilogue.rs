//! Torque's epilogue, which the mom runs as root after a job, on each of the job's nodes. An epilogue
//! can come late, twice or never.

use std::time::Duration;

use anyhow::Result;
use cpusetctl_linux::{
    sys::{
        Deadline,
        process::{self, Pid, Process},
        syslog,
    },
    text,
};
use cpusetctl_node::{
    LocalJob,
    history::{forecast::MomsUsage, measure::MomsAccount},
    stop::{self, Cleanup, EndNotice, Outcome, Stop},
};
use cpusetctl_pbs::{Answer, Flavor, JobId, asked::value_in, comment, ending};

use crate::{
    PbsNode, mom_config,
    summary::{self, MomsFacts},
};

/// How long an epilogue waits for the server. On a sister, the mom does nothing else meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);

/// One call of the epilogue, with what the mom has passed to it.
pub struct Epilogue<'a> {
    pub node: &'a PbsNode<'a>,
    /// The node's mom is known to be the caller. Otherwise its home is only a guess.
    pub is_mom_certain: bool,
    pub id: &'a JobId,
    pub group: &'a str,
    /// The job's session. Only the job's first node is told the session.
    pub session: Option<Pid>,
    /// The job's `Resource_List`, such as `nodes=1:ppn=4,mem=1gb`.
    pub resources_asked: &'a str,
    /// The job's `resources_used`, such as `cput=00:00:01,walltime=00:01:00`.
    pub resources_used: &'a str,
    pub exit_status: Option<i32>,
}

impl Epilogue<'_> {
    /// Ends the job on this node. Returns the lines for the job's output.
    pub fn run(&self) -> Result<Vec<String>> {
        let job = self.node.get(self.id)?;
        if let Some(reason) = self.reason_to_spare(&job) {
            syslog::info(&format!("job {}: {reason}", self.id));
            return Ok(Vec::new());
        }
        let stop = Stop {
            moms_account: self.account(&job),
            ..Stop::new(self.node)
        };
        let deadline = self.node.settings.start_deadline();
        let outcome = stop.end(&job, Cleanup::KeepMomsCgroup, deadline)?;
        let lines = |run| summary::lines(run, outcome.record.as_ref(), self.facts());
        let summary = outcome.summary().map(lines).unwrap_or_default();
        let of_sisters = self
            .pass_on_notices(&outcome, job.uid())
            .unwrap_or_else(|error| {
                let cause = text::cause(&error);
                syslog::warning(&format!(
                    "job {}: its owner can miss a sister's notice: {cause}",
                    self.id
                ));
                Vec::new()
            });
        self.comment_on_kill(&outcome);
        Ok([summary, outcome.notice, of_sisters].concat())
    }

    /// A sister leaves its notice on the server. The first node of a job on several hosts returns what
    /// a sister has left there.
    fn pass_on_notices(&self, outcome: &Outcome, owner: Option<u32>) -> Result<Vec<String>> {
        let server = || self.node.mom.server(Deadline::after(PATIENCE));
        let (Some(owner), Some(run)) = (owner, &outcome.line) else {
            return Ok(Vec::new());
        };
        match self.session {
            Some(_) if run.host_count > Some(1) => {
                return server().notice(self.id, owner, run.started.unwrap_or(0));
            }
            None if !outcome.notice.is_empty() => {
                server().leave_notice(self.id, owner, &outcome.notice, run.ended)?
            }
            _ => {}
        }
        Ok(Vec::new())
    }

    /// Puts a kill for memory into the job's comment, if this node is an operator.
    fn comment_on_kill(&self, outcome: &Outcome) {
        let (id, host) = (self.id, &self.node.host);
        if outcome
            .line
            .as_ref()
            .is_some_and(|line| line.oom_kills > Some(0))
            && let server = self.node.mom.server(Deadline::after(PATIENCE))
            && let Ok(Answer::Found(old)) = server.comment(id)
            && !comment::has_kill(&old)
        {
            let _ = server.set_comment(id, &comment::with_kill(&old, host), host);
        }
    }

    /// The mom limits each process by `mem` and `pmem` unless its config has `$ignmem`, and by `vmem`
    /// and `pvmem` unless its config has `$ignvmem`.
    fn facts(&self) -> MomsFacts {
        let config = mom_config::read(self.node.mom.home());
        let enforces = |switch| mom_config::switch(&config, switch) != Some(true);
        let is_limit = |resource: &str| match resource.split_once('=') {
            Some(("mem" | "pmem", _)) => enforces("$ignmem"),
            Some(("vmem" | "pvmem", _)) => enforces("$ignvmem"),
            _ => false,
        };
        MomsFacts {
            exit_status: self.exit_status,
            has_own_limit: Some(self.resources_asked.split(',').any(is_limit)),
            would_limit_mem: enforces("$ignmem"),
        }
    }

    /// The run on this node may not be the run that this epilogue is for. Two moms can share a
    /// kernel, and a requeued job can have started again before its first epilogue comes.
    fn reason_to_spare(&self, job: &LocalJob) -> Option<&'static str> {
        let record = job.record.as_ref();
        let started_by = record.and_then(|record| record.run.mom.as_ref());
        if self.is_mom_certain && started_by.is_some_and(|home| *home != self.node.mom.home().path)
        {
            return Some("the epilogue spared another mom's part of it");
        }
        let notice = EndNotice {
            session: self.session,
            sent: self.time_of_call(),
            run_count: None,
        };
        stop::must_spare(notice, job)
            .then_some("the epilogue of an earlier run spared the current one")
    }

    /// When the mom forked to run the epilogue. Our own start can be much later, if a site's script
    /// has done slow work before calling us.
    fn time_of_call(&self) -> Option<u64> {
        let moms_child = self.node.mom.home().calling_child();
        let caller = moms_child.or_else(|| Process::find(process::own_pid()));
        caller.map(|process| process.started)
    }

    /// A sister's walltime is left out, because it dates from the sister's last poll. So is its exit
    /// status, which is not the script's.
    fn account(&self, job: &LocalJob) -> MomsAccount {
        let is_first_node = self.session.is_some();
        let [used, asked] =
            [self.resources_used, self.resources_asked].map(|list| value_in(list, "walltime="));
        let is_observed = job
            .record
            .as_ref()
            .is_some_and(|it| it.run.forecast.is_some());
        let [cput, mem] = ["cput=", "mem="].map(|name| value_in(self.resources_used, name));
        let ending =
            |status| ending::of_status(status, Flavor::Torque, ending::is_at_walltime(used, asked));
        MomsAccount {
            walltime: is_first_node
                .then(|| self.node.real_walltime(used))
                .flatten(),
            exit: self
                .exit_status
                .filter(|_| is_first_node)
                .map(|status| (status, ending(status))),
            used: match is_observed {
                true => self.node.moms_usage(cput, mem),
                false => MomsUsage::default(),
            },
            group: Some(self.group.into()).filter(|_| !self.group.is_empty()),
        }
    }
}
