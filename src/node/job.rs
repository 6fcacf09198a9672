//! One job as it was on this node at one moment. These are plain values: `jobs.rs` reads them.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::{
    JobId,
    cgroup::{Controller, JobCgroup, Limits, Usage},
    store::{Record, State},
    sys::process::Pid,
    ticket::Ticket,
};

#[derive(Clone, Debug)]
pub struct LocalJob {
    pub id: JobId,
    pub run: RunId,
    pub record: Option<Record>,
    /// Its tasks may start for as long as it has one.
    pub ticket: Option<Ticket>,
    /// `None` if the kernel has none.
    pub cgroup: Option<JobCgroup>,
}

/// Names one run of a job, so that what was decided about one is never done to the next. A requeued
/// job keeps its id and gets a new `RunId`; a job that is moved or resumed keeps both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunId {
    /// By the time of its start.
    Recorded(u64),
    /// By the inode of its cgroup.
    CgroupOnly(u64),
    /// Nothing of the job is here.
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// It has a record and no ticket yet. A job that has lost its ticket looks the same.
    Starting,
    Running,
    /// Other jobs can have its CPUs. Only for a mom that reports suspensions.
    Suspended,
    /// Its processes are being killed.
    Ending,
    /// It has ended, but its processes survive SIGKILL, so it keeps its CPUs from other jobs.
    Stuck,
    /// Its tasks run without a cgroup of ours: it is observed, or was running at `setup`.
    Unconfined,
    /// It has no record: that is lost, or its cgroup is the mom's work, or nothing of it is here.
    Unrecorded,
}

impl LocalJob {
    /// `cgroup` comes with its inode.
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

    pub fn uid(&self) -> Option<u32> {
        let recorded = self.record.as_ref().and_then(|record| record.run.uid);
        recorded.or_else(|| self.ticket.as_ref()?.uid)
    }

    /// In any phase: we have given it no cgroup, so one that it has is the mom's alone.
    pub fn is_recorded_as_unconfined(&self) -> bool {
        self.record
            .as_ref()
            .is_some_and(|record| record.placement.cgroup.is_none())
    }

    /// `create` has made it, nothing here shows that it ever was the server's job, and no `destroy`
    /// has begun on it.
    pub fn is_made_by_hand(&self) -> bool {
        let is_by_hand = |record: &Record| {
            record.run.mom.is_none()
                && !record.placement.mom_had_it
                && !record.run.is_late
                && record.placement.cgroup.is_some()
        };
        self.record.as_ref().is_some_and(is_by_hand) && !self.phase().is_over()
    }

    /// Asks the kernel.
    pub fn read_processes(&self) -> Result<Vec<Pid>> {
        self.cgroup
            .as_ref()
            .map_or(Ok(Vec::new()), JobCgroup::processes)
    }

    /// Asks the kernel. Empty for a job without a cgroup.
    pub fn read_limits(&self) -> Result<Limits> {
        self.cgroup
            .as_ref()
            .map_or(Ok(Limits::default()), JobCgroup::limits)
    }

    /// Asks the kernel. What wasn't counted from the job's start is unknown.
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

    /// Asks the kernel how the memory in `usage` is spread over the NUMA nodes. Empty if unknown.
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

    /// Neither its start nor its end is under way, so a repair gets in nobody's way.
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
