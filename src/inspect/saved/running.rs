//! The jobs that run at the end of the accounting logs, each with its latest allocation. Daily files
//! can come in any order, so a record counts by its time and not by its place in the input.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use compact_str::CompactString;
use cpusetctl_pbs::{Detail, Job, JobState};

use super::{AccountingRecord, Event};

#[derive(Debug, Default)]
pub struct Log {
    pub records: usize,
    /// How many hosts the allocations in `jobs` name in all. This measures the memory that they take.
    pub hosts: usize,
    jobs: HashMap<CompactString, Logged>,
}

/// Orders records by their time, and records of one second by their place in the input. One number
/// holds both, to save memory: a year's logs have millions of jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Moment(u64);

/// What the logs have said about one job.
#[derive(Debug, Default)]
struct Logged {
    /// The latest allocation of a run whose end hasn't been seen.
    allocation: Option<Box<(Moment, Job)>>,
    /// The start of the latest run that is known to have ended.
    ended_run: u64,
    /// The latest record without an allocation.
    change: Option<(Moment, Event)>,
}

impl Log {
    pub fn add(&mut self, record: &AccountingRecord) -> Result<()> {
        const ORDER_BITS: u32 = 30;
        self.records += 1;
        let event = record.event();
        // A `u` record adds nothing, since the `c` after it has the new allocation. An array's parent
        // has records of its own, but holds no CPUs.
        if matches!(event, Event::Other | Event::PhaseEnded) || record.id.contains("[]") {
            return Ok(());
        }
        let moment = Moment((record.clock().unwrap_or(0) << ORDER_BITS) | self.records as u64);
        let logged = self.jobs.entry(record.id.into()).or_default();
        let earlier_hosts = logged.hosts();
        match event {
            Event::Started | Event::Pruned | Event::PhaseBegan => {
                logged.allocate(record, moment)?
            }
            _ => logged.note_change(event, record.start(), moment),
        }
        self.hosts = self.hosts + logged.hosts() - earlier_hosts;
        Ok(())
    }

    /// How many jobs are remembered, including the jobs that have ended.
    pub fn jobs(&self) -> usize {
        self.jobs.len()
    }

    /// Takes out the jobs that are running or suspended at the end of the logs.
    pub fn take_running(&mut self) -> Vec<Job> {
        self.hosts = 0;
        let all = std::mem::take(&mut self.jobs).into_iter();
        let mut jobs: Vec<_> = all.filter_map(|(id, job)| job.at_the_end(&id)).collect();
        jobs.sort_by_cached_key(|job| job.id.sort_key());
        jobs
    }
}

impl Logged {
    fn hosts(&self) -> usize {
        let allocation = self.allocation.as_deref();
        allocation.map_or(0, |(_, job)| job.exec_host.0.len())
    }

    fn allocate(&mut self, record: &AccountingRecord, moment: Moment) -> Result<()> {
        let start = record.start();
        let is_over = start.is_some_and(|start| start <= self.ended_run);
        let known = self.allocation.as_deref();
        if is_over || known.is_some_and(|(then, job)| (job.start_time, *then) > (start, moment)) {
            return Ok(());
        }
        let mut job = record.job(record.attributes(Job::wants))?;
        ensure!(
            !job.exec_host.0.is_empty(),
            "the record of job {} has no exec_host, and may be cut short",
            job.id
        );
        (job.state, job.start_time, job.exec_gpus) = (JobState::Running, start, None);
        self.allocation = Some(Box::new((moment, job)));
        Ok(())
    }

    fn note_change(&mut self, event: Event, start: Option<u64>, moment: Moment) {
        if self.change.is_none_or(|(then, _)| then < moment) {
            // A record with a `start` ends only the runs up to that start, which is done below. It must
            // not stop a later run.
            let event = if start.is_some() { Event::Other } else { event };
            self.change = Some((moment, event));
        }
        if let Some(start) = start {
            self.ended_run = self.ended_run.max(start);
            self.allocation
                .take_if(|known| known.1.start_time <= Some(start));
        }
    }

    /// The job as it is at the end of the logs. `None` if it has left its nodes.
    fn at_the_end(self, id: &str) -> Option<Job> {
        let Some((allocated, mut job)) = self.allocation.map(|known| *known) else {
            // The job runs, but it began before the first log.
            self.change.filter(|(_, event)| *event == Event::GoesOn)?;
            return Some(Job {
                detail: Detail::Brief,
                state: JobState::Running,
                ..Job::new(id.parse().ok()?)
            });
        };
        match self.change.filter(|&(moment, _)| moment > allocated) {
            None | Some((_, Event::GoesOn | Event::Other)) => {}
            Some((_, Event::Suspended)) => job.state = JobState::Suspended,
            Some(_) => return None,
        }
        Some(job)
    }
}
