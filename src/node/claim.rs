//! The part of a start that holds the lock: who holds what, the placement, the record and the cpuset.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::{
    Node, Record, Resident, reap,
    resident::Run,
    start::{Caller, Order},
    state::{self, Lock},
};
use crate::{
    cgroup::Cpuset,
    machine::{Machine, SlotKind, SlotMap},
    pbs::{Job, JobId},
    placement::{self, Holder, Layout, Mode, Placed, Policy, Refusal},
    problem::{Blame, Lasting},
    sys::process::{self, Process},
};

/// Returns the reason for the layout last. `claimed` is what a failure has to take back.
pub fn claim(
    node: &Node,
    order: &Order,
    mut machine: Machine,
    earlier: &Resident,
    claimed: &mut Run,
) -> Result<(Record, Cpuset, String)> {
    let made_by_mom = match order.caller {
        Caller::Mom { leader } => order.openpbs_run.is_none() && is_moms_cpuset(earlier, leader),
        Caller::Admin | Caller::Again { .. } => {
            earlier.record.as_ref().is_some_and(|record| record.made_by_mom)
        }
    };
    let mut alive = None;
    loop {
        let lock = Lock::take(node.deadline)?;
        let available = node.hierarchy()?.prepare(&node.settings.cgroup_parent, node.deadline)?;
        machine.restrict(&available.cpus, &available.mems);
        let mut others = node.residents()?;
        others.retain(|other| !(order.ignores(&other.id) || made_by_mom && has_yet_to_start(node, other)));
        let map = node.slot_map(&machine, !others.is_empty() || earlier.run() != Run::None)?;
        let holders = holders(&others, alive.as_ref(), &order.host, &map)?;
        let placed = place(node, order, &machine, &map, earlier, &holders);

        // The server is asked outside the lock and only once, and then everything is read again.
        if alive.is_none() {
            let crowded = matches!(placed, Err(Refusal::TooFew { .. }));
            let in_the_way: Vec<_> = holders
                .iter()
                .map(|holder| {
                    crowded
                        || order.openpbs_run.is_none()
                            && holder.competes_with(&order.request, &map, node.settings.mode)
                })
                .collect();
            let suspects = reap::suspects(
                node,
                &lock,
                &others,
                &in_the_way,
                matches!(order.caller, Caller::Mom { .. }),
            )?;
            if !suspects.is_empty() {
                drop(lock);
                alive = Some(reap::reap(node, suspects)?);
                continue;
            }
        }

        let current = node.resident(&order.id)?;
        let Placed { layout, why } = match repeated(order, &current, &map) {
            Some(placed) => placed,
            None => placed.map_err(|refusal| explain(order, &refusal, &machine, &map))?,
        };
        if map.kind != SlotKind::Os && state::kept_slot_map()?.as_ref() != Some(&map) {
            lock.keep_slot_map(&map)?;
        }
        let cpuset = node.cpuset_of(&order.id, current.record.as_ref()).context("no cpuset hierarchy")?;
        let mut record = Record::new(
            &order.user,
            Some(order.uid),
            &order.host,
            &order.request.slots,
            order.request.exclusive,
        );
        record.layout = layout;
        record.cgroup = Some(cpuset.address.cgroup.clone());
        record.published = node.settings.publishes() || order.openpbs_run.is_some();
        if order.openpbs_run.is_some() {
            (record.slots, record.openpbs_run) = (Default::default(), order.openpbs_run);
        }
        record.made_by_mom = made_by_mom;
        record.leader = order.leader().map(Process::identity);
        if let (Caller::Again { .. }, Some(same_run)) = (&order.caller, &current.record) {
            record.leader = same_run.leader;
        }

        // The record comes first, so that a cpuset without one is never ours half made.
        lock.write_record(&order.id, &record)?;
        *claimed = Run::Recorded(record.created);
        lock.clear_missing(&order.id)?;
        cpuset.establish(&record.extent())?;
        return Ok((record, cpuset, why));
    }
}

fn place(
    node: &Node,
    order: &Order,
    machine: &Machine,
    map: &SlotMap,
    earlier: &Resident,
    holders: &[Holder],
) -> Result<Placed, Refusal> {
    let policy = node.settings.policy();
    if order.openpbs_run.is_none() {
        return placement::place(machine, map, policy, &order.request, holders);
    }
    let align = |machine: &Machine| {
        placement::place(
            machine,
            map,
            Policy { mode: Mode::Align, may_deviate: true, ..policy },
            &order.request,
            holders,
        )
    };
    // A job that is resumed or shrunk stays by its memory if it can.
    let stayed = earlier
        .record
        .as_ref()
        .filter(|_| matches!(order.caller, Caller::Again { .. }) && !order.request.exclusive)
        .and_then(|record| {
            align(&Machine { usable: machine.usable.intersection(&record.layout.cpus), ..machine.clone() })
                .ok()
        });
    stayed.map_or_else(|| align(machine), Ok)
}

fn explain(order: &Order, refusal: &Refusal, machine: &Machine, map: &SlotMap) -> anyhow::Error {
    let (count, wanted, host) = (map.usable_units(machine).count(), order.request.slots.len(), &order.host);
    let free = if let Refusal::TooFew { free, .. } = refusal { *free } else { count };
    match refusal {
        Refusal::NoSuchCpu(_) | Refusal::TooFew { .. } if order.openpbs_run.is_some() => Blame::Node.error(
            format!("it needs {wanted} {}, but only {free} of {host}'s {count} are free", map.noun()),
            format!(
                "wait for other jobs to end, or qmgr -c 'set node {host} resources_available.ncpus = {count}'"
            ),
        ),
        Refusal::NoSlots => refusal.explain(host, machine, map),
        _ => Lasting::Placement.mark(refusal.explain(host, machine, map)),
    }
}

/// An admin's second `create` leaves a job where it is.
fn repeated(order: &Order, current: &Resident, map: &SlotMap) -> Option<Placed> {
    let cpuset = current.cpuset.as_ref().filter(|_| matches!(order.caller, Caller::Admin))?;
    let layout = match &current.record {
        Some(record) => Some(record.layout.clone())
            .filter(|_| record.slots == order.request.slots && record.cgroup.is_some() && !record.stuck)?,
        // Its record is lost, but its ticket shows that we placed it.
        None => {
            let extent = cpuset.effective().ok().filter(|_| current.is_ready())?;
            let units = super::record::pair_up(&order.request.slots, &extent.cpus, map);
            (!units.is_empty()).then(|| Layout {
                cpus: extent.cpus,
                mems: extent.mems,
                units,
                ..Default::default()
            })?
        }
    };
    Some(Placed { layout, why: "where it already was".to_owned() })
}

/// Jobs without a record get their slots from the server's answers.
fn holders(
    others: &[Resident],
    alive: Option<&BTreeMap<JobId, Job>>,
    host: &str,
    map: &SlotMap,
) -> Result<Vec<Holder>> {
    let holder = |other: &Resident| {
        let job = alive.and_then(|alive| alive.get(&other.id)).filter(|_| other.record.is_none());
        let Some((job, host)) = job.and_then(|job| Some((job, job.exec_host.host(host).ok()?))) else {
            return other.holder();
        };
        let mut known = other.clone();
        known.record = Some(other.rebuilt_record(job, host, map)?);
        known.holder()
    };
    others.iter().map(holder).collect()
}

/// A Torque that is built with cgroups makes the job's cpuset before the prologue, and on the
/// first node has moved the job into it.
fn is_moms_cpuset(earlier: &Resident, leader: Option<Process>) -> bool {
    earlier.cpuset.as_ref().is_some_and(|cpuset| match &earlier.record {
        Some(record) if record.cgroup.is_some() => record.made_by_mom,
        _ => leader.map_or(!earlier.is_ready(), |leader| cpuset.contains(leader.pid)),
    })
}

/// Such a mom's cpuset for a job whose prologue is still to come. It will be rewritten, and so holds nothing.
pub fn has_yet_to_start(node: &Node, other: &Resident) -> bool {
    let Some(cpuset) = other.cpuset.as_ref().filter(|_| other.record.is_none() && !other.is_ready()) else {
        return false;
    };
    let Ok(pids) = cpuset.processes() else { return false };
    let mom = node.mom.executable();
    let is_mom = |&pid: &_| mom.is_some() && process::executable(pid) == mom;
    pids.is_empty()
        || pids.iter().any(is_mom)
            && pids.iter().all(|&pid| process::real_uid(pid).is_none_or(|uid| uid == 0))
}
