//! A job's life cycle on this node.

pub mod allocation;
mod claim;
mod escaped;
pub mod fate;
pub mod health;
pub mod inspect;
pub mod login;
pub mod memory;
pub mod openpbs;
pub mod ownership;
pub mod parent;
pub mod publish;
mod reap;
pub mod reconcile;
mod record;
mod repair;
mod report;
mod resident;
pub mod service;
pub mod start;
pub mod state;
pub mod stop;
mod strays;
pub mod unconfined;

use std::{thread, time::Duration};

use anyhow::Result;

pub use record::Record;
pub use resident::{Resident, enter};

use crate::{
    cgroup::{Cpuset, Hierarchy},
    pbs::{JobId, Mom, Server},
    problem::Blame,
    settings::Settings,
    sys::{Deadline, user},
};

const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Node {
    pub settings: Settings,
    pub mom: Mom,
    /// `None` where there is no cpuset controller, which is no fault in observe mode.
    pub hierarchy: Option<Hierarchy>,
    /// No wait of this call lasts past it.
    pub deadline: Deadline,
}

impl Node {
    pub fn new(settings: Settings, mom: Mom) -> Self {
        Self {
            hierarchy: Hierarchy::find().ok(),
            deadline: Deadline::after(settings.start_timeout),
            settings,
            mom,
        }
    }

    pub fn open(settings: Settings) -> Self {
        let mom = Mom::of(&settings);
        Self::new(settings, mom)
    }

    /// For one step that has a time limit of its own.
    pub fn within(&self, limit: Duration) -> Self {
        Self {
            deadline: Deadline::after(limit),
            ..self.clone()
        }
    }

    pub fn hierarchy(&self) -> Result<Hierarchy> {
        self.hierarchy.clone().map_or_else(Hierarchy::find, Ok)
    }

    pub fn server(&self) -> Server {
        Server::new(&self.settings, &self.mom, self.deadline)
    }

    pub fn uid_of(&self, user: &str) -> Result<u32> {
        user::uid_of(user, self.deadline.at_most(self.settings.client_timeout))
    }

    pub fn parent(&self) -> Option<Cpuset> {
        Some(
            self.hierarchy
                .as_ref()?
                .parent(&self.settings.cgroup_parent),
        )
    }

    /// Where the job's cpuset is or would be. Its record knows, should `cgroup_parent` have changed.
    pub fn cpuset_of(&self, id: &JobId, record: Option<&Record>) -> Option<Cpuset> {
        match record.and_then(|record| record.cgroup.as_ref()) {
            Some(cgroup) => Some(self.hierarchy.as_ref()?.cpuset(cgroup)),
            None => Some(self.parent()?.child(id.as_str())),
        }
    }

    /// Half the time is gone, and the rest is for what can't be left out.
    fn time_is_short(&self) -> bool {
        self.deadline.left() <= self.settings.start_timeout / 2
    }

    /// Torque requeues a failed start at once and without limit, so a passing fault is better
    /// waited out here.
    pub fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Err(error) if Blame::of(&error) == Blame::Passing && !self.time_is_short() => {
                    thread::sleep(RETRY_PAUSE)
                }
                result => return result,
            }
        }
    }
}
