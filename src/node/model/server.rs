//! The model's server and mom. They tell the truth, or nothing.

use std::collections::BTreeMap;

use crate::{
    lifecycle::{Habits, testing::*},
    pbs::{Answer, Job, MomsJobs, ServerNode, comment::Entry},
    sets::{Cpus, Slots},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Queued,
    /// The mom waits for the prologue.
    Starting,
    Running,
    Suspended,
    Finished,
}

pub struct ServersJob {
    pub state: State,
    /// Counts its runs.
    pub run: u32,
    pub slots: Slots,
    pub published: Option<Cpus>,
}

#[derive(Default)]
pub struct Server {
    pub jobs: BTreeMap<u32, ServersJob>,
    pub is_silent: bool,
    /// `qstat` is closed to the node.
    pub refuses: bool,
}

impl ServersJob {
    pub fn is_on_the_node(&self) -> bool {
        !matches!(self.state, State::Queued | State::Finished)
    }

    fn holds_its_slots(&self) -> bool {
        matches!(self.state, State::Starting | State::Running)
    }

    pub fn shown(&self, habits: Habits) -> Option<Cpus> {
        self.published
            .clone()
            .or(habits.grants_slots.then(|| self.slots.as_cpus()))
    }
}

impl Server {
    fn free_slots(&self) -> Slots {
        let held = self.jobs.values().filter(|job| job.holds_its_slots());
        set("0-7").without(&Slots::union_of(held.map(|job| &job.slots)))
    }

    /// Whether a new run of the job begins.
    pub fn run(&mut self, number: u32, count: usize) -> bool {
        let slots: Slots = self.free_slots().iter().take(count).collect();
        let earlier = self.jobs.get(&number);
        if slots.len() < count || earlier.is_some_and(ServersJob::is_on_the_node) {
            return false;
        }
        let (run, published) =
            earlier.map_or((1, None), |job| (job.run + 1, job.published.clone()));
        self.jobs.insert(
            number,
            ServersJob {
                state: State::Starting,
                run,
                slots,
                published,
            },
        );
        true
    }

    /// Returns the run that has ended.
    pub fn end(&mut self, number: u32, requeues: bool) -> Option<u32> {
        let job = self
            .jobs
            .get_mut(&number)
            .filter(|job| matches!(job.state, State::Running | State::Suspended))?;
        job.state = if requeues {
            State::Queued
        } else {
            State::Finished
        };
        Some(job.run)
    }

    /// Returns the job's new state, if it has changed.
    pub fn toggle_suspension(&mut self, number: u32, habits: Habits) -> Option<State> {
        let free = self.free_slots();
        let job = self.jobs.get_mut(&number)?;
        match job.state {
            State::Running => job.state = State::Suspended,
            State::Suspended if job.slots.is_subset(&free) => job.state = State::Running,
            State::Suspended if !habits.grants_slots && job.slots.len() <= free.len() => {
                (job.state, job.slots) =
                    (State::Running, free.iter().take(job.slots.len()).collect());
            }
            _ => return None,
        }
        Some(job.state)
    }

    pub fn job(&mut self, number: u32) -> &mut ServersJob {
        self.jobs.get_mut(&number).unwrap()
    }

    pub fn qstat(&self, number: u32) -> Option<Answer<Job>> {
        let job = self.jobs.get(&number).filter(|_| !self.is_silent)?;
        let state = match job.state {
            _ if self.refuses => return Some(Answer::Refused),
            State::Finished if job.run % 2 == 0 => return Some(Answer::Unknown),
            State::Finished => "C",
            State::Queued => "Q",
            State::Starting | State::Running => "R",
            State::Suspended => "S",
        };
        let mut described = described(number, state, &job.slots.to_string(), "");
        let entry = |cpus| Entry {
            host: HOST.into(),
            cpus,
            mems: None,
        };
        described.published = Vec::from_iter(job.published.clone().map(entry));
        described.session = (job.state != State::Starting).then_some(1);

        Some(Answer::Found(described))
    }

    pub fn pbsnodes(&self) -> Option<ServerNode> {
        let running = self.jobs.iter().filter(|(_, job)| job.holds_its_slots());
        let jobs = running
            .map(|(&number, job)| (id(number), job.slots.clone()))
            .collect();
        (!self.is_silent).then(|| ServerNode {
            jobs,
            ..listing(&[])
        })
    }

    pub fn moms_jobs(&self) -> MomsJobs {
        let here = self.jobs.iter().filter(|(_, job)| job.is_on_the_node());
        MomsJobs::listed(&Vec::from_iter(here.map(|(&number, _)| id(number))))
    }
}
