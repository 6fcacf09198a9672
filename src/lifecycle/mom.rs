//! All that the life cycle knows of the mom that it serves. `torque/` and `openpbs/` each implement
//! it.

use anyhow::Result;

use super::{Jobs, LocalJob};
use crate::{
    cgroup::Controller,
    pbs::{Host, Job, JobId, MomHome, Server, Share, UnknownShare},
    placement::{Policy, Request},
    sets::Gpus,
    store::Record,
    sys::Deadline,
};

pub trait Mom {
    /// Its daemons, and the jobs that it has files for.
    fn home(&self) -> &MomHome;

    fn habits(&self) -> Habits;

    /// Its server. No question to that lasts past `deadline`.
    fn server(&self, deadline: Deadline) -> Server;

    /// How its jobs are placed under the present settings.
    fn policy(&self) -> Policy;

    /// What the server has given `job` on `host`.
    fn grant(&self, job: &Job, host: &Host, deadline: Deadline) -> Result<Grant>;

    /// The mom's own description of a job, if it keeps one that we can read.
    fn job(&self, id: &JobId) -> Option<Job>;

    /// Makes the server show the layout in `record`.
    fn publish(&self, job: &Job, record: &Record, deadline: Deadline) -> Result<()>;

    /// On v1: who else puts its jobs into cgroups of that controller, in words for a message.
    fn other_manager(&self, controller: Controller) -> Option<String>;

    /// The cpusets that another manager keeps for this mom's jobs outside our parent cpuset, as jobs
    /// without a record. Some can be of jobs that have ended. They are only to be looked at.
    fn foreign_jobs(&self, jobs: &Jobs) -> Result<Vec<LocalJob>>;

    /// Whether `setup` has given it our hooks.
    fn is_wired(&self) -> bool;

    /// What is wrong with those hooks, in a few words, if that keeps jobs from starting.
    fn broken_wiring(&self) -> Option<&'static str>;

    /// Those of its jobs whose tasks, once it is wired, are refused unless the job has a ticket.
    fn jobs_needing_tickets(&self) -> Result<Vec<Job>>;

    /// Whether it runs a job of that user which has left no trace in `jobs`.
    fn has_traceless_job(&self, jobs: &Jobs, user: &str, deadline: Deadline) -> Result<bool>;
}

/// The ways in which moms differ that a decision depends on.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    /// Its server grants numbered slots, which a job keeps while it is suspended. Otherwise it
    /// grants a count.
    pub grants_slots: bool,
    /// It tells us of a suspension, so the job's record shows that.
    pub reports_suspension: bool,
    /// It can have made a job's cgroup before it calls us, and then removes that too.
    pub may_make_cgroups: bool,
    /// It publishes every job's layout anew from time to time.
    pub republishes: bool,
}

/// What the server has given a job on this node, and how that is to be placed.
#[derive(Clone, Debug)]
pub struct Grant {
    pub request: Request,
    pub policy: Policy,
    pub basis: Basis,
    /// Of the memory that it has asked for.
    pub share: Result<Share, UnknownShare>,
    pub gpus: GrantedGpus,
    /// It has asked for no CPU here, as with `ncpus=0`, and hasn't the host to itself either.
    pub holds_no_cpus: bool,
}

#[derive(Clone, Debug)]
pub enum GrantedGpus {
    These(Gpus),
    /// We pick them.
    Count(usize),
    /// This node may not see the job.
    Unknown,
}

impl Grant {
    /// This host's share of the request in bytes, or 0.
    pub fn stated_memory(&self) -> u64 {
        self.share.as_ref().map_or(0, |share| share.resident())
    }
}

/// What the numbers in a request's `slots` mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Basis {
    /// The server has granted those very slots.
    Slots,
    /// The server has granted that many CPUs, to the job's `run_count`th run.
    Count { run_count: u32 },
}
