//! Decides where a job goes, and whether the server has to be asked about other jobs first.
//! `plan_start` is the main function. This file does no I/O.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    sets::{Gpus, Mems},
    text::counted,
};
use cpusetctl_place as placement;
use cpusetctl_place::{Holder, Layout, Placed, Refusal, Request};

use super::{
    gpus::{self, NodesGpus},
    request::{JobRequest, Move, Origin, Purpose},
};
use crate::{
    Basis, LocalJob, MomsJobs, Phase, RunId,
    cgroup::{Limits, MemoryLimit},
    controllers::Controllers,
    holding,
    machine::{Machine, SlotMap, gpu::Gpu},
    memory::limit,
    reap::plan::{Candidate, Suspect, suspects},
    store::{Placement, Record, Run},
};

/// The node, as read under the lock.
pub struct Snapshot {
    /// The machine, cut down to the CPUs and memory nodes of the parent.
    pub machine: Machine,
    /// For each NUMA node, the bytes in use that no neighbour's request accounts for. This is read
    /// only with `mems = "local"`, to choose the fence.
    pub other_memory: BTreeMap<u32, u64>,
    pub map: SlotMap,
    /// The job that is being placed, as it is on the node now.
    pub job: LocalJob,
    /// What that job's cgroup has now. Empty if the job has no cgroup yet.
    pub limits: Limits,
    /// The path of the job's cgroup, which need not exist yet.
    pub cgroup: PathBuf,
    /// The controllers that a new run gets. A run that is already here keeps the controllers in its
    /// record.
    pub controllers: Controllers,
    /// The setting `job_summary`.
    pub has_summary: bool,
    /// The bytes that all jobs together may have. For a run that is already here, all the node's memory.
    pub capacity: u64,
    /// The other jobs on the node, except for any whose CPUs count as free.
    pub neighbours: Vec<Neighbour>,
    /// The jobs that the mom has. `None` if that list is unreadable or not needed.
    pub moms_jobs: Option<MomsJobs>,
    pub mom_home: PathBuf,
    /// This start has already asked the server about its neighbours, and has reaped the dead ones.
    pub has_reaped: bool,
    /// Nanoseconds since boot.
    pub now: u64,
    /// Seconds since 1970.
    pub time: u64,
    /// How many processes the kernel has killed for memory on this host since boot. `None` if the
    /// job gets a memory cgroup, which has its own count.
    pub oom_kills: Option<u64>,
    /// The node's GPUs. They are read only for a job with `hide_gpus`.
    pub gpus: Option<NodesGpus>,
    /// What the number of each GPU stands for, as far as that is known.
    pub gpu_details: BTreeMap<u32, Gpu>,
}

pub struct Neighbour {
    pub job: LocalJob,
    pub holder: Holder,
}

#[derive(Debug)]
pub enum Plan {
    /// Do nothing. Either the run that was to be relocated is gone or in the wrong phase, or
    /// another call has already placed the job that was restarted from a checkpoint.
    Abandon,
    /// These jobs may be dead. Release the lock, reap the dead ones, and plan again.
    Reap(Vec<Suspect>),
    /// Write this record, and make the job's cgroup match it.
    Place {
        record: Box<Record>,
        /// The reason for the layout.
        why: String,
    },
}

/// Whether `cpusetctl create` has found the job in use, so that the job has to be kept and not
/// replaced. It is an error to ask for other slots while the job has processes.
pub fn is_in_use(request: &JobRequest, job: &LocalJob, has_processes: bool) -> Result<bool> {
    if let Some(record) = job.record.as_ref().filter(|_| has_processes)
        && (record.placement.slots != request.grant.request.slots || job.phase() == Phase::Stuck)
    {
        return Err(ErrorKind::Input.error(
            format!("it has processes here already, on slots {}", record.placement.slots),
            "give those slots, or requeue the job with others; cpusetctl reconcile --move gives it those that the server shows",
        ));
    }
    Ok(has_processes || job.ticket.is_some())
}

/// Chooses the job's memory limit, GPUs and CPUs. An error says why the job can't be placed.
pub fn plan_start(snapshot: &Snapshot, request: &JobRequest, purpose: &Purpose) -> Result<Plan> {
    if must_abandon(purpose, &snapshot.job) {
        return Ok(Plan::Abandon);
    }
    let memory_limit = match purpose {
        Purpose::NewRun { .. } => limit::for_new_run(
            &request.grant,
            snapshot.controllers.rules,
            snapshot.capacity,
            snapshot.map.usable_units(&snapshot.machine).count(),
            &request.host,
        )?,
        Purpose::SameRun { .. } => limit_for_same_run(snapshot, request, purpose),
    };
    // A failure to place the job is not reported yet, since reaping a neighbour may make room.
    let best = gpus::choices(snapshot, request, purpose)
        .map(|choices| place_near_gpus(snapshot, request, purpose, memory_limit, choices));
    if !snapshot.has_reaped {
        let is_crowded = matches!(best, Err(_) | Ok((_, Err(Refusal::TooFew { .. }))));
        let suspects = neighbours_to_ask_about(snapshot, request, purpose, is_crowded);
        if !suspects.is_empty() {
            return Ok(Plan::Reap(suspects));
        }
    }
    let (gpus, placed) = best?;
    let Placed { layout, why } = match layout_to_keep(snapshot, request, purpose) {
        Some(layout) => Placed {
            layout,
            why: "where it already was".to_owned(),
        },
        None => placed.map_err(|refusal| explain(&refusal, snapshot, request))?,
    };
    let mut gpu_details = snapshot.gpu_details.clone();
    gpu_details.retain(|&number, _| gpus.as_ref().is_some_and(|own| own.contains(number)));
    let placement = Placement {
        memory_limit,
        gpus,
        gpu_details,
        ..describe_placement(snapshot, request, purpose, layout)
    };
    let mut record = Box::new(Record::of(
        describe_run(snapshot, request, purpose),
        placement,
    ));
    if let Some(before) = record_being_replaced(snapshot, purpose) {
        (record.memory_sampled, record.remote_share) = (before.memory_sampled, before.remote_share);
        record.gpu_usage = before.gpu_usage;
    }
    Ok(Plan::Place { record, why })
}

/// The record that a relocation replaces. `None` for a new run, and for a job that runs without a
/// record.
pub fn record_being_replaced<'a>(snapshot: &'a Snapshot, purpose: &Purpose) -> Option<&'a Record> {
    snapshot
        .job
        .record
        .as_ref()
        .filter(|_| purpose.is_same_run())
}

/// Whether the job may have its ticket. `placed` is the record that this call has written, and
/// `job` is how the job looks now. Another call can have ended or moved the job in between.
pub fn may_issue_ticket(placed: &Record, job: &LocalJob) -> bool {
    let is_where_placed = job.record.as_ref().is_some_and(|record| {
        record.placement.layout.cpus == placed.placement.layout.cpus
            && record.placement.layout.units == placed.placement.layout.units
    });
    is_where_placed && job.cgroup.is_some() && !job.phase().is_over()
}

/// Whether the user has another job on this node. The new job then needs its own directory for the
/// sockets of tmux and screen (`store/sockets.rs`). A job that is over doesn't count, since its
/// tmux or screen is dead.
pub fn has_another_job(snapshot: &Snapshot, uid: u32) -> bool {
    let mut others = snapshot.neighbours.iter().map(|other| &other.job);
    others.any(|job| job.uid() == Some(uid) && !job.phase().is_over())
}

fn must_abandon(purpose: &Purpose, job: &LocalJob) -> bool {
    match purpose {
        Purpose::NewRun { origin, .. } => *origin == Origin::Checkpoint && job.run != RunId::Absent,
        Purpose::SameRun { run, .. } if job.run != *run => true,
        Purpose::SameRun { cause, .. } => match cause {
            Move::ResumeOrResize => job.phase().is_over(),
            Move::Repair { .. } => !job.phase().is_settled(),
            Move::ByHand => false,
        },
    }
}

/// The memory limit after a relocation. A run that has no limit gets none. A run that has a limit
/// keeps it, except on a resume or a resize. The limit is then worked out anew from the job's share,
/// if that share is stated and fits.
///
/// The new limit disregards `reserved_memory`, which an admin may have raised since the start: the
/// job would be killed for memory that it was given. A resize only takes resources away, so a higher
/// limit can only come from that disregard, and is not applied.
fn limit_for_same_run(
    snapshot: &Snapshot,
    request: &JobRequest,
    purpose: &Purpose,
) -> Option<MemoryLimit> {
    let so_far = record_being_replaced(snapshot, purpose)?
        .placement
        .memory_limit?;
    let share = request
        .grant
        .share
        .as_ref()
        .ok()
        .filter(|_| purpose.is_resume());
    let may_swap = so_far.allows_any_swap();
    let of_share = |&share| limit::of_request(share, may_swap, snapshot.capacity, &request.host);
    let resized = share.and_then(|share| of_share(share).ok()?);
    Some(
        resized
            .filter(|new| new.bytes <= so_far.bytes)
            .unwrap_or(so_far),
    )
}

/// Places the job once for each set of GPUs in `choices`. Returns the set whose GPUs come nearest
/// to the job's CPUs, with that placement. On a tie the first set wins.
fn place_near_gpus(
    snapshot: &Snapshot,
    request: &JobRequest,
    purpose: &Purpose,
    limit: Option<MemoryLimit>,
    choices: Vec<Option<Gpus>>,
) -> (Option<Gpus>, Result<Placed, Refusal>) {
    let attempt = |gpus: Option<Gpus>| {
        let known = snapshot.gpus.as_ref().zip(gpus.as_ref());
        // If the server has chosen NUMA nodes for the job, its choice comes before the GPUs' nodes.
        let near = match known {
            Some((node, gpus)) if request.grant.request.near.is_empty() => {
                node.inventory.nodes_of(gpus)
            }
            _ => request.grant.request.near.clone(),
        };
        let placed = place(snapshot, request, purpose, limit, near);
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
        .min_by_key(|(distance, (_, placed))| (placed.is_err(), *distance));
    best.expect("there is always a choice").1
}

/// Chooses the job's CPUs and memory nodes. The NUMA nodes in `near` are preferred.
fn place(
    snapshot: &Snapshot,
    request: &JobRequest,
    purpose: &Purpose,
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
    // A resumed job keeps its memory nodes. If those are only some of the machine's, the job's new
    // CPUs should be near them.
    let is_fence =
        |mems: &&Mems| (machine.nodes.iter()).any(|it| it.usable && !mems.contains(it.id));
    let fence = mems_to_keep(snapshot, purpose).filter(is_fence);
    let wanted = Request {
        memory: limit.map_or(grant.request.memory, |limit| limit.bytes),
        near: fence.filter(|_| near.is_empty()).cloned().unwrap_or(near),
        ..grant.request.clone()
    };
    let place_on = |machine: &Machine| {
        let mut placed = placement::place(machine, &snapshot.map, grant.policy, &wanted, &holders)?;
        if let Some(mems) = mems_to_keep(snapshot, purpose) {
            placed.layout.mems = mems.clone();
        }
        Ok(placed)
    };
    // If the server has granted only a count, a running job first tries to stay on its present
    // CPUs. Its memory is near those.
    if let Some(record) = record_being_replaced(snapshot, purpose)
        && grant.basis != Basis::Slots
        && !grant.request.exclusive
    {
        let present = snapshot.map.whole_units(&record.placement.layout.cpus);
        let usable = machine.usable.intersection(&present);
        if let Ok(placed) = place_on(&Machine {
            usable,
            ..machine.clone()
        }) {
            return Ok(placed);
        }
    }
    place_on(&machine)
}

/// A job that is resumed or resized keeps its memory nodes. If they changed, the kernel would
/// rewrite the NUMA policies of the job's processes. The change can also block for as long as one
/// of those processes waits for a disk.
fn mems_to_keep<'a>(snapshot: &'a Snapshot, purpose: &Purpose) -> Option<&'a Mems> {
    Some(&snapshot.limits.mems).filter(|mems| purpose.is_resume() && !mems.is_empty())
}

/// The suspects among the neighbours. If the server has granted the new job a neighbour's slots,
/// that neighbour must be suspended or dead. If the new job doesn't fit at all (`is_crowded`), any
/// neighbour may be dead.
fn neighbours_to_ask_about(
    snapshot: &Snapshot,
    request: &JobRequest,
    purpose: &Purpose,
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
        purpose.is_moms_new_run(),
    )
}

/// The job's present layout, if an admin has repeated `cpusetctl create` with the same slots. The
/// job then stays where it is.
fn layout_to_keep(snapshot: &Snapshot, request: &JobRequest, purpose: &Purpose) -> Option<Layout> {
    let (job, slots) = (&snapshot.job, &request.grant.request.slots);
    if !purpose.is_by_hand() || job.cgroup.is_none() {
        return None;
    }
    if let Some(record) = &job.record {
        let is_reusable = record.placement.cgroup.is_some() && job.phase() != Phase::Stuck;
        return (is_reusable && record.placement.slots == *slots)
            .then(|| record.placement.layout.clone());
    }
    // The job's record is lost. If the job has a ticket, we have placed it, so its cgroup has the
    // layout.
    let Limits { cpus, mems, .. } = snapshot.limits.clone();
    let units = holding::pair_up(slots, &cpus, &snapshot.map);
    (job.ticket.is_some() && !units.is_empty()).then(|| Layout {
        cpus,
        mems,
        units,
        memory: BTreeMap::new(),
    })
}

/// The part of the job's new record that describes the run.
fn describe_run(snapshot: &Snapshot, request: &JobRequest, purpose: &Purpose) -> Run {
    let new = Run {
        user: request.user.clone(),
        uid: Some(request.uid),
        host: request.host.clone(),
        began: snapshot.now,
        started: Some(snapshot.time),
        oom_kills_before: snapshot.oom_kills,
        description: request.description.clone(),
        ..Run::default()
    };
    match (purpose, record_being_replaced(snapshot, purpose)) {
        (
            Purpose::NewRun {
                origin,
                made_by_mom,
                ..
            },
            _,
        ) => Run {
            leader: origin.leader(),
            mom: (*origin != Origin::ByHand).then(|| snapshot.mom_home.clone()),
            made_by_mom: *made_by_mom,
            controllers: snapshot.controllers.given.clone(),
            has_summary: Some(snapshot.has_summary),
            max_processes: snapshot.controllers.max_processes,
            ..new
        },
        // A relocation keeps the record's `Run`, except for the four fields below. The record of a
        // job that has run unconfined can lack those.
        (_, Some(record)) => Run {
            user: new.user,
            uid: new.uid,
            host: new.host,
            oom_kills_before: record.run.oom_kills_before.or(new.oom_kills_before),
            ..record.run.clone()
        },
        (_, None) if purpose.is_by_hand() => new,
        (_, None) => Run {
            was_already_running: true,
            started: None,
            ..new
        },
    }
}

/// The part of the job's new record that describes its place. The caller adds the memory limit and
/// the GPUs.
fn describe_placement(
    snapshot: &Snapshot,
    request: &JobRequest,
    purpose: &Purpose,
    layout: Layout,
) -> Placement {
    let (grant, same_run) = (&request.grant, record_being_replaced(snapshot, purpose));
    let (slots, run_count) = match grant.basis {
        Basis::Slots => (grant.request.slots.clone(), None),
        Basis::Count { run_count } => (Default::default(), Some(run_count)),
    };
    let mom_had_it = snapshot
        .job
        .record
        .as_ref()
        .is_some_and(|it| it.placement.mom_had_it);
    let mom_has_it = snapshot
        .moms_jobs
        .as_ref()
        .is_some_and(|jobs| jobs.include(&request.id));
    Placement {
        since: snapshot.now,
        slots,
        run_count: run_count.max(same_run.and_then(|it| it.placement.run_count)),
        exclusive: grant.request.exclusive,
        holds_no_cpus: grant.holds_no_cpus,
        mom_had_it: purpose.is_moms_new_run() || mom_had_it || mom_has_it,
        published: grant.policy.may_deviate,
        cgroup: Some(snapshot.cgroup.clone()),
        hides_gpus: snapshot.gpus.is_some(),
        extra_held_seconds: same_run.and_then(|it| extra_held_seconds(it, &layout, snapshot.now)),
        layout,
        memory_limit: None,
        gpus: None,
        gpu_details: BTreeMap::new(),
    }
}

/// The history works out the CPU time that a job has held as its walltime times its last number of
/// CPUs. This is the correction for a job that was resized. For example, a job that gives up two
/// CPUs after 60 s has held 120 s more.
fn extra_held_seconds(before: &Record, after: &Layout, now: u64) -> Option<f64> {
    let given_up = before.placement.layout.cpus.len() as f64 - after.cpus.len() as f64;
    if given_up == 0.0 {
        return before.placement.extra_held_seconds;
    }
    let seconds = now.saturating_sub(before.run.began) as f64 / 1e9;
    Some(before.placement.extra_held_seconds.unwrap_or(0.0) + given_up * seconds)
}

/// Turns a refusal into an error for the admin, with its cure.
fn explain(refusal: &Refusal, snapshot: &Snapshot, request: &JobRequest) -> anyhow::Error {
    let (machine, map, host) = (&snapshot.machine, &snapshot.map, &request.host);
    let (count, wanted) = (
        map.usable_units(machine).count(),
        request.grant.request.slots.len(),
    );
    let too_few = |free| {
        ErrorKind::Node.error(
            format!("it needs {}, but only {free} of {host}'s {count} are free", counted(wanted, map.noun())),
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
