//! What the mom runs as root before a job, on each of the job's nodes. If it fails, the job is
//! requeued.

use std::path::Path;

use anyhow::{Context, Result};

use super::{
    Torque,
    allocation::{self, Allocation},
    publish,
};
use crate::{
    PbsMom, PbsNode,
    lifecycle::{
        health::{self, Health},
        start::{JobRequest, Origin},
        stop::{self, Cleanup, Stop},
    },
    pbs::{Host, Job, JobId},
    placement::{Mode, Request},
    store::{Description, Record},
    sys::{
        Deadline,
        process::{self, Identity},
        syslog,
    },
    text, unconfined,
};

pub struct Prologue<'a> {
    pub node: &'a PbsNode<'a>,
    pub mom: &'a Torque<'a>,
    pub id: &'a JobId,
    pub user: &'a str,
    pub name: &'a str,
    pub queue: &'a str,
    /// What the job has asked for, such as `nodes=2:ppn=4,mem=1gb`.
    pub resources: &'a str,
    pub script: Option<&'a Path>,
    /// `PBS_NODENUM`: 0 on the job's first node.
    pub node_number: Option<&'a str>,
    pub deadline: Deadline,
}

impl Prologue<'_> {
    /// Returns a line for the job's output, if its owner should know something.
    pub fn run(&self) -> Result<Option<String>> {
        let Self { node, mom, id, .. } = *self;
        if mom.settings.mode == Mode::Observe {
            // Whatever is wrong, the job runs.
            if let Err(error) = self.observe() {
                syslog::warning(&format!(
                    "job {id}: observed: exact mode would refuse it: {}",
                    text::message(&error)
                ));
            }
            return Ok(None);
        }
        let note_failure = |error: &_, request: Option<&Request>| {
            Health::within(health::TIME_LIMIT, node).note_failure(id, error, request);
        };
        let (allocation, request, origin) = self
            .prepare()
            .inspect_err(|error| note_failure(error, None))?;
        self.start(&allocation, &request, origin)
            .inspect_err(|error| note_failure(error, Some(&request.grant.request)))
    }

    fn prepare(&self) -> Result<(Allocation, JobRequest, Origin)> {
        let Self {
            node,
            mom,
            id,
            deadline,
            ..
        } = *self;
        node.hierarchy()?;
        let (earlier, leader) = (node.get(id)?, self.calling_fork());
        stop::withdraw_earlier_ticket(node, &mom.home, id)?;
        // Only that ticket showed whose this cgroup is. A sister's start would take it for the mom's.
        if earlier.record.is_none()
            && earlier.cgroup.is_some()
            && leader.is_none()
            && earlier
                .ticket
                .as_ref()
                .is_some_and(|ticket| ticket.cpuset.is_some())
        {
            Stop::new(node)
                .end(&earlier, Cleanup::Everything, deadline)
                .context("its earlier run")?;
        }
        let allocation = deadline.retry(|| self.allocation())?;
        let job = &allocation.job;
        let host = job.exec_host.host(&node.host)?;
        let grant = mom.grant(job, host, deadline)?;
        let request = JobRequest {
            id: id.clone(),
            user: self.user.to_owned(),
            uid: job.uid.map_or_else(|| deadline.retry(|| self.uid()), Ok)?,
            host: host.name.clone(),
            description: Description::new(
                self.name,
                self.queue,
                &without_neednodes(self.resources),
                grant.stated_memory(),
            )
            .on_hosts(&host.name, job.all_hosts()),
            grant,
        };
        Ok((allocation, request, Origin::Mom { leader }))
    }

    fn start(
        &self,
        allocation: &Allocation,
        request: &JobRequest,
        origin: Origin,
    ) -> Result<Option<String>> {
        let Self {
            node,
            mom,
            deadline,
            ..
        } = *self;
        let is_first_node = self.is_first_node(allocation.job.exec_host.host(&request.host)?);
        let publish = |record: &Record| {
            if !is_first_node {
                return Ok(());
            }
            publish::publish(&mom.server(deadline), allocation, record)
                .context("not started, because its layout can't be published")
        };
        let record = node.start(request, origin, &publish, deadline)?;
        Ok(record
            .filter(|_| is_first_node)
            .and_then(|record| allocation::shortfall(node, mom, allocation, &record)))
    }

    /// An error is what would have failed the start in exact mode.
    fn observe(&self) -> Result<()> {
        let Self {
            node,
            mom,
            id,
            deadline,
            ..
        } = *self;
        let settings = mom.settings;
        stop::end_earlier_run(node, id, Deadline::after(settings.kill_timeout))?;
        let mut record = Record::new(self.user, self.uid().ok(), &node.host, process::uptime());
        record.run.leader = self.calling_fork();
        let passed =
            unconfined::let_pass(node, id, &record, deadline.at_most(settings.client_timeout));
        let seen = node.get(id)?;

        let allocation = self.allocation()?;
        let job = Job {
            user: self.user.into(),
            uid: record.run.uid,
            ..allocation.job.clone()
        };
        let observed = passed.and_then(|()| unconfined::observe(node, &seen, &job, deadline));
        // Its sisters may confine it, and an earlier run can have left a layout.
        let host = job.exec_host.host(&node.host)?;
        if self.is_first_node(host) {
            record.run.host = host.name.clone();
            publish::publish(&mom.server(deadline), &allocation, &record)?;
        }
        observed.and_then(|()| node.hierarchy().map(drop))
    }

    fn allocation(&self) -> Result<Allocation> {
        allocation::find(
            self.mom,
            self.id,
            self.script,
            self.resources,
            self.deadline,
        )
    }

    fn uid(&self) -> Result<u32> {
        self.mom.settings.uid_of(self.user, self.deadline)
    }

    /// On the first node, the prologue is run by the mom's fork that then becomes the job. On a
    /// sister it is run by the daemon itself, and there is no such fork.
    fn calling_fork(&self) -> Option<Identity> {
        let daemons_child = self.mom.home.calling_child()?;
        let program = process::executable(daemons_child.pid)?;
        (Some(program) == process::executable(daemons_child.parent))
            .then(|| daemons_child.identity())
    }

    /// The script's name doesn't tell: `qsub -T parallel` makes the first node run
    /// prologue.parallel.
    fn is_first_node(&self, host: &Host) -> bool {
        host.entry == 0 && self.node_number.is_none_or(|number| number == "0")
    }
}

/// `neednodes` is the scheduler's copy of `nodes`, and not what the user wrote.
fn without_neednodes(resources: &str) -> String {
    let own = resources
        .split(',')
        .filter(|part| !part.starts_with("neednodes="));
    own.collect::<Vec<_>>().join(",")
}
