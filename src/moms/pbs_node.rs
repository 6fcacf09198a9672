//! The node, together with all that its mom and its server can tell and do.

use std::ops::Deref;

use anyhow::Result;
use cpusetctl_node::{Grant, LocalJob, Mom, Node};

use crate::{
    machine::{Machine, SlotMap},
    pbs::{Host, Job, JobId, Server, ServerNode, parse_duration},
    settings::Settings,
    store::Record,
    sys::Deadline,
};

/// What the commands need of a mom, beyond what starting and ending a job does.
pub trait PbsMom: Mom {
    fn settings(&self) -> &Settings;

    /// The mom's server. No question to it lasts past `deadline`.
    fn server(&self, deadline: Deadline) -> Server;

    /// What the server has given `job` on `host`.
    fn grant(&self, job: &Job, host: &Host, deadline: Deadline) -> Result<Grant>;

    /// The mom's own description of a job, if it keeps one that we can read.
    fn job(&self, id: &JobId) -> Option<Job>;

    /// Makes the server show the layout in `record`.
    fn publish(&self, job: &Job, record: &Record, deadline: Deadline) -> Result<()>;

    /// The cpusets that another manager keeps for this mom's jobs outside our parent cpuset, as jobs
    /// without a record. Some can be of jobs that have ended. They are only to be looked at.
    fn foreign_jobs(&self, node: &Node) -> Result<Vec<LocalJob>>;

    /// Whether `setup` has given the mom our hooks.
    fn is_wired(&self) -> bool;

    /// The mom's jobs whose tasks, once it is wired, are refused unless the job has a ticket.
    fn jobs_needing_tickets(&self) -> Result<Vec<Job>>;

    /// Whether the mom runs a job of that user which has neither a record nor a cgroup here.
    fn has_traceless_job(&self, node: &Node, user: &str, deadline: Deadline) -> Result<bool>;
}

/// A `Node` whose `mom` can also do what `PbsMom` lists. It has all of `Node`'s fields and methods.
pub struct PbsNode<'a> {
    node: Node<'a>,
    pub mom: &'a dyn PbsMom,
}

impl<'a> Deref for PbsNode<'a> {
    type Target = Node<'a>;

    fn deref(&self) -> &Node<'a> {
        &self.node
    }
}

impl<'a> PbsNode<'a> {
    pub fn of(mom: &'a dyn PbsMom) -> Result<Self> {
        let node = Node::of(mom, mom.settings())?;
        Ok(Self { node, mom })
    }

    /// The slot map for the node as the server has just listed it, even before a start has asked.
    pub fn slot_map_as_listed(
        &self,
        machine: &Machine,
        listing: Option<&ServerNode>,
    ) -> Result<SlotMap> {
        let Some(listing) = listing else {
            return self.slot_map(machine, false);
        };
        let kind = self.settings.slots_for(machine, listing.ncpus());
        Ok(SlotMap::new(
            machine,
            kind,
            &self.settings.reserved_on(machine),
        ))
    }

    /// How long a job has run, by the mom's `resources_used.walltime`. Both moms multiply that by
    /// `$wallmult`, which a site can set for its faster or slower nodes.
    pub fn real_walltime(&self, used: &str) -> Option<f64> {
        let seconds = parse_duration(used)?;
        let factor = self
            .mom
            .home()
            .directives("$wallmult")
            .pop()
            .and_then(|it| it.parse().ok());
        Some(seconds / factor.filter(|&factor: &f64| factor > 0.0).unwrap_or(1.0))
    }
}
