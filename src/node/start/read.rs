//! Reads everything that `plan.rs` needs in order to place a job. Nothing here changes a job or a
//! cgroup.

use anyhow::Result;
use cpusetctl_linux::sets::Gpus;
use cpusetctl_place::{Holder, MemoryNodes};

use super::{
    JobRequest, Origin,
    gpus::NodesGpus,
    plan::{Neighbour, Snapshot},
    request::Purpose,
};
use crate::{
    LocalJob, Node, Part, Phase, RunId,
    cgroup::{Controller, CpusAndMems},
    controllers::{self, Controllers},
    holding,
    machine::SlotMap,
    memory::{fence, limit},
    ownership,
    reap::Survivors,
    sys::{oom, process},
};

/// The caller holds the lock. `all` are the node's jobs, and `available` is the CPUs and memory
/// nodes of the parent. `survivors` is `None` until this start has asked the server about the other
/// jobs.
pub fn snapshot(
    node: &Node,
    request: &JobRequest,
    purpose: &Purpose,
    all: Vec<LocalJob>,
    available: &CpusAndMems,
    survivors: Option<&Survivors>,
) -> Result<Snapshot> {
    let job = node.get(&request.id)?;
    let others = neighbours_of(node, all, &job, purpose);
    let mut machine = node.store.machine()?;
    machine.restrict(&available.cpus, &available.mems);
    let map = node.slot_map(&machine, !others.is_empty() || job.run != RunId::Absent)?;

    let (controllers, hides_gpus) = match purpose {
        Purpose::NewRun { origin, rules, .. } => {
            let chosen = controllers::choose(node, *rules, *origin != Origin::ByHand)?;
            let hides_gpus = chosen.given.contains(&Controller::Devices);
            (chosen, hides_gpus)
        }
        Purpose::SameRun { .. } => {
            let hid_so_far = job
                .record
                .as_ref()
                .is_some_and(|it| it.placement.hides_gpus);
            (Controllers::default(), hid_so_far)
        }
    };
    let gpus = hides_gpus.then(|| gpus(node, &others)).transpose()?;
    let other_memory = match request.grant.policy.mems {
        MemoryNodes::Local => fence::memory_beyond_requests(&machine, others.iter())?,
        MemoryNodes::All => Default::default(),
    };

    let mut neighbours = Vec::new();
    for other in others {
        let part = survivors.and_then(|survivors| survivors.get(&other.id));
        let holder = holder(node, &other, part, &map)?;
        neighbours.push(Neighbour { job: other, holder });
    }
    // Listing the mom's files takes time. The list is of no use when the mom starts a job on an
    // empty node.
    let needs_moms_jobs = !neighbours.is_empty() || !purpose.is_moms_new_run();
    let counts_own_kills = controllers.given.contains(&Controller::Memory);
    Ok(Snapshot {
        capacity: limit::for_all_jobs(&machine, controllers.rules)?,
        limits: job.read_limits()?,
        cgroup: node
            .cgroup_for(&job.id, job.record.as_ref())?
            .name()
            .to_owned(),
        moms_jobs: needs_moms_jobs
            .then(|| node.mom.home().job_files())
            .flatten(),
        mom_home: node.mom.home().path.clone(),
        has_summary: node.settings.job_summary,
        has_reaped: survivors.is_some(),
        now: process::uptime(),
        time: process::now(),
        oom_kills: (!counts_own_kills).then(oom::kill_count).flatten(),
        machine,
        other_memory,
        map,
        job,
        controllers,
        neighbours,
        // Torque and the driver don't know our own numbering, so it holds only for a job with hidden GPUs.
        gpu_details: (node
            .inventory
            .get()
            .filter(|it| hides_gpus || !it.is_renumbered))
        .map(|inventory| inventory.gpus.clone())
        .unwrap_or_default(),
        gpus,
    })
}

/// The neighbours: the other jobs whose CPUs `job` has to keep clear of.
fn neighbours_of(
    node: &Node,
    mut all: Vec<LocalJob>,
    job: &LocalJob,
    purpose: &Purpose,
) -> Vec<LocalJob> {
    all.retain(|other| other.id != job.id && !purpose.will_move(&other.id));
    let mom_makes_cgroups = match purpose {
        Purpose::NewRun { made_by_mom, .. } => *made_by_mom,
        Purpose::SameRun { .. } => job.record.as_ref().is_some_and(|it| it.run.made_by_mom),
    };
    // A cgroup that the mom has just made for another job has whatever CPUs the mom chose. That
    // job's own prologue will replace them, so they don't count as taken.
    all.retain(|other| !(mom_makes_cgroups && awaits_its_prologue(node, other)));
    all
}

/// Whether the mom has made this job's cgroup, but our prologue hasn't placed the job yet.
fn awaits_its_prologue(node: &Node, job: &LocalJob) -> bool {
    let is_new_to_us =
        job.cgroup.is_some() && job.phase() == Phase::Unrecorded && job.ticket.is_none();
    let is_empty = || job.read_processes().is_ok_and(|pids| pids.is_empty());
    is_new_to_us && (is_empty() || ownership::has_only_moms_fork(node.mom.home(), job))
}

fn gpus(node: &Node, others: &[LocalJob]) -> Result<NodesGpus> {
    let mut unrecorded = Gpus::default();
    for other in others.iter().filter(|other| other.record.is_none()) {
        let open = node.gpus_by_kernel(other.cgroup.as_ref())?;
        unrecorded = unrecorded.union(&open.unwrap_or_default());
    }
    Ok(NodesGpus {
        inventory: node.gpus()?.clone(),
        unrecorded,
    })
}

/// What a neighbour keeps from the new job. If the neighbour has lost its record, its slots are
/// taken from `part`, which is what the server shows for it.
fn holder(node: &Node, job: &LocalJob, part: Option<&Part>, map: &SlotMap) -> Result<Holder> {
    let Some(part) = part.filter(|_| job.phase() == Phase::Unrecorded) else {
        return node.holder(job);
    };
    let record = holding::rebuilt_record(part, job.read_limits()?, map, process::uptime());
    node.holder(&LocalJob {
        record: Some(record),
        ..job.clone()
    })
}

/// Whether the cgroup that a start has `found` was made by the mom for this run. Torque, when it is
/// built with cgroups, makes a job's cgroup before the prologue. On the job's first node it has
/// also moved the leader into that cgroup by then.
pub fn is_made_by_mom(node: &Node, origin: Origin, found: &LocalJob) -> bool {
    if origin == Origin::ByHand {
        return found.record.as_ref().is_some_and(|it| it.run.made_by_mom);
    }
    let can_be_shared = node
        .cgroups
        .as_ref()
        .is_some_and(|it| it.has_separate_controllers());
    let mom_may_have = can_be_shared && node.mom.behaviour().may_make_cgroups;
    let Some(cgroup) = found.cgroup.as_ref().filter(|_| mom_may_have) else {
        return false;
    };
    match (&found.record, origin.leader()) {
        (Some(record), _) if record.placement.cgroup.is_some() => record.run.made_by_mom,
        (_, Some(leader)) => cgroup.contains(leader.pid),
        // A sister has no leader to go by. But if the cgroup were left from an earlier run of ours,
        // that run's ticket would have shown it. Torque's prologue, in `cpusetctl-moms`, removes such
        // a cgroup before it calls `Node::start`.
        (_, None) => true,
    }
}
