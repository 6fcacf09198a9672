//! Decides the repairs for what an audit of this node has found. Pure.

use std::{cmp::Reverse, time::Duration};

use super::inspect::Inspection;
use crate::{
    audit::{Finding, Kind},
    cgroup::{Limits, MemoryLimit},
    lifecycle::{
        LocalJob, MomBehaviour, Phase,
        reap::plan::{Case, Verdict, judge},
    },
    pbs::{Answer, Host, Job, JobId, JobState, Shown},
    placement::Policy,
    sets::{Cpus, Mems},
    store::Record,
    sys::process::Identity,
};

/// In this order. Each sees the node as the one before has left it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// What the records alone show. It is done even when the server is down.
    Kernel,
    /// Dead jobs, and lost records and tickets.
    Store,
    /// Memory limits whose request has been altered, and rules on GPUs.
    Limits,
    /// Only with `--move`.
    Moves,
    /// Escaped processes, and layouts that the server lacks.
    AttachAndPublish,
    /// A process that was attached can have forked meanwhile, and gives away the others of its
    /// session.
    AttachAgain,
}

pub struct Snapshot {
    pub jobs: Vec<Examined>,
    /// Empty for `Stage::Kernel`.
    pub inspection: Inspection,
    pub online_cpus: Cpus,
    /// Jobs that the mom runs and whose tasks are being refused, since they have neither record nor
    /// ticket.
    pub ticketless: Vec<Job>,
    /// Jobs behind a fence that the settings no longer ask for, with the memory nodes they would get.
    pub fenced: Vec<(LocalJob, Mems)>,
    pub policy: Policy,
    pub behaviour: MomBehaviour,
}

pub struct Examined {
    pub case: Case,
    /// Those of its cgroup; empty without one.
    pub limits: Limits,
    /// The mom has made its cgroup, and its prologue is still running.
    pub has_only_moms_fork: bool,
    /// The mom's own description, for a job without a record.
    pub moms_copy: Option<Job>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Repair {
    /// With the reason.
    Reap(&'static str),
    /// Set its cgroup back to these.
    Restore(Limits),
    /// Give it this memory limit from now on.
    Limit(MemoryLimit),
    /// Set the rule that its record has again.
    HideGpus,
    RenewTicket,
    RebuildRecord(Job),
    /// Let the tasks of a job without a cgroup start again.
    LetPass(Job),
    Move {
        job: Job,
        awaiting_move: Vec<JobId>,
    },
    /// Give it these memory nodes, and leave its CPUs as they are.
    Unfence(Mems),
    Attach(Vec<Identity>),
    Publish(Job),
}

#[derive(Clone, Debug)]
pub struct Planned {
    /// The repair is for this run, and is dropped if that has gone by the time of its turn.
    pub job: LocalJob,
    pub repair: Repair,
    /// For the admin.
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

/// CPUs that are offline are left out, and a job whose CPUs have since been given away is left to
/// `--move`.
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

/// `Stage::Kernel` has tried the limit that is on record.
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

/// Whether the server meant both to have the same CPUs.
fn may_share(one: &Record, other: &Record) -> bool {
    let shares_with_any =
        |record: &Record| record.placement.exclusive || record.state.has_lent_its_cpus();
    shares_with_any(one)
        || shares_with_any(other)
        || one.placement.slots.intersects(&other.placement.slots)
}

fn mend_store(examined: &Examined, snapshot: &Snapshot) -> Option<Planned> {
    let (case, job) = (&examined.case, &examined.case.job);
    // `reconcile` leaves `missing_for` unknown, so no grace period ends and only the server's word
    // counts.
    match (job.phase(), judge(case, Duration::MAX)) {
        // `Stage::Kernel` has just tried.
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

/// `None` unless the server has the job on this node.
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

/// The largest first, while there is most room.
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
    // A layout that is published is mended by publishing it again.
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

/// Jobs that the server has given the same slot share its CPUs wherever they are moved.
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
