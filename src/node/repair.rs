//! The single repairs that `reconcile` chooses from.

use anyhow::{Context, Result};

use super::{
    Node, Record, Resident,
    allocation::{self, Allocation, Source},
    enter, openpbs, parent, publish,
    start::{self, Caller, Order},
    state::Lock,
    strays,
};
use crate::{
    cgroup::{Extent, Version},
    machine,
    pbs::{Host, Job, JobId},
    placement::MemoryNodes,
    problem::Blame,
    sys::process,
};

/// What the job's cpuset should be set to, if it isn't. CPUs that are offline are left out, and CPUs
/// that have since been given to another job are left to `--move`.
pub fn drift(node: &Node, resident: &Resident, all: &[Resident]) -> Result<Option<Extent>> {
    let Some(record) = resident
        .record
        .as_ref()
        .filter(|record| record.cgroup.is_some() && resident.is_ready())
    else {
        return Ok(None);
    };
    let wanted = Extent {
        cpus: record.layout.cpus.intersection(&machine::online_cpus()?),
        mems: record.layout.mems.clone(),
    };
    let actual = resident
        .cpuset
        .as_ref()
        .map(|cpuset| cpuset.effective())
        .transpose()?;
    let is_rival = |other: &Record| {
        let may_share = other.exclusive
            || record.exclusive
            || other.slots.intersects(&record.slots)
            || other.suspended
            || record.suspended;
        other.created > record.created && other.layout.cpus.intersects(&wanted.cpus) && !may_share
    };
    let is_taken = all
        .iter()
        .filter_map(|other| other.record.as_ref())
        .any(is_rival);
    Ok((node.hierarchy.is_some()
        && !wanted.is_unset()
        && actual.as_ref() != Some(&wanted)
        && !is_taken)
        .then_some(wanted))
}

pub fn restore(node: &Node, resident: &Resident, wanted: &Extent) -> Result<()> {
    let lock = Lock::take(node.deadline)?;
    let current = node.resident(&resident.id)?;
    if current.run() != resident.run() || !current.is_ready() {
        return Ok(());
    }
    let available = parent::prepare(node, &lock)?;
    let cpuset = node
        .cpuset_of(&resident.id, resident.record.as_ref())
        .context("no cpuset hierarchy")?;
    // v1 has taken them from the parent too, and they were the job's whatever the site keeps from others.
    if node.hierarchy()?.version != Version::V2 && !wanted.cpus.is_subset(&available.cpus) {
        cpuset.above().set(&Extent {
            cpus: available.cpus.union(&wanted.cpus),
            ..available
        })?;
    }
    // Only its empty cpuset shows whose some of them are.
    let strays = strays::of(node, &current)?;
    cpuset.establish(wanted)?;
    // The audit that follows finds any that didn't go.
    strays
        .into_iter()
        .for_each(|pid| drop(enter(&resident.id, &cpuset, pid)));
    Ok(())
}

/// For a job that still has its record.
pub fn renew_ticket(node: &Node, resident: &Resident, record: &Record) -> Result<()> {
    let lock = Lock::take(node.deadline)?;
    if node.resident(&resident.id)?.run() != resident.run() {
        return Ok(());
    }
    // A start that was killed can have left it half made.
    if let Some(cpuset) = record
        .cgroup
        .as_ref()
        .and(node.cpuset_of(&resident.id, Some(record)))
    {
        parent::prepare(node, &lock)?;
        cpuset.establish(&record.extent())?;
    }
    node.mark_ready(&lock, &resident.id, record)
}

pub fn recover(node: &Node, resident: &Resident, job: &Job, host: &Host) -> Result<()> {
    let map = node.slot_map(&machine::this_machine()?, true)?;
    let mut record = resident.rebuilt_record(job, host, &map)?;
    let of_a_process = || {
        resident
            .processes()
            .ok()?
            .into_iter()
            .filter_map(process::real_uid)
            .find(|&uid| uid != 0)
    };
    record.uid = match resident.uid().or(job.uid) {
        None if job.user.is_empty() => Some(of_a_process().ok_or_else(|| {
            Blame::Node.error(
                "nothing on this node shows whose it is",
                "qmgr -c 'set server query_other_jobs = true'",
            )
        })?),
        None => Some(node.uid_of(&job.user)?),
        known => known,
    };
    record.cgroup = resident
        .cpuset
        .as_ref()
        .map(|cpuset| cpuset.address.cgroup.clone());
    record.published |= resident.is_ready() && node.settings.publishes();
    let lock = Lock::take(node.deadline)?;
    if node.resident(&job.id)?.run() == resident.run() {
        lock.write_record(&job.id, &record)?;
        node.mark_ready(&lock, &job.id, &record)?;
    }
    Ok(())
}

pub fn relocate(node: &Node, job: &Job, host: &Host, waiting: &[JobId]) -> Result<()> {
    // It can already hold more than its new CPUs' nodes have, and would be killed for that.
    let node = &mut node.clone();
    node.settings.mems = match (node.resident(&job.id)?.cpuset, node.settings.mems) {
        (Some(_), MemoryNodes::Local | MemoryNodes::Auto) => MemoryNodes::Auto,
        _ => MemoryNodes::All,
    };
    let exclusive = job.exclusive
        && !(job.is_openpbs && openpbs::sharing(node, &host.name, true) == "ignore_excl");
    let order = Order {
        id: job.id.clone(),
        user: job.user.to_string(),
        uid: node.uid_of(&job.user)?,
        host: host.name.clone(),
        request: allocation::request(
            &Job {
                exclusive,
                ..job.clone()
            },
            host,
            &node.settings,
        ),
        caller: Caller::Again {
            ignoring: waiting.to_vec(),
        },
        openpbs_run: job.is_openpbs.then_some(0),
    };
    // Publishing comes after the job is let in: a move can't be taken back, and the next call publishes.
    let record = start::start(node, &order, |_, _| Ok(()))?;
    let publishes = !job.is_openpbs && (record.published || !job.published.is_empty());
    if publishes {
        republish(node, job, &record)
    } else {
        Ok(())
    }
}

pub fn republish(node: &Node, job: &Job, record: &Record) -> Result<()> {
    publish::publish(
        node,
        &Allocation {
            job: job.clone(),
            source: Source::Qstat,
        },
        record,
    )
}
