//! What each event of a job means.

use anyhow::Result;

use super::{OpenPbs, grant, ncpus, stock_jobs};
use crate::{
    PbsNode,
    lifecycle::{
        RunId,
        health::{self, Health},
        start::{JobRequest, Move, NO_PUBLISHING, Origin},
        stop::{self, Cleanup, EndNotice, Outcome, Stop},
    },
    pbs::{JobId, exec_vnode::Vnodes},
    placement::{Mode, Request},
    problem::{ErrorKind, NodeFault},
    store::{Description, Record},
    sys::{
        Deadline,
        process::{self, Identity, Pid},
        syslog,
    },
    text,
};

/// One event of one job. A method that returns a record has a layout for the hook to publish.
pub struct JobEvent<'a> {
    pub node: &'a PbsNode<'a>,
    pub mom: &'a OpenPbs<'a>,
    pub id: &'a JobId,
    pub user: &'a str,
    pub vnodes: &'a Vnodes,
    pub name: &'a str,
    pub queue: &'a str,
    pub deadline: Deadline,
}

impl JobEvent<'_> {
    pub fn begin(&self) -> Result<Option<Record>> {
        let Self {
            node,
            mom,
            id,
            user,
            deadline,
            ..
        } = *self;
        if mom.settings.mode == Mode::Observe {
            if let Err(error) = stop::end_earlier_run(node, id, deadline) {
                syslog::warning(&format!("job {id}: {}", text::message(&error)));
            }
            syslog::info(&format!(
                "job {id}: observed for {user} on {:.200}: not confined",
                self.vnodes.exec_vnode
            ));
            return Ok(None);
        }
        let note_failure = |error: &_, request: Option<&Request>| {
            Health::within(health::TIME_LIMIT, node).note_failure(id, error, request);
        };
        let request = self
            .request()
            .inspect_err(|error| note_failure(error, None))?;
        self.start(&request, Origin::Mom { leader: None })
            .inspect_err(|error| note_failure(error, Some(&request.grant.request)))
    }

    /// For a run that has begun with no event. Does nothing if the job has a record or a cgroup.
    pub fn begin_late(&self) -> Result<Option<Record>> {
        self.start(&self.request()?, Origin::Checkpoint)
    }

    /// Also after a resize. A job that began before `setup` stays as it is.
    pub fn resume(&self) -> Result<Option<Record>> {
        let job = self.node.get(self.id)?;
        if job.cgroup.is_none() {
            return Ok(None);
        }
        let (node, request) = (self.node, self.request()?);
        self.with_fresh_ncpus(|| {
            node.relocate(
                &request,
                job.run,
                Move::Resume,
                NO_PUBLISHING,
                self.deadline,
            )
        })
    }

    /// For a task that the mom launches, or with `must_be_users` for one that `pbs_attach` names:
    /// that lets any user name any pid.
    pub fn attach(&self, pid: Pid, must_be_users: bool) -> Result<Option<Record>> {
        let job = self.node.get(self.id)?;
        let is_ready = job.cgroup.is_some() && job.ticket.is_some();
        // A begin that fails stops the job, so a job that we know nothing of began before `setup`.
        if job.run == RunId::Absent || self.mom.settings.mode == Mode::Observe && !is_ready {
            return Ok(None);
        }
        let refuse = |cause: &str| Err(ErrorKind::Node.error(cause, "cpusetctl reconcile"));
        let ticket = match (&job.cgroup, &job.ticket) {
            (None, _) => return refuse("its cpuset is gone"),
            (_, None) => return refuse("it has ended on this node, or its start didn't finish"),
            (_, Some(ticket)) => ticket,
        };
        let Some(task) = Identity::of(pid).filter(|_| pid > 1 && !self.mom.home.is_daemon(pid))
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

    /// The server gives a suspended job's CPUs away.
    pub fn suspend(&self) -> Result<()> {
        let seen = self.node.get(self.id)?;
        let changed = self.node.change(&seen, self.deadline, |locked| {
            locked.amend_record(|record| record.state = record.state.suspended())
        });
        changed.map(drop)
    }

    /// For epilogue, end and abort, of which any or none can come. `walltime` is the job's
    /// `resources_used.walltime`, which only the mom of its first node counts.
    pub fn end(&self, walltime: Option<&str>) -> Result<Outcome> {
        let Self { node, deadline, .. } = *self;
        let job = node.get(self.id)?;
        let run_count = Some(self.vnodes.run_count).filter(|&count| count > 0);
        if stop::must_spare(
            EndNotice {
                run_count,
                ..EndNotice::default()
            },
            &job,
        ) {
            return Ok(Outcome::default());
        }
        let walltime = walltime.filter(|_| self.is_on_first_node());
        let stop = Stop {
            moms_walltime: walltime.and_then(|used| node.real_walltime(used)),
            ..Stop::new(node)
        };
        let outcome = stop.end(&job, Cleanup::Everything, deadline)?;
        stock_jobs::clear_rest(node, &job);
        Ok(outcome)
    }

    pub fn is_on_first_node(&self) -> bool {
        let chunks = self.vnodes.chunks().unwrap_or_default();
        chunks
            .first()
            .is_some_and(|first| first.is_on(&self.node.host))
    }

    fn request(&self) -> Result<JobRequest> {
        let Self {
            node,
            mom,
            deadline,
            ..
        } = *self;
        let look_up = || mom.settings.uid_of(self.user, deadline);
        let grant = grant::grant(mom, self.vnodes, &node.host, deadline)?;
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
            uid: deadline.retry(look_up)?,
        })
    }

    /// The hook publishes the layout from our answer, before any task starts.
    fn start(&self, request: &JobRequest, origin: Origin) -> Result<Option<Record>> {
        self.with_fresh_ncpus(|| {
            self.node
                .start(request, origin, NO_PUBLISHING, self.deadline)
        })
    }

    /// Calls `place` again if it finds no room and the node's `ncpus` has changed. An admin can have
    /// raised `ncpus` since the last clean-up, so that a CPU is now a thread and not a core.
    fn with_fresh_ncpus(
        &self,
        place: impl Fn() -> Result<Option<Record>>,
    ) -> Result<Option<Record>> {
        place().or_else(|error| {
            let has_no_room = NodeFault::of(&error) == Some(NodeFault::Placement);
            match has_no_room && ncpus::refresh(self.mom, &self.node.host, self.deadline) {
                true => place(),
                false => Err(error),
            }
        })
    }
}
