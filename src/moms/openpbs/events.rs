//! What happens on this node at each event in a job's life.

use anyhow::Result;
use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    sys::{
        Deadline,
        process::{self, Identity, Pid},
        syslog,
    },
    text,
};
use cpusetctl_node::{
    RunId,
    health::{self, Health},
    history::{
        forecast::{self, Forecast},
        measure::MomsAccount,
    },
    start::{JobRequest, Move, NO_PUBLISHING, Origin},
    stop::{self, Cleanup, EndNotice, Outcome, Stop},
    store::{Description, Record},
};
use cpusetctl_pbs::{JobId, exec_vnode::Vnodes};
use cpusetctl_place::Mode;

use super::{grant, ncpus, stock_jobs};
use crate::PbsNode;

/// One event of one job. If a method returns a record, the hook publishes the layout in that
/// record.
pub struct JobEvent<'a> {
    pub node: &'a PbsNode<'a>,
    pub id: &'a JobId,
    pub user: &'a str,
    pub vnodes: &'a Vnodes,
    pub name: &'a str,
    pub queue: &'a str,
    pub deadline: Deadline,
}

impl JobEvent<'_> {
    /// Makes the job's cgroup. An error makes the mom refuse the job.
    pub fn begin(&self) -> Result<Option<Record>> {
        if self.node.settings.mode == Mode::Observe {
            self.observe();
            return Ok(None);
        }
        stock_jobs::check_understood(self.node.settings)?;
        let request = self
            .prepare_request()
            .inspect_err(|error| self.node.note_failed_start(self.id, error, None))?;
        let health = || Health::within(health::TIME_LIMIT, self.node);
        self.start(&request, Origin::Mom { leader: None })
            .map_err(|error| health().blame_the_offer(error, &request.grant))
            .inspect_err(|error| self.node.note_failed_start(self.id, error, Some(&request)))
    }

    /// Makes the cgroup of a job that was restarted from a checkpoint with no begin event. Does
    /// nothing if the job has a record or a cgroup.
    pub fn begin_late(&self) -> Result<Option<Record>> {
        self.start(&self.prepare_request()?, Origin::Checkpoint)
    }

    /// Places a job anew after a resume or a resize. A job that began before `setup` has no cgroup,
    /// and stays as it is.
    pub fn resume(&self) -> Result<Option<Record>> {
        let job = self.node.get(self.id)?;
        if job.cgroup.is_none() {
            return Ok(None);
        }
        let request = self.prepare_request()?;
        self.with_fresh_ncpus(|| {
            self.node.relocate(
                &request,
                job.run,
                Move::ResumeOrResize,
                NO_PUBLISHING,
                self.deadline,
            )
        })
    }

    /// Moves a process into the job's cgroups. The process is either a task that the mom is
    /// launching, or a process that `pbs_attach` names. Any user can name any pid to `pbs_attach`,
    /// so that case needs `must_be_users`.
    pub fn attach(&self, pid: Pid, must_be_users: bool) -> Result<Option<Record>> {
        let job = self.node.get(self.id)?;
        let is_ready = job.cgroup.is_some() && job.ticket.is_some();
        // A failed begin event stops its job. So a job that we know nothing of began before
        // `setup`, and its tasks may run unconfined.
        if job.run == RunId::Absent || self.node.settings.mode == Mode::Observe && !is_ready {
            return Ok(None);
        }
        let refuse = |cause: &str| Err(ErrorKind::Node.error(cause, "cpusetctl reconcile"));
        let ticket = match (&job.cgroup, &job.ticket) {
            (None, _) => return refuse("its cpuset is gone"),
            (_, None) => return refuse("it has ended on this node, or its start didn't finish"),
            (_, Some(ticket)) => ticket,
        };
        let Some(task) =
            Identity::of(pid).filter(|_| pid > 1 && !self.node.mom.home().is_daemon(pid))
        else {
            return refuse(&format!("process {pid} is no task"));
        };
        if must_be_users && ticket.uid != process::real_uid(pid) {
            return Err(ErrorKind::Input.error(
                format!("process {pid} is not its user's"),
                "attach only the user's own processes",
            ));
        }
        self.node.attach(&job, task)?;
        Ok(job.record)
    }

    /// Marks the job as suspended, because the server may now give its CPUs to other jobs.
    pub fn suspend(&self) -> Result<()> {
        let seen = self.node.get(self.id)?;
        let changed = self.node.change(&seen, self.deadline, |locked| {
            locked.amend_record(|record| record.state = record.state.suspended())
        });
        changed.map(drop)
    }

    /// Ends the job on this node. The events epilogue, end and abort all lead here, and a job can
    /// get any or none of them.
    pub fn end(&self, moms_account: MomsAccount) -> Result<Outcome> {
        let job = self.node.get(self.id)?;
        let notice = EndNotice {
            run_count: Some(self.vnodes.run_count).filter(|&count| count > 0),
            ..EndNotice::default()
        };
        // The event can be that of an earlier run of a requeued job.
        if stop::must_spare(notice, &job) {
            return Ok(Outcome::default());
        }
        let stop = Stop {
            moms_account,
            ..Stop::new(self.node)
        };
        let outcome = stop.end(&job, Cleanup::KeepMomsCgroup, self.deadline)?;
        stock_jobs::remove_other_cgroups(self.node, &job);
        Ok(outcome)
    }

    pub fn is_on_first_node(&self) -> bool {
        let chunks = self.vnodes.chunks().unwrap_or_default();
        chunks
            .first()
            .is_some_and(|first| first.is_on(&self.node.host))
    }

    /// Ends any earlier run of the job, and logs the new run. Nothing here can keep the job from
    /// running.
    fn observe(&self) {
        let (id, user) = (self.id, self.user);
        if let Err(error) = stop::end_earlier_run(self.node, id, self.deadline) {
            syslog::warning(&format!("job {id}: {}", text::message(&error)));
        }
        syslog::info(&format!(
            "job {id}: observed for {user} on {:.200}: not confined",
            self.vnodes.exec_vnode
        ));
    }

    /// Adds an observed job to the history, with what the other modes would have done to it. Such a
    /// job has no record here, so all of that is worked out at its end.
    pub fn end_observed(&self, moms_account: &MomsAccount) -> Result<()> {
        let node = self.node;
        if !node.settings.history || node.get(self.id)?.run != RunId::Absent {
            return Ok(());
        }
        let mut record = Record::new(self.user, None, &node.host, process::uptime());
        record.run.was_already_running = true;
        let forecast = self.prepare_request().and_then(|request| {
            (record.run.uid, record.run.description) = (Some(request.uid), request.description);
            Forecast::of(node, &request.grant, &node.host)
        });
        record.run.forecast = Some(match forecast {
            Ok((forecast, _)) => forecast,
            Err(error) => Forecast::refused(&error),
        });
        forecast::add_to_history(node, self.id, record, moms_account)
    }

    /// Puts the job's part on this node into the terms of the node's crate.
    fn prepare_request(&self) -> Result<JobRequest> {
        let (node, deadline) = (self.node, self.deadline);
        grant::learn_about_vnodes(node, self.vnodes, &node.host, deadline)?;
        let grant = grant::grant(node, self.vnodes, &node.host)?;
        let (request, chunks) = (self.vnodes.request(), self.vnodes.chunks()?);
        let hosts = chunks.iter().map(|chunk| match chunk.is_on(&node.host) {
            true => node.host.as_str(),
            false => chunk.host.as_str(),
        });
        let description = Description::new(self.name, self.queue, &request, grant.stated_memory())
            .on_hosts(&node.host, hosts);
        Ok(JobRequest {
            id: self.id.clone(),
            user: self.user.to_owned(),
            host: node.host.clone(),
            description,
            grant,
            uid: deadline.retry(|| node.settings.uid_of(self.user, deadline))?,
        })
    }

    /// The start itself publishes nothing. The Python hook publishes the layout from our answer,
    /// before any task starts.
    fn start(&self, request: &JobRequest, origin: Origin) -> Result<Option<Record>> {
        self.with_fresh_ncpus(|| {
            self.node
                .start(request, origin, NO_PUBLISHING, self.deadline)
        })
    }

    /// Calls `place`, and calls it again if it found no room and the node's `ncpus` has changed. An
    /// admin can have raised `ncpus` since the last periodic event, so that a CPU is now a thread
    /// and not a core.
    fn with_fresh_ncpus(
        &self,
        place: impl Fn() -> Result<Option<Record>>,
    ) -> Result<Option<Record>> {
        place().or_else(|error| {
            let has_no_room = NodeFault::of(&error) == Some(NodeFault::Placement);
            match has_no_room && ncpus::refresh(self.node, &self.node.host, self.deadline) {
                true => place(),
                false => Err(error),
            }
        })
    }
}
