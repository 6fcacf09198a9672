//! Makes one repair that `plan.rs` has chosen.

use anyhow::Result;
use cpusetctl_linux::{
    cgroup::{Controller, CpusAndMems, Limits, MemoryLimit},
    machine,
    problem::ErrorKind,
    sets::Mems,
    sys::{
        Deadline,
        process::{self, Identity},
    },
};
use cpusetctl_moms::{PbsNode, described, escaped, inherit, lookups::JobProcesses, unconfined};
use cpusetctl_node::{
    LocalJob, Phase, RunId,
    gate::LockedJob,
    parent, reap,
    start::{JobRequest, Move, NO_PUBLISHING},
    store::{Description, Record},
    strays,
};
use cpusetctl_pbs::{Answer, Host, Job, JobId, access};
use cpusetctl_place::MemoryNodes;

use super::plan::Repair;

/// Makes the repair, within a time limit of its own. Returns false, and changes nothing, if the run
/// in `seen` has gone or is ending. `host` is the server's name for this node.
pub fn apply(node: &PbsNode, seen: &LocalJob, repair: &Repair, host: &str) -> Result<bool> {
    let deadline = node.settings.start_deadline();
    let repairer = Repairer {
        node,
        seen,
        deadline,
    };
    match repair {
        Repair::Reap(reason) => reap::end_dead_job(node, seen, reason, deadline),
        Repair::Restore(limits) => repairer.restore(limits),
        Repair::Limit(limit) => repairer.limit(*limit),
        Repair::HideGpus => repairer.hide_gpus(),
        Repair::RenewTicket => repairer.renew_ticket(),
        Repair::RebuildRecord(job) => repairer.rebuild_record(job, job.exec_host.host(host)?),
        Repair::LetPass(job) => {
            unconfined::let_running_pass(node, std::slice::from_ref(job), deadline).map(|()| true)
        }
        Repair::Move { job, awaiting_move } => {
            repairer.relocate(job, job.exec_host.host(host)?, awaiting_move)
        }
        Repair::Unfence(mems) => repairer.unfence(mems),
        Repair::Attach(processes) => repairer.attach(processes),
        Repair::Publish(job) => repairer.publish(job),
    }
}

struct Repairer<'a> {
    node: &'a PbsNode<'a>,
    seen: &'a LocalJob,
    deadline: Deadline,
}

impl Repairer<'_> {
    fn restore(&self, wanted: &Limits) -> Result<bool> {
        let (node, gate) = (self.node, self.node.lock(self.deadline)?);
        let Some(locked) = gate.same_run(self.seen)? else {
            return Ok(false);
        };
        // `wanted` is out of date if the job has been moved or limited anew since.
        let (Some(record), Some(seen)) = (&locked.job.record, &self.seen.record) else {
            return Ok(false);
        };
        if record.limits() != seen.limits() || !locked.job.phase().is_settled() {
            return Ok(false);
        }
        let available = parent::prepare(node, &gate, self.deadline)?;
        let hierarchy = node.hierarchy()?;
        // When a CPU goes offline, v1 takes it from the parent cpuset too. The job's CPUs are given
        // back to the parent, even if the site now keeps them from other jobs.
        if hierarchy.loses_offline_cpus() && !wanted.cpus.is_subset(&available.cpus) {
            let cgroup = node.cgroup_for(&self.seen.id, self.seen.record.as_ref())?;
            let above = hierarchy.cpuset(cgroup.name()).above();
            above.set(&CpusAndMems {
                cpus: available.cpus.union(&wanted.cpus),
                ..available
            })?;
        }
        // Strays are the job's processes that the kernel has moved out of its cpuset. They are
        // listed before the repair, because only the job's empty cpuset shows which job some of
        // them belong to.
        let strays = strays::of(node, &locked.job)?;
        locked.apply(record, wanted)?;
        let restored = node.get(&self.seen.id)?;
        for stray in strays {
            // An error is ignored, because the audit that follows finds any process that wasn't
            // moved.
            let _ = node.attach(&restored, stray);
        }
        check_limit(&restored, wanted.memory).map(|()| true)
    }

    fn limit(&self, limit: MemoryLimit) -> Result<bool> {
        self.change_settled(|locked, mut record| {
            // Placement counts on the memory that each job was promised, so a higher limit is booked
            // on the job's first memory node.
            let layout = &mut record.placement.layout;
            let more = limit.bytes.saturating_sub(layout.promised());
            let first_node = layout.mems.first().unwrap_or(0);
            *layout.memory.entry(first_node).or_default() += more;
            record.placement.memory_limit = Some(limit);
            locked.write_record(&record)?;
            let wanted = Limits {
                memory: Some(limit),
                ..locked.job.read_limits()?
            };
            locked.apply(&record, &wanted)?;
            check_limit(&locked.job, Some(limit))
        })
    }

    /// `apply` always sets the record's rule on GPUs. It is given the cpuset that the job already has.
    fn hide_gpus(&self) -> Result<bool> {
        self.change_settled(|locked, record| locked.apply(&record, &present_cpuset(&locked.job)?))
    }

    /// A later stage publishes the new memory nodes.
    fn unfence(&self, mems: &Mems) -> Result<bool> {
        self.change_settled(|locked, mut record| {
            record.placement.layout.mems = mems.clone();
            locked.write_record(&record)?;
            let wider = Limits {
                mems: mems.clone(),
                ..present_cpuset(&locked.job)?
            };
            locked.apply(&record, &wider)
        })
    }

    /// Calls `change` under the lock, with a copy of the job's record. Returns false instead if the run
    /// has gone, has no record, or is starting or ending.
    fn change_settled(
        &self,
        change: impl FnOnce(&LockedJob, Record) -> Result<()>,
    ) -> Result<bool> {
        let changed = self.node.change(self.seen, self.deadline, |locked| {
            match locked.job.record.clone() {
                Some(record) if locked.job.phase().is_settled() => {
                    change(locked, record).map(|()| true)
                }
                _ => Ok(false),
            }
        })?;
        Ok(changed == Some(true))
    }

    fn renew_ticket(&self) -> Result<bool> {
        let gate = self.node.lock(self.deadline)?;
        let Some(locked) = gate.same_run(self.seen)? else {
            return Ok(false);
        };
        let (Phase::Starting, Some(record)) = (locked.job.phase(), &locked.job.record) else {
            return Ok(false);
        };
        // A start that was killed can have left the cgroup half made.
        if record.placement.cgroup.is_some() {
            parent::prepare(self.node, &gate, self.deadline)?;
            locked.apply(record, &record.limits())?;
        }
        locked.issue_ticket(record)?;
        Ok(true)
    }

    fn rebuild_record(&self, job: &Job, host: &Host) -> Result<bool> {
        let seen = self.seen;
        let map = self.node.slot_map(&machine::this_machine()?, true)?;
        let mut record =
            described::rebuilt_record(job, host, seen.read_limits()?, &map, process::uptime());
        record.run.uid = Some(self.owner(job)?);
        record.placement.cgroup = seen.cgroup.as_ref().map(|cgroup| cgroup.name().to_owned());
        if let Some(cgroup) = seen.cgroup.as_ref().filter(|_| seen.ticket.is_some()) {
            let is_one_tree = !self.node.hierarchy()?.has_separate_controllers();
            record.run.controllers = cgroup.controllers();
            record
                .run
                .controllers
                .retain(|&each| is_one_tree || self.node.mom.other_manager(each).is_none());
            let is_ours = record.run.controllers.contains(&Controller::Memory);
            record.placement.memory_limit = seen.read_limits()?.memory.filter(|_| is_ours);
            inherit::recover_gpus(self.node, cgroup, &mut record)?;
        }
        record.placement.published |= seen.ticket.is_some() && self.node.settings.publishes();
        let changed = self.node.change(seen, self.deadline, |locked| {
            locked.write_record(&record)?;
            locked.issue_ticket(&record)
        })?;
        Ok(changed.is_some())
    }

    /// Finds the uid of the job's user: from what we have read, else by the user's name, else from
    /// the job's processes.
    fn owner(&self, job: &Job) -> Result<u32> {
        if let Some(uid) = self.seen.uid().or(job.uid) {
            return Ok(uid);
        }
        if !job.user.is_empty() {
            return self.node.settings.uid_of(&job.user, self.deadline);
        }
        self.seen.read_uid_of_processes()?.ok_or_else(|| {
            ErrorKind::Node.error(
                "nothing on this node shows whose it is",
                access::SHOW_ALL_JOBS,
            )
        })
    }

    fn relocate(&self, job: &Job, host: &Host, awaiting_move: &[JobId]) -> Result<bool> {
        let mut grant = self.node.mom.grant(self.node, job, host, self.deadline)?;
        // A moved job is never fenced. It may already use more memory than the nodes of its new
        // CPUs have, and a fence would get it killed for that.
        grant.policy.mems = MemoryNodes::All;
        let request = JobRequest {
            id: job.id.clone(),
            user: job.user.to_string(),
            uid: self.node.settings.uid_of(&job.user, self.deadline)?,
            host: host.name.clone(),
            description: Description::new("", &job.queue, "", grant.stated_memory()),
            grant,
        };
        // If the job has neither a record nor a cgroup here, its end would change no `RunId`. Only
        // the server can tell whether such a job still runs.
        if self.seen.run == RunId::Absent && !self.is_unchanged_on_server(job)? {
            return Ok(false);
        }
        // A move publishes last, unlike a start, because a move can't be taken back. If publishing
        // fails, the next `reconcile` publishes the layout.
        let cause = Move::Repair {
            awaiting_move: awaiting_move.to_vec(),
        };
        let moved =
            self.node
                .relocate(&request, self.seen.run, cause, NO_PUBLISHING, self.deadline)?;
        let Some(record) = moved else {
            return Ok(false);
        };
        if record.placement.published || !job.published.is_empty() {
            self.node.mom.publish(job, &record, self.deadline)?;
        }
        Ok(true)
    }

    fn is_unchanged_on_server(&self, job: &Job) -> Result<bool> {
        Ok(match self.node.mom.server(self.deadline).job(&job.id)? {
            Answer::Found(now) => {
                now.state == job.state && now.exec_host == job.exec_host && now.vnodes == job.vnodes
            }
            Answer::Unknown | Answer::Refused => false,
        })
    }

    fn attach(&self, processes: &[Identity]) -> Result<bool> {
        let attached = self.node.change(self.seen, self.deadline, |locked| {
            processes
                .iter()
                .try_for_each(|&process| escaped::attach(self.node, &locked.job, process))
        })?;
        Ok(attached.is_some())
    }

    /// Reads the record under the lock, but writes to the server without the lock, because the
    /// server can be slow.
    fn publish(&self, job: &Job) -> Result<bool> {
        let current = self.node.change(self.seen, self.deadline, |locked| {
            Ok(locked.job.record.clone())
        })?;
        let Some(record) = current.flatten() else {
            return Ok(false);
        };
        self.node
            .mom
            .publish(job, &record, self.deadline)
            .map(|()| true)
    }
}

/// The job's CPUs and memory nodes in the kernel. Applying the result leaves its memory limit alone.
fn present_cpuset(job: &LocalJob) -> Result<Limits> {
    Ok(Limits {
        memory: None,
        ..job.read_limits()?
    })
}

/// Fails if the job's cgroup doesn't have the `wanted` limit. A limit below what the job uses is not set.
fn check_limit(job: &LocalJob, wanted: Option<MemoryLimit>) -> Result<()> {
    match wanted {
        Some(limit) if !limit.is_met_by(job.read_limits()?.memory) => Err(ErrorKind::Node.error(
            format!("it already uses more than {limit}, so that limit would kill it"),
            "run cpusetctl reconcile again when it uses less, or end the job",
        )),
        _ => Ok(()),
    }
}
