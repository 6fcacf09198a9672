//! The single repairs that `reconcile` chooses from.

use anyhow::{Context, Result};

use super::{
    Node, Record, Resident,
    allocation::{self, Allocation, Source},
    publish,
    start::{self, Caller, Order},
    state::Lock,
};
use crate::{
    cgroup::Extent,
    machine,
    pbs::{Host, Job, JobId},
    ticket::Ticket,
};

/// What the job's cpuset should be set to, if it isn't. CPUs that are offline are left out, and CPUs
/// that have since been given to another job are left to `--move`.
pub fn drift(node: &Node, resident: &Resident, all: &[Resident]) -> Result<Option<Extent>> {
    let Some(record) =
        resident.record.as_ref().filter(|record| record.cgroup.is_some() && resident.is_ready())
    else {
        return Ok(None);
    };
    let wanted = Extent {
        cpus: record.layout.cpus.intersection(&machine::online_cpus()?),
        mems: record.layout.mems.clone(),
    };
    let actual = resident.cpuset.as_ref().map(|cpuset| cpuset.effective()).transpose()?;
    let is_rival = |other: &Record| {
        let may_share = other.exclusive
            || record.exclusive
            || other.slots.intersects(&record.slots)
            || other.suspended
            || record.suspended;
        other.created > record.created && other.layout.cpus.intersects(&wanted.cpus) && !may_share
    };
    let is_taken = all.iter().filter_map(|other| other.record.as_ref()).any(is_rival);
    Ok((node.hierarchy.is_some() && !wanted.is_unset() && actual.as_ref() != Some(&wanted) && !is_taken)
        .then_some(wanted))
}

pub fn restore(node: &Node, resident: &Resident, wanted: &Extent) -> Result<()> {
    let _lock = Lock::take(node.deadline)?;
    let current = node.resident(&resident.id)?;
    if current.run() != resident.run() || !current.is_ready() {
        return Ok(());
    }
    node.hierarchy()?.prepare(&node.settings.cgroup_parent, node.deadline)?;
    let cpuset = node.cpuset_of(&resident.id, resident.record.as_ref()).context("no cpuset hierarchy")?;
    cpuset.establish(wanted)
}

pub fn recover(node: &Node, resident: &Resident, job: &Job, host: &Host) -> Result<()> {
    let map = node.slot_map(&machine::this_machine()?, true)?;
    let mut record = resident.rebuilt_record(job, host, &map)?;
    let ticket = Ticket::read(job.id.as_str());
    record.uid =
        Some(ticket.as_ref().and_then(|ticket| ticket.uid).map_or_else(|| node.uid_of(&job.user), Ok)?);
    let address = resident.cpuset.as_ref().map(|cpuset| cpuset.address.clone());
    record.cgroup = address.as_ref().map(|address| address.cgroup.clone());
    record.published |= ticket.is_some() && node.settings.publishes();
    let lock = Lock::take(node.deadline)?;
    if node.resident(&job.id)?.run() == resident.run() {
        lock.write_record(&job.id, &record)?;
        lock.mark_ready(&job.id, &Ticket { uid: record.uid, cpuset: address })?;
    }
    Ok(())
}

pub fn relocate(node: &mut Node, job: &Job, host: &Host, waiting: &[JobId]) -> Result<()> {
    let order = Order {
        id: job.id.clone(),
        user: job.user.to_string(),
        uid: node.uid_of(&job.user)?,
        host: host.name.clone(),
        request: allocation::request(job, host, &node.settings),
        caller: Caller::Again { ignoring: waiting.to_vec() },
        openpbs_run: job.is_openpbs.then_some(0),
    };
    // Publishing comes after the job is let in: a move can't be taken back, and the next call publishes.
    let record = start::start(node, &order, |_, _| Ok(()))?;
    let publishes = !job.is_openpbs && (record.published || !job.published.is_empty());
    if publishes { republish(node, job, &record) } else { Ok(()) }
}

pub fn republish(node: &Node, job: &Job, record: &Record) -> Result<()> {
    publish::publish(node, &Allocation { job: job.clone(), source: Source::Qstat }, record)
}
