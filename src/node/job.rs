//! One job, as it was on this node at the moment when `Node::get` read it. Only the methods whose
//! names begin with `read_` look at the node again.

use std::collections::BTreeMap;

use anyhow::Result;
use cpusetctl_linux::ticket::Ticket;

use crate::{
    JobId,
    cgroup::{Controller, JobCgroup, Limits, Usage, Waits},
    store::{Record, State},
    sys::process::Pid,
};

/// A running job has a record, a ticket and a cgroup. Any of the three can be absent, for example
/// halfway through a start. `phase` says what that means.
#[derive(Clone, Debug)]
pub struct LocalJob {
    pub id: JobId,
    pub run: RunId,
    pub record: Option<Record>,
    /// The job's tasks may start only while the job has a ticket.
    pub ticket: Option<Ticket>,
    /// `None` if the job's cpuset doesn't exist.
    pub cgroup: Option<JobCgroup>,
}

/// Tells one run of a job from the next, so that a decision about one run is never applied to
/// another. A requeued job keeps its id and gets a new `RunId`. A job that is moved or resumed
/// keeps both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunId {
    /// The run has a record. The number is the record's `run.began`.
    Recorded(u64),
    /// The run has a cgroup but no record. The number is the cgroup's inode.
    CgroupOnly(u64),
    /// The job has neither a record nor a cgroup here.
    Absent,
}

/// How far a job has come in its life on this node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// The job has a record, but no ticket yet. A job that has lost its ticket looks the same.
    Starting,
    Running,
    /// The job is suspended, and other jobs can have its CPUs. Only OpenPBS's mom tells us of this.
    /// Under Torque a suspended job is `Running`.
    Suspended,
    /// The job's processes are being killed.
    Ending,
    /// The job has ended, but its processes survive SIGKILL. No other job gets its CPUs.
    Stuck,
    /// The job runs without a cgroup of ours. It began in observe mode, or before `setup`.
    Unconfined,
    /// The job has no record. Either the record is lost, or the mom has made the job's cgroup and
    /// hasn't called us yet, or the job isn't here at all.
    Unrecorded,
}

impl LocalJob {
    /// `cgroup` is the job's cgroup together with that cgroup's inode.
    pub fn new(
        id: JobId,
        record: Option<Record>,
        ticket: Option<Ticket>,
        cgroup: Option<(JobCgroup, u64)>,
    ) -> Self {
        let run = match (&record, &cgroup) {
            (Some(record), _) => RunId::Recorded(record.run.began),
            (None, Some((_, inode))) => RunId::CgroupOnly(*inode),
            (None, None) => RunId::Absent,
        };
        Self {
            id,
            run,
            record,
            ticket,
            cgroup: cgroup.map(|(cgroup, _)| cgroup),
        }
    }

    pub fn absent(id: &JobId) -> Self {
        Self::new(id.clone(), None, None, None)
    }

    pub fn phase(&self) -> Phase {
        match &self.record {
            None => Phase::Unrecorded,
            Some(record) if record.state.is_stuck() => Phase::Stuck,
            Some(record) if matches!(record.state, State::Ending { .. }) => Phase::Ending,
            Some(_) if self.ticket.is_none() => Phase::Starting,
            Some(record) if record.placement.cgroup.is_none() => Phase::Unconfined,
            Some(record) if record.state == State::Suspended => Phase::Suspended,
            Some(_) => Phase::Running,
        }
    }

    /// The uid of the job's owner.
    pub fn uid(&self) -> Option<u32> {
        let recorded = self.record.as_ref().and_then(|record| record.run.uid);
        recorded.or_else(|| self.ticket.as_ref()?.uid)
    }

    /// Whether we have given the job no cgroup. If such a job has a cgroup anyway, that cgroup is
    /// the mom's. Unlike `Phase::Unconfined`, this also holds while the job starts or ends.
    pub fn is_recorded_as_unconfined(&self) -> bool {
        self.record
            .as_ref()
            .is_some_and(|record| record.placement.cgroup.is_none())
    }

    /// Whether the job was made with `cpusetctl create`, and shows no sign of being one of the
    /// server's jobs. Once its end has begun, a job no longer counts as made by hand.
    pub fn is_made_by_hand(&self) -> bool {
        let is_by_hand = |record: &Record| {
            record.run.mom.is_none()
                && !record.placement.mom_had_it
                && !record.run.was_already_running
                && record.placement.cgroup.is_some()
        };
        self.record.as_ref().is_some_and(is_by_hand) && !self.phase().is_over()
    }

    /// The processes in the job's cgroup.
    pub fn read_processes(&self) -> Result<Vec<Pid>> {
        self.cgroup
            .as_ref()
            .map_or(Ok(Vec::new()), JobCgroup::processes)
    }

    /// The CPUs, memory nodes and memory limit that the job's cgroup has. All are empty for a job
    /// without a cgroup.
    pub fn read_limits(&self) -> Result<Limits> {
        self.cgroup
            .as_ref()
            .map_or(Ok(Limits::default()), JobCgroup::limits)
    }

    /// The CPU time and memory that the job has used. A counter that doesn't cover the whole run
    /// would be too low, and is returned as unknown.
    pub fn read_usage(&self) -> Result<Usage> {
        let counted_by = |controller| {
            let is_counted = |record: &Record| record.is_counted_by(controller);
            self.cgroup
                .as_ref()
                .filter(|_| self.record.as_ref().is_none_or(is_counted))
        };
        let memory = counted_by(Controller::Memory).map(JobCgroup::memory_usage);
        Ok(Usage {
            cpu_time: counted_by(Controller::Cpuacct).map_or(Ok(None), JobCgroup::cpu_time)?,
            memory: memory.transpose()?.unwrap_or_default(),
        })
    }

    /// What the job has waited for. All is unknown for a job that ran before we counted it.
    pub fn read_waits(&self) -> Waits {
        let is_counted = |record: &Record| record.is_counted_by(Controller::Cpuacct);
        let cgroup = self
            .cgroup
            .as_ref()
            .filter(|_| self.record.as_ref().is_none_or(is_counted));
        cgroup.map(JobCgroup::waits).unwrap_or_default()
    }

    /// How many bytes of the memory in `usage` are on each NUMA node. Empty if that is unknown.
    pub fn read_memory_by_node(&self, usage: Usage) -> Result<BTreeMap<u32, u64>> {
        match self.cgroup.as_ref().zip(usage.memory.used) {
            Some((cgroup, used)) => cgroup.memory_by_node(used),
            None => Ok(BTreeMap::new()),
        }
    }
}

impl Phase {
    pub fn is_over(self) -> bool {
        matches!(self, Self::Ending | Self::Stuck)
    }

    /// Whether neither the job's start nor its end is under way. `reconcile` repairs only a settled
    /// job, so that it doesn't get in another call's way.
    pub fn is_settled(self) -> bool {
        self != Self::Starting && !self.is_over()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{PHASES, job_in};

    #[test]
    fn each_phase_follows_from_the_record_and_the_ticket() {
        for phase in PHASES {
            assert_eq!(job_in(phase, 1, "0").phase(), phase);
        }
        let settled = PHASES.into_iter().filter(|phase| phase.is_settled());
        assert!(settled.eq([
            Phase::Running,
            Phase::Suspended,
            Phase::Unconfined,
            Phase::Unrecorded
        ]));
    }

    #[test]
    fn a_job_whose_record_is_lost_is_still_its_tickets_owners() {
        assert_eq!(job_in(Phase::Unrecorded, 1, "0").uid(), Some(1000));
        assert_eq!(job_in(Phase::Starting, 1, "0").uid(), Some(1000));
    }
}
