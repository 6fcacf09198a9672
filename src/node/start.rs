//! The start of a job. It succeeds whole, or leaves nothing behind.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::{
    Node, Record, Resident, reap,
    resident::Run,
    state::{self, Lock},
    stop::{self, Family, Goal},
};
use crate::{
    cgroup::Cpuset,
    machine::{self, Machine, SlotKind, SlotMap},
    pbs::{Job, JobId},
    placement::{self, Holder, Placed, Request},
    problem::Blame,
    sys::{
        Deadline,
        process::{self, Process},
        syslog,
    },
    ticket::Ticket,
};

pub struct Order {
    pub id: JobId,
    pub user: String,
    pub uid: u32,
    /// This node's name in `exec_host`.
    pub host: String,
    pub request: Request,
    pub caller: Caller,
}

#[derive(Clone, Copy)]
pub enum Caller {
    /// The mom starts a new run, which ends any earlier one. `leader` will become the job.
    Mom { leader: Option<Process> },
    /// An admin, who may well be repeating a command for a job that runs.
    Admin,
}

impl Order {
    fn leader(&self) -> Option<Process> {
        match self.caller {
            Caller::Mom { leader } => leader,
            Caller::Admin => None,
        }
    }
}

/// `publish` is called without the lock, once the cpuset is there and before any task can start.
pub fn start(
    node: &mut Node,
    order: &Order,
    publish: impl FnOnce(&Node, &Record) -> Result<()>,
) -> Result<Record> {
    let machine = machine::this_machine()?;
    node.hierarchy()?;
    let earlier = node.resident(&order.id)?;
    let in_use = deal_with_earlier_run(node, order, &earlier)?;

    let mut claimed = earlier.run();
    let started = claim(node, order, machine, &earlier, &mut claimed).and_then(|(record, cpuset, why)| {
        publish(node, &record)?;
        admit(node, order, &record, &cpuset)?;
        let layout = &record.layout;
        syslog::info(&format!(
            "job {}: started for {} on slots {}: cpus {} mems {} ({why})",
            order.id, order.user, record.slots, layout.cpus, layout.mems
        ));
        Ok(record)
    });
    if started.is_err() && !in_use {
        node.deadline = Deadline::after(node.settings.kill_timeout);
        if let Err(error) = take_back(node, order, claimed) {
            syslog::error(&format!("job {}: can't take back its failed start: {error:#}", order.id));
        }
    }
    started
}

/// Whether the job is in use and stays so, in which case a failure must not take it away.
fn deal_with_earlier_run(node: &Node, order: &Order, earlier: &Resident) -> Result<bool> {
    match order.caller {
        Caller::Mom { .. } if earlier.run() == Run::None => Ok(false),
        Caller::Mom { leader } => {
            stop::stop(node, earlier, Goal::Empty, &Family::new(node, leader)).context("its earlier run")?;
            Ok(false)
        }
        Caller::Admin => {
            let has_processes =
                !earlier.cpuset.as_ref().map(Cpuset::processes).transpose()?.unwrap_or_default().is_empty();
            match &earlier.record {
                Some(record) if has_processes && (record.slots != order.request.slots || record.stuck) => {
                    Err(Blame::Input.error(
                        format!("it has processes here already, on slots {}", record.slots),
                        format!("cpusetctl destroy {}, which kills them", order.id),
                    ))
                }
                _ => Ok(has_processes || earlier.is_ready()),
            }
        }
    }
}

/// Places the job, records it and makes its cpuset, all under the lock.
fn claim(
    node: &Node,
    order: &Order,
    mut machine: Machine,
    earlier: &Resident,
    claimed: &mut Run,
) -> Result<(Record, Cpuset, String)> {
    let made_by_mom = matches!(order.caller, Caller::Mom { .. }) && is_moms_cpuset(earlier, order.leader());
    let mut alive = None;
    loop {
        let lock = Lock::take(node.deadline)?;
        let available = node.hierarchy()?.prepare(&node.settings.cgroup_parent, node.deadline)?;
        machine.restrict(&available.cpus, &available.mems);
        let mut others = node.residents()?;
        others.retain(|other| other.id != order.id && !(made_by_mom && has_yet_to_start(node, other)));
        let map = node.slot_map(&machine, !others.is_empty() || earlier.run() != Run::None)?;
        let holders = holders(&others, alive.as_ref(), &order.host, &map)?;
        let placed = placement::place(&machine, &map, node.settings.policy(), &order.request, &holders);

        // The server is asked outside the lock and only once, and then everything is read again.
        if alive.is_none() {
            let crowded = matches!(placed, Err(placement::Refusal::TooFew { .. }));
            let in_the_way: Vec<_> = holders
                .iter()
                .map(|holder| crowded || holder.competes_with(&order.request, &map, node.settings.mode))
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
            None => placed.map_err(|refusal| refusal.explain(&order.host, &machine, &map))?,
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
        record.published = node.settings.publishes();
        record.made_by_mom = made_by_mom;
        record.leader = order.leader().map(Process::identity);

        // The record comes first, so that a cpuset without one is never ours half made.
        lock.write_record(&order.id, &record)?;
        *claimed = Run::Recorded(record.created);
        lock.clear_missing(&order.id)?;
        if cpuset.make()? {
            cpuset.set(&record.extent())?
        } else {
            cpuset.rewrite(&record.extent())?
        }
        return Ok((record, cpuset, why));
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
            (!units.is_empty()).then(|| placement::Layout {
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
fn has_yet_to_start(node: &Node, other: &Resident) -> bool {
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

/// Lets the job in. The ticket is the last step, so its presence proves all the others.
fn admit(node: &Node, order: &Order, record: &Record, cpuset: &Cpuset) -> Result<()> {
    if let Some(leader) = order.leader() {
        cpuset.attach(leader.pid)?;
    }
    let lock = Lock::take(node.deadline)?;
    // Two calls can start one job at once, and then the later one's record stands for both.
    let current = state::record(&order.id)?;
    ensure!(
        current.is_some_and(|current| current.layout == record.layout) && cpuset.exists(),
        "it was ended or started anew meanwhile"
    );
    lock.mark_ready(&order.id, &Ticket { uid: Some(order.uid), cpuset: Some(cpuset.address.clone()) })
}

fn take_back(node: &Node, order: &Order, claimed: Run) -> Result<()> {
    let current = node.resident(&order.id)?;
    // A cpuset without a record is the mom's.
    if current.record.is_some() && current.run() == claimed {
        stop::stop(node, &current, Goal::HandedBack, &Family::new(node, order.leader()))?;
    }
    Ok(())
}
