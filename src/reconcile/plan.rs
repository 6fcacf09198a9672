//! Decides the repairs for what an audit of this node has found. Pure.

use std::{cmp::Reverse, time::Duration};

use cpusetctl_inspect::audit::{Finding, Kind};
use cpusetctl_linux::{
    cgroup::{Limits, MemoryLimit},
    sets::{Cpus, Mems},
    sys::process::Identity,
};
use cpusetctl_node::{
    LocalJob, MomBehaviour, Phase,
    reap::plan::{Case, Verdict, judge},
    store::Record,
};
use cpusetctl_pbs::{Answer, Host, Job, JobId, JobState, Shown};
use cpusetctl_place::Policy;

use super::inspect::Inspection;

/// The stages of `reconcile`, in their order. Each stage sees the node as the stage before has left
/// it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// Restores cgroups from their records, and reaps stuck jobs. This stage works even when the
    /// server is down.
    Kernel,
    /// Reaps dead jobs, and restores lost records and tickets.
    Store,
    /// Follows altered requests for memory, and restores the rules that hide GPUs.
    Limits,
    /// Gives running jobs other CPUs or memory nodes. This stage runs only with `--move`.
    Moves,
    /// Attaches escaped processes, and publishes the layouts that the server lacks.
    AttachAndPublish,
    /// Attaches escaped processes again. A process can have forked before it was attached. An
    /// attached process also shows which job the rest of its session belongs to.
    AttachAgain,
}

pub struct Snapshot {
    pub jobs: Vec<Examined>,
    /// The comparison with the server. Empty for `Stage::Kernel`.
    pub inspection: Inspection,
    pub online_cpus: Cpus,
    /// The mom's jobs that have neither a record nor a ticket, so that the starter refuses their
    /// tasks.
    pub ticketless: Vec<Job>,
    /// The jobs that are fenced although the settings no longer ask for that, each with the memory
    /// nodes that it would get.
    pub fenced: Vec<(LocalJob, Mems)>,
    pub policy: Policy,
    pub behaviour: MomBehaviour,
}

pub struct Examined {
    pub case: Case,
    /// The limits in the job's cgroup. Empty if the job has no cgroup.
    pub limits: Limits,
    /// The mom has made the job's cgroup, and the job's prologue is still running.
    pub has_only_moms_fork: bool,
    /// The mom's own description of the job. Read only for a job without a record.
    pub moms_copy: Option<Job>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Repair {
    /// End a job that is over, for this reason.
    Reap(&'static str),
    /// Set the job's cgroup back to these limits.
    Restore(Limits),
    /// Give the job this memory limit from now on.
    Limit(MemoryLimit),
    /// Hide the GPUs that the job's record doesn't give it.
    HideGpus,
    RenewTicket,
    RebuildRecord(Job),
    /// Let the tasks of a job without a cgroup start again.
    LetPass(Job),
    /// Place the job anew. It may take CPUs from the jobs in `awaiting_move`, which are moved next.
    Move {
        job: Job,
        awaiting_move: Vec<JobId>,
    },
    /// Give the job these memory nodes, and leave its CPUs as they are.
    Unfence(Mems),
    Attach(Vec<Identity>),
    Publish(Job),
}

#[derive(Clone, Debug)]
pub struct Planned {
    /// The run that the repair is for. The repair is dropped if that run has gone by the repair's
    /// turn.
    pub job: LocalJob,
    pub repair: Repair,
    /// What the repair does, in words for the admin.
    pub detail: String,
}

pub fn plan_repairs(stage: Stage, snapshot: &Snapshot) -> Vec<Planned> {
    let (jobs, findings) = (
        snapshot.jobs.iter(),
        snapshot.inspection.audit.findings.iter(),
    );
    match stage {
        Stage::Kernel => jobs.filter_map(|job| mend_kernel(job, snapshot)).collect(),
        Stage::Store => {
            let passes = snapshot
                .ticketless
                .iter()
                .filter_map(|job| let_pass(job, snapshot));
            jobs.filter_map(|job| mend_store(job, snapshot))
                .chain(passes)
                .collect()
        }
        Stage::Limits => findings
            .filter_map(|finding| {
                follow_request(finding, snapshot).or_else(|| hide_gpus(finding, snapshot))
            })
            .collect(),
        Stage::Moves => (snapshot.fenced.iter())
            .filter_map(|(job, all)| {
                planned(job, Repair::Unfence(all.clone()), format!("mems {all}"))
            })
            .chain(moves(snapshot))
            .collect(),
        Stage::AttachAndPublish => findings
            .filter_map(|finding| attach(finding, snapshot).or_else(|| publish(finding, snapshot)))
            .collect(),
        Stage::AttachAgain => findings
            .filter_map(|finding| attach(finding, snapshot))
            .collect(),
    }
}

fn planned(job: &LocalJob, repair: Repair, detail: impl Into<String>) -> Option<Planned> {
    Some(Planned {
        job: job.clone(),
        repair,
        detail: detail.into(),
    })
}

/// Plans to set a job's cgroup back to its record, without any CPUs that are offline. A job whose
/// CPUs have since been given to another job is left to `--move`.
fn mend_kernel(examined: &Examined, snapshot: &Snapshot) -> Option<Planned> {
    let job = &examined.case.job;
    let record = match job.phase() {
        Phase::Stuck => return planned(job, Repair::Reap("it has ended"), "it has ended"),
        Phase::Running | Phase::Suspended => job.record.as_ref()?,
        _ => return None,
    };
    let wanted = Limits {
        cpus: record
            .placement
            .layout
            .cpus
            .intersection(&snapshot.online_cpus),
        ..record.limits()
    };
    let mut others = snapshot
        .jobs
        .iter()
        .filter_map(|other| other.case.job.record.as_ref());
    let is_taken = others.any(|other| {
        other.placement.since > record.placement.since
            && other.placement.layout.cpus.intersects(&wanted.cpus)
            && !may_share(record, other)
    });
    let has = &examined.limits;
    let is_limit_met = wanted
        .memory
        .is_none_or(|limit| limit.is_met_by(has.memory));
    let is_met = wanted.cpus == has.cpus && wanted.mems == has.mems && is_limit_met;
    if is_met || wanted.cpus.is_empty() || wanted.mems.is_empty() || is_taken {
        return None;
    }
    let mut detail = format!("cpus {} mems {}", wanted.cpus, wanted.mems);
    detail.extend(wanted.memory.map(|limit| format!(" memory {limit}")));
    planned(job, Repair::Restore(wanted), detail)
}

/// Plans a new memory limit if the job's request has changed. `Stage::Kernel` has already tried to
/// restore the limit in the record.
fn follow_request(finding: &Finding, snapshot: &Snapshot) -> Option<Planned> {
    let ((wanted, _), job) = (finding.memory?, snapshot.inspection.local(&finding.job));
    if wanted.is_met_by(job.record.as_ref()?.placement.memory_limit) {
        return None;
    }
    planned(
        &job,
        Repair::Limit(wanted),
        format!("memory {wanted}, since its request has changed"),
    )
}

fn hide_gpus(finding: &Finding, snapshot: &Snapshot) -> Option<Planned> {
    let ((_, open), job) = (
        finding.gpus.as_ref()?,
        snapshot.inspection.local(&finding.job),
    );
    let own = job
        .record
        .as_ref()?
        .only_gpus()
        .filter(|own| *own != open)?;
    planned(
        &job,
        Repair::HideGpus,
        format!("all GPUs but its own, \"{own}\""),
    )
}

/// Whether the server meant the two jobs to have the same CPUs.
fn may_share(one: &Record, other: &Record) -> bool {
    let shares_with_any =
        |record: &Record| record.placement.exclusive || record.state.has_lent_its_cpus();
    shares_with_any(one)
        || shares_with_any(other)
        || one.placement.slots.intersects(&other.placement.slots)
}

fn mend_store(examined: &Examined, snapshot: &Snapshot) -> Option<Planned> {
    let (case, job) = (&examined.case, &examined.case.job);
    // `reconcile` reaps a job only on the server's word. It leaves `missing_for` unknown, so the
    // grace period for a job that the mom has lost never ends.
    match (job.phase(), judge(case, Duration::MAX)) {
        // `Stage::Kernel` has just tried to reap this job.
        (Phase::Stuck, _) => None,
        (_, Verdict::Dead(reason)) => planned(job, Repair::Reap(reason), reason),
        (Phase::Starting, _) if snapshot.inspection.has_found(&job.id, Kind::Unready) => {
            planned(job, Repair::RenewTicket, "its ticket, from its record")
        }
        (Phase::Unrecorded, _) if case.is_another_moms => None,
        (Phase::Unrecorded, _) if examined.has_only_moms_fork && job.ticket.is_none() => None,
        (Phase::Unrecorded, _) => {
            let repair =
                Repair::RebuildRecord(fullest_description(examined, &snapshot.inspection)?);
            planned(job, repair, "its record, from the kernel and the server")
        }
        _ => None,
    }
}

/// Returns the best description of the job that we can get, or `None` unless the server has the job
/// on this node.
fn fullest_description(examined: &Examined, inspection: &Inspection) -> Option<Job> {
    let id = &examined.case.job.id;
    if let Some(Answer::Refused) = examined.case.answer {
        let listed = inspection.listing.as_ref()?.part_of(id, "").ok()??;
        return Some(examined.moms_copy.clone().unwrap_or(listed));
    }
    inspection.on_this_node(id).map(|(job, _)| job.clone())
}

fn let_pass(job: &Job, snapshot: &Snapshot) -> Option<Planned> {
    if !snapshot.inspection.has_found(&job.id, Kind::Unconfined) {
        return None;
    }
    planned(
        &snapshot.inspection.local(&job.id),
        Repair::LetPass(job.clone()),
        "its tasks, which stay unconfined",
    )
}

/// Plans the moves. The largest job moves first, while there is most room.
fn moves(snapshot: &Snapshot) -> Vec<Planned> {
    let inspection = &snapshot.inspection;
    let here = inspection
        .answers
        .keys()
        .filter_map(|id| inspection.on_this_node(id));
    let mut movers: Vec<_> = here
        .filter(|(job, host)| needs_move(job, host, snapshot))
        .collect();
    movers.sort_by_key(|(_, host)| Reverse(host.count));
    let mut moves = Vec::new();
    for (index, &(job, _)) in movers.iter().enumerate() {
        let awaiting_move = movers[index + 1..]
            .iter()
            .map(|(later, _)| later.id.clone())
            .collect();
        let repair = Repair::Move {
            job: job.clone(),
            awaiting_move,
        };
        moves.extend(planned(
            &inspection.local(&job.id),
            repair,
            "to the layout that the settings give it",
        ));
    }
    moves
}

fn needs_move(job: &Job, host: &Host, snapshot: &Snapshot) -> bool {
    let local = snapshot.inspection.local(&job.id);
    let has_cpus_now =
        job.is_running() || job.state == JobState::Suspended && snapshot.behaviour.grants_slots;
    if !has_cpus_now || !local.phase().is_settled() {
        return false;
    }
    let has_found = |kind| snapshot.inspection.has_found(&job.id, kind);
    let record = local.record.as_ref();
    // A mismatch in a published layout needs no move. Publishing the layout again mends it.
    let is_published = record.is_some_and(|record| record.placement.published);
    let is_off_its_slots = record.is_some_and(|record| {
        !record.placement.exclusive && record.placement.layout.cpus != host.slots.as_cpus()
    });
    local.phase() == Phase::Unconfined
        || has_found(Kind::Unconfined)
        || has_overlap_to_mend(&job.id, &snapshot.inspection)
        || has_found(Kind::Mismatch) && !is_published
        || snapshot.policy.must_be_literal() && is_off_its_slots
}

/// Whether the job overlaps another job in a way that a move can mend. If the server has given two
/// jobs the same slot, they share that slot's CPUs wherever they are moved.
fn has_overlap_to_mend(id: &JobId, inspection: &Inspection) -> bool {
    let slots = |id: &JobId| {
        inspection
            .local(id)
            .record
            .map(|record| record.placement.slots)
    };
    let share_a_slot = |other: &JobId| {
        let both = slots(id).zip(slots(other));
        both.is_some_and(|(ours, theirs)| ours.intersects(&theirs))
    };
    inspection.audit.findings.iter().any(|finding| {
        (finding.kind, &finding.job) == (Kind::Overlap, id)
            && !finding.other.as_ref().is_some_and(share_a_slot)
    })
}

fn attach(finding: &Finding, snapshot: &Snapshot) -> Option<Planned> {
    let inspection = &snapshot.inspection;
    let processes = inspection
        .escaped
        .get(&finding.job)
        .filter(|_| finding.kind == Kind::Escaped)?;
    let job = Some(inspection.local(&finding.job)).filter(|job| job.cgroup.is_some())?;
    planned(&job, Repair::Attach(processes.clone()), finding.detail())
}

fn publish(finding: &Finding, snapshot: &Snapshot) -> Option<Planned> {
    let (job, host) = snapshot
        .inspection
        .on_this_node(&finding.job)
        .filter(|_| !snapshot.behaviour.republishes)?;
    let local = snapshot.inspection.local(&job.id);
    let record = local.record.as_ref()?;
    let shows_a_layout = matches!(job.shown_on(host), Shown::Published { .. });
    let is_as_promised = record.placement.layout.cpus == finding.kernel;
    let detail = match finding.kind {
        Kind::Unpublished | Kind::Mismatch
            if is_as_promised && (record.placement.published || shows_a_layout) =>
        {
            format!("cpus {}", record.placement.layout.cpus)
        }
        Kind::Unconfined if shows_a_layout && local.is_recorded_as_unconfined() => {
            "that it has no cpuset here".to_owned()
        }
        _ => return None,
    };
    planned(&local, Repair::Publish(job.clone()), detail)
}
