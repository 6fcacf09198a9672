//! Decides a start: what becomes of an earlier run, whom to ask the server about, and where the job
//! goes. Pure.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;

use super::{
    gpus::{self, NodesGpus},
    request::{Reason, StartRequest},
};
use crate::{
    cgroup::{Limits, MemoryLimit},
    lifecycle::{
        Basis, LocalJob, Phase, RunId,
        controllers::Offer,
        holding,
        memory::limit,
        reap::plan::{Candidate, Suspect, suspects},
    },
    machine::{Machine, SlotMap},
    pbs::MomsJobs,
    placement::{self, Holder, Layout, Placed, Refusal, Request},
    problem::{ErrorKind, NodeFault},
    sets::{Gpus, Mems},
    store::Record,
};

/// What a start does about whatever it finds under its job's id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Existing {
    /// Nothing uses it, so a start that fails takes it away.
    Replace,
    /// It is an earlier run: kill its processes, and then replace it.
    KillFirst,
    /// It is in use, and has to outlive a start that fails.
    Keep,
}

/// The node, as read under the lock.
pub struct Snapshot {
    /// Only the part that jobs may use.
    pub machine: Machine,
    /// By NUMA node, the bytes that are in use and that no neighbour's request covers. Read only
    /// where a fence has to be sized.
    pub other_memory: BTreeMap<u32, u64>,
    pub map: SlotMap,
    /// What is here of the job itself.
    pub job: LocalJob,
    /// Those of its cgroup; empty without one.
    pub limits: Limits,
    /// Where its cgroup is or goes.
    pub cgroup: PathBuf,
    pub made_by_mom: bool,
    /// `None` for a run that is here already, and keeps the controllers that it has.
    pub offer: Option<Offer>,
    /// The bytes that all jobs together may have.
    pub capacity: u64,
    /// The other jobs, less those that the request ignores.
    pub neighbours: Vec<Neighbour>,
    /// `None` if there is no telling.
    pub moms_jobs: Option<MomsJobs>,
    pub mom_home: PathBuf,
    /// This start has already asked the server about its neighbours, and reaped the dead.
    pub has_reaped: bool,
    /// Nanoseconds since boot.
    pub now: u64,
    /// Seconds since 1970.
    pub time: u64,
    /// How many processes the kernel has killed for memory since boot, unless it counts them by job.
    pub oom_kills: Option<u64>,
    /// `None` if none are to be hidden from the job.
    pub gpus: Option<NodesGpus>,
}

pub struct Neighbour {
    pub job: LocalJob,
    pub holder: Holder,
}

#[derive(Debug)]
pub enum Plan {
    /// The run that was to be placed anew is gone or ending. Do nothing.
    Abandon,
    /// These jobs may be dead. Let go of the lock, reap those that are, and plan again.
    Reap(Vec<Suspect>),
    Place(Box<Decision>),
}

#[derive(Debug)]
pub struct Decision {
    pub record: Record,
    /// The reason for the layout.
    pub why: String,
}

pub fn plan_for_existing(
    request: &StartRequest,
    job: &LocalJob,
    has_processes: bool,
) -> Result<Existing> {
    match (&request.reason, &job.record) {
        (Reason::NewRun { .. } | Reason::Restart, _) if job.run == RunId::Absent => Ok(Existing::Replace),
        (Reason::NewRun { .. }, _) => Ok(Existing::KillFirst),
        (Reason::Restart | Reason::Resume { .. } | Reason::Relocate { .. }, _) => Ok(Existing::Keep),
        (Reason::ByHand, Some(record))
            if has_processes && (record.placement.slots != request.grant.request.slots || job.phase() == Phase::Stuck) =>
        {
            Err(ErrorKind::Input.error(
                format!("it has processes here already, on slots {}", record.placement.slots),
                "give those slots, or requeue the job with others; cpusetctl reconcile --move gives it those that the server shows",
            ))
        }
        (Reason::ByHand, _) if has_processes || job.ticket.is_some() => Ok(Existing::Keep),
        (Reason::ByHand, _) => Ok(Existing::Replace),
    }
}

/// An error is why the job can't be placed.
pub fn plan_start(snapshot: &Snapshot, request: &StartRequest) -> Result<Plan> {
    if is_its_run_gone(&request.reason, &snapshot.job) {
        return Ok(Plan::Abandon);
    }
    let memory_limit = memory_limit(snapshot, request)?;
    let best = gpus::choices(snapshot, request)
        .map(|choices| place_near_gpus(snapshot, request, memory_limit, choices));
    if !snapshot.has_reaped {
        let is_crowded = matches!(best, Err(_) | Ok((_, Err(Refusal::TooFew { .. }))));
        let suspects = neighbours_to_ask_about(snapshot, request, is_crowded);
        if !suspects.is_empty() {
            return Ok(Plan::Reap(suspects));
        }
    }
    let (gpus, placed) = best?;
    let Placed { layout, why } = match layout_to_keep(snapshot, request) {
        Some(layout) => Placed {
            layout,
            why: "where it already was".to_owned(),
        },
        None => placed.map_err(|refusal| explain(&refusal, snapshot, request))?,
    };
    let mut record = new_record(snapshot, request, layout);
    record.placement.memory_limit = memory_limit;
    record.placement.gpus = gpus;
    record.placement.hides_gpus = snapshot.gpus.is_some();
    Ok(Plan::Place(Box::new(Decision { record, why })))
}

/// Whether the job that was placed as in `placed` may have its ticket. The lock was let go in
/// between, so it can have been ended, or placed elsewhere by another call.
pub fn may_admit(placed: &Record, job: &LocalJob) -> bool {
    let is_where_placed = job.record.as_ref().is_some_and(|record| {
        record.placement.layout.cpus == placed.placement.layout.cpus
            && record.placement.layout.units == placed.placement.layout.units
    });
    is_where_placed && job.cgroup.is_some() && !job.phase().is_over()
}

/// Whether the user has a job here besides the one that is starting. A job that is over doesn't
/// count, since no tmux or screen of it is left to connect to.
pub fn has_another_job(snapshot: &Snapshot, uid: u32) -> bool {
    let mut others = snapshot.neighbours.iter().map(|other| &other.job);
    others.any(|job| job.uid() == Some(uid) && !job.phase().is_over())
}

fn is_its_run_gone(reason: &Reason, job: &LocalJob) -> bool {
    match reason {
        Reason::NewRun { .. } | Reason::ByHand => false,
        Reason::Restart => job.run != RunId::Absent,
        Reason::Resume { run } => job.run != *run || job.phase().is_over(),
        Reason::Relocate { run, .. } => job.run != *run || !job.phase().is_settled(),
    }
}

/// A run that is here already gets none if it has none, and keeps its own unless it is resized.
fn memory_limit(snapshot: &Snapshot, request: &StartRequest) -> Result<Option<MemoryLimit>> {
    let (grant, capacity) = (&request.grant, snapshot.capacity);
    let Some(Offer { rules, .. }) = &snapshot.offer else {
        let so_far = snapshot
            .job
            .record
            .as_ref()
            .and_then(|record| record.placement.memory_limit);
        let share = grant
            .share
            .as_ref()
            .ok()
            .filter(|_| matches!(request.reason, Reason::Resume { .. }));
        let resized =
            share.and_then(|&share| limit::of_request(share, capacity, &request.host).ok()?);
        return Ok(so_far.map(|so_far| resized.unwrap_or(so_far)));
    };
    if !rules.limits {
        return Ok(None);
    }
    let share = grant.share.as_ref().map_err(|unknown| unknown.explain())?;
    let all_cpus = snapshot.map.usable_units(&snapshot.machine).count();
    let cpus = if grant.holds_no_cpus {
        1
    } else if grant.request.exclusive {
        all_cpus
    } else {
        grant.request.slots.len()
    };
    let requested = limit::of_request(*share, capacity, &request.host)?;
    Ok(requested.or_else(|| limit::by_default(rules.default, capacity, cpus, all_cpus)))
}

/// Of the sets of GPUs that it can get, the first with which it comes nearest to them.
fn place_near_gpus(
    snapshot: &Snapshot,
    request: &StartRequest,
    limit: Option<MemoryLimit>,
    choices: Vec<Option<Gpus>>,
) -> (Option<Gpus>, Result<Placed, Refusal>) {
    let attempt = |gpus: Option<Gpus>| {
        let known = snapshot.gpus.as_ref().zip(gpus.as_ref());
        // The server's own choice of NUMA nodes stands.
        let near = match known {
            Some((node, gpus)) if request.grant.request.near.is_empty() => {
                node.inventory.nodes_of(gpus)
            }
            _ => request.grant.request.near.clone(),
        };
        let placed = place(snapshot, request, limit, near);
        let distance = known
            .zip(placed.as_ref().ok())
            .map(|((node, gpus), placed)| {
                gpus::distance(
                    &snapshot.machine,
                    &node.inventory,
                    gpus,
                    &placed.layout.cpus,
                )
            });
        (distance, (gpus, placed))
    };
    let best = choices
        .into_iter()
        .map(attempt)
        .min_by_key(|(distance, _)| *distance);
    best.expect("there is always a choice").1
}

fn place(
    snapshot: &Snapshot,
    request: &StartRequest,
    limit: Option<MemoryLimit>,
    near: Mems,
) -> Result<Placed, Refusal> {
    let mut machine = snapshot.machine.clone();
    machine.set_aside(&snapshot.other_memory);
    let holders: Vec<_> = snapshot
        .neighbours
        .iter()
        .map(|other| other.holder.clone())
        .collect();
    let grant = &request.grant;
    // A job that stays behind its fence needs CPUs that are near it.
    let is_fence =
        |mems: &&Mems| (machine.nodes.iter()).any(|it| it.usable && !mems.contains(it.id));
    let fence = mems_to_keep(snapshot, request).filter(is_fence);
    let wanted = Request {
        memory: limit.map_or(grant.request.memory, |limit| limit.bytes),
        near: fence.filter(|_| near.is_empty()).cloned().unwrap_or(near),
        ..grant.request.clone()
    };
    let place_on = |machine: &Machine| {
        let mut placed = placement::place(machine, &snapshot.map, grant.policy, &wanted, &holders)?;
        if let Some(mems) = mems_to_keep(snapshot, request) {
            placed.layout.mems = mems.clone();
        }
        Ok(placed)
    };
    // A running job that may have any CPUs stays on its own if it can, and so by its memory.
    if let Some(record) = &snapshot.job.record
        && !request.is_new_run()
        && grant.basis != Basis::Slots
        && !grant.request.exclusive
    {
        let usable = machine.usable.intersection(&record.placement.layout.cpus);
        if let Ok(placed) = place_on(&Machine {
            usable,
            ..machine.clone()
        }) {
            return Ok(placed);
        }
    }
    place_on(&machine)
}

/// A job that is resumed or resized keeps its memory nodes. A change would rebind its memory
/// policies, and can block in the kernel for as long as one of its processes waits for a disk.
fn mems_to_keep<'a>(snapshot: &'a Snapshot, request: &StartRequest) -> Option<&'a Mems> {
    let is_resumed = matches!(request.reason, Reason::Resume { .. });
    Some(&snapshot.limits.mems).filter(|mems| is_resumed && !mems.is_empty())
}

/// The server gives a new job what a neighbour holds only if that neighbour is suspended or dead.
fn neighbours_to_ask_about(
    snapshot: &Snapshot,
    request: &StartRequest,
    is_crowded: bool,
) -> Vec<Suspect> {
    let grant = &request.grant;
    let candidates = snapshot.neighbours.iter().map(|other| {
        let has_our_slots = grant.basis == Basis::Slots
            && other
                .holder
                .competes_with(&grant.request, &snapshot.map, grant.policy.mode);
        Candidate {
            job: &other.job,
            is_in_the_way: is_crowded || has_our_slots,
        }
    });
    suspects(
        candidates,
        snapshot.moms_jobs.as_ref(),
        request.is_new_run(),
    )
}

/// An admin's second `create` leaves a job where it is.
fn layout_to_keep(snapshot: &Snapshot, request: &StartRequest) -> Option<Layout> {
    let (job, slots) = (&snapshot.job, &request.grant.request.slots);
    if !matches!(request.reason, Reason::ByHand) || job.cgroup.is_none() {
        return None;
    }
    if let Some(record) = &job.record {
        let is_reusable = record.placement.cgroup.is_some() && job.phase() != Phase::Stuck;
        return (is_reusable && record.placement.slots == *slots)
            .then(|| record.placement.layout.clone());
    }
    // Its record is lost, but a ticket shows that we placed it.
    let Limits { cpus, mems, .. } = snapshot.limits.clone();
    let units = holding::pair_up(slots, &cpus, &snapshot.map);
    (job.ticket.is_some() && !units.is_empty()).then(|| Layout {
        cpus,
        mems,
        units,
        memory: BTreeMap::new(),
    })
}

fn new_record(snapshot: &Snapshot, request: &StartRequest, layout: Layout) -> Record {
    let grant = &request.grant;
    let mut record = Record::new(
        &request.user,
        Some(request.uid),
        &request.host,
        snapshot.now,
    );
    match grant.basis {
        Basis::Slots => record.placement.slots = grant.request.slots.clone(),
        Basis::Count { run_count } => record.placement.run_count = Some(run_count),
    }
    record.placement.exclusive = grant.request.exclusive;
    record.placement.holds_no_cpus = grant.holds_no_cpus;
    record.placement.published = grant.policy.may_deviate;
    record.placement.cgroup = Some(snapshot.cgroup.clone());
    record.run.made_by_mom = snapshot.made_by_mom;
    record.run.oom_kills_before = snapshot.oom_kills;
    record.placement.layout = layout;
    record.run.has_summary = snapshot.offer.as_ref().map(|offer| offer.has_summary);
    (record.run.description, record.run.started) =
        (request.description.clone(), Some(snapshot.time));
    record.run.controllers = match (&snapshot.offer, &snapshot.job.record) {
        (Some(offer), _) => offer.controllers.clone(),
        (None, same_run) => same_run
            .iter()
            .flat_map(|record| record.run.controllers.clone())
            .collect(),
    };
    let had_it = |same_run: &Record| same_run.placement.mom_had_it;
    let has_it = |moms_jobs: &MomsJobs| moms_jobs.include(&request.id);
    record.placement.mom_had_it = request.is_new_run()
        || snapshot.job.record.as_ref().is_some_and(had_it)
        || snapshot.moms_jobs.as_ref().is_some_and(has_it);
    if request.is_new_run() {
        record.run.leader = request.leader();
        record.run.mom = Some(snapshot.mom_home.clone());
    } else if let Some(same_run) = &snapshot.job.record {
        record.run.began = same_run.run.began;
        record.placement.run_count = record.placement.run_count.max(same_run.placement.run_count);
        record.run.leader = same_run.run.leader;
        (record.run.description, record.run.started) =
            (same_run.run.description.clone(), same_run.run.started);
        (record.run.is_late, record.memory_sampled) =
            (same_run.run.is_late, same_run.memory_sampled);
        record.run.mom = same_run.run.mom.clone();
        record.placement.extra_held_seconds = extra_held_seconds(same_run, &record, snapshot.now);
        record.run.has_summary = same_run.run.has_summary;
        record.run.oom_kills_before = same_run
            .run
            .oom_kills_before
            .or(record.run.oom_kills_before);
    }
    record
}

/// A job that gives up two CPUs after a minute has held two minutes more than its last CPUs show.
fn extra_held_seconds(before: &Record, after: &Record, now: u64) -> Option<f64> {
    let given_up =
        before.placement.layout.cpus.len() as f64 - after.placement.layout.cpus.len() as f64;
    if given_up == 0.0 {
        return before.placement.extra_held_seconds;
    }
    let seconds = now.saturating_sub(before.run.began) as f64 / 1e9;
    Some(before.placement.extra_held_seconds.unwrap_or(0.0) + given_up * seconds)
}

fn explain(refusal: &Refusal, snapshot: &Snapshot, request: &StartRequest) -> anyhow::Error {
    let (machine, map, host) = (&snapshot.machine, &snapshot.map, &request.host);
    let (count, wanted) = (
        map.usable_units(machine).count(),
        request.grant.request.slots.len(),
    );
    let too_few = |free| {
        ErrorKind::Node.error(
            format!("it needs {wanted} {}, but only {free} of {host}'s {count} are free", map.noun()),
            format!("wait for other jobs to end, or qmgr -c 'set node {host} resources_available.ncpus = {count}'"),
        )
    };
    let error = match (refusal, request.grant.basis) {
        (Refusal::NoSuchCpu(_), Basis::Count { .. }) => too_few(count),
        (Refusal::TooFew { free, .. }, Basis::Count { .. }) => too_few(*free),
        _ => refusal.explain(host, machine, map),
    };
    let fault = if *refusal == Refusal::NoSlots {
        NodeFault::NotThisNode
    } else {
        NodeFault::Placement
    };
    fault.mark(error)
}
