//! Torque's prologue, which the mom runs as root before a job, on each of the job's nodes. If the
//! prologue fails, the job is requeued.
//!
//! The first node in a job's `exec_host` runs the job's script. Torque calls the other nodes its
//! sisters.

use std::path::Path;

use anyhow::{Context, Result};
use cpusetctl_linux::{
    sys::{
        Deadline,
        process::{self, Identity},
        syslog,
    },
    text,
};
use cpusetctl_node::{
    history::forecast::Forecast,
    start::{JobRequest, Origin},
    stop::{self, Cleanup, Stop},
    store::{Description, Record},
};
use cpusetctl_pbs::{Host, Job, JobId};
use cpusetctl_place::Mode;

use super::{
    allocation::{self, Allocation},
    publish,
};
use crate::{PbsNode, unconfined};

/// One call of the prologue, with what the mom has passed to it.
pub struct Prologue<'a> {
    pub node: &'a PbsNode<'a>,
    pub id: &'a JobId,
    pub user: &'a str,
    pub name: &'a str,
    pub queue: &'a str,
    /// What the job has asked for, such as `nodes=2:ppn=4,mem=1gb`.
    pub resources: &'a str,
    /// The path of the job's script. Older releases of Torque don't pass the path.
    pub script: Option<&'a Path>,
    /// `PBS_NODENUM`, which is 0 on the job's first node.
    pub node_number: Option<&'a str>,
    pub deadline: Deadline,
}

impl Prologue<'_> {
    /// Confines the job on this node. Returns a line for the job's output, if its owner should know
    /// something.
    pub fn run(&self) -> Result<Option<String>> {
        if self.node.settings.mode == Mode::Observe {
            self.observe();
            return Ok(None);
        }
        let leader = self.calling_fork();
        let (allocation, request) = self
            .prepare(leader)
            .inspect_err(|error| self.node.note_failed_start(self.id, error, None))?;
        self.start(&allocation, &request, leader)
            .inspect_err(|error| self.node.note_failed_start(self.id, error, Some(&request)))
    }

    /// Shuts out any earlier run of the job, and finds out what the server has granted to this run.
    fn prepare(&self, leader: Option<Identity>) -> Result<(Allocation, JobRequest)> {
        // A node without cpusets fails here, before the server is asked.
        self.node.hierarchy()?;
        self.shut_out_earlier_run(leader)?;
        let allocation = self.deadline.retry(|| self.find_allocation())?;
        let request = self.request(&allocation.job)?;
        Ok((allocation, request))
    }

    /// Has the node make the job's cgroup, and does this node's part in publishing the layout.
    fn start(
        &self,
        allocation: &Allocation,
        request: &JobRequest,
        leader: Option<Identity>,
    ) -> Result<Option<String>> {
        let is_first_node = self.is_first_node(allocation.job.exec_host.host(&request.host)?);
        let publish = |record: &Record| {
            if !is_first_node && !record.placement.published {
                return Ok(());
            }
            let server = self.node.mom.server(self.deadline);
            match is_first_node {
                true => publish::publish(&server, allocation, record),
                false => publish::call_for_layout(&server, allocation, record),
            }
            .context("not started, because its layout can't be published")
        };
        let record = self
            .node
            .start(request, Origin::Mom { leader }, &publish, self.deadline)?;
        Ok(record
            .filter(|_| is_first_node)
            .and_then(|record| allocation::tell_of_shortfall(self.node, allocation, &record)))
    }

    /// Lets the job run unconfined whatever is wrong, and notes in its record what exact mode would
    /// have done.
    fn observe(&self) {
        let (node, id) = (self.node, self.id);
        let forecast = self.let_run().unwrap_or_else(|error| {
            let message = text::message(&error);
            syslog::warning(&format!(
                "job {id}: observed: exact mode would refuse it: {message}"
            ));
            Forecast::refused(&error)
        });
        let note = |record: &mut Record| {
            let description = &mut record.run.description;
            let own = self.description(0);
            (description.name, description.request) = (own.name, own.request);
            record.run.forecast = Some(forecast);
        };
        let deadline = self.deadline.at_most(node.settings.client_timeout);
        let noted = node
            .get(id)
            .and_then(|job| node.change(&job, deadline, |locked| locked.amend_record(note)));
        if let Err(error) = noted {
            syslog::warning(&format!("job {id}: {error:#}"));
        }
    }

    /// Gives an observed job its ticket and its record. An error is what would have failed the start
    /// in exact mode.
    fn let_run(&self) -> Result<Forecast> {
        let (node, id, settings) = (self.node, self.id, self.node.settings);
        stop::end_earlier_run(node, id, Deadline::after(settings.kill_timeout))?;

        // The ticket comes first, because the job's tasks need it even if the server doesn't answer.
        let mut record = Record::new(self.user, self.uid().ok(), &node.host, process::uptime());
        record.run.leader = self.calling_fork();
        let passed = unconfined::let_pass(
            node,
            id,
            &record,
            self.deadline.at_most(settings.client_timeout),
        );
        let seen = node.get(id)?;

        let allocation = self.find_allocation()?;
        let job = Job {
            user: self.user.into(),
            uid: record.run.uid,
            ..allocation.job.clone()
        };
        let recorded =
            passed.and_then(|()| unconfined::record_slots(node, &seen, &job, self.deadline));

        // The first node still has to publish. The job's sisters may confine the job, and an earlier
        // run can have left its layout in the comment.
        let host = job.exec_host.host(&node.host)?;
        if self.is_first_node(host) {
            record.run.host = host.name.clone();
            publish::publish(&node.mom.server(self.deadline), &allocation, &record)?;
        }
        recorded?;

        let grant = allocation::grant(&job, host, node);
        let (mut forecast, layout) = Forecast::of(node, &grant, &host.name)?;
        syslog::info(&format!(
            "job {id}: observed for {} on slots {}: exact mode would give it {layout}",
            job.user, host.slots
        ));
        if let Some(threads) = forecast.threads.filter(|_| self.is_first_node(host)) {
            forecast.shortfall =
                allocation::shortfall(node, &allocation, threads, grant.request.exclusive);
        }
        Ok(forecast)
    }

    /// Withdraws the ticket of an earlier run of the job. Torque takes a killed prologue for a
    /// success, and the old ticket would then let the new run's tasks start.
    fn shut_out_earlier_run(&self, leader: Option<Identity>) -> Result<()> {
        let earlier = self.node.get(self.id)?;
        stop::withdraw_earlier_ticket(self.node, self.id)?;

        // If the earlier run has lost its record, only its ticket showed that the cgroup is ours. On
        // a sister, the start would now take that cgroup for one that the mom has made, so the
        // earlier run has to be ended here.
        let ticket = earlier.ticket.as_ref();
        let is_ours_by_ticket_alone = earlier.record.is_none()
            && earlier.cgroup.is_some()
            && ticket.is_some_and(|ticket| ticket.cpuset.is_some());
        if is_ours_by_ticket_alone && leader.is_none() {
            Stop::new(self.node)
                .end(&earlier, Cleanup::Everything, self.deadline)
                .context("its earlier run")?;
        }
        Ok(())
    }

    fn find_allocation(&self) -> Result<Allocation> {
        allocation::find(
            self.node,
            self.id,
            self.script,
            self.resources,
            self.node_number.is_some_and(|number| number != "0"),
            self.deadline,
        )
    }

    /// Puts the job's part on this node into the terms of the node's crate.
    fn request(&self, job: &Job) -> Result<JobRequest> {
        let host = job.exec_host.host(&self.node.host)?;
        let grant = allocation::grant(job, host, self.node);
        let uid = match job.uid {
            Some(uid) => uid,
            None => self.deadline.retry(|| self.uid())?,
        };
        let description = self.description(grant.stated_memory());
        let description = description.on_hosts(&host.name, job.all_hosts());
        Ok(JobRequest {
            id: self.id.clone(),
            user: self.user.to_owned(),
            uid,
            host: host.name.clone(),
            description,
            grant,
        })
    }

    fn description(&self, memory: u64) -> Description {
        let resources = without_neednodes(self.resources);
        Description::new(self.name, self.queue, &resources, memory)
    }

    fn uid(&self) -> Result<u32> {
        self.node.settings.uid_of(self.user, self.deadline)
    }

    /// Finds the job's leader. On the job's first node the mom forks, and that fork runs the prologue
    /// and then becomes the job's shell. On a sister the daemon runs the prologue itself, so there is
    /// no such fork.
    fn calling_fork(&self) -> Option<Identity> {
        let daemons_child = self.node.mom.home().calling_child()?;
        let program = process::executable(daemons_child.pid)?;
        (Some(program) == process::executable(daemons_child.parent))
            .then(|| daemons_child.identity())
    }

    /// The hook's own name doesn't tell which node this is, because `qsub -T parallel` makes even the
    /// first node run `prologue.parallel`.
    fn is_first_node(&self, host: &Host) -> bool {
        host.entry == 0 && self.node_number.is_none_or(|number| number == "0")
    }
}

/// Leaves only what the user has asked for. `neednodes` is the scheduler's copy of `nodes`.
fn without_neednodes(resources: &str) -> String {
    let own = resources
        .split(',')
        .filter(|part| !part.starts_with("neednodes="));
    own.collect::<Vec<_>>().join(",")
}
