//! A job that was made by hand gives way to the server's jobs. The server doesn't know of it, and so
//! hands its CPUs out. It is moved to free CPUs, and is never killed for that.

use anyhow::Result;

use super::{
    plan::{self, Neighbour, Plan, Snapshot},
    request::{JobRequest, Purpose},
};
use crate::{JobId, cgroup::Limits, gate::Gate, sets::Cpus, sys::syslog, text};

/// Plans a start that leaves such jobs their CPUs if it can, and otherwise takes those as free. Pure.
pub fn plan_start(
    snapshot: &mut Snapshot,
    request: &JobRequest,
    purpose: &Purpose,
) -> Result<Plan> {
    let ids: Vec<_> = (snapshot.neighbours.iter())
        .filter(|other| gives_way(other, snapshot, purpose))
        .map(|other| other.job.id.clone())
        .collect();
    if ids.is_empty() {
        return plan::plan_start(snapshot, request, purpose);
    }
    let gives_way = |other: &Neighbour| ids.contains(&other.job.id);
    for other in snapshot
        .neighbours
        .iter_mut()
        .filter(|other| gives_way(other))
    {
        // Its slots are not the server's, so a job with the same slots must not share its CPUs.
        other.holder.layout.units.clear();
    }
    plan::plan_start(snapshot, request, purpose).or_else(|_| {
        let by_hand = Vec::from_iter(snapshot.neighbours.extract_if(.., |other| gives_way(other)));
        let plan = plan::plan_start(snapshot, request, purpose);
        snapshot.neighbours.extend(by_hand);
        plan
    })
}

/// New CPUs for each such job that is on the CPUs `taken` by the start. It keeps its other CPUs, and
/// makes up the number from the highest free ones, since servers hand out the lowest first. On a
/// full node it stays where it is. Pure.
pub fn moves(snapshot: &Snapshot, purpose: &Purpose, taken: &Cpus) -> Vec<(JobId, Cpus)> {
    let (by_hand, mut others): (Vec<_>, Vec<_>) =
        (snapshot.neighbours.iter()).partition(|other| gives_way(other, snapshot, purpose));
    // A job that may use the whole node keeps no CPU from a start, and so none from a move.
    others.retain(|other| !other.holder.exclusive);
    let cpus_of =
        |jobs: &[&Neighbour]| Cpus::union_of(jobs.iter().map(|other| &other.holder.layout.cpus));
    let held = cpus_of(&others).union(taken);
    let units = snapshot.map.usable_units(&snapshot.machine);
    let for_jobs = Cpus::union_of(units.map(|(_, unit)| unit));
    let mut free = Vec::from_iter(for_jobs.without(&held).without(&cpus_of(&by_hand)).iter());
    let mut moves = Vec::new();
    for other in by_hand {
        let own = &other.holder.layout.cpus;
        let lost = own.intersection(&held).len();
        let gained = free.split_off(free.len().saturating_sub(lost));
        let cpus = own.without(&held).union(&gained.into_iter().collect());
        if lost > 0 && !cpus.is_empty() {
            moves.push((other.job.id.clone(), cpus));
        }
    }
    moves
}

/// An admin's second `create` takes nothing from the first.
fn gives_way(other: &Neighbour, snapshot: &Snapshot, purpose: &Purpose) -> bool {
    let moms_jobs = snapshot.moms_jobs.as_ref();
    !purpose.is_by_hand()
        && other.job.is_made_by_hand()
        && moms_jobs.is_some_and(|jobs| !jobs.include(&other.job.id))
}

/// The server's job starts whether or not a move works.
pub fn make_way(gate: &Gate, moves: Vec<(JobId, Cpus)>, starting: &JobId) {
    for (id, cpus) in moves {
        match move_to(gate, &id, &cpus) {
            Ok(()) => syslog::warning(&format!(
                "job {id}: moved to cpus {cpus}, since it was made by hand and job {starting} needs its CPUs"
            )),
            Err(error) => syslog::error(&text::message(&error.context(format!("job {id}")))),
        }
    }
}

/// Its memory nodes stay, since a change of those can block on one of its processes.
fn move_to(gate: &Gate, id: &JobId, cpus: &Cpus) -> Result<()> {
    let locked = gate.read_locked(id)?;
    let Some(mut record) = locked.job.record.clone() else {
        return Ok(());
    };
    record.placement.layout.cpus = cpus.clone();
    record.placement.layout.units.clear();
    // The record comes first, so that `reconcile` finishes a move that was cut short.
    locked.write_record(&record)?;
    let limits = Limits {
        memory: None,
        ..record.limits()
    };
    locked.apply(&record, &limits)
}
