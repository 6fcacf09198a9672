//! The model's store and kernel.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::server::Server;
use crate::{
    cgroup::Limits,
    lifecycle::{Habits, LocalJob, Phase, holding, reap::plan::Case, stop::plan::*, testing::*},
    placement::{Holder, Policy},
    store::Record,
    ticket::Ticket,
};

/// All that the node has of one job.
#[derive(Default)]
pub struct Entry {
    pub record: Option<Record>,
    pub has_ticket: bool,
    pub cgroup: Option<Limits>,
    /// The run whose processes are in the cgroup.
    pub processes: Option<u32>,
    pub missing_since: Option<u64>,
}

pub struct Node {
    pub policy: Policy,
    pub habits: Habits,
    pub observes: bool,
    /// Nanoseconds since boot.
    pub now: u64,
    pub entries: BTreeMap<u32, Entry>,
    unkillable: BTreeSet<u32>,
    pub outcomes: Vec<&'static str>,
}

pub fn number_of(job: &LocalJob) -> u32 {
    job.id.sequence().parse().unwrap()
}

impl Node {
    pub fn new(policy: Policy, habits: Habits) -> Self {
        Self {
            policy,
            habits,
            observes: false,
            now: 0,
            entries: BTreeMap::new(),
            unkillable: BTreeSet::new(),
            outcomes: Vec::new(),
        }
    }

    pub fn tick(&mut self, ticks: u64) {
        self.now += ticks * 10_000_000;
    }

    pub fn entry(&mut self, number: u32) -> &mut Entry {
        self.entries.entry(number).or_default()
    }

    pub fn get(&self, number: u32) -> LocalJob {
        let id = id(number);
        let Some(entry) = self.entries.get(&number) else {
            return LocalJob::absent(&id);
        };
        let ticket = entry.has_ticket.then_some(Ticket {
            uid: Some(UID),
            ..Ticket::default()
        });
        let cgroup = entry.cgroup.as_ref().map(|_| (cgroup(&id), 1));
        LocalJob::new(id, entry.record.clone(), ticket, cgroup)
    }

    pub fn all(&self) -> Vec<LocalJob> {
        let here = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.record.is_some() || entry.cgroup.is_some());
        here.map(|(&number, _)| self.get(number)).collect()
    }

    pub fn limits(&self, number: u32) -> Option<&Limits> {
        self.entries.get(&number)?.cgroup.as_ref()
    }

    pub fn processes_of(&self, number: u32) -> Option<u32> {
        self.entries.get(&number)?.processes
    }

    pub fn holder(&self, job: &LocalJob) -> Holder {
        holding::holder(
            job,
            self.limits(number_of(job))
                .map(|limits| limits.cpus.clone()),
        )
    }

    pub fn lose_ticket(&mut self, number: u32) {
        self.entry(number).has_ticket = false;
    }

    pub fn toggle_unkillable(&mut self, number: u32) {
        if !self.unkillable.remove(&number) {
            self.unkillable.insert(number);
        }
    }

    /// With the server's present word.
    pub fn case(&self, server: &Server, job: LocalJob, missing_for: Option<Duration>) -> Case {
        let number = number_of(&job);
        Case {
            host: HOST.into(),
            answer: server.qstat(number),
            is_listed: server.pbsnodes().map(|listing| listing.lists(&job.id)),
            mom_has_it: Some(server.moms_jobs().include(&job.id)),
            missing_for,
            has_processes: self.processes_of(number).is_some(),
            is_another_moms: false,
            job,
        }
    }

    /// One round of a stop. `None` if the run in `seen` has gone.
    pub fn stop_round(
        &mut self,
        server: &Server,
        seen: &LocalJob,
        cleanup: Cleanup,
    ) -> Option<Step> {
        let (number, job) = (number_of(seen), self.get(number_of(seen)));
        if job.run != seen.run {
            return None;
        }
        self.entry(number).has_ticket = false;
        let treatment = treatment(&job, cleanup, LockState::Held);
        let remains = if treatment == Treatment::Leave {
            Remains::Nothing
        } else {
            self.kill(server, &job)
        };
        let step = next_stop_step(job.phase(), LockState::Held, remains, false);
        let entry = self.entry(number);
        match step {
            Step::Finish if cleanup == Cleanup::ProcessesOnly => {}
            Step::Finish => *entry = Entry::default(),
            Step::MarkEnding => entry.record.as_mut()?.ending = true,
            Step::MarkStuck => {
                entry.record.as_mut()?.stuck = true;
                self.outcomes.push("stuck");
            }
            Step::Repeat | Step::Fail => {}
        }
        Some(step)
    }

    /// Processes take one round to die.
    fn kill(&mut self, server: &Server, job: &LocalJob) -> Remains {
        let number = number_of(job);
        let Some(run) = self.processes_of(number) else {
            return Remains::Nothing;
        };
        let current = &server.jobs[&number];
        assert!(
            run != current.run || !current.is_on_the_node(),
            "job {number} is killed only once it is over"
        );
        if !self.unkillable.contains(&number) {
            self.entry(number).processes = None;
            return if job.phase() == Phase::Stuck {
                Remains::Nothing
            } else {
                Remains::Dying
            };
        }
        if job.phase().is_over() {
            Remains::Surviving
        } else {
            Remains::Dying
        }
    }
}
