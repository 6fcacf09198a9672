//! The part of a start that holds the lock: who holds what, the placement, the record and the cpuset.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::{
    Node, Record, Resident, memory, ownership, parent, reap,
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
    sys::{
        oom,
        process::{self, Process},
    },
};

pub struct Claim {
    pub record: Record,
    pub cpuset: Cpuset,
    /// The reason for the layout.
    pub why: String,
    /// The other jobs that got more memory nodes.
    pub widened: Vec<JobId>,
}

/// `claimed` is what a failure has to take back.
pub fn claim(
    node: &Node,
    order: &Order,
    mut machine: Machine,
    earlier: &Resident,
    claimed: &mut Run,
) -> Result<Claim> {
    let made_by_mom = match order.caller {
        Caller::Mom { leader } => order.openpbs_run.is_none() && is_moms_cpuset(earlier, leader),
        Caller::Admin | Caller::Again { .. } => earlier
            .record
            .as_ref()
            .is_some_and(|record| record.made_by_mom),
    };
    let mut alive = None;
    loop {
        let lock = Lock::take(node.deadline)?;
        let available = parent::prepare(node, &lock)?;
        machine.restrict(&available.cpus, &available.mems);
        let mut others = node.residents()?;
        if order.is_moms() {
            ownership::check_sole_mom(node, &others)?;
            ownership::mark_parent(node)?;
        }
        others.retain(|other| {
            !(order.ignores(&other.id) || made_by_mom && has_yet_to_start(node, other))
        });
        let map = node.slot_map(&machine, !others.is_empty() || earlier.run() != Run::None)?;
        let holders = holders(&others, alive.as_ref(), &order.host, &map)?;
        let mut for_jobs = machine.clone();
        if order.request.memory > 0 || holders.iter().any(|holder| holder.layout.promised() > 0) {
            for_jobs.set_aside(&memory::held_by_others(&machine, &holders)?);
        }
        let placed = place(node, order, &for_jobs, &map, earlier, &holders);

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
            let files = if others.is_empty() {
                None
            } else {
                node.mom.job_files()
            };
            let suspects = reap::suspects(
                node,
                &lock,
                &others,
                &in_the_way,
                files.as_ref(),
                order.is_moms(),
            )?;
            if !suspects.is_empty() {
                drop(lock);
                alive = Some(reap::reap(node, suspects)?);
                continue;
            }
        }

        let current = node.resident(&order.id)?;
        let Placed {
            layout,
            why,
            widened,
        } = match repeated(order, &current, &map) {
            Some(placed) => placed,
            None => placed.map_err(|refusal| explain(order, &refusal, &machine, &map))?,
        };
        if map.kind != SlotKind::Os && state::kept_slot_map()?.as_ref() != Some(&map) {
            lock.keep_slot_map(&map)?;
        }
        let cpuset = node
            .cpuset_of(&order.id, current.record.as_ref())
            .context("no cpuset hierarchy")?;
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
        record.mom = order.is_moms().then(|| node.mom.home.clone());
        let siblings = others
            .iter()
            .filter_map(|other| other.record.as_ref())
            .filter(|other| other.uid == record.uid);
        let taken: Vec<_> = siblings.filter_map(|other| other.oom_score_adj).collect();
        record.oom_score_adj = Some(placement::oom_score_adj(
            &machine,
            record.layout.promised(),
            &taken,
        ));
        record.oom_kills_before = oom::kill_count();
        if let Some(same_run) = current.record.as_ref().filter(|_| !order.is_moms()) {
            (record.leader, record.mom) = (same_run.leader, same_run.mom.clone());
            record.oom_score_adj = same_run.oom_score_adj.or(record.oom_score_adj);
            record.oom_kills_before = same_run.oom_kills_before.or(record.oom_kills_before);
        }

        // The record comes first, so that a cpuset without one is never ours half made.
        lock.write_record(&order.id, &record)?;
        *claimed = Run::Recorded(record.created);
        state::clear_missing(&order.id)?;
        cpuset.establish(&record.extent())?;
        for (index, mems) in &widened {
            memory::widen(&lock, &others[*index], mems)?;
        }
        let widened = widened
            .iter()
            .map(|(index, _)| others[*index].id.clone())
            .collect();
        return Ok(Claim {
            record,
            cpuset,
            why,
            widened,
        });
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
            Policy {
                mode: Mode::Align,
                may_deviate: true,
                ..policy
            },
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
            align(&Machine {
                usable: machine.usable.intersection(&record.layout.cpus),
                ..machine.clone()
            })
            .ok()
        });
    stayed.map_or_else(|| align(machine), Ok)
}

fn explain(order: &Order, refusal: &Refusal, machine: &Machine, map: &SlotMap) -> anyhow::Error {
    let (count, wanted, host) = (
        map.usable_units(machine).count(),
        order.request.slots.len(),
        &order.host,
    );
    let free = if let Refusal::TooFew { free, .. } = refusal {
        *free
    } else {
        count
    };
    match refusal {
        Refusal::NoSuchCpu(_) | Refusal::TooFew { .. } if order.openpbs_run.is_some() => Lasting::Placement.mark(Blame::Node.error(
            format!("it needs {wanted} {}, but only {free} of {host}'s {count} are free", map.noun()),
            format!(
                "wait for other jobs to end, or qmgr -c 'set node {host} resources_available.ncpus = {count}'"
            ),
        )),
        Refusal::NoSlots => Lasting::No.mark(refusal.explain(host, machine, map)),
        _ => Lasting::Placement.mark(refusal.explain(host, machine, map)),
    }
}

/// An admin's second `create` leaves a job where it is.
fn repeated(order: &Order, current: &Resident, map: &SlotMap) -> Option<Placed> {
    let cpuset = current
        .cpuset
        .as_ref()
        .filter(|_| matches!(order.caller, Caller::Admin))?;
    let layout = match &current.record {
        Some(record) => Some(record.layout.clone()).filter(|_| {
            record.slots == order.request.slots && record.cgroup.is_some() && !record.stuck
        })?,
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
    Some(Placed {
        layout,
        why: "where it already was".to_owned(),
        widened: Vec::new(),
    })
}

/// Jobs without a record get their slots from the server's answers.
fn holders(
    others: &[Resident],
    alive: Option<&BTreeMap<JobId, Job>>,
    host: &str,
    map: &SlotMap,
) -> Result<Vec<Holder>> {
    let holder = |other: &Resident| {
        let job = alive
            .and_then(|alive| alive.get(&other.id))
            .filter(|_| other.record.is_none());
        let Some((job, host)) = job.and_then(|job| Some((job, job.exec_host.host(host).ok()?)))
        else {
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
    earlier
        .cpuset
        .as_ref()
        .is_some_and(|cpuset| match &earlier.record {
            Some(record) if record.cgroup.is_some() => record.made_by_mom,
            _ => leader.map_or(!earlier.is_ready(), |leader| cpuset.contains(leader.pid)),
        })
}

/// Such a mom's cpuset for a job whose prologue is still to come. It will be rewritten, and so holds nothing.
fn has_yet_to_start(node: &Node, other: &Resident) -> bool {
    let is_unknown = other.cpuset.is_some() && other.record.is_none() && !other.is_ready();
    is_unknown
        && (other.processes().is_ok_and(|pids| pids.is_empty()) || has_only_moms_fork(node, other))
}

/// The mom has moved its fork in, which is still root's and so runs the prologue.
pub fn has_only_moms_fork(node: &Node, job: &Resident) -> bool {
    let (pids, mom) = (job.processes().unwrap_or_default(), node.mom.executable());
    pids.iter()
        .any(|&pid| mom.is_some() && process::executable(pid) == mom)
        && pids
            .iter()
            .all(|&pid| process::real_uid(pid).is_none_or(|uid| uid == 0))
}
