//! `PbsNode`: the node, together with everything that its mom and its server can be asked.

use std::ops::Deref;

use anyhow::Result;
use cpusetctl_linux::{
    machine::{Machine, SlotMap},
    sys::{Deadline, process},
};
use cpusetctl_node::{
    Grant, LocalJob, Mom, Node,
    health::{self, Health},
    history::forecast::MomsUsage,
    start::JobRequest,
    store::Record,
};
use cpusetctl_pbs::{Host, Job, JobId, Server, ServerNode, parse_duration, parse_size};
use cpusetctl_settings::Settings;

use crate::mom_config;

/// What the hooks and the commands need from a mom, beyond the trait `Mom` of the node's crate.
pub trait PbsMom: Mom {
    fn settings(&self) -> &Settings;

    /// Returns a client for the mom's server. No question to the server lasts past `deadline`.
    fn server(&self, deadline: Deadline) -> Server;

    /// Works out what the server has given `job` on `host`. On OpenPBS this may first ask the
    /// server about the host's vnodes, and keep the answer in the store.
    fn grant(&self, node: &PbsNode, job: &Job, host: &Host, deadline: Deadline) -> Result<Grant>;

    /// Returns the mom's own description of a job, if the mom keeps that in a form that we can
    /// read.
    fn job(&self, id: &JobId) -> Option<Job>;

    /// Makes the server show the layout in `record`.
    fn publish(&self, job: &Job, record: &Record, deadline: Deadline) -> Result<()>;

    /// Lists the cpusets that another manager keeps for this mom's jobs outside our parent cpuset.
    /// They come as jobs without a record, and some of those jobs may have ended. The caller must
    /// not change them.
    fn foreign_jobs(&self, node: &Node) -> Result<Vec<LocalJob>>;

    /// Says why the scheduler can send this node no job although the node is in service, if so.
    fn why_no_job_comes(&self, _: &PbsNode, _: Deadline) -> Option<&'static str> {
        None
    }

    /// Whether `setup` has given the mom our hooks.
    fn is_wired(&self) -> bool;

    /// Lists the mom's jobs that need a ticket. Once the mom is wired, a task of such a job is
    /// refused unless the job has its ticket.
    fn jobs_needing_tickets(&self) -> Result<Vec<Job>>;

    /// Whether the mom runs a job of `user` that has neither a record nor a cgroup on this node.
    fn has_untracked_job(&self, node: &Node, user: &str, deadline: Deadline) -> Result<bool>;
}

/// A `Node` whose `mom` is a `PbsMom`. All the fields and methods of `Node` can be used on it too.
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

    /// Records a failed start, so that `health` can take the node out of service if the fault is the
    /// node's. `request` is `None` if the start failed before the job's grant was known.
    pub fn note_failed_start(
        &self,
        id: &JobId,
        error: &anyhow::Error,
        request: Option<&JobRequest>,
    ) {
        let request = request.map(|request| &request.grant.request);
        Health::within(health::TIME_LIMIT, self).note_failure(id, error, request);
    }

    /// Returns the slot map that suits the `ncpus` in `listing`, which the server has just given.
    /// The store may not have that number yet, if no job has started here.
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

    /// Converts the mom's `resources_used.walltime` to real seconds.
    pub fn real_walltime(&self, used: &str) -> Option<f64> {
        self.real_seconds(used, "$wallmult")
    }

    /// Reads the mom's `resources_used.cput` and `resources_used.mem`.
    ///
    /// A job begins as a fork of the mom, and the mom can sample it then. Torque's mom holds over
    /// 100 MB. So a sample says nothing about the job unless it is more than the mom's own size.
    pub fn moms_usage(&self, cput: &str, mem: &str) -> MomsUsage {
        let of_mom = self
            .mom
            .home()
            .running_daemons()
            .find_map(process::resident_memory);
        MomsUsage {
            cpu_seconds: self.real_seconds(cput, "$cputmult"),
            memory: parse_size(mem)
                .ok()
                .filter(|&bytes| bytes > of_mom.unwrap_or(0)),
        }
    }

    /// Both moms multiply the real time by a `factor` in their config, which a site can set on its
    /// faster or slower nodes.
    fn real_seconds(&self, used: &str, factor: &str) -> Option<f64> {
        let seconds = parse_duration(used)?;
        let config = mom_config::read(self.mom.home());
        let factor = mom_config::directive(&config, factor)
            .and_then(|value| mom_config::first_word(value).parse().ok());
        Some(seconds / factor.filter(|&factor: &f64| factor > 0.0).unwrap_or(1.0))
    }
}
